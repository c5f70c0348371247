"""Traced functions and type conversions as arith and math ops."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler.dialects import arith

from ck_mlir import mlir
from ck_mlir.dtypes import DType, boolean, e8m0, f32, f64, i32
from ck_mlir.errors import OperandError
from ck_mlir.mlir import Type, Value
from ck_mlir.tracing.steps import INDEX, Function, Step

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
    **{name: f"math.{name}" for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt")},
    **{name: f"math.{name}" for name in ("sin", "cos", "tanh", "erf", "floor", "ceil", "trunc", "copysign")},
}
_ON_INTEGERS = {
    "add": "arith.addi",
    "subtract": "arith.subi",
    "multiply": "arith.muli",
    "maximum": "arith.maxsi",
    "minimum": "arith.minsi",
    "absolute": "math.absi",
    "bitwise_and": "arith.andi",
    "bitwise_or": "arith.ori",
    "bitwise_xor": "arith.xori",
}
_ON_UNSIGNED = _ON_INTEGERS | {"maximum": "arith.maxui", "minimum": "arith.minui"}
_ON_POSITIONS = _ON_INTEGERS | {"floor_divide": "arith.divui", "remainder": "arith.remui"}  # never of negative ones
_PREDICATES = {
    "less": ("OLT", "slt"),
    "less_equal": ("OLE", "sle"),
    "greater": ("OGT", "sgt"),
    "greater_equal": ("OGE", "sge"),
    "equal": ("OEQ", "eq"),
    "not_equal": ("UNE", "ne"),
}


def apply(operation: str, *operands: Value, unsigned: bool = False) -> Value:
    """One of the tracer's primitives."""
    value_type = operands[-1].type
    is_float = str(value_type)[0] != "i"
    if operation in _PREDICATES:
        on_floats, on_integers = _PREDICATES[operation]
        if is_float:
            return arith.cmpf(arith.CmpFPredicate[on_floats], *operands)
        return arith.cmpi(arith.CmpIPredicate[on_integers.replace("s", "u" if unsigned else "s")], *operands)
    if operation == "where":
        return arith.select(*operands)
    if operation.startswith("fast_"):
        # In f64 the approximate division gives NaN for x / inf.
        approximate = mlir.attribute(f"#arith.fastmath<{'arcp,afn' if value_type.width == 32 else 'none'}>")
        return mlir.create(_ON_FLOATS[operation.removeprefix("fast_")], value_type, *operands, fastmath=approximate)
    if is_float:
        return mlir.create(_ON_FLOATS[operation], value_type, *operands)
    if value_type == mlir.index_type() and operation in _ON_POSITIONS:
        return mlir.create(_ON_POSITIONS[operation], value_type, *operands)
    return _on_integers(operation, operands, unsigned)


def _on_integers(operation: str, operands: Sequence[Value], unsigned: bool) -> Value:
    x, y = operands[0], operands[-1]
    if operation == "invert":
        return arith.xori(x, mlir.constant(-1, x.type))
    if operation == "negative":
        return arith.subi(mlir.constant(0, x.type), x)
    if operation == "absolute" and unsigned:
        return x
    if operation.endswith("_shift"):
        return _shift(operation, x, y, unsigned)
    if operation in ("floor_divide", "remainder"):
        return _divide(operation, x, y, unsigned)
    return mlir.create((_ON_UNSIGNED if unsigned else _ON_INTEGERS)[operation], x.type, *operands)


def _shift(operation: str, x: Value, count: Value, unsigned: bool) -> Value:
    """MLIR leaves a shift by the width or more undefined. numpy shifts every bit out."""
    within = arith.minui(count, mlir.constant(x.type.width - 1, x.type))
    if operation == "right_shift" and not unsigned:
        return arith.shrsi(x, within)
    shifted = (arith.shrui if operation == "right_shift" else arith.shli)(x, within)
    return arith.select(apply("equal", within, count), shifted, mlir.constant(0, x.type))


def _divide(operation: str, x: Value, y: Value, unsigned: bool) -> Value:
    """Rounds down. As in numpy, a divisor of 0 gives 0, and the least integer over -1 wraps. Both would trap."""
    zero, one = mlir.constant(0, x.type), mlir.constant(1, x.type)
    by_zero = apply("equal", y, zero)
    if unsigned:
        quotient = arith.divui(x, arith.select(by_zero, one, y))
    else:
        negates = apply("equal", y, mlir.constant(-1, x.type))
        divisor = arith.select(arith.ori(by_zero, negates), one, y)
        toward_zero = arith.divsi(x, divisor)
        is_inexact = apply("not_equal", arith.muli(toward_zero, divisor), x)
        rounded_up = arith.andi(is_inexact, apply("less", arith.xori(x, divisor), zero))
        quotient = arith.select(negates, arith.subi(zero, x), arith.subi(toward_zero, arith.extui(x.type, rounded_up)))
    return arith.select(by_zero, zero, arith.subi(x, arith.muli(quotient, y)) if operation == "remainder" else quotient)


