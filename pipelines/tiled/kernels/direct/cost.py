"""A model of how long a direct kernel takes. It ranks schedules, and is never reported as a time."""

from __future__ import annotations

import functools
import math
import operator
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple

from ck_mlir.pipelines.tiled.graph.loops import nominal_stride
from ck_mlir.pipelines.tiled.graph.nodes import Load, loads
from ck_mlir.pipelines.tiled.kernels.direct.geometry import CHANNEL, POSITION, Geometry
from ck_mlir.pipelines.tiled.kernels.plan import Bound
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.symbolic import Index, Mask
from ck_mlir.targets import CACHE_LINE, SIMDS

_SECTOR = 32  # bytes, the least that comes from memory
# What ptxas was seen to take: so many registers, and so many for each sum, element of a patch, and element of a filter.
_REGISTERS = {"gradient": (15, 1.75, 0.25, 0), "one step": (8, 0.6, 0.85, 0.45), "steps": (17, 0.86, 0.45, 0.19)}
_MOST_REGISTERS = 210
# For each product. AMD's chips have not been timed, so more are a last resort there, even where the chip has room.
_MOST_INSTRUCTIONS = {"cdna": 5, "rdna": 5}
_MOST_CODE = 4000  # instructions in the steps of all launches, beyond which compiling takes long


@dataclass(frozen=True)
class Model:
    """A table of pipelines/schedules/direct.toml. Times are in cycles, and rates are per compute unit."""

    memory_rate: float  # bytes
    cache_rate: float  # bytes from L2
    reread_cost: float  # of a byte that a further row of the filter loads again, in bytes from L2
    issue_cycles: float  # of a wave's instruction on its SIMD
    conversion_instructions: float
    load_instructions: float  # with its address and mask
    line_cycles: float  # of the nearest cache, for each line that an access touches
    thread_instructions: float
    step_instructions: float
    alone_cycles: float  # of an instruction, if no other wave fills its gaps
    load_latency: float
    access_latency: float  # each further one's
    start_latency: float  # of a workgroup
    launch_latency: float
    sharpness: float  # the larger, the better the activities hide each other


class Demand(NamedTuple):
    """What a launch asks of the busiest compute unit."""

    waves: float
    rounds: float  # of as many workgroups as it holds at once
    steps: float
    products: float  # these three are a thread's, in one step
    conversions: float
    accesses: float
    other_instructions: float  # of a thread, outside its steps
    lines: float  # of a wave
    cached_bytes: float
    reread_bytes: float
    memory_bytes: float
    registers: float
    lanes: float  # of the whole launch
    useful_products: float


@functools.cache
def model_of(family: str) -> Model:
    tables = tomllib.loads((resources.files("ck_mlir.pipelines") / "schedules" / "direct.toml").read_text())
    return Model(**tables["hopper"] | tables[family])


def _instructions(demand: Demand, model: Model) -> float:
    step = demand.products + demand.accesses * model.load_instructions
    step += demand.conversions * model.conversion_instructions + model.step_instructions
    return demand.steps * step + demand.other_instructions + model.thread_instructions


def _activities(demand: Demand, model: Model) -> dict[Bound, float]:
    instructions = _instructions(demand, model)
    cached = demand.cached_bytes + demand.reread_bytes * model.reread_cost
    waiting = demand.steps * (model.load_latency + demand.accesses * model.access_latency) + model.start_latency
    return {
        Bound.INSTRUCTIONS: max(demand.waves / SIMDS, demand.rounds) * instructions * model.issue_cycles,
        Bound.LDS: demand.waves * demand.lines * model.line_cycles,
        Bound.MEMORY: max(demand.memory_bytes / model.memory_rate, cached / model.cache_rate),
        Bound.LATENCY: demand.rounds * (waiting + instructions * model.alone_cycles),
    }


class Estimate(NamedTuple):
    cycles: float
    bound: Bound


