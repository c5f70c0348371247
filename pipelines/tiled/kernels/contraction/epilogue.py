"""From a tile's finished sums to memory: the fused epilogue."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.graph.function import Store
from ck_mlir.pipelines.tiled.graph.gemm import GemmView, M, N
from ck_mlir.pipelines.tiled.kernels.contraction import row_totals
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.pipelines.tiled.lang.view import Point, View, contiguous_axis, store_length, write_run
from ck_mlir.targets import Target


class Sink(Protocol):
    """Takes `count` consecutive sums of each product along `axis` from each lane."""

    axis: str
    count: int

    def fetch(self, at: Point) -> list[Value]:
        """Start the loads that `finish` needs."""

    def finish(self, at: Point, sums: Sequence[Value], fetched: Sequence[Value]) -> None: ...


def registers_of(words: Iterable[Value]) -> int:
    """What loads in flight occupy. One that serves twice counts once."""
    return sum(getattr(word.type, "shape", [1])[0] for word in set(words))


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
        self._kernel.look_up((store.offset for store in self._problem.stores), at)  # so that no store waits for that
        return self._view.fetch(at)

    def finish(self, at: Point, sums: Sequence[Value], fetched: Sequence[Value]) -> None:
        values = iter(self._view.finish(at, fetched, dict(zip(self._problem.sums, sums, strict=True))))
        for store in self._problem.stores:
            write_run(self._kernel, store, at, self.axis, self._tiling.inside(M, N), next(values))
        for number, terms in enumerate(values):
            row_totals.store_run(self._kernel, self._tiling, number, self._run, at, terms)
