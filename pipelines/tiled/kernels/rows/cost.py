"""A model of how long a stage takes. It only ranks schedules, and is never reported as a time."""

from __future__ import annotations

import functools
import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple

from ck_mlir.pipelines.tiled.graph.nodes import Load, walk
from ck_mlir.pipelines.tiled.kernels.plan import Bound
from ck_mlir.pipelines.tiled.kernels.rows.geometry import Geometry
from ck_mlir.pipelines.tiled.kernels.rows.stage import COLUMN, ROW, Stage, is_costly
from ck_mlir.pipelines.tiled.kernels.rows.traffic import Traffic, size_of
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.pipelines.tiled.lang.reduction import Sharers
from ck_mlir.targets import CACHE_LINE, SIMDS, Target

_COSTLY = 8  # instructions in a real function or a division

_WAVE_EXCHANGES = 4  # what passing a total between waves costs, in such steps between lanes
_PARTIAL_BYTES = 8  # a partial total is written and read


class Estimate(NamedTuple):
    cycles: float
    bound: Bound


@dataclass(frozen=True)
class Model:
    """A table in pipelines/schedules/rows.toml. Times are in cycles, and rates are per compute unit."""

    memory_rate: float  # bytes per cycle, when the whole chip is busy
    unit_rate: float  # and what one compute unit can take from L2
    issue_rate: float  # lane instructions per cycle
    line_cost: float  # of each cache line that a wave's access touches
    scatter_loss: float  # how much slower memory is for each further line that a wave's bytes are spread over
    thread_instructions: float  # beside those for its elements
    shift_instructions: float  # for each weight of an element in a ragged row
    exchange_instructions: float  # for each step in which lanes combine a total
    wave_stall: float  # the cycles that a wave waits after an instruction, in which others could issue
    nearest_cache: float  # the bytes of weights at which all their loads go to L2
    load_latency: float
    barrier_latency: float
    cluster_latency: float
    launch_latency: float
    sharpness: float  # the higher, the better one bound hides the others
    # Shares of the time that are lost beyond those bounds:
    lone_loss: float  # by a workgroup that has a compute unit to itself, and loads only between its other work
    weight_loss: float  # for each byte of a column's weights that comes from L2
    stay_loss: float  # by workgroups that stay, and so end unevenly
    cluster_loss: float  # by clusters, and twice if their size is not a power of two
    repack_loss: float  # by holding elements as they were loaded, and twice in ragged rows
    shelf_loss: float  # by going through LDS
    uneven_loss: float  # for the share by which the busiest SIMD has more waves than the average
    padding_loss: float  # for the share of a block that lies beyond the row's end


@functools.cache
def model_of(family: str) -> Model:
    tables = tomllib.loads((resources.files("ck_mlir.pipelines") / "schedules" / "rows.toml").read_text())
    return Model(**tables["hopper"] | tables[family])


