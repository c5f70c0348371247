"""The kernel for a function with no reduction: it reads a tile in the input's order and writes it in the output's."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from ck_mlir import mlir
from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.program import Dispatch
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.graph.function import Graph
from ck_mlir.pipelines.tiled.graph.loops import fastest_first
from ck_mlir.pipelines.tiled.graph.nodes import loads, rewrite
from ck_mlir.pipelines.tiled.kernels.elementwise.box import PLACE, Side, choose_box, tile_number
from ck_mlir.pipelines.tiled.kernels.elementwise.match import Elementwise, match
from ck_mlir.pipelines.tiled.kernels.launcher import Launcher
from ck_mlir.pipelines.tiled.kernels.plan import Plan, Request, rank
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Place
from ck_mlir.pipelines.tiled.lang.memory import WIDEST, Lds
from ck_mlir.pipelines.tiled.lang.shared import SharedTile
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.view import View, access_length, run_length, write_run
from ck_mlir.symbolic import Index, delinearize, index, minimum, variable, within
from ck_mlir.targets import BANK_BYTES, CACHE_LINE, MAX_THREADS, Target

_THREADS, _MOST_PER_THREAD = 256, 128
_RUNS = {1: (128, 64), 2: (64, 64), 4: (64, 64), 8: (32, 32)}  # the default block, by the element's size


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
        read = next((fastest_first(problem.extents, load.offset) for load in loads(problem.store.value)), written)
        if read and read[0] == written[0] and problem.extents[read[0]] * self._dtype.size >= CACHE_LINE:
            read = written  # whole cache lines move as they are
        self._box = choose_box(problem.extents, [(read, block[0]), (written, block[1])], block[0] * block[1])
        self._reading, self._writing = (Side(problem, self._box, order) for order in (read, written))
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
        self._loaded = max((access_length(x, PLACE, reading.longest(WIDEST)) for x in sources), default=1)
        self._stored = run_length(writing.store.offset, writing.inside, PLACE, writing.longest(most))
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
            tile_number(loop): kernel.builder.settle(number, int(count) - 1) if count != 1 else index(0)
            for loop, number, count in zip(reversed(self._problem.extents), numbers, self._tiles, strict=True)
        }
        values = self._read(kernel, tile)
        if not self._is_direct:
            values = self._reorder(kernel, values)
        side = self._writing
        for place, run in zip(side.starts(kernel, self._stored), values.runs, strict=True):
            with kernel.builder.when(within(place, side.volume)):
                write_run(kernel, side.store, {**tile, PLACE: place}, PLACE, side.inside, run)

    def _read(self, kernel: KernelBuilder, tile: Mapping[str, Index]) -> Tile:
        side, value = self._reading, self._reading.store.value
        inside = side.inside
        if side.volume % (kernel.threads * self._loaded):
            inside &= within(variable(PLACE), side.volume)
        guards = dict.fromkeys((PLACE, *tile), inside)
        view = View(kernel, [rewrite([value], {}, guards)[value]], PLACE, self._loaded)
        points = [{**tile, PLACE: place} for place in side.starts(kernel, self._loaded)]
        fetched = [view.fetch(at) for at in points]
        runs = [view.finish(at, words)[0] for at, words in zip(points, fetched, strict=True)]
        return Tile(kernel, side.layout(kernel.threads, self._loaded), runs)

    def _reorder(self, kernel: KernelBuilder, values: Tile) -> Tile:
        assert self.dispatch
        reading, writing, width = self._reading, self._writing, self._stored
        lds = Lds(kernel.builder, self.dispatch.lds_bytes)
        shared = SharedTile(kernel, lds, index(0), self._dtype, lambda x: self._address(x[PLACE]), PLACE, kernel.thread)
        shared.write(values, within(variable(PLACE), reading.volume))
        kernel.barrier()
        source = self._address(sum((writing.local[x] * reading.strides[x] for x in writing.order), index(0)))

        def in_output_order(place: Place) -> Index:
            # A thread past the end of the tile reads its last run again, and does not store it.
            run = minimum(place[PLACE] // width, writing.volume // width - 1)
            return source.substitute({PLACE: run * width + place[PLACE] % width})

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
