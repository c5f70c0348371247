"""Parts of an axis, and joins of them: indexing, concatenation, padding, windows and gathers."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ck_mlir.arguments import as_integer
from ck_mlir.dtypes import boolean
from ck_mlir.errors import OperandError
from ck_mlir.tracing import promotion
from ck_mlir.tracing.axes import as_axes, as_axis, check_lengths, expand_dims, reshape
from ck_mlir.tracing.dispatch import IMPLEMENTED, implements
from ck_mlir.tracing.steps import INDEX, Shape
from ck_mlir.tracing.tape import MAX_STEPS, tape_of
from ck_mlir.tracing.traced import Size, Traced, refuse_run_time


def fixed_length(x: Traced, axis: int, what: str) -> int:
    length = x.lengths[axis]
    return length if isinstance(length, int) else refuse_run_time(length, what)


@implements(np.ndarray.__getitem__)
def _getitem(x: Traced, key: Any) -> Traced:
    items = _one_per_axis(key, x.lengths)
    ranges: dict[int, range] = {}
    for axis, item in enumerate(item for item in items if item is not None):
        if not (isinstance(item, slice) and item.start is item.stop is item.step is None):
            ranges[axis] = _selected(item, fixed_length(x, axis, "a slice"), axis)
    x = _select(x, ranges)
    lengths = iter(x.lengths)
    shape = [1 if item is None else next(lengths) for item in items]
    return reshape(x, [n for n, item in zip(shape, items, strict=True) if item is None or isinstance(item, slice)])


def _one_per_axis(key: Any, shape: Shape) -> list[Any]:
    """The entries of a subscript, with whole slices for the axes that it leaves out."""
    items = list(key) if isinstance(key, tuple) else [key]
    for item in items:
        if isinstance(item, Traced | np.ndarray | list | tuple | bool | np.bool_) and not isinstance(item, Size):
            raise OperandError(
                "indexing by a tensor, a list or a mask cannot be traced. Use integers and slices, or np.where."
            )
    dots = [i for i, item in enumerate(items) if item is Ellipsis]
    missing = len(shape) - sum(item is not None and item is not Ellipsis for item in items)
    if missing < 0 or len(dots) > 1:
        raise OperandError(f"the subscript {key!r} does not fit shape {shape}. Give at most one entry per axis.")
    at = dots[0] if dots else len(items)
    return [*items[:at], *[slice(None)] * missing, *items[at + 1 :]]


def _selected(item: Any, length: int, axis: int) -> range:
    if isinstance(item, slice):
        return range(length)[item]
    if not -length <= operator.index(item) < length:
        raise OperandError(f"index {item} is outside axis {axis}. Use one from {-length} to {length - 1}.")
    return range(item % length, item % length + 1)


def _select(x: Traced, ranges: Mapping[int, range]) -> Traced:
    ranges = {axis: chosen for axis, chosen in ranges.items() if chosen != range(fixed_length(x, axis, "a slice"))}
    if not ranges:
        return x
    shape = tuple(len(ranges[axis]) if axis in ranges else n for axis, n in enumerate(x.lengths))
    steps = [ranges.get(axis, range(1)) for axis in range(x.ndim)]
    spacing = tuple((chosen.start, chosen.step if len(chosen) > 1 else 1) for chosen in steps)
    if all(stride > 0 for _, stride in spacing):
        return x.tape.rearrange("slice", x, detail=spacing, shape=shape)
    return gather(x, [x.tape.positions(shape, axis) * stride + start for axis, (start, stride) in enumerate(spacing)])


def gather(x: Traced, positions: Sequence[Traced]) -> Traced:
    """`x[*positions]`, where those are arithmetic on `Tape.positions` and lie inside `x`."""
    assert len(positions) == x.ndim and all(at.step.dtype is INDEX for at in positions)
    return x.tape.rearrange("gather", x, *positions, shape=x.tape.broadcast_shapes(*(at.lengths for at in positions)))


def windows(x: Traced, axes: Mapping[int, tuple[int, int, int]]) -> Traced:
    """Sliding windows, given the taps, stride and dilation of some axes. The taps become new axes at the end."""
    shape = list(x.lengths)
    for axis, (taps, stride, dilation) in axes.items():
        reach = (taps - 1) * dilation + 1
        shape[axis] = (fixed_length(x, axis, "a window") - reach) // stride + 1
        if shape[axis] == 1:  # the taps alone index the axis then, and linalg wants them to span it
            x = _select(x, {axis: range(reach)})
        shape.append(taps)
    detail = tuple((axis, stride, dilation) for axis, (_, stride, dilation) in axes.items())
    return x.tape.rearrange("windows", x, detail=detail, shape=tuple(shape))


@implements(np.pad)
def pad(array: Traced, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Traced:
    widths = np.broadcast_to(pad_width, (array.ndim, 2))
    if mode != "constant" or np.ndim(constant_values) or widths.dtype.kind != "i" or np.any(widths < 0):
        raise OperandError("np.pad can be traced with one constant value, and widths that are integers from 0 up.")
    if not widths.any():
        return array
    shape = tuple(
        fixed_length(array, axis, "padding") + int(sides.sum()) if sides.any() else array.lengths[axis]
        for axis, sides in enumerate(widths)
    )
    check_lengths(shape)
    tape, dtype = array.tape, array.step.dtype
    if dtype.is_fp8 or isinstance(constant_values, Traced):
        dtype = promotion.working(array.nominal)
    array, filler = tape.convert(array, dtype).typed(array.nominal), tape.lift(constant_values, dtype)
    if 0 in array.lengths:
        return tape.rearrange("broadcast", filler.typed(array.nominal), shape=shape)
    if filler.step.operation not in ("constant", "argument"):
        raise OperandError("np.pad cannot be traced with a computed value. Use a number, or np.concatenate.")
    return tape.rearrange("pad", array, filler, detail=tuple(map(int, widths[:, 0])), shape=shape)


@implements(np.concatenate)
def _concatenate(arrays: Sequence[Any], axis: Any = 0) -> Traced:
    tape = tape_of(*arrays)
    parts = [reshape(tape.lift(x), -1) if axis is None else tape.lift(x) for x in arrays]
    first = parts[0].lengths
    along = as_axis(0 if axis is None else axis, first)
    for x in parts:
        others = (tape.are_equal(a, b) for i, (a, b) in enumerate(zip(first, x.lengths, strict=False)) if i != along)
        if x.ndim != len(first) or not all(others):
            raise OperandError(f"shapes {first} and {x.lengths} cannot be joined: only axis {along} may differ.")
    shape = (*first[:along], sum(fixed_length(x, along, "a join") for x in parts), *first[along + 1 :])
    check_lengths(shape)
    nominal, is_weak = tape.common_type(parts)
    dtype = nominal if all(x.step.dtype is nominal for x in parts) else promotion.working(nominal)
    parts = [tape.convert(x, dtype) for x in [x for x in parts if x.lengths[along]] or parts[:1]]
    joined = tape.record("concatenate", dtype, *parts, detail=along, shape=shape) if len(parts) > 1 else parts[0]
    return Traced(tape, joined.position, nominal, is_weak)


@implements(np.stack)
def _stack(arrays: Sequence[Any], axis: Any = 0) -> Traced:
    return _concatenate([expand_dims(tape_of(*arrays).lift(x), axis) for x in arrays], axis)


@implements(np.hstack)
def _hstack(arrays: Sequence[Any]) -> Traced:
    return _concatenate(arrays, 0 if np.ndim(arrays[0]) == 1 else 1)


@implements(np.vstack)
def _vstack(arrays: Sequence[Any]) -> Traced:
    parts = map(tape_of(*arrays).lift, arrays)
    return _concatenate([x if x.ndim > 1 else reshape(x, (1, -1)) for x in parts])


@implements(np.split)
def _split(ary: Traced, indices_or_sections: Any, axis: Any = 0) -> list[Traced]:
    length, parts = fixed_length(ary, as_axis(axis, ary.lengths), "a split"), indices_or_sections
    if not np.ndim(parts) and (operator.index(parts) < 1 or length % parts):
        raise OperandError(f"an axis of {length} does not split into {parts} equal parts. Pass a divisor, or cuts.")
    return _array_split(ary, parts, axis)


@implements(np.array_split)
def _array_split(ary: Traced, indices_or_sections: Any, axis: Any = 0) -> list[Traced]:
    along, cuts = as_axis(axis, ary.lengths), indices_or_sections
    length = fixed_length(ary, along, "a split")
    if not np.ndim(cuts):
        least, longer = divmod(length, as_integer(cuts, "the number of parts", 1, MAX_STEPS))
        cuts = [part * least + min(part, longer) for part in range(1, cuts)]
    return [_select(ary, {along: range(length)[a:b]}) for a, b in itertools.pairwise([0, *cuts, length])]


@implements(np.take)
def _take(a: Traced, indices: Any, axis: Any = None) -> Traced:
    return a.ravel()[indices] if axis is None else a[(*[slice(None)] * as_axis(axis, a.lengths), indices)]


@implements(np.diff)
def _diff(a: Traced, *, axis: Any = -1) -> Traced:
    later, earlier = _take(a, slice(1, None), axis), _take(a, slice(-1), axis)
    return later ^ earlier if a.nominal is boolean else later - earlier


def _triangle(keeps: Any, m: Traced, k: Any = 0) -> Traced:
    if m.ndim < 2:
        raise OperandError(f"a triangle needs two axes, and shape {m.lengths} has fewer. Broadcast it first.")
    row, column = (m.tape.positions(m.lengths, axis) for axis in (m.ndim - 2, m.ndim - 1))
    return m.tape.apply("where", keeps(column - row, k), m, False)


IMPLEMENTED[np.tril], IMPLEMENTED[np.triu] = (functools.partial(_triangle, x) for x in (operator.le, operator.ge))


@implements(np.lib.stride_tricks.sliding_window_view)
def _sliding_windows(x: Traced, window_shape: Any, axis: Any = None) -> Traced:
    axes = range(x.ndim) if axis is None else [as_axis(int(i), x.lengths) for i in np.ravel(axis)]
    taps = {
        i: (as_integer(n, f"the window on axis {i}", 1, fixed_length(x, i, "a window")), 1, 1)
        for i, n in zip(axes, np.ravel(window_shape), strict=True)
    }
    if len(taps) < len(axes):
        raise OperandError(f"axis={axis!r} names an axis twice. Take the windows in two calls.")
    return windows(x, taps) if taps else x


@implements(np.flip)
def _flip(m: Traced, axis: Any = None) -> Traced:
    return _select(m, {i: range(fixed_length(m, i, "a flip"))[::-1] for i in as_axes(axis, m)})


@implements(np.roll)
def _roll(a: Traced, shift: Any, axis: Any = None) -> Traced:
    if axis is None:
        return reshape(_roll(reshape(a, -1), shift, 0), a.lengths)
    length = fixed_length(a, as_axis(axis, a.lengths), "a roll")
    return _concatenate(_split(a, [-operator.index(shift) % max(length, 1)], axis)[::-1], axis)