class Cost:
    """Of one stage at typical sizes, as a function of its geometry."""

    def __init__(self, stage: Stage, traffic: Traffic, target: Target, sizes: Mapping[str, int], riders: int) -> None:
        self._stage, self._traffic, self._target, self._sizes, self._riders = stage, traffic, target, sizes, riders
        self._rows, self._columns = (max(x.evaluate(sizes), 1) for x in (stage.rows, stage.columns))
        self._loaded, self._stored = (sum(map(size_of, x)) for x in (traffic.loads, traffic.stores))
        shared = (x for x in stage.loads if x not in stage.element_loads and traffic.axis in x.variables)
        self._shared = sum(map(size_of, shared)) * (traffic.axis == COLUMN)  # bytes of weights per column
        nodes = walk(map(traffic.spans[0].node, stage.roots))
        own = [x for x in nodes if not isinstance(x, Load) and (COLUMN in x.variables or stage.columns == 1)]
        self._instructions = sum(_COSTLY if is_costly(x) else 1 for x in own) + len(stage.totals) + 2 * riders
        self._lines, self._sharers = functools.cache(self._count_lines), functools.cache(Sharers)

    def _count_lines(self, lanes: Layout) -> tuple[float, float]:
        """The cache lines that a wave touches for each element of a lane, and how many times it needs to."""
        places, touched, least = lanes.first_threads(self._target.wave_size), 0.0, 0.0
        for access in self._traffic.loads[:2] + self._traffic.stores[:1]:
            origin = {x: 0 if x in (ROW, COLUMN) else self._sizes[x] for x in access.offset.variables}
            lines = {access.offset.evaluate(origin | x) * size_of(access) // CACHE_LINE for x in places}
            touched += len(lines) / self._traffic.lengths[access]
            least += len(places) * size_of(access) / CACHE_LINE
        return touched, max(touched / least, 1) if least else 1

    def __call__(self, geometry: Geometry, has_riders: bool, model: Model) -> Estimate:
        """A blend of how long it would take if only memory, only instructions or only latency held it back."""
        stage, units, parts = self._stage, self._target.compute_units, geometry.parts
        steps, tiles = geometry.steps.evaluate(self._sizes), -(-self._rows // geometry.block[ROW]) * parts
        each, share = -(-tiles // units), self._rows * self._columns / tiles  # tiles of a unit, elements of a tile
        if geometry.stays:
            each = max(each, -(-tiles // (geometry.workers * parts)) * -(-geometry.workers * parts // units))
        together = min(geometry.resident, each)

        weights = self._shared * self._columns * (min(together, parts) / parts if geometry.stays else 1)
        near = max(model.nearest_cache - geometry.shelf_bytes * together, 1)  # which shares its memory with LDS
        far_weights = 0 if geometry.shelved_weights else self._shared * min(weights / near, 1) / geometry.block[ROW]
        streamed = 0 if geometry.shelves_steps else steps - 1  # these steps are read in each pass
        again = (stage.passes - 1) * streamed / steps
        transfer = share * (self._loaded * (1 + again) + self._stored + far_weights) / model.unit_rate
        under_way = units * together * share * (self._loaded + self._stored)
        memory = self._memory_bytes(geometry, again * min(under_way / self._target.l2_bytes, 1), has_riders, model)

        issue, waves = self._issue(geometry, steps, model), self._sharers_of(geometry).waves
        waits = model.barrier_latency * (waves > 1) + model.cluster_latency * (geometry.cluster_size > 1)
        loading = model.load_latency * (1 + streamed * stage.passes) + transfer
        # A wave waits for its own results, so a SIMD needs several to issue at its full rate.
        per_simd = geometry.threads / self._target.wave_size / SIMDS
        working = len(stage.totals) * waits + issue * (1 + model.wave_stall / per_simd)
        alone = max(loading, working) if geometry.stays else loading + working
        bounds = {
            Bound.MEMORY: max(memory / (model.memory_rate * units), each * transfer),
            Bound.INSTRUCTIONS: each * issue,
            Bound.LATENCY: (-(-each // together) + geometry.stays) * alone,
        }

        loss = model.stay_loss if geometry.stays else model.lone_loss / together
        loss += model.padding_loss * (1 - share / (geometry.block[ROW] * geometry.block[COLUMN] * steps))
        loss += model.cluster_loss * min(geometry.cluster_size.bit_count(), 2) * (geometry.cluster_size > 1)
        loss += model.weight_loss * far_weights + model.repack_loss * geometry.repacks * len(geometry.spans)
        loss += model.shelf_loss * geometry.shelves_steps
        loss += model.uneven_loss * (math.ceil(per_simd * together) / (per_simd * together) - 1)
        launches = geometry.needs_merging * (1 + bool(self._stored))
        blend = sum(x**model.sharpness for x in bounds.values()) ** (1 / model.sharpness)
        bound = max(bounds, key=bounds.__getitem__) if 2 * tiles > units else Bound.IDLE
        return Estimate(blend * (1 + loss) + launches * model.launch_latency, bound)

    def _sharers_of(self, geometry: Geometry) -> Sharers:
        return self._sharers(Layout(threads=geometry.layout.threads), COLUMN, self._target.wave_size)

    def _memory_bytes(self, geometry: Geometry, reads_again: float, has_riders: bool, model: Model) -> float:
        reads = 1 + reads_again + bool(geometry.needs_merging and self._stored) + bool(self._riders and not has_riders)
        partial = self._rows * geometry.parts * len(self._stage.totals) * geometry.needs_merging
        partial += geometry.workers * self._columns * self._riders if has_riders else 0
        scatter = 1 + model.scatter_loss * (self._lines(Layout(threads=geometry.layout.threads))[1] - 1)
        return self._rows * self._columns * (self._loaded * reads + self._stored) * scatter + _PARTIAL_BYTES * partial

    def _issue(self, geometry: Geometry, steps: int, model: Model) -> float:
        """The cycles in which a compute unit issues one workgroup's instructions, or serves its accesses."""
        layout, sharers = geometry.layout, self._sharers_of(geometry)
        elements = layout.register_count * steps
        totals = layout.without(COLUMN).register_count * len(self._stage.totals)
        exchanges = len(sharers.distances) + _WAVE_EXCHANGES * (sharers.waves > 1)
        shifts = len(self._traffic.weights) * (len(geometry.spans) > 1 and not geometry.shelved_weights)
        unpacks = len(self._traffic.loads) * (self._stage.passes - 1) * (geometry.repacks or steps > 1)
        instructions = elements * (self._instructions + unpacks + shifts * model.shift_instructions)
        instructions += totals * exchanges * model.exchange_instructions
        instructions += model.thread_instructions * len(geometry.spans) / (1 + geometry.stays)
        lines = elements * self._lines(Layout(threads=layout.threads))[0] / self._target.wave_size
        return geometry.threads * max(instructions / model.issue_rate, lines * model.line_cost)
