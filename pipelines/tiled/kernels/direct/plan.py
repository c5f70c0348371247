"""The plans of a direct convolution. A schedule is that of its largest sum, and the others follow it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ck_mlir import mlir
from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.program import Dispatch
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.graph.function import Graph, Store
from ck_mlir.pipelines.tiled.graph.loops import counter
from ck_mlir.pipelines.tiled.graph.nodes import Load
from ck_mlir.pipelines.tiled.kernels.direct import cost
from ck_mlir.pipelines.tiled.kernels.direct.geometry import (
    POSITION,
    Geometry,
    channel_loops,
    is_channels_last,
    patch_of,
)
from ck_mlir.pipelines.tiled.kernels.direct.kernel import PART, DirectKernel
from ck_mlir.pipelines.tiled.kernels.direct.match import Convolution, match
from ck_mlir.pipelines.tiled.kernels.launcher import Launcher
from ck_mlir.pipelines.tiled.kernels.plan import Bound, Plan, Request, Workspace, rank
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.symbolic import ALWAYS, Index, ceil_div, index, linearize, product
from ck_mlir.targets import CACHE_LINE

_PARTIAL_SUMS = "_partial_sums"
_LARGEST_GROUP = 100  # input times output channels; matrix instructions take larger ones
_THREADS, _ADDING_THREADS = 128, 256
_COLUMNS, _ROWS, _CHANNELS = (1, 2, 4, 7, 8, 14, 16), (1, 2, 4), (1, 2, 4, 8)


class DirectPlan(Plan):
    prefers_aligned = True

    def __init__(self, problems: Sequence[Convolution], request: Request, schedule: Schedule) -> None:
        self.schedule, self._model = schedule, cost.model_of(request.target.family)
        self.launches = [x for problem in problems for x in _launches(problem, request, schedule)]
        self.demands = [cost.demand(launch, request.sizes) for launch in self.launches]
        self.cost = cost.ranking(self.demands, self._model)

    @property
    def bound(self) -> Bound:
        times = cost.activities(max(self.demands, key=lambda x: cost.cycles(x, self._model)), self._model)
        return max(times, key=times.__getitem__)

    def cost_for(self, request: Request) -> tuple[float, ...]:
        return cost.ranking([cost.demand(launch, request.sizes) for launch in self.launches], self._model)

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
        lanes = min(-(-problem.kept[problem.outputs[0]].high // run), _THREADS)
        return [Geometry(problem, target, _plain(request, _THREADS, _THREADS // lanes, lanes, run))]
    if not problem.sums_positions or (parts := schedule.split_k or 1) == 1:
        return [Geometry(problem, target, schedule)]
    sharers = min(1 << (-(-parts // 4) - 1).bit_length(), 64)
    adding = _plain(request, _ADDING_THREADS, sharers, _ADDING_THREADS // sharers, 1, min(-(-parts // sharers), 8))
    first, second = _split(problem, parts)
    return [Geometry(first, target, schedule), Geometry(second, target, adding)]


def _plain(request: Request, threads: int, positions: int, lanes: int, run: int, columns: int = 1) -> Schedule:
    waves = threads // request.target.wave_size, 1
    return Schedule(block=(positions * columns, lanes * run, 1), waves=waves, per_thread=(1, columns, run))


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


def plans(graph: Graph, request: Request) -> Sequence[DirectPlan]:
    given, problems = request.schedule, match(graph)
    if given.per_thread is None:
        can_split = given.split_k in (None, 1) or any(x.sums_positions for x in problems or ())
        is_open = can_split and replace(given, pipeline=None, split_k=None) == Schedule()
        if not (problems and is_open and all(x.group_size <= _LARGEST_GROUP for x in problems)):
            return []
    elif not problems:
        raise ScheduleError(f"per_thread={given.per_thread} is for convolutions with elements. Leave it out.")
    main = max((x for x in problems if x.factors), key=lambda x: product(x.extents.values()).evaluate(request.sizes))
    request.refuse_fields("a direct convolution", "per_thread", "block", "waves", "split_k")
    if given.split_k not in (None, 1) and not main.sums_positions:
        raise ScheduleError(f"a direct convolution splits only a filter's gradient. Leave split_k={given.split_k} out.")
    try:
        return rank(_candidates(main, request), lambda schedule: [DirectPlan(problems, request, schedule)])
    except ScheduleError:
        if given.per_thread:
            raise
        return []  # as for a filter that no LDS holds


def _candidates(problem: Convolution, request: Request) -> Iterator[Schedule]:
    given, sizes, target = request.schedule, request.sizes, request.target
    threads = math.prod(given.waves) * target.wave_size if given.waves else _THREADS * (1 + problem.sums_positions)
    filter_rows = {1, int(problem.extents[problem.taps[1]])} if len(problem.taps) > 1 else {1}
    for per_thread, depth in itertools.product(
        [given.per_thread] if given.per_thread else _patches(problem, sizes),
        [given.block[2]] if given.block else sorted(filter_rows),
    ):
        rows, columns, channels = per_thread
        held = patch_of(problem, per_thread, depth)
        count = int(product(ceil_div(problem.extents[loop], held[loop]) for loop in channel_loops(problem)))
        for lanes in [max(given.block[1] // channels, 1)] if given.block else _lanes(problem, count, channels, threads):
            block = given.block or (max(threads // lanes, 1) * rows * columns, lanes * channels, depth)
            needed = 1 << (max(-(-block[0] // (rows * columns) * lanes // target.wave_size), 1) - 1).bit_length()
            waves = given.waves or (needed if given.block else threads // target.wave_size, 1)
            steps = product(ceil_div(problem.extents[x], held[x]) for x in problem.positions).evaluate(sizes)
            splits = {target.compute_units * each * lanes // count for each in (1, 2, 4)}
            splits = {min(max(x, 1), max(-(-steps * lanes // threads), 1)) for x in splits} | {1}
            for parts in [given.split_k] if given.split_k else sorted(splits) if problem.sums_positions else [1]:
                yield Schedule(pipeline="tiled", block=block, waves=waves, split_k=parts, per_thread=per_thread)


def _patches(problem: Convolution, sizes: Mapping[str, int]) -> Iterator[tuple[int, int, int]]:
    """Patches that overhang the image by little."""

    def fitting(counts: Sequence[int], place: int) -> list[int]:
        loop = problem.positions[place] if place < len(problem.positions) else None
        size = max(problem.extents[loop].evaluate(sizes), 1) if loop else 1
        return [x for x in sorted({*counts, min(size, counts[-1])}) if -size % x <= size // 6]

    outputs = int(product(problem.extents[loop] for loop in problem.outputs))
    channels = [x for x in _CHANNELS if x < 2 * outputs]
    channels = channels[-3:] if is_channels_last(problem) else [x for x in channels if x <= problem.group_size]
    return itertools.product(fitting(_ROWS, 1), fitting(_COLUMNS, 0), channels)


def _lanes(problem: Convolution, count: int, channels: int, threads: int) -> list[int]:
    """Threads along the channels: about a cache line's worth where those are contiguous."""
    if not is_channels_last(problem):
        return [x for x in (1, 4, 16) if x <= count]
    line = max(CACHE_LINE * 8 // problem.store.value.type.width // channels, 1)
    if problem.sums_positions:
        return sorted({min(x, 1 << (count - 1).bit_length(), threads) for x in (max(line // 2, 1), line)})
    return sorted({-(-count // -(-count // min(x, threads))) for x in (max(line // 2, 1), line, 2 * line)})
