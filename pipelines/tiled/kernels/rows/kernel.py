"""One stage as a kernel: load a tile, take its totals level by level, and store."""

from __future__ import annotations

from collections.abc import Sequence

from ck_mlir.pipelines.tiled.arch.hopper.cluster import HopperCluster
from ck_mlir.pipelines.tiled.graph.combiners import identity
from ck_mlir.pipelines.tiled.graph.function import Store
from ck_mlir.pipelines.tiled.graph.nodes import Constant, Node, choose
from ck_mlir.pipelines.tiled.kernels.rows.geometry import Geometry
from ck_mlir.pipelines.tiled.kernels.rows.stage import COLUMN, PART, ROW, Total, inside
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import Lds
from ck_mlir.pipelines.tiled.lang.reduction import Mailbox
from ck_mlir.pipelines.tiled.lang.tile import Tile, carrying
from ck_mlir.pipelines.tiled.lang.tile_view import TileView
from ck_mlir.symbolic import ALWAYS, Index, Varies, ceil_div, delinearize, index, minimum, within


class RowKernel:
    def __init__(self, kernel: KernelBuilder, geometry: Geometry) -> None:
        self._kernel, self._geometry, self._stage = kernel, geometry, geometry.stage
        self._lds = Lds(kernel.builder, geometry.lds_bytes) if geometry.lds_bytes else None
        takers, parts = index(geometry.workers) if geometry.workers else geometry.row_tiles, index(geometry.parts)
        # Consecutive workgroups make up a cluster, or else take neighbours in memory.
        if geometry.cluster_size > 1 or geometry.axis == COLUMN:
            taker, part = delinearize(kernel.workgroup, [takers, parts])
        else:
            part, taker = delinearize(kernel.workgroup, [parts, takers])
        self._taker, self._part = (
            index(0) if count == 1 else kernel.builder.settle(number, count.high - 1)
            for number, count in ((taker, takers), (part, parts))
        )
        self._cluster = HopperCluster(kernel, geometry.cluster_size, self._part) if geometry.cluster_size > 1 else None

    def emit(self) -> None:
        if self._geometry.workers:
            self._take_rows_in_turn()
            return
        held = self._view(self._taker)
        held.fetch(self._stage.element_loads)
        if self._cluster:
            self._cluster.wait_for_start()
        self._finish_rows(held, self._taker, index(0))

    def _finish_rows(self, held: TileView, row_tile: Index, mailboxes: Index) -> None:
        builder, steps = self._kernel.builder, self._geometry.steps
        for level in self._stage.levels:
            parts = [self._own_part(held, total) for total in level]
            if steps != 1:
                with carrying(builder, 1, steps, parts) as loop:
                    streamed = self._view(row_tile, loop.index, held)
                    loop.tiles = [self._add(part, streamed, x) for part, x in zip(loop.tiles, level, strict=True)]
                parts = loop.tiles
            for total, part in zip(level, parts, strict=True):
                held.known[total] = part.reduce(total.combiner, COLUMN, self._mailbox(total, mailboxes))
        self._store(held, [store for store in self._stage.stores if ROW in store.loops])
        if steps != 1 and self._stage.element_stores:
            with builder.loop(1, steps) as later:  # backwards, since the last columns are likeliest to be in a cache
                self._store(self._view(row_tile, steps - later.index, held), self._stage.element_stores)

    def _take_rows_in_turn(self) -> None:
        """The next tile's loads are in flight while this one is worked on. Column totals grow in registers."""
        geometry, builder = self._geometry, self._kernel.builder
        loads, totals = self._stage.element_loads, self._stage.column_totals
        first = self._view(self._taker)
        turns = builder.settle(
            ceil_div(geometry.row_tiles - minimum(self._taker, geometry.row_tiles), geometry.workers)
        )
        parts = [first.evaluate(_identity(x)).broadcast(geometry.layout, geometry.width) for x in totals]
        parts = [part.reduce_registers(x.combiner, ROW) for part, x in zip(parts, totals, strict=True)]
        words = first.fetch(loads)
        if self._cluster:
            self._cluster.wait_for_start()
        with carrying(builder, 0, turns, parts, words, Varies.TILE) as loop:
            row_tile = builder.settle(self._taker + loop.index * geometry.workers, geometry.row_tiles.high - 1)
            held = self._view(row_tile)
            held.receive(loads, iter(loop.values))
            loop.values = self._view(row_tile + geometry.workers).fetch(loads)  # masked, past the last tile
            self._finish_rows(held, row_tile, loop.index % 2 * geometry.second_set)
            loop.tiles = [self._add(part, held, x) for part, x in zip(loop.tiles, totals, strict=True)]
        for total, part in zip(totals, loop.tiles, strict=True):
            first.known[total] = part.reduce(total.combiner, ROW, self._mailbox(total, index(0)))
        self._store(first, [store for store in self._stage.stores if ROW not in store.loops])

    def _view(self, row_tile: Index, step: Index | int = 0, held: TileView | None = None) -> TileView:
        """Of one block. It takes over from `held` all that is the same along a row."""
        geometry = self._geometry
        origin = {
            ROW: row_tile * geometry.block[ROW],
            COLUMN: self._part * geometry.part_length + step * geometry.block[COLUMN],
            PART: self._taker if geometry.workers else self._part,
        }
        known = {node: tile for node, tile in held.known.items() if COLUMN not in node.variables} if held else {}
        return TileView(self._kernel, geometry.layout, geometry.axis, geometry.width, origin, known)

    def _own_part(self, view: TileView, total: Total) -> Tile:
        terms = view.evaluate(choose(inside({total.axis: total.extent}), total.term, _identity(total)))
        return terms.broadcast(self._geometry.layout, self._geometry.width).reduce_registers(total.combiner, total.axis)

    def _add(self, part: Tile, view: TileView, total: Total) -> Tile:
        return part.combine(total.combiner, self._own_part(view, total))

    def _mailbox(self, total: Total, shift: Index) -> Mailbox | None:
        cluster = self._cluster if total.axis == COLUMN else None
        return self._lds and Mailbox(self._lds, shift + self._geometry.mailboxes[total], cluster)

    def _store(self, view: TileView, stores: Sequence[Store]) -> None:
        """All loads come first, as none can be moved above a store."""
        for store, tile in zip(stores, [view.evaluate(store.value) for store in stores], strict=True):
            is_shared = COLUMN not in store.loops and PART not in store.offset.variables
            view.store(store, tile, within(self._part, 1) if is_shared else ALWAYS)


def _identity(total: Total) -> Node:
    return Constant(total.type, identity(total.combiner, total.type))
