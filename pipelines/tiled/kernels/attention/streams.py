"""How the tiles of keys and values reach LDS in a `WaveLoop`: in the step that needs them, or a step ahead."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.block_copy import BlockCopy
from ck_mlir.pipelines.tiled.arch.copy import OperandBuffer
from ck_mlir.pipelines.tiled.graph.gemm import K, N
from ck_mlir.pipelines.tiled.kernels.attention.tiles import Work
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import Index, Lookup, Varies, index, maximum, minimum

LATE = "_late"  # 1 for the tile after the last, which is fetched to spare a branch


@dataclass(frozen=True)
class Stream:
    """The tiles of one slab of the keys, or of the values, on their way through one buffer in LDS."""

    copy: BlockCopy
    buffer: OperandBuffer
    slab: int | None

    def place(self, work: Work, step: Index, late: Index | int = 0) -> tuple[Point, Index]:
        if self.slab is None:
            return {**work.values_at(step), LATE: index(late)}, work.block_at(step)
        return {**work.at(step), LATE: index(late)}, index(self.slab)

    def lookups(self, work: Work, step: Index) -> list[Lookup]:
        return self.copy.lookups(self.buffer, *self.place(work, step), K if self.slab is None else N)


class OnTime:
    """Brings each of two groups of streams to LDS in the step that needs it."""

    def __init__(self, kernel: KernelBuilder, work: Work, groups: Sequence[Sequence[Stream]]) -> None:
        self._kernel, self._work, self._groups = kernel, work, groups
        self._last = kernel.uniform(maximum(work.steps - 1, 0))

    def following(self, step: Index) -> Index:
        """The last step's is itself, to spare a branch."""
        return minimum(step + 1, self._last)

    def start(self) -> list[Value]:
        """What the loop carries into its first step. `begin`, and `advance` for each group, give it for the next."""
        return []

    def begin(self, step: Index, arrived: Iterator[Value]) -> list[Value]:
        return []

    def advance(self, group: int, step: Index, arrived: Iterator[Value]) -> list[Value]:
        for stream in self._groups[group]:
            place = stream.place(self._work, step)
            with self._kernel.builder.loop(0, stream.copy.rounds, varies=Varies.STEP | Varies.THREAD) as loop:
                buffer = stream.buffer.as_thread(self._kernel.fresh_thread())
                stream.copy.stage(buffer, *place, loop.index, stream.copy.fetch(buffer, *place, loop.index))
        return []


class Ahead(OnTime):
    """A step's tiles are loaded during the step before, and the numbers of their pages in the one before that."""

    def _lookups(self, step: Index) -> list[Lookup]:
        return [x for group in self._groups for stream in group for x in stream.lookups(self._work, step)]

    def _looked_up(self, step: Index) -> list[Value]:
        return [self._kernel.builder.integer(x.alone) for x in self._lookups(step)]

    def _fetched(self, group: int, step: Index, late: Index | int) -> list[Value]:
        return [
            word
            for stream in self._groups[group]
            for round_ in range(stream.copy.rounds)
            for word in stream.copy.fetch(stream.buffer, *stream.place(self._work, step, late), round_)
        ]

    def start(self) -> list[Value]:
        first, is_empty = index(0), 1 - minimum(self._work.steps, 1)
        pages = self._looked_up(self._kernel.builder.settle(self.following(first)))
        return [*pages, *self._fetched(0, first, is_empty), *self._fetched(1, first, is_empty)]

    def begin(self, step: Index, arrived: Iterator[Value]) -> list[Value]:
        builder = self._kernel.builder
        self._next = builder.settle(self.following(step))
        for lookup in self._lookups(self._next):
            builder.define(lookup.text, next(arrived))
        return self._looked_up(builder.settle(self.following(self._next)))

    def advance(self, group: int, step: Index, arrived: Iterator[Value]) -> list[Value]:
        for stream in self._groups[group]:
            copy = stream.copy
            for round_ in range(copy.rounds):
                words = list(itertools.islice(arrived, copy.addresses // copy.rounds))
                copy.stage(stream.buffer, *stream.place(self._work, step), round_, words)
        return self._fetched(group, self._next, step + 1 - self._next)
