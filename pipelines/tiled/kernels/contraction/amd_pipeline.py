"""The K loop on AMD's chips: a timeline's events, as instructions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import amdgpu, arith, rocdl

from ck_mlir import mlir
from ck_mlir.dtypes import DType, accumulator_for
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.amd.direct_copy import wait_for_loads
from ck_mlir.pipelines.tiled.arch.amd.matrix import Exponent, Mfma
from ck_mlir.pipelines.tiled.arch.copy import Copy, OperandBuffer
from ck_mlir.pipelines.tiled.graph.gemm import K, M, N
from ck_mlir.pipelines.tiled.kernels.contraction.amd_scales import Exponents, SumScales
from ck_mlir.pipelines.tiled.kernels.contraction.amd_slices import Slices
from ck_mlir.pipelines.tiled.kernels.contraction.block_scales import add_scaled
from ck_mlir.pipelines.tiled.kernels.contraction.partition import Work
from ck_mlir.pipelines.tiled.kernels.contraction.timeline import (
    AWAIT_READS,
    BARRIER,
    URGENT,
    Block,
    Fragment,
    Multiply,
    Read,
    Refill,
    Scale,
    Timeline,
)
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.pipelines.tiled.lang.memory import Lds
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import Index, minimum

# What the loop carries: each instruction's accumulator by its repeats, fragments, and the blocks that are in flight.
_State = dict[Any, list[Value]]


class AmdPipeline:
    """Each wave repeats the instruction over its part of the tile. Its accumulator registers run along `along`.

    `copies` has A's, and each product's B's. The timeline's repeats along N are those of one product after another.
    """

    def __init__(
        self,
        kernel: KernelBuilder,
        lds: Lds,
        tiling: Tiling,
        copies: Sequence[Copy],
        slices: Slices,
        waves: tuple[int, int],
        along: str,
        timeline: Timeline,
    ) -> None:
        self._kernel, self._copies, self._slices, self._along, self._timeline = kernel, copies, slices, along, timeline
        self._instruction, self._sum_type, products = slices.instruction, tiling.problem.sum.type, tiling.products
        repeats = timeline.repeats[0], timeline.repeats[1] // len(products)
        self._columns = repeats[1]
        one = slices.instruction.accumulator(along, M if along == N else N)
        wave = one.in_registers(N, repeats[1]).in_registers(M, repeats[0])
        self.layout, self._width = wave.across_threads(N, waves[1]).across_threads(M, waves[0]), one.register_count

        def in_each_wave(layout: Layout, operand: int) -> Layout:
            wave_digits = Layout(threads=self.layout.threads[len(one.threads) :]).without((N, M)[operand])
            return Layout(layout.registers, layout.threads + wave_digits.threads)

        self._fragments = [in_each_wave(slices.fragment(i), i) for i in (0, 1)]
        starts = itertools.accumulate((copy.bytes for copy in copies), initial=0)
        self._buffers = [x.buffer(kernel, lds, next(starts), self._fragments[min(i, 1)]) for i, x in enumerate(copies)]
        self._scales: list[SumScales | Exponents] = []  # of each product
        if slices.are_scaled:
            self._scales = [SumScales(kernel, x, slices, self.layout, self._width) for x in products]
        elif slices.scales:
            layouts = [in_each_wave(slices.exponents(i).in_registers(x, repeats[i]), i) for i, x in enumerate((M, N))]
            self._scales = [Exponents(kernel, x, slices, layouts) for x in products]

    def multiply(self, work: Work, interwave: bool) -> list[Tile]:
        builder, timeline = self._kernel.builder, self._timeline

        def clamped(step: Index) -> Index:
            # Prefetching past the end reads the last tile again, which keeps branches out of the loop.
            return builder.settle(minimum(step, work.stop - 1))

        def fetch_scales(step: Index) -> _State:
            return {scales: scales.fetch(work.origin, step) for scales in self._scales}

        state = fetch_scales(work.first)
        state |= {block: self._fetch(block, work.origin, work.first, work.first) for block in timeline.blocks}
        first_reads = [Read(fragment, is_ahead=True) for fragment in timeline.first_fragments()]
        prologue = [*map(Refill, timeline.blocks), BARRIER, *first_reads]
        self._run(prologue, state, work.origin, work.first, clamped(work.first + 1))
        self._advance(state)
        accumulator = Tile.full(self._kernel, self.layout, 0, self._sum_type, self._width)
        repeats = list(itertools.product(*map(range, timeline.repeats)))
        state |= {repeat: [accumulator.runs[0]] for repeat in repeats}

        sizes = {key: len(values) for key, values in state.items()}
        with builder.loop(work.first + 1, work.stop, carry=_flattened(state, sizes)) as loop:
            state, next_scales = _regrouped(loop.values, sizes), fetch_scales(loop.index)
            events = timeline.interwave() if interwave else timeline.intrawave()
            self._run(events, state, work.origin, loop.index, clamped(loop.index + 1))
            self._advance(state)
            loop.values = _flattened(state | next_scales, sizes)
        state = _regrouped(loop.values, sizes)
        self._run(timeline.last_step(), state, work.origin, work.stop, work.stop)
        products = range(len(self._copies) - 1)
        return [accumulator.holding([state[x][0] for x in repeats if x[1] // self._columns == i]) for i in products]

    def _run(self, events: Sequence[Any], state: _State, origin: Point, staged: Index, fetched: Index) -> None:
        """Emit events in this very order. `Refill` writes step `staged` to LDS and loads step `fetched`."""

        @functools.cache
        def scales(product: int) -> Any:
            return self._scales[product].unpack(origin, staged - 1, state[self._scales[product]])

        for event, following in itertools.zip_longest(events, events[1:]):
            if isinstance(event, Multiply):
                has_exponents = self._scales and not self._slices.are_scaled
                self._multiply(event, state, scales(event.b.repeat // self._columns) if has_exponents else None)
            elif isinstance(event, Scale):
                repeat, (product, column) = (event.a.repeat, event.b.repeat), divmod(event.b.repeat, self._columns)
                runs = [x.runs[event.a.repeat * self._columns + column] for x in scales(product)[event.a.k_slice]]
                state[repeat] = [add_scaled(state[repeat][0], state.pop(event)[0], *runs)]
            elif isinstance(event, Read):
                fragment = self._read(event.fragment, staged + (not event.is_ahead))
                state[event if event.is_ahead else event.fragment] = [fragment]
            elif isinstance(event, Refill):
                _, operand, round_ = event.block
                self._copies[operand].stage(self._buffer(operand, staged), origin, staged, round_, state[event.block])
                state[event.block] = self._fetch(event.block, origin, fetched, staged + 1)
            elif event == BARRIER:
                self.barrier()
            elif event == AWAIT_READS:
                amdgpu.memory_counter_wait(ds=0)
            else:
                rocdl.s_setprio(int(event == URGENT))
            if type(following) is not type(event):
                rocdl.sched_barrier(mlir.attribute("#rocdl.sched_group_mask<none>"))

    def barrier(self) -> None:
        if self._timeline.is_direct:
            wait_for_loads()
        self._kernel.barrier()

    def _advance(self, state: _State) -> None:
        for fragment in self._timeline.first_fragments():
            state[fragment] = state.pop(Read(fragment, is_ahead=True))

    def _buffer(self, operand: int, turn: Index) -> OperandBuffer:
        """Loads that go straight to LDS use two buffers in turn. Those through registers need only one."""
        both = sum(copy.bytes for copy in self._copies)
        return self._buffers[operand].moved(turn % 2 * both if self._timeline.is_direct else 0)

    def _fetch(self, block: Block, origin: Point, step: Index, turn: Index) -> list[Value]:
        _, operand, round_ = block
        return self._copies[operand].fetch(self._buffer(operand, turn), origin, step, round_)

    def _read(self, fragment: Fragment, turn: Index) -> Value:
        operand, repeat, k_slice = fragment
        product, repeat = divmod(repeat, self._columns) if operand else (0, repeat)
        corner = {(M, N)[operand]: repeat * self._instruction.mma.m, K: self._slices.start(operand, k_slice)}
        return self._buffer(operand + product, turn).read_fragment(self._fragments[operand], corner)

    def _multiply(self, event: Multiply, state: _State, exponents: Mapping[Any, Exponent] | None) -> None:
        instruction, mma = self._instruction, self._instruction.mma
        sums = Scale(event.a, event.b) if self._slices.are_scaled else (event.a.repeat, event.b.repeat)
        if sums not in state:
            state[sums] = [mlir.constant(0, vectors.of(self._width, mlir.element(accumulator_for(mma.a, mma.b))))]
        fragments = (event.a, event.b) if self._along == M else (event.b, event.a)
        words, types = [state[x][0] for x in fragments], [(mma.a, mma.b)[x.operand] for x in fragments]
        if mma.takes_scales:
            assert isinstance(instruction, Mfma)
            own = (x._replace(repeat=x.repeat % self._columns) if x.operand else x for x in fragments)
            scales = [exponents[x] for x in own] if exponents else None
            state[sums] = [instruction.issue_f8f6f4(words, types, state[sums][0], scales)]
        else:
            along, across = (self._part(x, dtype, event.part) for x, dtype in zip(words, types, strict=True))
            state[sums] = [instruction.issue(along, across, state[sums][0])]

    def _part(self, words: Value, dtype: DType, part: int) -> Value:
        count = self._instruction.k_per_lane
        elements = vectors.bitcast(words, vectors.of(self._slices.length, mlir.element(dtype)))
        elements = vectors.take(elements, range(part * count, (part + 1) * count))
        return arith.bitcast(ir.VectorType.get([count], mlir.element(dtype)), elements) if dtype.is_fp8 else elements


def _flattened(state: _State, sizes: dict[Any, int]) -> list[Value]:
    return [value for key in sizes for value in state[key]]


def _regrouped(values: Sequence[Value], sizes: dict[Any, int]) -> _State:
    remaining = iter(values)
    return {key: list(itertools.islice(remaining, size)) for key, size in sizes.items()}
