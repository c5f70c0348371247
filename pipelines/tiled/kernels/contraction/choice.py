"""Completing a schedule without a search: a cost model ranks a chip's named schedules and ways to split K."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ck_mlir import capabilities, mlir
from ck_mlir.dtypes import f16
from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.program import GROUPS
from ck_mlir.pipelines.schedule import Schedule, StreamK
from ck_mlir.pipelines.tiled.graph.function import Unsupported
from ck_mlir.pipelines.tiled.graph.gemm import GemmView
from ck_mlir.pipelines.tiled.kernels.contraction.amd_loop import AmdLoop
from ck_mlir.pipelines.tiled.kernels.contraction.cost import Cost, model_of
from ck_mlir.pipelines.tiled.kernels.contraction.hopper_loop import HopperLoop
from ck_mlir.pipelines.tiled.kernels.contraction.main_loop import MainLoop
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.targets import Mma, Target

_LOOPS: dict[str, type[MainLoop]] = {"cdna": AmdLoop, "rdna": AmdLoop, "hopper": HopperLoop}
_TYPICAL_SIZE, _TYPICAL_GROUPS = 4096, 8  # stand in for what is left to run time
_LONGEST_SPLIT = 256
_BUSY_ENOUGH = 0.75  # K is only split where whole tiles would keep less of the chip busy


def _mmas(problem: GemmView, target: Target) -> list[Mma]:
    assert problem.operands
    a, b = (mlir.dtype_of(operand.type) for operand in problem.operands)
    if found := capabilities.matrix_instructions(target, a, b):
        return found
    if target.family == "cdna":
        raise ScheduleError(f"{target} has no MFMA for {a} times {b}, and no wider type to use. Use gfx90a or later.")
    if target.family == "rdna":
        raise ScheduleError(
            f"{target} has no WMMA for {a} times {b}, and no wider type to use. "
            "Use f16 or bf16, or pipeline='iree' to multiply without the matrix cores."
        )
    raise Unsupported(f"the {target} main loop has no matrix instruction for {a} times {b}")


def make_loop(tiling: Tiling, target: Target, schedule: Schedule) -> MainLoop:
    return _LOOPS[target.family](tiling, target, schedule, _mmas(tiling.problem, target))


def complete(
    problems: Sequence[GemmView], target: Target, given: Schedule, grouped: bool, typical: Mapping[str, int]
) -> Schedule:
    """The cheapest schedule that agrees with the fields that are given."""
    return ranked(problems, target, given, grouped, typical)[0]


def ranked(
    problems: Sequence[GemmView], target: Target, given: Schedule, grouped: bool, typical: Mapping[str, int]
) -> list[Schedule]:
    """Every candidate that agrees with the fields that are given, cheapest first."""
    if given.stream_k and grouped:
        raise ScheduleError("stream_k needs one K for all tiles, and each group has its own. Use split_k.")
    busy = [problem for problem in problems if problem.multiplies] or [x for x in problems if x.operands][:1]
    if not busy:
        raise Unsupported("no result depends on a contraction")
    sizes = collections.defaultdict(lambda: _TYPICAL_SIZE, {GROUPS: _TYPICAL_GROUPS if grouped else 1, **typical})
    scored, refusals = [], []
    for candidate in _candidates(given, target, _mmas(busy[0], target)):
        assert candidate.block
        try:
            loops = [make_loop(Tiling(problem, candidate.block, grouped), target, candidate) for problem in busy]
        except ScheduleError as refusal:
            refusals.append(refusal)
            continue
        costs = [Cost(problem, loop, target, sizes) for problem, loop in zip(busy, loops, strict=True)]
        for schedule in _partitions(loops[0], costs[0], target, grouped, given.block is not None):
            scored.append((any(loop.is_cramped for loop in loops), sum(cost(schedule) for cost in costs), schedule))
    if not scored:
        raise refusals[0]
    return [replace(entry[2], pipeline="tiled") for entry in sorted(scored, key=lambda entry: entry[:2])]


def _candidates(given: Schedule, target: Target, mmas: Sequence[Mma]) -> Iterator[Schedule]:
    if given.block:
        yield given
        return
    for named in model_of(target.family).schedules:
        assert named.block
        block = (*named.block[:2], named.block[2] * f16.size // mmas[0].a.size)
        yield replace(given, block=block, waves=given.waves or named.waves, stages=given.stages or named.stages)


def _partitions(loop: MainLoop, cost: Cost, target: Target, grouped: bool, block_is_given: bool) -> Iterator[Schedule]:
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
