"""Completing a schedule without a search: a cost model ranks a chip's named schedules and ways to split K."""

from __future__ import annotations

import collections
import functools
import math
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import resources

from ck_mlir import mlir
from ck_mlir.dtypes import bf16, f16, f32, f64
from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.program import GROUPS
from ck_mlir.pipelines.schedule import Schedule, StreamK
from ck_mlir.pipelines.tiled.cdna import CdnaLoop
from ck_mlir.pipelines.tiled.hopper import HopperLoop
from ck_mlir.pipelines.tiled.main_loop import MainLoop, usable_mmas
from ck_mlir.pipelines.tiled.problem import BATCH, K, M, N, Problem, Unsupported
from ck_mlir.pipelines.tiled.tiling import Tiling
from ck_mlir.targets import Mma, Target

_LOOPS: dict[str, type[MainLoop]] = {"cdna": CdnaLoop, "hopper": HopperLoop}
_WIDER = (bf16, f16, f32, f64)  # bf16 holds every fp8 value as a normal number, which no MFMA flushes
_TYPICAL_SIZE, _TYPICAL_GROUPS = 4096, 8  # stand in for what is left to run time
_LONGEST_SPLIT = 256
_BUSY_ENOUGH = 0.75  # K is only split where whole tiles would keep less of the chip busy


@dataclass(frozen=True)
class _Model:
    """See the files in pipelines/schedules. Times are in cycles."""

    load_bytes_per_cycle: float
    store_bytes_per_cycle: float
    memory_bytes_per_cycle: float
    overlap_loss: float
    step_latency: float
    tile_latency: float
    launch_latency: float
    schedules: list[Schedule]


@functools.cache
def _model(family: str) -> _Model:
    table = tomllib.loads((resources.files("ck_mlir.pipelines") / "schedules" / f"{family}.toml").read_text())
    return _Model(**table["model"], schedules=[Schedule.parse(text) for text in table["schedules"].values()])


def _mmas(problem: Problem, target: Target) -> list[Mma]:
    assert problem.operands
    a, b = (mlir.dtype_of(operand.type) for operand in problem.operands)
    if found := usable_mmas(target, a, b, problem.accumulator, _WIDER):
        return found
    if target.family == "cdna":
        raise ScheduleError(f"{target} has no MFMA for {a} times {b}, and no wider type to use. Use gfx90a or later.")
    raise Unsupported(f"the {target} main loop has no matrix instruction for {a} times {b}")


def make_loop(tiling: Tiling, target: Target, schedule: Schedule) -> MainLoop:
    return _LOOPS[target.family](tiling, target, schedule, _mmas(tiling.problem, target))


def complete(
    problems: Sequence[Problem], target: Target, given: Schedule, grouped: bool, typical: Mapping[str, int]
) -> Schedule:
    """The cheapest schedule that agrees with the fields that are given."""
    if given.stream_k and grouped:
        raise ScheduleError("stream_k needs one K for all tiles, and each group has its own. Use split_k.")
    busy = [problem for problem in problems if problem.multiplies] or [x for x in problems if x.operands][:1]
    if not busy:
        raise Unsupported("no result depends on a contraction")
    sizes = collections.defaultdict(lambda: _TYPICAL_SIZE, {GROUPS: _TYPICAL_GROUPS if grouped else 1, **typical})
    ranked, refusals = [], []
    for candidate in _candidates(given, target, _mmas(busy[0], target)):
        assert candidate.block
        try:
            loops = [make_loop(Tiling(problem, candidate.block, grouped), target, candidate) for problem in busy]
        except ScheduleError as refusal:
            refusals.append(refusal)
            continue
        costs = [_Cost(problem, loop, target, sizes) for problem, loop in zip(busy, loops, strict=True)]
        for schedule in _partitions(loops[0], costs[0], target, grouped, given.block is not None):
            ranked.append((any(loop.is_cramped for loop in loops), sum(cost(schedule) for cost in costs), schedule))
    if not ranked:
        raise refusals[0]
    return replace(min(ranked, key=lambda entry: entry[:2])[2], pipeline="tiled")


