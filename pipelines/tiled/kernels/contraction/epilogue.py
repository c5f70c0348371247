"""From sums to memory: the fused epilogue, or a slot for partial sums."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Protocol

from iree.compiler.dialects import arith

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.graph.combiners import identity
from ck_mlir.pipelines.tiled.graph.function import Store
from ck_mlir.pipelines.tiled.graph.gemm import BATCH, GemmView, M, N, RowReduction
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.pipelines.tiled.lang.view import Point, View, contiguous_axis, run_length, runs, store_length, write_run
from ck_mlir.symbolic import Index, Mask, ceil_div, within
from ck_mlir.targets import Target

PARTIAL_SUMS, PARTIAL_ROWS = "_sums", "_rows"  # the workspaces' names


class Sink(Protocol):
    """Takes `count` consecutive sums along `axis` from each lane."""

    axis: str
    count: int

    def fetch(self, at: Point) -> list[Value]:
        """Start the loads that `finish` needs."""

    def finish(self, at: Point, sums: Value, fetched: Sequence[Value]) -> None: ...


def output_axis(problem: GemmView) -> str:
    """The axis along which lanes hold the result."""
    if problem.reductions or not problem.stores:
        return N
    return contiguous_axis(problem.stores[0].offset, problem.stores[0].mask, (N, M))


def per_lane(tiling: Tiling, run: int, most: int, target: Target) -> int:
    """How many sums a lane takes at a time: what one store holds, so that neighbouring lanes coalesce."""
    return max([*(_store_length(tiling, store, most) for store in tiling.problem.stores), run // target.wave_size, 1])


def _store_length(tiling: Tiling, store: Store, most: int) -> int:
    return store_length(store, tiling.inside(M, N), output_axis(tiling.problem), most)


class Epilogue:
    """`run` consecutive positions along the output's axis lie in consecutive lanes of one wave."""

    def __init__(self, kernel: KernelBuilder, tiling: Tiling, run: int, most: int) -> None:
        self._kernel, self._tiling, self._problem = kernel, tiling, tiling.problem
        self.axis, self._run = output_axis(tiling.problem), run
        self.count = per_lane(tiling, run, most, kernel.target)
        roots = [*(x.value for x in self._problem.stores), *(x.value for x in self._problem.reductions)]
        self._view = View(kernel, tiling.guarded(roots), self.axis, self.count)

    def fetch(self, at: Point) -> list[Value]:
        return self._view.fetch(at)

    def finish(self, at: Point, sums: Value, fetched: Sequence[Value]) -> None:
        values = iter(self._view.finish(at, fetched, {self._problem.sum: sums}))
        for store in self._problem.stores:
            write_run(self._kernel, store, at, self.axis, self._tiling.inside(M, N), next(values))
        for number, reduction in enumerate(self._problem.reductions):
            self._reduce(number, reduction, at, next(values))

    def _reduce(self, number: int, reduction: RowReduction, at: Point, terms: Value) -> None:
        """Combine one run of a row. A last kernel combines the runs."""
        inside, parts = self._tiling.inside(N), []
        length = run_length(None, inside, N, self.count)
        for start, piece in zip(runs(at, N, self.count, length), vectors.split(terms, length), strict=True):
            part = _combine_all(reduction, [vectors.item(piece, i) for i in range(length)])
            parts.append(
                arith.select(self._kernel.builder.test(inside.substitute(start)), part, neutral(reduction, part.type))
            )
        own = _combine_all(reduction, parts)
        total = across_lanes(self._kernel, reduction, own, self._run // self.count)
        row = at[BATCH] * self._problem.extents[M] + at[M]
        offset = row * runs_per_row(self._problem, self._run) + at[N] // self._run
        mask = self._tiling.inside(M, N).substitute(at) & within(at[N] % self._run, 1)
        self._kernel.memory.store(f"{PARTIAL_ROWS}{number}", offset, mask, vectors.pack([total]))


class Slot:
    """A tile of partial sums in the workspace, laid out as the output is."""

    def __init__(self, kernel: KernelBuilder, tiling: Tiling, origin: Point, slot: Index, most: int) -> None:
        self._memory, self._tiling, self._origin, self._slot = kernel.memory, tiling, origin, slot
        self.axis, self._dtype = output_axis(tiling.problem), tiling.problem.accumulator
        self.count = min(WIDEST // self._dtype.size, most)

    def _place(self, at: Point) -> tuple[Index, Mask]:
        block, across = self._tiling.block, M if self.axis == N else N
        within_tile = (at[across] - self._origin[across]) * block[self.axis] + at[self.axis] - self._origin[self.axis]
        return self._slot * block[M] * block[N] + within_tile, self._tiling.inside(M, N).substitute(at)

    def fetch(self, at: Point) -> list[Value]:
        return []

    def finish(self, at: Point, sums: Value, fetched: Sequence[Value]) -> None:
        self._memory.store(PARTIAL_SUMS, *self._place(at), sums)

    def read(self, at: Point, count: int) -> Value:
        """Beyond the problem's edge the values mean nothing."""
        piece = vectors.of(self.count, mlir.element(self._dtype))
        words = [
            self._memory.load(PARTIAL_SUMS, *self._place(x), self.count) for x in runs(at, self.axis, count, self.count)
        ]
        return vectors.join([vectors.bitcast(word, piece) for word in words])


def runs_per_row(problem: GemmView, run: int) -> Index:
    return ceil_div(problem.extents[N], run)


def neutral(reduction: RowReduction, value_type: mlir.Type) -> Value:
    return mlir.constant(identity(reduction.combiner, value_type), value_type)


def combine(reduction: RowReduction, x: Value, y: Value) -> Value:
    return vectors.apply(reduction.combiner, x.type, x, y)


def _combine_all(reduction: RowReduction, values: Sequence[Value]) -> Value:
    return functools.reduce(lambda x, y: combine(reduction, x, y), values)


def across_lanes(kernel: KernelBuilder, reduction: RowReduction, value: Value, lanes: int) -> Value:
    """Every one of `lanes` consecutive lanes gets the combination of their values."""
    for bit in range(lanes.bit_length() - 1):
        value = combine(reduction, value, kernel.exchange(value, 1 << bit))
    return value
