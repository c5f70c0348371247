"""The kernel that lists a routed product's tiles, and sorts its rows by their experts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from iree.compiler.dialects import llvm

from ck_mlir import mlir
from ck_mlir.dtypes import i32
from ck_mlir.pipelines.program import Dispatch
from ck_mlir.pipelines.tiled.graph.gemm import EXPERT, M
from ck_mlir.pipelines.tiled.kernels.contraction.routed_tiles import FIELDS, TILE_TABLE, RoutedTiling
from ck_mlir.pipelines.tiled.kernels.contraction.routing import ORDER
from ck_mlir.pipelines.tiled.kernels.launcher import Launcher
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import Lds
from ck_mlir.symbolic import ALWAYS, Index, Varies, ceil_div, index, maximum, minimum, within

_MOST_THREADS, _ROWS_AT_ONCE = 1024, 4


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
                self._store(TILE_TABLE, 1 + tile.index * FIELDS + i, field)
        with builder.when(within(routing.experts - 1 - expert, 1)):
            self._store(TILE_TABLE, index(0), stop)

    def _store(self, workspace: str, offset: Index, value: Index) -> None:
        self._kernel.memory.store(workspace, offset, ALWAYS, vectors.pack([self._builder.integer(value)]))
