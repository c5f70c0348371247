"""The arith and math ops on floats.

A function is evaluated at the ends of its operands and at the points between them where it turns or
stops. An op's result may also stay unrounded, since a compiler may fuse it into the next one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ck_mlir.interpreter import bounds
from ck_mlir.interpreter.bounds import Bounds
from ck_mlir.interpreter.elements import F32, Array, Float, Leeway

_ZERO = (-0.0, 0.0)


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Array]
    error: float | None = None  # in units of roundoff. 0 is correctly rounded, and None needs no rounding.
    turns: tuple[float, ...] = ()  # between these, it is monotonic in each operand


def _elementwise(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return lambda x: np.asarray(np.frompyfunc(function, 1, 1)(x), np.float64)


def round_half_away(x: Array) -> Array:
    return np.where(np.abs(x - np.trunc(x)) == 0.5, x + np.copysign(0.5, x), np.rint(x))


def _power(x: Array, y: Array) -> Array:
    """numpy takes a square root for an exponent of 0.5, which is not C's `pow` at -inf and -0.0."""
    return np.power(np.where((y == 0.5) & ((x == -np.inf) | (x == 0)), np.abs(x), x), y)


def _keeping_nan(extreme: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda x, y: np.where(np.isnan(x) | np.isnan(y), np.nan, extreme(x, y))


RULES = {
    "arith.addf": Rule(np.add, 0),
    "arith.subf": Rule(np.subtract, 0),
    "arith.mulf": Rule(np.multiply, 0, (0.0,)),
    "arith.divf": Rule(np.divide, 5, _ZERO),
    "arith.remf": Rule(np.fmod, None, _ZERO),
    "arith.negf": Rule(np.negative),
    "arith.maximumf": Rule(_keeping_nan(bounds.higher)),
    "arith.minimumf": Rule(_keeping_nan(bounds.lower)),
    "arith.maxnumf": Rule(bounds.higher),
    "arith.minnumf": Rule(bounds.lower),
    "arith.maximumnumf": Rule(bounds.higher),
    "arith.minimumnumf": Rule(bounds.lower),
    "math.absf": Rule(np.abs, None, (0.0,)),
    "math.copysign": Rule(np.copysign, None, _ZERO),
    "math.ceil": Rule(np.ceil),
    "math.floor": Rule(np.floor),
    "math.trunc": Rule(np.trunc),
    "math.round": Rule(round_half_away),
    "math.roundeven": Rule(np.rint),
    "math.sqrt": Rule(np.sqrt, 4, _ZERO),
    "math.rsqrt": Rule(lambda x: 1 / np.sqrt(x), 8, _ZERO),
    "math.cbrt": Rule(np.cbrt, 16),
    "math.exp": Rule(np.exp, 16),
    "math.exp2": Rule(np.exp2, 16),
    "math.expm1": Rule(np.expm1, 16),
    "math.log": Rule(np.log, 16, (0.0,)),
    "math.log2": Rule(np.log2, 16, (0.0,)),
    "math.log10": Rule(np.log10, 16, (0.0,)),
    "math.log1p": Rule(np.log1p, 16, (-1.0,)),
    "math.powf": Rule(_power, 64, (*_ZERO, 1.0, -1.0)),
    "math.sin": Rule(np.sin, 16),
    "math.cos": Rule(np.cos, 16),
    "math.tan": Rule(np.tan, 16),
    "math.asin": Rule(np.arcsin, 16, (-1.0, 1.0)),
    "math.acos": Rule(np.arccos, 16, (-1.0, 1.0)),
    "math.atan": Rule(np.arctan, 16),
    "math.atan2": Rule(np.arctan2, 16, _ZERO),
    "math.sinh": Rule(np.sinh, 16),
    "math.cosh": Rule(np.cosh, 16, (0.0,)),
    "math.tanh": Rule(np.tanh, 16),
    "math.asinh": Rule(np.arcsinh, 16),
    "math.acosh": Rule(np.arccosh, 16, (1.0,)),
    "math.atanh": Rule(np.arctanh, 16, (-1.0, 1.0)),
    "math.erf": Rule(_elementwise(math.erf), 16),
    "math.erfc": Rule(_elementwise(math.erfc), 64),
}


def apply(name: str, operands: Sequence[Bounds], kind: Float, leeway: Leeway, approximate: bool = False) -> Bounds:
    """`approximate` is for the fast-math flags that allow the hardware's own reciprocal and exponential."""
    rule, flushes = RULES[name], approximate or kind.name in leeway.flushed
    operands = [flushed(x, kind) for x in operands] if flushes else operands
    candidates = itertools.product(*(_candidates(x, rule.turns) for x in operands))
    result = _between_candidates(name, operands, bounds.spanning([rule.function(*x) for x in candidates]))
    if name == "arith.divf" and approximate:  # the reciprocal of a huge number is subnormal
        huge = operands[1].magnitude > 1 / kind.least_normal
        result = bounds.where(huge, bounds.either(result, Bounds.exactly(operands[0].low * 0)), result)
    if rule.error:
        result = _widened(result, _error(name, operands, result, kind, approximate))
    elif name == "arith.mulf" and kind.bits == 64:
        result = _unrounded_product(result, operands, kind)
    elif name in ("arith.addf", "arith.subf") and kind.bits < 64:  # a term that float64 loses may break a tie
        ends = result.low, result.high
        if any(np.any(kind.round(end) != end) for end in result.ends):
            result = _widened(result, [np.spacing(abs(end)) * (kind.round(end) != end) for end in ends])
    if rule.error is not None:
        result = rounded_or_not(result, kind)
    return flushed(result, kind) if flushes else result


def _candidates(x: Bounds, turns: Sequence[float]) -> list[Array]:
    points = x.ends
    if x.low is not x.high:
        for turn in turns:
            if np.any(inside := _is_below(x.low, turn) & _is_below(turn, x.high)):
                points.append(np.where(inside, turn, x.low))
    if np.any(x.nan) and np.any(x.nan & ~np.isnan(x.low)):
        points.append(np.where(x.nan, np.nan, x.low))
    return points


def _is_below(x: Array, y: Array) -> Array:
    return (x < y) | ((x == y) & np.signbit(x) & ~np.signbit(y))


def _between_candidates(name: str, operands: Sequence[Bounds], result: Bounds) -> Bounds:
    """Widen the result of a function that is not monotonic between its turns."""
    x, y = operands[0], operands[-1]
    if name in ("math.sin", "math.cos", "math.tan") and np.any(x.is_open):
        width = x.high - x.low
        if name == "math.tan":
            crosses_pole = (width > 3) | (np.tan(x.low) > np.tan(x.high))
            return bounds.where(crosses_pole, Bounds(np.float64(-np.inf), np.float64(np.inf), result.nan), result)
        sag = np.where(x.is_open, width * width / 8, 0)  # how far such a curve can leave its chord
        low, high = np.fmax(result.low - sag, -1), np.fmin(result.high + sag, 1)
        return bounds.where(x.is_open, Bounds(low, high, result.nan), result)
    if name == "arith.remf":
        turns = [np.trunc(a / b) for a in x.ends for b in y.ends]
        wraps = (x.is_open | y.is_open) & ~(bounds.spanning(turns).magnitude < 2**24) | bounds.spanning(turns).is_open
        return bounds.where(wraps, Bounds(-y.magnitude, y.magnitude, result.nan), result)
    if name == "math.powf":  # some of the exponents may be whole
        return bounds.where(np.signbit(x.low) & y.is_open, Bounds.anything(F32), result)
    if name == "math.copysign" and np.any(y.nan):  # a NaN may have either sign
        return bounds.where(y.nan, Bounds(-x.magnitude, x.magnitude, x.nan), result)
    if name in ("arith.maxnumf", "arith.minnumf"):  # of two zeros, either may be chosen
        return bounds.where((x.low <= 0) & (x.high >= 0) & (y.low <= 0) & (y.high >= 0), any_zero(result), result)
    return result


def _error(name: str, operands: Sequence[Bounds], result: Bounds, kind: Float, approximate: bool) -> list[Array]:
    """How far each end may move. Narrow types are computed in f32, or by an instruction that is off by an ulp."""
    rule = RULES[name]
    units = rule.error * (2 if approximate else 1)  # type: ignore[operator]
    if name in ("math.exp", "math.exp2") and approximate:  # the argument is scaled, and rounded
        units = units + 2 * np.minimum(operands[0].magnitude, 1000)
    if name == "math.powf" and (kind.bits == 64 or approximate):  # computed as exp(y log x)
        units = units + 4 * np.minimum(np.abs(np.log(result.magnitude)), 1000)
    relative = np.maximum(units * min(kind.roundoff, F32.roundoff), 2 * kind.roundoff)
    at_least = approximate and name.startswith(("math.log", "math.sin", "math.cos", "math.tan", "math.erf"))
    return [relative * (np.abs(end) + at_least) + 2 * kind.least * (end != 0) for end in (result.low, result.high)]


def _unrounded_product(product: Bounds, factors: Sequence[Bounds], kind: Float) -> Bounds:
    """numpy has rounded a product of two f64. Fused into a sum, it would have more digits and could not overflow."""
    x, y = factors
    is_exact = (F32.round(x.low) == x.low) & (F32.round(y.low) == y.low) & ~(x.is_open | y.is_open)
    ends = product.low, product.high
    product = _widened(product, [np.where(is_exact | (end == 0), 0, np.spacing(abs(end))) for end in ends])
    may_be_finite = ~((x.low == np.inf) | (x.high == -np.inf) | (y.low == np.inf) | (y.high == -np.inf))
    limit = np.where(may_be_finite, kind.largest, np.inf)
    return replace(product, low=np.minimum(product.low, limit), high=np.maximum(product.high, -limit))


def _widened(x: Bounds, margins: Sequence[Array]) -> Bounds:
    """An infinity stays."""
    below, above = margins
    low = np.where((below > 0) & np.isfinite(x.low), x.low - below, x.low)
    high = np.where((above > 0) & np.isfinite(x.high), x.high + above, x.high)
    return replace(x, low=low, high=high)


def rounded(x: Bounds, kind: Float, to_whole: Callable[[Array], Array] = np.rint) -> Bounds:
    """In a type with no infinity, overflow gives NaN or the largest number."""
    ends = [kind.round(end, to_whole) for end in x.ends]
    if kind.has_infinity:
        return replace(x, low=ends[0], high=ends[-1])
    nan = bounds.uniform(x.nan | np.isinf(ends[0]) | np.isinf(ends[-1]))
    ends = [np.clip(end, -kind.largest, kind.largest) for end in ends]
    return replace(x, low=ends[0], high=ends[-1], nan=nan)


def rounded_at_any_scale(x: Bounds, kind: Float) -> Bounds:
    """An online softmax rounds a weight relative to the maximum so far, and scales the sums down afterwards."""
    errors = [np.maximum(np.abs(end) * kind.roundoff, kind.least / 2 * (end != 0)) for end in (x.low, x.high)]
    return bounds.either(rounded(x, kind), _widened(x, errors))


def rounded_or_not(x: Bounds, kind: Float) -> Bounds:
    if kind.bits == 64:
        return x
    nearest = rounded(x, kind)
    if x.low is x.high and np.array_equal(nearest.low, x.low, equal_nan=True):
        return nearest
    return bounds.either(x, nearest)


def flushed(x: Bounds, kind: Float) -> Bounds:
    """A subnormal may be taken for zero."""
    small = [(np.abs(end) < kind.least_normal) & (end != 0) for end in x.ends]
    if not any(map(np.any, small)):
        return x
    low, high = np.where(small[0] & (x.low > 0), 0.0, x.low), np.where(small[-1] & (x.high < 0), -0.0, x.high)
    return any_zero(replace(x, low=low, high=high), among=small[0] | small[-1])


def any_zero(x: Bounds, among: Array = True) -> Bounds:
    """A zero may have either sign."""
    if np.all(x.low) and np.all(x.high):
        return x
    low, high = np.where(among & (x.low == 0), -0.0, x.low), np.where(among & (x.high == 0), 0.0, x.high)
    return replace(x, low=low, high=high)


def whole_power(x: Bounds, n: Bounds, kind: Float, leeway: Leeway) -> Bounds:
    """`math.fpowi`, which may multiply repeatedly and then take the reciprocal."""
    ends = [end.astype(np.float64) for end in n.ends]
    power = apply("math.powf", [x, Bounds(ends[0], ends[-1])], kind, leeway)
    drift = np.expm1(np.minimum(np.abs(n.magnitude * 2.0 * kind.roundoff), 700))
    power = rounded_or_not(_widened(power, [drift * np.abs(power.low), drift * np.abs(power.high)]), kind)
    tiny, huge = 4 * kind.least_normal, kind.largest / 4  # beyond these, a step on the way may overflow
    low = np.where(power.low < -huge, -np.inf, np.where(np.abs(power.low) < tiny, -tiny, power.low))
    high = np.where(power.high > huge, np.inf, np.where(np.abs(power.high) < tiny, tiny, power.high))
    return replace(power, low=low, high=high)
