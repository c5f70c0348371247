"""The main loop for few rows. Each element of B is used once, so it goes straight to the lane that multiplies it.

Waves share out K and never wait for each other. While one multiplies, the others' loads are in flight.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace

from ck_mlir.errors import ScheduleError
from ck_mlir.mlir import Value
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.graph.gemm import K, M, N
from ck_mlir.pipelines.tiled.kernels.contraction.epilogue import output_axis
from ck_mlir.pipelines.tiled.kernels.contraction.main_loop import Finish, MainLoop
from ck_mlir.pipelines.tiled.kernels.contraction.partition import Partition, Work
from ck_mlir.pipelines.tiled.kernels.contraction.skinny.needs import needs_of
from ck_mlir.pipelines.tiled.kernels.contraction.skinny.shape import choose_shape
from ck_mlir.pipelines.tiled.kernels.contraction.skinny.slices import Slice
from ck_mlir.pipelines.tiled.kernels.contraction.skinny.totals import Stack, Totals
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import Lds
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.symbolic import Index, ceil_div, minimum
from ck_mlir.targets import SIMDS, Mma, Target

_WITHOUT_MEANING = ("stages", "scheduler", "cluster", "add_up", "stream_k", "per_thread")


class SkinnyLoop(MainLoop):
    is_persistent = False

    def __init__(self, tiling: Tiling, target: Target, schedule: Schedule, mmas: Sequence[Mma]) -> None:
        problem, simd = tiling.problem, target.simd
        for name in _WITHOUT_MEANING:
            if (value := getattr(schedule, name)) is not None:
                raise ScheduleError(f"{name}={value!r} has no meaning with copy='none'. Leave it out.")
        if problem.reductions:
            raise ScheduleError("copy='none' takes no reduction of the result's rows. Leave it out.")
        self.shape = shape = choose_shape(tiling, target, schedule, mmas)
        self.mma, self.threads, self.needs = shape.instruction.mma, shape.threads, needs_of(problem, shape)
        self.schedule = replace(schedule, waves=(shape.waves[K], shape.waves[N]), mma=self.mma.shape)
        self._tiling = copy.copy(tiling)
        if problem.extents[K].is_multiple_of(shape.depth):  # then a wave has all of its k in a step, or none
            self._tiling.edges = {axis: edge for axis, edge in tiling.edges.items() if axis != K}
        rows = max(min(shape.rows, problem.extents[M].high), 1)
        self.stack = Stack(shape.waves[K], len(problem.products), rows, tiling.block[N])
        self.lds_bytes = self.stack.bytes
        if self.lds_bytes > target.lds_bytes:
            raise ScheduleError(
                f"block={schedule.block} on {shape.waves[K]} waves along K needs {self.lds_bytes} bytes of LDS for "
                f"their sums; {target} has {target.lds_bytes}. Use fewer of those waves, or a smaller block."
            )
        allotted = -(-self.needs.registers // simd.granule) * simd.granule
        by_registers = min(simd.registers // allotted, simd.wave_slots) * SIMDS * target.wave_size // self.threads
        self.resident = max(min(by_registers, target.workgroups_by_lds(self.lds_bytes)), 1)
        may_spill = not by_registers or self.needs.registers > simd.registers_per_wave
        self.is_doubtful = may_spill or not self.needs.are_usual or problem.extents[K].high < tiling.block[K]

    @property
    def run(self) -> int:
        return self.stack.run(output_axis(self._tiling.problem))

    def emit(self, kernel: KernelBuilder, partition: Partition, finish: Finish) -> None:
        lds, part = Lds(kernel.builder, self.lds_bytes), kernel.uniform_thread() // (self.threads // self.stack.parts)
        with partition.work(kernel) as work:
            finish(work, Totals(kernel, lds, self.stack, self.run, part), lambda: self._multiply(kernel, work, part))

    def _multiply(self, kernel: KernelBuilder, work: Work, part: Index) -> list[Tile]:
        """`part` is the wave's number along K."""
        shape, problem, waves = self.shape, self._tiling.problem, self.shape.waves[K]
        zeros = Tile.full(kernel, shape.sums, 0, problem.sum.type, shape.instruction.accumulator(M, N).register_count)
        stop = minimum(work.stop * waves, ceil_div(problem.extents[K], shape.depth))
        with kernel.builder.loop(work.first * waves + part, stop, waves, [*zeros.runs] * len(problem.products)) as loop:
            starts = (loop.index * shape.depth + k for k in range(0, shape.depth, shape.slice_depth))
            slices = [Slice(kernel, self._tiling, shape, {**work.origin, K: k}) for k in starts]
            kernel.issue_loads()
            totals = _held(zeros, loop.values)
            for piece in slices:
                totals = piece.added(totals)
            loop.values = [run for total in totals for run in total.runs]
        return _held(zeros, loop.values)


def _held(like: Tile, runs: Sequence[Value]) -> list[Tile]:
    return [like.holding(runs[i : i + len(like.runs)]) for i in range(0, len(runs), len(like.runs))]
