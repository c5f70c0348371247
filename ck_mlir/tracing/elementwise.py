"""numpy's element-wise functions, as primitives or as short formulas of them."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ck_mlir.dtypes import as_dtype, boolean
from ck_mlir.errors import OperandError
from ck_mlir.tracing import promotion
from ck_mlir.tracing.dispatch import IMPLEMENTED, implements
from ck_mlir.tracing.steps import PRIMITIVES, ROUNDING, UFUNCS
from ck_mlir.tracing.tape import tape_of
from ck_mlir.tracing.traced import Traced

_LARGEST_EXPONENT = 64  # of an integer's power, which is multiplied out


def primitive(operation: str, *values: Any) -> Any:
    """Recorded if a value is traced, and otherwise computed."""
    if any(isinstance(x, Traced) for x in values):
        return tape_of(*values).apply(operation, *values)
    return PRIMITIVES[operation](*values)


def _rounding(operation: str, x: Traced) -> Traced:
    return x.tape.apply(operation, x) if x.nominal.is_float or x.tape.accumulator else x


def _logic(operation: str, name: str, *values: Any) -> Traced:
    tape = tape_of(*values)
    return tape.apply(operation, *(tape.truth(x, name) for x in values))


IMPLEMENTED.update(
    {
        **{getattr(np, name): functools.partial(_rounding if name in ROUNDING else primitive, name) for name in UFUNCS},
        **{getattr(np, f"logical_{x}"): functools.partial(_logic, f"bitwise_{x}", x) for x in ("and", "or", "xor")},
        np.logical_not: functools.partial(_logic, "invert", "not"),
        np.positive: lambda x: x,
        np.copy: lambda x: x,
        np.square: lambda x: x * x,
        np.fabs: lambda x: abs(1.0 * x),
        np.log10: lambda x: np.log(x) * math.log10(math.e),
        np.isnan: lambda x: x != x,
        np.isinf: lambda x: abs(x) == math.inf,
        np.isfinite: lambda x: abs(x) < math.inf,
        np.isposinf: lambda x: x == math.inf,
        np.isneginf: lambda x: x == -math.inf,
        np.signbit: lambda x: np.copysign(1.0, x) < 0,
        np.fmax: lambda x, y: np.where((x >= y) | (y != y), x, y),
        np.fmin: lambda x, y: np.where((x <= y) | (y != y), x, y),
    }
)


@implements(np.where)
def where(condition: Any, x: Any, y: Any) -> Any:
    return primitive("where", condition, x, y)


@implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if isinstance(a, Traced) and not a.nominal.is_float:  # numpy takes a limit that the type cannot reach
        low = None if isinstance(low, int) and low < a.nominal.limits[0] else low
        high = None if isinstance(high, int) and high > a.nominal.limits[1] else high
    a = a if low is None else np.maximum(a, low)
    return a if high is None else np.minimum(a, high)


@implements(np.round, np.around)
def _round(a: Traced, decimals: int | None = None) -> Traced:
    if decimals:
        raise OperandError(f"round keeps 0 digits here, not {decimals}. Write round(x * 1e{decimals}) / 1e{decimals}.")
    return _rounding("rint", a)


@implements(np.sign)
def _sign(x: Traced) -> Traced:
    return where(x > 0, 1, x if x.nominal.is_unsigned else where(x < 0, -1, abs(x)))


@implements(np.reciprocal)
def _reciprocal(x: Traced) -> Traced:
    if not x.nominal.is_float:
        raise OperandError(f"reciprocal needs floats, not {x.nominal}. Write 1 / x.")
    return 1 / x


@implements(np.logaddexp)
def _logaddexp(x: Any, y: Any) -> Traced:
    return np.maximum(x, y) + np.log1p(np.exp(where(x == y, 0.0, -abs(1.0 * x - y))))  # two infinities have no gap


@implements(np.nan_to_num)
def _nan_to_num(x: Traced, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Traced:
    if not x.nominal.is_float:
        return x
    largest = x.nominal.largest
    finite = where(x == math.inf, largest if posinf is None else posinf, x)
    return where(x != x, nan, where(x == -math.inf, -largest if neginf is None else neginf, finite))


@implements(pow)
def _power_operator(x: Any, exponent: Any) -> Traced:
    if isinstance(exponent, int) and 1 <= exponent <= 4:
        return x if exponent == 1 else x * x ** (exponent - 1)
    return _power(x, exponent)


@implements(np.power)
def _power(x: Any, exponent: Any) -> Traced:
    tape = tape_of(x, exponent)
    if tape.accumulator:
        return tape.apply("power", x, exponent)
    is_constant = isinstance(exponent, int | float | np.number)
    nominal, is_weak = tape.common_type([tape.lift(x), tape.lift(exponent)], "multiply")
    if not (nominal.is_float or is_weak):
        if not (is_constant and 0 <= exponent <= _LARGEST_EXPONENT):
            raise OperandError(
                f"an integer's power needs a constant exponent from 0 to {_LARGEST_EXPONENT}. "
                "Write 1 << n for a power of two, or make the base a float."
            )
        return functools.reduce(np.multiply, [x] * int(exponent), where(x == x, 1, x))
    if is_constant and exponent in _SHORT_POWERS:
        return _SHORT_POWERS[exponent](x if x.nominal.is_float else 1.0 * x)
    return tape.apply("power", x, exponent)


_SHORT_POWERS: dict[Any, Any] = {
    2: np.square,
    3: lambda x: x * x * x,
    0.5: np.sqrt,
    -0.5: functools.partial(primitive, "rsqrt"),
    -1: np.reciprocal,
}


@implements(np.astype)
def _astype(x: Traced, dtype: Any, *, copy: bool = True) -> Traced:
    """The one place where a function rounds."""
    return x.tape.convert(x, as_dtype(dtype))


@implements(np.ndarray.view)
def _view(x: Traced, dtype: Any) -> Traced:
    kind = as_dtype(dtype)
    if kind.bits != x.nominal.bits or boolean in (kind, x.nominal):
        raise OperandError(
            f"view cannot read {x.nominal} as {kind}: both must be numbers of the same width. Use astype and shifts."
        )
    x = x.tape.convert(x, x.nominal)
    return x if kind is x.nominal else x.tape.record("bitcast", kind, x)


@implements(np.full_like)
def _full_like(a: Traced, fill_value: Any, dtype: Any = None) -> Traced:
    nominal = a.nominal if dtype is None else as_dtype(dtype)
    value = a.tape.lift(fill_value, promotion.working(nominal)).typed(nominal)
    return value if a.tape.accumulator else np.broadcast_to(value, a.shape)  # type: ignore[return-value]


IMPLEMENTED[np.zeros_like] = lambda a, dtype=None: _full_like(a, 0, dtype)
IMPLEMENTED[np.ones_like] = lambda a, dtype=None: _full_like(a, 1, dtype)
