"""A contraction's plans: a partition, a main loop over the operand views, and an epilogue."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ck_mlir import mlir
from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.program import Dispatch, Workload
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.graph.function import Graph, Unsupported
from ck_mlir.pipelines.tiled.graph.gemm import BATCH, GemmView, K, M, N
from ck_mlir.pipelines.tiled.kernels.contraction import choice, factors, row_totals
from ck_mlir.pipelines.tiled.kernels.contraction.cost import Cost
from ck_mlir.pipelines.tiled.kernels.contraction.epilogue import Epilogue
from ck_mlir.pipelines.tiled.kernels.contraction.main_loop import MainLoop
from ck_mlir.pipelines.tiled.kernels.contraction.model import model_of
from ck_mlir.pipelines.tiled.kernels.contraction.partial_sums import PARTIAL_SUMS, Slot, finish_tiles
from ck_mlir.pipelines.tiled.kernels.contraction.partition import Work, choose_partition
from ck_mlir.pipelines.tiled.kernels.contraction.routed_tiles import RoutedPartition, RoutedTiling, list_tiles
from ck_mlir.pipelines.tiled.kernels.contraction.shuffle import CShuffle
from ck_mlir.pipelines.tiled.kernels.contraction.stages import match_stages
from ck_mlir.pipelines.tiled.kernels.launcher import Launcher
from ck_mlir.pipelines.tiled.kernels.plan import Bound, Plan, Request, Workspace, fitting, rank, shared
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.symbolic import Index, ceil_div, maximum, minimum
from ck_mlir.targets import Target

_FILL_BLOCK, _FILL_RUN = (32, 64, 1), 64  # for a problem with nothing to multiply


def _tiling(problem: GemmView, schedule: Schedule, grouped: bool) -> Tiling:
    """A block's N counts the columns of all products."""
    (rows, columns, depth), products = choice.tile_of(schedule), len(problem.products)
    if problem.twin and schedule.block and schedule.block[1] % 32:
        raise ScheduleError(f"block={schedule.block} has half its N in each of two products. Make N a multiple of 32.")
    block = rows, columns // products, depth
    return RoutedTiling(problem, block) if problem.routing else Tiling(problem, block, grouped)


