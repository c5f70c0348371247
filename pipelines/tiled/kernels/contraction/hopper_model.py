"""A model of how long a schedule takes on Hopper. It ranks and explains schedules, and is never reported as a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.kernels.plan import Bound


class HopperDemand(NamedTuple):
    """What a schedule asks of the busiest compute unit. A fit passes an array for each field, to cost many at once."""

    # The first ones are those of any chip, as `Demand` has them.
    rounds: float
    together: float
    steps: float
    streamed_steps: float
    slot_bytes: float
    busy: float
    # Of a step:
    mma_cycles: float
    depth: float  # how many wgmmas each depend on the one before
    lds_bytes: float
    tma_lines: float  # of 128 bytes, that this workgroup asks L2 for
    shared_lines: float  # that another workgroup of its cluster asks for
    thread_lines: float  # asked for by cp.async, where a narrower access counts as a whole one
    straddled_lines: float  # of both, those that lie in two cache lines
    half_sectors: float  # and those that begin in the middle of a 32-byte sector
    converted_lines: float  # that pass through registers, weighted by the instructions that they take
    stages: float
    # Of a tile:
    cut_lines: float  # of its last step, that TMA loads and K ends in the middle of a sector of
    tma_bytes: float  # of the result
    tma_boxes: float  # in which they go
    shuffled_bytes: float  # of sums
    sent_bytes: float  # of sums, to the other workgroups of a cluster that shares K
    ragged_bytes: float  # of the result, in rows that begin in the middle of a sector
    # Of the launch:
    builds_maps: float
    has_fixed_maps: float
    has_cluster: float
    pieces: float  # the partial sums that a second launch adds up for each element
    memory_bytes: float  # that L2 cannot keep from one call to the next
    misses: float  # their share of all that is loaded


@dataclass(frozen=True)
class HopperModel:
    """pipelines/schedules/hopper.toml. Figures are cycles of the peak clock, for one compute unit."""

    schedules: tuple[Schedule, ...]
    mma_slowdown: float
    power_slowdown: float  # in addition, with the whole chip busy
    wgmma_latency: float
    per_lds_byte: float
    per_tma_line: float
    per_shared_line: float
    per_thread_line: float
    per_straddled_line: float
    per_converted_line: float
    l2_per_line: float  # with the whole chip busy
    l2_per_lone_line: float  # in addition, where a cluster shares K, and so neighbours never ask for the same line
    l2_per_straddled_line: float
    l2_per_half_sector: float
    load_latency: float  # which the stages hide
    multicast_latency: float  # in addition, since a stage is free only once both workgroups have released it
    memory_latency: float  # in addition, for a load that misses L2
    sharpness: float  # a step takes this norm of its activities' times
    step_overhead: float
    stream_loss: float
    per_cut_line: float
    per_tma_byte: float
    per_last_tma_byte: float  # in addition, since no tile follows to hide it
    per_tma_box: float
    per_shuffled_byte: float
    per_sent_byte: float
    sending_latency: float
    per_ragged_byte: float
    per_slot_byte: float
    per_piece: float
    tile_latency: float
    launch_latency: float
    map_latency: float
    busy_map_latency: float  # in addition, if the whole chip builds maps
    fixed_map_latency: float
    cluster_latency: float
    second_launch_latency: float
    memory_bytes_per_cycle: float  # of the whole chip

    def cycles(self, demand: HopperDemand) -> float:
        loop, storing, memory, waiting = self._times(demand)
        return self._norm(loop + storing, memory) + waiting

    def bound(self, demand: HopperDemand) -> Bound:
        """What accounts for the most cycles. A step is put down to the longest of its activities."""
        (loop, storing, memory, waiting), step = self._times(demand), self._step(demand)
        shares = dict.fromkeys(Bound, 0.0) | {Bound.MEMORY: storing, Bound.LATENCY: waiting}
        if memory >= loop + storing:
            shares[Bound.MEMORY] = memory
        else:
            shares[Bound.IDLE] = loop * (1 - demand.busy)
            shares[max(step, key=step.__getitem__)] += loop * demand.busy
        return max(shares, key=shares.__getitem__)

    def _norm(self, *times: float) -> float:
        return sum(x**self.sharpness for x in times) ** (1 / self.sharpness)

    def _step(self, x: HopperDemand) -> dict[Bound, float]:
        asking = (
            x.tma_lines * self.per_tma_line
            + x.shared_lines * self.per_shared_line
            + x.thread_lines * self.per_thread_line
        )
        per_line = self.l2_per_line + self.l2_per_lone_line * (x.sent_bytes > 0)
        serving = (x.tma_lines + x.thread_lines) * per_line + x.straddled_lines * self.l2_per_straddled_line
        waiting = self.load_latency + self.memory_latency * x.misses + self.multicast_latency * x.has_cluster
        return {
            Bound.MATRIX: x.mma_cycles * (self.mma_slowdown + self.power_slowdown * x.busy),
            Bound.LDS: x.lds_bytes * self.per_lds_byte,
            Bound.MEMORY: self._norm(
                asking + x.straddled_lines * self.per_straddled_line,
                (serving + x.half_sectors * self.l2_per_half_sector) * x.busy,
            ),
            Bound.INSTRUCTIONS: x.converted_lines * self.per_converted_line,
            Bound.LATENCY: np.maximum(waiting / (x.stages - 1), x.depth * self.wgmma_latency) / x.together,
        }

    def _times(self, x: HopperDemand) -> tuple[float, float, float, float]:
        """Of the K loop, of storing, of the memory that both need, and of launching."""
        step = self._norm(*self._step(x).values()) + self.step_overhead / x.together
        is_shared, cutting = x.slot_bytes > 0, x.rounds * x.cut_lines * self.per_cut_line / x.pieces
        tile = (
            x.tma_bytes * self.per_tma_byte + x.tma_boxes * self.per_tma_box + x.shuffled_bytes * self.per_shuffled_byte
        )
        tile = tile + x.ragged_bytes * self.per_ragged_byte + self.tile_latency / x.together
        tile = tile + x.sent_bytes * self.per_sent_byte + (x.sent_bytes > 0) * self.sending_latency / x.together
        starting = (
            self.launch_latency
            + x.builds_maps * (self.map_latency + self.busy_map_latency * x.busy)
            + x.has_fixed_maps * self.fixed_map_latency
        )
        starting = starting + x.has_cluster * self.cluster_latency
        return (
            self._norm(step * (x.steps + self.stream_loss * x.streamed_steps), cutting),
            x.rounds * tile + x.tma_bytes * self.per_last_tma_byte,
            x.memory_bytes / self.memory_bytes_per_cycle,
            starting
            + is_shared * (self.second_launch_latency + x.pieces * self.per_piece)
            + x.slot_bytes * self.per_slot_byte,
        )
