"""The K loop on AMD's chips: a timeline's events, as instructions."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import amdgpu, arith, rocdl

from ck_mlir import mlir
from ck_mlir.dtypes import accumulator_for
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.amd.direct_copy import DirectCopy, wait_for_loads
from ck_mlir.pipelines.tiled.arch.copy import Copy, OperandBuffer
from ck_mlir.pipelines.tiled.arch.matrix import MatrixInstruction
from ck_mlir.pipelines.tiled.graph.gemm import K, M, N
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
    Timeline,
)
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.pipelines.tiled.lang.memory import Lds
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import Index, minimum

# What the loop carries: each instruction's accumulator by its repeats, fragments, and the blocks that are in flight.
_State = dict[Any, list[Value]]


class AmdPipeline:
    """Each wave repeats the instruction over its part of the tile. Its accumulator registers run along `along`."""

    def __init__(
        self,
        kernel: KernelBuilder,
        lds: Lds,
        copies: Sequence[Copy],
        instruction: MatrixInstruction,
        waves: tuple[int, int],
        along: str,
        is_lean: bool,
    ) -> None:
        self._kernel, self._copies, self._instruction, self._along = kernel, copies, instruction, along
        mma, depth = instruction.mma, copies[0].depth
        rows, columns = (x.operand.rows // (count * mma.m) for x, count in zip(copies, waves, strict=True))
        one = instruction.accumulator(along, M if along == N else N)
        wave = one.in_registers(N, columns).in_registers(M, rows)
        self.layout = wave.across_threads(N, waves[1]).across_threads(M, waves[0])

        length, wave_digits = (
            instruction.fragment_length(depth),
            Layout(threads=self.layout.threads[len(one.threads) :]),
        )
        self._fragments = [
            Layout(x.registers, x.threads + wave_digits.without(other).threads)
            for x, other in ((instruction.fragment(M, length), N), (instruction.fragment(N, length), M))
        ]
        self._buffers = [x.buffer(kernel, lds, i * copies[0].bytes, self._fragments[i]) for i, x in enumerate(copies)]
        self._is_direct = isinstance(copies[0], DirectCopy)
        self._timeline = Timeline(
            (rows, columns),
            k_slices=depth // self._fragments[0].extent(K),
            parts=length // instruction.k_per_lane,
            mma_cycles=mma.cycles,
            blocks=[("block", i, round_) for i, copy in enumerate(copies) for round_ in range(copy.rounds)],
            is_direct=self._is_direct,
            is_lean=is_lean,
        )

    def multiply(self, work: Work, interwave: bool) -> Tile:
        builder, timeline, mma = self._kernel.builder, self._timeline, self._instruction.mma

        def clamped(step: Index) -> Index:
            # Prefetching past the end reads the last tile again, which keeps branches out of the loop.
            return builder.settle(minimum(step, work.stop - 1))

        state: _State = {block: self._fetch(block, work.origin, work.first, work.first) for block in timeline.blocks}
        first_reads = [Read(fragment, is_ahead=True) for fragment in timeline.fragments(0)]
        prologue = [*map(Refill, timeline.blocks), BARRIER, *first_reads]
        self._run(prologue, state, work.origin, work.first, clamped(work.first + 1))
        self._advance(state)
        element, width = mlir.element(accumulator_for(mma.a, mma.b)), mma.m * mma.n // self._instruction.lanes
        accumulator = Tile.full(self._kernel, self.layout, 0, element, width)
        repeats = list(itertools.product(*map(range, timeline.repeats)))
        state |= {repeat: [run] for repeat, run in zip(repeats, accumulator.runs, strict=True)}

        sizes = {key: len(values) for key, values in state.items()}
        with builder.loop(work.first + 1, work.stop, carry=_flattened(state, sizes)) as loop:
            state = _regrouped(loop.values, sizes)
            events = timeline.interwave() if interwave else timeline.intrawave()
            self._run(events, state, work.origin, loop.index, clamped(loop.index + 1))
            self._advance(state)
            loop.values = _flattened(state, sizes)
        state = _regrouped(loop.values, sizes)
        self._run(timeline.last_step(), state, work.origin, work.stop, work.stop)
        return accumulator.holding([state[repeat][0] for repeat in repeats])

    def _run(self, events: Sequence[Any], state: _State, origin: Point, staged: Index, fetched: Index) -> None:
        """Emit events in this very order. `Refill` writes step `staged` to LDS and loads step `fetched`."""
        for event, following in itertools.zip_longest(events, events[1:]):
            if isinstance(event, Multiply):
                repeat = event.a.repeat, event.b.repeat
                state[repeat] = [self._multiply(state[event.a][0], state[event.b][0], event.part, state[repeat][0])]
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
        if self._is_direct:
            wait_for_loads()
        self._kernel.barrier()

    def _advance(self, state: _State) -> None:
        for fragment in self._timeline.fragments(0):
            state[fragment] = state.pop(Read(fragment, is_ahead=True))

    def _buffer(self, operand: int, turn: Index) -> OperandBuffer:
        """Loads that go straight to LDS use two buffers in turn. Those through registers need only one."""
        both = sum(copy.bytes for copy in self._copies)
        return self._buffers[operand].moved(turn % 2 * both if self._is_direct else 0)

    def _fetch(self, block: Block, origin: Point, step: Index, turn: Index) -> list[Value]:
        _, operand, round_ = block
        return self._copies[operand].fetch(self._buffer(operand, turn), origin, step, round_)

    def _read(self, fragment: Fragment, turn: Index) -> Value:
        layout, axis = self._fragments[fragment.operand], (M, N)[fragment.operand]
        corner = {axis: fragment.repeat * self._instruction.mma.m, K: fragment.k_slice * layout.extent(K)}
        return self._buffer(fragment.operand, turn).read_fragment(layout, corner)

    def _multiply(self, a: Value, b: Value, part: int, accumulator: Value) -> Value:
        mma, count, operands = self._instruction.mma, self._instruction.k_per_lane, []
        for words, dtype in ((a, mma.a), (b, mma.b)):
            elements = vectors.bitcast(words, vectors.of(self._fragments[0].register_count, mlir.element(dtype)))
            elements = vectors.take(elements, range(part * count, (part + 1) * count))
            if dtype.is_fp8:
                elements = arith.bitcast(ir.VectorType.get([count], mlir.element(dtype)), elements)
            operands.append(elements)
        along, across = operands if self._along == M else operands[::-1]
        return self._instruction.issue(along, across, accumulator)


def _flattened(state: _State, sizes: dict[Any, int]) -> list[Value]:
    return [value for key in sizes for value in state[key]]


def _regrouped(values: Sequence[Value], sizes: dict[Any, int]) -> _State:
    remaining = iter(values)
    return {key: list(itertools.islice(remaining, size)) for key, size in sizes.items()}
