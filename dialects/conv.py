"""Convolutions. Loops are named by the letters of the layouts; D, H and W count output positions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from iree.compiler.dialects import arith, tensor

from ck_mlir import mlir
from ck_mlir.dialects import tensors
from ck_mlir.dialects.body import Body
from ck_mlir.dialects.positions import is_below, plus
from ck_mlir.dialects.tensors import Affine, Indexed, Subscript
from ck_mlir.mlir import Value
from ck_mlir.ops.conv import Conv, ConvBackwardData, ConvBackwardWeight
from ck_mlir.ops.conv_geometry import Geometry, Window, grouped_layout

_MOST_PRODUCTS = 4  # each is a kernel to compile and to launch


def forward(op: Conv, body: Body) -> list[Value]:
    geometry, loops = op._geometry, tuple(op._geometry.output_layout)
    x, w = _sliding(geometry, body.a), _by_group(geometry, body.b, geometry.weight_layout)
    extras = _extras(op, body)
    return [body.epilogue(_multiply(geometry, body, x, w, geometry.output_layout), extras, loops, body.out)]


def backward_weight(op: ConvBackwardWeight, body: Body) -> list[Value]:
    geometry, layout = op._geometry, op._geometry.weight_layout
    x, dy = _sliding(geometry, body.a), _by_group(geometry, body.b, geometry.output_layout)
    return [body.epilogue(_multiply(geometry, body, dy, x, layout), [], tuple(layout), body.out)]


def backward_data(op: ConvBackwardData, body: Body) -> list[Value]:
    """One dense product for each set of input positions that equally many taps reach."""
    geometry = op._geometry
    dy, w = (
        _by_group(geometry, body.a, geometry.output_layout),
        _by_group(geometry, body.b, geometry.weight_layout),
    )
    dx = _by_group(geometry, body.out, geometry.layout)
    result, extras = dx.value, [_group_apart(geometry, x) for x in _extras(op, body)]
    if any(window.taps < window.stride or math.gcd(window.stride, window.dilation) > 1 for window in geometry.windows):
        result = _unreached(body, extras, dx)
    by_axis = [_phases(window, window.axis in geometry.run_time_axes) for window in geometry.windows]
    if math.prod(map(len, by_axis)) > _MOST_PRODUCTS:
        # The axis with the most taps gives its shorter set one more, which is zero.
        merged = max(by_axis, key=lambda phases: phases[0].taps)
        merged[:] = [replace(merged[0], firsts=range(merged[1].firsts.stop))]
    for phases in itertools.product(*by_axis):
        result = _store_phases(body, phases, dy, w, extras, Indexed(result, dx.subscripts))
    return [_merge_group(geometry, result, geometry.layout)]


@dataclass(frozen=True)
class _Phases:
    """On one axis, the filter taps that start at one of `firsts`, and then come every `tap_step`.

    Those that start at `first` are all the taps that reach the inputs `q * stride + first * dilation - left`.
    """

    window: Window
    firsts: range
    taps: int
    tap_step: int
    is_open: bool  # whether the axis has a run-time size
    least: int = 0

    @property
    def rows(self) -> range:
        """The values of q that touch the input, or else `least` that do not.

        With a run-time size there are as many more as dy is longer, and never fewer than dy has.
        """
        w = self.window
        first = -((self.firsts[-1] * w.dilation - w.left) // w.stride)
        last = (w.size - 1 + w.left - self.firsts[0] * w.dilation) // w.stride
        if self.is_open:
            first = min(first, (self.taps - 1) * self.output_step)
        return range(first, max(last + 1, first + (w.outputs if self.is_open else self.least)))

    @property
    def last_tap(self) -> int:
        return self.firsts[0] + (self.taps - 1) * self.tap_step

    @property
    def missing_taps(self) -> int:
        """How far past the filter's end its last taps lie."""
        return max(self.last_tap + len(self.firsts) - self.window.taps, 0)

    @property
    def output_step(self) -> int:
        """How far back in the output each further tap reads."""
        return self.tap_step * self.window.dilation // self.window.stride

    @property
    def loop(self) -> str:
        return f"first {self.window.tap_axis}"


