"""The loop over the keys by MFMA, WMMA or mma.sync. Each wave has rows of its own, and the keys pass through LDS."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ck_mlir.pipelines.program import Dispatch
from ck_mlir.pipelines.tiled.arch.block_copy import BlockCopy
from ck_mlir.pipelines.tiled.arch.product import RUN, WaveProduct, rounded
from ck_mlir.pipelines.tiled.graph.expressions import masked
from ck_mlir.pipelines.tiled.graph.gemm import K, M, N
from ck_mlir.pipelines.tiled.graph.nodes import Node, loads
from ck_mlir.pipelines.tiled.kernels.attention.chain import Product
from ck_mlir.pipelines.tiled.kernels.attention.results import Results
from ck_mlir.pipelines.tiled.kernels.attention.streams import LATE, Ahead, OnTime, Stream
from ck_mlir.pipelines.tiled.kernels.attention.tiles import Tiles, Work
from ck_mlir.pipelines.tiled.kernels.attention.weights import weights_for
from ck_mlir.pipelines.tiled.kernels.launcher import Launcher
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import WIDEST, Lds
from ck_mlir.pipelines.tiled.lang.tile import Tile, carrying
from ck_mlir.pipelines.tiled.lang.tile_view import TileView
from ck_mlir.pipelines.tiled.lang.tiling import TileOperand
from ck_mlir.pipelines.tiled.lang.view import access_length
from ck_mlir.symbolic import Varies, index, variable, within
from ck_mlir.targets import Target

DEEPEST_SLAB = 128
_PACE = 64  # of the depth, whose rows may be in flight together where they are loaded in each step


def padded_depth(depth: int) -> int:
    """LDS holds the keys in slabs whose rows are a power of two long, which the swizzle needs."""
    return max(1 << (depth - 1).bit_length(), 32) if depth <= DEEPEST_SLAB else -(-depth // 64) * 64


def _is_irregular(operand: TileOperand) -> bool:
    is_paged = any(x.alone.variables & {N, K} for load in loads(operand.node) for x in load.lookups)
    return is_paged or operand.accesses > 1


def _slab(product: Product) -> int:
    return math.gcd(padded_depth(product.depth), DEEPEST_SLAB)


@dataclass(frozen=True)
class WaveLoop:
    """Where registers are short, it does without loads in flight, and then loads its rows again in each step."""

    tiles: Tiles
    target: Target
    product: WaveProduct
    prefetches: bool = True
    keeps_rows: bool = True

    @property
    def unit(self) -> int:
        return max(self.product.span, self.product.instruction.mma.n)

    @property
    def threads(self) -> int:
        return self.product.waves * self.target.wave_size

    @cached_property
    def _key_copies(self) -> list[list[BlockCopy]]:
        """For each product, one for each slab."""
        return [
            [self._copy(self.tiles.key_operand(x, _slab(x)), _slab(x))] * (padded_depth(x.depth) // _slab(x))
            for x in self.tiles.chain.products
        ]

    @cached_property
    def _value_copies(self) -> list[BlockCopy]:
        return [self._copy(self.tiles.value_operand(x, self.unit), self.tiles.keys) for x in self.tiles.chain.sums]

    def _copy(self, operand: TileOperand, depth: int) -> BlockCopy:
        if self.prefetches and self.tiles.splits != 1:  # a short share would read much of its memory twice
            operand = replace(operand, node=masked(operand.node, within(variable(LATE), 1)))
        return BlockCopy(operand, depth, self.threads)

    @property
    def _copies(self) -> list[BlockCopy]:
        return [*itertools.chain(*self._key_copies), *self._value_copies]

    @property
    def dispatch(self) -> Dispatch:
        lds_bytes = sum(copy.bytes for copy in self._copies)
        return Dispatch("", self.tiles.count, self.threads, lds_bytes, self.product.instruction.mma)

    @property
    def accumulators(self) -> int:
        tiles = self.tiles
        columns = len(tiles.chain.products) * tiles.keys + sum(copy.operand.rows for copy in self._value_copies)
        return tiles.rows * columns // self.threads

    @property
    def registers(self) -> int:
        """An estimate, from the rows, the products, the sums and the loads in flight."""
        tiles, chain, copies = self.tiles, self.tiles.chain, self.product.instruction.mma.copies
        depths = [padded_depth(x.depth) for x in chain.products] if self.keeps_rows else [_PACE // 2]
        rows = tiles.rows * sum(depths) // self.threads * copies // 2
        rows += (copies - 1) * len(chain.sums) * tiles.rows * tiles.keys // self.threads  # weights that lanes share
        extras = 0
        for load in loads(*tiles.guarded([x.weight for x in chain.sums])):
            layout = self.product.accumulator(tiles.keys)
            count, length = layout.without(*layout.axes - load.variables).register_count, access_length(load, N, RUN)
            extras += -(-count // length) * max(min(length, count) * load.type.width // 32, 1)
        if self.prefetches:  # narrow or looked-up loads keep their offsets too
            moving = sum(x.registers + x.addresses * _is_irregular(x.operand) for x in self._copies)
        else:
            moving = max(x.registers // x.rounds for x in self._copies) // 2
        return self.accumulators + rows + extras + moving

    def emit(self, launcher: Launcher, symbol: str) -> None:
        with launcher.kernel(replace(self.dispatch, symbol=symbol)) as kernel:
            lds = Lds(kernel.builder, self.dispatch.lds_bytes)
            starts = itertools.accumulate((x.bytes for x in self._copies), initial=0)

            def stream(copy: BlockCopy, slab: int | None = None) -> Stream:
                return Stream(copy, copy.buffer(kernel, lds, next(starts), self.product.b_fragment), slab)

            keys = [[stream(copy, slab) for slab, copy in enumerate(copies)] for copies in self._key_copies]
            values = [stream(copy) for copy in self._value_copies]
            with self.tiles.locate(kernel, kernel.workgroup, self.unit) as work:
                self._run(kernel, work, keys, values)

    def _run(
        self, kernel: KernelBuilder, work: Work, keys: Sequence[Sequence[Stream]], values: Sequence[Stream]
    ) -> None:
        chain, mma, layout = self.tiles.chain, self.product.mma, self.product.accumulator(self.tiles.keys)
        element, weights = chain.sums[0].result.type, weights_for(kernel, self.tiles, work, layout, RUN)
        feed = (Ahead if self.prefetches else OnTime)(kernel, work, [[*itertools.chain(*keys)], values])
        kept = [list(self._rows(kernel, work, x)) for x in chain.products] if self.keeps_rows else None
        sums = [Tile.full(kernel, self.product.accumulator(x.copy.operand.rows), 0, element, RUN) for x in values]
        in_flight = [*feed.start(), *weights.fetch(index(0))]
        with carrying(kernel.builder, 0, work.steps, [*sums, *weights.start()], in_flight) as loop:
            sums, state, arrived, step = loop.tiles[: len(sums)], loop.tiles[len(sums) :], iter(loop.values), loop.index
            in_flight = feed.begin(step, arrived)
            # Each barrier also ends the reads of the other tiles, so that one buffer is enough for each.
            in_flight += feed.advance(0, step, arrived)
            kernel.barrier()
            products = []
            for number, slabs in enumerate(keys):
                product = Tile.full(kernel, layout, 0, element, RUN)
                rows = kept[number] if kept else self._rows(kernel, work, chain.products[number])
                for start, part in rows:
                    slab, first = divmod(start, slabs[0].copy.depth)
                    product = mma(part, slabs[slab].buffer, product, first)
                products.append(product)
            in_flight += feed.advance(1, step, arrived)

            weighed = weights.weigh(step, products, arrived, state)
            in_flight += weights.fetch(feed.following(step))
            sums = [x * weighed.shrink if weighed.shrink else x for x in sums]
            narrow = [rounded(x, chain.dtype, chain.is_approximate).renamed(**{N: K}) for x in weighed.weights]
            kernel.barrier()
            sums = [mma(x, stream.buffer, total) for x, stream, total in zip(narrow, values, sums, strict=True)]
            loop.tiles, loop.values = [*sums, *weighed.state], in_flight
        known = dict[Node, Tile](zip((x.result for x in chain.sums), loop.tiles, strict=False))
        Results(self.tiles, self.unit).write(kernel, work, {**known, **weights.statistics(loop.tiles[len(sums) :])})

    def _rows(self, kernel: KernelBuilder, work: Work, product: Product) -> Iterator[tuple[int, Tile]]:
        """In parts along the depth, with where each begins. Each is loaded only when it is asked for."""
        span, origin = self.product.span, dict(work.origin)
        operand = self.tiles.row_operand(product, span)
        # Left to itself, LLVM would have all loads in flight at once, and keep their addresses from step to step.
        is_paced = not self.keeps_rows or operand.accesses > 1
        size = span if is_paced else _slab(product)
        if not self.keeps_rows:
            row = kernel.builder.integer(origin[M] + kernel.fresh_thread() - kernel.thread)
            origin[M] = kernel.builder.bind(row, Varies.THREAD, origin[M].high)
        for start in range(0, product.depth, size):
            layout = self.product.a_operand(min(-(-(product.depth - start) // span) * span, size))
            part = (
                TileView(kernel, layout, K, RUN, {**origin, K: index(start)})
                .evaluate(operand.node)
                .broadcast(layout, RUN)
            )
            if is_paced and (operand.accesses > 1 or start % _PACE == _PACE - span):
                part = part.map(
                    lambda x: vectors.bitcast(kernel.opaque(vectors.bitcast(x, vectors.words(WIDEST))), x.type)
                )
            yield start, part
