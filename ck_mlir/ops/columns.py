"""A convolution's windows, spelled out: im2col, and its transpose col2im."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ck_mlir.ops.conv_geometry import LAYOUTS
from ck_mlir.ops.formula import Formula
from ck_mlir.ops.pool_geometry import Pooling, input_lengths
from ck_mlir.ops.rows import check_tensor
from ck_mlir.tracing import gather
from ck_mlir.tracing.steps import Shape
from ck_mlir.tracing.traced import refuse_run_time


def im2col(x: Any, *, window: Any, layout: str, stride: Any = 1, padding: Any = 0, dilation: Any = 1) -> Any:
    """Shaped as `conv`'s output, with each window's elements in place of the channels. Padding reads as zero.

    They are in the order of a filter's elements, so the result times the flattened weight is the convolution.
    """
    check_tensor(x, "x")
    pooling = Pooling.describe(x.lengths, layout, window, stride, padding, dilation, False, LAYOUTS)
    channel, taps = layout.index("C"), range(x.ndim, x.ndim + len(pooling.windows))
    patch = [channel, *taps] if _has_channels_first(layout) else [*taps, channel]
    order = [*range(channel), *patch, *range(channel + 1, x.ndim)]
    shape = tuple(map(x.tape.size, _columns_shape(pooling, channel)))
    return pooling.slide(x, 0).transpose(order).reshape(shape)


def col2im(
    columns: Any,
    *,
    input_shape: Sequence[int],
    window: Any,
    layout: str,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
) -> Any:
    """The gradient of `im2col`: each element of the image is the sum of its copies, taken in a fixed order."""
    check_tensor(columns, "columns")
    given = list(input_lengths(input_shape, "im2col"))
    if isinstance(layout, str) and len(given) == columns.ndim == len(layout):  # the batch may be left to run time
        own = zip(layout, given, columns.lengths, strict=True)
        given = [n if axis != "N" or (isinstance(other, int) and n != other) else other for axis, n, other in own]
    pooling = Pooling.describe(tuple(given), layout, window, stride, padding, dilation, False, LAYOUTS)
    channel, tape = layout.index("C"), columns.tape
    expected = _columns_shape(pooling, channel)
    check_tensor(columns, "columns", expected, f"which is what these windows make of input_shape={tuple(input_shape)}")

    shape = (*pooling.shape, *map(pooling.most_covering, pooling.windows))
    at, tap, counts = [tape.positions(shape, axis) for axis in range(columns.ndim)], 0, True
    for back, (axis, w) in enumerate(pooling.windows.items(), columns.ndim):
        output, covers = pooling.covering(axis, at[axis], tape.positions(shape, back))
        distance = np.maximum(at[axis] + w.left - output * w.stride, 0)
        at[axis], tap, counts = output, tap * w.taps + np.minimum(distance // w.dilation, w.taps - 1), covers & counts
    channels, taps = pooling.shape[channel], _taps(pooling)
    at[channel] = at[channel] * taps + tap if _has_channels_first(layout) else tap * channels + at[channel]
    terms: Any = np.broadcast_to(np.where(counts, gather(columns, at), 0), shape)  # type: ignore[arg-type]
    return terms.sum(tuple(range(columns.ndim, len(shape))), columns.dtype)


def _has_channels_first(layout: str) -> bool:
    return not LAYOUTS[layout][1].endswith("C")


def _taps(pooling: Pooling) -> int:
    return math.prod(w.taps for w in pooling.windows.values())


def _columns_shape(pooling: Pooling, channel: int) -> Shape:
    if not isinstance(channels := pooling.shape[channel], int):
        refuse_run_time(channels, "the axis of channels")
    lengths = {axis: pooling.outputs(axis) for axis in pooling.windows} | {channel: channels * _taps(pooling)}
    return tuple(lengths.get(axis, n) for axis, n in enumerate(pooling.shape))


class Im2col(Formula):
    _formula = staticmethod(im2col)


class Col2im(Formula):
    _formula = staticmethod(col2im)