def _phases(window: Window, is_open: bool) -> list[_Phases]:
    step = window.stride // math.gcd(window.stride, window.dilation)
    taps, longer = divmod(window.taps, step)
    sets = (range(longer), taps + 1), (range(longer, step), taps)
    phases = [_Phases(window, firsts, count, step, is_open) for firsts, count in sets if firsts and count]
    # If all taps see only padding, one product stays and stores nothing, so that any GEMM schedule still applies.
    return [p for p in phases if p.rows] or [replace(phases[0], least=1)]


def _unreached(body: Body, extras: Sequence[Indexed], dx: Indexed) -> Value:
    """What stays at the positions that no tap reaches."""
    if not extras and body.op._epilogue == body.op._trace_epilogue(None):
        return tensors.filled(dx.value, 0)
    zeros = tensors.filled(tensors.empty(tensors.sizes(dx.value), body.op._accumulator), 0)
    return body.epilogue(zeros, extras, tuple(map(str, dx.subscripts)), dx.value)


def _store_phases(
    body: Body, phases: Sequence[_Phases], dy: Indexed, w: Indexed, extras: Sequence[Indexed], dx: Indexed
) -> Value:
    # Taps run backwards, which makes this a plain convolution over dy.
    by_axis, by_tap = {p.window.axis: p for p in phases}, {p.window.tap_axis: p for p in phases}
    ranges = {
        dy.subscripts.index(axis): (
            p.rows.start - (p.taps - 1) * p.output_step,
            p.rows.stop - p.window.outputs * p.is_open,
        )
        for axis, p in by_axis.items()
    }
    reads = {axis: {axis: 1, p.window.tap_axis: p.output_step} for axis, p in by_axis.items()}
    a = Indexed(tensors.window(dy.value, ranges), [reads.get(str(axis), axis) for axis in dy.subscripts])

    taps: dict[str, int] = {}
    positions, padded = [], {}
    for place, (axis, size) in enumerate(zip(map(str, w.subscripts), w.value.type.shape, strict=True)):
        p = by_tap.get(axis)
        taps |= {p.loop: len(p.firsts), axis: p.taps} if p else {axis: size}
        positions.append(Affine({p.loop: 1, axis: -p.tap_step}, p.last_tap) if p else Affine({axis: 1}))
        padded[place] = 0, size + (p.missing_taps if p else 0)
    b = tensors.gather(tensors.window(w.value, padded), taps, positions)

    shape: dict[str, int | Value] = {}
    positions, gradient = [], dict(zip(dy.subscripts, tensors.sizes(dy.value), strict=True))
    for axis, length in zip(map(str, dx.subscripts), tensors.sizes(dx.value), strict=True):
        if p := by_axis.get(axis):
            shape |= {axis: plus(gradient[axis], len(p.rows) - p.window.outputs), p.loop: len(p.firsts)}
        else:
            shape[axis] = length
        start = p.rows.start * p.window.stride + p.firsts[0] * p.window.dilation - p.window.left if p else 0
        positions.append(Affine({axis: p.window.stride, p.loop: p.window.dilation} if p else {axis: 1}, start))
    for p in (p for p in phases if p.missing_taps):
        a = _without_missing_taps(a, p, shape[p.window.axis])
    loops, extents = tuple(shape), list(shape.values())
    product = body.multiply(a, b, extents, loops)
    places = dict(zip(map(str, dx.subscripts), positions, strict=True))
    moved = [_at_places(x, shape, places) if by_axis.keys() & x.subscripts else x for x in extras]
    rounded = body.epilogue(product, moved, loops, tensors.empty(extents, body.op._out.dtype))
    return tensors.scatter(rounded, loops, dx.value, positions)


def _at_places(extra: Indexed, shape: Mapping[str, int | Value], places: Mapping[str, Affine]) -> Indexed:
    """An extra operand's elements where the sums go. Sums outside the image are not stored, and take the nearest."""

    def body(_: Value) -> Value:
        loops, zero, at = tensors.loop_indices(shape), mlir.constant(0, mlir.index_type()), []
        for place, axis in enumerate(map(str, extra.subscripts)):
            position = places[axis].emit(loops) if axis else zero
            if axis and len(places[axis].terms) > 1:
                last = plus(tensor.dim(extra.value, mlir.constant(place, zero.type)), -1)
                position = arith.minsi(arith.maxsi(position, zero), last)
            at.append(position)
        return tensor.extract(extra.value, at)

    init = Indexed(tensors.empty(list(shape.values()), mlir.dtype_of(extra.value.type)), list(shape))
    return Indexed(tensors.generic([], init, body), list(shape))


