"""A model of how long a schedule takes. It only ranks schedules, and is never reported as a time."""

from __future__ import annotations

import functools
import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources

from ck_mlir.pipelines.program import GROUPS
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.graph.gemm import BATCH, GemmView, K, M, N
from ck_mlir.pipelines.tiled.kernels.contraction.main_loop import MainLoop
from ck_mlir.targets import Target


@dataclass(frozen=True)
class Model:
    """A file in pipelines/schedules. Times are in cycles, and rates are per compute unit."""

    load_bytes_per_cycle: float  # from L2
    store_bytes_per_cycle: float  # of sums, through the epilogue
    slot_bytes_per_cycle: float  # of partial sums, to the workspace and back
    overlap_loss: float  # how much of the shorter of loading and multiplying stays exposed
    stream_loss: float  # how much slower steps are when neighbours are at different k, and share less in L2
    step_latency: float  # the least that a step takes when no other workgroup hides it
    step_overhead: float
    tile_latency: float
    launch_latency: float
    schedules: list[Schedule]


@functools.cache
def model_of(family: str) -> Model:
    table = tomllib.loads((resources.files("ck_mlir.pipelines") / "schedules" / f"{family}.toml").read_text())
    return Model(**table["model"], schedules=[Schedule.parse(text) for text in table["schedules"].values()])


class Cost:
    """Of one problem on one main loop, as a function of how K is shared."""

    def __init__(self, problem: GemmView, loop: MainLoop, target: Target, typical: Mapping[str, int]) -> None:
        assert loop.schedule.block
        self.model, self._loop, self._units = model_of(target.family), loop, target.compute_units
        batch, m, n, k = (max(problem.extents[axis].evaluate(typical), 1) for axis in (BATCH, M, N, K))
        rows, columns, depth = loop.schedule.block
        self.tiles = batch * -(-m // rows) * -(-n // columns) * typical[GROUPS]
        self.steps = -(-k // depth)
        mma, used = loop.mma, (min(rows, m), min(columns, n))
        self._multiplying = rows * columns * depth / math.prod(mma.shape) * mma.cycles / loop.matrix_units
        # Rows beyond the edge are not read, but are still written to LDS.
        self._loaded = (sum(used) + rows + columns) / 2 * depth * mma.a.size * loop.load_effort
        self._tile_bytes = rows * columns * problem.accumulator.size
        self._slot_bytes = math.prod(used) * problem.accumulator.size

    def __call__(self, schedule: Schedule) -> float:
        model, units = self.model, self._units
        if schedule.stream_k:
            grid = schedule.stream_k.grid or units
            left_over = self.tiles % grid
            rounds = -(-grid // units) * (self.tiles // grid + 2 * bool(left_over))
            steps = (self.tiles + left_over * model.stream_loss) * self.steps / units
            slots = grid + left_over if left_over else 0
        else:
            pieces = min(schedule.split_k or 1, self.steps)
            rounds = -(-self.tiles * pieces // units)
            steps, slots = rounds * -(-self.steps // pieces), self.tiles * pieces * (pieces > 1)
        together = min(rounds, self._loop.resident)  # workgroups on one unit hide each other's latency
        shorter, longer = sorted((self._multiplying, self._loaded / model.load_bytes_per_cycle))
        step = max(longer, model.step_latency / together) + model.overlap_loss * shorter + model.step_overhead
        ending = model.tile_latency / together + self._tile_bytes / model.store_bytes_per_cycle
        adding_up = model.launch_latency + slots * self._slot_bytes / (model.slot_bytes_per_cycle * units)
        return steps * step + rounds * ending + adding_up * bool(slots)
