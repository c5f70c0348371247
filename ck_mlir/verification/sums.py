"""How far a long sum in floating point may be from the true one. docs/numerics.md gives the reasons."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from ck_mlir.dtypes import DType
from ck_mlir.targets import SHORT_SUM, SHORT_SUM_BITS, Target
from ck_mlir.verification.intervals import Interval, roundoff, summation_error, wrap
from ck_mlir.verification.oracle import Data

LONG_SUM = 4096  # beyond this many terms, the tolerance on random data nears the size of a small one
_ALIGNED_PRODUCTS = 16  # a matrix instruction may cut each of this many products to the last bit of the largest
_SHORT_UNIT = 2.0**-SHORT_SUM_BITS
_SHORT_CUTS = SHORT_SUM // 32 * 34  # each instruction cuts its 32 products, the sum so far, and its result


@dataclass(frozen=True)
class Factor:
    """An operand's elements, and by how much each may differ from what the matrix instruction sees."""

    values: np.ndarray
    slack: np.ndarray | None
    least_normal: Any = 0  # of an fp8 type, whose subnormal numbers are aligned as if they were this large

    @classmethod
    def of(cls, x: Interval, dtype: DType, target: Target) -> Factor:
        is_known = x.low is x.high
        values, slack = (x.low, 0) if is_known else ((x.low + x.high) / 2, np.nan_to_num((x.high - x.low) / 2))
        values = values if dtype.is_float else wrap(values, dtype)
        slack = slack + flushed(values, dtype, target)
        return cls(values, slack if np.any(slack) else None, _tiny(dtype) if dtype.is_fp8 else 0)

    @property
    def aligned_sizes(self) -> np.ndarray:
        return np.where(self.values == 0, 0, np.maximum(np.abs(self.values), self.least_normal))


def flushed(values: np.ndarray, dtype: DType, target: Target) -> Any:
    """What is lost where subnormal factors count as zero. Below f32's range that can happen on any chip."""
    if not dtype.is_float or (dtype not in target.mma_flushes and _tiny(dtype) > np.finfo(np.float32).tiny):
        return np.zeros(())
    return np.where(np.abs(values) < _tiny(dtype), np.abs(values), 0)


@dataclass
class SumOfProducts:
    """Bounds of `product(a, b)`, whose terms may be added a part at a time."""

    product: Callable[[np.ndarray, np.ndarray], np.ndarray]
    terms: int
    accumulator: DType
    data: Data
    target: Target
    sums_shortly: bool = False
    _aligned_sizes: Any = field(default=0, init=False)  # for short sums of given data
    _total: Any = field(default=0, init=False)
    _sizes: Any = field(default=0, init=False)  # the sum of the terms' magnitudes for given data, else of their squares
    _slack: Any = field(default=0, init=False)
    _quantum: float = field(default=math.inf, init=False)  # every term is a multiple of it
    _largest_term: float = field(default=0, init=False)

    def add(self, a: Factor, b: Factor) -> None:
        x, y = a.values, b.values
        self._total += self.product(x, y)
        if self.accumulator.is_float:
            self._sizes += self.product(np.abs(x), np.abs(y)) if self.data is Data.GIVEN else self.product(x * x, y * y)
        if self.sums_shortly and self.data is Data.GIVEN:
            self._aligned_sizes += self.product(a.aligned_sizes, b.aligned_sizes)
        if self.accumulator.is_float and self.data is Data.WHOLE:
            self._quantum = min(self._quantum, quantum(x) * quantum(y))
            self._largest_term = max(self._largest_term, np.abs(x).max(initial=0) * np.abs(y).max(initial=0))
        if a.slack is not None:
            self._slack += self.product(a.slack, np.abs(y) + (0 if b.slack is None else b.slack))
        if b.slack is not None:
            self._slack += self.product(np.abs(x), b.slack)

    def bounds(self) -> Interval:
        if not self.accumulator.is_float:
            sums, margin = Interval.exactly(wrap(self._total, self.accumulator)), self._slack
            return sums.widened(margin) if np.any(margin) else sums
        margin = self._slack + (self._in_any_order() if self.data is Data.GIVEN else self._in_random_order())
        low, high = sums = Interval.exactly(self._total)
        if np.any(margin):
            low, high = sums.widened(margin)
        if self.data is Data.GIVEN:  # a partial sum that overflows may end as either infinity, or as NaN
            may_overflow = np.isfinite(self._total) & (self._partial_sums() > np.finfo(self.accumulator.numpy).max)
            low = np.where(may_overflow, np.nan, low) if np.any(may_overflow) else low
        return Interval(low, high)

    def _partial_sums(self) -> Any:
        """The sum of the terms of one sign, which none can pass."""
        return (self._sizes + np.abs(self._total)) / 2

    def _in_any_order(self) -> Any:
        rounding = self.terms * self._partial_sums() + min(self.terms, _ALIGNED_PRODUCTS) * self._sizes
        short = _SHORT_UNIT * _SHORT_CUTS * self._aligned_sizes
        return short + roundoff(self.accumulator) * rounding + (self._sizes > 0) * self.terms * _tiny(self.accumulator)

    def _in_random_order(self) -> Any:
        size, swing = np.abs(self._total), 4 * np.sqrt(self._sizes)
        margin = random_order_error(self.terms, size, swing, self.accumulator, self.sums_shortly)
        if self.data is not Data.WHOLE:
            return margin
        is_exact = fits(size + 2 * swing, self._quantum, self.accumulator) & (self._slack == 0)
        if self.sums_shortly:
            is_exact &= np.minimum(size + 2 * swing, SHORT_SUM * self._largest_term) * _SHORT_UNIT <= self._quantum
        return np.where(is_exact, np.minimum(margin, stray(self.terms, self._largest_term, self.target)), margin)


def random_order_error(terms: int, size: Any, swing: Any, accumulator: DType, sums_shortly: bool = False) -> Any:
    """Of a sum of this size, whose partial sums stay within `swing` of a straight line to it."""
    swaying = roundoff(accumulator) * (4 * math.sqrt(terms) + terms / 8)
    short = _SHORT_UNIT * (SHORT_SUM / 2 * size + 8 * swing) if sums_shortly else 0
    return summation_error(terms, accumulator) * size + swaying * swing + short


def stray(terms: int, largest_term: float, target: Target) -> float:
    """How far this chip's matrix instructions may be from a sum of small integers of both signs."""
    return 0 if target.sums_exactly else 2**-24 * (16 * math.sqrt(terms) + terms / 16) * largest_term


def fits(partial_sums: Any, unit: float, accumulator: DType) -> Any:
    """Whether sums of multiples of `unit` are exact, with two bits to spare for how matrix instructions align them."""
    return partial_sums <= unit / roundoff(accumulator) / 4


def quantum(values: np.ndarray) -> float:
    """The largest power of two that divides them all."""
    if not np.isfinite(values).all():
        return 0
    fractions, exponents = np.frexp(values[values != 0])
    bits = np.ldexp(fractions, 53).astype(np.int64)
    return float(np.ldexp((bits & -bits).astype(np.float64), exponents - 53).min(initial=2.0**128))


def _tiny(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy).tiny)
