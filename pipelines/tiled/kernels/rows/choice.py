"""The schedules that a stage considers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.kernels.plan import fitting
from ck_mlir.pipelines.tiled.kernels.rows.cost import Cost, model_of
from ck_mlir.pipelines.tiled.kernels.rows.geometry import Geometry
from ck_mlir.pipelines.tiled.kernels.rows.stage import ROW, Stage, Total
from ck_mlir.pipelines.tiled.kernels.rows.traffic import Traffic
from ck_mlir.targets import MAX_THREADS, Target

_THREADS = 256
_WAVES_PER_ROW = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32)
_MOST_HELD = 64  # elements per thread
_STREAMED = (16, 32)  # and where a row takes several steps


class Chooser:
    """For one stage, at typical sizes. `riders` are the column totals that it could take on."""

    def __init__(self, stage: Stage, target: Target, sizes: Mapping[str, int], riders: Sequence[Total] = ()) -> None:
        self.stage, self._target, self._sizes, self._riders = stage, target, sizes, riders
        self.traffic = Traffic(stage, may_cut=not riders)  # a column total needs each column to stay with one thread
        self._rows, self._columns = (max(x.evaluate(sizes), 1) for x in (stage.rows, self.traffic.spans[0].columns))
        self.estimate = Cost(stage, self.traffic, target, sizes, len(riders))

    def geometry(self, schedule: Schedule) -> Geometry:
        return Geometry(self.stage, self.traffic, self._target, schedule, len(self._riders) * (schedule.stages == 2))

    def cost(self, geometry: Geometry) -> tuple[float, float]:
        """Those that may run out of registers come last."""
        cycles = self.estimate(geometry, self.takes_riders(geometry), model_of(self._target.family))
        return geometry.registers > geometry.register_limit, cycles

    def best(self, given: Schedule) -> Geometry:
        return min(fitting(self.candidates(given), lambda schedule: [self.geometry(schedule)]), key=self.cost)

    def candidates(self, given: Schedule) -> Iterator[Schedule]:
        """With the fields that are given."""
        if given.block:
            yield given
            return
        threads = given.waves and math.prod(given.waves) * self._target.wave_size
        shapes = self._down_columns(threads) if self.traffic.axis == ROW else self._along_rows(threads)
        # With run-time columns the kernel is compiled again with single loads, which takes long if they are many.
        held = _MOST_HELD if self.stage.columns.is_constant else _MOST_HELD // 2
        # Staying pays only if the guess at how many workgroups fit is right, and that was measured only on Hopper.
        may_stay = given.stages is None and self.stage.passes > 1 and (self._riders or not self._target.is_amd)
        for rows, across, own_threads, unit in shapes:
            waves, per_run = (
                given.waves or (own_threads // self._target.wave_size, 1),
                rows * across * unit // own_threads,
            )
            most = max((held if rows * across == own_threads else _STREAMED[-1]) // per_run, 1)
            streamed = sorted({max(min(count, held // 2) // per_run, 1) for count in _STREAMED})
            may_share = (
                self.traffic.axis == ROW or across in (1, own_threads) or self._rows < self._target.compute_units
            )
            for parts in [given.split_k] if given.split_k else self._parts(rows, across * unit) if may_share else [1]:
                needed = -(-self._columns // (parts * across * unit))
                for runs in [needed] if needed <= most else streamed * may_share:
                    schedule = replace(given, block=(rows, runs * across * unit, 1), waves=waves, split_k=parts)
                    yield schedule
                    if may_stay and runs == needed:
                        yield replace(schedule, stages=2)

    def _along_rows(self, threads: int | None) -> Iterator[tuple[int, int, int, int]]:
        """A block's rows, the threads of a row and of the workgroup, and the columns in a run."""
        wave_size, width = self._target.wave_size, self.traffic.width
        lanes = (1 << bit for bit in range(wave_size.bit_length() - 1))
        for across in (*lanes, *(count * wave_size for count in _WAVES_PER_ROW)):
            own = threads or (across if across > _THREADS // 2 else _THREADS // across * across)
            if own <= MAX_THREADS and own % across == 0 and (across == 1 or across * width < 2 * self._columns):
                for repeats in (1, 2, 4):
                    if repeats == 1 or self._columns * repeats <= _STREAMED[-1] * across:
                        yield own // across * repeats, across, own, width

    def _down_columns(self, threads: int | None) -> Iterator[tuple[int, int, int, int]]:
        width, own = self.traffic.width, threads or _THREADS
        for across in (1 << bit for bit in range(own.bit_length())):
            if across < 2 * self._columns and own % across == 0:
                for repeats in (1, 2, 4, 8):
                    if repeats == 1 or (across == 1 and self._columns * repeats * width <= _STREAMED[-1]):
                        yield own // across * width * repeats, across, own, 1

    def _parts(self, rows: int, least_columns: int) -> list[int]:
        """Clusters, and what gives each compute unit a few workgroups."""
        tiles, units = -(-self._rows // rows), self._target.compute_units
        counts = set(range(1, self._target.cluster_size + 1))
        counts |= {max(units * each // tiles, 1) for each in (2, 4, 8)}
        counts.add(min(-(-self._columns // (_STREAMED[-1] * least_columns // self.traffic.width)), 2**12))
        return sorted(count for count in counts if count == 1 or count * least_columns <= self._columns)

    def takes_riders(self, geometry: Geometry) -> bool:
        """Column totals need workgroups that stay, and hold the whole row."""
        lds_bytes = geometry.lds_bytes + sum(map(geometry.mailbox_bytes, self._riders))
        fits = lds_bytes <= self._target.lds_for_each_of(geometry.resident)
        return bool(self._riders) and geometry.stays and geometry.steps == 1 and fits
