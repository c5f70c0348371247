"""The K loop on Hopper: some warpgroups fill a ring with tiles of A and B, and the others multiply them."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler.dialects import nvvm

from ck_mlir.pipelines.tiled.arch.copy import RegisterCopy
from ck_mlir.pipelines.tiled.arch.hopper.copies import WgmmaCopy
from ck_mlir.pipelines.tiled.arch.hopper.matrix import Wgmma
from ck_mlir.pipelines.tiled.arch.hopper.ring import Ring
from ck_mlir.pipelines.tiled.graph.gemm import K, M, N
from ck_mlir.pipelines.tiled.kernels.contraction.partition import Work
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import Lds
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.symbolic import index


class HopperPipeline:
    """The stages lie at the start of shared memory. The consumers are the workgroup's first threads."""

    def __init__(
        self,
        kernel: KernelBuilder,
        lds: Lds,
        ring: Ring,
        copies: Sequence[WgmmaCopy],
        wgmma: Wgmma,
        warpgroups: tuple[int, int],
    ) -> None:
        self._kernel, self._ring, self._copies, self._wgmma = kernel, ring, copies, wgmma
        self._buffers = [copy.buffer(kernel, lds, i * copies[0].bytes) for i, copy in enumerate(copies)]
        self._stage_bytes = sum(copy.bytes for copy in copies)
        repeats = copies[0].operand.rows // (warpgroups[0] * wgmma.mma.m)
        warpgroup = wgmma.accumulator(N, M).in_registers(M, repeats)
        self.layout = warpgroup.across_threads(N, warpgroups[1]).across_threads(M, warpgroups[0])

    def produce(self, work: Work) -> None:
        kernel, ring = self._kernel, self._ring
        thread = kernel.builder.settle(kernel.thread - self.layout.thread_count, self._copies[0].threads - 1)
        with ring.steps(work.stop - work.first) as (loop, position):
            ring.wait_until_free(position)
            for copy, buffer in zip(self._copies, self._buffers, strict=True):
                stage = buffer.moved(ring.stage(position) * self._stage_bytes)
                copy.fill(stage.as_thread(thread), work.origin, work.first + loop.index)
            ring.mark_full(position, has_stored=any(isinstance(copy, RegisterCopy) for copy in self._copies))

    def consume(self, work: Work) -> Tile:
        ring, wgmma, mma = self._ring, self._wgmma, self._wgmma.mma
        instructions, thread = self.layout.split({M: mma.m, N: mma.n})[1], self._kernel.uniform_thread()
        corners = [instructions.at(thread, i) for i in range(instructions.register_count)]
        with ring.steps(work.stop - work.first, [wgmma.zeros()] * len(corners)) as (loop, position):
            ring.wait_until_full(position)
            stage = [buffer.moved(ring.stage(position) * self._stage_bytes) for buffer in self._buffers]
            nvvm.wgmma_fence_aligned()
            for k in range(0, self._copies[0].depth, mma.k):
                for i, corner in enumerate(corners):
                    operands = zip(self._copies, stage, strict=True)
                    descriptors = [copy.descriptor(buffer, corner.shifted({K: k})) for copy, buffer in operands]
                    loop.values[i] = wgmma.issue(descriptors, [x.is_k_major for x in self._copies], loop.values[i])
            nvvm.wgmma_commit_group_sync_aligned()
            nvvm.wgmma_wait_group_sync_aligned(1)
            ring.release_before(position, is_due=loop.index)  # the first step has none before it
        accumulator = Tile(self._kernel, self.layout, wgmma.finished(loop.values))
        ring.release_before(ring.position, is_due=index(1))
        return accumulator
