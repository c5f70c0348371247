"""What each element of a value may be."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ck_mlir.interpreter.elements import Array, Element, Float

_NO = np.False_


@dataclass(frozen=True)
class Bounds:
    """An interval for each element: in float64, or in int64 for integers.

    -0.0 counts as below 0.0. An element that can only be NaN has NaN at both ends. The flags broadcast.
    """

    low: Array
    high: Array  # the same object as `low` where that is known to be enough
    nan: Array = _NO  # it may be NaN too
    undefined: Array = _NO  # it is poison, or was never written, so any bits are right

    @classmethod
    def exactly(cls, value: Array) -> Bounds:
        return cls(value, value, uniform(np.isnan(value)) if value.dtype.kind == "f" else _NO)

    @classmethod
    def of(cls, value: Array, element: Element) -> Bounds:
        """The numbers of an array, or one Python number, as that type holds them."""
        if isinstance(element, Float):
            return cls.exactly(element.round(np.asarray(value).astype(np.float64)))
        return cls.exactly(element.wrap(value))

    @classmethod
    def anything(cls, element: Element) -> Bounds:
        if isinstance(element, Float):
            return cls(np.float64(-np.inf), np.float64(np.inf), np.True_)
        return cls(np.int64(element.lowest), np.int64(element.largest))

    @classmethod
    def unwritten(cls, shape: Sequence[int], element: Element) -> Bounds:
        return replace(cls.of(0, element), undefined=np.True_).broadcast(shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(*map(np.shape, (self.low, self.high, self.nan, self.undefined)))

    @property
    def ends(self) -> list[Array]:
        return [self.low] if self.low is self.high else [self.low, self.high]

    @property
    def magnitude(self) -> Array:
        return functools.reduce(np.maximum, map(np.abs, self.ends))

    @property
    def is_open(self) -> Array:
        """Where it may be more than one number."""
        return _NO if self.low is self.high else self.low < self.high

    def allows(self, result: Array) -> Array:
        """Which elements of a kernel's result are right. The sign of a zero is not held against it."""
        with np.errstate(invalid="ignore"):
            value = np.asarray(result).astype(self.low.dtype)
            value = -value if np.asarray(result).dtype == bool else value
            return ((self.low <= value) & (value <= self.high)) | (self.nan & (value != value)) | self.undefined

    def broadcast(self, shape: Sequence[int]) -> Bounds:
        return rearrange(lambda x: np.broadcast_to(x, shape), self)

    def undefined_where(self, condition: Array) -> Bounds:
        return replace(self, undefined=self.undefined | condition) if np.any(condition) else self

    def __getitem__(self, index: Array) -> Bounds:
        return rearrange(lambda x: x[index], self)


def uniform(flags: Array) -> Array:
    """One False in place of many, which keeps later steps cheap."""
    return flags if np.any(flags) else _NO


def rearrange(move: Callable[..., Array], *sources: Bounds) -> Bounds:
    """Apply a function that only moves elements, such as a transpose or a concatenation."""
    shapes = [x.shape for x in sources]

    def moved(field: str) -> Array:
        return move(*(np.broadcast_to(getattr(x, field), shape) for x, shape in zip(sources, shapes, strict=True)))

    def flags(field: str) -> Array:
        """A small piece is quicker to move than the whole tensor is to search."""
        given = [getattr(x, field) for x in sources]
        return uniform(moved(field)) if any(np.size(x) > np.size(low) or np.any(x) for x in given) else _NO

    low = moved("low")
    high = low if all(x.low is x.high for x in sources) else moved("high")
    return Bounds(low, high, flags("nan"), flags("undefined"))


def where(condition: Array, then: Bounds, otherwise: Bounds) -> Bounds:
    if not np.any(condition) and np.ndim(condition) == 0:
        return otherwise
    return rearrange(lambda x, y: np.where(condition, x, y), then, otherwise)


def lower(x: Array, y: Array) -> Array:
    """The minimum that passes over NaN and prefers -0.0."""
    least = np.fmin(x, y)
    return np.where((x == 0) & (y == 0), -(-x - y), least) if _has_zero(least) else least


def higher(x: Array, y: Array) -> Array:
    most = np.fmax(x, y)
    return np.where((x == 0) & (y == 0), x + y, most) if _has_zero(most) else most


def _has_zero(x: Array) -> bool:
    return x.dtype.kind == "f" and not np.all(x)


def spanning(values: Sequence[Array]) -> Bounds:
    """The narrowest bounds that hold all those arrays."""
    if len(values) == 1:
        return Bounds.exactly(np.asarray(values[0]))
    nan = uniform(functools.reduce(np.logical_or, (x != x for x in values)))
    return Bounds(functools.reduce(lower, values), functools.reduce(higher, values), nan)


def either(x: Bounds, y: Bounds) -> Bounds:
    return Bounds(lower(x.low, y.low), higher(x.high, y.high), x.nan | y.nan, x.undefined | y.undefined)


def truth(may_hold: Array, may_fail: Array) -> Bounds:
    """An i1."""
    low, high = -np.asarray(may_hold, np.int64), np.asarray(may_fail, np.int64) - 1
    return Bounds(low, low if np.array_equal(low, high) else high)


def select(condition: Bounds, then: Bounds, otherwise: Bounds) -> Bounds:
    chosen = where(condition.low != 0, then, otherwise)
    if np.any(condition.is_open):
        chosen = where(condition.is_open, either(then, otherwise), chosen)
    return chosen.undefined_where(condition.undefined)
