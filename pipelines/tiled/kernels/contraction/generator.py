"""The one kernel generator: a partition, a main loop over the operand views, and an epilogue."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ck_mlir import mlir
from ck_mlir.pipelines.program import Dispatch, Entry
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.graph.function import Unsupported
from ck_mlir.pipelines.tiled.graph.gemm import BATCH, GemmView, M, N
from ck_mlir.pipelines.tiled.kernels.contraction import followups
from ck_mlir.pipelines.tiled.kernels.contraction.choice import make_loop
from ck_mlir.pipelines.tiled.kernels.contraction.epilogue import (
    PARTIAL_ROWS,
    PARTIAL_SUMS,
    Epilogue,
    Slot,
    runs_per_row,
)
from ck_mlir.pipelines.tiled.kernels.contraction.partition import Work, choose_partition
from ck_mlir.pipelines.tiled.kernels.contraction.shuffle import Sums
from ck_mlir.pipelines.tiled.lang.executable import Executable, Launcher
from ck_mlir.pipelines.tiled.lang.kernel import Kernel
from ck_mlir.pipelines.tiled.lang.memory import NEAR_BYTES, Region, regions_of
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.signature import Signature
from ck_mlir.symbolic import Index, maximum
from ck_mlir.targets import Target

_FILL_BLOCK, _FILL_RUN = (32, 64, 1), 64  # for a problem with nothing to multiply


class _Plan:
    """The launches for one problem, and the workspaces that they need, in elements."""

    def __init__(self, problem: GemmView, target: Target, schedule: Schedule, grouped: bool) -> None:
        assert schedule.block
        self.problem, self.run = problem, _FILL_RUN
        self.tiling = Tiling(problem, schedule.block if problem.multiplies else _FILL_BLOCK, grouped)
        self.counters = [*problem.extents.values(), self.tiling.tiles]
        self.workspaces: dict[str, tuple[Region, Index]] = {}
        if problem.multiplies:
            self.loop = make_loop(self.tiling, target, schedule)
            resident = target.compute_units * self.loop.resident if self.loop.is_persistent else None
            self.partition, self.run = choose_partition(self.tiling, schedule, resident), self.loop.patch.run
            if schedule.stream_k:
                self.counters.append((self.partition.shared_tiles + 1) * self.tiling.steps)
            if self.partition.slots != 0:
                area = self.tiling.block[M] * self.tiling.block[N]
                self._need(PARTIAL_SUMS, problem.sum.type, self.partition.slots * area)
        partial_rows = problem.extents[BATCH] * problem.extents[M] * runs_per_row(problem, self.run)
        for number, reduction in enumerate(problem.reductions):
            self._need(f"{PARTIAL_ROWS}{number}", reduction.result.type, partial_rows)

    def _need(self, name: str, element: mlir.Type, count: Index) -> None:
        dtype = mlir.dtype_of(element)
        self.workspaces[name] = Region(dtype, count.high * dtype.size > NEAR_BYTES), count * dtype.size

    def emit(self, launcher: Launcher, symbol: str) -> None:
        if self.problem.multiplies:
            loop, partition = self.loop, self.partition
            dispatch = Dispatch(symbol, partition.grid, loop.threads, loop.lds_bytes, loop.mma)
            with launcher.kernel(dispatch, loop.attributes) as kernel:
                loop.emit(kernel, partition, functools.partial(self._finish, kernel))
            if partition.slots != 0:
                followups.finish_tiles(launcher, f"{symbol}_add_up", self.tiling, self.run, partition)
        elif not self.problem.is_empty:
            followups.finish_tiles(launcher, f"{symbol}_fill", self.tiling, self.run, None)
        if self.problem.row_stores and self.problem.extents[BATCH] * self.problem.extents[M] != 0:
            followups.finish_rows(launcher, f"{symbol}_rows", self.problem, self.run)

    def _finish(self, kernel: Kernel, work: Work, sums: Sums) -> None:
        most = sums.shape.per_lane(kernel.target.wave_size)

        def whole() -> None:
            sums.drain(kernel, work.origin, Epilogue(kernel, self.tiling, self.run, most))

        def partial() -> None:
            assert work.slot is not None
            sums.drain(kernel, work.origin, Slot(kernel, self.tiling, work.origin, work.slot, most))

        if work.is_whole is None:
            partial()
        elif work.is_whole.is_always:
            whole()
        else:
            sums.multiply()
            sums = replace(sums, multiply=lambda: None)
            kernel.builder.branch(work.is_whole, whole, partial)


def generate(
    executable: Executable,
    name: str,
    problems: Sequence[GemmView],
    signature: Signature,
    target: Target,
    schedule: Schedule,
    multiples: Mapping[str, int],
) -> Entry:
    """Add the kernels for `problems`, and an entry function called `name`."""
    plans = [_Plan(problem, target, schedule, signature.grouped) for problem in problems]
    regions = regions_of(signature)
    sizes: dict[str, Index] = {}
    for workspace, (region, size) in (item for plan in plans for item in plan.workspaces.items()):
        if regions.get(workspace, region).dtype.size != region.dtype.size:
            raise Unsupported("two contractions keep partial results in types of different sizes")
        regions[workspace] = region if workspace not in sizes or region.is_far else regions[workspace]
        sizes[workspace] = maximum(sizes.get(workspace, 0), size)
    launcher = Launcher(executable, target, signature, regions)
    for number, plan in enumerate(plans):
        plan.emit(launcher, name if len(plans) == 1 else f"{name}_{number}")
    group_tiles = plans[0].tiling.own_tiles if signature.grouped else None
    return launcher.finish(name, multiples, sizes, group_tiles, [x for plan in plans for x in plan.counters])
