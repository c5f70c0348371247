"""Combining values across the threads that share an axis. The order is fixed, and all of them get the same bits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout, place_values
from ck_mlir.pipelines.tiled.lang.memory import WIDEST, Lds
from ck_mlir.symbolic import Index, index, within

_FEW_WAVES = 4  # each lane reads so many waves' parts sooner than lanes can share them out


class Sharers:
    """The threads of a layout that differ only along one axis, as lanes and as waves."""

    def __init__(self, layout: Layout, axis: str, wave_size: int) -> None:
        self.distances: list[int] = []  # between lanes that exchange, nearest first
        self.waves = 1
        self._lane, self._wave, self._others = Layout(), Layout(), Layout()
        for digit, place in place_values(layout.threads):
            lanes = min(max(wave_size // place, 1), digit.size)
            for size, is_lane in ((lanes, True), (digit.size // lanes, False)):
                shares = digit.axis == axis
                self._lane = self._lane.across_threads("number" if shares and is_lane else None, size)
                self._wave = self._wave.across_threads("number" if shares and not is_lane else None, size)
                self._others = self._others.across_threads(None if shares else "number", size)
            if digit.axis == axis:
                assert lanes.bit_count() == 1 and digit.size % lanes == 0, f"{layout} splits a wave unevenly"
                self.distances += [place << bit for bit in range(lanes.bit_length() - 1)]
                self.waves *= digit.size // lanes
        self.groups = self._others.extent("number")

    def numbers(self, thread: Index) -> tuple[Index, Index, Index]:
        """Which group of sharers a thread is in, and which of their waves and lanes it is."""
        return self._others.at(thread)["number"], self._wave.at(thread)["number"], self._lane.at(thread)["number"]


class Cluster(Protocol):
    """Workgroups that run at the same time, and can write to each other's LDS."""

    size: int
    rank: Index  # this workgroup's number among them

    def send(self, rank: Index, address: Index, value: Value, barrier: Index) -> None:
        """Write to that workgroup's LDS, and count the bytes on its barrier."""

    def receive(self, size: int, barrier: Index, turn: Index) -> None:
        """Wait until so many bytes have arrived here. `turn` counts the earlier uses of the barrier."""


@dataclass(frozen=True)
class Mailbox:
    """A part of LDS through which waves pass their parts of one reduction. It may be used again after another has been.

    In a cluster it starts with a barrier, which the cluster must have been given.
    """

    lds: Lds
    start: Index
    cluster: Cluster | None = None  # whose workgroups' tiles follow each other along the axis
    turn: Index | int = 0  # how often it has been used

    @property
    def workgroups(self) -> int:
        return self.cluster.size if self.cluster else 1

    @staticmethod
    def bytes(layout: Layout, axis: str, element_size: int, wave_size: int, workgroups: int = 1) -> int:
        sharers = Sharers(layout, axis, wave_size)
        parts = sharers.waves * workgroups
        size = layout.without(axis).register_count * sharers.groups * parts * element_size
        return (-(-size // WIDEST) + (workgroups > 1)) * WIDEST if parts > 1 else 0


def pairwise(combiner: str, values: Sequence[Value]) -> Value:
    """As a tree, whose steps overlap, and which rounds less than a chain."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return vectors.combine(combiner, pairwise(combiner, values[:half]), pairwise(combiner, values[half:]))


def across_threads(
    kernel: KernelBuilder,
    layout: Layout,
    axis: str,
    combiner: str,
    values: Sequence[Value],
    mailbox: Mailbox | None = None,
) -> list[Value]:
    sharers = Sharers(layout, axis, kernel.target.wave_size)
    values = [_across_lanes(kernel, combiner, value, sharers.distances) for value in values]
    if sharers.waves * (mailbox.workgroups if mailbox else 1) == 1:
        return values
    assert mailbox, "waves can only exchange through LDS"
    return _across_waves(kernel, combiner, values, sharers, mailbox)


def _across_lanes(kernel: KernelBuilder, combiner: str, value: Value, distances: Sequence[int]) -> Value:
    for distance in distances:
        value = vectors.combine(combiner, value, kernel.exchange(value, distance))
    return value


def _across_waves(
    kernel: KernelBuilder, combiner: str, values: Sequence[Value], sharers: Sharers, mailbox: Mailbox
) -> list[Value]:
    group, wave, lane = sharers.numbers(kernel.thread)
    dtype, parts, lanes = mlir.dtype_of(values[0].type), sharers.waves * mailbox.workgroups, 2 ** len(sharers.distances)

    width = math.gcd(len(values), WIDEST // dtype.size)  # so many values travel in one access

    def address(register: int, part: Index) -> Index:
        element = ((register // width * parts + part) * sharers.groups + group) * width + register % width
        return mailbox.start + WIDEST * bool(mailbox.cluster) + element * dtype.size

    def read(place: Index) -> Value:
        return mailbox.lds.read(place, width, dtype) if width > 1 else mailbox.lds.read_scalar(place, values[0].type)

    if (cluster := mailbox.cluster) is None:
        with kernel.builder.when(within(lane, 1)):
            for register in range(0, len(values), width):
                mailbox.lds.write(address(register, wave), vectors.pack(values[register : register + width]))
        kernel.barrier()
    else:
        own, barrier = cluster.rank * sharers.waves + wave, mailbox.lds.start + mailbox.start
        for first in range(0, cluster.size, lanes):  # each lane writes to one workgroup of the cluster
            with kernel.builder.when(within(first + lane, cluster.size)):
                for register, value in enumerate(values):
                    cluster.send(first + lane, mailbox.lds.start + address(register, own), value, barrier)
        cluster.receive(len(values) * parts * sharers.groups * dtype.size, barrier, index(mailbox.turn))

    readers = math.gcd(parts, lanes) if parts > _FEW_WAVES else 1
    totals = []
    for register in range(0, len(values), width):
        total = pairwise(
            combiner, [read(address(register, lane % readers + first)) for first in range(0, parts, readers)]
        )
        totals += vectors.items(total) if width > 1 else [total]
    return [_across_lanes(kernel, combiner, x, sharers.distances[: readers.bit_length() - 1]) for x in totals]
