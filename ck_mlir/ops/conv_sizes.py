"""Leaving a convolution's batch and image sizes to run time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ck_mlir.errors import OperandError
from ck_mlir.ops.conv_geometry import Geometry, Window
from ck_mlir.signature import Extent, SizePromise, TensorType

_NAMES = {"N": "batch", "D": "depth", "H": "height", "W": "width"}
_LONGEST = 2**30  # an image's axis, so that positions in its padding can be counted in 32 bits too


@dataclass(frozen=True)
class RunTimeSizes:
    """The names of the sizes that are left open, by the letters of the input's axes and of the output's."""

    geometry: Geometry
    from_outputs: bool  # whether the output's sizes are given, and the input's follow

    def names(self, of_output: bool) -> dict[str, str]:
        differ = {w.axis for w in self.geometry.windows if of_output and not _keeps_size(w)}
        return {axis: "out_" * (axis in differ) + _NAMES[axis] for axis in self.geometry.run_time_axes}

    @property
    def promises(self) -> list[SizePromise]:
        found, inputs, outputs = [], self.names(False), self.names(True)
        for w in (w for w in self.geometry.windows if w.axis in inputs):
            size, count = inputs[w.axis], outputs[w.axis]
            found.append(SizePromise(count if self.from_outputs else size, least=1, most=_LONGEST // w.stride))
            if size != count and self.from_outputs:
                found.append(SizePromise(size, least=1, factors=(count,), times=w.stride, plus=w.spare))
            elif size != count:
                plus = w.left + w.right - w.reach + w.stride
                found.append(SizePromise(count, least=1, factors=(size,), plus=plus, over=w.stride))
        return found


def _keeps_size(window: Window) -> bool:
    return window.stride == 1 and window.outputs == window.size


def left_open(geometry: Geometry, letters: str, from_outputs: bool) -> Geometry:
    """The same geometry for all sizes of these axes. Its own then only stand in for them."""
    known = [axis for axis in geometry.layout if axis in _NAMES]
    if not isinstance(letters, str) or not set(letters.upper()) <= set(known):
        raise OperandError(f"dynamic={letters!r} must be a string of the letters {', '.join(known).lower()}.")
    axes = "".join(axis for axis in known if axis in letters.upper())

    def standing_in(w: Window) -> Window:
        # Many inputs give one size of output. The input's gradient keeps the example's remainder.
        return replace(w, size=w.reach * w.stride + w.size % w.stride * from_outputs) if w.axis in axes else w

    batch = 2 if "N" in axes else geometry.batch
    return replace(geometry, batch=batch, windows=tuple(map(standing_in, geometry.windows)), run_time_axes=axes)


def loosened(tensor: TensorType, name: str, lengths: Sequence[Extent]) -> tuple[TensorType, list[SizePromise]]:
    """The tensor with these lengths. If it has no gaps, its strides follow from them. Otherwise they are open too."""
    if tuple(lengths) == tensor.shape:
        return tensor, []
    shape, given, rank = tensor.shape_at({}), tensor.strides_at({}), len(lengths)
    orders = (range(rank), [0, *range(2, rank), *range(1, min(rank, 2))], sorted(range(rank), key=lambda x: -given[x]))
    order = next((list(x) for x in orders if _is_packed(shape, given, x)), None)
    strides: dict[int, Extent] = {}
    promises = []
    for axis in range(rank):
        if order is None:
            inner = [lengths[x] for x in range(rank) if x != axis and 0 < given[x] <= given[axis]]
            is_fixed = shape[axis] > 1 and all(isinstance(x, int) for x in inner)
            strides[axis] = given[axis] if is_fixed or lengths[axis] == 1 else f"{name}_stride{axis}"
            continue
        inner = [lengths[x] for x in order[order.index(axis) + 1 :]]
        times, factors = math.prod(x for x in inner if isinstance(x, int)), [x for x in inner if isinstance(x, str)]
        strides[axis] = f"{name}_stride{axis}" if factors else times
        promises += [SizePromise(f"{name}_stride{axis}", factors=tuple(factors), times=times)] * bool(factors)
    return TensorType(tensor.dtype, tuple(lengths), tuple(strides.values()), tensor.offset), promises


def _is_packed(shape: Sequence[int], strides: Sequence[int], order: Sequence[int]) -> bool:
    places = [(x, math.prod(shape[y] for y in order[i + 1 :])) for i, x in enumerate(order)]
    return all(shape[axis] == 1 or strides[axis] == place > 0 for axis, place in places)


def lengths_of(tensor: TensorType, full: TensorType, layout: str, names: Mapping[str, str]) -> list[Extent]:
    """Of a tensor that is broadcast to `full`, whose axes `layout` names."""
    skipped = len(full.shape) - len(tensor.shape)
    axes = zip(tensor.shape, full.shape[skipped:], layout[skipped:], strict=True)
    is_whole = tensor.shape == full.shape
    return [names.get(axis, size) if size == whole and (is_whole or size != 1) else size for size, whole, axis in axes]
