"""Where a matrix instruction wants its operands and leaves its result, as layouts.

On every chip, a lane's consecutive accumulator registers run along one axis of the result. We call that axis `along`,
and the other `across`. Either may be M: a kernel chooses by which operand it passes for which.

Which k a lane holds does not matter as long as both operands agree. So a lane's fragment is always a run of
consecutive k, and one wide read of LDS can feed several instructions.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.targets import Mma


@dataclass(frozen=True)
class MatrixInstruction(ABC):
    """One that a single wave issues, on operands in its registers."""

    mma: Mma
    lanes: int

    @abstractmethod
    def accumulator(self, along: str, across: str) -> Layout: ...

    @abstractmethod
    def fragment(self, axis: str, length: int) -> Layout:
        """`mma.n` rows of an operand, of which each lane holds `length` consecutive k."""

    @abstractmethod
    def issue(self, along: Value, across: Value, accumulator: Value) -> Value:
        """The operands are named for their axes. Each has `k_per_lane` elements of each row that the lane holds."""

    @property
    def k_groups(self) -> int:
        """How many lanes hold different k of one row."""
        return self.lanes // (self.mma.n * self.mma.copies)

    @property
    def k_per_lane(self) -> int:
        return self.mma.k // self.k_groups

    def fragment_length(self, depth: int) -> int:
        """As many k as one read of LDS gives, if the tile is deep enough, and at least one instruction's."""
        return max(min(WIDEST // self.mma.a.size, depth // self.k_groups), self.k_per_lane)
