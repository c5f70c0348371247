"""The launches of one contraction under a schedule: its main kernel, and those that finish split tiles and rows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from ck_mlir import mlir
from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.program import Dispatch, Workload
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.graph.gemm import BATCH, GemmView, M, N
from ck_mlir.pipelines.tiled.kernels.contraction import choice, row_totals
from ck_mlir.pipelines.tiled.kernels.contraction.epilogue import Epilogue
from ck_mlir.pipelines.tiled.kernels.contraction.main_loop import Drain
from ck_mlir.pipelines.tiled.kernels.contraction.partial_sums import PARTIAL_SUMS, Slot, finish_tiles
from ck_mlir.pipelines.tiled.kernels.contraction.partition import Work, choose_partition
from ck_mlir.pipelines.tiled.kernels.contraction.routed_tiles import RoutedPartition, RoutedTiling
from ck_mlir.pipelines.tiled.kernels.launcher import Launcher
from ck_mlir.pipelines.tiled.kernels.plan import Workspace
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.symbolic import Index
from ck_mlir.targets import Target

_FILL_BLOCK, _FILL_RUN = (32, 64, 1), 64  # for a problem with nothing to multiply


def tiling_of(problem: GemmView, schedule: Schedule, grouped: bool) -> Tiling:
    """In a gated GEMM a schedule's N counts the columns of both products, so each one's tile has half."""
    (rows, columns, depth), products = choice.tile_of(schedule), len(problem.products)
    if problem.twin and schedule.block and schedule.block[1] % 32:
        raise ScheduleError(f"block={schedule.block} has half its N in each of two products. Make N a multiple of 32.")
    block = rows, columns // products, depth
    return RoutedTiling(problem, block) if problem.routing else Tiling(problem, block, grouped)


class Launches:
    """The launches for one problem, and the workspaces that they need, in elements."""

    def __init__(self, problem: GemmView, target: Target, schedule: Schedule, grouped: bool) -> None:
        self.problem, self.run = problem, _FILL_RUN
        self.tiling = (
            tiling_of(problem, schedule, grouped) if problem.multiplies else Tiling(problem, _FILL_BLOCK, grouped)
        )
        self.counters = [*problem.extents.values(), self.tiling.tiles]
        self.workspaces: dict[str, Workspace] = {}
        if problem.multiplies:
            self.loop = choice.make_loop(self.tiling, target, schedule)
            resident = choice.clusters_at_once(self.loop, target) if self.loop.is_persistent else None
            self.partition, self.run = choose_partition(self.tiling, schedule, resident), self.loop.run
            if isinstance(self.tiling, RoutedTiling):
                self.partition = RoutedPartition(self.tiling, resident)
                self.workspaces |= self.tiling.workspaces
            self.grid = self.partition.grid * self.loop.cluster_size
            self.workspaces |= self.loop.workspaces(self.grid)
            if schedule.stream_k:
                self.counters.append((self.partition.shared_tiles + 1) * self.tiling.steps)
            if self.partition.slots != 0:
                area = self.tiling.block[M] * self.tiling.block[N] * len(problem.products)
                self._need(PARTIAL_SUMS, problem.sum.type, self.partition.slots * area)
        partial_rows = problem.extents[BATCH] * problem.extents[M] * row_totals.runs_per_row(problem, self.run)
        for number, reduction in enumerate(problem.reductions):
            self._need(row_totals.workspace(number), reduction.result.type, partial_rows)

    def _need(self, name: str, element: mlir.Type, count: Index) -> None:
        self.workspaces[name] = Workspace(mlir.dtype_of(element), count)

    def emit(self, launcher: Launcher, symbol: str) -> None:
        if self.problem.multiplies:
            loop, partition = self.loop, self.partition
            busiest = partition.busiest(launcher.target.clusters_of(loop.cluster_size))
            workload = Workload(self.tiling.tiles * loop.cluster_size, self.tiling.steps, busiest)
            dispatch = Dispatch(symbol, self.grid, loop.threads, loop.lds_bytes, loop.mma, workload)
            with launcher.kernel(dispatch, loop.attributes) as kernel:
                loop.emit(kernel, partition, functools.partial(self._finish, kernel))
            if partition.slots != 0:
                finish_tiles(launcher, f"{symbol}_add_up", self.tiling, self.run, partition)
        elif not self.problem.is_empty:
            finish_tiles(launcher, f"{symbol}_fill", self.tiling, self.run, None)
        if self.problem.row_stores and self.problem.extents[BATCH] * self.problem.extents[M] != 0:
            row_totals.finish_rows(launcher, f"{symbol}_rows", self.problem, self.run)

    def _finish(
        self, kernel: KernelBuilder, work: Work, shuffle: Drain, multiply: Callable[[], Sequence[Tile]]
    ) -> None:
        most = shuffle.per_lane

        def whole(multiply: Callable[[], Sequence[Tile]]) -> None:
            shuffle.drain(work.origin, multiply, Epilogue(kernel, self.tiling, self.run, most))

        def partial(multiply: Callable[[], Sequence[Tile]]) -> None:
            assert work.slot is not None
            shuffle.drain(work.origin, multiply, Slot(kernel, self.tiling, work.origin, work.slot, most))

        if work.is_whole is None:
            partial(multiply)
        elif work.is_whole.is_always:
            whole(multiply)
        else:
            accumulator = multiply()  # once, and not in each branch
            kernel.builder.branch(
                work.is_whole, lambda: whole(lambda: accumulator), lambda: partial(lambda: accumulator)
            )
