"""Fused attention and its gradients: their schedules, and whether one fits."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.graph.function import Graph, Unsupported
from ck_mlir.pipelines.tiled.kernels.attention import fitting
from ck_mlir.pipelines.tiled.kernels.attention.band import Band
from ck_mlir.pipelines.tiled.kernels.attention.match import Attention, match
from ck_mlir.pipelines.tiled.kernels.attention.results import SHARES, Results
from ck_mlir.pipelines.tiled.kernels.attention.splits import FEW_ROWS, Splitter
from ck_mlir.pipelines.tiled.kernels.attention.tiles import Tiles
from ck_mlir.pipelines.tiled.kernels.attention.wave_loop import padded_depth
from ck_mlir.pipelines.tiled.kernels.launcher import Launcher
from ck_mlir.pipelines.tiled.kernels.plan import Plan, Request, Workspace, rank
from ck_mlir.symbolic import Index

_LARGEST_HEAD = 576
_ENOUGH_ROWS, _MMA_SYNC = 64, (16, 8, 16)
_NEARLY_FULL = 0.7  # of the compute units
# Rows, keys and waves, in order of preference.
_WAVE_BLOCKS = (
    *((128, 64, 4), (128, 32, 4), (64, 64, 4), (128, 64, 8), (64, 32, 4), (128, 32, 8), (64, 16, 4)),
    *((32, 32, 2), (16, 32, 1), (32, 16, 2), (16, 16, 1)),
)
_WARPGROUP_BLOCKS = ((128, 192, 2), (128, 128, 2), (128, 64, 2), (64, 128, 1), (64, 64, 1), (128, 32, 2), (64, 32, 1))


class AttentionPlan(Plan):
    """`block` is the rows of a workgroup, the keys of a step, and the head size. Waves divide the rows."""

    def __init__(self, problem: Attention, request: Request, schedule: Schedule) -> None:
        """`schedule` has a block, which `plans` derives."""
        assert schedule.block
        (first, *others), (rows, keys, _), target = problem.chains, schedule.block, request.target
        fitter = fitting.fitter_for(first, target, schedule, _depth(problem))
        splitter = Splitter(
            Tiles(first, rows, keys), target.compute_units * fitter.resident, target.is_amd, request.sizes
        )
        tiles, split_k = splitter.split(schedule.split_k, is_possible=bool(first.softmax and not others))
        fits = [fit for x in (tiles, *(Tiles(chain, rows, keys) for chain in others)) for fit in fitter.fit(x)]
        self._problem, self._loops = problem, [x.loop for x in fits]
        self.schedule = replace(fitter.schedule(self._loops), pipeline="tiled", split_k=split_k)
        # A workgroup with few rows loads the keys for little work, which is worse than any want of registers.
        is_short = rows < min(first.typical_rows(request.sizes), _ENOUGH_ROWS)
        slack = max(_slack(x.tiles, request) for x in self._loops)
        self.cost = is_short, max(x.strain for x in fits), slack, -fitter.step

    @property
    def _needs(self) -> dict[str, Workspace]:
        results = Results(self._loops[0].tiles, self._loops[0].unit)  # only a lone loop is ever split
        shares = {SHARES: results.workspace} if results.is_split else {}
        return {x.name: x.workspace for x in self._problem.row_sums} | shares

    @property
    def workspaces(self) -> dict[str, Workspace]:
        return {name: x.near for name, x in self._needs.items()}

    @property
    def counters(self) -> list[Index]:
        counted = [x for loop in self._loops for x in (loop.tiles.chain.rows, loop.tiles.count)]
        sizes = (x.elements if x.elements.is_constant else x.bytes for x in self._needs.values())
        return [*counted, *sizes]

    def emit(self, launcher: Launcher, name: str) -> None:
        for number, row_sum in enumerate(self._problem.row_sums):
            row_sum.emit(launcher, f"{name}_row_sum{number}")
        for number, loop in enumerate(self._loops):
            loop.emit(launcher, f"{name}_{number}" if len(self._loops) > 1 else name)
            if (results := Results(loop.tiles, loop.unit)).is_split:
                results.merge(launcher, f"{name}_merge")


def plans(graph: Graph, request: Request) -> Sequence[AttentionPlan]:
    if (problem := graph.derived(match)) is None:
        return []
    request.refuse_fields("attention", "block", "waves", "mma", "stages", "split_k")
    sizes = [size for x in problem.chains for size in (*(p.depth for p in x.products), *(s.width for s in x.sums))]
    if max(sizes) > _LARGEST_HEAD:
        raise Unsupported(f"its head size is {max(sizes)}, and the fused kernel's limit is {_LARGEST_HEAD}")
    if any(Band(chain).is_empty for chain in problem.chains):
        raise Unsupported("it resembles attention, but its mask hides every key")
    return rank(_candidates(request, _depth(problem)), lambda schedule: [_plan(problem, request, schedule)])


def _plan(problem: Attention, request: Request, schedule: Schedule) -> AttentionPlan:
    """A block that was given with no instruction takes mma.sync if wgmma cannot serve it."""
    try:
        return AttentionPlan(problem, request, schedule)
    except ScheduleError:
        if request.schedule.block and not schedule.mma and fitting.asks_for_wgmma(request.target, schedule):
            with contextlib.suppress(ScheduleError):
                return AttentionPlan(problem, request, replace(schedule, mma=_MMA_SYNC))
        raise


def _slack(tiles: Tiles, request: Request) -> int:
    """A block's rows, if fewer would put more of the chip to work. Otherwise 0."""
    rows, busy = tiles.chain.typical_rows(request.sizes), tiles.count.evaluate(request.sizes)
    is_idle = rows > FEW_ROWS and busy < _NEARLY_FULL * request.target.compute_units
    return tiles.rows if is_idle or 2 * rows <= tiles.rows else 0


def _candidates(request: Request, depth: int) -> Iterator[Schedule]:
    given = request.schedule
    if given.block:
        yield given
        return
    for rows, keys, waves in _WARPGROUP_BLOCKS if fitting.asks_for_wgmma(request.target, given) else _WAVE_BLOCKS:
        count = given.waves[0] if given.waves else waves
        yield replace(given, block=(rows // waves * count, keys, depth), waves=given.waves or (waves, 1))


def _depth(problem: Attention) -> int:
    return padded_depth(problem.chains[0].products[0].depth)
