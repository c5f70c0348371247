"""Matching contractions: each store goes to the kernel of the sum of products that it depends on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ck_mlir import mlir, symbolic
from ck_mlir.dtypes import f32, f64, i32
from ck_mlir.pipelines.combiners import SUMS
from ck_mlir.pipelines.tiled.graph.function import Graph, Store, Unsupported
from ck_mlir.pipelines.tiled.graph.gemm import GemmView, RowReduction, matrix_operands
from ck_mlir.pipelines.tiled.graph.loops import inverse
from ck_mlir.pipelines.tiled.graph.nodes import (
    Apply,
    Constant,
    Loops,
    Node,
    Reduce,
    Reduction,
    Supplied,
    reduces,
    replaced,
    substituted,
)
from ck_mlir.pipelines.tiled.kernels.contraction.nest import Nest
from ck_mlir.pipelines.tiled.kernels.contraction.routing import by_expert
from ck_mlir.symbolic import Index


def match(graph: Graph, may_sort: bool = False) -> list[GemmView] | None:
    """The graph as GEMMs to run in order. A store that depends on no reduction is one with nothing to multiply.

    With `may_sort`, one whose rows choose their B gets a `routing`. It is then for the caller to sort them.
    """
    if not any(reduction.is_contraction for reduction in graph.reductions):
        return None
    contractions = {x: _Contraction(x, may_sort) for x in graph.reductions if not reduces(x.term)}
    for first, second in dict.fromkeys(filter(None, (_twins(reduces(x.value)) for x in graph.stores))):
        if first in contractions and second in contractions and contractions[first] is not contractions[second]:
            contractions[second] = contractions[first].with_twin(second)
    nests: list[Nest] = []
    for store in graph.stores:
        uses = reduces(store.value)
        if not uses:
            nests.append(Nest.filling(store))
            continue
        source = (reduces(uses[0].reduction.term) or uses)[0].reduction
        if source not in contractions:
            raise Unsupported("a row reduction feeds another reduction")
        contractions[source].add(store)
        nests.append(contractions[source].nest)
    views = [nest.flattened() for nest in _in_order(graph, nests)]
    if graph.signature.grouped and (len(views) != 1 or views[0].reductions):
        raise Unsupported("a grouped function must have one contraction and no row reduction")
    return views


def _twins(uses: Sequence[Reduce]) -> tuple[Reduction, Reduction] | None:
    """Two products of one A that are used at the same place, and whose Bs run over the same loops."""
    if len(uses) != 2 or not all(use.reduction.is_contraction for use in uses):
        return None
    kinds = [
        (use.at, use.mask, x.kept, x.over, x.factors[0], x.factors[1].type, x.factors[1].variables & x.kept.keys())
        for use, x in ((use, use.reduction) for use in uses)
    ]
    return (uses[0].reduction, uses[1].reduction) if kinds[0] == kinds[1] else None


def _in_order(graph: Graph, nests: list[Nest]) -> list[Nest]:
    """One launch after another, given each store's nest, so that the later of two stores to an output wins."""
    writers: dict[str, list[Nest]] = {}
    for store, nest in zip(graph.stores, nests, strict=True):
        writers.setdefault(store.tensor, []).append(nest)
    backgrounds = [first for first, *_ in writers.values() if first.operands is None]
    places = {nest: place for place, nest in enumerate(dict.fromkeys([*backgrounds, *nests]))}
    for tensor, own in writers.items():
        if own != sorted(set(own), key=lambda nest: places[nest]):
            raise Unsupported(f"one contraction writes several parts of {tensor}, or they come in conflicting orders")
    return list(places)


