"""Element-wise functions on intervals of float64: every value that a correct kernel may compute lies inside."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ck_mlir.dtypes import DType, boolean, f32, f64, i32
from ck_mlir.tracing.steps import BITWISE, INTEGRAL, PRIMITIVES, Function, Step

# The error of each primitive, in units of roundoff. The rest are exact.
_ROUNDINGS = {"add": 1, "subtract": 1, "multiply": 1, "divide": 5, "fast_divide": 8, "sqrt": 4, "power": 64}
_NEAR_ZERO = ("log", "log2", "tanh", "erf", "sin", "cos")  # their approximations have an absolute error too
_ROUNDINGS |= {"rsqrt": 8} | dict.fromkeys(("exp", "exp2", "fast_exp2", "expm1", "log1p", *_NEAR_ZERO), 16)


class Interval(NamedTuple):
    """NaN at both ends stands for NaN, and at one end for anything at all."""

    low: Any
    high: Any

    @classmethod
    def exactly(cls, value: Any) -> Interval:
        value = np.asarray(value).astype(np.float64)
        return cls(value, value)

    def widened(self, margin: Any) -> Interval:
        margin = np.where(np.isfinite(margin), margin, 0)
        return Interval(self.low - margin, self.high + margin)

    @property
    def magnitude(self) -> Any:
        return np.maximum(np.abs(self.low), np.abs(self.high))

    @property
    def ends(self) -> tuple[Any, ...]:
        return (self.low,) if self.low is self.high else self


def roundoff(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy).eps) / 2 if dtype.is_float else 0.0


def summation_error(terms: int, accumulator: DType) -> float:
    """Per unit of the partial sums' size. Roundings add up at random, or all one way if the terms are equal."""
    return roundoff(accumulator) * (4 * math.sqrt(terms) + terms / 2)


def convert(x: Interval, source: DType | None, dtype: DType) -> Interval:
    """Rounding is monotonic, so it maps the ends. Integers stay unwrapped, which is `wrap`'s job."""

    def rounded(value: Any) -> Any:
        if not dtype.is_float:
            from_float = source is not None and source.is_float
            limits = (dtype if dtype.bits >= 32 else i32).limits
            return np.trunc(np.clip(np.nan_to_num(value, nan=0), *limits)) if from_float else value
        if source not in (f32, f64) or dtype.is_fp8:
            value = value.astype(np.float64 if dtype is f64 else np.float32)
        if dtype.is_fp8:
            value = np.clip(value, -dtype.largest, dtype.largest)
        return value.astype(dtype.numpy).astype(np.float64)

    ends = [rounded(np.asarray(end, np.float64)) for end in x.ends]
    return Interval(ends[0], ends[-1])


def wrap(value: Any, dtype: DType) -> Any:
    least = dtype.limits[0]
    return (value - least) % 2**dtype.bits + least


def evaluate(function: Function, arguments: Sequence[Interval]) -> Interval:
    values = list(arguments)
    last_use = {operand: i for i, step in enumerate(function.steps) for operand in step.operands}
    for position, step in enumerate(function.steps[len(arguments) :], len(arguments)):
        operands = [values[i] for i in step.operands]
        values.append(_step(step, operands, function.steps[step.operands[0]].dtype if operands else None))
        for i in step.operands:
            if last_use[i] == position and i != function.result:
                values[i] = Interval(None, None)  # full-size arrays add up
    return values[function.result]


