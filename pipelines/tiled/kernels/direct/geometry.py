"""How a schedule shares a convolution's loops among registers, threads, steps and workgroups."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, lru_cache

from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.kernels.direct.match import Convolution
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.pipelines.tiled.lang.reduction import Mailbox
from ck_mlir.symbolic import Index, ceil_div, product
from ck_mlir.targets import MAX_THREADS, Target

CHANNEL, POSITION = "_channel", "_position"  # the two ways in which a workgroup's threads differ
_MOST_TAPS, _MOST_INPUTS = 9, 8  # that a step takes along one loop
_MOST_SUMS, MOST_PRODUCTS = 128, 2400  # of a thread, the latter in one step
_REMEDY = "Try per_thread=(1, 4, 4), and leave out block and waves."


class Geometry:
    """A thread holds a patch: a few consecutive values of each loop. It keeps its sums, and steps through the rest.

    `per_thread` is the patch's rows, columns and output channels. `block` is a workgroup's positions and output
    channels, and the rows of the filter that a step takes. Where positions are summed, threads and `split_k`
    workgroups share them.
    """

    def __init__(self, problem: Convolution, target: Target, schedule: Schedule) -> None:
        assert schedule.per_thread and schedule.block and schedule.waves
        self.problem, self.target, self.schedule = problem, target, schedule
        (rows, columns, channels), block = schedule.per_thread, schedule.block
        self.threads = math.prod(schedule.waves) * target.wave_size
        self.held = patch_of(problem, schedule.per_thread, block[2])
        self.across = {POSITION: block[0] // (rows * columns), CHANNEL: block[1] // channels}
        self.parts = (schedule.split_k or 1) if problem.sums_positions else 1
        self._check()

    def _check(self) -> None:
        schedule, sharing, across = self.schedule, math.prod(self.across.values()), self.across
        assert schedule.block and schedule.per_thread
        rows, columns, channels = schedule.per_thread
        if schedule.block[0] % (rows * columns) or schedule.block[1] % channels or sharing > self.threads:
            raise ScheduleError(
                f"block={schedule.block} must be whole patches of per_thread={schedule.per_thread}, and no more of "
                f"them than the {self.threads} threads of waves={schedule.waves}. {_REMEDY}"
            )
        if self.problem.sums_positions and (sharing != self.threads or sharing.bit_count() > 1):
            raise ScheduleError(
                f"threads add up a filter's gradient in pairs, so the block's {across[POSITION]} x {across[CHANNEL]} "
                f"patches must be its {self.threads} threads, and a power of two. {_REMEDY}"
            )
        for need, limit, what in (
            (self.threads, MAX_THREADS, "threads"),
            (self.volume(self.problem.kept), _MOST_SUMS, "sums in each thread"),
            (self.volume(self.held), MOST_PRODUCTS, "products in each step of a thread"),
            (self.lds_bytes, self.target.lds_bytes, "bytes of LDS"),
        ):
            if need > limit:
                raise ScheduleError(f"{schedule} needs {need} {what}; the limit is {limit}. {_REMEDY}")

    def volume(self, loops: Iterable[str]) -> int:
        return math.prod(self.held[loop] for loop in loops)

    def patches(self, loop: str) -> Index:
        return _patches(self.problem.extents[loop], self.held[loop], self.problem)

    def count(self, loops: Iterable[str]) -> Index:
        return product(map(self.patches, loops))

    @property
    def channel_blocks(self) -> int:
        return -(-int(self.count(self.problem.channel_loops)) // self.across[CHANNEL])

    @property
    def position_blocks(self) -> Index:
        if self.problem.sums_positions:
            return product([self.parts])
        return ceil_div(self.count(self.problem.positions), self.across[POSITION])

    @property
    def grid(self) -> Index:
        return self.position_blocks * self.channel_blocks

    @cached_property
    def thread_layout(self) -> Layout:
        """Of patches. Threads beyond it have none."""
        first, second = (CHANNEL, POSITION) if self.problem.is_channels_last else (POSITION, CHANNEL)
        return Layout().across_threads(first, self.across[first]).across_threads(second, self.across[second])

    @cached_property
    def sum_layout(self) -> Layout:
        layout = Layout()
        for loop in self.problem.sum_loops:
            layout = layout.in_registers(loop, self.held[loop])
        return layout

    @property
    def shared_layout(self) -> Layout:
        """Of the sums, with the threads that each have a part of them."""
        return replace(self.sum_layout, threads=self.thread_layout.threads)

    @property
    def sum_size(self) -> int:
        return int(self.problem.total.type.width) // 8

    @cached_property
    def filter_loops(self) -> list[str]:
        """Those of a step's part of the filter, in the order in which it is used."""
        problem = self.problem
        loops = (*problem.sum_loops, *(x for x in (*problem.taps, *problem.inputs) if x in problem.over))
        return [loop for loop in loops if loop in problem.factors[1].variables]

    @property
    def filter_bytes(self) -> int:
        """Of one thread's part in one step."""
        return -(-self.volume(self.filter_loops) * self.sum_size // WIDEST) * WIDEST

    @cached_property
    def lds_bytes(self) -> int:
        if self.problem.has_filter:
            return self.filter_bytes * self.across[CHANNEL] * int(self.count(self.problem.stepped))
        if self.problem.sums_positions:
            return Mailbox.bytes(self.shared_layout, POSITION, self.sum_size, self.target.wave_size)
        return 0


@lru_cache(1024)
def _patches(extent: Index, held: int, problem: Convolution) -> Index:
    """Every candidate schedule asks again. `problem` tells equal extents apart whose sizes have other bounds."""
    return ceil_div(extent, held)


def patch_of(problem: Convolution, per_thread: tuple[int, int, int], filter_rows: int) -> dict[str, int]:
    """How many consecutive values of each loop a thread holds."""
    (rows, columns, channels), extents = per_thread, problem.extents
    held = dict.fromkeys(extents, 1)

    def hold(loop: str, most: int) -> int:
        held[loop] = min(most, extents[loop].high)
        return held[loop]

    for loop, count in zip(problem.positions, (columns, rows), strict=False):
        hold(loop, count)
    for loop in problem.outputs:
        channels //= hold(loop, channels)
    for loop, most in zip(problem.taps, (_MOST_TAPS, filter_rows), strict=False):
        hold(loop, _even_share(int(extents[loop]), most))
    for loop in problem.inputs[:1]:
        hold(loop, _even_share(int(extents[loop]), _MOST_INPUTS))
    return held


def _even_share(extent: int, most: int) -> int:
    return -(-extent // -(-extent // most))
