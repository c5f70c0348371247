"""numpy's reductions. Each is a sum, a product, a maximum or a minimum, or is made of those."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ck_mlir.arguments import as_flag
from ck_mlir.dtypes import DType, as_dtype, boolean, i32, i64, u64
from ck_mlir.errors import OperandError
from ck_mlir.signature import MAX_EXTENT
from ck_mlir.tracing import promotion
from ck_mlir.tracing.axes import as_axes, as_axis, count_along, reshape
from ck_mlir.tracing.dispatch import IMPLEMENTED, implements
from ck_mlir.tracing.steps import neutral, product
from ck_mlir.tracing.traced import Traced


def _reduce(combiner: str, x: Traced, axis: Any, keepdims: Any, nominal: DType) -> Traced:
    tape, axes, lengths = x.tape, as_axes(axis, x), x.lengths
    dtype = i32 if not nominal.is_float and nominal.bits < 32 else promotion.working(nominal)
    if 0 in (lengths[i] for i in axes):
        kept = tuple(n for i, n in enumerate(lengths) if i not in axes)
        total = tape.rearrange("broadcast", tape.lift(neutral(combiner, nominal), dtype), shape=kept)
    else:
        total = tape.convert(x, dtype)
        if long := tuple(i for i in axes if lengths[i] != 1):
            kept = tuple(n for i, n in enumerate(lengths) if i not in long)
            total = tape.record("reduce", dtype, total, detail=(combiner, long), shape=kept)
    total = tape.convert(total, promotion.working(nominal)).typed(nominal)
    keeps = as_flag(keepdims, "keepdims")
    return reshape(total, [1 if i in axes else n for i, n in enumerate(lengths) if keeps or i not in axes])


def _accumulate(combiner: str, a: Traced, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Traced:
    if dtype is not None:
        nominal = as_dtype(dtype)
    elif a.nominal.is_float:
        nominal = a.nominal
    else:
        nominal = u64 if a.nominal.is_unsigned and a.nominal is not boolean else i64
    terms = a.tape.convert(a, boolean) if nominal is boolean else a  # or 0.5 would be cut to 0, and -1 would cancel 1
    return _reduce(combiner, terms, axis, keepdims, nominal)


def _extreme(combiner: str, a: Traced, axis: Any = None, *, keepdims: Any = False, initial: Any = None) -> Traced:
    if initial is None and (empty := [i for i in as_axes(axis, a) if a.lengths[i] == 0]):
        raise OperandError(
            f"axis {empty[0]} of shape {a.lengths} is empty, so it has no {combiner}. Reduce over axes with elements."
        )
    extreme = _reduce(combiner, a, axis, keepdims, a.nominal)
    is_neutral = initial is None or (not isinstance(initial, Traced) and initial == neutral(combiner, a.nominal))
    return extreme if is_neutral else a.tape.apply(combiner, extreme, initial)


def _logical(combiner: str, a: Traced, axis: Any = None, *, keepdims: Any = False) -> Traced:
    return _reduce(combiner, a.tape.truth(a, combiner), axis, keepdims, boolean)


@implements(np.mean)
def _mean(a: Traced, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Traced:
    return _reduce("add", a, axis, keepdims, _real_type(a, dtype)) / count_along(a, axis)


@implements(np.var)
def _variance(
    a: Traced, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, correction: Any = None, keepdims: Any = False
) -> Traced:
    """In two passes, since a mean of squares loses the variance of data that lie far from zero."""
    a = a.tape.convert(a, promotion.working(nominal := _real_type(a, dtype))).typed(nominal)
    deviations, lost = a - _mean(a, axis, keepdims=True), ddof if correction is None else correction
    terms = (
        count_along(a, axis)
        if isinstance(lost, int) and lost == 0
        else np.maximum(1.0 * count_along(a, axis) - lost, 0.0)
    )
    return _reduce("add", deviations * deviations, axis, keepdims, nominal) / terms


def _real_type(a: Traced, dtype: Any) -> DType:
    nominal = a.nominal if dtype is None else as_dtype(dtype)
    if dtype is not None and not nominal.is_float:
        raise OperandError(f"a mean or a variance cannot be taken in {nominal}. Pass a float as dtype=.")
    return nominal if nominal.is_float else a.tape.real


@implements(np.linalg.vector_norm)
def _vector_norm(x: Traced, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Traced:
    x = x if x.nominal.is_float else 1.0 * x
    if ord not in (1, 2, math.inf):
        raise OperandError(f"a norm of order {ord!r} cannot be traced. Use 1, 2 or np.inf, or write it out.")
    if ord == 2:
        return np.sqrt((x * x).sum(axis, keepdims=keepdims))
    return abs(x).sum(axis, keepdims=keepdims) if ord == 1 else abs(x).max(axis, keepdims=keepdims, initial=0)


@implements(np.linalg.norm)
def _norm(x: Traced, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Traced:
    if ord is not None and len(as_axes(axis, x)) != 1:
        raise OperandError(f"a matrix norm of order {ord!r} cannot be traced. Pass one axis, or leave the order out.")
    return _vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord is None else ord)


def flat_positions(x: Traced, axes: tuple[int, ...]) -> Traced:
    """Each element's number in row-major order over `axes`."""
    if isinstance(total := product([x.lengths[i] for i in axes]), int) and total > MAX_EXTENT:
        raise OperandError(f"positions are counted over {total} elements; the limit is {MAX_EXTENT}. Split the call.")
    flat = x.tape.lift(0, i32)
    for i, axis in enumerate(axes):
        position = x.tape.positions(x.lengths, axis)
        flat = flat * x.tape.index(x.lengths[axis]) + position if i else position
    return flat


def first_position(x: Traced, extreme: Traced, axis: Any, keepdims: Any) -> Traced:
    """Where `x` first has its maximum or minimum, which is given with its axes kept. That is NaN if any element is."""
    is_extreme = (x == extreme) | (x != x) if x.nominal.is_float else x == extreme
    positions = x.tape.convert(flat_positions(x, as_axes(axis, x)), i32)
    return _reduce("minimum", x.tape.apply("where", is_extreme, positions, MAX_EXTENT), axis, keepdims, i32).typed(i64)


def _position_of(combiner: str, a: Traced, axis: Any = None, *, keepdims: Any = False) -> Traced:
    axis = None if axis is None else as_axis(axis, a.lengths)
    return first_position(a, _extreme(combiner, a, axis, keepdims=True), axis, keepdims)


IMPLEMENTED.update(
    {
        np.sum: functools.partial(_accumulate, "add"),
        np.prod: functools.partial(_accumulate, "multiply"),
        np.max: functools.partial(_extreme, "maximum"),
        np.min: functools.partial(_extreme, "minimum"),
        np.amax: functools.partial(_extreme, "maximum"),
        np.amin: functools.partial(_extreme, "minimum"),
        np.argmax: functools.partial(_position_of, "maximum"),
        np.argmin: functools.partial(_position_of, "minimum"),
        np.any: functools.partial(_logical, "maximum"),
        np.all: functools.partial(_logical, "minimum"),
        np.std: lambda *arguments, **options: np.sqrt(_variance(*arguments, **options)),
        np.ptp: lambda a, axis=None, *, keepdims=False: a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims),
        np.nansum: lambda a, *arguments, **options: np.where(a != a, 0, a).sum(*arguments, **options),
        np.count_nonzero: lambda a, axis=None, *, keepdims=False: (a != 0).sum(axis, keepdims=keepdims),
    }
)