def _cost(problem: GemmView, loop: MainLoop, request: Request) -> Cost:
    """As of a single product that takes as long.

    Experts are unevenly busy, so each wastes half a tile on average. K makes up for what equal ones would waste.
    """
    extents = {**problem.extents, N: problem.extents[N] * len(problem.products)}
    if problem.routing:
        busy = maximum(minimum(extents[M], problem.routing.experts), 1)
        mean, rows = maximum(ceil_div(extents[M], busy), 1), choice.tile_of(loop.schedule)[0]
        tiles = maximum(ceil_div(extents[M] + busy * (rows // 2), rows), busy)
        extents |= {BATCH: busy, M: mean, K: ceil_div(extents[K] * tiles, busy * ceil_div(mean, rows))}
    return choice.cost_of(replace(problem, extents=extents), loop, request.target, request.sizes)


class _Launches:
    """The launches for one problem, and the workspaces that they need, in elements."""

    def __init__(self, problem: GemmView, target: Target, schedule: Schedule, grouped: bool) -> None:
        self.problem, self.run = problem, _FILL_RUN
        self.tiling = (
            _tiling(problem, schedule, grouped) if problem.multiplies else Tiling(problem, _FILL_BLOCK, grouped)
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
            busiest = partition.busiest(launcher.target.compute_units // loop.cluster_size)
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
        self, kernel: KernelBuilder, work: Work, shuffle: CShuffle, multiply: Callable[[], Sequence[Tile]]
    ) -> None:
        most = shuffle.patch.per_lane(kernel.target.wave_size)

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


class ContractionPlan(Plan):
    """The problems run one after another, under one schedule."""

    def __init__(
        self,
        problems: Sequence[GemmView],
        request: Request,
        schedule: Schedule,
        costs: Sequence[Cost],
        is_doubtful: bool,
        staged: Mapping[str, Workspace],
    ) -> None:
        self._problems, self._request, self._model = problems, request, model_of(request.target)
        self.schedule, self._staged = replace(schedule, pipeline="tiled"), staged
        self.demands = [cost.demand(schedule) for cost in costs]
        self.cost = is_doubtful, float(sum(map(self._model.cycles, self.demands)))

    @property
    def bound(self) -> Bound:
        return self._model.bound(max(self.demands, key=self._model.cycles))

    @property
    def notes(self) -> list[str]:
        return [note for problem in self._problems for note in problem.notes]

    def demands_for(self, request: Request) -> list[Any]:
        """At other typical sizes."""
        busy = (x for x in self._launches if x.problem.multiplies)
        return [_cost(x.problem, x.loop, request).demand(self.schedule) for x in busy]

    def cost_for(self, request: Request) -> tuple[float, ...] | None:
        demands = self.demands_for(request)
        return (*self.cost[:-1], float(sum(map(self._model.cycles, demands)))) if demands else None

    @functools.cached_property
    def _launches(self) -> list[_Launches]:
        target, grouped = self._request.target, self._request.signature.grouped
        return [_Launches(problem, target, self.schedule, grouped) for problem in self._problems]

    @property
    def workspaces(self) -> dict[str, Workspace]:
        return shared([self._staged, *(launches.workspaces for launches in self._launches)])

    @property
    def counters(self) -> list[Index]:
        return [counter for launches in self._launches for counter in launches.counters]

    @property
    def group_tiles(self) -> Index | None:
        return self._launches[0].tiling.own_tiles if self._request.signature.grouped else None

    @property
    def tile_sizes(self) -> list[tuple[Index, int]]:
        block = dict(zip((M, N, K), choice.tile_of(self.schedule), strict=True))
        return [(problem.extents[axis], size) for problem in self._problems for axis, size in block.items()]

    def emit(self, launcher: Launcher, name: str) -> None:
        if routed := [x.tiling for x in self._launches if isinstance(x.tiling, RoutedTiling)]:
            list_tiles(launcher, f"{name}_route", routed[0])
        for number, launches in enumerate(self._launches):
            launches.emit(launcher, name if len(self._launches) == 1 else f"{name}_{number}")


def _loops(tilings: Sequence[Tiling], target: Target, candidate: Schedule) -> list[MainLoop]:
    """Under one schedule, whose open fields are filled in for the first problem that the others can follow."""
    own = [choice.make_loop(tiling, target, candidate) for tiling in tilings]
    if len(schedules := dict.fromkeys(loop.schedule for loop in own)) == 1:
        return own
    return fitting(schedules, lambda schedule: [[choice.make_loop(x, target, schedule) for x in tilings]])[0]


def plans(graph: Graph, request: Request) -> list[ContractionPlan]:
    if (matched := match_stages(graph)) is None:
        return []
    (problems, staged), given, target, grouped = matched, request.schedule, request.target, request.signature.grouped
    if staged or any(problem.routing for problem in problems):
        if given.stream_k or (given.split_k or 1) > 1:
            raise ScheduleError("products with experts do not share a tile's K. Leave split_k and stream_k out.")
        given = replace(given, split_k=1)
    problems = [factors.for_target(problem, target, given.mma) for problem in problems]
    if given.stream_k and grouped:
        raise ScheduleError("stream_k needs one K for all tiles, and each group has its own. Use split_k.")
    busy = [problem for problem in problems if problem.multiplies] or [x for x in problems if x.operands][:1]
    if not busy:
        raise Unsupported("no result depends on a contraction")
    if staged and len({factors.instructions(x, target)[0].a.bits > 16 for x in busy}) > 1:
        raise Unsupported("its products share one schedule, but only some of them must be multiplied in f32")

    def plans_for(candidate: Schedule) -> Iterator[ContractionPlan]:
        loops = _loops([_tiling(problem, candidate, grouped) for problem in busy], target, candidate)
        costs = [_cost(problem, loop, request) for problem, loop in zip(busy, loops, strict=True)]
        is_doubtful = any(loop.is_doubtful for loop in loops)
        for schedule in choice.partitions(loops[0], costs[0], target, grouped, given.block is not None):
            yield ContractionPlan(problems, request, schedule, costs, is_doubtful, staged)

    return rank(choice.candidates(given, target, busy[0]), plans_for)