def call(function: Function, arguments: Sequence[Value]) -> Value:
    """An element-wise function, in which a multiply and an add may be fused."""
    values = list(arguments)
    for step in function.steps[len(arguments) :]:
        operands = [values[i] for i in step.operands]
        if step.operation in ("add", "subtract", "multiply") and step.dtype.is_float:
            may_fuse = mlir.attribute("#arith.fastmath<contract>")
            values.append(mlir.create(_ON_FLOATS[step.operation], operands[0].type, *operands, fastmath=may_fuse))
        else:
            values.append(of_step(step, operands, [function.steps[i].dtype for i in step.operands]))
    return values[function.result]


def of_step(step: Step, operands: Sequence[Value], dtypes: Sequence[DType]) -> Value:
    """`dtypes` are the operands', which MLIR's own types do not tell signed from unsigned."""
    if step.operation == "constant":
        return constant(float(step.detail) if step.dtype.is_float else int(step.detail), step.dtype)
    if step.operation == "convert":
        return convert(operands[0], step.dtype, dtypes[0])
    if step.operation == "bitcast":
        same = operands[0].type == type_of(step.dtype)
        return operands[0] if same else arith.bitcast(type_of(step.dtype), operands[0])
    return apply(step.operation, *operands, unsigned=dtypes[-1].is_unsigned)


def type_of(dtype: DType) -> Type:
    """A bool is one bit here, and a byte in memory."""
    return mlir.index_type() if dtype is INDEX else mlir.integer(1) if dtype is boolean else mlir.element(dtype)


def constant(number: float, dtype: DType) -> Value:
    if dtype.is_unsigned and number > dtype.limits[1] // 2:  # MLIR takes its bits as a negative number
        number -= dtype.limits[1] + 1
    return mlir.constant(number, type_of(dtype))


def from_memory(value: Value, dtype: DType) -> Value:
    return apply("not_equal", value, mlir.constant(0, value.type)) if dtype is boolean else value


def to_memory(value: Value) -> Value:
    return arith.extui(mlir.element(boolean), value) if value.type == mlir.integer(1) else value


def convert(value: Value, dtype: DType, source: DType | None = None) -> Value:
    """Floats round to nearest even, and saturate on the way to fp8 or to 32 or 64 bits of integer. Integers wrap.

    An integer is taken for signed unless `source` says otherwise.
    """
    source, result = source or mlir.dtype_of(value.type), type_of(dtype)
    if value.type == result:
        return value
    if dtype is e8m0:
        raise OperandError("nothing is rounded to float8_e8m0fnu. Compute its byte as a uint8, and view that as one.")
    if source is INDEX:
        return convert(arith.index_cast(type_of(i32), value), dtype)
    if dtype is boolean:
        number = convert(value, f32) if source.is_float and source.bits < 32 else value
        return apply("not_equal", number, mlir.constant(0, number.type))
    if not source.is_float and not dtype.is_float:
        extend = arith.extui if source.is_unsigned else arith.extsi
        return extend(result, value) if result.width > value.type.width else arith.trunci(result, value)
    if not _is_one_step(source, dtype):
        return convert(convert(value, i32 if source is f64 and not dtype.is_float else f32, source), dtype)
    if not source.is_float:
        return (arith.uitofp if source.is_unsigned else arith.sitofp)(result, value)
    if not dtype.is_float:
        return convert(_to_integer(value, dtype if dtype.bits >= 32 else i32), dtype)
    if dtype.bits > source.bits:
        return arith.extf(result, value)
    return arith.truncf(result, _clamp(value, -dtype.largest, dtype.largest) if dtype.is_fp8 else value)


def _is_one_step(source: DType, dtype: DType) -> bool:
    """Any other conversion to or from a float goes through f32, or from f64 through i32."""
    if dtype is f64 and not source.is_float:
        return source.bits >= 32 or source is boolean
    return f32 in (source, dtype) or (source is f64 and dtype.bits > 8)


def _clamp(value: Value, low: float, high: float) -> Value:
    return arith.minimumf(arith.maximumf(value, mlir.constant(low, value.type)), mlir.constant(high, value.type))


def _to_integer(value: Value, dtype: DType) -> Value:
    """Toward zero, with NaN as 0. `fptosi` alone is undefined out of range."""
    least, greatest = dtype.limits
    number = arith.select(apply("equal", value, value), value, mlir.constant(0, value.type))
    truncate = arith.fptoui if dtype.is_unsigned else arith.fptosi
    whole = truncate(type_of(dtype), arith.maximumf(number, mlir.constant(least, value.type)))
    # No f32 is the greatest integer, so a clamp cannot reach it.
    too_large = apply("greater_equal", value, mlir.constant(greatest + 1, value.type))
    return arith.select(too_large, constant(greatest, dtype), whole)


def widen(value: Value, dtype: DType) -> Value:
    """One exact extension, which is the form in which compilers recognize a contraction."""
    if mlir.dtype_of(value.type) is dtype:
        return value
    return (arith.extf if dtype.is_float else arith.extsi)(mlir.element(dtype), value)