def _without_missing_taps(dy: Indexed, phases: _Phases, rows: int | Value) -> Indexed:
    """Zero wherever the filter has no tap. The filter's own zero would turn an infinite gradient into NaN."""
    axis, tap = phases.window.axis, phases.window.tap_axis
    place = dy.subscripts.index({axis: 1, tap: phases.output_step})
    own = [f"axis {i}" for i in range(len(dy.subscripts))]
    shape, loops, subscripts = tensors.sizes(dy.value), own.copy(), list(dy.subscripts)
    shape[place : place + 1] = rows, len(phases.firsts), phases.taps
    loops[place : place + 1] = subscripts[place : place + 1] = axis, phases.loop, tap
    position = Affine({phases.loop: 1, tap: -phases.tap_step}, phases.last_tap)

    def body(x: Value, _: Value) -> Value:
        exists = is_below(position.emit(tensors.loop_indices(loops)), phases.window.taps)
        return arith.select(exists, x, mlir.constant(0, x.type))

    source = Indexed(dy.value, [dy.subscripts[i] if i == place else loop for i, loop in enumerate(own)])
    init = Indexed(tensors.empty(shape, mlir.dtype_of(dy.value.type)), loops)
    return Indexed(tensors.generic([source], init, body), subscripts)


def _hides_group(geometry: Geometry, layout: str) -> bool:
    return "G" not in layout and geometry.groups > 1


def _by_group(geometry: Geometry, value: Value, layout: str) -> Indexed:
    if not _hides_group(geometry, layout):
        return Indexed(value, list(layout))
    split = grouped_layout(layout)
    return Indexed(tensors.split_axis(value, split.index("G"), geometry.groups), list(split))


def _merge_group(geometry: Geometry, value: Value, layout: str) -> Value:
    return tensors.merge_axes(value, grouped_layout(layout).index("G")) if _hides_group(geometry, layout) else value


def _sliding(geometry: Geometry, x: Value) -> Indexed:
    """The padded input, indexed by output position and tap."""
    image = _by_group(geometry, x, geometry.layout)
    ranges = {
        image.subscripts.index(w.axis): (-w.left, w.right + w.size * (w.axis not in geometry.run_time_axes))
        for w in geometry.windows
    }
    reads: dict[str, Subscript] = {w.axis: {w.axis: w.stride, w.tap_axis: w.dilation} for w in geometry.windows}
    return Indexed(tensors.window(image.value, ranges), [reads.get(str(axis), axis) for axis in image.subscripts])


def _multiply(geometry: Geometry, body: Body, a: Indexed, b: Indexed, layout: str) -> Value:
    shape, loops = tensors.sizes(body.out), layout
    if _hides_group(geometry, layout):
        loops = grouped_layout(layout)
        axis = loops.index("G")
        shape[axis : axis + 1] = geometry.groups, geometry.filters
    return _merge_group(geometry, body.multiply(a, b, shape, loops), layout)


def _extras(op: Conv | ConvBackwardData, body: Body) -> list[Indexed]:
    """The epilogue's operands, by the letters of the result's layout."""

    def per_channel(value: Value) -> Indexed:
        if value.type.rank == 2 and "G" not in op._geometry.layout:
            value = tensors.merge_axes(value, 0)
        return Indexed(value, list(f"G{op._channel_axis}"[-value.type.rank :]))

    extras = zip(op._extras, body.broadcast_extras(tuple(op._layouts[2])), strict=True)
    return [per_channel(x.value) if op._is_per_channel(kind) else x for kind, x in extras]


def _group_apart(geometry: Geometry, extra: Indexed) -> Indexed:
    if "C" not in extra.subscripts or not _hides_group(geometry, geometry.layout):
        return extra
    axis, subscripts = extra.subscripts.index("C"), list(extra.subscripts)
    return Indexed(
        tensors.split_axis(extra.value, axis, geometry.groups), [*subscripts[:axis], "G", *subscripts[axis:]]
    )
