"""What a problem asks of the chip on the skinny loop, in the terms of its model."""

from __future__ import annotations

from collections.abc import Mapping

from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.graph.gemm import GemmView, K, M, N
from ck_mlir.pipelines.tiled.kernels.contraction.cost import Cost
from ck_mlir.pipelines.tiled.kernels.contraction.skinny.loop import SkinnyLoop
from ck_mlir.pipelines.tiled.kernels.contraction.skinny.model import SkinnyDemand
from ck_mlir.targets import Target


class SkinnyCost(Cost):
    def __init__(self, problem: GemmView, loop: SkinnyLoop, target: Target, typical: Mapping[str, int]) -> None:
        super().__init__(problem, loop, target, typical)
        shape, needs, stack = loop.shape, loop.needs, loop.stack
        rows = min(self.extents[M], shape.rows)
        missing, parts = self.missing_bytes(target), -(-self.extents[K] // shape.depth)
        self._of_any_partition = {
            "resident": loop.resident,
            "waves": parts / self.steps * shape.waves[N],  # in a step that overhangs K, some have nothing to do
            "unpacking": needs.unpacking,
            "mmas": needs.mmas,
            "loads": needs.loads,
            "a_bytes": needs.a_bytes * target.wave_size * rows / shape.rows,
            "b_bytes": needs.b_bytes * target.wave_size,
            "sums": stack.parts * stack.products * rows * stack.columns,
            "memory_bytes": missing,
            "misses": missing / self.memory_bytes,
        }

    def demand(self, schedule: Schedule) -> SkinnyDemand:
        share, pieces, resident = self.share(schedule), min(schedule.split_k or 1, self.steps), self._loop.resident
        full_rounds = (share.rounds - 1) // resident
        return SkinnyDemand(
            full_rounds=full_rounds,
            last=share.rounds - full_rounds * resident,
            last_share=1 - full_rounds * resident * self._units / (self.tiles * pieces),
            steps=share.steps / share.rounds,
            is_split=pieces > 1,
            **self._of_any_partition,
        )
