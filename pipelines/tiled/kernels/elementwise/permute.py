"""The kernel for a function with no reduction: it reads a tile in the input's order and writes it in the output's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ck_mlir import mlir
from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.program import Dispatch
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.graph.function import Graph
from ck_mlir.pipelines.tiled.graph.nodes import loads, rewrite
from ck_mlir.pipelines.tiled.kernels.elementwise.match import Elementwise, match
from ck_mlir.pipelines.tiled.kernels.launcher import Launcher
from ck_mlir.pipelines.tiled.kernels.plan import Plan, Request, rank
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout, Place
from ck_mlir.pipelines.tiled.lang.memory import WIDEST, Lds
from ck_mlir.pipelines.tiled.lang.shared import SharedTile
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.view import View, access_length, run_length, write_run
from ck_mlir.symbolic import ALWAYS, Index, delinearize, index, minimum, variable, within
from ck_mlir.targets import BANK_BYTES, CACHE_LINE, MAX_THREADS, Target

_PLACE = "_place"  # an element's number within the tile, in the order of one side
_THREADS, _MOST_PER_THREAD = 256, 128
_RUNS = {1: (128, 64), 2: (64, 64), 4: (64, 64), 8: (32, 32)}  # the default block, by the element's size


class _Side:
    """The tile, walked in one tensor's order."""

    def __init__(self, problem: Elementwise, box: Mapping[str, int], order: Sequence[str]) -> None:
        self.order = [loop for loop in order if box[loop] > 1]
        self.strides = {loop: math.prod(box[x] for x in self.order[:i]) for i, loop in enumerate(self.order)}
        self.volume = math.prod(box.values())
        place = variable(_PLACE, self.volume - 1)
        digits = delinearize(place, [index(box[loop]) for loop in reversed(self.order)])
        self.local = dict(zip(reversed(self.order), digits, strict=True))
        corner = {
            loop: variable(_tile_number(loop), (n - 1) // box[loop]) * box[loop] for loop, n in problem.extents.items()
        }
        self.store = problem.at({loop: first + self.local.get(loop, 0) for loop, first in corner.items()})
        self.inside = ALWAYS
        for loop, size in problem.extents.items():
            if size % box[loop]:
                # Tested on the place and not on the loop, so that a run may span short, faster loops: C=3, say.
                unit, stride = math.gcd(size, box[loop]), self.strides[loop]
                left = minimum((size - corner[loop]) // unit, box[loop] // unit) * unit
                self.inside &= within(place % (stride * box[loop]), left * stride)

    def longest(self, count: int) -> int:
        return math.gcd(self.volume, count)

    def layout(self, threads: int, width: int) -> Layout:
        """Over `_PLACE`. The last threads may lie beyond the tile."""
        first = Layout().in_registers(_PLACE, width).across_threads(_PLACE, threads)
        return first.in_registers(_PLACE, -(-self.volume // (threads * width)))

    def starts(self, kernel: KernelBuilder, width: int) -> list[Index]:
        """Of this thread's runs."""
        layout = self.layout(kernel.threads, width)
        return [layout.at(kernel.thread, register)[_PLACE] for register in range(0, layout.register_count, width)]


class PermutePlan(Plan):
    """A tile is a box of the loops. `block` gives the least that it spans of the input's and the output's memory."""

    def __init__(self, problem: Elementwise, target: Target, schedule: Schedule) -> None:
        assert schedule.block
        self._problem, self._dtype = problem, mlir.dtype_of(problem.store.value.type)
        block, waves = schedule.block, schedule.waves or (_THREADS // target.wave_size, 1)
        self.schedule = replace(schedule, pipeline="tiled", waves=waves)
        threads = math.prod(waves) * target.wave_size
        _check(block, waves, threads)
        # How many doublings or halvings it is from the usual tile and threads.
        usual = (*_RUNS[self._dtype.size], _THREADS)
        self.cost = (sum(abs(math.log2(x / y)) for x, y in zip((*block[:2], threads), usual, strict=True)),)
        if 0 in problem.extents.values():
            self.dispatch = None
            return
        written = list(problem.extents)
        read = next((problem.fastest_first(load.offset) for load in loads(problem.store.value)), written)
        if read and read[0] == written[0] and problem.extents[read[0]] * self._dtype.size >= CACHE_LINE:
            read = written  # whole cache lines move as they are
        self._box = _box(problem.extents, [(read, block[0]), (written, block[1])], block[0] * block[1])
        self._reading, self._writing = (_Side(problem, self._box, order) for order in (read, written))
        self._choose_runs()
        self._tiles = [index(-(-size // self._box[loop])) for loop, size in reversed(problem.extents.items())]
        lds_bytes = 0 if self._is_direct else -(-int(self._address(index(self._reading.volume))) // WIDEST) * WIDEST
        if lds_bytes > target.lds_bytes:
            raise ScheduleError(
                f"block={block} needs {lds_bytes} bytes of LDS; {target} has {target.lds_bytes}. "
                f"Try block={(*_RUNS[self._dtype.size], 1)}."
            )
        self.dispatch = Dispatch("", math.prod(self._tiles, start=index(1)), threads, lds_bytes)

    @property
    def _is_direct(self) -> bool:
        return self._reading.order == self._writing.order

    def _choose_runs(self) -> None:
        """How many elements a lane loads and stores at once: what one access holds, so that neighbours coalesce."""
        reading, writing, most = self._reading, self._writing, WIDEST // self._dtype.size
        value = reading.store.value
        sources = [replace(load, mask=load.mask & reading.inside) for load in loads(value)]
        self._loaded = max((access_length(x, _PLACE, reading.longest(WIDEST)) for x in sources), default=1)
        self._stored = run_length(writing.store.offset, writing.inside, _PLACE, writing.longest(most))
        if self._is_direct:
            self._loaded = self._stored = max(self._loaded, self._stored)

    def _address(self, place: Index) -> Index:
        """LDS is in the input's order, with a gap after each lane's lines that moves the next lane's to other banks."""
        size, line = self._dtype.size, self._reading.strides[self._writing.order[0]]
        lines = math.lcm(line * self._stored, self._loaded, CACHE_LINE // size)
        return place * size + place // lines * max(min(self._loaded * size, WIDEST), BANK_BYTES)

    def emit(self, launcher: Launcher, name: str) -> None:
        if self.dispatch:
            with launcher.kernel(replace(self.dispatch, symbol=name)) as kernel:
                self._move(kernel)

    def _move(self, kernel: KernelBuilder) -> None:
        numbers = delinearize(kernel.workgroup, self._tiles)
        tile = {
            _tile_number(loop): kernel.builder.settle(number, int(count) - 1) if count != 1 else index(0)
            for loop, number, count in zip(reversed(self._problem.extents), numbers, self._tiles, strict=True)
        }
        values = self._read(kernel, tile)
        if not self._is_direct:
            values = self._reorder(kernel, values)
        side = self._writing
        for place, run in zip(side.starts(kernel, self._stored), values.runs, strict=True):
            with kernel.builder.when(within(place, side.volume)):
                write_run(kernel, side.store, {**tile, _PLACE: place}, _PLACE, side.inside, run)

    def _read(self, kernel: KernelBuilder, tile: Mapping[str, Index]) -> Tile:
        side, value = self._reading, self._reading.store.value
        inside = side.inside
        if side.volume % (kernel.threads * self._loaded):
            inside &= within(variable(_PLACE), side.volume)
        guards = dict.fromkeys((_PLACE, *tile), inside)
        view = View(kernel, [rewrite([value], {}, guards)[value]], _PLACE, self._loaded)
        points = [{**tile, _PLACE: place} for place in side.starts(kernel, self._loaded)]
        fetched = [view.fetch(at) for at in points]
        runs = [view.finish(at, words)[0] for at, words in zip(points, fetched, strict=True)]
        return Tile(kernel, side.layout(kernel.threads, self._loaded), runs)

    def _reorder(self, kernel: KernelBuilder, values: Tile) -> Tile:
        assert self.dispatch
        reading, writing, width = self._reading, self._writing, self._stored
        lds = Lds(kernel.builder, self.dispatch.lds_bytes)
        shared = SharedTile(
            kernel, lds, index(0), self._dtype, lambda x: self._address(x[_PLACE]), _PLACE, kernel.thread
        )
        shared.write(values, within(variable(_PLACE), reading.volume))
        kernel.barrier()
        source = self._address(sum((writing.local[x] * reading.strides[x] for x in writing.order), index(0)))

        def in_output_order(place: Place) -> Index:
            # A thread past the end of the tile reads its last run again, and does not store it.
            run = minimum(place[_PLACE] // width, writing.volume // width - 1)
            return source.substitute({_PLACE: run * width + place[_PLACE] % width})

        return replace(shared, address=in_output_order, contiguous=None).read(
            writing.layout(kernel.threads, width), width
        )


def plans(graph: Graph, request: Request) -> list[PermutePlan]:
    if (problem := match(graph)) is None:
        return []
    request.refuse_fields("a permute", "block", "waves")
    given, (m, n) = request.schedule, _RUNS[mlir.dtype_of(problem.store.value.type).size]
    blocks = [given.block] if given.block else [(m, n, 1), (2 * m, n, 1), (m, 2 * n, 1), (m // 2, n // 2, 1)]
    candidates = (replace(given, block=block) for block in blocks)
    return rank(candidates, lambda schedule: [PermutePlan(problem, request.target, schedule)])


def _tile_number(loop: str) -> str:
    return f"_tile{loop}"


def _box(extents: Mapping[str, int], sides: Sequence[tuple[Sequence[str], int]], volume: int) -> dict[str, int]:
    """Each loop's share of a tile: a power of two, or all of it. The sides' runs grow first, then the shorter one."""
    box = dict.fromkeys(extents, 1)

    def run(order: Sequence[str]) -> tuple[int, str]:
        """The tile's extent in a side's memory, and the loop that ends it."""
        cut = next((i for i, loop in enumerate(order) if box[loop] < extents[loop]), len(order) - 1)
        return math.prod(box[loop] for loop in order[: cut + 1]), order[cut]

    while box != extents and 3 * math.prod(box.values()) < 2 * volume:
        _, loop = min((run(order)[0] / least, run(order)[1]) for order, least in sides)
        box[loop] = min(2 * box[loop], extents[loop])
    return box


def _check(block: tuple[int, int, int], waves: tuple[int, int], threads: int) -> None:
    if block[2] != 1:
        raise ScheduleError(f"a permute sums nothing, so the block's K={block[2]} must be 1. Try {(*block[:2], 1)}.")
    if threads > MAX_THREADS:
        raise ScheduleError(f"waves={waves} are {threads} threads; the limit is {MAX_THREADS}. Try waves=(4, 1).")
    if (each := block[0] * block[1] // threads) > _MOST_PER_THREAD:
        raise ScheduleError(
            f"block={block} on waves={waves} gives a thread {each} elements; the limit is {_MOST_PER_THREAD}. "
            "Use a smaller block, or more waves."
        )
