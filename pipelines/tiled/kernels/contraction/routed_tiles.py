"""The tiles of a routed product. Only the device knows how many each expert has, so they are read from a list."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from ck_mlir.dtypes import i32
from ck_mlir.pipelines.tiled.graph.gemm import EXPERT, GemmView, K, M, N
from ck_mlir.pipelines.tiled.kernels.contraction.partition import DataParallel, Work
from ck_mlir.pipelines.tiled.kernels.contraction.routing import END, ORDER, SKEW
from ck_mlir.pipelines.tiled.kernels.plan import Workspace
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import Index, Varies, index, lookup, maximum, minimum, variable, within

# The workspace has the count of tiles along M, and then each one's expert, first row and end.
TILE_TABLE, FIELDS = "_row_tiles", 3


class RoutedTiling(Tiling):
    """Its counts are the most that any routing needs."""

    regular_axes = (N, K)

    def __init__(self, problem: GemmView, block: tuple[int, int, int]) -> None:
        super().__init__(problem, block, grouped=False)
        assert problem.routing
        self.routing, rows = problem.routing, problem.extents[M]
        self.edges[M] = within(variable(M), rows)
        self._count(maximum(minimum(rows // block[0] + self.routing.experts, rows), 1))

    def _count(self, row_tiles: Index) -> None:
        self.counts = {**self.counts, M: row_tiles}
        self.tiles = self.own_tiles = row_tiles * self.counts[N]

    @property
    def workspaces(self) -> dict[str, Workspace]:
        order = {} if self.routing.key is None else {ORDER: Workspace(i32, self.problem.extents[M])}
        return {TILE_TABLE: Workspace(i32, 1 + FIELDS * self.counts[M]), **order}

    def as_listed(self, kernel: KernelBuilder) -> RoutedTiling:
        """With the counts of this call."""
        listed = copy.copy(self)
        listed._count(_read(kernel, index(0), self.counts[M].high))
        return listed

    def locate(self, kernel: KernelBuilder, tile: Index) -> Point:
        origin = super().locate(kernel, tile)
        entry, rows = 1 + origin[M] // self.block[M] * FIELDS, self.problem.extents[M].high
        highs = {EXPERT: self.routing.experts - 1, M: rows - 1, END: rows}
        found = {name: _read(kernel, entry + i, high) for i, (name, high) in enumerate(highs.items())}
        return {**origin, **found, SKEW: index(0)}


def _read(kernel: KernelBuilder, offset: Index, high: int) -> Index:
    word = kernel.builder.integer(kernel.uniform(lookup(TILE_TABLE, offset, [], [])))
    return kernel.builder.bind(word, Varies.TILE, high)


class RoutedPartition(DataParallel):
    """The grid is for the most tiles. Those that there are go to its first workgroups."""

    def __init__(self, tiling: RoutedTiling, resident: int | None) -> None:
        super().__init__(tiling, resident)
        self._routed, self._resident = tiling, resident

    @contextmanager
    def work(self, kernel: KernelBuilder) -> Iterator[Work]:
        listed = DataParallel(self._routed.as_listed(kernel), self._resident)
        with kernel.builder.when(within(kernel.workgroup, listed.grid)), listed.work(kernel) as work:
            yield work
