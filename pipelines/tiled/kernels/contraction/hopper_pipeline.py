"""The K loop on Hopper: the consumer warpgroups multiply the tiles of A and B that arrive in a ring."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from iree.compiler.dialects import nvvm

from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.copy import OperandBuffer
from ck_mlir.pipelines.tiled.arch.hopper import ptx
from ck_mlir.pipelines.tiled.arch.hopper.copies import WgmmaCopy
from ck_mlir.pipelines.tiled.arch.hopper.matrix import Wgmma
from ck_mlir.pipelines.tiled.arch.hopper.ring import Ring
from ck_mlir.pipelines.tiled.graph.gemm import K, M
from ck_mlir.pipelines.tiled.kernels.contraction.block_scales import ScaleLoader
from ck_mlir.pipelines.tiled.kernels.contraction.epilogue import registers_of
from ck_mlir.pipelines.tiled.kernels.contraction.hopper_shape import B_NAMES, BlockShape
from ck_mlir.pipelines.tiled.kernels.contraction.partition import Work
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Place
from ck_mlir.pipelines.tiled.lang.memory import Lds
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import Index, Varies, index, minimum

MOST_CARRIED = 12  # registers for the next step's scales
_PRODUCT = "_product"  # an axis of a wgmma's corner


class HopperPipeline:
    """The stages lie at the start of shared memory. The consumers are the workgroup's first threads."""

    def __init__(
        self, kernel: KernelBuilder, lds: Lds, ring: Ring, copies: Mapping[str, WgmmaCopy], shape: BlockShape
    ) -> None:
        """`copies` has A's under M, and each product's B's under its name."""
        self._kernel, self._ring, self._copies, self._shape = kernel, ring, copies, shape
        starts = itertools.accumulate((copy.bytes for copy in copies.values()), initial=0)
        self._buffers = {name: copy.buffer(kernel, lds, next(starts)) for name, copy in copies.items()}
        self._stage_bytes, self._wgmma = next(starts), Wgmma(shape.mma)

    def buffer_at(self, axis: str, position: Index) -> OperandBuffer:
        return self._buffers[axis].moved(self._ring.stage(position) * self._stage_bytes)

    def consume(self, work: Work) -> list[Tile]:
        ring, wgmma, corners = self._ring, self._wgmma, self._corners()
        with ring.steps(work.stop - work.first, [wgmma.zeros()] * len(corners)) as (loop, position):
            ring.wait_until_full(position)
            nvvm.wgmma_fence_aligned()
            for k in range(0, self._shape.block[K], wgmma.mma.k):
                for i, corner in enumerate(corners):
                    if self._shape.multiplies(corner, k):
                        loop.values[i] = self._issue(position, corner.shifted({K: k}), loop.values[i])
            nvvm.wgmma_commit_group_sync_aligned()
            nvvm.wgmma_wait_group_sync_aligned(1)
            ring.release_before(position, is_due=loop.index)  # the first step has none before it
        accumulators = self._by_product(wgmma.finished(loop.values))
        ring.release_before(ring.position, is_due=index(1))
        return accumulators

    def consume_in_short_sums(self, work: Work, tiling: Tiling) -> list[Tile]:
        """The wgmmas start from zero every few k, and each such short sum is scaled and added to a total in f32.

        While one warpgroup does that, the other has the tensor cores.
        """
        kernel, ring, shape, corners = self._kernel, self._ring, self._shape, self._corners()
        assert shape.short_sum
        layout = shape.layout.split(shape.instruction)[0]
        zeros, loaders = Tile.full(kernel, layout, 0, tiling.problem.sum.type, 2), tiling.products
        scales = [ScaleLoader(kernel, loaders[int(x[_PRODUCT])], layout) for x in corners]
        sums = [(first, i) for first in range(0, shape.block[K], shape.short_sum) for i in range(len(corners))]

        def place(step: Index, first: int, i: int) -> tuple[Point, Index]:
            return corners[i].from_origin(work.origin), step * shape.block[K] + first

        def unknown(step: Index) -> Index:
            """The step as a plain variable. Were it a constant, other sums might share a load than in later steps."""
            return kernel.builder.bind(kernel.builder.integer(step), Varies.STEP, tiling.steps.high - 1)

        def fetch_all(step: Index) -> list[Value]:
            return list(dict.fromkeys(word for first, i in sums for word in scales[i].fetch(*place(step, first, i))))

        # A few scales are loaded a step ahead, since a short sum is over before a load comes back.
        ahead = fetch_all(start := unknown(work.first))
        ahead = ahead if registers_of(ahead) <= MOST_CARRIED else []
        with ring.steps(work.stop - work.first, [*list(zeros.runs) * len(corners), *ahead]) as (loop, position):
            values, step = iter(loop.values), work.first + loop.index
            totals = [zeros.holding(list(itertools.islice(values, len(zeros.runs)))) for _ in corners]
            arrived = dict(zip(ahead, map(ptx.copied, values), strict=True))
            ring.wait_until_full(position)
            carried = fetch_all(unknown(minimum(step + 1, work.stop - 1))) if ahead else []
            for first, i in sums:
                at = place(step, first, i)
                words = scales[i].fetch(*place(start, first, i) if ahead else at)
                words = [arrived[x] for x in words] if ahead else words
                partial = Tile(kernel, layout, self._short_sum(position, corners[i].shifted({K: first})))
                if (first, i) == sums[-1]:
                    ring.release_before(position + 1, is_due=index(1))
                totals[i] = scales[i].add(totals[i], partial, *at, words)
            loop.values = [*(run for total in totals for run in total.runs), *carried]
        return self._by_product(loop.values[: len(zeros.runs) * len(corners)])

    def _by_product(self, runs: Sequence[Value]) -> list[Tile]:
        each = len(runs) // self._shape.products
        return [Tile(self._kernel, self._shape.layout, runs[i : i + each]) for i in range(0, len(runs), each)]

    def _short_sum(self, position: Index, corner: Place) -> list[Value]:
        assert self._shape.short_sum
        nvvm.wgmma_fence_aligned()
        partial = self._issue(position, corner, None)
        for k in range(self._shape.mma.k, self._shape.short_sum, self._shape.mma.k):
            partial = self._issue(position, corner.shifted({K: k}), partial)
        nvvm.wgmma_commit_group_sync_aligned()
        return self._wgmma.finished([partial])

    def _corners(self) -> list[Place]:
        """Of this warpgroup's wgmmas."""
        instructions, thread = self._shape.layout.split(self._shape.instruction)[1], self._kernel.uniform_thread()
        instructions = instructions.in_registers(_PRODUCT, self._shape.products)
        return [instructions.at(thread, i) for i in range(instructions.register_count)]

    def _issue(self, position: Index, corner: Place, accumulator: Value | None) -> Value:
        axes = [M if x == M else B_NAMES[int(corner[_PRODUCT])] for x in (self._shape.rows, self._shape.columns)]
        descriptors = [self._copies[x].descriptor(self.buffer_at(x, position), corner) for x in axes]
        return self._wgmma.issue(descriptors, [self._copies[x].is_k_major for x in axes], accumulator)
