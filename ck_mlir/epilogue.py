"""Element-wise functions, traced from plain Python by operator overloading."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ck_mlir.dtypes import DType, f32, f64, i32
from ck_mlir.errors import OperandError

_LOG2_E = math.log2(math.e)
MAX_STEPS = 256  # every step is unrolled over a thread's share of the tile

# What can be traced, by numpy's name, with its meaning.
ARITHMETIC = ("add", "subtract", "multiply", "negative", "absolute", "maximum", "minimum")
REAL = ("divide", "power", "exp", "log", "sqrt", "tanh", "floor", "ceil", "rint")
COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
LOGIC = ("logical_and", "logical_or", "logical_not")
PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in (*ARITHMETIC, *REAL, *COMPARISONS, *LOGIC, "where")},
    "erf": np.vectorize(math.erf, otypes=[float]),
    "fast_divide": np.divide,
    "fast_exp2": np.exp2,
}


class Step(NamedTuple):
    """A primitive, "argument", "constant" or "convert". Operands are positions of earlier steps."""

    operation: str
    dtype: DType | None  # None is a truth value
    operands: tuple[int, ...] = ()
    literal: str = ""  # a constant as text, which keeps -0.0 and NaN apart in cache keys


@dataclass(frozen=True)
class Function:
    """A traced function. Its first steps are its arguments, and `steps[result]` is its value."""

    steps: tuple[Step, ...]
    result: int

    @property
    def dtype(self) -> DType:
        dtype = self.steps[self.result].dtype
        assert dtype is not None
        return dtype


def trace(function: Callable[..., Any] | None, dtypes: Sequence[DType], accumulator: DType, what: str) -> Function:
    """Record what `function` does to arguments of `dtypes`. None stands for the identity."""
    tape = _Tape(accumulator)
    arguments = [tape.record("argument", dtype) for dtype in dtypes]
    if function is None:
        if len(arguments) > 1:
            raise OperandError(f"there are {len(arguments) - 1} extra operands but no {what} to use them.")
        return Function(tuple(tape.steps), 0)
    try:
        result = tape.lift(function(*(tape.widen(argument) for argument in arguments)))
    except (TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise OperandError(
            f"the {what} failed on its {len(arguments)} traced argument(s): {error}. "
            "It may use arithmetic, comparisons, and ck's or numpy's element-wise functions."
        ) from error
    result = tape.convert(result, result.dtype or accumulator)
    return Function(tuple(tape.steps), result.position)


class _Tape:
    def __init__(self, accumulator: DType) -> None:
        self.steps: list[Step] = []
        self.accumulator = accumulator
        self.real = f64 if accumulator is f64 else f32

    def record(self, operation: str, dtype: DType | None, *operands: Traced, literal: str = "") -> Traced:
        if len(self.steps) == MAX_STEPS:
            raise OperandError(f"an element-wise function may have {MAX_STEPS} operations; this one has more.")
        self.steps.append(Step(operation, dtype, tuple(x.position for x in operands), literal))
        return Traced(self, len(self.steps) - 1, dtype)

    def convert(self, value: Traced, dtype: DType | None) -> Traced:
        return value if value.dtype is dtype else self.record("convert", dtype, value)

    def widen(self, value: Traced) -> Traced:
        return self.convert(value, self.common_type([value], at_least=self.accumulator))

    def lift(self, value: Any, dtype: DType | None = None) -> Traced:
        if isinstance(value, Traced):
            if value.tape is not self:
                raise OperandError("a traced value was kept from another call. Pass it as an operand.")
            return value if dtype is None else self.convert(value, dtype)
        if not isinstance(value, int | float | np.generic) or isinstance(value, np.complexfloating | np.flexible):
            raise OperandError(
                f"an element-wise function cannot use or return a {type(value).__name__}. "
                "Pass tensors as extra operands, and return one value."
            )
        dtype = dtype or self.common_type([value], at_least=self.accumulator)
        number = float(value) if dtype.is_float else as_i32(value, "the constant")
        return self.record("constant", dtype, literal=repr(number))

    def common_type(self, values: Sequence[Any], at_least: DType = i32) -> DType:
        dtypes = [at_least, *(x.dtype or self.accumulator for x in values if isinstance(x, Traced))]
        if f64 in dtypes:
            return f64
        whole = all(isinstance(x, Traced | int | np.integer | np.bool_) for x in values)
        return i32 if whole and not any(dtype.is_float for dtype in dtypes) else self.real

    def apply(self, operation: str, *values: Any) -> Traced:
        conditions = values if operation in LOGIC else values[: operation == "where"]
        if not all(isinstance(x, Traced) and x.dtype is None for x in conditions):
            raise OperandError(f"{operation} needs a comparison, such as x != 0, as its condition.")
        if operation in LOGIC:
            return self.record(operation, None, *values)
        numbers = values[len(conditions) :]
        exact = operation in ARITHMETIC or operation in COMPARISONS
        least = i32 if exact else self.accumulator if operation == "where" else self.real
        dtype = self.common_type(numbers, at_least=least)
        operands = [*conditions, *(self.lift(x, dtype) for x in numbers)]
        return self.record(operation, None if operation in COMPARISONS else dtype, *operands)


def as_i32(value: Any, what: str) -> int:
    if not isinstance(value, int | np.integer | np.bool_) or not -(2**31) <= int(value) < 2**31:
        raise OperandError(f"{what} {value!r} is not a 32-bit integer. Write it as a float to compute in f32.")
    return int(value)


def _operator(operation: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Traced, *other: Any) -> Traced:
        return self.tape.apply(operation, *((*other, self) if reflected else (self, *other)))

    return method


class Traced:
    """One element of a tensor, or a scalar, inside a traced function."""

    def __init__(self, tape: _Tape, position: int, dtype: DType | None) -> None:
        self.tape, self.position, self.dtype = tape, position, dtype

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __neg__, __abs__ = _operator("negative"), _operator("absolute")
    __lt__, __le__, __eq__ = _operator("less"), _operator("less_equal"), _operator("equal")
    __gt__, __ge__, __ne__ = _operator("greater"), _operator("greater_equal"), _operator("not_equal")
    __and__, __or__, __invert__ = _operator("logical_and"), _operator("logical_or"), _operator("logical_not")
    __rpow__ = _operator("power", reflected=True)

    def __pow__(self, exponent: Any) -> Traced:
        if isinstance(exponent, int) and 1 <= exponent <= 4:
            return self if exponent == 1 else self * self ** (exponent - 1)
        return self.tape.apply("power", self, exponent)

    def __round__(self, digits: int | None = None) -> Traced:
        if digits:
            raise OperandError(f"round keeps 0 digits here, not {digits}. Write round(x * 1e{digits}) / 1e{digits}.")
        return self.tape.apply("rint", self)

    def __bool__(self) -> NoReturn:
        raise OperandError(
            "a traced value has no truth value, so if, and, or, max and min cannot be used on it. "
            "Use ck.where, &, |, ck.maximum and ck.minimum."
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *values: Any, **options: Any) -> Traced:
        if ufunc is np.square:
            return self * self
        if method != "__call__" or options or ufunc.__name__ not in PRIMITIVES:
            raise TypeError(f"numpy.{ufunc.__name__} cannot be traced")
        return self.tape.apply(ufunc.__name__, *values)

    def __array_function__(self, function: Any, types: Any, values: Any, options: Any) -> Any:
        if options or function not in _IN_PLACE_OF:
            raise TypeError(f"numpy.{function.__name__} cannot be traced")
        return _IN_PLACE_OF[function](*values)


def _call(operation: str, *values: Any) -> Any:
    for value in values:
        if isinstance(value, Traced):
            return value.tape.apply(operation, *values)
    return PRIMITIVES[operation](*values)


# Ready-made functions. They also work on numpy arrays, so an epilogue is its own reference.

maximum, minimum, exp, log, sqrt, tanh, rint = (
    np.maximum,
    np.minimum,
    np.exp,
    np.log,
    np.sqrt,
    np.tanh,
    np.rint,
)


def where(condition: Any, x: Any, y: Any) -> Any:
    return _call("where", condition, x, y)


def clip(x: Any, low: Any, high: Any) -> Any:
    """`x` limited to [low, high]. A limit of None is no limit."""
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


_IN_PLACE_OF: dict[Any, Callable[..., Any]] = {np.where: where, np.clip: clip, np.round: np.rint}


def relu(x: Any) -> Any:
    """max(x, 0). NaN stays NaN."""
    return maximum(x, 0)


def sigmoid(x: Any) -> Any:
    return _call("fast_divide", 1.0, 1.0 + _call("fast_exp2", -_LOG2_E * x))


def silu(x: Any) -> Any:
    return x * sigmoid(x)


def fast_gelu(x: Any) -> Any:
    """CK's FastGelu: the tanh approximation, with CK's constants."""
    cubic, linear = -2 * _LOG2_E * 0.035677, -2 * _LOG2_E * 0.797885
    return _call("fast_divide", x, 1.0 + _call("fast_exp2", x * (cubic * x * x + linear)))


def gelu(x: Any) -> Any:
    """The exact GELU, through erf."""
    return 0.5 * x * (1.0 + _call("erf", x * math.sqrt(0.5)))
