"""The schedules that a stage considers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.kernels.plan import fitting
from ck_mlir.pipelines.tiled.kernels.rows.cost import Cost, Estimate, Model, model_of
from ck_mlir.pipelines.tiled.kernels.rows.geometry import Geometry
from ck_mlir.pipelines.tiled.kernels.rows.stage import COLUMN, ROW, Stage, Total
from ck_mlir.pipelines.tiled.kernels.rows.traffic import Traffic
from ck_mlir.targets import MAX_THREADS, SIMDS, Target

_THREADS = 256
_WAVES_PER_ROW = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32)
_MOST_HELD = 64  # elements per thread
_USUAL_HELD = 32  # where a workgroup has several rows, or loads several tensors
_WINDOW = 16  # a row up to this long, such as a pooling window, is always held whole
_UNNOTICED = 300  # cycles by which a schedule with less code may be slower
_MOST_LOADS = 20  # of a thread, for one block


class _Shape(NamedTuple):
    rows: int  # of a block
    across: int  # threads that share each row
    threads: int
    run: int  # columns that a thread loads at once

    @property
    def columns(self) -> int:
        """Of the least block, in which each thread has one run of each of its rows."""
        return self.across * self.run

    @property
    def elements(self) -> int:
        """Of a thread, in that block."""
        return self.rows * self.columns // self.threads


class Chooser:
    """For one stage, at typical sizes. `riders` are the column totals that it could take on."""

    def __init__(self, stage: Stage, target: Target, sizes: Mapping[str, int], riders: Sequence[Total] = ()) -> None:
        self.stage, self._target, self._sizes, self._riders = stage, target, sizes, riders
        self.traffic = Traffic(stage, may_cut=not riders)  # a column total needs each column to stay with one thread
        self._rows, self._columns = (max(x.evaluate(sizes), 1) for x in (stage.rows, self.traffic.spans[0].columns))
        self._has_few_rows = self._rows < target.compute_units
        # Many narrow loads take long to compile. With run-time columns, one variant has nothing but single ones.
        self._most_loaded = _MOST_LOADS * self.traffic.width // max(len(self.traffic.loads), 1)
        most = _MOST_HELD if stage.columns.is_constant else _MOST_HELD // 2
        self._held = min(most, max(self._most_loaded, _MOST_LOADS))
        self._cost = Cost(stage, self.traffic, target, sizes, len(riders))

    def geometry(self, schedule: Schedule) -> Geometry:
        return Geometry(self.stage, self.traffic, self._target, schedule, len(self._riders) * (schedule.stages == 2))

    def estimate(self, geometry: Geometry, model: Model | None = None) -> Estimate:
        return self._cost(geometry, self.takes_riders(geometry), model or model_of(self._target.family))

    def cost(self, geometry: Geometry) -> tuple[float, float]:
        """Those that may run out of registers come last."""
        return geometry.registers > geometry.register_limit, self.estimate(geometry).cycles

    def best(self, given: Schedule) -> Geometry:
        """Of those that are about as fast as any, the one with the least code."""
        costs = {x: self.cost(x) for x in fitting(self.candidates(given), lambda schedule: [self.geometry(schedule)])}
        spills, cycles = min(costs.values())
        good = (x for x, cost in costs.items() if cost <= (spills, cycles + _UNNOTICED))
        return min(good, key=lambda x: (x.layout.register_count * min(x.steps.high, 2), costs[x]))

    def candidates(self, given: Schedule) -> list[Schedule]:
        """With the fields that are given."""
        return [given] if given.block else list(dict.fromkeys(self._with_blocks(given)))

    def _with_blocks(self, given: Schedule) -> Iterator[Schedule]:
        threads = given.waves and math.prod(given.waves) * self._target.wave_size
        shapes = self._down_columns(threads) if self.traffic.axis == ROW else self._along_rows(threads)
        for shape in shapes:
            waves = given.waves or (shape.threads // self._target.wave_size, 1)
            for parts in [given.split_k] if given.split_k else self._parts(shape):
                for columns, stages in self._blocks(shape, parts, given):
                    yield replace(given, block=(shape.rows, columns, 1), waves=waves, split_k=parts, stages=stages)

    def _blocks(self, shape: _Shape, parts: int, given: Schedule) -> Iterator[tuple[int, int | None]]:
        """The columns of a block, and its stages. It holds a part of the row whole if it can, and else takes steps."""
        whole = -(-self._columns // (parts * shape.columns))
        if whole * shape.elements <= self._most_held(shape):
            yield whole * shape.columns, given.stages
            if given.stages is None and self._may_stay(shape, parts):
                yield whole * shape.columns, 2
        elif given != Schedule() or (self._columns > _WINDOW and self._may_step(shape, parts)):
            for runs in sorted({max(count // shape.elements, 1) for count in (self._held // 4, self._held // 2)}):
                yield runs * shape.columns, given.stages

    def _most_held(self, shape: _Shape) -> int:
        if self.stage.passes == 1:  # its elements stay packed, so a window of wide runs fits too
            is_window = self._columns <= _WINDOW and self.traffic.axis == ROW and shape.elements == self.traffic.width
            return max(self._held, min(self._most_loaded, 2 * _MOST_HELD) * is_window)
        if len(self.traffic.loads) > 1:
            return min(self._held, _USUAL_HELD)
        return self._held if shape.rows == 1 else min(self._held, _USUAL_HELD * 3 // 2)

    def _may_stay(self, shape: _Shape, parts: int) -> bool:
        """Whether workgroups may stay and take rows in turn, for column totals or to keep their weights.

        The latter pays only with a good guess at how many workgroups fit, which was measured only on Hopper.
        """
        is_even = shape.threads % (SIMDS * self._target.wave_size) == 0  # or some SIMDs hold up the others
        for_weights = self.stage.passes > 1 and self.traffic.weights and is_even and not self._target.is_amd
        return bool(self._riders or for_weights) and parts.bit_count() == 1  # other clusters do not pack into the chip

    def _may_step(self, shape: _Shape, parts: int) -> bool:
        """Whether it may go along a row in steps. Those fit any length, so only the usual shapes are tried."""
        is_usual = shape.threads.bit_count() == 1 and (parts.bit_count() == 1 or parts > self._target.cluster_size)
        return self.traffic.axis == ROW or (is_usual and self._may_share(shape))

    def _may_share(self, shape: _Shape) -> bool:
        is_wide = shape.across >= _THREADS // (4 if self._has_few_rows else 2)
        is_narrow = shape.across == shape.run == 1
        return self.traffic.axis == ROW or is_narrow or (is_wide and shape.elements == shape.run)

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

    def _parts(self, shape: _Shape) -> list[int]:
        """Among how many workgroups to try splitting a row: a cluster, or a few for each compute unit."""
        if self._columns <= _WINDOW or not self._may_share(shape):
            return [1]
        tiles, units = -(-self._rows // shape.rows), self._target.compute_units
        clusters = range(2, self._target.cluster_size + 1)
        # Down columns, a second launch beats clusters unless the problem is small.
        counts = {1, *(count for count in clusters if self.traffic.axis == COLUMN or count * tiles <= units // 2)}
        counts |= {max(units * each // tiles, self._target.cluster_size + 1) for each in (2, 4, 8)}
        counts.add(min(-(-self._columns // (_USUAL_HELD * shape.columns // self.traffic.width)), 2**12))
        return sorted(count for count in counts if count == 1 or count * shape.columns <= self._columns)

    def takes_riders(self, geometry: Geometry) -> bool:
        """Column totals need workgroups that stay, and hold the whole row."""
        lds_bytes = geometry.lds_bytes + sum(map(geometry.mailbox_bytes, self._riders))
        fits = lds_bytes <= self._target.lds_for_each_of(geometry.resident)
        return bool(self._riders) and geometry.stays and geometry.steps == 1 and fits
