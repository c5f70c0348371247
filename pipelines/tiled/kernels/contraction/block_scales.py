"""The scales of a block of K, as the lanes that hold its partial sums need them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from iree.compiler.dialects import arith, math

from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.graph.expressions import choose
from ck_mlir.pipelines.tiled.graph.gemm import K, M, N
from ck_mlir.pipelines.tiled.graph.nodes import Apply, Constant, Node, loads, rewrite, walk
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.tile_view import TileView
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.pipelines.tiled.lang.view import Point, shared_by
from ck_mlir.symbolic import Index, ceil_div, variable, within

_KEEP_FINITE = ("arith.extf", "arith.bitcast", "arith.mulf")  # of a masked load


def guarded_by_blocks(scale: Node, tiling: Tiling) -> Node:
    """It reads nothing for a block that lies beyond the problem. Positions in one block still share their load."""
    edges = {}
    for axis in tiling.edges.keys() & scale.variables:
        count = shared_by(scale, axis)
        edges[axis] = within(variable(axis), ceil_div(tiling.problem.extents[axis], count) * count)
    guarded = rewrite([scale], {}, edges)[scale]
    is_computed = any(isinstance(node, Apply) and node.name not in _KEEP_FINITE for node in walk([scale]))
    # Beyond K the partial sums are 0, and so is a load. A function of it may be infinite, and would make NaN of them.
    return choose(edges[K], guarded, Constant(scale.type, 1)) if is_computed and K in edges else guarded


class ScaleLoader:
    """For accumulators of this layout. `k` is always the first of a block."""

    def __init__(self, kernel: KernelBuilder, tiling: Tiling, layout: Layout) -> None:
        scales = tiling.problem.scales
        self._kernel, self._layout = kernel, layout
        sides = ((scales.a, M), (scales.b, N)) if scales else ()
        self._scales = [(guarded_by_blocks(node, tiling), axis) for node, axis in sides if node]

    def _views(self, origin: Point, k: Index) -> Iterator[tuple[Node, TileView]]:
        for node, axis in self._scales:
            layout = self._layout.without(M if axis == N else N)
            yield node, TileView(self._kernel, layout, axis, layout.vector_width(axis), {**origin, K: k})

    def fetch(self, origin: Point, k: Index) -> list[Value]:
        """Start the loads."""
        return [word for node, view in self._views(origin, k) for word in view.fetch(loads(node))]

    def tiles(self, origin: Point, k: Index, fetched: Sequence[Value], width: int) -> list[Tile]:
        """A's scales and B's, as far as they have any, with a value for each accumulator."""
        words, found = iter(fetched), []
        for node, view in self._views(origin, k):
            view.receive(loads(node), words)
            found.append(view.evaluate(node).broadcast(self._layout, width))
        return found

    def add(self, total: Tile, partial: Tile, origin: Point, k: Index, fetched: Sequence[Value]) -> Tile:
        """`total + partial * scales`."""
        return total.map(add_scaled, partial, *self.tiles(origin, k, fetched, total.width))


def add_scaled(total: Value, partial: Value, *scales: Value) -> Value:
    """On one run. The partial sums may be integers."""
    partial = partial if partial.type == total.type else arith.sitofp(total.type, partial)
    if not scales:
        return arith.addf(total, partial)
    return math.fma(partial, scales[0] if len(scales) == 1 else arith.mulf(*scales), total)