def _step(step: Step, operands: list[Interval], source: DType | None) -> Interval:
    name, dtype = step.operation, step.dtype
    if name == "constant":
        return convert(Interval.exactly(float(step.detail)), f64, dtype)
    if name == "convert" and dtype is boolean:
        return _step(Step("not_equal", boolean), [operands[0], Interval.exactly(0)], source)
    if name == "convert":
        converted = convert(operands[0], source, dtype)
        return converted if dtype.is_float else _wrapped(converted, dtype)
    if name == "bitcast" or (name in (*BITWISE, *INTEGRAL) and dtype is not boolean):
        assert source
        return _on_bits(name, operands, source, dtype)
    if name in BITWISE:
        corners = itertools.product(*([np.asarray(end) != 0 for end in x.ends] for x in operands))
        return _hull([PRIMITIVES[name](*corner) for corner in corners])
    if not dtype.is_float and dtype is not boolean and all(x.low is x.high for x in operands):
        whole = PRIMITIVES[name](*(np.asarray(x.low).astype(np.int64) for x in operands))
        return Interval.exactly(wrap(whole, dtype))
    result = _hull([PRIMITIVES[name](*corner) for corner in itertools.product(*(x.ends for x in operands))])
    result = _between_corners(name, operands, result)
    if not dtype.is_float or name not in _ROUNDINGS:
        return result if dtype.is_float or dtype in (boolean, i32) else _wrapped(result, dtype)
    units = _ROUNDINGS[name] + (2 * operands[0].magnitude if "exp" in name else 0)
    info = np.finfo(dtype.numpy)
    margin = units * roundoff(dtype) * (result.magnitude + (name in _NEAR_ZERO)) + float(info.tiny)
    if dtype is f32 and _ROUNDINGS[name] == 1:  # a value that f32 holds needs no rounding, fused or not
        is_held = (result.low == result.high) & (result.low.astype(np.float32) == result.low)
        margin = np.where(is_held & ((result.low == 0) | (result.magnitude >= info.tiny)), 0, margin)
    result = result.widened(margin)
    return Interval(*(np.where(np.abs(end) > info.max, end * np.inf, end) for end in result))


def _wrapped(x: Interval, dtype: DType) -> Interval:
    """An integer whose ends wrap differently may be anything."""
    if x.low is x.high:
        return Interval.exactly(wrap(x.low, dtype))
    low, high = (wrap(end, dtype) for end in x)
    is_whole = high - low == x.high - x.low
    return Interval(np.where(is_whole, low, dtype.limits[0]), np.where(is_whole, high, dtype.limits[1]))


def _on_bits(name: str, operands: list[Interval], source: DType, dtype: DType) -> Interval:
    """Nothing is monotonic here, so an operand that may be either of two values gives any result."""
    values = [np.asarray(x.low if source.is_float else wrap(x.low, source)).astype(source.numpy) for x in operands]
    exact = Interval.exactly(values[0].view(dtype.numpy) if name == "bitcast" else PRIMITIVES[name](*values))
    is_open = functools.reduce(np.logical_or, (x.low != x.high for x in operands))  # NaN has many forms, too
    anything = (np.nan, 0) if dtype.is_float else dtype.limits
    return Interval(*(np.where(is_open, end, exact.low) for end in anything)) if np.any(is_open) else exact


def _hull(corners: Sequence[Any]) -> Interval:
    corners = [np.asarray(corner, np.float64) for corner in corners]
    return Interval(functools.reduce(np.fmin, corners), functools.reduce(np.maximum, corners))


def _between_corners(name: str, operands: list[Interval], result: Interval) -> Interval:
    """The primitives that are not monotonic in each operand."""
    if name in ("equal", "not_equal"):
        x, y = operands
        unsure = (x.low <= y.high) & (y.low <= x.high) & ((x.low < x.high) | (y.low < y.high))
        return Interval(np.where(unsure, 0, result.low), np.where(unsure, 1, result.high))
    if name in ("absolute", "power"):
        return Interval(np.where(_straddles_zero(operands[0]), np.minimum(result.low, 0), result.low), result.high)
    if name in ("sin", "cos"):
        sag = np.square(operands[0].high - operands[0].low) / 8  # how far such a curve can leave its chord
        return Interval(np.maximum(result.low - sag, -1), np.minimum(result.high + sag, 1))
    if name == "copysign" and np.any(crosses := _straddles_zero(operands[0])):
        return _hull([*result, np.where(crosses, 0, result.low)])
    if name == "fast_divide":  # the reciprocal of a huge number is subnormal, and may be flushed
        huge = operands[1].magnitude > 2.0**126
        result = _hull([*result, np.where(huge, 0, result.low)]) if np.any(huge) else result
    if name in ("divide", "fast_divide"):
        pole = _straddles_zero(operands[1])
        return Interval(np.where(pole, -np.inf, result.low), np.where(pole, np.inf, result.high))
    return result


def _straddles_zero(x: Interval) -> Any:
    return (x.low < 0) & (x.high > 0)
