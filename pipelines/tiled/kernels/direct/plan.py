"""The plans of a direct convolution. A schedule is that of its largest sum, and the others follow it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ck_mlir import mlir
from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.program import Dispatch
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.graph.function import Graph, Store
from ck_mlir.pipelines.tiled.graph.loops import counter
from ck_mlir.pipelines.tiled.graph.nodes import Load, loads
from ck_mlir.pipelines.tiled.kernels.direct import cost
from ck_mlir.pipelines.tiled.kernels.direct.choice import patches_for, spreads_of
from ck_mlir.pipelines.tiled.kernels.direct.geometry import (
    POSITION,
    Geometry,
)
from ck_mlir.pipelines.tiled.kernels.direct.kernel import PART, DirectKernel
from ck_mlir.pipelines.tiled.kernels.direct.match import Convolution, match
from ck_mlir.pipelines.tiled.kernels.launcher import Launcher
from ck_mlir.pipelines.tiled.kernels.plan import Bound, Plan, Request, Workspace, rank
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.symbolic import ALWAYS, Index, index, linearize, product

_PARTIAL_SUMS = "_partial_sums"
_LARGEST_GROUP = 100  # input times output channels; matrix instructions take larger ones
_MERGED = 8  # channels of a group
_PLAIN_THREADS = 256  # of a launch that only fills, or adds up
_FINALISTS = 8


class DirectPlan(Plan):
    prefers_aligned = True

    def __init__(self, problems: Sequence[Convolution], request: Request, schedule: Schedule) -> None:
        self.schedule, self._family = schedule, request.target.family
        self.launches = [x for problem in problems for x in _launches(problem, request, schedule)]
        self.demands = [cost.demand(launch, request.sizes) for launch in self.launches]
        self.cost = cost.ranking(self.demands, self._family)

    def estimate(self, model: cost.Model) -> cost.Estimate:
        return cost.estimate(self.demands, model)

    @property
    def bound(self) -> Bound:
        return self.estimate(cost.model_of(self._family)).bound

    def cost_for(self, request: Request) -> tuple[float, ...]:
        return cost.ranking([cost.demand(launch, request.sizes) for launch in self.launches], self._family)

    @property
    def workspaces(self) -> dict[str, Workspace]:
        if not (split := [x for x in self.launches if x.parts > 1]):
            return {}
        most = max(int(product(x.problem.kept.values())) * x.parts for x in split)
        return {_PARTIAL_SUMS: Workspace(mlir.dtype_of(split[0].problem.total.type), index(most))}

    @property
    def counters(self) -> list[Index]:
        return [x.count(x.problem.positions) + x.parts * x.across[POSITION] for x in self.launches]

    def emit(self, launcher: Launcher, name: str) -> None:
        for number, launch in enumerate(self.launches):
            symbol = name if len(self.launches) == 1 else f"{name}_{number}"
            with launcher.kernel(Dispatch(symbol, launch.grid, launch.threads, launch.lds_bytes)) as kernel:
                DirectKernel(kernel, launch).emit()


def _launches(problem: Convolution, request: Request, schedule: Schedule) -> list[Geometry]:
    target = request.target
    if not problem.factors:
        run = WIDEST * 8 // problem.store.value.type.width
        lanes = min(-(-problem.kept[problem.outputs[0]].high // run), _PLAIN_THREADS)
        return [Geometry(problem, target, _plain(request, _PLAIN_THREADS // lanes, lanes, run))]
    if not problem.sums_positions or (parts := schedule.split_k or 1) == 1:
        return [Geometry(problem, target, schedule)]
    sharers = min(1 << (-(-parts // 4) - 1).bit_length(), 64)
    adding = _plain(request, sharers, _PLAIN_THREADS // sharers, 1, min(-(-parts // sharers), 8))
    first, second = _split(problem, parts)
    return [Geometry(first, target, schedule), Geometry(second, target, adding)]


def _plain(request: Request, positions: int, lanes: int, run: int, columns: int = 1) -> Schedule:
    waves = _PLAIN_THREADS // request.target.wave_size, 1
    return Schedule(block=(positions * columns, lanes * run, 1), waves=waves, per_thread=(1, columns, run))


@functools.lru_cache(64)
def _split(problem: Convolution, parts: int) -> tuple[Convolution, Convolution]:
    """One that leaves each part's sums in the workspace, and one that adds those up in a fixed order."""
    kept, total = problem.kept, problem.total
    loops = {PART: index(parts), **{x: kept[x] for x in (*problem.inputs, *problem.taps, *problem.outputs[::-1])}}
    at = tuple(counter(loop, extent) for loop, extent in loops.items())
    offset = linearize(at, loops.values())
    partial = Store(_PARTIAL_SUMS, kept, at, offset, ALWAYS, total)
    source = Load(total.type, _PARTIAL_SUMS, at, offset)
    shapes, outputs = {_PARTIAL_SUMS: tuple(loops.values())}, tuple(loops)[:0:-1]
    adding = Convolution({PART: index(parts)}, (source,), total, problem.store, shapes, (PART,), outputs=outputs)
    return replace(problem, store=partial), adding


def _is_narrow(problem: Convolution, request: Request) -> bool:
    """On Hopper a GEMM that merges groups is twice as fast for a filter's gradient with 8 channels in and out."""
    if problem.group_size != _MERGED**2 or not problem.sums_positions or request.target.family != "hopper":
        return problem.group_size <= _LARGEST_GROUP
    channels, results = (product(problem.extents[x] for x in loops) for loops in (problem.inputs, problem.outputs))
    is_16_bit = [x.type.width for x in loads(*problem.factors)] == [16, 16]
    return not (is_16_bit and problem.is_channels_last and channels == _MERGED and results.low >= 4 * _MERGED)


def plans(graph: Graph, request: Request) -> Sequence[DirectPlan]:
    given, problems = request.schedule, match(graph)
    if given.per_thread is None:
        can_split = given.split_k in (None, 1) or any(x.sums_positions for x in problems or ())
        is_open = can_split and replace(given, pipeline=None, split_k=None) == Schedule()
        if not (problems and is_open and all(_is_narrow(x, request) for x in problems)):
            return []
    elif not problems:
        raise ScheduleError(f"per_thread={given.per_thread} is for convolutions with elements. Leave it out.")
    main = max((x for x in problems if x.factors), key=lambda x: product(x.extents.values()).evaluate(request.sizes))
    request.refuse_fields("a direct convolution", "per_thread", "block", "waves", "split_k")
    if given.split_k not in (None, 1) and not main.sums_positions:
        raise ScheduleError(
            "a direct convolution splits only a filter's gradient, and only one over more positions than taps. "
            f"Leave split_k={given.split_k} out."
        )

    def ranked(candidates: Iterable[Schedule]) -> list[DirectPlan]:
        return rank(candidates, lambda schedule: [DirectPlan(problems, request, schedule)])

    try:
        # The patch matters most. Only the best few get all ways to spread them.
        first = {next(spreads_of(main, request, *patch)): patch for patch in patches_for(main, request)}
        finalists = [first[plan.schedule] for plan in ranked(first)[:_FINALISTS]]
        return ranked(dict.fromkeys(x for patch in finalists for x in spreads_of(main, request, *patch)))
    except ScheduleError:
        if given.per_thread:
            raise
        return []  # as for a filter that no LDS holds