def estimate(demands: Sequence[Demand], model: Model) -> Estimate:
    launches = [_activities(demand, model) for demand in demands]
    times = [sum(x**model.sharpness for x in each.values()) ** (1 / model.sharpness) for each in launches]
    longest = launches[times.index(max(times))]
    return Estimate(sum(times) + len(times) * model.launch_latency, max(longest, key=longest.__getitem__))


def ranking(demands: Sequence[Demand], family: str) -> tuple[float, ...]:
    """A plan's cost, from those of its launches."""
    model, code = model_of(family), sum(x.products + 10 * x.accesses for x in demands)
    excess = max(code / _MOST_CODE, *(x.registers / _MOST_REGISTERS for x in demands), 1)
    each = sum(x.lanes * _instructions(x, model) for x in demands) / max(sum(x.useful_products for x in demands), 1)
    return excess, max(math.ceil(each), _MOST_INSTRUCTIONS.get(family, math.inf)), estimate(demands, model).cycles


class _Traffic(NamedTuple):
    """Of one tensor, for one patch."""

    elements: int
    accesses: float
    lines: float  # that a wave's accesses touch
    bytes: float  # that a whole workgroup takes through its nearest cache


class _Walk(NamedTuple):
    """How the loops move through a tensor."""

    size: int  # of an element
    strides: dict[str, int]
    alignment: int  # in elements, of all but the fastest axis
    axes: list[dict[str, int]]  # for each, the loops' strides; the fastest comes first


