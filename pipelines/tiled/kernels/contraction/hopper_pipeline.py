"""A ring of stages in shared memory, which some warpgroups fill and the others multiply from."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from iree.compiler.dialects import nvvm

from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.hopper import ptx
from ck_mlir.pipelines.tiled.arch.hopper.copies import WARPGROUP, Tile
from ck_mlir.pipelines.tiled.graph.gemm import M, N
from ck_mlir.pipelines.tiled.kernels.contraction.partition import Work
from ck_mlir.pipelines.tiled.kernels.contraction.shuffle import Patch, PatchShape, Sums
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.builder import Cell, Loop
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import Lds
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import Index, index, maximum, within
from ck_mlir.targets import Mma

WARP, WARP_ROWS = 32, 16
BARRIER_BYTES = 16  # per stage: one that says it is full, and one that says it is free


class Pipeline:
    """Shared memory holds the stages, then each consumer warp's patch, then the barriers."""

    def __init__(
        self,
        kernel: KernelBuilder,
        lds: Lds,
        tiles: Sequence[Tile],
        mma: Mma,
        groups: tuple[int, int],
        stages: int,
        patch: PatchShape,
    ) -> None:
        self._kernel, self._lds, self._tiles, self._mma = kernel, lds, tiles, mma
        self._groups, self._stages, self._patch = groups, stages, patch
        self._stage_bytes = sum(tile.bytes for tile in tiles)
        self._repeats = tiles[0].operand.rows // (groups[0] * mma.m)
        self._consumer_warps = groups[0] * groups[1] * WARPGROUP // WARP
        self._loaders = kernel.threads - self._consumer_warps * WARP
        self._barriers = stages * self._stage_bytes + self._consumer_warps * patch.bytes
        self._position = Cell(kernel.builder, 0)  # how many stages this thread has been through

    def _full(self, position: Index) -> Value:
        return self._kernel.builder.integer(self._lds.start + self._barriers + position % self._stages * BARRIER_BYTES)

    def _free(self, position: Index) -> Value:
        return self._kernel.builder.integer(
            self._lds.start + self._barriers + position % self._stages * BARRIER_BYTES + 8
        )

    def start(self) -> None:
        with self._kernel.builder.when(within(self._kernel.thread, self._stages)):
            stage = self._kernel.thread
            ptx.instruction(f"mbarrier.init.shared::cta.b64 [$0], {self._loaders};", self._full(stage))
            ptx.instruction(f"mbarrier.init.shared::cta.b64 [$0], {self._consumer_warps};", self._free(stage))
        self._kernel.barrier()

    @contextmanager
    def _steps(self, work: Work, carry: Sequence[Value] = ()) -> Iterator[tuple[Loop, Index]]:
        builder, before = self._kernel.builder, self._position.get()
        # A loop that might be skipped merges its sums with zeros, and then ptxas serializes the wgmmas.
        with builder.loop(0, maximum(work.stop - work.first, 1), carry=carry) as loop:
            yield loop, builder.settle(before + loop.index)
        self._position.set((before + work.stop - work.first) % (2 * self._stages))

    def produce(self, work: Work) -> None:
        kernel, builder = self._kernel, self._kernel.builder
        thread = builder.settle(kernel.thread - self._consumer_warps * WARP, self._loaders - 1)
        with self._steps(work) as (loop, position):
            ptx.wait(self._free(position), builder.integer((position // self._stages + 1) % 2))
            stage = position % self._stages * self._stage_bytes
            for tile in self._tiles:
                tile.fill(kernel, self._lds, thread, stage, work.origin, work.first + loop.index)
            # As in CUTLASS, the barrier alone orders asynchronous copies before the wgmma. Stores need a fence.
            if all(tile.copy_bytes for tile in self._tiles):
                ptx.instruction("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", self._full(position))
            else:
                ptx.instruction("cp.async.mbarrier.arrive.shared::cta.b64 [$0];", self._full(position))
                ptx.publish()
                ptx.arrive(self._full(position))

    def _corner(self, thread: Index) -> list[Index]:
        group = thread // WARPGROUP % (self._groups[0] * self._groups[1])
        return [group // self._groups[1] * self._repeats * self._mma.m, group % self._groups[1] * self._mma.n]

    def _multiply(self, work: Work) -> list[list[Value]]:
        kernel, builder, mma = self._kernel, self._kernel.builder, self._mma
        is_leader = within(kernel.thread % WARP, 1)

        def release(position: Index, is_due: Index) -> None:
            ptx.arrive_if(
                self._free(position + self._stages - 1),
                builder.integer(builder.select(is_leader, is_due, index(0))),
            )

        row, column = self._corner(kernel.uniform_thread())
        with self._steps(work, [ptx.zero_sums(mma)] * self._repeats) as (loop, position):
            ptx.wait(self._full(position), builder.integer(position // self._stages % 2))
            stage = self._lds.start + position % self._stages * self._stage_bytes
            nvvm.wgmma_fence_aligned()
            for k in range(0, self._tiles[0].depth, mma.k):
                for i, sums in enumerate(loop.values):
                    rows = zip(self._tiles, (row + i * mma.m, column), strict=True)
                    descriptors = [tile.descriptor(kernel, stage, first, k) for tile, first in rows]
                    loop.values[i] = ptx.wgmma(mma, sums, descriptors, [tile.is_k_major for tile in self._tiles])
            nvvm.wgmma_commit_group_sync_aligned()
            nvvm.wgmma_wait_group_sync_aligned(1)
            release(position, loop.index)  # the step before, if there was one
        sums = ptx.finished(loop.values, mma)
        release(self._position.get(), index(1))
        return sums

    def consume(self, work: Work, spare_registers: int) -> Sums:
        """The K loop is left for the epilogue to run, once that has started its own loads."""
        sums: list[list[Value]] = []
        shape, thread = self._patch, self._kernel.fresh_thread()
        lane, columns = thread % WARP, shape.run if shape.axis == N else shape.lines

        def pieces(repeat: int, first: int) -> list[tuple[Point, Value]]:
            # Of every 8 columns a lane has two, in one row and in the row 8 below it.
            found = []
            for pair in range(columns // 4):
                values = sums[repeat][first // 2 + 2 * pair :][:2]
                row, column = lane // 4 + pair % 2 * 8, pair // 2 * 8 + lane % 4 * 2
                runs = [values] if shape.axis == N else [[value] for value in values]
                found += [({M: row, N: column + i}, vectors.pack(run)) for i, run in enumerate(runs)]
            return found  # type: ignore[return-value]

        row, column = self._corner(thread)
        row += thread % WARPGROUP // WARP * WARP_ROWS
        patches = [
            Patch({M: row + i * self._mma.m, N: column + first}, functools.partial(pieces, i, first))
            for i in range(self._repeats)
            for first in range(0, self._mma.n, columns)
        ]
        start = self._stages * self._stage_bytes + thread // WARP * shape.bytes
        return Sums(shape, patches, self._lds, start, lane, spare_registers, lambda: sums.extend(self._multiply(work)))
