"""Writing a tile's results. Where its keys are split, a second kernel merges the shares from a workspace."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ck_mlir import mlir
from ck_mlir.dtypes import f32
from ck_mlir.pipelines.program import Dispatch
from ck_mlir.pipelines.tiled.graph.expressions import choose
from ck_mlir.pipelines.tiled.graph.function import Store
from ck_mlir.pipelines.tiled.graph.gemm import M, N
from ck_mlir.pipelines.tiled.graph.nodes import Constant, Load, Node
from ck_mlir.pipelines.tiled.kernels.attention.tiles import Tiles, Work
from ck_mlir.pipelines.tiled.kernels.attention.weights import LOG2_E, MAXIMUM, SUM
from ck_mlir.pipelines.tiled.kernels.launcher import Launcher
from ck_mlir.pipelines.tiled.kernels.plan import Workspace
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.pipelines.tiled.lang.tile import Tile, carrying
from ck_mlir.pipelines.tiled.lang.tile_view import TileView
from ck_mlir.pipelines.tiled.lang.view import Point, store_length
from ck_mlir.symbolic import ALWAYS, Index, Mask, ceil_div, index, variable, within

SHARES = "_shares"  # the workspace
FEW_SPLITS = 8  # which one lane merges by itself
_FIRST_SHARE, _SPLIT = "_first_share", "_split"
_RUN = WIDEST // f32.size
_MERGING_THREADS, _COLUMN_LANES, _SPLIT_LANES, _SPLITS_IN_FLIGHT = 256, 8, 4, 4


@dataclass(frozen=True)
class Results:
    tiles: Tiles
    unit: int  # what divides a tile's columns

    @property
    def is_split(self) -> bool:
        return self.tiles.splits != 1

    def write(self, kernel: KernelBuilder, work: Work, known: Mapping[Node, Tile]) -> None:
        """`known` has the sums and the statistics."""
        if not self.is_split:
            self._store(kernel, {**work.origin, N: work.column}, known)
            return
        origin = {M: index(0), N: index(0), _FIRST_SHARE: work.number, _SPLIT: index(0)}
        for node, offset in self._offsets.items():
            tile, loops = known[node], {axis: index(0) for axis in (M, N) if axis in node.variables}
            view = TileView(kernel, tile.layout, N, tile.width, origin)
            view.store(Store(SHARES, loops, (), offset, ALWAYS, node), tile, within(variable(M), work.rows))

    def _store(
        self,
        kernel: KernelBuilder,
        origin: Point,
        known: Mapping[Node, Tile],
        rows: Mask = ALWAYS,
        columns: Mask = ALWAYS,
    ) -> None:
        tiles, stores, rows = self.tiles, self.tiles.chain.stores, self.tiles.inside_rows & rows
        for own, store in zip(tiles.chain.sums, stores, strict=False):
            tile = known[own.result]
            edge = columns & tiles.inside(N, own.width, tiles.columns(own, self.unit) * tiles.column_tiles)
            view = TileView(kernel, tile.layout, N, tile.width, origin, known)
            value = view.evaluate(*tiles.guarded([store.value], **{M: rows, N: edge})).broadcast(
                tile.layout, tile.width
            )
            value = value.with_longer_runs(N, store_length(store, rows & edge, N, WIDEST))
            TileView(kernel, value.layout, N, value.width, origin).store(store, value, rows & edge)
        for store in stores[len(tiles.chain.sums) :]:  # a row's statistics, which its first tile of columns writes
            value = view.evaluate(*tiles.guarded([store.value], **{M: rows}))
            view.store(store, value, rows & within(origin[N], 1))

    @property
    def _kept_rows(self) -> int:
        return min(self.tiles.rows, self.tiles.chain.rows.high)

    @property
    def _columns(self) -> int:
        return self.tiles.columns(self.tiles.chain.sums[0], self.unit)

    @property
    def workspace(self) -> Workspace:
        return Workspace(f32, self.tiles.count * self._kept_rows * (self._columns + _RUN))

    @property
    def _offsets(self) -> dict[Node, Index]:
        """Each row of a share has its sums, then its maximum and its total. M and N count within the tile."""
        softmax, (own,) = self.tiles.chain.softmax, self.tiles.chain.sums
        assert softmax
        row = ((variable(_FIRST_SHARE) + variable(_SPLIT) * self.tiles.unsplit) * self._kept_rows + variable(M)) * (
            self._columns + _RUN
        )
        return {
            own.result: row + variable(N),
            softmax.largest: row + self._columns,
            softmax.total: row + self._columns + 1,
        }

    def merge(self, launcher: Launcher, symbol: str) -> None:
        layout = Layout().in_registers(N, _RUN).across_threads(N, _COLUMN_LANES)
        layout = layout.across_threads(_SPLIT, 1 if self.tiles.splits.high <= FEW_SPLITS else _SPLIT_LANES)
        layout = layout.across_threads(N, 1 << (-(-self._columns // layout.extent(N)) - 1).bit_length())
        layout = layout.across_threads(M, max(_MERGING_THREADS // layout.thread_count, 1))
        layout = layout.in_registers(_SPLIT, _SPLITS_IN_FLIGHT)
        tiles, parts = self.tiles, -(-self._kept_rows // layout.extent(M))
        with launcher.kernel(Dispatch(symbol, tiles.unsplit * parts, layout.thread_count)) as kernel:
            first_share, row = kernel.builder.settle(kernel.workgroup // parts), kernel.workgroup % parts
            with tiles.locate(kernel, first_share, self.unit) as work:
                row *= layout.extent(M)
                merged = self._merged(kernel, layout, {M: row, N: index(0), _FIRST_SHARE: first_share}, work)
                origin = {**work.origin, M: work.origin[M] + row, N: work.column}
                rows = within(variable(M) - work.origin[M], work.rows)
                self._store(kernel, origin, merged, rows, within(variable(N) - work.column, self._columns))

    def _merged(self, kernel: KernelBuilder, layout: Layout, origin: Point, work: Work) -> dict[Node, Tile]:
        """The shares in a fixed order, by the same rule as the steps of one."""
        softmax, element, each = self.tiles.chain.softmax, mlir.element(f32), layout.extent(_SPLIT)
        assert softmax
        exists = within(variable(_SPLIT), work.splits) & within(variable(M), work.rows)
        masks, starts = (exists & within(variable(N), self._columns), exists, exists), (0, softmax.floor, 0)
        nodes = [
            choose(mask, Load(element, SHARES, (), offset, mask), Constant(element, start))
            for offset, mask, start in zip(self._offsets.values(), masks, starts, strict=True)
        ]
        layouts = layout.without(_SPLIT), *[layout.without(N, _SPLIT)] * 2
        empty = [Tile.full(kernel, own, start, element) for own, start in zip(layouts, starts, strict=True)]
        with carrying(kernel.builder, 0, ceil_div(work.splits, each), empty) as loop:
            view = TileView(kernel, layout, N, _RUN, {**origin, _SPLIT: loop.index * each})
            (sums, before, total), (own_sums, own_largest, own_total) = loop.tiles, map(view.evaluate, nodes)
            largest = before.combine(MAXIMUM, own_largest.reduce(MAXIMUM, _SPLIT))
            shrink, weights = (((x - largest) * LOG2_E).each(kernel.exp2) for x in (before, own_largest))
            sums = sums * shrink + (own_sums * weights).reduce(SUM, _SPLIT)
            loop.tiles = [sums, largest, total * shrink + (own_total * weights).reduce(SUM, _SPLIT)]
        sums, *statistics = loop.tiles
        return dict(zip(self._offsets, [sums.broadcast(layouts[0], _RUN), *statistics], strict=True))
