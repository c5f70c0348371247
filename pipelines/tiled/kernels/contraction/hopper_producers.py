"""Who loads A and B on Hopper, and by which copies."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.tiled.arch.architectures import best_copy
from ck_mlir.pipelines.tiled.arch.hopper.boxes import TensorMap
from ck_mlir.pipelines.tiled.arch.hopper.copies import LINE, CachedCopy, TmaCopy, WgmmaCopy
from ck_mlir.pipelines.tiled.arch.hopper.matrix import WARPGROUP
from ck_mlir.pipelines.tiled.arch.hopper.slabs import LINE_BYTES, SWIZZLE_BYTES
from ck_mlir.pipelines.tiled.graph.gemm import K, M, N
from ck_mlir.pipelines.tiled.graph.nodes import Load
from ck_mlir.pipelines.tiled.kernels.contraction.hopper_shape import B_NAMES, BlockShape
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.pipelines.tiled.lang.tiling import TileOperand, Tiling
from ck_mlir.symbolic import variable, within
from ck_mlir.targets import Target

REGISTER_FILE, BESIDE_ACCUMULATORS = 65536, 48
# A producer's registers: for TMA alone, for few addresses and masks, and for many or for loads in flight.
_FOR_TMA, _LIGHT, _HEAVY = 24, 56, 88
_FEW_CHUNKS, _MOST_IN_FLIGHT, _LEAST_FOR_TEAMS = 8, 40, 80
_MOST_TEAMS = 4
_SHORT_K = 3 * LINE_BYTES
_MOST_BESIDE_THREADS = 160  # a consumer's registers for sums; with more, only TMA's producers leave it enough
_SWIZZLED_LINES = SWIZZLE_BYTES // LINE_BYTES


class Producers:
    """The threads that follow the consumers. Making one builds no IR.

    A thread that loads through registers must wait for its loads. So those threads form teams, each with stages of its
    own. A team has a whole tile's loads in flight, while the others convert and write theirs.
    """

    def __init__(
        self, tiling: Tiling, target: Target, shape: BlockShape, cluster: Mapping[str, int], may_use_tma: bool
    ) -> None:
        self.shape, self._kinds = shape, dict[str, tuple[type[WgmmaCopy], TileOperand]]()
        for name, product in ((M, tiling), *zip(B_NAMES, tiling.products, strict=False)):
            operand = _operand(product, shape, M if name == M else N)
            self._kinds[name] = _kind(operand, tiling, target, shape, may_use_tma), operand
        self.threads, self.team = self._count()
        self.copies = self._copies(self.team)
        self.by_threads = {axis: x for axis, x in self.copies.items() if not isinstance(x, TmaCopy)}
        spare = {axis: axis for axis in tiling.regular_axes if axis in tiling.edges}
        self.by_tma = {
            name: _tensor_map(copy, cluster, spare.get(copy.operand.axis)).for_rows_of(
                tiling.problem.extents[copy.slabs.along]
            )
            for name, copy in self.copies.items()
            if isinstance(copy, TmaCopy)
        }
        self.sharers = math.prod(cluster.values()) if any(x.sharers > 1 for x in self.by_tma.values()) else 1
        self.holds_tiles = 0 < _in_flight(self.copies) <= _MOST_IN_FLIGHT

    def _copies(self, threads: int) -> dict[str, WgmmaCopy]:
        return {axis: kind(operand, self.shape.block[K], threads) for axis, (kind, operand) in self._kinds.items()}

    def _count(self) -> tuple[int, int]:
        """All threads, and those of a team. Narrow copies cost many instructions, so they get all that fit."""
        shape, copies = self.shape, self._copies(WARPGROUP)
        is_narrow = any(x.rounds and not x.is_wide for x in copies.values())
        least = max(shape.registers + BESIDE_ACCUMULATORS, _LEAST_FOR_TEAMS * bool(_in_flight(copies)))
        room = REGISTER_FILE // least - shape.threads if is_narrow else 0
        fitting = [x for x in (4 * WARPGROUP, 2 * WARPGROUP) if x <= room]
        for threads in (*fitting, WARPGROUP):
            for team in (threads // _MOST_TEAMS, threads // 2, threads):
                if 0 < _in_flight(self._copies(team)) <= _MOST_IN_FLIGHT and self._divides(team):
                    return threads, team
            if self._divides(threads):
                return threads, threads
        return WARPGROUP, WARPGROUP

    def _divides(self, threads: int) -> bool:
        return all(x.layout.thread_count % threads == 0 for x in self._copies(threads).values() if x.rounds)

    @property
    def teams(self) -> int:
        return self.threads // self.team

    @property
    def stage_bytes(self) -> int:
        return sum(copy.bytes for copy in self.copies.values())

    @property
    def arrivals(self) -> int:
        """How many threads arrive at a stage's barrier before it is full."""
        return self.team * bool(self.by_threads) + bool(self.by_tma)

    @property
    def registers(self) -> int:
        """What a thread keeps, where it gives the rest to the consumers."""
        irregular = sum(x.bytes for x in self.by_threads.values() if not x.is_regular) // (WIDEST * self.team)
        is_light = irregular <= _FEW_CHUNKS and not _in_flight(self.copies)
        return _FOR_TMA if not self.by_threads else _LIGHT if is_light else _HEAVY


def _kind(
    operand: TileOperand, tiling: Tiling, target: Target, shape: BlockShape, may_use_tma: bool
) -> type[WgmmaCopy]:
    """TMA is slow on a step that K cuts short, which counts where there are few others."""
    if TmaCopy.obstacle(operand, target):
        return cast(type[WgmmaCopy], best_copy(target, operand))
    depth = tiling.problem.extents[K] * operand.dtype.size
    is_short = depth.is_constant and int(depth) < _SHORT_K and int(depth) % LINE_BYTES
    if is_short and operand.accesses == 1 and shape.registers <= _MOST_BESIDE_THREADS:
        return CachedCopy
    return TmaCopy if may_use_tma else cast(type[WgmmaCopy], best_copy(target, operand))


def _operand(tiling: Tiling, shape: BlockShape, axis: str) -> TileOperand:
    dtype = shape.mma.a if axis == shape.rows else shape.mma.b
    operand = replace(tiling.operand(axis == N, dtype), rows=shape.block[axis])
    if isinstance(load := operand.node, Load) and operand.contiguous == axis and operand.rows % LINE:
        edge = within(variable(axis), tiling.problem.extents[axis])  # the last slab reaches beyond the block
        return replace(operand, node=replace(load, mask=load.mask & edge))
    return operand


def _tensor_map(copy: TmaCopy, cluster: Mapping[str, int], spare: str | None) -> TensorMap:
    """A cluster's ranks run along M first. Its rows each share a tile of A, and its columns one of B."""
    sharers, spacing = (cluster[N], cluster[M]) if copy.operand.axis == M else (cluster[M], 1)
    if copy.slabs.lines % (_SWIZZLED_LINES * sharers):
        raise ScheduleError(
            f"in cluster={tuple(cluster.values())}, {sharers} workgroups share a tile of {copy.slabs.lines} rows, and "
            f"each must load a multiple of {_SWIZZLED_LINES}. Use a smaller cluster."
        )
    return copy.tensor_map(sharers, spare, spacing)


def _in_flight(copies: Mapping[str, WgmmaCopy]) -> int:
    """The registers that a thread's loads of a whole step would take."""
    return sum(copy.registers for copy in copies.values())