class _Contraction:
    """Moves stores and row reductions to the loops of one sum of products, where a thread holds each sum once."""

    def __init__(self, reduction: Reduction, may_sort: bool) -> None:
        if not reduction.is_contraction:
            raise Unsupported("beside a contraction there is a reduction that is not of its result")
        self._reduction = reduction
        self._may_sort = may_sort and 0 not in (*reduction.kept.values(), *reduction.over.values())
        b, key = self._weight(reduction)
        self.nest = Nest.multiplying(reduction.kept, reduction.over, reduction.factors[0], b)
        self.nest.key = key
        self._sums = {reduction: _started(reduction, self.nest.sum)}
        # For each row reduction, its result, and its kept loops as functions of the contraction's.
        self._rows: dict[Reduction, tuple[Node, dict[str, Index]]] = {}

    def _weight(self, reduction: Reduction) -> tuple[Node, Index | None]:
        a, b = matrix_operands(reduction)
        return (self._may_sort and by_expert(b, a, reduction.kept)) or (b, None)

    def with_twin(self, other: Reduction) -> _Contraction:
        b, key = self._weight(other)
        if self.nest.twin or key != self.nest.key:
            raise Unsupported("results mix more than two contractions, or two whose rows are routed differently")
        self.nest.twin = b, replace(self.nest.sum, name="second sum")
        self._sums[other] = _started(other, self.nest.twin[1])
        return self

    def _sums_in(self, value: Node) -> dict[Reduce, Node]:
        return {use: self._sums[use.reduction] for use in reduces(value)}

    def add(self, store: Store) -> None:
        uses = reduces(store.value)
        if uses[0].reduction in self._sums:
            values = self._place(store.value, store.loops)
            self.nest.stores.append(_moved(store, self._reduction.kept, values, self._sums_in(store.value)))
            return
        if self.nest.twin:
            raise Unsupported("a row reduction takes one of two products that a result mixes")
        for use in uses:
            if use.reduction not in self._rows:
                self._rows[use.reduction] = self._reduce_rows(use.reduction)
        row = self._rows[uses[0].reduction][1]
        values = _composed(_once_each(uses[0], store.loops), row)
        for use in uses[1:]:
            if not use.mask.is_always or _composed(use.at, values) != self._rows[use.reduction][1]:
                raise Unsupported("a result mixes the reductions of different rows")
        results = {use: self._rows[use.reduction][0] for use in uses}
        self.nest.row_stores.append(_moved(store, self._reduction.kept, values, results))

    def _place(self, value: Node, loops: Loops) -> dict[str, Index]:
        """The loops of an expression that uses each sum once, as functions of the contraction's."""
        uses = reduces(value)
        if not {use.reduction for use in uses} <= self._sums.keys():
            raise Unsupported("a result mixes two contractions, or a contraction and its row reduction")
        if len(uses) > 1 and not _twins(uses):
            raise Unsupported("a result uses a contraction's sums at two positions")
        return _once_each(uses[0], loops)

    def _reduce_rows(self, reduction: Reduction) -> tuple[Node, dict[str, Index]]:
        loops = {**reduction.kept, **reduction.over}
        is_larger = symbolic.product(loops.values()) != symbolic.product(self._reduction.kept.values())
        if reduction.is_contraction and is_larger:
            raise Unsupported("one contraction feeds another")
        values = self._place(reduction.term, loops)
        if reduction.term.type not in map(mlir.element, (f32, f64, i32)):
            raise Unsupported(f"a row is reduced in {reduction.term.type}, and not in f32, f64 or i32")
        kept, over = ({x for name in own for x in values[name].variables} for own in (reduction.kept, reduction.over))
        if kept & over & self._reduction.kept.keys():
            raise Unsupported("a reduction of the contraction's result takes parts of its rows")
        result = Supplied(reduction.term.type, f"row {len(self._rows)}")
        term = _with_sums(reduction.term, values, self._sums_in(reduction.term))
        self.nest.reduce(RowReduction(reduction.combiner, term, result), over & self._reduction.kept.keys())
        return substituted(_started(reduction, result), values), {name: values[name] for name in reduction.kept}


def _once_each(use: Reduce, loops: Loops) -> dict[str, Index]:
    values = inverse(use.at, use.reduction.kept, loops) if use.mask.is_always else None
    if values is None:
        raise Unsupported("a reduction's result is sliced, padded or broadcast, and not just transposed or reshaped")
    return values


def _composed(outer: Mapping[str, Index], inner: Mapping[str, Index]) -> dict[str, Index]:
    return {name: x.substitute(inner).recombined() for name, x in outer.items()}


def _with_sums(value: Node, values: Mapping[str, Index], sums: Mapping[Reduce, Node]) -> Node:
    """`value` with `values` substituted, and with `sums`, which are over the new loops already, for its reductions."""
    holes = {use: Supplied(use.type, f"hole {i}") for i, use in enumerate(sums)}
    return replaced(substituted(replaced(value, holes), values), {holes[use]: x for use, x in sums.items()})


def _moved(store: Store, loops: Loops, values: Mapping[str, Index], sums: Mapping[Reduce, Node]) -> Store:
    return replace(store.over(loops, values), value=_with_sums(store.value, values, sums))


def _started(reduction: Reduction, total: Supplied) -> Node:
    """The reduction's result, given what its terms alone come to."""
    start = reduction.start
    if reduces(start):
        raise Unsupported("a reduction starts from the result of another")
    if isinstance(start, Constant) and start.is_zero and reduction.combiner in SUMS:
        return total
    return Apply(total.type, reduction.combiner, operands=(start, total))
