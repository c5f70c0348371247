"""The epilogue on wgmma's accumulators as they lie. TMA writes its results while the next tile is multiplied."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.combiners import identity
from ck_mlir.pipelines.tiled.arch.hopper.boxes import Matrices, TensorMap
from ck_mlir.pipelines.tiled.arch.hopper.slabs import LINE_BYTES
from ck_mlir.pipelines.tiled.arch.hopper.stores import TmaStores, part_slabs
from ck_mlir.pipelines.tiled.graph.expressions import choose
from ck_mlir.pipelines.tiled.graph.gemm import GemmView, M, N
from ck_mlir.pipelines.tiled.graph.nodes import Constant, Node, loads, replaced
from ck_mlir.pipelines.tiled.kernels.contraction import row_totals
from ck_mlir.pipelines.tiled.kernels.contraction.epilogue import registers_of
from ck_mlir.pipelines.tiled.kernels.contraction.hopper_shape import BlockShape
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.tile_view import TileView
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.pipelines.tiled.lang.view import Point, contiguous_axis

_LARGEST_BATCH = 8192  # bytes; TMA starts on one while the next is computed


def stored_matrices(tiling: Tiling, shape: BlockShape) -> Matrices | None:
    """The result, if this epilogue serves the problem."""
    problem = tiling.problem
    if len(problem.stores) != 1 or problem.stores[0].atomic or (problem.reductions and shape.columns != N):
        return None
    # A lane's accumulators would read a whole matrix by 4 bytes at a time. CShuffle reads 16.
    if any({M, N} <= load.variables for load in loads(*_roots(problem))):
        return None
    (store,) = problem.stores
    along, dtype = contiguous_axis(store.offset, store.mask, (N, M)), mlir.dtype_of(store.value.type)
    view = Matrices(store.tensor, dtype, store.offset, store.mask & tiling.inside(M, N), along, M if along == N else N)
    ends = [extent for position, extent in view.mask.tests if along in position.variables]
    has_whole_chunks = all((x * dtype.size).is_multiple_of(WIDEST) for x in ends)
    return view if has_whole_chunks and not view.obstacle() else None


def _roots(problem: GemmView) -> list[Node]:
    return [*(x.value for x in problem.stores), *(x.value for x in problem.reductions)]


class TmaEpilogue:
    """Making one builds no IR. Each warpgroup has at most `room` bytes of shared memory, and uses `bytes`."""

    def __init__(self, tiling: Tiling, shape: BlockShape, view: Matrices, room: int) -> None:
        self._tiling, self._shape, size = tiling, shape, view.dtype.size
        largest = min(room // 2, _LARGEST_BATCH)
        widest = min(LINE_BYTES // size, 1 << (largest // (shape.mma.m * size)).bit_length() - 1)
        columns = math.gcd(shape.adjoining, widest)
        self._extents = {shape.rows: shape.mma.m, shape.columns: columns}
        self.tensor_map = TensorMap(view, part_slabs(self._extents, view.along, view.dtype)).for_rows_of(
            tiling.problem.extents[view.along]
        )
        part_bytes, parts = self.tensor_map.slabs.bytes, shape.own(M) * shape.own(N) // (shape.mma.m * columns)
        self.batch = min(largest // part_bytes, parts)
        self.buffers = min(room // (self.batch * part_bytes), -(-parts // self.batch))
        self.bytes = self.buffers * self.batch * part_bytes

    def drain(
        self, stores: TmaStores, origin: Point, multiply: Callable[[], Sequence[Tile]], spare: tuple[int, int]
    ) -> None:
        """`multiply` gives the accumulators. Loads start early in the registers that are spare during and after it."""
        kernel, shape, tiling, problem = stores.kernel, self._shape, self._tiling, self._tiling.problem
        sums = {x: replace(x, axes=frozenset((M, N))) for x in problem.sums}
        value, *terms = (replaced(x, sums) for x in tiling.guarded(_roots(problem)))
        terms = [
            choose(tiling.inside(N), x, Constant(x.type, identity(reduction.combiner, x.type)))
            for x, reduction in zip(terms, problem.reductions, strict=True)
        ]
        layout, corners = shape.layout.split(self._extents)
        origins = [corners.at(stores.thread, i).from_origin(origin) for i in range(corners.register_count)]
        views = [TileView(kernel, layout, shape.columns, 2, at, used=tiling.inside(M, N)) for at in origins]
        fetched: list[list[Value]] = []

        def fetch_ahead(done: int, registers: int) -> None:
            while len(fetched) < len(views):
                if sum(registers_of(itertools.chain(*x)) for x in (fetched[done:], fetched[-1:])) > registers:
                    break
                fetched.append(views[len(fetched)].fetch(loads(value, *terms)))

        if spare[0] > 0:
            fetch_ahead(0, spare[0])
        batch, totals = [], dict[tuple[int, int], Tile]()
        for done, (view, *parts) in enumerate(zip(views, *(x.parts(self._extents) for x in multiply()), strict=True)):
            fetch_ahead(done, spare[1] + done * layout.register_count // 2)
            view.known |= {x: part.broadcast(layout, 2) for x, part in zip(sums.values(), parts, strict=True)}
            batch.append((view.evaluate(value), origins[done]))
            for number, (term, reduction) in enumerate(zip(terms, problem.reductions, strict=True)):
                key = number, done * self._extents[N] // shape.own(N)
                own = view.evaluate(term).broadcast(layout, 2).reduce_registers(reduction.combiner, N)
                totals[key] = totals[key].combine(reduction.combiner, own) if key in totals else own
            if len(batch) == self.batch or view is views[-1]:
                stores.put(done // self.batch, batch)
                batch = []
        for (number, rows), total in totals.items():
            at = origins[rows * shape.own(N) // self._extents[N]]
            row_totals.store_tile(kernel, tiling, number, shape.own(N), at, total)
