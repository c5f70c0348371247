"""Adding up the sums of the waves that shared K, in a fixed order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ck_mlir.dtypes import f32
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.graph.gemm import M, N
from ck_mlir.pipelines.tiled.kernels.contraction.epilogue import Sink
from ck_mlir.pipelines.tiled.kernels.contraction.skinny.shape import SUMS_PER_ACCESS
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout, Place
from ck_mlir.pipelines.tiled.lang.memory import WIDEST, Lds
from ck_mlir.pipelines.tiled.lang.reduction import pairwise
from ck_mlir.pipelines.tiled.lang.shared import SharedTile
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import Index, index, variable, within


@dataclass(frozen=True)
class Stack:
    """So many parts of each product's sums, in LDS. Rows are padded, so that they start in different banks."""

    parts: int
    products: int
    rows: int
    columns: int

    @property
    def _pitch(self) -> int:
        return self.columns * f32.size + WIDEST

    @property
    def bytes(self) -> int:
        return int(self.start_of(self.parts, 0))

    def start_of(self, part: Index | int, product: int) -> Index:
        return index(part * self.products + product) * self.rows * self._pitch

    def address(self, place: Place) -> Index:
        return place[M] * self._pitch + place[N] * f32.size

    def run(self, axis: str) -> int:
        """The most that one lane finishes at a time."""
        return math.gcd(self.columns if axis == N else self.rows, SUMS_PER_ACCESS)


class Totals:
    """It takes CShuffle's place. `part` is the wave's number along K."""

    def __init__(self, kernel: KernelBuilder, lds: Lds, stack: Stack, per_lane: int, part: Index) -> None:
        self._kernel, self._lds, self._stack, self.per_lane, self._part = kernel, lds, stack, per_lane, part

    def drain(self, origin: Point, multiply: Callable[[], Sequence[Tile]], sink: Sink) -> None:
        kernel, extents = self._kernel, {N: self._stack.columns, M: self._stack.rows}
        layout = Layout.in_memory_order({sink.axis: extents[sink.axis], **extents}, sink.count)
        # A thread may stand for several of the layout's.
        threads = [kernel.thread + first for first in range(0, layout.thread_count, kernel.threads)]
        points = [layout.at(thread).from_origin(origin) for thread in threads]
        fetched = list(map(sink.fetch, points))
        for product, sums in enumerate(multiply()):
            by_columns = sums.broadcast(sums.layout.fastest(N), 1)
            self._tile(self._part, product, kernel.thread).write(by_columns, within(variable(M), extents[M]))
        kernel.barrier()
        for thread, at, words in zip(threads, points, fetched, strict=True):
            with kernel.builder.when(within(thread, layout.thread_count)):
                sink.finish(at, [self._added(x, layout, thread) for x in range(self._stack.products)], words)

    def _tile(self, part: Index | int, product: int, thread: Index) -> SharedTile:
        start = self._stack.start_of(part, product)
        return SharedTile(self._kernel, self._lds, start, f32, self._stack.address, N, thread)

    def _added(self, product: int, layout: Layout, thread: Index) -> Value:
        tiles = (self._tile(part, product, thread) for part in range(self._stack.parts))
        return pairwise("arith.addf", [tile.read(layout, layout.register_count).runs[0] for tile in tiles])
