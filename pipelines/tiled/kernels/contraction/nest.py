"""A contraction over any number of loops, and its flattening into batch, M, N and K."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import replace

from ck_mlir import symbolic
from ck_mlir.pipelines.tiled.graph.nodes import Node, Sum, loads, rewrite, walk
from ck_mlir.pipelines.tiled.graph.problem import BATCH, K, M, N, Problem, Reduction, Store, Unsupported
from ck_mlir.signature import MAX_EXTENT
from ck_mlir.symbolic import Index


class Nest:
    """What the reader has found so far, in terms of the contraction's own loops."""

    def __init__(self, extents: Sequence[Index], total: Sum) -> None:
        self.extents, self.sum = extents, total
        self.loops = [_counter(f"_loop{i}", extent) for i, extent in enumerate(extents)]
        self.axes = [BATCH] * len(extents)  # which axis of the GEMM each loop is part of
        self.operands: tuple[Node, Node] | None = None
        self.stores: list[Store] = []
        self._reductions: list[Reduction] = []

    @property
    def roots(self) -> list[Node]:
        return [*(self.operands or ()), *(s.value for s in self.stores), *(r.value for r in self._reductions)]

    def reduce(self, reduction: Reduction, over: Sequence[Index]) -> None:
        """Add a reduction along N. Loops of N that it keeps become batch loops."""
        reduced = [loop != 0 and loop in over for loop in self.loops]
        axes = [BATCH if axis == N and loop != 0 and not gone else axis for axis, loop, gone in self._each(reduced)]
        whole_loops = all(x == 0 or x in self.loops for x in over)
        along_n = all(axis == N for axis, _, gone in self._each(reduced) if gone)
        if not (whole_loops and along_n) or (self._reductions and axes != self.axes):
            raise Unsupported("a reduction of the contraction's result does not run along its rows")
        if any(isinstance(node, Sum) and node is not self.sum for node in walk([reduction.value])):
            raise Unsupported("a row reduction feeds another")
        self.axes = axes
        self._reductions.append(reduction)

    def _each(self, flags: Sequence[bool]) -> list[tuple[str, Index, bool]]:
        return list(zip(self.axes, self.loops, flags, strict=True))

    def flattened(self) -> Problem:
        extents: dict[str, Index] = {}
        values: dict[str, Index] = {}
        for axis in (BATCH, M, N, K):
            loops = self._slowest_first(axis)
            extents[axis] = symbolic.product(self.extents[i] for i in loops)
            if extents[axis].is_constant and int(extents[axis]) > MAX_EXTENT - 2**16:
                raise OverflowError(f"the GEMM's {axis[1:].upper()} is {extents[axis]}")
            digits = symbolic.delinearize(_counter(axis, extents[axis]), [self.extents[i] for i in loops])
            values |= {f"_loop{i}": digit for i, digit in zip(loops, digits, strict=True)}
        new = rewrite(self.roots, values, {})
        stores: dict[bool, list[Store]] = {False: [], True: []}
        for store in self.stores:
            offset, mask = store.offset.substitute(values).recombined(), store.mask.substitute(values)
            stores[self._is_row(store.value)].append(replace(store, offset=offset, mask=mask, value=new[store.value]))
        return Problem(
            extents,
            (new[self.operands[0]], new[self.operands[1]]) if self.operands else None,
            self.sum,
            tuple(stores[False]),
            tuple(replace(r, value=new[r.value]) for r in self._reductions),
            tuple(stores[True]),
        )

    def _is_row(self, value: Node) -> bool:
        sums = {node for node in walk([value]) if isinstance(node, Sum)}
        rows = sums & {reduction.result for reduction in self._reductions}
        if not sums <= (rows or {self.sum}):
            raise Unsupported("a result mixes two contractions, or a contraction and its row reduction")
        return bool(rows)

    def _slowest_first(self, axis: str) -> list[int]:
        """The loops of an axis, in the order that makes the operand which it indexes most contiguous."""
        loops = [i for i, owner in enumerate(self.axes) if owner == axis]
        sources = loads(self.operands[axis == N]) if self.operands else self.stores
        if not sources:
            return loops
        return sorted(loops, key=lambda i: -abs(nominal_stride(sources[0].offset, f"_loop{i}")))


def nominal_stride(offset: Index, name: str) -> int:
    """How far the first step of a variable moves an offset, taking run-time sizes to be large."""
    origin = collections.defaultdict(lambda: 2**12, {x: 0 for x in offset.variables if x[0] == "_"})
    return offset.evaluate(origin | {name: 1}) - offset.evaluate(origin)


def _counter(name: str, extent: Index) -> Index:
    # An empty loop keeps a variable, so that it still has something to be masked by.
    return symbolic.variable(name, 1 if extent == 0 else min(extent.high, MAX_EXTENT) - 1)
