"""A contraction's plans: a partition, a main loop over the operand views, and an epilogue."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.graph.function import Graph, Unsupported
from ck_mlir.pipelines.tiled.graph.gemm import BATCH, GemmView, K, M, N
from ck_mlir.pipelines.tiled.kernels.contraction import choice, factors
from ck_mlir.pipelines.tiled.kernels.contraction.cost import Cost
from ck_mlir.pipelines.tiled.kernels.contraction.launches import Launches, tiling_of
from ck_mlir.pipelines.tiled.kernels.contraction.main_loop import MainLoop
from ck_mlir.pipelines.tiled.kernels.contraction.merging import merged
from ck_mlir.pipelines.tiled.kernels.contraction.model import model_of
from ck_mlir.pipelines.tiled.kernels.contraction.routed_tiles import RoutedTiling
from ck_mlir.pipelines.tiled.kernels.contraction.skinny.model import skinny_model
from ck_mlir.pipelines.tiled.kernels.contraction.stages import match_stages
from ck_mlir.pipelines.tiled.kernels.contraction.tile_list import list_tiles
from ck_mlir.pipelines.tiled.kernels.launcher import Launcher
from ck_mlir.pipelines.tiled.kernels.plan import Bound, Plan, Request, Workspace, fitting, rank, shared
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.symbolic import Index, ceil_div, maximum, minimum
from ck_mlir.targets import Target


def _cost(problem: GemmView, loop: MainLoop, request: Request) -> Cost:
    """The cost of a plain batched GEMM that takes as long as the problem, which may be gated or routed.

    Each busy expert becomes a matrix of the batch. Real experts have unequal rows, and each wastes half a tile on
    average. K is scaled so that the batch has as many steps in all as they do.
    """
    extents = {**problem.extents, N: problem.extents[N] * len(problem.products)}
    if problem.routing:
        busy = maximum(minimum(extents[M], problem.routing.experts), 1)
        mean, rows = maximum(ceil_div(extents[M], busy), 1), choice.tile_of(loop.schedule)[0]
        tiles = maximum(ceil_div(extents[M] + busy * (rows // 2), rows), busy)
        extents |= {BATCH: busy, M: mean, K: ceil_div(extents[K] * tiles, busy * ceil_div(mean, rows))}
    return choice.cost_of(replace(problem, extents=extents), loop, request.target, request.sizes)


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
        self._problems, self._request = problems, request
        self._model = skinny_model() if schedule.copy == "none" else model_of(request.target)
        self.schedule, self._staged = replace(schedule, pipeline="tiled"), staged
        self.demands = [cost.demand(schedule) for cost in costs]
        self.cost = is_doubtful, float(sum(map(self._model.cycles, self.demands)))

    @property
    def bound(self) -> Bound | None:
        if self.schedule.copy == "none" and self._request.target.is_amd:
            return None  # Hopper's figures rank its schedules there, but cannot be set against the chip's own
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
    def _launches(self) -> list[Launches]:
        target, grouped = self._request.target, self._request.signature.grouped
        return [Launches(problem, target, self.schedule, grouped) for problem in self._problems]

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
    planner = graph.derived(_planner, request.target, request.schedule, request.signature.grouped)
    return planner(request) if planner else []


def _planner(
    graph: Graph, target: Target, given: Schedule, grouped: bool
) -> Callable[[Request], list[ContractionPlan]] | None:
    """With all that does not depend on the typical sizes worked out once."""
    if (matched := match_stages(graph)) is None:
        return None
    problems, staged = matched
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

    @functools.cache
    def tiled(candidate: Schedule) -> tuple[list[GemmView], list[GemmView], list[MainLoop]]:
        own = [x if grouped else merged(x, candidate, target) for x in problems]
        working = [x for x, before in zip(own, problems, strict=True) if any(before is y for y in busy)]
        return own, working, _loops([tiling_of(problem, candidate, grouped) for problem in working], target, candidate)

    def plans_for(request: Request, candidate: Schedule) -> Iterator[ContractionPlan]:
        own, working, loops = tiled(candidate)
        costs = [_cost(problem, loop, request) for problem, loop in zip(working, loops, strict=True)]
        is_doubtful = any(loop.is_doubtful for loop in loops)
        for schedule in choice.partitions(loops[0], costs[0], target, grouped, given.block is not None):
            yield ContractionPlan(own, request, schedule, costs, is_doubtful, staged)

    return lambda request: rank(
        choice.candidates(given, target, busy[0], request.sizes), functools.partial(plans_for, request)
    )
