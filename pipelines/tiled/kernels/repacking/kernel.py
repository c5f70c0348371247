"""The launch that makes the copies. A thread turns a small block in its registers, so no LDS is needed."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ck_mlir.pipelines.program import Dispatch
from ck_mlir.pipelines.tiled.graph.function import Store
from ck_mlir.pipelines.tiled.graph.loops import nominal_stride, overhung
from ck_mlir.pipelines.tiled.graph.nodes import rewrite
from ck_mlir.pipelines.tiled.kernels.launcher import Launcher
from ck_mlir.pipelines.tiled.kernels.repacking.rewrite import CHANNEL, PLACE, Repacking
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.pipelines.tiled.lang.tile_view import TileView
from ck_mlir.pipelines.tiled.lang.view import access_length
from ck_mlir.symbolic import ALWAYS, Index, all_of, ceil_div, index, variable, within

_THREADS = 256
_HALF_LINE = 64  # bytes that neighbouring lanes should read together
_LEAST_LOADS = 8  # that a thread has in flight


class _Turn:
    """One copy's tiles. Lanes go along the source first, and a thread's channels are what one store writes."""

    def __init__(self, copy: Repacking) -> None:
        self._copy, self._extents, size = copy, copy.extents, copy.source.type.width // 8
        channels = int(self._extents[CHANNEL])
        self._run, self._width = math.gcd(channels, WIDEST // size), access_length(copy.value, PLACE)
        is_along_places = nominal_stride(copy.value.offset, CHANNEL) != 1
        layout = Layout().in_registers(PLACE, self._width).in_registers(CHANNEL, self._run)
        layout = layout.across_threads(PLACE, min(_HALF_LINE // (self._width * size), 16) if is_along_places else 1)
        layout = layout.across_threads(CHANNEL, min(1 << (channels // self._run - 1).bit_length(), 8))
        layout = layout.across_threads(PLACE, _THREADS // layout.thread_count)
        self._layout = layout.in_registers(PLACE, max(_LEAST_LOADS // self._run, 1))
        self._counts = {axis: ceil_div(extent, self._layout.extent(axis)) for axis, extent in self._extents.items()}
        self.tiles = self._counts[PLACE] * self._counts[CHANNEL]

    def emit(self, kernel: KernelBuilder, tile: Index) -> None:
        layout, extents, across = self._layout, self._extents, self._counts[CHANNEL]
        numbers = {PLACE: tile // across, CHANNEL: tile % across}
        origin = {axis: kernel.builder.settle(x) * layout.extent(axis) for axis, x in numbers.items()}
        edges = overhung(extents, layout.extent)
        value = rewrite([self._copy.value], {}, edges)[self._copy.value]
        block = TileView(kernel, layout, PLACE, self._width, origin).evaluate(value)
        at = variable(PLACE), variable(CHANNEL)
        store = Store(self._copy.name, extents, at, at[0] * extents[CHANNEL] + at[1], ALWAYS, value)
        inside = all_of(edges.values())
        TileView(kernel, layout.fastest(CHANNEL), CHANNEL, self._run, origin).store(store, block, inside)


def repack(launcher: Launcher, symbol: str, copies: Sequence[Repacking]) -> None:
    turns = list(map(_Turn, copies))
    with launcher.kernel(Dispatch(symbol, sum((x.tiles for x in turns), index(0)), _THREADS)) as kernel:
        first = index(0)
        for turn in reversed(turns):  # the filter's loads are the slowest, so they start first
            with kernel.builder.when(within(kernel.workgroup - first, turn.tiles)):
                own = kernel.builder.bind(kernel.builder.integer(kernel.workgroup - first), kernel.workgroup.varies)
                turn.emit(kernel, own)
            first += turn.tiles
