"""Reductions whose terms may be combined in any order. Each keeps the axes that it reduces, with size 1."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ck_mlir.interpreter import bounds, floats, integers
from ck_mlir.interpreter.bounds import Bounds
from ck_mlir.interpreter.elements import Array, Element, Float, Integer, Leeway

COMBINERS = {
    *(f"arith.{name}f" for name in ("add", "mul", "maximum", "minimum", "maxnum", "minnum")),
    *(f"arith.{name}i" for name in ("add", "mul", "and", "or", "xor", "maxs", "mins", "maxu", "minu")),
}


def reduce(combiner: str, start: Bounds, terms: Bounds, axes: Sequence[int], kind: Element, leeway: Leeway) -> Bounds:
    """`start` has size 1 along `axes`, and is as large as `terms` along the others."""
    kept = [axis for axis in range(len(start.shape)) if axis not in axes]
    shape = start.shape

    def in_rows(first: Array, rest: Array) -> Array:
        rows = [x.transpose(*axes, *kept).reshape(-1, math.prod(shape)) for x in (first, rest)]
        return np.concatenate(rows)

    rows = bounds.rearrange(in_rows, start, terms)
    if isinstance(kind, Float) and combiner in ("arith.addf", "arith.mulf"):
        rows = floats.flushed(rows, kind) if kind.name in leeway.flushed else rows
        result = _sum(rows, kind, leeway) if combiner == "arith.addf" else _product(rows, kind)
    else:
        result = _pairwise(combiner, rows, kind, leeway)
    undefined = np.broadcast_to(rows.undefined, rows.shape).any(axis=0)
    return bounds.rearrange(lambda x: x.reshape(shape), result.undefined_where(undefined))


def _pairwise(combiner: str, rows: Bounds, kind: Element, leeway: Leeway) -> Bounds:
    """For the combiners that do not round."""
    while (count := rows.shape[0]) > 1:
        pair = rows[: count // 2], rows[count // 2 : count // 2 * 2]
        if isinstance(kind, Integer):
            merged = integers.apply(combiner, pair, kind)
        else:
            merged = floats.apply(combiner, pair, kind, leeway)
        rows = bounds.rearrange(lambda *parts: np.concatenate(parts), merged, rows[count // 2 * 2 :])
    return rows[0]


def _sum(rows: Bounds, kind: Float, leeway: Leeway) -> Bounds:
    def anywhere(flags: Array) -> Array:
        return np.broadcast_to(flags, rows.shape).any(axis=0)

    low, high = (np.where(np.isfinite(end), end, 0) for end in (rows.low, rows.high))
    size = np.maximum(np.abs(low), np.abs(high))
    total, mass = Bounds(low.sum(axis=0), high.sum(axis=0)), size.sum(axis=0)
    is_exact = ~anywhere(rows.is_open) & (mass * kind.roundoff <= _grain(low, (0,))[0]) & leeway.exact_sums
    total = _with_rounding(total, len(low), mass, _norm(size), is_exact, kind, leeway)

    # Some order may overflow, and infinities of both signs give NaN.
    slack = 1 + len(low) * kind.roundoff
    may_rise = anywhere(rows.high == np.inf) | (np.maximum(high, 0).sum(axis=0) * slack >= kind.largest)
    may_fall = anywhere(rows.low == -np.inf) | (np.minimum(low, 0).sum(axis=0) * slack <= -kind.largest)
    rises, falls = anywhere(rows.low == np.inf), anywhere(rows.high == -np.inf)
    lost = ~np.isfinite(mass)
    low = np.where(rises, np.inf, np.where(may_fall | lost, -np.inf, total.low))
    high = np.where(falls, -np.inf, np.where(may_rise | lost, np.inf, total.high))
    only_nan = (rises & falls) | anywhere(np.isnan(rows.low))
    nan = anywhere(rows.nan) | (may_rise & may_fall) | (not kind.has_infinity) & (may_rise | may_fall)
    return Bounds(np.where(only_nan, np.nan, low), np.where(only_nan, np.nan, high), bounds.uniform(nan))


def _norm(size: Array) -> Array:
    scale = np.maximum(size.max(axis=0), np.finfo(np.float64).tiny)
    return scale * np.sqrt(np.square(size / scale).sum(axis=0))


def _grain(x: Array, axes: Sequence[int]) -> Array:
    """The largest power of two that divides all along those axes."""
    fraction, exponent = np.frexp(x)
    digits = np.ldexp(fraction, 53).astype(np.int64)
    grains = np.where(x == 0, np.inf, np.ldexp((digits & -digits).astype(np.float64), exponent - 53))
    return grains.min(axis=tuple(axes), keepdims=True)


def _with_rounding(
    total: Bounds, count: int, mass: Array, norm: Array, is_exact: Array, kind: Float, leeway: Leeway
) -> Bounds:
    """Widen an exact sum by what rounding can add. `mass` and `norm` are the 1-norm and 2-norm of its terms.

    No order errs by more than `worst`, even if it truncates. That would hide a dropped term in a long sum, so
    `likely` assumes that partial sums grow no faster than the result and a random walk do.
    """
    worst = 2 * count * mass
    likely = (4 * math.sqrt(count) + count / 2) * total.magnitude + (16 * math.sqrt(count) + count / 2) * norm
    underflow = count * (kind.least_normal if kind.name in leeway.flushed else kind.least) * (mass > 0)
    margin = np.fmin(worst, likely) * kind.roundoff * (2 if kind.bits == 64 else 1)  # numpy's own sum rounds too
    if leeway.short_sums:
        terms, unit = leeway.short_sums[0], 2.0 ** -leeway.short_sums[1]
        margin = margin + unit * (terms / 2 * total.magnitude + 32 * norm)
    margin = np.where(is_exact & (mass > underflow / kind.roundoff), 0, margin + underflow)
    return floats.any_zero(Bounds(total.low - margin, total.high + margin))


def _product(rows: Bounds, kind: Float) -> Bounds:
    """It may be anything if some order overflows or underflows."""
    wide = Float("f64", np.float64, 64, 53, 2.0**-1022, np.finfo(np.float64).max)
    total, count = _pairwise("arith.mulf", rows, wide, Leeway()), rows.shape[0]
    drift = np.expm1(count * 2 * kind.roundoff) * np.nan_to_num(total.magnitude, posinf=0)
    sizes = np.abs(np.array(np.broadcast_arrays(rows.low, rows.high)))
    sizes = np.where(np.isfinite(sizes) & (sizes > 0), sizes, 1)
    most, least = np.maximum(sizes.max(axis=0), 1).prod(axis=0), np.minimum(sizes.min(axis=0), 1).prod(axis=0)
    is_lost = (most > kind.largest / 2) | (least < 2 * kind.least_normal)
    return bounds.where(is_lost, Bounds.anything(kind), replace(total, low=total.low - drift, high=total.high + drift))


def sum_of_products(
    start: Bounds, x: Bounds, y: Bounds, axes: Sequence[int], kind: Element, leeway: Leeway
) -> Bounds | None:
    """`start + sum(x * y)` by matrix products, or None if special values need each term to be looked at."""
    if any(np.any(z.nan | z.undefined) for z in (start, x, y)):
        return None

    def contract(a: Array, b: Array) -> Array:
        return _contract(np.broadcast_to(a, x.shape), np.broadcast_to(b, y.shape), axes)

    count = math.prod(max(x.shape[axis], y.shape[axis]) for axis in axes)
    if isinstance(kind, Integer):
        if any(np.any(z.is_open) for z in (start, x, y)):
            return None
        is_small = math.prod(float(np.abs(z.low.astype(np.float64)).max()) for z in (x, y)) * count < 2**53
        total = contract(*(z.low.astype(np.float64 if is_small else np.int64) for z in (x, y)))
        return Bounds.exactly(kind.wrap(start.low + total.astype(np.int64)))

    if kind.name in leeway.flushed:
        start, x, y = (floats.flushed(z, kind) for z in (start, x, y))
    size_x, size_y = x.magnitude, y.magnitude
    mass = start.magnitude + contract(size_x, size_y)
    norm = np.hypot(start.magnitude, np.sqrt(contract(size_x**2, size_y**2)))
    if not np.all((mass * (1 + count * kind.roundoff) < kind.largest) & (norm * math.sqrt(count + 2) >= mass)):
        return None
    middle_x, middle_y = (z.low if z.low is z.high else (z.low + z.high) / 2 for z in (x, y))
    middle, slack = contract(middle_x, middle_y), np.zeros(())
    if np.any(x.is_open):
        slack = slack + contract((x.high - x.low) / 2, size_y)
    if np.any(y.is_open):
        slack = slack + contract(size_x, (y.high - y.low) / 2)
    grain = np.minimum(_grain(middle_x, axes) * _grain(middle_y, axes), _grain(start.low, ()))
    is_exact = (slack == 0) & ~start.is_open & (mass * kind.roundoff <= grain) & leeway.exact_sums
    if leeway.short_sums:
        largest = np.minimum(mass, leeway.short_sums[0] * size_x.max(initial=0) * size_y.max(initial=0))
        is_exact = is_exact & (largest <= grain * 2 ** leeway.short_sums[1])
    total = Bounds(start.low + middle - slack, start.high + middle + slack)
    return _with_rounding(total, count + 1, mass, norm, is_exact, kind, leeway)


def _contract(x: Array, y: Array, axes: Sequence[int]) -> Array:
    """`(x * y).sum(axes, keepdims=True)`, as one batched matrix product."""
    x = x.sum(axis=tuple(axis for axis in axes if y.shape[axis] == 1), keepdims=True)
    y = y.sum(axis=tuple(axis for axis in axes if x.shape[axis] == 1), keepdims=True)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    batch = [axis for axis in kept if x.shape[axis] == y.shape[axis]]
    rows = [axis for axis in kept if x.shape[axis] > y.shape[axis]]
    columns = [axis for axis in kept if x.shape[axis] < y.shape[axis]]

    def matrices(z: Array, *groups: Sequence[int]) -> Array:
        order = [axis for group in groups for axis in group]
        return z.transpose(order).reshape([math.prod(z.shape[axis] for axis in group) for group in groups[:3]])

    product = matrices(x, batch, rows, axes, columns) @ matrices(y, batch, axes, columns, rows)
    order = [*batch, *rows, *columns, *axes]
    sizes = [1 if axis in axes else max(x.shape[axis], y.shape[axis]) for axis in order]
    return product.reshape(sizes).transpose(np.argsort(order))
