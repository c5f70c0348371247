"""What a problem asks of Hopper under a schedule, in the terms of its model."""

from __future__ import annotations

import math
from collections.abc import Mapping

from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.arch.copy import RegisterCopy
from ck_mlir.pipelines.tiled.arch.hopper.matrix import WARPGROUP
from ck_mlir.pipelines.tiled.arch.hopper.slabs import LINE_BYTES
from ck_mlir.pipelines.tiled.graph.gemm import GemmView, K, M, N
from ck_mlir.pipelines.tiled.graph.nodes import loads
from ck_mlir.pipelines.tiled.kernels.contraction.cost import Cost
from ck_mlir.pipelines.tiled.kernels.contraction.hopper_loop import HopperLoop
from ck_mlir.pipelines.tiled.kernels.contraction.hopper_model import HopperDemand
from ck_mlir.pipelines.tiled.kernels.contraction.hopper_pipeline import MOST_CARRIED
from ck_mlir.pipelines.tiled.kernels.contraction.hopper_shape import BlockShape
from ck_mlir.pipelines.tiled.lang.view import shared_by
from ck_mlir.symbolic import Index
from ck_mlir.targets import CACHE_LINE, Target

_OF_LOADS = (
    "tma_lines",
    "shared_lines",
    "thread_lines",
    "straddled_lines",
    "half_sectors",
    "converted_lines",
    "cut_lines",
)
_SECTOR = 32  # bytes
_CONVERTING = 3.6  # what unpacking, converting and writing a run costs, if loading a part of it costs 1
_SLOWER_IN_SHORT_SUMS = 1.1
_FOR_SCALES = 50  # a step waits for its scales as long as for so many wgmmas


class HopperCost(Cost):
    def __init__(self, problem: GemmView, loop: HopperLoop, target: Target, typical: Mapping[str, int]) -> None:
        super().__init__(problem, loop, target, typical)
        shape, mma, self._typical = loop.shape, loop.mma, typical
        wgmmas = shape.wgmmas
        self._terms = dict.fromkeys(_OF_LOADS, 0.0)
        for name in loop.producers.copies:
            self._count_loads(loop, name)
        missing = self.missing_bytes(target)
        self._terms |= {
            "mma_cycles": wgmmas * mma.cycles * (_SLOWER_IN_SHORT_SUMS if shape.short_sum else 1),
            "depth": shape.block[K] / mma.k + _FOR_SCALES * _waits_for_scales(problem, shape),
            "lds_bytes": wgmmas * (mma.m + mma.n) * mma.k * mma.a.size + loop.producers.stage_bytes,
            "stages": loop.schedule.stages or 0,
            "has_cluster": loop.cluster_size > 1,
            "memory_bytes": missing,
            "misses": min(missing / (self.tiles * loop.cluster_size * self.steps * loop.producers.stage_bytes), 1),
        }
        area, self._producers = shape.block[M] * shape.block[N], loop.producers
        self._sum_bytes, self._stores_by_tma = area * shape.products * problem.accumulator.size, loop.may_store_by_tma
        self._boxes = area / shape.mma.m / math.gcd(shape.adjoining, shape.mma.m)
        # Where the wgmmas' rows lie along the result's, its other matrices are read 16 elements at a time.
        matrices = sum({M, N} <= x.variables for x in loads(*(store.value for store in problem.stores)))
        self._passes = 1 + matrices * (loop.patch.axis == shape.rows)
        self._builds_maps, self._result_bytes, self._ragged_bytes = loop.builds_maps, 0, 0
        for store in problem.stores:
            size, across = store.value.type.width // 8, M if loop.patch.axis == N else N
            self._result_bytes += area * size
            self._ragged_bytes += area * size * bool(self._pitch(store.offset, across) * size % _SECTOR)

    def _count_loads(self, loop: HopperLoop, name: str) -> None:
        copy, terms = loop.producers.copies[name], self._terms
        operand, extent = copy.operand, max(self.extents[copy.operand.axis] // (name == M or loop.shape.products), 1)
        # Rows beyond the edge are not read. All workgroups share L2, so their average counts.
        lines = copy.bytes / LINE_BYTES * extent / (-(-extent // operand.rows) * operand.rows)
        if isinstance(copy, RegisterCopy):
            threads = loop.producers.threads / WARPGROUP
            effort = _CONVERTING / threads**0.9 + operand.accesses / threads**0.5  # more threads do not widen L1
            terms["converted_lines"] += copy.bytes / LINE_BYTES * effort
            return
        if tensor_map := loop.producers.by_tma.get(name):
            terms["shared_lines"] += lines - lines / tensor_map.sharers
            lines /= tensor_map.sharers
            terms["tma_lines"] += lines
            if copy.is_k_major and self.extents[K] * operand.dtype.size % _SECTOR:
                terms["cut_lines"] += lines / copy.slabs.count
        else:
            terms["thread_lines"] += (lines + copy.bytes / LINE_BYTES) / 2 * operand.accesses
        pitch = self._pitch(loads(operand.node)[0].offset, copy.slabs.across) * operand.dtype.size
        pitch = pitch if copy.is_k_major else math.gcd(pitch, operand.rows * operand.dtype.size)  # where tiles begin
        terms["straddled_lines"] += lines * (1 - math.gcd(pitch, CACHE_LINE) / CACHE_LINE)
        terms["half_sectors"] += lines * (1 - math.gcd(pitch, _SECTOR) / _SECTOR)

    def _pitch(self, offset: Index, axis: str) -> int:
        at = {name: 0 if name.startswith("_") else self._typical[name] for name in offset.variables}
        return offset.evaluate(at | {axis: 1}) - offset.evaluate(at)

    def demand(self, schedule: Schedule) -> HopperDemand:
        share = self.share(schedule)
        by_tma = self._stores_by_tma and not schedule.stream_k and (schedule.split_k or 1) == 1
        sharers = schedule.split_k or 1 if schedule.add_up == "cluster" else 1
        has_maps, builds_maps = bool(self._producers.by_tma or by_tma), self._builds_maps(by_tma)
        return HopperDemand(
            **share._asdict(),
            **self._terms,
            tma_bytes=self._result_bytes * by_tma,
            tma_boxes=self._boxes * by_tma,
            pieces=schedule.split_k or 1,
            shuffled_bytes=self._sum_bytes * self._passes * (not by_tma) / sharers,
            sent_bytes=self._sum_bytes * (1 - 1 / sharers),
            ragged_bytes=self._ragged_bytes * (not share.slot_bytes) / sharers,
            builds_maps=builds_maps,
            has_fixed_maps=has_maps and not builds_maps,
        )


def _waits_for_scales(problem: GemmView, shape: BlockShape) -> int:
    """In a step: once if they are few enough to be loaded a step ahead, and otherwise in each short sum."""
    if not (problem.scales and shape.short_sum):
        return 0
    of_columns, columns = problem.scales.b if shape.columns == N else problem.scales.a, shape.mma.n
    registers = 2 + (columns // max(shared_by(of_columns, shape.columns, columns), 4) if of_columns else 0)
    sums = shape.block[K] // shape.short_sum * 2 * shape.accumulators // columns
    return 1 if sums * registers <= MOST_CARRIED else sums
