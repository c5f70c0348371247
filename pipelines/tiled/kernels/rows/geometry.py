"""A stage under a schedule: which thread holds which elements, and which workgroup takes which tile."""

from __future__ import annotations

import math
from dataclasses import replace

from ck_mlir import mlir
from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.graph.loops import nominal_stride
from ck_mlir.pipelines.tiled.graph.nodes import Load
from ck_mlir.pipelines.tiled.kernels.rows.stage import COLUMN, ROW, Stage, Total
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.pipelines.tiled.lang.reduction import Mailbox
from ck_mlir.pipelines.tiled.lang.view import access_length
from ck_mlir.symbolic import Index, ceil_div, index, maximum
from ck_mlir.targets import MAX_THREADS, Target

MOST_PER_THREAD = 128
_USUAL_THREADS = 256


class Traffic:
    """The accesses that a stage makes for each element, and the axis along which neighbouring lanes should lie."""

    def __init__(self, stage: Stage) -> None:
        stores = stage.element_stores or (stage.stores if stage.columns == 1 else ())
        self.stores = [Load(x.value.type, x.tensor, (), x.offset, x.mask) for x in stores]
        self.loads = stage.element_loads
        leading = self.loads or self.stores
        strides = {x: abs(nominal_stride(leading[0].offset, x)) if leading else 0 for x in (COLUMN, ROW)}
        self.axis = ROW if stage.columns == 1 else min(strides, key=lambda axis: strides[axis] or math.inf)
        # Where types differ, the narrowest gets full accesses, as long as the widest takes no more than two.
        widest = 2 * WIDEST // max(map(size_of, self.loads + self.stores), default=WIDEST)
        self.width = min(max((access_length(x, self.axis) for x in leading), default=1), widest)


class Geometry:
    """`block` is the rows and columns that a workgroup holds at once, and `split_k` workgroups share each row.

    The first block of its columns stays in registers. Any further ones are loaded again in each pass.
    With `workers`, so many workgroups or clusters stay and take the rows in turn.
    """

    def __init__(self, stage: Stage, traffic: Traffic, target: Target, schedule: Schedule, workers: int = 0) -> None:
        assert schedule.block
        self.stage, self.axis, self.workers = stage, traffic.axis, workers
        self.block, self.parts = dict(zip((ROW, COLUMN), schedule.block, strict=False)), schedule.split_k or 1
        waves = schedule.waves or (_USUAL_THREADS // target.wave_size, 1)
        self.schedule = replace(schedule, pipeline="tiled", waves=waves, split_k=self.parts)
        self.threads = math.prod(waves) * target.wave_size
        self.width, self.layout = self._lay_out(traffic.width, target.wave_size)
        self.steps = maximum(ceil_div(stage.columns, self.parts * self.block[COLUMN]), 1)
        self.row_tiles = ceil_div(stage.rows, self.block[ROW])
        self.cluster_size = self.parts if stage.totals and self.parts <= target.cluster_size else 1
        self.mailboxes: dict[Total, int] = {}
        self.lds_bytes = 0
        for total in stage.totals:
            self._add_mailbox(total, target.wave_size, self.cluster_size)
        # Workers use two sets of mailboxes in turn, so that they need no barrier between one tile and the next.
        self.second_set = self.lds_bytes
        self.lds_bytes *= 2 if workers else 1
        for total in stage.column_totals:
            self._add_mailbox(total, target.wave_size, 1)
        if self.lds_bytes > target.lds_bytes:
            self._refuse(f"needs {self.lds_bytes} bytes of LDS; {target} has {target.lds_bytes}", "Use fewer rows")

    @property
    def needs_merging(self) -> bool:
        """Whether the workgroups of a row cannot exchange their totals, and a later launch must merge those."""
        return bool(self.stage.totals) and self.cluster_size < self.parts

    @property
    def part_length(self) -> Index:
        return self.steps * self.block[COLUMN]

    @property
    def grid(self) -> Index:
        return (index(self.workers) if self.workers else self.row_tiles) * self.parts

    def _lay_out(self, widest: int, wave_size: int) -> tuple[int, Layout]:
        """Threads spread over the rows first, and those that remain share each row."""
        rows, columns, threads = self.block[ROW], self.block[COLUMN], self.threads
        assert self.schedule.block
        if self.schedule.block[2] != 1:
            self._refuse("multiplies no matrices, so its K must be 1", f"Try block={(rows, columns, 1)}")
        if threads > MAX_THREADS:
            self._refuse(f"has {threads} threads; the limit is {MAX_THREADS}", "Use fewer waves")
        runs = rows // math.gcd(rows, widest) if self.axis == ROW else rows
        down = min(runs, threads)
        across = threads // down
        lanes = down if self.axis == ROW else across
        if threads % down or runs % down or columns % across or (lanes % wave_size and wave_size % lanes):
            self._refuse(
                f"cannot be dealt out evenly to {threads} threads",
                f"Use powers of two, and a block of at least {threads * (widest if self.axis == ROW else 1)} elements",
            )
        if (each := rows * columns // threads) > MOST_PER_THREAD:
            self._refuse(
                f"gives a thread {each} elements; the limit is {MOST_PER_THREAD}", "Use a smaller block, or more waves"
            )
        if self.axis == ROW:
            width = rows // runs
            layout = Layout().in_registers(ROW, width).across_threads(ROW, down).across_threads(COLUMN, across)
        else:
            width = math.gcd(columns // across, widest)
            layout = Layout().in_registers(COLUMN, width).across_threads(COLUMN, across).across_threads(ROW, down)
        for axis in (self.axis, *{ROW, COLUMN} - {self.axis}):
            layout = layout.in_registers(axis, self.block[axis] // layout.extent(axis))
        return width, layout

    def _add_mailbox(self, total: Total, wave_size: int, workgroups: int) -> None:
        self.mailboxes[total] = self.lds_bytes
        self.lds_bytes += Mailbox.bytes(self.layout, total.axis, mlir.dtype_of(total.type), wave_size, workgroups)

    def _refuse(self, fault: str, remedy: str) -> None:
        raise ScheduleError(f"over rows, block={self.schedule.block} on waves={self.schedule.waves} {fault}. {remedy}.")


def size_of(access: Load) -> int:
    return mlir.dtype_of(access.type).size
