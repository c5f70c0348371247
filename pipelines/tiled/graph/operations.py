"""What the reader asks of a generic, and of the ops around it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from iree.compiler import ir

from ck_mlir.mlir import Operation, Value
from ck_mlir.pipelines.queries import body_of

_PRODUCTS = {"arith.addf": "arith.mulf", "arith.addi": "arith.muli"}


def producer(value: Value) -> Operation | None:
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def is_arithmetic(op: Operation) -> bool:
    return op.name.partition(".")[0] in ("arith", "math")


def maps(generic: Operation) -> list[list[Any]]:
    return [list(x.value.results) for x in generic.attributes["indexing_maps"]]


def reduction_loops(generic: Operation) -> list[int]:
    return [i for i, kind in enumerate(generic.attributes["iterator_types"]) if "reduction" in str(kind)]


def destination(generic: Operation, result: Value) -> int:
    """The number of the operand that a result starts from."""
    return int(len(generic.operands) - len(generic.results) + result.result_number)


def factors_of(combiner: Operation, term: Value, inputs: Sequence[Value]) -> list[Value]:
    """Two different inputs, if a generic's body is `total + extend(a) * extend(b)`. Otherwise none."""
    product = producer(term)
    if product is None or product.name != _PRODUCTS.get(combiner.name):
        return []
    factors = []
    for factor in product.operands:
        while (extension := producer(factor)) and extension.name in ("arith.extf", "arith.extsi"):
            factor = extension.operands[0]
        factors.append(factor)
    found = [x for x in inputs if x in factors]
    return found if len(found) == 2 else []


def is_undefined(tensor: Value) -> bool:
    op = producer(tensor)
    return op is not None and op.name == "tensor.empty"


def after_reductions(function: Operation, wanted: Callable[[Operation], bool] = lambda generic: True) -> set[Value]:
    """The results of the wanted reducing generics, and of the ops that take those results, and so on."""
    found: set[Value] = set()
    for op in (op.operation for op in body_of(function).operations):
        is_wanted = op.name == "linalg.generic" and reduction_loops(op) and wanted(op)
        if is_wanted or (op.name != "tensor.dim" and not found.isdisjoint(op.operands)):
            found.update(op.results)
    return found
