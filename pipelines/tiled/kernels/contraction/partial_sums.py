"""Tiles that several workgroups share: the slots for their partial sums, and the kernel that adds those up."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler.dialects import arith

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.program import Dispatch
from ck_mlir.pipelines.tiled.graph.gemm import M, N
from ck_mlir.pipelines.tiled.kernels.contraction.epilogue import Epilogue, output_axis, per_lane
from ck_mlir.pipelines.tiled.kernels.contraction.partition import Partition, Shares
from ck_mlir.pipelines.tiled.kernels.launcher import Launcher
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.pipelines.tiled.lang.view import Point, runs
from ck_mlir.symbolic import ALWAYS, Index, Mask, maximum, within

PARTIAL_SUMS = "_sums"  # the workspace's name
_THREADS = 256


class Slot:
    """A tile of partial sums in the workspace, laid out as the output is."""

    def __init__(self, kernel: KernelBuilder, tiling: Tiling, origin: Point, slot: Index, most: int) -> None:
        self._memory, self._tiling, self._origin, self._slot = kernel.memory, tiling, origin, slot
        self.axis, self._dtype = output_axis(tiling.problem), tiling.problem.accumulator
        self.count = min(WIDEST // self._dtype.size, most)

    def _place(self, at: Point, product: int) -> tuple[Index, Mask]:
        block, across = self._tiling.block, M if self.axis == N else N
        within_tile = (at[across] - self._origin[across]) * block[self.axis] + at[self.axis] - self._origin[self.axis]
        tile = self._slot * len(self._tiling.problem.products) + product
        return tile * block[M] * block[N] + within_tile, self._tiling.inside(M, N).substitute(at)

    def fetch(self, at: Point) -> list[Value]:
        return []

    def finish(self, at: Point, sums: Sequence[Value], fetched: Sequence[Value]) -> None:
        for product, run in enumerate(sums):
            self._memory.store(PARTIAL_SUMS, *self._place(at, product), run)

    def read(self, at: Point, count: int, product: int) -> Value:
        """Beyond the problem's edge the values mean nothing."""
        piece = vectors.of(self.count, mlir.element(self._dtype))
        words = [
            self._memory.load(PARTIAL_SUMS, *self._place(x, product), self.count)
            for x in runs(at, self.axis, count, self.count)
        ]
        return vectors.join([vectors.bitcast(word, piece) for word in words])


def finish_tiles(launcher: Launcher, symbol: str, tiling: Tiling, run: int, partition: Partition | None) -> None:
    """Run the epilogue on the sums of each shared tile's slots or, with no partition, on zeros."""
    axis, count = output_axis(tiling.problem), per_lane(tiling, run, run, launcher.target)
    layout = Layout.in_memory_order({x: tiling.block[x] for x in (axis, M if axis == N else N)}, count)
    slices = -(-layout.thread_count // _THREADS)  # workgroups for one tile
    tiles = partition.shared_tiles if partition else tiling.tiles
    with launcher.kernel(Dispatch(symbol, maximum(tiles, 1) * slices, _THREADS)) as kernel:
        builder = kernel.builder
        tile = builder.settle(kernel.workgroup // slices, max(tiles.high - 1, 0))
        thread = kernel.workgroup % slices * _THREADS + kernel.thread
        with builder.when(within(tile, tiles)):
            origin = tiling.locate(kernel, tile)
            shares = partition.shares(kernel, tile) if partition else None
            at = layout.at(thread).from_origin(origin)
            with builder.when(within(thread, layout.thread_count) & (shares.is_shared if shares else ALWAYS)):
                sink = Epilogue(kernel, tiling, run, run)
                fetched = sink.fetch(at)
                sink.finish(at, _add_up(kernel, tiling, origin, at, count, shares), fetched)


def _add_up(
    kernel: KernelBuilder, tiling: Tiling, origin: Point, at: Point, count: int, shares: Shares | None
) -> list[Value]:
    zeros = [mlir.constant(0, vectors.of(count, x.type)) for x in tiling.problem.sums]
    if shares is None:
        return zeros
    add = arith.addf if tiling.problem.accumulator.is_float else arith.addi
    with kernel.builder.loop(0, shares.count, carry=zeros, unroll=8) as loop:
        slot = Slot(kernel, tiling, origin, shares.slot(loop.index), count)
        loop.values = [add(total, slot.read(at, count, product)) for product, total in enumerate(loop.values)]
    return loop.values
