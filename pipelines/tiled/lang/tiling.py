"""A problem cut into tiles: how many there are, their order, and the masks at their ragged edges."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass

from ck_mlir.dtypes import DType
from ck_mlir.pipelines.program import TILES
from ck_mlir.pipelines.tiled.graph.expressions import choose, widened
from ck_mlir.pipelines.tiled.graph.gemm import BATCH, GemmView, K, M, N
from ck_mlir.pipelines.tiled.graph.loops import overhung
from ck_mlir.pipelines.tiled.graph.nodes import Constant, Load, Node, loads, rewrite, walk
from ck_mlir.pipelines.tiled.lang import groups
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.pipelines.tiled.lang.narrow import Nibble
from ck_mlir.pipelines.tiled.lang.view import Point, access_length, access_of, contiguous_axis
from ck_mlir.symbolic import ALWAYS, Index, Mask, all_of, ceil_div, index, maximum, minimum

_BAND = 8  # tile rows that are walked together, so that neighbours in time share A and B in L2


@dataclass(frozen=True)
class TileOperand:
    """A or B as the main loop sees it: in the matrix instruction's type, and zero beyond K."""

    node: Node
    dtype: DType
    axis: str  # M or N
    rows: int
    contiguous: str  # K or `axis`

    @property
    def accesses(self) -> int:
        """How many loads 16 bytes of the tile take."""
        count = WIDEST // self.dtype.size
        if isinstance(self.node, Load):  # which a copy may move as it lies, so an element that is repeated counts
            return count // access_length(self.node, self.contiguous, count)
        return sum(count // access_of(load, self.contiguous, count).positions for load in loads(self.node))


class Tiling:
    regular_axes: tuple[str, ...] = (M, N, K)  # along which tiles begin at multiples of their extent

    def __init__(self, problem: GemmView, block: tuple[int, int, int], grouped: bool) -> None:
        self.problem, self.is_grouped = problem, grouped
        self.block = dict(zip((M, N, K), block, strict=True))
        self.counts = {axis: maximum(ceil_div(problem.extents[axis], size), 1) for axis, size in self.block.items()}
        self.steps = self.counts[K]
        self.own_tiles = problem.extents[BATCH] * self.counts[M] * self.counts[N]
        self.tiles = index(TILES) if grouped else self.own_tiles
        self.edges = overhung({axis: problem.extents[axis] for axis in self.block}, self.block.__getitem__)

    @property
    def products(self) -> list[Tiling]:
        """The same tiles for each of the problem's products."""
        found = [copy.copy(self) for _ in self.problem.products]
        for tiling, product in zip(found, self.problem.products, strict=True):
            tiling.problem = product
        return found

    def inside(self, *axes: str) -> Mask:
        return all_of(self.edges.get(axis, ALWAYS) for axis in axes)

    def guarded(self, roots: Sequence[Node]) -> list[Node]:
        """The same expressions, reading nothing where a tile overhangs the problem."""
        new = rewrite(roots, {}, self.edges)
        return [new[root] for root in roots]

    def operand(self, which: int, dtype: DType) -> TileOperand:
        assert self.problem.operands
        axis, (node,) = (M, N)[which], self.guarded([self.problem.operands[which]])
        # Masking a plain load is free, and spares the memory system a row that is broadcast over the tile.
        node = choose(self.inside(K, axis) if isinstance(node, Load) else self.inside(K), node, Constant(node.type, 0))
        return TileOperand(widened(node, dtype), dtype, axis, self.block[axis], contiguous_in(self.problem, which))

    def locate(self, kernel: KernelBuilder, tile: Index) -> Point:
        """The first batch, row and column of a tile."""
        settle, rows, columns = kernel.builder.settle, self.counts[M], self.counts[N]
        if self.is_grouped:
            tile = groups.enter_group(kernel, tile)
        batch = index(0) if self.problem.extents[BATCH] == 1 else tile // (rows * columns)
        tile = settle(tile - batch * rows * columns, (rows * columns).high - 1)
        if columns == 1:
            row, column = tile, index(0)
        else:
            top = tile // (_BAND * columns) * _BAND
            height = index(_BAND) if rows.is_multiple_of(_BAND) else minimum(rows - top, _BAND)
            place = settle(tile - top * columns)
            row, column = top + place % height, place // height
        return {
            BATCH: settle(batch, self.problem.extents[BATCH].high - 1),
            M: settle(row, rows.high - 1) * self.block[M],
            N: settle(column, columns.high - 1) * self.block[N],
        }


def packed_words(operand: Node) -> Load | None:
    """The load of its data, if that gives 8 nibbles along K at a time. They are unpacked along K however they lie."""
    word = next((node.operands[0] for node in walk([operand]) if isinstance(node, Nibble)), None)
    return word if isinstance(word, Load) and K in word.variables and access_of(word, K, 8).positions == 8 else None


def contiguous_in(problem: GemmView, which: int) -> str:
    """The axis along which A (0) or B (1) is read."""
    assert problem.operands
    sources = [] if packed_words(problem.operands[which]) else loads(problem.operands[which])
    return contiguous_axis(sources[0].offset, sources[0].mask, (K, (M, N)[which])) if sources else K
