"""What a plan asks of a vendor's main loop."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.kernels.contraction.epilogue import Sink
from ck_mlir.pipelines.tiled.kernels.contraction.partition import Partition, Work
from ck_mlir.pipelines.tiled.kernels.contraction.shuffle import PatchShape
from ck_mlir.pipelines.tiled.kernels.plan import Workspace
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import Index
from ck_mlir.targets import Mma, Target


class Drain(Protocol):
    """Takes accumulators to a sink, as CShuffle does."""

    @property
    def per_lane(self) -> int:
        """The most sums that it can give a lane at a time."""

    def drain(self, origin: Point, multiply: Callable[[], Sequence[Tile]], sink: Sink) -> None: ...


# The last argument gives the accumulators. It may run the K loop itself, so that the epilogue's loads can start first.
Finish = Callable[[Work, Drain, Callable[[], Sequence[Tile]]], None]


class MainLoop(ABC):
    """Making one checks the schedule, raises a `ScheduleError` if it does not fit, and builds no IR."""

    schedule: Schedule  # with this loop's fields filled in
    mma: Mma
    threads: int
    lds_bytes: int
    resident: int  # workgroups that a compute unit holds at once
    cluster_size = 1  # workgroups that share a tile of the partition
    is_persistent: bool  # whether data-parallel workgroups stay for more than one tile
    is_doubtful = False  # whether it may spill, or is unlike what the model was fitted to; it is then no default
    patch: PatchShape
    attributes: Mapping[str, object] = {}  # for LLVM

    @abstractmethod
    def __init__(self, tiling: Tiling, target: Target, schedule: Schedule, mmas: Sequence[Mma]) -> None: ...

    @property
    def run(self) -> int:
        """How many neighbours along the output's axis the epilogue has at hand together."""
        return self.patch.run

    def workspaces(self, workgroups: Index) -> dict[str, Workspace]:
        return {}

    @abstractmethod
    def emit(self, kernel: KernelBuilder, partition: Partition, finish: Finish) -> None:
        """Multiply each piece of the workgroup's work, and hand its accumulators to `finish`."""