@functools.lru_cache(64)
def _walk(offset: Index, coordinates: tuple[Index, ...], size: int, loops: tuple[str, ...]) -> _Walk:
    strides = {loop: abs(nominal_stride(offset, loop)) for loop in loops if loop in offset.variables}
    axes = [{loop: strides[loop] for loop in strides if loop in x.variables} for x in coordinates]
    axes = sorted(filter(None, axes or [{loop: x} for loop, x in strides.items()]), key=lambda x: min(x.values()))
    others = offset.substitute(dict.fromkeys(axes[0], 0)) if axes else offset
    return _Walk(size, strides, math.gcd(WIDEST // size, *(c for key, c in others.terms.items() if key)), axes)


def _span(axis: Mapping[str, int], held: Mapping[str, int]) -> tuple[int, int]:
    """The elements of a box along one axis, and how far they reach."""
    reach = sum((held[loop] - 1) * stride for loop, stride in axis.items())
    unit = math.gcd(*(stride for loop, stride in axis.items() if held[loop] > 1)) or 1
    return min(reach // unit + 1, math.prod(held[loop] for loop in axis)), reach + 1


def _traffic(geometry: Geometry, load: Load, sizes: Mapping[str, int]) -> _Traffic:
    problem, held, wave = geometry.problem, geometry.held, geometry.target.wave_size
    walk = _walk(load.offset, load.coordinates, max(load.type.width // 8, 1), tuple(held))
    if not walk.axes:
        return _Traffic(1, 1, 1, _SECTOR)
    (count, reach), *others = (_span(axis, held) for axis in walk.axes)
    elements = count * math.prod(n for n, _ in others)
    width = math.gcd(walk.alignment, max(held[loop] * stride for loop, stride in walk.axes[0].items()))
    width = width if min(walk.axes[0].values()) == 1 and reach == count else 1
    accesses = elements / count * (count // width + min(count % width, 2))

    def box(threads: int) -> dict[str, int]:
        """What so many consecutive threads hold between them."""
        grown, lists = dict(held), [(problem.channel_loops, CHANNEL), (problem.positions, POSITION)]
        for loops, axis in lists if problem.is_channels_last else lists[::-1]:
            left = min(threads, geometry.across[axis])
            threads = max(threads // left, 1)
            for loop in loops:
                taken = max(min(left, geometry.patches(loop).evaluate(sizes)), 1)
                grown[loop], left = grown[loop] * taken, -(-left // taken)
        return grown

    def pieces(own: Mapping[str, int], unit: int) -> float:
        """How many lines or sectors such a box touches, if one of each patch's rows counts."""
        run, rows = 1, 1.0
        for axis in walk.axes:
            count, reach = _span(axis, own)
            if rows == 1 and min(axis.values()) * walk.size <= max(run * walk.size, unit // 2):
                run += reach - 1
            else:
                rows *= count
        return rows * math.ceil(run * walk.size / unit)

    lines = min(
        max(pieces(box(wave), CACHE_LINE) / pieces(held, CACHE_LINE), wave * width * walk.size / CACHE_LINE), wave
    )
    return _Traffic(elements, accesses, accesses * max(lines, 1), pieces(box(geometry.threads), _SECTOR) * _SECTOR)


def demand(geometry: Geometry, sizes: Mapping[str, int]) -> Demand:
    problem, target, store = geometry.problem, geometry.target, geometry.problem.store
    sources = loads(*problem.factors[: 1 if problem.has_filter else 2])
    read = [_traffic(geometry, load, sizes) for load in sources]
    result = Load(store.value.type, store.tensor, store.coordinates, store.offset, Mask())
    written, sums = _traffic(geometry, result, sizes), geometry.volume(problem.kept)
    steps, other = geometry.count(problem.stepped).evaluate(sizes), 3.0 * written.accesses + sums
    filter_reads = geometry.filter_bytes / WIDEST if problem.has_filter else 0
    if problem.has_filter:
        other += 20 * math.ceil(geometry.lds_bytes / geometry.sum_size / geometry.threads)
    elif problem.sums_positions:
        steps = -(-steps // (geometry.parts * geometry.across[POSITION]))
        other += 3 * sums * math.log2(geometry.across[POSITION])
    fixed, *each = _REGISTERS["gradient" if problem.sums_positions else "one step" if steps == 1 else "steps"]
    held = sums, sum(x.elements for x in read), filter_reads * WIDEST / geometry.sum_size
    registers = fixed + sum(map(operator.mul, each, held)) * geometry.sum_size / 4
    registers += sum(x.accesses for x in read) * target.is_amd  # each masked load has an offset of its own
    waves, simd = geometry.threads // target.wave_size, target.simd
    by_registers = (
        min(simd.registers // (math.ceil(registers / simd.granule) * simd.granule), simd.wave_slots) * SIMDS // waves
    )
    resident = max(min(by_registers, target.workgroups_by_lds(geometry.lds_bytes)), 1)
    grid = max(geometry.grid.evaluate(sizes), 1)
    busiest = -(-grid // target.compute_units)
    image = sum(x.bytes for x in read)
    first_reads = steps if problem.sums_positions else 1
    cached = image * first_reads + written.bytes + geometry.lds_bytes / 2 * problem.has_filter
    whole = {loop: extent.evaluate(sizes) for loop, extent in problem.extents.items()}
    walks = [
        _walk(x.offset, x.coordinates, max(x.type.width // 8, 1), tuple(geometry.held)) for x in (*sources, result)
    ]
    memory = sum(math.prod(_span(axis, whole)[0] for axis in walk.axes) * walk.size for walk in walks)
    return Demand(
        waves=busiest * waves,
        rounds=max(busiest / resident, 1),
        steps=steps,
        products=geometry.volume(geometry.held) * bool(problem.factors),
        conversions=sum(x.elements for x in read) + filter_reads,
        accesses=sum(x.accesses for x in read),
        other_instructions=other,
        lines=steps * (sum(x.lines for x in read) + 2 * filter_reads) + written.lines,
        cached_bytes=busiest * cached,
        reread_bytes=busiest * image * (steps - first_reads),
        memory_bytes=memory / min(grid, target.compute_units),
        registers=registers,
        lanes=grid * geometry.threads,
        useful_products=math.prod(whole.values()) * (len(problem.factors) == 2),
    )
