"""A chain cut into tiles: how many there are, their order, and the steps that each one takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from ck_mlir import symbolic
from ck_mlir.pipelines.tiled.graph.expressions import choose
from ck_mlir.pipelines.tiled.graph.gemm import K, M, N
from ck_mlir.pipelines.tiled.graph.nodes import Constant, Load, Node, loads, rewrite, walk
from ck_mlir.pipelines.tiled.kernels.attention.band import Band
from ck_mlir.pipelines.tiled.kernels.attention.chain import REPEAT, Chain, Product, WeightedSum
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.search import last_where
from ck_mlir.pipelines.tiled.lang.tiling import TileOperand
from ck_mlir.pipelines.tiled.lang.view import Point, contiguous_axis
from ck_mlir.symbolic import ALWAYS, Index, Mask, ceil_div, index, maximum, minimum, variable, within

STOP = "_stop"  # the key at which a workgroup's share ends
_ONE = index(1)
# By the band's slope, the most heads whose tiles are taken side by side. With more heads the work is balanced better,
# but workgroups that run together share less in L2.
_TOGETHER = {1: 16, -1: 32}


@dataclass(frozen=True)
class Work:
    """One workgroup's share of one tile of rows."""

    number: Index  # among all shares; those of one tile lie `Tiles.unsplit` apart
    splits: Index  # how many of those the tile's keys are enough for
    origin: Point  # the batch and the first row
    rows: Index  # how many of the tile's exist
    column: Index  # the first of the values'
    first: Index  # block of keys
    blocks: Index
    repeats: int
    block: int
    whole: tuple[Index, Index]  # the first block that all rows see whole, and how many there are

    @property
    def steps(self) -> Index:
        return self.blocks * self.repeats

    def block_at(self, step: Index) -> Index:
        return self.first + step // self.repeats

    def at(self, step: Index) -> Point:
        """The origin of a step's products."""
        return {**self.origin, N: self.block_at(step) * self.block, REPEAT: step % self.repeats}

    def values_at(self, step: Index) -> Point:
        return {**self.origin, N: self.column, REPEAT: step % self.repeats}

    def is_whole(self, step: Index) -> Mask:
        return within(self.block_at(step) - self.whole[0], self.whole[1])


