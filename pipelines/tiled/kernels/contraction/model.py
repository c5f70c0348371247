"""A model of how long a schedule takes on AMD chips. It ranks and explains them, and is never reported as a time."""

from __future__ import annotations

import functools
import math
import tomllib
from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple

import numpy as np

from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.kernels.contraction.hopper_model import HopperModel
from ck_mlir.pipelines.tiled.kernels.plan import Bound
from ck_mlir.targets import Target


class Demand(NamedTuple):
    """What a schedule asks of the busiest compute unit. A fit passes an array for each field, to cost many at once."""

    rounds: float  # of workgroups
    together: float  # how many of them it holds at once, which hide each other's latency
    steps: float  # in all rounds, of those that keep pace with their neighbours
    streamed_steps: float  # how many more there are in effect, if `stream_loss` is 1
    mma_cycles: float  # of a step, at the instructions' nominal rate
    has_wide_mma: float  # 1 if the instruction is 32 x 32
    loaded_bytes: float  # in a step
    lds_bytes: float  # read and written in a step
    tile_bytes: float
    slot_bytes: float  # of partial sums
    memory_bytes: float  # of the whole problem, each counted once
    busy: float  # the average unit's work, as a share of this one's


@dataclass(frozen=True)
class Model:
    """A file in pipelines/schedules. Times are in cycles of the peak clock, and rates are per compute unit."""

    schedules: tuple[Schedule, ...]
    load_bytes_per_cycle: float  # from L2
    store_bytes_per_cycle: float  # of sums, through the epilogue
    slot_bytes_per_cycle: float  # of partial sums, to the workspace and back
    overlap_loss: float  # how much of a step's shorter activities stays exposed
    stream_loss: float  # how much slower steps are when neighbours are at different k, and share less in L2
    step_latency: float  # the least that a step takes when no other workgroup hides it
    step_overhead: float
    tile_latency: float
    launch_latency: float
    # A file that leaves these out does not model them.
    mma_slowdown: float = 1  # the chip lowers its clock to stay within its power
    wide_mma_slowdown: float = 1  # on top of that, since a 32 x 32 instruction draws more
    lds_bytes_per_cycle: float = math.inf
    memory_bytes_per_cycle: float = math.inf  # of the whole chip

    def cycles(self, demand: Demand) -> float:
        times = self._times(demand)
        shorter, longer = np.minimum(times.loop, times.memory), np.maximum(times.loop, times.memory)
        return longer + self.overlap_loss * shorter + times.storing + times.waiting

    def bound(self, demand: Demand) -> Bound:
        """What accounts for the most cycles. A step is put down to the longest of its activities."""
        times, step = self._times(demand), self._step(demand)
        shares = dict.fromkeys(Bound, 0.0) | {Bound.MEMORY: times.storing, Bound.LATENCY: times.waiting}
        if times.memory >= times.loop:
            shares[Bound.MEMORY] += times.memory
        else:
            shares[Bound.IDLE] = times.loop * (1 - demand.busy)
            shares[max(step, key=step.__getitem__)] += times.loop * demand.busy
        return max(shares, key=shares.__getitem__)

    def _step(self, demand: Demand) -> dict[Bound, float]:
        return {
            Bound.MATRIX: demand.mma_cycles * self.mma_slowdown * self.wide_mma_slowdown**demand.has_wide_mma,
            Bound.LDS: demand.lds_bytes / self.lds_bytes_per_cycle,
            Bound.MEMORY: demand.loaded_bytes / self.load_bytes_per_cycle,
            Bound.LATENCY: self.step_latency / demand.together,
        }

    def _times(self, demand: Demand) -> _Times:
        *activities, latency = self._step(demand).values()
        longest = functools.reduce(np.maximum, activities)
        step = np.maximum(longest, latency) + self.overlap_loss * (sum(activities) - longest) + self.step_overhead
        launches = 1 + (demand.slot_bytes > 0)
        return _Times(
            loop=step * (demand.steps + self.stream_loss * demand.streamed_steps),
            memory=demand.memory_bytes / self.memory_bytes_per_cycle,
            storing=demand.rounds * demand.tile_bytes / self.store_bytes_per_cycle
            + demand.slot_bytes / self.slot_bytes_per_cycle,
            waiting=demand.rounds * self.tile_latency / demand.together + launches * self.launch_latency,
        )


class _Times(NamedTuple):
    loop: float
    memory: float  # which passes during the loop
    storing: float
    waiting: float


@functools.cache
def model_of(target: Target) -> Model | HopperModel:
    """From the chip's own file, or else its family's."""
    files = (resources.files("ck_mlir.pipelines") / "schedules" / f"{x}.toml" for x in (target.name, target.family))
    table = tomllib.loads(next(file for file in files if file.is_file()).read_text())
    kind = Model if target.is_amd else HopperModel
    return kind(tuple(map(Schedule.parse, table["schedules"].values())), **table["model"])
