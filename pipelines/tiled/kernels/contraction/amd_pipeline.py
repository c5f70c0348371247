"""The K loop itself, and where the matrix instruction leaves its sums."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import amdgpu, arith, rocdl

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.amd import direct
from ck_mlir.pipelines.tiled.arch.amd.staged import FragmentLayout, Tile, TileLayout
from ck_mlir.pipelines.tiled.graph.gemm import M, N
from ck_mlir.pipelines.tiled.kernels.contraction.partition import Work
from ck_mlir.pipelines.tiled.kernels.contraction.shuffle import Patch, PatchShape, Sums
from ck_mlir.pipelines.tiled.kernels.contraction.timeline import (
    BARRIER,
    URGENT,
    Fragment,
    Multiply,
    Read,
    Refill,
    Timeline,
)
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import WIDEST, Lds
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import Index, index, minimum

_INSTRUCTIONS = {"MFMA": amdgpu.mfma, "WMMA": amdgpu.wmma}
_SPARE_REGISTERS = 40  # what the fragments and loads leave behind

# What the loop carries: sums by their repeats, fragments, and fetched blocks by ("block", operand, round).
_State = dict[Any, list[Value]]


class Pipeline:
    def __init__(
        self,
        kernel: KernelBuilder,
        lds: Lds,
        layouts: Sequence[TileLayout],
        fragment: FragmentLayout,
        waves: tuple[int, int],
        patch: PatchShape,
    ) -> None:
        mma, self._lanes = fragment.mma, fragment.lanes
        self._kernel, self._lds, self._mma, self._waves, self._patch = kernel, lds, mma, waves, patch
        self._is_direct, both = isinstance(layouts[0], direct.DirectLayout), sum(x.bytes for x in layouts)
        self._tiles = [
            direct.DirectTile(kernel, x, lds, layouts[0].bytes * i, both, fragment)
            if self._is_direct
            else Tile(kernel, x, lds, layouts[0].bytes * i, fragment)
            for i, x in enumerate(layouts)
        ]
        rows, columns = (x.operand.rows // (count * mma.m) for x, count in zip(layouts, waves, strict=True))
        self._repeats, self._per_mma = (rows, columns), fragment.per_mma
        self._timeline = Timeline(
            self._repeats,
            k_slices=fragment.k_slices,
            parts=fragment.length // fragment.per_mma,
            mma_cycles=mma.cycles,
            blocks=[("block", i, round_) for i, layout in enumerate(layouts) for round_ in range(layout.rounds)],
            is_direct=self._is_direct,
        )

    def multiply(self, work: Work, interwave: bool) -> _State:
        builder, timeline = self._kernel.builder, self._timeline

        def clamped(step: Index) -> Index:
            # Prefetching past the end reads the last tile again, which keeps branches out of the loop.
            return builder.settle(minimum(step, work.stop - 1))

        state: _State = {
            block: self._fetch(block, work.origin, work.first, work.first % 2) for block in timeline.blocks
        }
        first_reads = [Read(fragment, is_ahead=True) for fragment in timeline.fragments(0)]
        self._run(
            [*map(Refill, timeline.blocks), BARRIER, *first_reads],
            state,
            work.origin,
            work.first,
            clamped(work.first + 1),
        )
        self._advance(state)
        zeros = mlir.constant(0, vectors.of(self._mma.m * self._mma.n // self._lanes, mlir.element(self._patch.dtype)))
        state |= {place: [zeros] for place in itertools.product(*map(range, self._repeats))}

        sizes = {key: len(values) for key, values in state.items()}
        with builder.loop(work.first + 1, work.stop, carry=_flattened(state, sizes)) as loop:
            state = _regrouped(loop.values, sizes)
            events = timeline.interwave() if interwave else timeline.intrawave()
            self._run(events, state, work.origin, loop.index, clamped(loop.index + 1))
            self._advance(state)
            loop.values = _flattened(state, sizes)
        state = _regrouped(loop.values, sizes)
        self._run(timeline.last_step(), state, work.origin, work.stop, work.stop)
        return state

    def _run(self, events: Sequence[Any], state: _State, origin: Point, staged: Index, fetched: Index) -> None:
        """Emit events in this very order. `Refill` writes step `staged` to LDS and loads step `fetched`."""
        for event, following in itertools.zip_longest(events, events[1:]):
            if isinstance(event, Multiply):
                place = event.a.repeat, event.b.repeat
                state[place] = [self._multiply(state[event.a][0], state[event.b][0], event.part, state[place][0])]
            elif isinstance(event, Read):
                state[event if event.is_ahead else event.fragment] = [
                    self._read(event.fragment, (staged + (not event.is_ahead)) % 2)
                ]
            elif isinstance(event, Refill):
                _, operand, round_ = event.block
                self._tiles[operand].stage(origin, staged, round_, state[event.block])
                state[event.block] = self._fetch(event.block, origin, fetched, (staged + 1) % 2)
            elif event == BARRIER:
                self.barrier()
            else:
                rocdl.s_setprio(int(event == URGENT))
            if type(following) is not type(event):
                rocdl.sched_barrier(mlir.attribute("#rocdl.sched_group_mask<none>"))

    def barrier(self) -> None:
        if self._is_direct:
            direct.wait_for_loads()
        self._kernel.barrier()

    def _advance(self, state: _State) -> None:
        for fragment in self._timeline.fragments(0):
            state[fragment] = state.pop(Read(fragment, is_ahead=True))

    def _fetch(self, block: Any, origin: Point, step: Index, buffer: Index) -> list[Value]:
        _, operand, round_ = block
        return self._tiles[operand].fetch(origin, step, round_, buffer)

    def _wave_corner(self, thread: Index) -> list[Index]:
        wave = thread // self._lanes
        places = wave // self._waves[1], wave % self._waves[1]
        return [place * repeats * self._mma.m for place, repeats in zip(places, self._repeats, strict=True)]

    def _read(self, fragment: Fragment, buffer: Index) -> Value:
        row = self._wave_corner(self._kernel.thread)[fragment.operand] + fragment.repeat * self._mma.m
        return self._tiles[fragment.operand].read(row, fragment.k_slice, buffer)

    def _multiply(self, a: Value, b: Value, part: int, sums: Value) -> Value:
        operands = []
        for words, dtype in ((a, self._mma.a), (b, self._mma.b)):
            per_word = getattr(words.type, "shape", [1])[0] * getattr(words.type, "element_type", words.type).width // 8
            elements = vectors.bitcast(words, vectors.of(per_word // dtype.size, mlir.element(dtype)))
            elements = vectors.take(elements, range(part * self._per_mma, (part + 1) * self._per_mma))
            if dtype.is_fp8:
                elements = arith.bitcast(ir.VectorType.get([self._per_mma], mlir.element(dtype)), elements)
            operands.append(elements if self._per_mma > 1 else vectors.item(elements, 0))
        # A lane's sums run along the first operand's rows, so that one is the output's contiguous side.
        if self._patch.axis == N:
            operands.reverse()
        return _INSTRUCTIONS[self._kernel.target.mma_name](*self._mma.shape, *operands, sums)

    def patches(self, state: _State) -> Sums:
        shape, size, thread = self._patch, self._mma.m, self._kernel.fresh_thread()
        lane, along = thread % self._lanes, int(shape.axis == N)
        # The lane groups' runs alternate, and each goes to LDS in as few writes as can be.
        run, length = self._mma.run, min(self._mma.run, WIDEST // shape.dtype.size)
        groups, together = self._lanes // size, shape.run // size

        def pieces(first: tuple[int, int]) -> list[tuple[Point, Value]]:
            found = []
            for i in range(together):
                (sums,) = state[first[0] + i * (1 - along), first[1] + i * along]
                for j, piece in enumerate(vectors.split(sums, length)):
                    number, within = divmod(j * length, run)
                    position = i * size + (number * groups + lane // size) * run + within
                    found.append(({shape.axis: position, shape.across: lane % size}, piece))
            return found  # type: ignore[return-value]

        corner = self._wave_corner(thread)
        firsts = itertools.product(
            *(range(0, n, together if side == along else 1) for side, n in enumerate(self._repeats))
        )
        patches = [
            Patch({M: corner[0] + i * size, N: corner[1] + j * size}, functools.partial(pieces, (i, j)))
            for i, j in firsts
        ]
        return Sums(shape, patches, self._lds, index(thread // self._lanes * shape.bytes), lane, _SPARE_REGISTERS)


def _flattened(state: _State, sizes: dict[Any, int]) -> list[Value]:
    return [value for key in sizes for value in state[key]]


def _regrouped(values: Sequence[Value], sizes: dict[Any, int]) -> _State:
    remaining = iter(values)
    return {key: list(itertools.islice(remaining, size)) for key, size in sizes.items()}
