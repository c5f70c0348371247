"""The tiles of a routed product. A first kernel lists them, since only the device knows how many each expert has."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from iree.compiler.dialects import llvm

from ck_mlir import mlir
from ck_mlir.dtypes import i32
from ck_mlir.pipelines.program import Dispatch
from ck_mlir.pipelines.tiled.graph.gemm import EXPERT, GemmView, K, M, N
from ck_mlir.pipelines.tiled.kernels.contraction.partition import DataParallel, Work
from ck_mlir.pipelines.tiled.kernels.contraction.routing import END, ORDER, SKEW
from ck_mlir.pipelines.tiled.kernels.launcher import Launcher
from ck_mlir.pipelines.tiled.kernels.plan import Workspace
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import Lds
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import ALWAYS, Index, Varies, ceil_div, index, lookup, maximum, minimum, variable, within

# The workspace has the count of tiles along M, and then each one's expert, first row and end.
_TABLE, _FIELDS = "_row_tiles", 3
_MOST_THREADS, _ROWS_AT_ONCE = 1024, 4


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
        return {_TABLE: Workspace(i32, 1 + _FIELDS * self.counts[M]), **order}

    def as_listed(self, kernel: KernelBuilder) -> RoutedTiling:
        """With the counts of this call."""
        listed = copy.copy(self)
        listed._count(_read(kernel, index(0), self.counts[M].high))
        return listed

    def locate(self, kernel: KernelBuilder, tile: Index) -> Point:
        origin = super().locate(kernel, tile)
        entry, rows = 1 + origin[M] // self.block[M] * _FIELDS, self.problem.extents[M].high
        highs = {EXPERT: self.routing.experts - 1, M: rows - 1, END: rows}
        found = {name: _read(kernel, entry + i, high) for i, (name, high) in enumerate(highs.items())}
        return {**origin, **found, SKEW: index(0)}


def _read(kernel: KernelBuilder, offset: Index, high: int) -> Index:
    word = kernel.builder.integer(kernel.uniform(lookup(_TABLE, offset, [], [])))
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


def list_tiles(launcher: Launcher, symbol: str, tiling: RoutedTiling) -> None:
    """One workgroup does it all. Its sort need not be stable, since no row's result depends on its neighbours."""
    experts, rows = tiling.routing.experts, tiling.problem.extents[M]
    most = max(experts, 0 if tiling.routing.key is None else -(-rows.high // _ROWS_AT_ONCE))
    threads = min(-(-most // 64) * 64, _MOST_THREADS)
    size = -(-2 * experts * i32.size // 16) * 16
    with launcher.kernel(Dispatch(symbol, index(1), threads, size)) as kernel:
        _Lister(kernel, Lds(kernel.builder, size), tiling).emit()


class _Lister:
    """LDS has each expert's count of rows, and then the place of each one's next row."""

    def __init__(self, kernel: KernelBuilder, lds: Lds, tiling: RoutedTiling) -> None:
        self._kernel, self._builder, self._lds, self._tiling = kernel, kernel.builder, lds, tiling
        self._routing, self._rows = tiling.routing, tiling.problem.extents[M]

    def emit(self) -> None:
        kernel, routing, experts = self._kernel, self._routing, self._routing.experts
        with self._shared(experts) as expert:
            start, end = (x.substitute({EXPERT: expert}) for x in routing.run or (index(0), index(0)))
            self._write(expert, maximum(end - start, 0))
        kernel.barrier()
        if routing.key is not None:
            self._tally(0)
            kernel.barrier()
        with self._shared(experts) as expert:
            self._list(expert)
        if routing.key is not None:
            kernel.barrier()
            self._tally(experts)

    @contextmanager
    def _shared(self, count: Index | int, each: int = 1) -> Iterator[Index]:
        kernel = self._kernel
        with self._builder.loop(kernel.thread, count, kernel.threads * each, varies=Varies.THREAD) as loop:
            yield loop.index

    def _write(self, counter: Index, value: Index) -> None:
        self._lds.write(counter * i32.size, vectors.pack([self._builder.integer(value)]))

    def _count(self, expert: Index) -> Index:
        word = self._lds.read_scalar(expert * i32.size, mlir.integer(32))
        return self._builder.bind(word, Varies.THREAD, self._rows.high)

    def _tally(self, counters: int) -> None:
        """Add 1 to a counter for each row. At the second counters, that gives the row its place."""
        kernel, builder, key = self._kernel, self._builder, self._routing.key
        assert key is not None
        with self._shared(self._rows, _ROWS_AT_ONCE) as first:
            rows = [first + i * kernel.threads for i in range(_ROWS_AT_ONCE)]
            last = builder.settle(maximum(self._rows - 1, 0))
            keys = [builder.settle(key.substitute({M: builder.settle(minimum(row, last))})) for row in rows]
            for row, expert in zip(rows, keys, strict=True):
                with builder.when(within(row, self._rows)):
                    pointer, ordering = self._lds.pointer((counters + expert) * i32.size), llvm.AtomicOrdering.monotonic
                    scope = "workgroup" if kernel.target.is_amd else "block"
                    old = llvm.atomicrmw(llvm.AtomicBinOp.add, pointer, builder.integer(1), ordering, syncscope=scope)
                    if counters:
                        self._store(ORDER, builder.bind(old, Varies.THREAD, self._rows.high), row)

    def _list(self, expert: Index) -> None:
        """Runs that overlap could make more tiles than the table has room for. Those are left out."""
        builder, routing, height, room = self._builder, self._routing, self._tiling.block[M], self._tiling.counts[M]
        zero = builder.integer(0)
        with builder.loop(0, expert, carry=[zero, zero], varies=Varies.THREAD, unroll=8) as earlier:
            rows, tiles, count = *(builder.bind(x, Varies.THREAD) for x in earlier.values), self._count(earlier.index)
            earlier.values = [
                builder.integer(rows + count),
                builder.integer(minimum(tiles + ceil_div(count, height), room)),
            ]
        rows, tiles = (builder.bind(x, Varies.THREAD) for x in earlier.values)
        start, count = routing.run[0].substitute({EXPERT: expert}) if routing.run else rows, self._count(expert)
        self._write(routing.experts + expert, start)
        stop = builder.settle(minimum(tiles + ceil_div(count, height), room))
        with builder.loop(tiles, stop, varies=Varies.THREAD) as tile:
            for i, field in enumerate((expert, start + (tile.index - tiles) * height, start + count)):
                self._store(_TABLE, 1 + tile.index * _FIELDS + i, field)
        with builder.when(within(routing.experts - 1 - expert, 1)):
            self._store(_TABLE, index(0), stop)

    def _store(self, workspace: str, offset: Index, value: Index) -> None:
        self._kernel.memory.store(workspace, offset, ALWAYS, vectors.pack([self._builder.integer(value)]))
