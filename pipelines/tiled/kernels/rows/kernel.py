"""One stage as a kernel: load a tile, take its totals level by level, and store."""

from __future__ import annotations

from collections.abc import Sequence

from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.hopper.cluster import HopperCluster
from ck_mlir.pipelines.tiled.graph.nodes import Node, loads, walk
from ck_mlir.pipelines.tiled.kernels.rows.block import Block
from ck_mlir.pipelines.tiled.kernels.rows.geometry import Geometry
from ck_mlir.pipelines.tiled.kernels.rows.shelf import Shelf
from ck_mlir.pipelines.tiled.kernels.rows.stage import COLUMN, PART, ROW, Total, inside, is_costly
from ck_mlir.pipelines.tiled.kernels.rows.traffic import size_of
from ck_mlir.pipelines.tiled.kernels.rows.turns import Turns
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import Lds
from ck_mlir.pipelines.tiled.lang.reduction import Mailbox
from ck_mlir.pipelines.tiled.lang.tile import Tile, carrying
from ck_mlir.pipelines.tiled.lang.tile_view import TileView
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import Index, Varies, delinearize, index, within


class RowKernel:
    def __init__(self, kernel: KernelBuilder, geometry: Geometry, backwards: bool = False) -> None:
        """`backwards` starts at the tensors' ends, which an earlier launch may have left in a cache."""
        self._kernel, self._geometry, self._stage = kernel, geometry, geometry.stage
        self._lds = Lds(kernel.builder, geometry.lds_bytes) if geometry.lds_bytes else None
        takers, parts = index(geometry.workers) if geometry.stays else geometry.row_tiles, index(geometry.parts)
        # Consecutive workgroups make up a cluster, or else take neighbours in memory.
        if geometry.cluster_size > 1 or geometry.axis == COLUMN:
            taker, part = delinearize(kernel.workgroup, [takers, parts])
        else:
            part, taker = delinearize(kernel.workgroup, [parts, takers])
        if backwards:
            taker, part = takers - 1 - taker, part if geometry.cluster_size > 1 else parts - 1 - part
        self._taker, self._part = (
            index(0) if count == 1 else kernel.builder.settle(number, count.high - 1)
            for number, count in ((taker, takers), (part, parts))
        )
        self._earlier_steps, self._weights = geometry.steps - 1, dict[Node, tuple[Index, Tile]]()
        self._cluster = None
        if self._lds and geometry.cluster_size > 1:
            sets = (0, geometry.second_set) if geometry.stays else (0,)
            barriers = [self._lds.start + geometry.mailboxes[x] + shift for x in self._stage.totals for shift in sets]
            self._cluster = HopperCluster(kernel, geometry.cluster_size, self._part, barriers)

    def emit(self) -> None:
        if self._geometry.stays:
            self._take_rows_in_turn()
            return
        if self._geometry.shelves_steps:
            with self._kernel.builder.loop(0, self._earlier_steps) as step:
                self._shelf_of(step.index).start_loads(self._block(self._taker, step.index).accesses)
        held = self._held(self._taker)
        _fetch(held)
        if self._cluster:
            self._cluster.wait_for_start()
        if self._geometry.shelves_steps:
            Shelf.wait(self._kernel)
        self._finish_rows(held, self._taker, turn=index(0))

    def _finish_rows(self, held: Sequence[Block], row_tile: Index, turn: Index) -> None:
        builder, steps, (body, *ends) = self._kernel.builder, self._earlier_steps, held
        for level in self._stage.levels:
            self._take_weights(body, [total.term for total in level])
            parts = [body.own_part(total) for total in level]
            for block in ends:
                parts = block.added_to(parts, level)
            if steps != 0:
                with carrying(builder, 0, steps, parts) as loop:
                    loop.tiles = self._streamed(row_tile, loop.index, body).added_to(loop.tiles, level)
                parts = loop.tiles
            totals = {
                x: part.reduce(x.combiner, COLUMN, self._mailbox(x, turn)) for x, part in zip(level, parts, strict=True)
            }
            for block in held:
                block.view.known.update(totals.items())
            if self._geometry.repacks:
                body.view.start_over(keep=lambda node: COLUMN not in node.variables or is_costly(node))
        self._take_weights(body, [store.value for store in self._stage.stores])
        body.store([store for store in self._stage.stores if ROW in store.loops], within(self._part, 1))
        for block in ends:
            block.share_rows_with(body)
            with builder.when(block.has_elements):  # most waves have none
                block.store(self._stage.element_stores)
        if steps != 0 and self._stage.element_stores:
            with builder.loop(0, steps) as later:  # backwards, since the last columns are likeliest to be in a cache
                step = builder.settle(steps - 1 - later.index, steps.high - 1)
                self._streamed(row_tile, step, body).store(self._stage.element_stores)

    def _take_rows_in_turn(self) -> None:
        """The next tile's loads are in flight while this one is worked on. Column totals grow in registers."""
        builder, totals = self._kernel.builder, self._stage.column_totals
        turns = Turns(builder, self._geometry, self._taker)
        first = self._held(turns.tile(index(0)))
        parts, words = [first[0].empty_part(total) for total in totals], _fetch(first)
        if self._geometry.period == 1:
            self._shelve_weights(first[0])
        if self._cluster:
            self._cluster.wait_for_start()
        with carrying(builder, 0, turns.count, parts, words, Varies.TILE) as loop:
            row_tile = turns.tile(loop.index)
            if self._geometry.period > 1:
                with builder.when(turns.starts_anew(loop.index, row_tile)):
                    self._shelve_weights(self._block(row_tile, index(0)))
            held, arrived = self._held(row_tile), iter(loop.values)
            for block in held:
                block.view.receive(block.loads, arrived)
            loop.values = _fetch(self._held(turns.tile(loop.index + 1)))
            self._finish_rows(held, row_tile, loop.index)
            loop.tiles = held[0].added_to(loop.tiles, totals)
        for total, part in zip(totals, loop.tiles, strict=True):
            first[0].view.known[total] = part.reduce(total.combiner, ROW, self._mailbox(total, index(0)))
        first[0].store([store for store in self._stage.stores if ROW not in store.loops])

    def _shelf(self, start: Index | int) -> Shelf:
        assert self._lds
        return Shelf(self._kernel, self._lds, index(start) + self._geometry.shelf_start)

    def _shelf_of(self, step: Index) -> Shelf:
        return self._shelf(step * (self._geometry.shelf_bytes // int(self._earlier_steps)))

    def _shelve_weights(self, block: Block) -> None:
        start = index(0)
        for weight in self._geometry.shelved_weights:
            tile = block.view.evaluate(block.span.node(weight))
            self._shelf(start).put(tile)
            self._weights[weight] = start, tile
            start += tile.layout.register_count * self._kernel.threads * size_of(weight)

    def _take_weights(self, block: Block, users: Sequence[Node]) -> None:
        """Only when a pass needs them, so that they take no registers before."""
        if weights := [x for x in loads(*users) if x in self._weights]:
            for node in (x for x in walk(users) if x in self._stage.per_row):  # first, as a division is a call
                block.view.evaluate(block.span.node(node))
        for weight in weights:
            if (node := block.span.node(weight)) not in block.view.known:
                start, like = self._weights[weight]
                block.view.known[node] = self._shelf(start).take(like)

    def _origin(self, row_tile: Index, column: Index) -> Point:
        part = self._taker if self._geometry.stays else self._part
        return {ROW: row_tile * self._geometry.block[ROW], COLUMN: column, PART: part}

    def _block(self, row_tile: Index, step: Index) -> Block:
        geometry = self._geometry
        origin = self._origin(row_tile, geometry.first_column(self._part, step))
        used = inside({ROW: self._stage.rows, COLUMN: geometry.spans[0].columns})
        view = TileView(self._kernel, geometry.layout, geometry.axis, geometry.width, origin, used=used)
        return Block(self._kernel, view, origin, geometry.spans[0], self._stage.element_loads)

    def _held(self, row_tile: Index) -> list[Block]:
        """The last block, and the ends of a ragged row. For all parts but the first, those lie past their span."""
        held = [self._block(row_tile, self._earlier_steps)]
        for ends in self._geometry.spans[1:]:
            origin = self._origin(row_tile, self._part * ends.columns)
            used = inside({ROW: self._stage.rows, COLUMN: ends.columns})
            view = TileView(self._kernel, self._geometry.layout_of_ends, COLUMN, 1, origin, used=used)
            held.append(Block(self._kernel, view, origin, ends, self._stage.element_loads + self._stage.weights))
        return held

    def _streamed(self, row_tile: Index, step: Index, held: Block) -> Block:
        """An earlier block."""
        block = self._block(row_tile, step)
        block.share_rows_with(held)
        if self._geometry.shelves_steps:
            block.view.receive(block.loads, iter(self._shelf_of(step).loaded(block.accesses)))
        else:
            _fetch([block])
        return block

    def _mailbox(self, total: Total, turn: Index) -> Mailbox | None:
        start = self._geometry.mailboxes[total] + turn % 2 * self._geometry.second_set
        cluster = self._cluster if total.axis == COLUMN else None
        return Mailbox(self._lds, start, cluster, turn // 2) if self._lds else None


def _fetch(blocks: Sequence[Block]) -> list[Value]:
    return [word for block in blocks for word in block.view.fetch(block.loads)]
