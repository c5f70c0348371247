"""Traced functions and type conversions as arith and math ops."""

from __future__ import annotations

from collections.abc import Sequence

import ml_dtypes
from iree.compiler.dialects import arith

from ck_mlir import mlir
from ck_mlir.dtypes import DType, f32, f64, i32
from ck_mlir.epilogue import Function, Step
from ck_mlir.mlir import Value

_ON_FLOATS = {
    "add": "arith.addf",
    "subtract": "arith.subf",
    "multiply": "arith.mulf",
    "divide": "arith.divf",
    "negative": "arith.negf",
    "maximum": "arith.maximumf",
    "minimum": "arith.minimumf",
    "absolute": "math.absf",
    "power": "math.powf",
    "rint": "math.roundeven",
    **{name: f"math.{name}" for name in ("exp", "exp2", "log", "sqrt", "tanh", "erf", "floor", "ceil")},
}
_ON_INTEGERS = {
    "add": "arith.addi",
    "subtract": "arith.subi",
    "multiply": "arith.muli",
    "maximum": "arith.maxsi",
    "minimum": "arith.minsi",
    "absolute": "math.absi",
    "logical_and": "arith.andi",
    "logical_or": "arith.ori",
}
_PREDICATES = {
    "less": ("OLT", "slt"),
    "less_equal": ("OLE", "sle"),
    "greater": ("OGT", "sgt"),
    "greater_equal": ("OGE", "sge"),
    "equal": ("OEQ", "eq"),
    "not_equal": ("UNE", "ne"),
}


def apply(operation: str, *operands: Value) -> Value:
    """One of the tracer's primitives."""
    value_type = operands[-1].type
    is_float = str(value_type)[0] != "i"
    if operation in _PREDICATES:
        on_floats, on_integers = _PREDICATES[operation]
        if is_float:
            return arith.cmpf(arith.CmpFPredicate[on_floats], *operands)
        return arith.cmpi(arith.CmpIPredicate[on_integers], *operands)
    if operation == "where":
        return arith.select(*operands)
    if operation.startswith("fast_"):
        # In f64 the approximate division gives NaN for x / inf.
        approximate = mlir.attribute(f"#arith.fastmath<{'arcp,afn' if value_type.width == 32 else 'none'}>")
        return mlir.create(_ON_FLOATS[operation.removeprefix("fast_")], value_type, *operands, fastmath=approximate)
    if operation == "logical_not":
        return arith.xori(*operands, mlir.constant(-1, value_type))
    if operation == "negative" and not is_float:
        return arith.subi(mlir.constant(0, value_type), *operands)
    return mlir.create((_ON_FLOATS if is_float else _ON_INTEGERS)[operation], value_type, *operands)


def call(function: Function, arguments: Sequence[Value]) -> Value:
    values = list(arguments)
    for step in function.steps[len(arguments) :]:
        values.append(_step(step, [values[i] for i in step.operands]))
    return values[function.result]


def _step(step: Step, operands: list[Value]) -> Value:
    if step.operation in ("add", "subtract", "multiply") and step.dtype and step.dtype.is_float:
        may_fuse = mlir.attribute("#arith.fastmath<contract>")
        return mlir.create(_ON_FLOATS[step.operation], operands[0].type, *operands, fastmath=may_fuse)
    if step.operation not in ("constant", "convert"):
        return apply(step.operation, *operands)
    assert step.dtype is not None
    if step.operation == "convert":
        return convert(operands[0], step.dtype)
    return mlir.constant(float(step.literal), mlir.element(step.dtype))


def convert(value: Value, dtype: DType) -> Value:
    """Floats round to nearest even, and saturate on the way to fp8 or i32. Integers wrap."""
    result = mlir.element(dtype)
    if value.type == mlir.integer(1):
        return arith.uitofp(result, value) if dtype.is_float else arith.extui(result, value)
    source = mlir.dtype_of(value.type)
    if source is dtype:
        return value
    if not source.is_float and not dtype.is_float:
        return arith.extsi(result, value) if dtype.size > source.size else arith.trunci(result, value)
    if f32 not in (source, dtype) and (source, dtype) != (i32, f64) and not (source is f64 and dtype.size > 1):
        return convert(convert(value, i32 if source is f64 and not dtype.is_float else f32), dtype)
    if not source.is_float:
        return arith.sitofp(result, value)
    if not dtype.is_float:
        return convert(_to_i32(value), dtype)
    if dtype.size > source.size:
        return arith.extf(result, value)
    if dtype.is_fp8:
        largest = float(ml_dtypes.finfo(dtype.numpy).max)
        value = _clamp(value, -largest, largest)
    return arith.truncf(result, value)


def _clamp(value: Value, low: float, high: float) -> Value:
    return arith.minimumf(arith.maximumf(value, mlir.constant(low, value.type)), mlir.constant(high, value.type))


def _to_i32(value: Value) -> Value:
    """Toward zero, with NaN as 0. `fptosi` alone is undefined out of range."""
    number = arith.select(apply("equal", value, value), value, mlir.constant(0, value.type))
    whole = arith.fptosi(mlir.element(i32), arith.maximumf(number, mlir.constant(-(2**31), value.type)))
    # No f32 is the largest i32, so a clamp cannot reach it.
    too_large = apply("greater_equal", value, mlir.constant(2**31, value.type))
    return arith.select(too_large, mlir.constant(2**31 - 1, whole.type), whole)


def widen(value: Value, dtype: DType) -> Value:
    """One exact extension, which is the form in which compilers recognize a contraction."""
    if mlir.dtype_of(value.type) is dtype:
        return value
    return (arith.extf if dtype.is_float else arith.extsi)(mlir.element(dtype), value)
