"""The loop over the keys on Hopper. One warpgroup copies tiles into rings, and the others multiply them by wgmma.

While a warpgroup weighs one step's products, the tensor cores add up its step before, and then serve the next
warpgroup. Barriers that make the warpgroups take turns gained nothing: they fall out of step by themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

from ck_mlir.pipelines.program import Dispatch
from ck_mlir.pipelines.tiled.arch.architectures import best_copy
from ck_mlir.pipelines.tiled.arch.hopper import product as wgmma
from ck_mlir.pipelines.tiled.arch.hopper import ptx
from ck_mlir.pipelines.tiled.arch.hopper.copies import LINE, SWIZZLE_BYTES, WgmmaCopy
from ck_mlir.pipelines.tiled.arch.hopper.matrix import WARP, WARPGROUP
from ck_mlir.pipelines.tiled.arch.hopper.product import PAIR, WarpgroupProduct
from ck_mlir.pipelines.tiled.arch.hopper.ring import BARRIER_BYTES
from ck_mlir.pipelines.tiled.arch.product import rounded
from ck_mlir.pipelines.tiled.graph.gemm import K, M, N
from ck_mlir.pipelines.tiled.graph.nodes import Load, Node, loads
from ck_mlir.pipelines.tiled.kernels.attention.channel import Channel
from ck_mlir.pipelines.tiled.kernels.attention.results import Results
from ck_mlir.pipelines.tiled.kernels.attention.tiles import Tiles, Work
from ck_mlir.pipelines.tiled.kernels.attention.weights import Weighed, weights_for
from ck_mlir.pipelines.tiled.kernels.launcher import Launcher
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import Lds
from ck_mlir.pipelines.tiled.lang.tile import Tile, carrying
from ck_mlir.pipelines.tiled.lang.tiling import TileOperand
from ck_mlir.symbolic import Index, Varies, ceil_div, index, maximum, minimum, variable, within
from ck_mlir.targets import Mma, Target

# By the number of multiplying warpgroups, the registers of the copying one and of each of those.
REGISTERS = {1: (248, 248), 2: (40, 232), 3: (32, 160)}
BESIDE_TILES = 28  # registers for addresses, statistics and counters
_EARLY_LOADS = 128  # the most registers in which a lone multiplying warpgroup's next step may be in flight


@dataclass(frozen=True)
class WarpgroupLoop:
    tiles: Tiles
    target: Target
    mma: Mma  # of the products
    warpgroups: int
    stages: int
    overlaps: bool = True  # whether a step's products are weighed while the step before is summed

    unit = LINE

    def _copy(self, operand: TileOperand, depth: int) -> WgmmaCopy:
        return cast(type[WgmmaCopy], best_copy(self.target, operand))(operand, -(-depth // LINE) * LINE, WARPGROUP)

    @cached_property
    def row_copies(self) -> list[WgmmaCopy]:
        return [self._copy(self.tiles.row_operand(x, LINE), x.depth) for x in self.tiles.chain.products]

    @cached_property
    def key_copies(self) -> list[WgmmaCopy]:
        return [self._copy(self.tiles.key_operand(x, LINE), x.depth) for x in self.tiles.chain.products]

    @cached_property
    def value_copies(self) -> list[WgmmaCopy]:
        operands = (self.tiles.value_operand(x, LINE) for x in self.tiles.chain.sums)
        return [replace(self._copy(x, LINE), depth=self.tiles.keys) for x in operands]

    @cached_property
    def twins(self) -> list[int] | None:
        """For each sum, the product whose keys are its very values, if all have one. Those are copied only once."""
        chain, found = self.tiles.chain, []
        for own, copy in zip(chain.sums, self.value_copies, strict=True):
            alike = [
                i for i, x in enumerate(self.key_copies) if x.bytes == copy.bytes and x.is_k_major != copy.is_k_major
            ]
            found += [i for i in alike if _is_transposed(own.values, chain.products[i].keys)][:1]
        return found if len(found) == len(chain.sums) and self.tiles.column_tiles == 1 else None

    @property
    def groups(self) -> list[tuple[list[WgmmaCopy], int]]:
        """What each ring holds, and in how many stages."""
        values = [] if self.twins else [(self.value_copies, self.stages)]
        # One warpgroup is for few rows, and so short tiles. The next tile's rows must then not wait for this one's.
        return [
            (self.row_copies, 2 if self.warpgroups == 1 and self.stages > 2 else 1),
            (self.key_copies, self.stages),
            *values,
        ]

    @property
    def has_contiguous_keys(self) -> bool:
        """Whether any operand lies in memory with neighbouring keys together, and not a key's features."""
        return not all(x.is_k_major for x in self.key_copies) or any(x.is_k_major for x in self.value_copies)

    @property
    def load_registers(self) -> int:
        """What a step's keys and values take of a copying thread's, if they are converted on the way."""
        return sum(copy.registers for copies, _ in self.groups[1:] for copy in copies)

    @property
    def threads(self) -> int:
        return (self.warpgroups + 1) * WARPGROUP

    @property
    def dispatch(self) -> Dispatch:
        """Workgroups stay and take turns at the tiles, unless those are too long and uneven for that."""
        size = sum((sum(x.bytes for x in copies) + BARRIER_BYTES) * stages for copies, stages in self.groups)
        chain, count = self.tiles.chain, self.tiles.count
        is_uneven = not chain.softmax and (chain.sequences or (chain.repeats > 1 and self.tiles.band.slope))
        grid = count if is_uneven else minimum(count, self.target.compute_units)
        return Dispatch("", grid, self.threads, SWIZZLE_BYTES + size, self.mma)

    @property
    def accumulators(self) -> int:
        columns = len(self.key_copies) * self.tiles.keys + sum(x.operand.rows for x in self.value_copies)
        return self.mma.m * columns // WARPGROUP

    @property
    def registers(self) -> int:
        """An estimate, from the products, the sums, the rounded weights and what those load."""
        chain, each = self.tiles.chain, self.mma.m * self.tiles.keys // WARPGROUP
        loaded = [x for x in loads(*(own.weight for own in chain.sums)) if N in x.variables]
        extras = max((each // (1 if M in x.variables else 4) * max(x.type.width, 16) // 32 for x in loaded), default=0)
        return self.accumulators + self.overlaps * len(chain.sums) * each // 2 + extras + BESIDE_TILES

    def emit(self, launcher: Launcher, symbol: str) -> None:
        dispatch, (copying, multiplying) = replace(self.dispatch, symbol=symbol), REGISTERS[self.warpgroups]
        at_start = min(65536 // self.threads // 8 * 8, multiplying)
        with launcher.kernel(dispatch, {"nvvm.maxnreg": at_start}) as kernel:
            lds, start, channels = Lds(kernel.builder, dispatch.lds_bytes, SWIZZLE_BYTES), 0, []
            barriers = dispatch.lds_bytes - SWIZZLE_BYTES
            for copies, stages in self.groups:
                barriers -= stages * BARRIER_BYTES
                channels.append(Channel(kernel, lds, start, copies, stages, barriers))
                start += stages * channels[-1].bytes
            for channel in channels:
                channel.ring.start(WARPGROUP, self.warpgroups * WARPGROUP // WARP)

            def role(registers: int, run: Callable[[Work], None]) -> None:
                if registers != at_start:
                    ptx.instruction(
                        f"setmaxnreg.{'inc' if registers > at_start else 'dec'}.sync.aligned.u32 {registers};"
                    )
                with self._each_tile(kernel, dispatch.grid) as work:
                    run(work)

            def copy() -> None:
                role(copying, lambda work: self._copy_tile(kernel, work, channels))
                ptx.instruction("cp.async.wait_all;")

            def multiply() -> None:
                role(multiplying, _Multiplier(kernel, self, channels).run)

            kernel.builder.branch(within(kernel.uniform_thread(), self.warpgroups * WARPGROUP), multiply, copy)

    @contextmanager
    def _each_tile(self, kernel: KernelBuilder, grid: Index) -> Iterator[Work]:
        """Every other round goes backwards, so that no workgroup always gets the longer tiles."""
        builder, count = kernel.builder, self.tiles.count
        if grid == count:
            with self.tiles.locate(kernel, kernel.workgroup, self.unit) as work:
                yield work
            return
        width = self.target.compute_units
        with builder.loop(0, ceil_div(count, width), varies=Varies.TILE) as loop:
            own = builder.select(within(loop.index % 2, 1), kernel.workgroup, width - 1 - kernel.workgroup)
            number = builder.settle(loop.index * width + own)
            with builder.when(within(number, count)), self.tiles.locate(kernel, number, self.unit) as work:
                yield work

    def _copy_tile(self, kernel: KernelBuilder, work: Work, channels: Sequence[Channel]) -> None:
        thread = kernel.builder.settle(kernel.thread - self.warpgroups * WARPGROUP, WARPGROUP - 1)
        rows, keys, *values = channels
        # A tile's rows must wait for the tile before to end, so its first keys go ahead of them.
        steps = maximum(work.steps, 1)
        ahead = kernel.builder.settle(minimum(steps, 1 if rows.stages > 1 else self.stages) - 1)
        with kernel.builder.loop(0, steps) as loop:
            step, early = loop.index, self.warpgroups == 1 and self.load_registers <= _EARLY_LOADS
            fill_keys = keys.begin(thread, work.at(step), index(0), N, early)
            fill_values = [x.begin(thread, work.values_at(step), work.block_at(step), K, early) for x in values]
            fill_keys()
            with kernel.builder.when(within(step - ahead, 1)):
                rows.begin(thread, work.origin, index(0), M, loads_early=False)()
            for fill in fill_values:
                fill()


def _is_transposed(values: Node, keys: Node) -> bool:
    """Whether the values, over columns N and keys K, are the keys, over N and their depth K."""
    if not (isinstance(values, Load) and isinstance(keys, Load) and values.tensor == keys.tensor):
        return False
    swap, same = {N: variable(K), K: variable(N)}, {N: variable(N), K: variable(K)}
    same_tests = set(values.mask.substitute(swap).tests) == set(keys.mask.substitute(same).tests)
    return same_tests and values.offset.substitute(swap) == keys.offset.substitute(same)


class _Multiplier:
    """What the multiplying warpgroups do with each tile."""

    def __init__(self, kernel: KernelBuilder, loop: WarpgroupLoop, channels: Sequence[Channel]) -> None:
        self._kernel, self._loop, self._chain = kernel, loop, loop.tiles.chain
        self._rows, self._keys, self._values = *channels[:2], channels[-1]
        self._warpgroup = kernel.builder.settle(kernel.uniform_thread() // WARPGROUP, loop.warpgroups - 1)
        self._scoring = WarpgroupProduct(kernel, loop.mma, loop.warpgroups)
        self._summing = [
            WarpgroupProduct(kernel, replace(loop.mma, n=x.operand.rows), loop.warpgroups) for x in loop.value_copies
        ]

    def run(self, work: Work) -> None:
        kernel, element = self._kernel, self._chain.sums[0].result.type
        self._weights = weights_for(kernel, self._loop.tiles, work, self._scoring.layout, PAIR)
        sums = [Tile.full(kernel, x.layout, 0, element, PAIR) for x in self._summing]
        tiles = (self._overlapped if self._loop.overlaps else self._in_order)(work, sums, self._rows.take())
        sums, state = tiles[: len(sums)], tiles[len(sums) :]
        known: dict[Node, Tile] = {own.result: tile for own, tile in zip(self._chain.sums, sums, strict=True)}
        Results(self._loop.tiles, self._loop.unit).write(kernel, work, {**known, **self._weights.statistics(state)})

    def _start_products(self, rows: Index, keys: Index) -> list[Tile]:
        operands = zip(self._rows.staged(rows), self._keys.staged(keys), self._chain.products, strict=True)
        products = [self._scoring.of_shared(a, self._warpgroup * self._loop.mma.m, b, x.depth) for a, b, x in operands]
        wgmma.commit()
        return products

    def _values_for(self, keys: Index) -> Index:
        """Wait for the values of the step whose keys lie there in their ring. Returns where they lie in theirs."""
        if not self._loop.twins:
            return self._values.take()
        self._keys.ring.wait_until_full(keys)
        return keys

    def _start_sums(self, sums: Sequence[Tile], weights: Sequence[Tile], position: Index) -> list[Tile]:
        staged, twins = self._values.staged(position), self._loop.twins or range(len(sums))
        values = [(copy, staged[i][1]) for copy, i in zip(self._loop.value_copies, twins, strict=True)]
        operands = zip(self._summing, sums, wgmma.pinned(weights), values, strict=True)
        started = [product.added(total, a, b) for product, total, a, b in operands]
        wgmma.commit()
        return started

    def _finished(self, products: Sequence[Tile], keys: Index, later_groups: int = 0) -> list[Tile]:
        products = wgmma.wait(products, later_groups)
        if not self._loop.twins:
            self._keys.release(keys)
        return products

    def _rounded(self, weighed: Weighed) -> list[Tile]:
        return [rounded(x, self._chain.dtype) for x in weighed.weights]

    def _in_order(self, work: Work, sums: list[Tile], rows: Index) -> list[Tile]:
        """The sums, then the weights' state. `rows` is where those lie in their ring."""
        count = len(sums)
        with carrying(self._kernel.builder, 0, maximum(work.steps, 1), [*sums, *self._weights.start()]) as loop:
            keys = self._keys.take()
            products, fetched = self._start_products(rows, keys), iter(self._weights.fetch(loop.index))
            weighed = self._weights.weigh(loop.index, self._finished(products, keys), fetched, loop.tiles[count:])
            sums = [x * weighed.shrink if weighed.shrink else x for x in loop.tiles[:count]]
            values = keys if self._loop.twins else self._values.take()
            loop.tiles = [*wgmma.wait(self._start_sums(sums, self._rounded(weighed), values)), *weighed.state]
            self._values.release(values)
        self._rows.release(rows)
        return loop.tiles

    def _overlapped(self, work: Work, sums: list[Tile], rows: Index) -> list[Tile]:
        """Likewise. What the weights load, such as a bias, is fetched a step ahead."""
        builder, count, weigher, first = self._kernel.builder, len(sums), self._weights, index(0)
        fetched, keys, steps = iter(weigher.fetch(first)), self._keys.take(), maximum(work.steps, 1)
        products = self._finished(self._start_products(rows, keys), keys)
        weighed = weigher.weigh(first, products, fetched, weigher.start())
        ahead = weigher.fetch(builder.settle(minimum(steps - 1, 1)))
        carried, values = [*sums, *self._rounded(weighed), *weighed.state], self._values_for(keys)
        with carrying(builder, 1, steps, carried, [builder.integer(values), *ahead]) as loop:
            sums, weights, state = loop.tiles[:count], loop.tiles[count : 2 * count], loop.tiles[2 * count :]
            before, keys = builder.bind(loop.values[0], Varies.TILE, values.high), self._keys.take()
            products = self._start_products(rows, keys)
            sums = self._start_sums(sums, weights, before)
            weighed = weigher.weigh(loop.index, self._finished(products, keys, 1), iter(loop.values[1:]), state)
            # ptxas moves a wait to the top of its block, so the weights must be done before a branch.
            weighed = weighed._replace(weights=wgmma.pinned(weighed.weights))
            ahead = weigher.fetch(builder.settle(minimum(loop.index + 1, steps - 1)))
            loop.values = [builder.integer(self._values_for(keys)), *ahead]
            sums = wgmma.wait(sums)
            self._values.release(before)
            sums = [x * weighed.shrink if weighed.shrink else x for x in sums]
            loop.tiles = [*sums, *self._rounded(weighed), *weighed.state]
        self._rows.release(rows)
        last = builder.bind(loop.values[0], Varies.TILE, values.high)
        sums = wgmma.wait(self._start_sums(loop.tiles[:count], loop.tiles[count : 2 * count], last))
        self._values.release(last)
        return [*sums, *loop.tiles[2 * count :]]
