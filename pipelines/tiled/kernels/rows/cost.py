"""A model of how long a stage takes. It only ranks schedules, and is never reported as a time."""

from __future__ import annotations

import collections
import functools
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources

from ck_mlir.pipelines.tiled.graph.nodes import Load, walk
from ck_mlir.pipelines.tiled.kernels.rows.geometry import Geometry
from ck_mlir.pipelines.tiled.kernels.rows.stage import COLUMN, ROW, Stage, is_costly
from ck_mlir.pipelines.tiled.kernels.rows.traffic import Traffic, size_of
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.pipelines.tiled.lang.reduction import Sharers
from ck_mlir.targets import CACHE_LINE, Target

_COSTLY = 8  # instructions in a real function or a division


@dataclass(frozen=True)
class Model:
    """A table in pipelines/schedules/rows.toml. Times are in cycles, and rates are per compute unit."""

    memory_rate: float  # bytes per cycle, when the whole chip is busy
    unit_rate: float  # and what one compute unit can take from L2
    issue_rate: float  # lane instructions per cycle
    line_cost: float  # of each cache line that a wave's access touches
    scatter_loss: float  # how much slower memory is for each further line that a wave's bytes are spread over
    thread_instructions: float  # beside those for its elements
    total_instructions: float  # for each total that a thread has a part in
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
        sizes = collections.ChainMap(dict.fromkeys((ROW, COLUMN), 0), self._sizes)  # type: ignore[arg-type]
        places = lanes.first_threads(self._target.wave_size)
        touched = least = 0.0
        for access in self._traffic.loads[:2] + self._traffic.stores[:1]:
            lines = {access.offset.evaluate(sizes.new_child(x)) * size_of(access) // CACHE_LINE for x in places}
            touched += len(lines) / self._traffic.lengths[access]
            least += len(places) * size_of(access) / CACHE_LINE
        return touched, max(touched / least, 1) if least else 1

    def __call__(self, geometry: Geometry, has_riders: bool, model: Model) -> float:
        """A blend of how long it would take if only memory, only instructions or only latency held it back."""
        stage, target, layout, parts = self._stage, self._target, geometry.layout, geometry.parts
        steps, tile = geometry.steps.evaluate(self._sizes), geometry.block[ROW] * geometry.block[COLUMN]
        tiles, elements = -(-self._rows // geometry.block[ROW]) * parts, self._rows * self._columns
        units = target.compute_units
        each = -(-tiles // units)
        together = min(geometry.resident, each)
        lines, spread = self._lines(lanes := Layout(threads=layout.threads))

        # Further steps are read again in each pass, from L2 if all that is under way fits there.
        under_way = units * together * tile * (steps - 1) * (self._loaded + self._stored)
        reads = 1 + (stage.passes - 1) * (steps - 1) / steps
        missed = 1 + (reads - 1) * min(under_way / target.l2_bytes, 1)
        missed += bool(geometry.needs_merging and self._stored) + bool(self._riders and not has_riders)
        partial = self._rows * parts * len(stage.totals) * geometry.needs_merging
        partial += geometry.workers * self._columns * self._riders if has_riders else 0
        moved = elements * (self._loaded * missed + self._stored) * (1 + model.scatter_loss * (spread - 1))
        memory = (moved + 8 * partial) / (model.memory_rate * units)

        weights = self._shared * self._columns * (min(together, parts) / parts if geometry.stays else 1)
        far_weights = self._shared * min(weights / model.nearest_cache, 1)
        from_l2 = self._loaded * reads + self._stored + far_weights
        transfer = elements / tiles * from_l2 / model.unit_rate

        sharers, per_thread = self._sharers(lanes, COLUMN, target.wave_size), layout.register_count * steps
        totals = len(stage.totals) * layout.without(COLUMN).register_count
        instructions = float(per_thread * self._instructions)
        instructions += model.thread_instructions * len(geometry.spans) / (1 + geometry.stays)
        instructions += totals * model.total_instructions * (len(sharers.distances) + 4 * (sharers.waves > 1)) / 9
        accesses = per_thread * lines * model.line_cost / target.wave_size
        issue = geometry.threads * max(instructions / model.issue_rate, accesses)

        waits = model.barrier_latency * (sharers.waves > 1) + model.cluster_latency * (geometry.cluster_size > 1)
        loading = model.load_latency * (1 + (steps - 1) * stage.passes) + transfer
        working = len(stage.totals) * waits + issue
        alone = max(loading, working) if geometry.stays else loading + working
        bounds = max(memory, each * transfer), each * issue, (-(-each // together) + geometry.stays) * alone

        loss = model.stay_loss if geometry.stays else model.lone_loss / together
        loss += model.weight_loss * far_weights + model.padding_loss * (1 - elements / (tiles * tile * steps))
        loss += model.cluster_loss * min(geometry.cluster_size.bit_count(), 2) * (geometry.cluster_size > 1)
        loss += model.repack_loss * geometry.repacks * len(geometry.spans)
        launches = geometry.needs_merging * (1 + bool(self._stored))
        blend = float(sum(x**model.sharpness for x in bounds) ** (1 / model.sharpness))
        return blend * (1 + loss) + launches * model.launch_latency