def _candidates(given: Schedule, target: Target, mmas: Sequence[Mma]) -> Iterator[Schedule]:
    if given.block:
        yield given
        return
    for named in _model(target.family).schedules:
        assert named.block
        block = (*named.block[:2], named.block[2] * f16.size // mmas[0].a.size)
        yield replace(given, block=block, waves=given.waves or named.waves, stages=given.stages or named.stages)


def _partitions(loop: MainLoop, cost: _Cost, target: Target, grouped: bool, block_is_given: bool) -> Iterator[Schedule]:
    schedule, units = loop.schedule, target.compute_units
    slots = units * loop.resident
    if schedule.stream_k:
        yield replace(schedule, stream_k=replace(schedule.stream_k, grid=schedule.stream_k.grid or slots), split_k=None)
    elif schedule.split_k or block_is_given or cost.tiles / -(-cost.tiles // units) >= _BUSY_ENOUGH * units:
        yield replace(schedule, split_k=schedule.split_k or 1)
    else:
        most = min(cost.steps, _LONGEST_SPLIT, max(2 * slots // cost.tiles, 1))
        filling = {rounds * room // cost.tiles for rounds in (1, 2) for room in (slots, units)}
        for pieces in sorted(filling | {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64}):
            if 1 <= pieces <= most:
                yield replace(schedule, split_k=pieces)
        if cost.tiles > units and not grouped:
            yield replace(schedule, stream_k=StreamK(slots))


class _Cost:
    def __init__(self, problem: Problem, loop: MainLoop, target: Target, typical: Mapping[str, int]) -> None:
        assert loop.schedule.block
        self._model, self._loop, self._units = _model(target.family), loop, target.compute_units
        batch, m, n, k = (max(problem.extents[axis].evaluate(typical), 1) for axis in (BATCH, M, N, K))
        rows, columns, depth = loop.schedule.block
        self.tiles = batch * -(-m // rows) * -(-n // columns) * typical[GROUPS]
        self.steps = -(-k // depth)
        mma, model = loop.mma, self._model
        used_rows, used_columns = min(rows, m), min(columns, n)
        multiplying = rows * columns * depth / math.prod(mma.shape) * mma.cycles / loop.matrix_units
        loading = (used_rows + used_columns) * depth * mma.a.size / model.load_bytes_per_cycle
        self._step = max(multiplying, loading) + model.overlap_loss * min(multiplying, loading)
        self._tile_bytes = used_rows * used_columns * problem.accumulator.size
        self._floor = batch * (m * k + n * k + m * n) * mma.a.size / (model.memory_bytes_per_cycle * self._units)

    def __call__(self, schedule: Schedule) -> float:
        model, units = self._model, self._units
        if schedule.stream_k:
            grid = schedule.stream_k.grid or units
            rounds, steps = -(-grid // units) * (self.tiles // grid + 1), self.tiles * self.steps / units
            shared = min(2 * grid, grid + self.tiles % grid) if self.tiles % grid else 0
        else:
            pieces = min(schedule.split_k or 1, self.steps)
            rounds = -(-self.tiles * pieces // units)
            steps, shared = rounds * -(-self.steps // pieces), self.tiles * pieces * (pieces > 1)
        together = min(rounds, self._loop.resident)  # workgroups on one unit hide each other's latency
        ending = model.tile_latency / together + self._tile_bytes / model.store_bytes_per_cycle
        busy = steps * max(self._step, model.step_latency / together) + rounds * ending
        adding_up = model.launch_latency + 2 * shared * self._tile_bytes / (model.memory_bytes_per_cycle * units)
        return max(busy, self._floor) + 0.1 * min(busy, self._floor) + adding_up * bool(shared)
