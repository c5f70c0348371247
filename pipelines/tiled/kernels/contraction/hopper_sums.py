"""Split-K within a cluster: its workgroups add up their sums through each other's shared memory, in one launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from iree.compiler.dialects import arith

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.hopper import ptx
from ck_mlir.pipelines.tiled.arch.hopper.cluster import HopperCluster
from ck_mlir.pipelines.tiled.arch.hopper.matrix import WARP
from ck_mlir.pipelines.tiled.kernels.contraction.epilogue import Sink
from ck_mlir.pipelines.tiled.kernels.contraction.shuffle import CShuffle, PatchShape
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout, Place
from ck_mlir.pipelines.tiled.lang.memory import WIDEST, Lds
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import Index, Varies, ceil_div, index, minimum, within

_RUN = 4  # sums that a lane sends at a time


@dataclass(frozen=True)
class ClusterSums:
    """It takes CShuffle's place in a workgroup that has only one piece of work.

    The tile's patches are dealt out to the workgroups. Each sends its part of a patch to the patch's owner, whose
    stages are free by then. The owner adds the parts in the order of K, and hands the patch to CShuffle.
    """

    kernel: KernelBuilder
    lds: Lds
    patch: PatchShape
    layout: Layout  # the accumulators'
    size: int  # of the cluster
    steps: Index  # of the tile; workgroups beyond so many have no part in the sum
    barrier: int  # its byte in `lds`
    shuffle: Callable[[Layout, Place], CShuffle]  # for accumulators in that layout, which begin at that corner

    @staticmethod
    def bytes(patch: PatchShape, layout: Layout, size: int) -> int:
        """That it takes from the start of shared memory."""
        patches = layout.split(patch.extents)[1]
        return -(-patches.register_count * patches.thread_count // WARP // size) * size * patch.bytes

    @property
    def per_lane(self) -> int:
        return self.patch.per_lane(WARP)

    def drain(self, origin: Point, multiply: Callable[[], Sequence[Tile]], sink: Sink) -> None:
        kernel, builder, size = self.kernel, self.kernel.builder, self.size
        (in_patch, corners), threads = self.layout.split(self.patch.extents), self.layout.thread_count
        patches = list(zip(*(tile.parts(self.patch.extents) for tile in multiply()), strict=True))
        rank, warp, warps = builder.settle(kernel.workgroup % size), kernel.uniform_thread() // WARP, threads // WARP
        lane, barrier = kernel.fresh_thread() % WARP, self.lds.start + self.barrier
        cluster = HopperCluster(kernel, size, rank, [barrier])
        cluster.wait_for_start()
        for i, parts in enumerate(patches):
            self._send(cluster, i * warps + warp, lane, [run for x in parts for run in _runs(x)])
        ptx.consumers_barrier(threads)
        owned = ceil_div(len(patches) * warps - rank, size)
        cluster.receive(owned * (size - 1) * self.patch.bytes, barrier, index(0))
        with builder.loop(warp, owned, warps, varies=Varies.THREAD) as loop:
            number = builder.settle(loop.index * size + rank, len(patches) * warps - 1)
            shuffle = self.shuffle(in_patch, corners.at(number % warps * WARP, number // warps))
            shuffle.drain(origin, lambda: self._totals(in_patch, loop.index, lane), sink)

    def _address(self, slot: Index, sender: Index, run: int, lane: Index) -> Index:
        return (slot * self.size + sender) * self.patch.bytes + (run * WARP + lane) * WIDEST

    def _send(self, cluster: HopperCluster, number: Index, lane: Index, runs: Sequence[Value]) -> None:
        owner, start = number % self.size, self.lds.start
        places = [(self._address(number // self.size, cluster.rank, i, lane), run) for i, run in enumerate(runs)]

        def keep() -> None:
            for at, run in places:
                self.lds.write(at, run)

        def send() -> None:
            for at, run in places:
                cluster.send(owner, start + at, run, start + self.barrier)

        self.kernel.builder.branch(within(owner - cluster.rank, 1), keep, send)

    def _totals(self, layout: Layout, slot: Index, lane: Index) -> list[Tile]:
        dtype, each = self.patch.dtype, layout.register_count // _RUN
        zeros = [mlir.constant(0, vectors.of(_RUN, mlir.element(dtype)))] * each * self.patch.products
        add = arith.addf if dtype.is_float else arith.addi
        with self.kernel.builder.loop(0, minimum(self.steps, self.size), carry=zeros, unroll=2) as loop:
            loop.values = [
                add(total, self.lds.read(self._address(slot, loop.index, i, lane), _RUN, dtype))
                for i, total in enumerate(loop.values)
            ]
        pairs = [vectors.take(run, [i, i + 1]) for run in loop.values for i in range(0, _RUN, 2)]
        return [Tile(self.kernel, layout, pairs[i : i + 2 * each]) for i in range(0, len(pairs), 2 * each)]


def _runs(tile: Tile) -> list[Value]:
    sums = vectors.join(tile.runs)
    return [vectors.take(sums, range(i, i + _RUN)) for i in range(0, vectors.length(sums), _RUN)]
