"""The schedules that a contraction considers: a chip's named tiles, and ways to split K."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ck_mlir import capabilities
from ck_mlir.dtypes import bf16, f16
from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.schedule import Schedule, StreamK
from ck_mlir.pipelines.tiled.graph.gemm import GemmView, M
from ck_mlir.pipelines.tiled.kernels.contraction.amd_loop import AmdLoop
from ck_mlir.pipelines.tiled.kernels.contraction.cost import AmdCost, Cost
from ck_mlir.pipelines.tiled.kernels.contraction.factors import instructions
from ck_mlir.pipelines.tiled.kernels.contraction.hopper_cost import HopperCost
from ck_mlir.pipelines.tiled.kernels.contraction.hopper_loop import HopperLoop
from ck_mlir.pipelines.tiled.kernels.contraction.main_loop import MainLoop
from ck_mlir.pipelines.tiled.kernels.contraction.model import model_of
from ck_mlir.pipelines.tiled.kernels.contraction.skinny.cost import SkinnyCost
from ck_mlir.pipelines.tiled.kernels.contraction.skinny.loop import SkinnyLoop
from ck_mlir.pipelines.tiled.kernels.contraction.skinny.model import MOST_ROWS, skinny_tiles
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.targets import Mma, Target

_LOOPS: dict[str, type[MainLoop]] = {"cdna": AmdLoop, "rdna": AmdLoop, "hopper": HopperLoop}
_DEEP = Schedule(block=(128, 128, 128), waves=(2, 1))  # on Hopper it pays only where each step waits for scales
_LONGEST_SPLIT = 256
_BUSY_ENOUGH = 0.75  # K is only split where whole tiles would keep less of the chip busy


def _with_exact(mmas: list[Mma], target: Target) -> list[Mma]:
    """fp8's wgmma sums in fewer bits than f32 has, so a schedule may ask for bf16's in its place."""
    return mmas + capabilities.matrix_instructions(target, bf16, bf16) if mmas[0].sums_shortly else mmas


def tile_of(schedule: Schedule) -> tuple[int, int, int]:
    """What a partition deals out: the blocks of one cluster."""
    assert schedule.block
    (m, n, k), (rows, columns) = schedule.block, schedule.cluster or (1, 1)
    return m * rows, n * columns, k


def clusters_at_once(loop: MainLoop, target: Target) -> int:
    return target.clusters_of(loop.cluster_size) * loop.resident


def make_loop(tiling: Tiling, target: Target, schedule: Schedule) -> MainLoop:
    if schedule.copy == "none":
        return SkinnyLoop(tiling, target, schedule, instructions(tiling.problem, target))
    for name in ("cluster", "copy", "add_up") if target.is_amd else ():
        if (value := getattr(schedule, name)) is not None:
            raise ScheduleError(f"{name}={value!r} is for Hopper. Leave it out on {target}.")
    if schedule.per_thread:
        raise ScheduleError(f"per_thread={schedule.per_thread} is for a direct convolution. Leave it out.")
    return _LOOPS[target.family](tiling, target, schedule, _with_exact(instructions(tiling.problem, target), target))


def cost_of(problem: GemmView, loop: MainLoop, target: Target, typical: Mapping[str, int]) -> Cost:
    if isinstance(loop, HopperLoop):
        return HopperCost(problem, loop, target, typical)
    if isinstance(loop, SkinnyLoop):
        return SkinnyCost(problem, loop, target, typical)
    assert isinstance(loop, AmdLoop)
    return AmdCost(problem, loop, target, typical)


def candidates(given: Schedule, target: Target, problem: GemmView, typical: Mapping[str, int]) -> Iterator[Schedule]:
    """The named tiles, with the fields that are given."""
    mmas = instructions(problem, target)
    if given.block:
        yield given
        return
    if given.copy == "none":
        yield from skinny_tiles(given, mmas, _rows(problem, typical))
        return
    if given.mma and given.mma[2] != mmas[0].k and mmas[0].sums_shortly:
        mmas = capabilities.matrix_instructions(target, bf16, bf16)
    has_scales = problem.scales is not None and not target.is_amd
    for named in (*model_of(target).schedules, *[_DEEP] * has_scales):
        assert named.block
        block = (*named.block[:2], named.block[2] * f16.bits // max(mmas[0].a.bits, mmas[0].b.bits))
        mma = named.mma and max(
            (x.shape for x in mmas if x.shape[:2] == named.mma[:2] and x.k <= block[2]), default=None
        )
        waves, stages = given.waves or named.waves, given.stages or named.stages
        cluster, copy = given.cluster or named.cluster, given.copy or named.copy
        yield replace(given, block=block, waves=waves, mma=given.mma or mma, stages=stages, cluster=cluster, copy=copy)
    # It has been timed on no other chips, and its waves and stages mean something else.
    is_open = not (target.is_amd or given.copy or given.waves or given.mma or given.add_up)
    if is_open and (rows := _rows(problem, typical)) <= MOST_ROWS:
        yield from skinny_tiles(given, mmas, rows)


def _rows(problem: GemmView, typical: Mapping[str, int]) -> int:
    """Those that one matrix of B is for. Experts' are uneven, so most have fewer than twice their mean."""
    rows = problem.extents[M].evaluate(typical)
    return min(rows, -(-2 * rows // problem.routing.experts)) if problem.routing else rows


def partitions(loop: MainLoop, cost: Cost, target: Target, grouped: bool, block_is_given: bool) -> Iterator[Schedule]:
    """The loop's schedule with each way to share K that is worth a look."""
    schedule, slots = loop.schedule, clusters_at_once(loop, target)
    units = slots // loop.resident
    if schedule.stream_k:
        stream_k = replace(schedule.stream_k, grid=schedule.stream_k.grid or slots)
        yield replace(schedule, stream_k=stream_k, split_k=None, add_up=None)
    elif schedule.split_k or block_is_given or cost.tiles / -(-cost.tiles // units) >= _BUSY_ENOUGH * units:
        yield from _split(loop, schedule.split_k or 1, is_given=True)
    else:
        most = min(cost.steps, _LONGEST_SPLIT, max(2 * slots // cost.tiles, 1))
        filling = {rounds * room // cost.tiles for rounds in (1, 2) for room in (slots, units)}
        for pieces in sorted(filling | {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64} | {*range(1, target.cluster_size)}):
            if 1 <= pieces <= most:
                yield from _split(loop, pieces, is_given=False)
        if cost.tiles > units and not grouped and schedule.copy != "none":
            yield replace(schedule, stream_k=StreamK(slots), add_up=None)


def _split(loop: MainLoop, pieces: int, is_given: bool) -> Iterator[Schedule]:
    """With each way to add up the pieces that the schedule allows."""
    schedule = replace(loop.schedule, split_k=pieces)
    if pieces == 1 or not isinstance(loop, HopperLoop):
        yield replace(schedule, add_up=None)
        return
    if schedule.add_up != "cluster":
        yield replace(schedule, add_up="launch")
    if schedule.add_up == "launch":
        return
    if not (obstacle := loop.obstacle_to_cluster(pieces)):
        yield replace(schedule, add_up="cluster")
    elif schedule.add_up and is_given:
        raise ScheduleError(f"add_up='cluster' does not fit split_k={pieces}: {obstacle}. Use add_up='launch'.")
