"""A model of how long the skinny loop takes. It ranks and explains schedules, and is never reported as a time."""

from __future__ import annotations

import functools
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from typing import NamedTuple

import numpy as np

from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.kernels.plan import Bound
from ck_mlir.targets import SIMDS, Mma

MOST_ROWS = 32


class SkinnyDemand(NamedTuple):
    """What a schedule asks of the busiest compute unit. A fit passes an array for each field, to cost many at once."""

    full_rounds: float  # of as many workgroups as it holds at once, before the last round
    resident: float
    last: float  # the workgroups in that one
    last_share: float  # of the whole chip's work
    # Of a workgroup:
    steps: float
    waves: float  # that work in a step, on average
    sums: float  # that they add up through LDS
    # Of one wave in a step:
    unpacking: float  # operations on a lane's elements
    mmas: float
    loads: float
    a_bytes: float
    b_bytes: float
    # Of the launch:
    is_split: float  # whether a second one adds up partial sums
    memory_bytes: float  # that L2 cannot keep from one call to the next
    misses: float  # their share of all


@dataclass(frozen=True)
class SkinnyModel:
    """pipelines/schedules/skinny.toml. Figures are cycles of the peak clock, for one compute unit."""

    schedules: tuple[Schedule, ...]
    per_unpacking: float  # these three are of a SIMD
    per_mma: float
    per_load: float
    alone: float  # how much longer they take if no other wave fills the gaps
    lockstep: float  # how far the waves of a workgroup load, and then multiply, all at the same time
    per_a_byte: float
    per_b_byte: float
    per_missing_byte: float  # of B, in addition
    per_sum: float
    load_latency: float
    memory_latency: float  # in addition, for a load that misses L2
    tile_latency: float
    launch_latency: float
    second_launch_latency: float
    sharpness: float  # a round takes this norm of its activities' times
    memory_bytes_per_cycle: float  # of the whole chip

    def cycles(self, demand: SkinnyDemand) -> float:
        full, last = (sum(x**self.sharpness for x in each.values()) for each in self._rounds(demand))
        loop = demand.full_rounds * full ** (1 / self.sharpness) + last ** (1 / self.sharpness)
        return loop + self._launching(demand)

    def bound(self, demand: SkinnyDemand) -> Bound:
        full, last = self._rounds(demand)
        shares = {bound: demand.full_rounds * full[bound] + last[bound] for bound in last}
        shares[Bound.LATENCY] += self._launching(demand)
        return max(shares, key=shares.__getitem__)

    def _launching(self, x: SkinnyDemand) -> float:
        return self.launch_latency + x.is_split * self.second_launch_latency

    def _rounds(self, x: SkinnyDemand) -> tuple[dict[Bound, float], dict[Bound, float]]:
        """The activities of a full round, and of the last."""
        step = x.unpacking * self.per_unpacking + x.mmas * self.per_mma + x.loads * self.per_load
        loading = x.a_bytes * self.per_a_byte + x.b_bytes * (self.per_b_byte + x.misses * self.per_missing_byte)
        waiting = self.load_latency + x.misses * self.memory_latency + step * self.alone
        waiting = waiting + x.waves * (step / SIMDS + loading) * self.lockstep

        def activities(workgroups: float, share: float) -> dict[Bound, float]:
            memory = share * x.memory_bytes / self.memory_bytes_per_cycle
            return {
                Bound.INSTRUCTIONS: workgroups * (x.steps * x.waves * step / SIMDS + x.sums * self.per_sum),
                Bound.MEMORY: np.maximum(workgroups * x.steps * x.waves * loading, memory),
                Bound.LATENCY: x.steps * waiting + self.tile_latency,
            }

        full_share = (1 - x.last_share) / np.maximum(x.full_rounds, 1)
        return activities(x.resident, full_share), activities(x.last, x.last_share)


@functools.cache
def skinny_model() -> SkinnyModel:
    table = tomllib.loads((resources.files("ck_mlir.pipelines") / "schedules" / "skinny.toml").read_text())
    return SkinnyModel(tuple(map(Schedule.parse, table["schedules"].values())), **table["model"])


def skinny_tiles(given: Schedule, mmas: Sequence[Mma], rows: int) -> Iterator[Schedule]:
    """The named ones, with the fewest rows that hold those of the problem."""
    side = min(mma.n for mma in mmas)
    rows = max(min(1 << (rows - 1).bit_length(), MOST_ROWS), side)
    for named in skinny_model().schedules:
        assert named.block
        yield replace(given, block=(rows, *named.block[1:]), waves=given.waves or named.waves, copy="none")
