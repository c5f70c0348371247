"""Small helpers over MLIR's Python builders."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from iree.compiler import ir, passmanager
from iree.compiler.dialects import arith

from ck_mlir import text_limits
from ck_mlir.dtypes import DType, as_dtype
from ck_mlir.errors import CompileError
from ck_mlir.signature import Extent

Value = Any  # ir.Value; the bindings' types are too loose for mypy to help
Type = Any
Operation = Any


@contextmanager
def context(builds: Sequence[str] | None = None) -> Iterator[None]:
    """Loading every dialect is slow. `builds` names those whose ops get built; parsing and passes load their own."""
    with ir.Context(load_on_create_dialects=builds) as current, ir.Location.unknown():
        current.enable_multithreading(False)
        yield


def parse(text: str) -> Any:
    text_limits.check(text)
    try:
        return ir.Module.parse(text)
    except ir.MLIRError as error:
        first = error.error_diagnostics[0]
        raise CompileError(f"the MLIR is invalid at {first.location}: {first.message}") from None


def run_passes(module: ir.Module, passes: str) -> None:
    passmanager.PassManager.parse(f"builtin.module({passes})").run(module.operation)


def create(name: str, result: Type, *operands: Value, **attributes: Any) -> Value:
    """An op with one result."""
    return ir.Operation.create(name, [result], operands, attributes).result


def effect(name: str, *operands: Value, **attributes: Any) -> Operation:
    """An op with no result."""
    return ir.Operation.create(name, [], operands, attributes)


def enclosing(name: str) -> Operation:
    """The nearest op of that name around the place where ops are now inserted."""
    found = ir.InsertionPoint.current.block.owner.operation
    while found.name != name:
        found = found.parent
    return found


def attribute(text: str) -> Any:
    """An attribute for which the bindings have no builder."""
    return ir.Attribute.parse(text)


def element(dtype: DType) -> Type:
    return ir.Type.parse(dtype.mlir_name)


def dtype_of(value_type: Type) -> DType:
    return as_dtype(str(getattr(value_type, "element_type", value_type)))


def integer(bits: int) -> Type:
    return ir.IntegerType.get_signless(bits)


def index_type() -> Type:
    return ir.IndexType.get()


def tensor(shape: Sequence[Extent], element_type: Type) -> Type:
    unknown = ir.ShapedType.get_dynamic_size()
    return ir.RankedTensorType.get([size if isinstance(size, int) else unknown for size in shape], element_type)


def constant(value: float, value_type: Type) -> Value:
    """A scalar, or a vector that repeats it."""
    scalar_type = getattr(value_type, "element_type", value_type)
    if isinstance(scalar_type, ir.FloatType):
        number = ir.FloatAttr.get(scalar_type, float(value))
    else:
        number = ir.IntegerAttr.get(scalar_type, int(value))
    if scalar_type is not value_type:
        number = ir.DenseElementsAttr.get_splat(value_type, number)
    return create("arith.constant", value_type, value=number)


def rounds_to_nearest(op: Operation) -> bool:
    attributes = op.attributes
    return "roundingmode" not in attributes or attributes["roundingmode"].value == arith.RoundingMode.to_nearest_even


def kept_axes(op: Operation, slice_type: Type) -> list[int]:
    """The axes that survive in a slice that drops some of size 1."""
    kept: list[int] = []
    for axis, size in enumerate(op.attributes["static_sizes"]):
        if len(kept) < slice_type.rank and (size != 1 or slice_type.shape[len(kept)] == 1):
            kept.append(axis)
    return kept


def reassociation(reshape: Operation) -> list[list[int]]:
    """For each axis of the side that has fewer, those of the other."""
    return [[axis.value for axis in group] for group in reshape.attributes["reassociation"]]


def affine_map(loops: int, results: Sequence[Any]) -> Any:
    return ir.AffineMap.get(loops, 0, list(results))


def only_function(module: Any) -> Operation:
    functions = [op for op in module.body.operations if op.operation.name in ("func.func", "util.func")]
    if len(functions) != 1 or not len(functions[0].regions[0].blocks):
        raise CompileError(f"the module must hold one function with a body; it has {len(functions)}.")
    return functions[0]


def symbol_of(function: Operation) -> str:
    """The function's name, if it is safe in a file name, an object file and PTX."""
    name = function.attributes["sym_name"].value_bytes.decode(errors="replace")
    return name if re.fullmatch(r"[A-Za-z]\w{0,99}", name, re.ASCII) else "kernel"
