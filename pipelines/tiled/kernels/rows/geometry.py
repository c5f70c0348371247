"""A stage under a schedule: which thread holds which elements, and which workgroup takes which tile."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import replace

from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.graph.nodes import Load
from ck_mlir.pipelines.tiled.kernels.rows.ragged import Span
from ck_mlir.pipelines.tiled.kernels.rows.shelf import LEAST_BYTES
from ck_mlir.pipelines.tiled.kernels.rows.stage import COLUMN, ROW, Stage, Total
from ck_mlir.pipelines.tiled.kernels.rows.traffic import Traffic, size_of
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.pipelines.tiled.lang.reduction import Mailbox
from ck_mlir.symbolic import Index, ceil_div, index, maximum, minimum
from ck_mlir.targets import MAX_THREADS, SIMDS, Target

_MOST_PER_THREAD = 128
_USUAL_THREADS = 256
_HELD_AS_F32 = 32  # elements per thread
_SPARE_REGISTERS = 24  # for addresses and temporaries
_EXTRA_REGISTERS = 14  # for the ends of a ragged row, and for a loop over rows
_MOST_WORKGROUPS = 32  # on one compute unit


class Geometry:
    """`block` is the rows and columns that a workgroup holds at once, and `split_k` workgroups share each row.

    A workgroup goes along its rows in steps. The last step's block stays in registers, and is the only one that can
    overhang. The earlier ones stay on the shelf if they all fit, and are otherwise loaded again in each pass.
    With `stages=2` the workgroups stay, take the rows in turn, load one block ahead, and keep the weights on the shelf.
    They can then also take column totals, of which `riders` says how many there will be.
    """

    def __init__(self, stage: Stage, traffic: Traffic, target: Target, schedule: Schedule, riders: int = 0) -> None:
        assert schedule.block
        self.stage, self.axis, self._target = stage, traffic.axis, target
        self.block, self.parts = dict(zip((ROW, COLUMN), schedule.block, strict=False)), schedule.split_k or 1
        waves, stages = schedule.waves or (_USUAL_THREADS // target.wave_size, 1), schedule.stages or 1
        self.schedule = replace(schedule, pipeline="tiled", waves=waves, stages=stages, split_k=self.parts)
        self.threads, self.stays = math.prod(waves) * target.wave_size, stages == 2
        self.cluster_size = self.parts if stage.totals and self.parts <= target.cluster_size else 1
        if stages > 2 or (self.stays and self.cluster_size < self.parts):
            self._refuse(f"cannot have stages={stages} with split_k={self.parts}", "Use stages=1")
        self.width, self.share, self.layout = self._lay_out(traffic.width, target.wave_size)
        self.spans = traffic.spans if self.width == traffic.width else [Span(stage.columns)]
        self.steps = maximum(ceil_div(self.spans[0].columns, self.parts * self.block[COLUMN]), 1)
        self.row_tiles = maximum(ceil_div(stage.rows, self.block[ROW]), 1)  # no launch may be empty
        # Between passes, many elements are held as they were loaded, and few as f32.
        is_packed = stage.passes > 1 and traffic.words < len(traffic.loads)
        self.repacks = is_packed and self.layout.register_count * len(traffic.loads) > _HELD_AS_F32
        self.registers = self._estimate_registers(traffic, riders)
        self.resident = self._count_resident(riders)
        self.shelved_weights: Sequence[Load] = ()
        self.period = 1  # tiles that are this far apart use the shelved weights as they are
        self.shelves_steps, self.shelf_bytes = False, 0
        self._place_mailboxes()
        if self.stays:
            self._shelve_weights(traffic)
        else:
            self._shelve_steps(traffic)

    def running(self, stage: Stage) -> Geometry:
        """The same threads and workgroups, for a stage that was derived from this one."""
        other = copy.copy(self)
        other.stage = stage
        other.shelf_bytes = 0
        other._place_mailboxes()
        if other.shelf_start + self.shelf_bytes <= self._target.lds_bytes:
            other.shelf_bytes = self.shelf_bytes
        else:  # it has more totals
            other.shelves_steps, other.shelved_weights = False, ()
        return other

    @property
    def needs_merging(self) -> bool:
        """Whether the workgroups of a row cannot exchange their totals, and a later launch must merge those."""
        return bool(self.stage.totals) and self.cluster_size < self.parts

    def first_column(self, part: Index, step: Index) -> Index:
        return step * self.parts * self.block[COLUMN] + part * self.share

    def terms_in(self, part: Index, extent: Index) -> Index:
        """How many terms of a total one part has, outside a cluster. The first also has the ends of a ragged row."""
        body, *ends = (span.length(extent) for span in self.spans)
        length = self.parts * self.share
        own = body // length * self.share + maximum(minimum(body % length - part * self.share, self.share), 0)
        return own + sum(ends) * (1 - minimum(part, 1))

    @property
    def layout_of_ends(self) -> Layout:
        """The same threads for each row, with single columns."""
        layout = Layout()
        for digit in self.layout.threads:
            layout = layout.across_threads(digit.axis, digit.size)
        layout = layout.in_registers(COLUMN, -(-int(self.spans[1].columns) // layout.extent(COLUMN)))
        return layout.in_registers(ROW, self.block[ROW] // layout.extent(ROW))

    @property
    def lds_bytes(self) -> int:
        return self.shelf_start + self.shelf_bytes

    @property
    def grid(self) -> Index:
        return (index(self.workers) if self.stays else self.row_tiles) * self.parts

    @property
    def workers(self) -> int:
        """How many workgroups or clusters stay: what the chip holds at once, even if it cannot pack clusters well."""
        units = self._target.compute_units if self.parts == 1 else self._target.compute_units * 10 // 11
        return max(min(units * self.resident // self.parts, self.row_tiles.high), 1)

    @property
    def register_limit(self) -> int:
        simd, waves = self._target.simd, -(-self.threads // (SIMDS * self._target.wave_size))
        return min(simd.registers // waves, simd.registers_per_wave, 256)

    def _estimate_registers(self, traffic: Traffic, riders: int) -> int:
        held = traffic.words if self.repacks or self.stage.passes == 1 else max(traffic.words, len(traffic.loads))
        held = max(held, self.stage.costly) * (self.stage.passes > 1 or self.steps == 1)
        each = held + traffic.words * ((self.steps != 1) + self.stays) + 1.5 * riders
        per_row = self.layout.without(COLUMN).register_count * len(self.stage.per_row)
        spare = _SPARE_REGISTERS + _EXTRA_REGISTERS * (len(self.spans) - 1 + self.stays)
        return math.ceil(spare + self.layout.register_count * each + per_row)

    def _count_resident(self, riders: int) -> int:
        """How many workgroups a compute unit holds. With riders each has partial totals to store, so few are wanted."""
        simd = self._target.simd
        waves = min(simd.registers // (-(-self.registers // simd.granule) * simd.granule), simd.wave_slots)
        most = MAX_THREADS // self.threads if riders else _MOST_WORKGROUPS
        return min(max(waves * SIMDS * self._target.wave_size // self.threads, 1), most)

    def _lay_out(self, widest: int, wave_size: int) -> tuple[int, int, Layout]:
        """Threads spread over the rows first, and those that remain share each row.

        The parts take turns along a row, each with its share of columns. In a cluster that is one run per thread, so
        that only a thread's last runs need a mask.
        """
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
        if (each := rows * columns // threads) > _MOST_PER_THREAD:
            self._refuse(
                f"gives a thread {each} elements; the limit is {_MOST_PER_THREAD}", "Use a smaller block, or more waves"
            )
        if self.axis == ROW:
            width = rows // runs
            layout = Layout().in_registers(ROW, width).across_threads(ROW, down).across_threads(COLUMN, across)
        else:
            width = math.gcd(columns // across, widest)
            layout = Layout().in_registers(COLUMN, width).across_threads(COLUMN, across).across_threads(ROW, down)
        share = layout.extent(COLUMN) if self.cluster_size > 1 else columns
        strides = {ROW: None, COLUMN: layout.extent(COLUMN) * self.cluster_size}
        for axis in (self.axis, *{ROW, COLUMN} - {self.axis}):
            layout = layout.in_registers(axis, self.block[axis] // layout.extent(axis), strides[axis])
        return width, share, layout

    def _shelve_steps(self, traffic: Traffic) -> None:
        if self.stage.passes > 1 and self.steps.is_constant and self.width == traffic.width and traffic.fits_shelf:
            size = (int(self.steps) - 1) * self.block[ROW] * self.block[COLUMN] * sum(map(size_of, traffic.loads))
            if 0 < size <= self._target.lds_bytes - self.lds_bytes:
                self.shelves_steps, self.shelf_bytes = True, size
                self.resident = min(self.resident, self._target.workgroups_by_lds(self.lds_bytes))

    def _shelve_weights(self, traffic: Traffic) -> None:
        weights, rows = [x for x in traffic.weights if size_of(x) * self.width >= LEAST_BYTES], self.spans[0].period
        size = self.block[ROW] * self.block[COLUMN] * sum(map(size_of, weights))
        if rows and self.steps == 1 and 0 < size <= self._target.lds_for_each_of(self.resident) - self.lds_bytes:
            self.shelved_weights, self.shelf_bytes, self.period = weights, size, rows // math.gcd(rows, self.block[ROW])

    def _place_mailboxes(self) -> None:
        """Workgroups that stay use two sets in turn, so that they need no barrier between one tile and the next."""
        self.mailboxes: dict[Total, int] = {}
        self.shelf_start = self.second_set = 0
        for total in self.stage.totals + self.stage.column_totals:
            self.mailboxes[total] = self.shelf_start if total.axis == ROW else self.second_set
            size = self.mailbox_bytes(total)
            self.second_set += size * (total.axis == COLUMN)
            self.shelf_start += size * (2 if self.stays and total.axis == COLUMN else 1)
        if self.lds_bytes > (limit := self._target.lds_bytes):
            self._refuse(f"needs {self.lds_bytes} bytes of LDS; {self._target} has {limit}", "Use fewer rows")

    def mailbox_bytes(self, total: Total) -> int:
        workgroups = self.cluster_size if total.axis == COLUMN else 1
        return Mailbox.bytes(self.layout, total.axis, size_of(total), self._target.wave_size, workgroups)

    def _refuse(self, fault: str, remedy: str) -> None:
        raise ScheduleError(f"over rows, block={self.schedule.block} on waves={self.schedule.waves} {fault}. {remedy}.")
