"""Plain questions about MLIR's ops and values. Nothing here changes the IR."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from iree.compiler import ir

from ck_mlir.mlir import Operation, Value


def producer(value: Value, *names: str) -> Operation | None:
    """The op that defines `value`, if it has one of those names."""
    return value.owner.opview if isinstance(value, ir.OpResult) and value.owner.operation.name in names else None


def is_tensor(value: Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def users(value: Value) -> list[tuple[Operation, int]]:
    """Each op that takes `value`, and as which operand."""
    return [(use.owner.opview, use.operand_number) for use in value.uses]


def is_unused(value: Value) -> bool:
    return next(iter(value.uses), None) is None


def body_of(op: Operation) -> Any:
    return op.regions[0].blocks[0]


def yielded(op: Operation) -> list[Value]:
    operations = body_of(op).operations
    return list(operations[len(operations) - 1].operands)


def nested(op: Operation) -> Iterator[Operation]:
    """All the ops inside `op`, in order."""
    for inner in [inner for region in op.regions for block in region.blocks for inner in block.operations]:
        yield inner
        yield from nested(inner)


def named(op: Operation, *names: str) -> list[Operation]:
    return [inner for inner in nested(op) if inner.operation.name in names]


def on_host(op: Operation) -> Iterator[Operation]:
    """The ops of a function that are in no kernel: those of its body, and of its loops and branches over tensors."""
    for inner in [inner for region in op.regions for block in region.blocks for inner in block.operations]:
        yield inner
        if is_host_control(inner):
            yield from on_host(inner)


def is_host_control(op: Operation) -> bool:
    return op.operation.name.startswith("scf.") and any(is_tensor(x) for y in (op, *nested(op)) for x in y.results)


def maps_of(op: Operation) -> list[Any]:
    return [attribute.value for attribute in op.attributes["indexing_maps"]]


def loops_of(indexing_map: Any) -> list[int]:
    """The loops that occur in the subscripts, in order."""

    def visit(expression: Any) -> list[int]:
        if isinstance(expression, ir.AffineBinaryExpr):
            return visit(expression.lhs) + visit(expression.rhs)
        return [expression.position] if isinstance(expression, ir.AffineDimExpr) else []

    return list(dict.fromkeys(loop for subscript in indexing_map.results for loop in visit(subscript)))


def is_elementwise(op: Operation) -> bool:
    """Whether `op` is a generic that computes each element of its one result on its own."""
    return op.operation.name == "linalg.generic" and len(op.results) == 1 and maps_of(op)[-1].is_permutation


def overwrites(op: Operation, operand: int) -> bool:
    """Whether that operand only gives a result its shape."""
    if op.operation.name != "linalg.generic" or operand < len(op.inputs):
        return False
    return maps_of(op)[operand].is_permutation and is_unused(body_of(op).arguments[operand])


def constant_of(value: Value) -> float | None:
    """The number that a scalar is, or that fills a tensor."""
    if (op := producer(value, "linalg.generic")) and is_elementwise(op):
        (value,) = yielded(op)
        if isinstance(value, ir.BlockArgument) and value.owner == body_of(op):
            value = op.operands[value.arg_number]
    op = producer(value, "arith.constant")
    return getattr(op.attributes["value"], "value", None) if op else None
