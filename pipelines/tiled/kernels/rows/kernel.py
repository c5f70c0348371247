"""One stage as a kernel: load a tile, take its totals level by level, and store."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.hopper.cluster import HopperCluster
from ck_mlir.pipelines.tiled.graph.combiners import identity
from ck_mlir.pipelines.tiled.graph.function import Store
from ck_mlir.pipelines.tiled.graph.nodes import Apply, Constant, Node, Test, loads
from ck_mlir.pipelines.tiled.kernels.rows.geometry import Geometry
from ck_mlir.pipelines.tiled.kernels.rows.ragged import Span
from ck_mlir.pipelines.tiled.kernels.rows.stage import COLUMN, PART, ROW, Stage, Total, inside, is_costly
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import Lds
from ck_mlir.pipelines.tiled.lang.reduction import Mailbox
from ck_mlir.pipelines.tiled.lang.tile import Tile, carrying
from ck_mlir.pipelines.tiled.lang.tile_view import TileView
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import ALWAYS, Index, Mask, Varies, ceil_div, delinearize, index, minimum, within


class RowKernel:
    def __init__(self, kernel: KernelBuilder, geometry: Geometry) -> None:
        self._kernel, self._geometry, self._stage = kernel, geometry, geometry.stage
        self._lds = Lds(kernel.builder, geometry.lds_bytes) if geometry.lds_bytes else None
        takers, parts = index(geometry.workers) if geometry.stays else geometry.row_tiles, index(geometry.parts)
        # Consecutive workgroups make up a cluster, or else take neighbours in memory.
        if geometry.cluster_size > 1 or geometry.axis == COLUMN:
            taker, part = delinearize(kernel.workgroup, [takers, parts])
        else:
            part, taker = delinearize(kernel.workgroup, [parts, takers])
        self._taker, self._part = (
            index(0) if count == 1 else kernel.builder.settle(number, count.high - 1)
            for number, count in ((taker, takers), (part, parts))
        )
        self._cluster = None
        if self._lds and geometry.cluster_size > 1:
            sets = (0, geometry.second_set) if geometry.stays else (0,)
            barriers = [self._lds.start + geometry.mailboxes[x] + shift for x in self._stage.totals for shift in sets]
            self._cluster = HopperCluster(kernel, geometry.cluster_size, self._part, barriers)

    def emit(self) -> None:
        if self._geometry.stays:
            self._take_rows_in_turn()
            return
        held = self._held(self._taker)
        _fetch(held)
        if self._cluster:
            self._cluster.wait_for_start()
        self._finish_rows(held, self._taker, turn=index(0))

    def _finish_rows(self, held: Sequence[_Block], row_tile: Index, turn: Index) -> None:
        builder, steps = self._kernel.builder, self._geometry.steps
        for level in self._stage.levels:
            parts = [held[0].own_part(total) for total in level]
            for block in held[1:]:
                parts = block.added_to(parts, level)
            if steps != 1:
                with carrying(builder, 1, steps, parts) as loop:
                    loop.tiles = self._streamed(row_tile, loop.index, held[0]).added_to(loop.tiles, level)
                parts = loop.tiles
            totals = {
                x: part.reduce(x.combiner, COLUMN, self._mailbox(x, turn)) for x, part in zip(level, parts, strict=True)
            }
            for block in held:
                block.view.known.update(totals.items())
            if self._geometry.repacks:
                held[0].view.start_over(keep=lambda node: COLUMN not in node.variables or is_costly(node))
        held[0].store([store for store in self._stage.stores if ROW in store.loops], within(self._part, 1))
        for block in held[1:]:
            block.store(self._stage.element_stores)
        if steps != 1 and self._stage.element_stores:
            with builder.loop(1, steps) as later:  # backwards, since the last columns are likeliest to be in a cache
                self._streamed(row_tile, steps - later.index, held[0]).store(self._stage.element_stores)

    def _take_rows_in_turn(self) -> None:
        """The next tile's loads are in flight while this one is worked on. Column totals grow in registers."""
        geometry, builder, totals = self._geometry, self._kernel.builder, self._stage.column_totals
        first, left = self._held(self._taker), geometry.row_tiles - minimum(self._taker, geometry.row_tiles)
        parts, words = [first[0].own_part(replace(total, term=_identity(total))) for total in totals], _fetch(first)
        if self._cluster:
            self._cluster.wait_for_start()
        with carrying(builder, 0, builder.settle(ceil_div(left, geometry.workers)), parts, words, Varies.TILE) as loop:
            row_tile = builder.settle(self._taker + loop.index * geometry.workers, geometry.row_tiles.high - 1)
            held, arrived = self._held(row_tile), iter(loop.values)
            for block in held:
                block.view.receive(block.loads, arrived)
            loop.values = _fetch(self._held(row_tile + geometry.workers))  # masked, past the last tile
            self._finish_rows(held, row_tile, loop.index)
            loop.tiles = held[0].added_to(loop.tiles, totals)
        for total, part in zip(totals, loop.tiles, strict=True):
            first[0].view.known[total] = part.reduce(total.combiner, ROW, self._mailbox(total, index(0)))
        first[0].store([store for store in self._stage.stores if ROW not in store.loops])

    def _origin(self, row_tile: Index, column: Index) -> Point:
        part = self._taker if self._geometry.stays else self._part
        return {ROW: row_tile * self._geometry.block[ROW], COLUMN: column, PART: part}

    def _block(self, row_tile: Index, step: Index, known: Mapping[Node, Tile]) -> _Block:
        geometry = self._geometry
        origin = self._origin(row_tile, self._part * geometry.part_length + step * geometry.block[COLUMN])
        used = inside({ROW: self._stage.rows, COLUMN: geometry.spans[0].columns})
        view = TileView(self._kernel, geometry.layout, geometry.axis, geometry.width, origin, known, used)
        return _Block(view, geometry.spans[0], self._stage)

    def _held(self, row_tile: Index) -> list[_Block]:
        """The first block, and the ends of a ragged row. For all parts but the first, those lie past their span."""
        held = [self._block(row_tile, index(0), {})]
        for ends in self._geometry.spans[1:]:
            origin = self._origin(row_tile, self._part * ends.columns)
            view = TileView(self._kernel, self._geometry.layout_of_ends, COLUMN, 1, origin)
            held.append(_Block(view, ends, self._stage))
        return held

    def _streamed(self, row_tile: Index, step: Index, held: _Block) -> _Block:
        """A further block. It takes over all that is the same along a row."""
        block = self._block(
            row_tile, step, {x: tile for x, tile in held.view.known.items() if COLUMN not in x.variables}
        )
        _fetch([block])
        return block

    def _mailbox(self, total: Total, turn: Index) -> Mailbox | None:
        start = self._geometry.mailboxes[total] + turn % 2 * self._geometry.second_set
        cluster = self._cluster if total.axis == COLUMN else None
        return Mailbox(self._lds, start, cluster, turn // 2) if self._lds else None


class _Block:
    """The stage's expressions over one tile of a span."""

    def __init__(self, view: TileView, span: Span, stage: Stage) -> None:
        self.view, self._span = view, span
        self.loads = loads(*map(span.node, stage.element_loads))

    def own_part(self, total: Total) -> Tile:
        """This thread's terms of a total, combined."""
        counts = Test(mlir.integer(1), inside({total.axis: self._span.length(total.extent)}))
        choices = counts, self._span.node(total.term), _identity(total)
        terms = self.view.evaluate(Apply(total.type, "arith.select", operands=choices))
        return terms.broadcast(self.view.layout, self.view.width).reduce_registers(total.combiner, total.axis)

    def added_to(self, parts: Sequence[Tile], totals: Sequence[Total]) -> list[Tile]:
        return [
            part.combine(total.combiner, part.holding(self.own_part(total).runs))
            for part, total in zip(parts, totals, strict=True)
        ]

    def store(self, stores: Sequence[Store], is_first_part: Mask = ALWAYS) -> None:
        """All loads come first, as none can be moved above a store."""
        stores = [self._span.store(store) for store in stores]
        for store, tile in zip(stores, [self.view.evaluate(store.value) for store in stores], strict=True):
            is_shared = COLUMN not in store.loops and PART not in store.offset.variables
            self.view.store(store, tile, is_first_part if is_shared else ALWAYS)


def _fetch(blocks: Sequence[_Block]) -> list[Value]:
    return [word for block in blocks for word in block.view.fetch(block.loads)]


def _identity(total: Total) -> Node:
    return Constant(total.type, identity(total.combiner, total.type))
