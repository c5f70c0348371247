"""The schedules that a stage considers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.kernels.plan import fitting
from ck_mlir.pipelines.tiled.kernels.rows.cost import Cost, model_of
from ck_mlir.pipelines.tiled.kernels.rows.geometry import Geometry
from ck_mlir.pipelines.tiled.kernels.rows.stage import COLUMN, ROW, Stage, Total
from ck_mlir.pipelines.tiled.kernels.rows.traffic import Traffic
from ck_mlir.targets import MAX_THREADS, Target

_THREADS = 256
_WAVES_PER_ROW = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32)
_MOST_HELD = 64  # elements per thread
_USUAL_HELD = 32  # where a workgroup has several rows, or loads several tensors
_WINDOW = 16  # a row up to this long, such as a pooling window, is always held whole
_MOST_LOADS = 20  # of a thread, for one block


class _Shape(NamedTuple):
    rows: int  # of a block
    across: int  # threads that share each row
    threads: int
    run: int  # columns that a thread loads at once


class Chooser:
    """For one stage, at typical sizes. `riders` are the column totals that it could take on."""

    def __init__(self, stage: Stage, target: Target, sizes: Mapping[str, int], riders: Sequence[Total] = ()) -> None:
        self.stage, self._target, self._sizes, self._riders = stage, target, sizes, riders
        self.traffic = Traffic(stage, may_cut=not riders)  # a column total needs each column to stay with one thread
        self._rows, self._columns = (max(x.evaluate(sizes), 1) for x in (stage.rows, self.traffic.spans[0].columns))
        self._has_few_rows = self._rows < target.compute_units
        # Many narrow loads take long to compile. With run-time columns, one variant has nothing but single ones.
        most_loads = _MOST_LOADS * self.traffic.width // max(len(self.traffic.loads), 1)
        self._held = min(_MOST_HELD if stage.columns.is_constant else _MOST_HELD // 2, max(most_loads, _MOST_LOADS))
        self.estimate = Cost(stage, self.traffic, target, sizes, len(riders))

    def geometry(self, schedule: Schedule) -> Geometry:
        return Geometry(self.stage, self.traffic, self._target, schedule, len(self._riders) * (schedule.stages == 2))

    def cost(self, geometry: Geometry) -> tuple[float, float]:
        """Those that may run out of registers come last."""
        cycles = self.estimate(geometry, self.takes_riders(geometry), model_of(self._target.family)).cycles
        return geometry.registers > geometry.register_limit, cycles

    def best(self, given: Schedule) -> Geometry:
        return min(fitting(self.candidates(given), lambda schedule: [self.geometry(schedule)]), key=self.cost)

    def candidates(self, given: Schedule) -> Iterator[Schedule]:
        """With the fields that are given."""
        if given.block:
            yield given
            return
        threads = given.waves and math.prod(given.waves) * self._target.wave_size
        # Staying keeps weights in the nearest cache. It needs a good guess at how many workgroups fit, which was
        # measured only on Hopper.
        has_weights = self.stage.passes > 1 and any(ROW not in x.variables for x in self.stage.loads)
        may_stay = given.stages is None and (self._riders or (has_weights and not self._target.is_amd))
        is_long = self._columns > _WINDOW or given != Schedule()
        for shape in self._down_columns(threads) if self.traffic.axis == ROW else self._along_rows(threads):
            waves, least = given.waves or (shape.threads // self._target.wave_size, 1), shape.across * shape.run
            per_run = shape.rows * least // shape.threads  # elements of a thread
            is_plain = self.stage.passes == 1 or (shape.rows == 1 and len(self.traffic.loads) <= 1)
            most = self._held if is_plain else min(self._held, _USUAL_HELD)
            streamed = sorted({max(count // per_run, 1) for count in (self._held // 4, self._held // 2)})
            shares = self.traffic.axis == ROW or shape.across in (1, shape.threads) or self._has_few_rows
            for parts in [given.split_k] if given.split_k else self._parts(shape.rows, least) if shares else [1]:
                needed = -(-self._columns // (parts * least))
                fits = needed * per_run <= most
                for runs in [needed] if fits else streamed * (shares and is_long):
                    schedule = replace(given, block=(shape.rows, runs * least, 1), waves=waves, split_k=parts)
                    yield schedule
                    if may_stay and fits and parts.bit_count() == 1:  # other clusters do not pack into the chip
                        yield replace(schedule, stages=2)

    def _along_rows(self, threads: int | None) -> Iterator[_Shape]:
        wave_size, width = self._target.wave_size, self.traffic.width
        lanes = (1 << bit for bit in range(wave_size.bit_length() - 1))
        sharing = (*lanes, *(count * wave_size for count in _WAVES_PER_ROW))
        for across in sharing if self._columns > _WINDOW or width > 1 else (1,):
            own = threads or (across if across >= _THREADS // 2 else _THREADS // across * across)
            if own <= MAX_THREADS and own % across == 0 and (across == 1 or across * width < 2 * self._columns):
                for repeats in (1, 2, 4):
                    if repeats == 1 or self._columns * repeats <= _USUAL_HELD * across:
                        yield _Shape(own // across * repeats, across, own, width)

    def _down_columns(self, threads: int | None) -> Iterator[_Shape]:
        width, own = self.traffic.width, threads or _THREADS
        for across in (1 << bit for bit in range(own.bit_length())):
            if across < 2 * self._columns and own % across == 0:
                for repeats in (1, 2, 4, 8):
                    if repeats == 1 or (across == 1 and self._columns * repeats * width <= _USUAL_HELD):
                        yield _Shape(own // across * width * repeats, across, own, 1)

    def _parts(self, rows: int, least_columns: int) -> list[int]:
        """Clusters, and what gives each compute unit a few workgroups."""
        tiles, units = -(-self._rows // rows), self._target.compute_units
        clusters = range(2, self._target.cluster_size + 1)
        # Down columns, a second launch beats clusters unless the problem is small.
        counts = {1, *(count for count in clusters if self.traffic.axis == COLUMN or count * tiles <= units // 2)}
        counts |= {max(units * each // tiles, self._target.cluster_size + 1) for each in (2, 4, 8)}
        counts.add(min(-(-self._columns // (_USUAL_HELD * least_columns // self.traffic.width)), 2**12))
        return sorted(count for count in counts if count == 1 or count * least_columns <= self._columns)

    def takes_riders(self, geometry: Geometry) -> bool:
        """Column totals need workgroups that stay, and hold the whole row."""
        lds_bytes = geometry.lds_bytes + sum(map(geometry.mailbox_bytes, self._riders))
        fits = lds_bytes <= self._target.lds_for_each_of(geometry.resident)
        return bool(self._riders) and geometry.stays and geometry.steps == 1 and fits
