"""The schedules that a stage considers, and a model that ranks them. It is never reported as a time."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.kernels.plan import fitting
from ck_mlir.pipelines.tiled.kernels.rows.geometry import Geometry, Traffic, size_of
from ck_mlir.pipelines.tiled.kernels.rows.stage import COLUMN, ROW, Stage
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.pipelines.tiled.lang.reduction import Sharers
from ck_mlir.pipelines.tiled.lang.view import access_length
from ck_mlir.targets import CACHE_LINE, MAX_THREADS, SIMDS, Target

_THREADS = 256
_WAVES_PER_ROW = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32)
_MOST_HELD = 64  # elements per thread
_STREAMED = (16, 32)  # and where a row takes several steps
_MOST_WORKGROUPS = 32  # on one compute unit


@dataclass(frozen=True)
class Model:
    """Times are in cycles, and rates are per compute unit."""

    bytes_per_cycle: float = 13  # of memory, when the whole chip is busy
    peak_bytes_per_cycle: float = 45  # what one compute unit can take
    load_latency: float = 1200
    exchange_latency: float = 30  # between two lanes
    barrier_latency: float = 100
    cluster_latency: float = 1000
    launch_latency: float = 4000
    instructions_per_element: float = 4  # in one pass
    instructions_per_thread: float = 40


MODEL = Model()


class Chooser:
    """For one stage, at typical sizes. `riders` is how many column totals it could take on."""

    def __init__(self, stage: Stage, target: Target, sizes: Mapping[str, int], riders: int = 0) -> None:
        self.stage, self.traffic, self._target, self._sizes, self._riders = stage, Traffic(stage), target, sizes, riders
        self._rows, self._columns = (max(x.evaluate(sizes), 1) for x in (stage.rows, stage.columns))
        self._passes = max(len(stage.levels) + bool(stage.element_stores), 1)
        self._lines = functools.cache(self._count_lines)

    def geometry(self, schedule: Schedule) -> Geometry:
        return Geometry(self.stage, self.traffic, self._target, schedule)

    def best(self, given: Schedule) -> Geometry:
        return min(fitting(self.candidates(given), lambda schedule: [self.geometry(schedule)]), key=self.cost)

    def candidates(self, given: Schedule) -> Iterator[Schedule]:
        """With the fields that are given."""
        if given.block:
            yield given
            return
        threads = given.waves and math.prod(given.waves) * self._target.wave_size
        shapes = self._down_columns(threads) if self.traffic.axis == ROW else self._along_rows(threads)
        for rows, across, own_threads, unit in shapes:
            waves = given.waves or (own_threads // self._target.wave_size, 1)
            most = max(_MOST_HELD * own_threads // (rows * across * unit), 1)
            streamed = {max(count * most // _MOST_HELD, 1) for count in _STREAMED}
            for parts in [given.split_k] if given.split_k else self._parts(rows, across * unit):
                needed = -(-self._columns // (parts * across * unit))
                for runs in [needed] if needed <= most else sorted(streamed):
                    yield replace(given, block=(rows, runs * across * unit, 1), waves=waves, split_k=parts)

    def _along_rows(self, threads: int | None) -> Iterator[tuple[int, int, int, int]]:
        """A block's rows, the threads of a row and of the workgroup, and the columns in a run."""
        wave_size, width = self._target.wave_size, self.traffic.width
        lanes = (1 << bit for bit in range(wave_size.bit_length() - 1))
        for across in (*lanes, *(count * wave_size for count in _WAVES_PER_ROW)):
            own = threads or max(_THREADS // across, 1) * across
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
        counts = {1, *(1 << bit for bit in range(self._target.cluster_size.bit_length()))}
        counts |= {-(-units * each // tiles) for each in (1, 4, 8)}
        counts.add(min(-(-self._columns // (_STREAMED[-1] * least_columns // self.traffic.width)), 2**12))
        return sorted(count for count in counts if count == 1 or count * least_columns <= self._columns)

    def takes_riders(self, geometry: Geometry) -> bool:
        """Column totals need the whole row in registers, and only pay if each worker gets several tiles."""
        if not self._riders or geometry.steps != 1 or geometry.needs_merging:
            return False
        return self._registers(geometry, self._riders) <= self._register_limit(geometry) and self.workers(geometry) > 0

    def workers(self, geometry: Geometry) -> int:
        resident = self._resident(geometry, self._registers(geometry, self._riders))
        filling = self._target.compute_units * min(resident, 1024 // geometry.threads) // geometry.parts
        return filling if geometry.row_tiles.evaluate(self._sizes) >= 4 * filling else 0

    def _registers(self, geometry: Geometry, riders: int = 0) -> int:
        """An estimate. What is held for a later pass is held as f32, or wider."""
        elements, loads = geometry.layout.register_count, self.traffic.loads
        in_flight = sum(max(size_of(x) / 4, 1 / access_length(x, geometry.axis, geometry.width)) for x in loads)
        held = sum(max(size_of(x) / 4, 1) for x in loads) if self._passes > 1 else in_flight
        further = in_flight * (geometry.steps != 1 or riders > 0) + riders
        per_row = geometry.layout.without(COLUMN).register_count * len(self.stage.totals)
        return math.ceil(24 + elements * (held + further) + per_row)

    def _register_limit(self, geometry: Geometry) -> int:
        simd, waves = self._target.simd, -(-geometry.threads // (SIMDS * self._target.wave_size))
        return min(simd.registers // waves, simd.registers_per_wave, 256)

    def _resident(self, geometry: Geometry, registers: int) -> int:
        simd = self._target.simd
        waves = min(simd.registers // (-(-registers // simd.granule) * simd.granule), simd.wave_slots)
        return min(max(waves * SIMDS * self._target.wave_size // geometry.threads, 1), _MOST_WORKGROUPS)

    def _count_lines(self, lanes: Layout, width: int) -> float:
        """How many cache lines a wave touches for each element of a lane."""
        sizes = collections.ChainMap(dict.fromkeys((ROW, COLUMN), 0), self._sizes)  # type: ignore[arg-type]
        places = [{axis: int(x) for axis, x in lanes.at(lane).items()} for lane in range(self._target.wave_size)]
        return sum(
            len({x.offset.evaluate(sizes.new_child(place)) * size_of(x) // CACHE_LINE for place in places})
            / access_length(x, self.traffic.axis, width)
            for x in self.traffic.loads[:2] + self.traffic.stores[:1]
        )

    def cost(self, geometry: Geometry) -> tuple[float, float]:
        """Whether it may run out of registers, and the longest of three bounds: memory, instructions and latency."""
        model, target, units = MODEL, self._target, self._target.compute_units
        riders = self._riders * self.takes_riders(geometry)
        registers, layout = self._registers(geometry, riders), geometry.layout
        resident, steps = self._resident(geometry, registers), geometry.steps.evaluate(self._sizes)
        workgroups = -(-self._rows // geometry.block[ROW]) * geometry.parts
        each = -(-workgroups // units)
        loaded, stored = (sum(map(size_of, accesses)) for accesses in (self.traffic.loads, self.traffic.stores))
        elements, tile = self._rows * self._columns, geometry.block[ROW] * geometry.block[COLUMN]

        # Further steps are read again in each pass, from L2 if all that is under way fits there.
        under_way = min(workgroups, units * resident) * tile * (steps - 1) * (loaded + stored)
        again = (self._passes - 1) * (steps - 1) / steps * min(max(under_way / target.l2_bytes, 0.1), 1)
        moved, launches = elements * (loaded * (1 + again) + stored), 0
        if geometry.needs_merging:
            moved += elements * loaded * bool(stored) + 8 * self._rows * geometry.parts * len(self.stage.totals)
            launches = 1 + bool(stored)
        if self._riders and not riders:
            moved += elements * loaded
        memory = moved / (model.bytes_per_cycle * units)

        sharers = Sharers(layout, COLUMN, target.wave_size)
        exchanges = len(self.stage.totals) * len(sharers.distances) * (1 + (sharers.waves > 1))
        per_thread = layout.register_count * steps
        instructions = per_thread * self._passes * model.instructions_per_element + model.instructions_per_thread
        instructions += 4 * exchanges * layout.without(COLUMN).register_count
        lines = per_thread * self._lines(Layout(threads=layout.threads), geometry.width)
        issue = each * geometry.threads / target.wave_size * max(instructions / SIMDS, lines)

        waits = model.barrier_latency * (sharers.waves > 1) + model.cluster_latency * (geometry.cluster_size > 1)
        alone = model.load_latency * (1 + (steps - 1) * self._passes) + model.exchange_latency * exchanges
        alone += len(self.stage.totals) * waits + tile * steps * (loaded + stored) / model.peak_bytes_per_cycle
        latency = -(-each // resident) * alone
        cycles = (memory**4 + issue**4 + latency**4) ** 0.25 + launches * model.launch_latency
        return registers > self._register_limit(geometry), cycles
