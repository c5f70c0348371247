"""What a problem asks of the chip under a schedule, in the terms of the model."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from ck_mlir.pipelines.program import GROUPS
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.graph.gemm import BATCH, GemmView, K, M, N
from ck_mlir.pipelines.tiled.graph.nodes import loads
from ck_mlir.pipelines.tiled.kernels.contraction.amd_loop import AmdLoop
from ck_mlir.pipelines.tiled.kernels.contraction.main_loop import MainLoop
from ck_mlir.pipelines.tiled.kernels.contraction.model import Demand
from ck_mlir.targets import SIMDS, Target


class Share(NamedTuple):
    """The busiest compute unit's share of the work. `Demand` explains the fields."""

    rounds: float
    together: float
    steps: float
    streamed_steps: float
    slot_bytes: float
    busy: float


class Cost(ABC):
    """Of one problem on one main loop, as a function of how K is shared."""

    def __init__(self, problem: GemmView, loop: MainLoop, target: Target, typical: Mapping[str, int]) -> None:
        assert loop.schedule.block
        self._loop, self._target, self._units = loop, target, target.clusters_of(loop.cluster_size)
        self.extents = {axis: max(problem.extents[axis].evaluate(typical), 1) for axis in (BATCH, M, N, K)}
        batch, m, n, k = self.extents.values()
        (rows, columns, depth), cluster = loop.schedule.block, loop.schedule.cluster or (1, 1)
        self.tiles = batch * -(-m // (rows * cluster[0])) * -(-n // (columns * cluster[1])) * typical[GROUPS]
        self.steps = -(-k // depth)
        self.memory_bytes = _distinct_bytes(problem, batch, m, n, k) * typical[GROUPS]
        self._slot_bytes = min(rows, m) * min(columns, n) * problem.accumulator.size

    @abstractmethod
    def demand(self, schedule: Schedule) -> Any:
        """In the terms of this chip's model."""

    def missing_bytes(self, target: Target) -> float:
        """A warm L2 keeps all of a problem that is half its size, and little of one that is nearly as large."""
        return self.memory_bytes * min(max(3 * self.memory_bytes / target.l2_bytes - 1.5, 0), 1)

    def share(self, schedule: Schedule) -> Share:
        units, average = self._units, self.tiles * self.steps / self._units
        if schedule.stream_k:
            grid = schedule.stream_k.grid or units
            left_over = self.tiles % grid
            rounds = -(-grid // units) * (self.tiles // grid + 2 * bool(left_over))
            steps, streamed = self.tiles * self.steps / min(grid, units), left_over * self.steps / units
            slots = grid + left_over if left_over else 0
        elif schedule.add_up == "cluster":
            pieces = schedule.split_k or 1
            rounds = -(-self.tiles // self._target.clusters_of(pieces))
            steps, streamed, slots = rounds * -(-self.steps // pieces), 0, 0
        else:
            pieces = min(schedule.split_k or 1, self.steps)
            rounds = -(-self.tiles * pieces // units)
            steps, streamed, slots = (
                rounds * -(-self.steps // pieces),
                0,
                self.tiles * pieces * ((schedule.split_k or 1) > 1),
            )
        together = min(rounds, self._loop.resident)
        return Share(rounds, together, steps, streamed, slots * self._slot_bytes / units, average / steps)


class AmdCost(Cost):
    def __init__(self, problem: GemmView, loop: AmdLoop, target: Target, typical: Mapping[str, int]) -> None:
        super().__init__(problem, loop, target, typical)
        assert loop.schedule.block
        (rows, columns, depth), waves, mma = loop.schedule.block, loop.waves, loop.mma
        used = min(rows, self.extents[M]) + min(columns, self.extents[N])
        row_bytes = depth * (mma.a.bits + mma.b.bits) / 16
        # Every wave reads the rows of A and of B that its part of the tile needs.
        rows_through_lds = rows + columns + (rows * waves[1] + columns * waves[0]) * mma.copies
        self._of_any_partition = {
            "mma_cycles": rows * columns * depth / math.prod(mma.shape) * mma.cycles / SIMDS,
            "has_wide_mma": mma.m == 32,
            # Rows beyond the edge are not read, but are still written to LDS.
            "loaded_bytes": (used + rows + columns) / 2 * row_bytes * loop.load_effort,
            "lds_bytes": rows_through_lds * row_bytes,
            "tile_bytes": rows * columns * problem.accumulator.size,
            "memory_bytes": self.memory_bytes,
        }

    def demand(self, schedule: Schedule) -> Demand:
        return Demand(**self.share(schedule)._asdict(), **self._of_any_partition)


def _distinct_bytes(problem: GemmView, batch: int, m: int, n: int, k: int) -> int:
    """A convolution's operand has more elements than its tensor, as windows overlap."""
    assert problem.operands
    of_b = len(problem.products) * (batch / problem.routing.experts if problem.routing else 1)  # in tensors
    read = sum(
        min(batch * rows * k, round((load.offset.high + 1) * tensors)) * load.type.width
        for operand, rows, tensors in zip(problem.operands, (m, n), (1, of_b), strict=True)
        for load in loads(operand)
    )
    return (read + sum(batch * m * n * store.value.type.width for store in problem.stores)) // 8
