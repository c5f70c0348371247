"""One wave's product over the k that share a scale. A and B go from memory to its registers, and are unpacked there."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.graph.expressions import choose, widened
from ck_mlir.pipelines.tiled.graph.gemm import K, M, N
from ck_mlir.pipelines.tiled.graph.nodes import Constant, Load, Node, loads, rewrite, substituted, walk
from ck_mlir.pipelines.tiled.kernels.contraction.block_scales import ScaleLoader
from ck_mlir.pipelines.tiled.kernels.contraction.skinny.shape import SkinnyShape
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.tile_view import TileView
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.pipelines.tiled.lang.view import Point, access_of, shared_by
from ck_mlir.symbolic import ALWAYS, Mask, minimum, variable


class _Operand:
    """Each tensor is loaded along the axis in which it lies, and what is the same all along K is computed once."""

    def __init__(self, kernel: KernelBuilder, node: Node, layout: Layout, axis: str, at: Point, used: Mask) -> None:
        self._kernel, self._node, self._layout, self._at = kernel, node, layout, at
        depth, self._run, across = layout.extent(K), layout.vector_width(K), layout.fastest(axis)
        width, self._parts = across.vector_width(axis), {}
        shared = {x for x in walk([node]) if loads(x) and shared_by(x, K, depth) == depth}
        for part in walk([node], stop=shared):
            if part in shared:
                self._parts[part] = TileView(kernel, across.without(K), axis, width, at, used=used)
            elif isinstance(part, Load):
                lies_across = access_of(part, axis, width).elements > access_of(part, K, self._run).elements
                form = (across, axis, width) if lies_across else (layout, K, self._run)
                self._parts[part] = TileView(kernel, *form, at, used=used)
        for part, view in self._parts.items():
            view.fetch(loads(part))

    def fragments(self, length: int) -> list[list[Value]]:
        """For each of the lane's rows or columns, its k in pieces of that length."""
        known = {part: view.evaluate(part) for part, view in self._parts.items()}
        tile = TileView(self._kernel, self._layout, K, self._run, self._at, known).evaluate(self._node)
        pieces = [x for run in tile.broadcast(self._layout, self._run).runs for x in vectors.split(run, length)]
        count = len(pieces) // self._layout.without(K).register_count
        return [pieces[i : i + count] for i in range(0, len(pieces), count)]


class Slice:
    """Making one starts its loads. `tiling` has the edges that it may overhang, and `at` is its corner."""

    def __init__(self, kernel: KernelBuilder, tiling: Tiling, shape: SkinnyShape, at: Point) -> None:
        self._shape, self._at, self._has_scales = shape, at, tiling.problem.scales is not None
        mma, products = shape.instruction.mma, tiling.products
        self._bs = [_Operand(kernel, x.operand(1, mma.b).node, shape.b, N, at, tiling.inside(N)) for x in products]
        self._a = _Operand(kernel, widened(_with_clamped_rows(tiling), mma.a), shape.a, M, at, ALWAYS)
        self._scales = [ScaleLoader(kernel, x, shape.sums) for x in products]
        self._scale_words = [x.fetch(at, at[K]) for x in self._scales]

    def added(self, totals: Sequence[Tile]) -> list[Tile]:
        """Each product's sums, with this slice's."""
        length, results = self._shape.instruction.k_per_lane, []
        a = self._a.fragments(length)
        for total, b, scales, words in zip(totals, self._bs, self._scales, self._scale_words, strict=True):
            start = total.map(lambda run: mlir.constant(0, run.type)) if self._has_scales else total
            sums = self._multiplied(a, b.fragments(length), start)
            results.append(scales.add(total, sums, self._at, self._at[K], words) if self._has_scales else sums)
        return results

    def _multiplied(self, a: Sequence[Sequence[Value]], b: Sequence[Sequence[Value]], start: Tile) -> Tile:
        """Column by column, so that few partial sums are live at a time."""
        runs, each = list(start.runs), self._shape.columns_per_issue
        groups = len(b) // each
        for j, k in itertools.product(range(groups), range(len(b[0]))):
            columns = vectors.join([column[k] for column in b[j * each : (j + 1) * each]])
            for i, row in enumerate(a):
                runs[i * groups + j] = self._shape.instruction.issue(row[k], columns, runs[i * groups + j])
        return start.holding(runs)


def _with_clamped_rows(tiling: Tiling) -> Node:
    """A, zero beyond K. Rows beyond M repeat the last, which costs less than a mask, and their sums are dropped."""
    assert tiling.problem.operands
    a = tiling.problem.operands[0]
    if M in tiling.edges:
        a = substituted(a, {M: minimum(variable(M), tiling.problem.extents[M] - 1)})
    return choose(tiling.inside(K), rewrite([a], {}, {K: tiling.inside(K)})[a], Constant(a.type, 0))