@dataclass(frozen=True)
class Tiles:
    chain: Chain
    rows: int
    keys: int
    column_tiles: int = 1  # wide values are divided among so many workgroups, which each compute the weights
    splits: Index = _ONE  # and the keys among up to so many,
    least_blocks: int = 1  # as long as each gets so many blocks

    @cached_property
    def band(self) -> Band:
        return Band(self.chain)

    @property
    def blocks(self) -> Index:
        return ceil_div(self.chain.keys, self.keys)

    def columns(self, own: WeightedSum, unit: int) -> int:
        """Of one tile."""
        return -(-own.width // (self.column_tiles * unit)) * unit

    @property
    def _row_tiles(self) -> Index:
        """Of each head. Sequences that follow each other take so many in all, though each may end in a part of one."""
        chain = self.chain
        if chain.sequences:
            return chain.sequences.total * chain.group // self.rows + chain.batch[chain.sequences.loop]
        return ceil_div(chain.rows, self.rows)

    @property
    def _heads(self) -> dict[str, Index]:
        chain = self.chain
        return {name: n for name, n in chain.batch.items() if not (chain.sequences and name == chain.sequences.loop)}

    @property
    def unsplit(self) -> Index:
        return symbolic.product(self._heads.values()) * self._row_tiles * self.column_tiles

    @property
    def count(self) -> Index:
        return self.unsplit * self.splits

    def inside(self, axis: str, extent: Index | int, size: int) -> Mask:
        return ALWAYS if index(extent).is_multiple_of(size) else within(variable(axis), extent)

    @property
    def inside_rows(self) -> Mask:
        return self.inside(M, self.chain.rows, self.rows)

    def guarded(self, roots: Sequence[Node], **edges: Mask) -> list[Node]:
        """The same expressions over M and N, reading nothing where a tile overhangs the problem."""
        edges = {M: self.inside_rows, N: self.inside(N, self.chain.keys, self.keys), **edges}
        new = rewrite(roots, {}, edges)
        return [new[root] for root in roots]

    def _operand(self, node: Node, axis: str, rows: int, along: Mask, across: Mask) -> TileOperand:
        (node,) = self.guarded([node], **{K: along, axis: across})
        node = choose(along & across if isinstance(node, Load) else along, node, Constant(node.type, 0))
        sources = loads(node)
        contiguous = contiguous_axis(sources[0].offset, sources[0].mask, (K, axis)) if sources else K
        return TileOperand(node, self.chain.dtype, axis, rows, contiguous)

    def row_operand(self, product: Product, unit: int) -> TileOperand:
        """`unit` divides the depth that is read. Beyond the product's own, the operand is zero."""
        return self._operand(product.rows, M, self.rows, self.inside(K, product.depth, unit), self.inside_rows)

    def key_operand(self, product: Product, unit: int) -> TileOperand:
        keys = self.inside(N, self.chain.keys, self.keys)
        return self._operand(product.keys, N, self.keys, self.inside(K, product.depth, unit), keys)

    def value_operand(self, own: WeightedSum, unit: int) -> TileOperand:
        columns = self.columns(own, unit)
        across = self.inside(N, own.width, columns * self.column_tiles)
        return self._operand(own.values, N, columns, self.inside(K, self.chain.keys, self.keys), across)

    @contextmanager
    def locate(self, kernel: KernelBuilder, number: Index, unit: int) -> Iterator[Work]:
        """The body is skipped for a tile that has no rows, and for a split that its keys are too few for."""
        chain, builder, settle = self.chain, kernel.builder, kernel.builder.settle
        split = index(0) if self.splits == 1 else settle(number // maximum(self.unsplit, 1))
        tile = number if self.splits == 1 else settle(number % maximum(self.unsplit, 1))
        head, row_tile = self._ordered(kernel, settle(tile // self.column_tiles))
        heads = zip(self._heads.items(), symbolic.delinearize(head, list(self._heads.values())), strict=True)
        origin = {name: settle(x, extent.high - 1) for (name, extent), x in heads}
        if chain.sequences:
            origin[chain.sequences.loop], row_tile = self._in_sequence(kernel, row_tile)
        origin[M] = settle(row_tile, ceil_div(chain.rows, self.rows).high - 1) * self.rows
        rows = kernel.uniform(chain.live_queries.substitute(origin) * chain.group)
        with builder.when(within(row_tile * self.rows, rows) if chain.live_queries.lookups else ALWAYS):
            self._look_up_once(kernel, origin)
            column = settle(tile % self.column_tiles) * self.columns(chain.sums[0], unit)
            work = self._work(kernel, number, split, origin, rows, column)
            with builder.when(within(split, work.splits)):
                yield work

    def _ordered(self, kernel: KernelBuilder, tile: Index) -> tuple[Index, Index]:
        """A tile's head, and its number among that head's.

        Where tiles differ in length, the longest of a few heads come first. The next few heads begin with their
        shortest, so that workgroups which take turns at the tiles get equal work.
        """
        builder, heads, tiles = kernel.builder, symbolic.product(self._heads.values()), self._row_tiles
        if self.chain.sequences:
            place = tile // heads
            return builder.settle(tile % heads), builder.settle(tiles - 1 - place if self.band.slope > 0 else place)
        if not self.band.slope or tiles == 1:
            return builder.settle(tile // tiles), builder.settle(tile % tiles, tiles.high - 1)
        sections = builder.settle(maximum(ceil_div(heads, _TOGETHER[self.band.slope]), 1))
        together = builder.settle(maximum(ceil_div(heads, sections), 1))
        section = builder.settle(tile // (tiles * together))
        rest = builder.settle(tile - section * tiles * together)
        height = builder.settle(maximum(minimum(heads - section * together, together), 1))
        place, later = builder.settle(rest // height, tiles.high - 1), ceil_div(heads, together) - 1 - section
        is_reversed = within((builder.settle(maximum(later, 0)) + (self.band.slope < 0)) % 2, 1)
        return builder.settle(section * together + rest % height), builder.select(is_reversed, tiles - 1 - place, place)

    def _in_sequence(self, kernel: KernelBuilder, tile: Index) -> tuple[Index, Index]:
        """The sequence that has a tile, by a binary search, and the tile's number within it."""
        builder, chain = kernel.builder, self.chain
        assert chain.sequences
        loop, start, count = chain.sequences.loop, chain.sequences.start, chain.batch[chain.sequences.loop]

        def first_tile(sequence: Index) -> Index:
            return kernel.uniform(start.substitute({loop: sequence}) * chain.group // self.rows + sequence)

        found = last_where(builder, count, lambda sequence: within(first_tile(sequence), tile + 1))
        # Offsets that are out of order could put the first tile later.
        return found, builder.settle(maximum(tile - first_tile(found), 0))

    def _look_up_once(self, kernel: KernelBuilder, origin: Point) -> None:
        """Read what is the same for a whole tile now, and not in each step."""
        chain = self.chain
        roots = [x for product in chain.products for x in (product.rows, product.keys)]
        roots += [x for own in chain.sums for x in (own.weight, own.values)]
        for lookup in dict.fromkeys(x for node in walk(roots) for x in node.lookups):
            if lookup.alone.variables.isdisjoint((M, N, K, REPEAT)):
                kernel.builder.integer(lookup.alone.substitute(origin))

    def _work(
        self, kernel: KernelBuilder, number: Index, split: Index, origin: Point, rows: Index, column: Index
    ) -> Work:
        uniform, chain, splits = kernel.uniform, self.chain, index(1)
        queries = origin[M] // chain.group, (minimum(origin[M] + self.rows, maximum(rows, 1)) - 1) // chain.group

        def seen(by_all: bool) -> list[Index]:
            return [uniform(x.substitute(origin)) for x in self.band.seen(*queries, by_all)]

        (start, stop), (whole_start, whole_stop) = seen(False), seen(True)
        first = start // self.keys
        blocks = uniform(maximum(ceil_div(stop, self.keys) - first, 0))
        if self.splits != 1:
            splits = maximum(minimum(self.splits, blocks // self.least_blocks), 1)
            splits = splits if splits.is_constant else maximum(uniform(splits), 1)
            each, more = uniform(blocks // splits), uniform(blocks % splits)
            before, after = (uniform(i * each + i * more // splits) for i in (split, split + 1))
            first, blocks = first + before, uniform(maximum(after - before, 0))
        if blocks.low == 0:  # a loop may take a step that sees nothing
            has_any = uniform(minimum(blocks, 1))
            stop, whole_stop = uniform(stop * has_any), whole_stop * has_any
        first, whole = uniform(minimum(first, maximum(self.blocks - 1, 0))), ceil_div(whole_start, self.keys)
        wholes = uniform(whole), uniform(maximum(whole_stop // self.keys - whole, 0))
        live, origin = minimum(rows - origin[M], self.rows), {**origin, STOP: stop}
        return Work(number, splits, origin, live, column, first, blocks, chain.repeats, self.keys, wholes)
