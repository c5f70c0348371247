"""A contraction over any number of loops, and its flattening into batch, M, N and K."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass, field, replace

from ck_mlir import mlir, symbolic
from ck_mlir.dtypes import accumulator_for
from ck_mlir.pipelines.tiled.graph.function import Store, Unsupported
from ck_mlir.pipelines.tiled.graph.gemm import BATCH, GemmView, K, M, N, Routing, RowReduction
from ck_mlir.pipelines.tiled.graph.loops import LONGEST, counter, nominal_stride, slowest_first
from ck_mlir.pipelines.tiled.graph.nodes import Loops, Node, Supplied, loads, substituted
from ck_mlir.symbolic import Index

# A kept loop's axis, by whether A and B depend on it.
_AXES = {(True, True): BATCH, (True, False): M, (False, True): N, (False, False): M}


@dataclass(eq=False)
class Nest:
    """What the matcher has found so far, in terms of the contraction's own loops."""

    loops: Loops
    axes: dict[str, str]  # which axis of the GEMM each loop is part of
    operands: tuple[Node, Node] | None
    sum: Supplied
    stores: list[Store] = field(default_factory=list)
    row_stores: list[Store] = field(default_factory=list)
    twin: tuple[Node, Supplied] | None = None  # a second B, and its product's sum
    key: Index | None = None  # what `EXPERT` stands for in the Bs
    _reductions: list[RowReduction] = field(default_factory=list)

    @staticmethod
    def multiplying(kept: Loops, over: Loops, a: Node, b: Node) -> Nest:
        axes = {loop: _AXES[loop in a.variables, loop in b.variables] for loop in kept} | dict.fromkeys(over, K)
        accumulator = accumulator_for(mlir.dtype_of(a.type), mlir.dtype_of(b.type))
        return Nest({**kept, **over}, axes, (a, b), Supplied(mlir.element(accumulator), "sum"))

    @staticmethod
    def filling(store: Store) -> Nest:
        axes = {loop: N if nominal_stride(store.offset, loop) == 1 else M for loop in store.loops}
        return Nest(store.loops, axes, None, Supplied(store.value.type, "sum"), [store])

    def reduce(self, reduction: RowReduction, over: Set[str]) -> None:
        """Make N the loops that a reduction runs over. Other loops of N become batch loops."""
        assert self.operands
        if self._reductions and over != {loop for loop, axis in self.axes.items() if axis == N}:
            raise Unsupported("two reductions of the contraction's result run along different axes")
        if not over.isdisjoint(self.operands[0].variables):
            # The transposed product has these loops in its rows.
            self.operands = self.operands[1], self.operands[0]
            self.axes = {loop: {M: N, N: M}.get(axis, axis) for loop, axis in self.axes.items()}
        if not over.isdisjoint(self.operands[0].variables):
            raise Unsupported("a reduction of the contraction's result runs along neither its rows nor its columns")
        self.axes = {loop: N if loop in over else BATCH if axis == N else axis for loop, axis in self.axes.items()}
        self._reductions.append(reduction)

    def flattened(self) -> GemmView:
        extents: dict[str, Index] = {}
        values: dict[str, Index] = {}
        for axis in (BATCH, M, N, K):
            loops = self._slowest_first(axis)
            sizes = [self.loops[loop] for loop in loops]
            extents[axis] = symbolic.product(sizes)
            if extents[axis].is_constant and int(extents[axis]) > LONGEST:
                raise OverflowError(f"the GEMM's {axis[1:].upper()} is {extents[axis]}")
            values |= zip(loops, symbolic.delinearize(counter(axis, extents[axis]), sizes), strict=True)
        tile, rows = ({axis: extents[axis] for axis in axes} for axes in ((BATCH, M, N), (BATCH, M)))
        operands = self.operands and (substituted(self.operands[0], values), substituted(self.operands[1], values))
        twin = (
            self.twin
            and operands
            and GemmView(extents, (operands[0], substituted(self.twin[0], values)), self.twin[1], ())
        )
        return GemmView(
            extents,
            operands,
            self.sum,
            tuple(store.over(tile, values) for store in self.stores),
            tuple(replace(x, value=substituted(x.value, values)) for x in self._reductions),
            tuple(store.over(rows, values) for store in self.row_stores),
            twin=twin,
            routing=None if self.key is None else Routing(self.key.high + 1, self.key.substitute(values)),
        )

    def _slowest_first(self, axis: str) -> list[str]:
        """The loops of an axis, in the order that makes the operand which it indexes most contiguous."""
        loops = [loop for loop, owner in self.axes.items() if owner == axis]
        sources = loads(self.operands[axis == N]) if self.operands else self.stores
        return slowest_first(loops, sources[0].offset) if sources else loops
