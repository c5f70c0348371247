"""Matching chains: sums of products whose weights come from other products, with or without a softmax between."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ck_mlir import mlir, symbolic
from ck_mlir.dtypes import bf16, f16, f32
from ck_mlir.pipelines.tiled.graph.expressions import as_choice, is_op
from ck_mlir.pipelines.tiled.graph.function import Graph, Store, Unsupported
from ck_mlir.pipelines.tiled.graph.gemm import K, M, N
from ck_mlir.pipelines.tiled.graph.loops import LONGEST, counter
from ck_mlir.pipelines.tiled.graph.nodes import (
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
from ck_mlir.pipelines.tiled.kernels.attention import chain as parts
from ck_mlir.pipelines.tiled.kernels.attention.chain import REPEAT, Chain, Product, Softmax, WeightedSum
from ck_mlir.pipelines.tiled.kernels.attention.row_sums import RowSum
from ck_mlir.symbolic import ALWAYS, Index, Mask, index, maximum, variable

_COLUMN = "_column"  # of the values and the result; N stands for the keys until the two are told apart


@dataclass(frozen=True)
class Attention:
    chains: tuple[Chain, ...]
    row_sums: tuple[RowSum, ...]  # which the chains' weights load


def match(graph: Graph) -> Attention | None:
    """None unless a product's result, rounded to 16 bits, is a factor of another, with no gate between."""
    if not any(map(_is_weighted_sum, graph.reductions)) or any(x.follows_a_gate for x in graph.reductions):
        return None
    is_plain = not graph.signature.grouped and len(graph.stores) == len(graph.signature.outputs)
    _require(is_plain and not any(x.atomic for x in graph.stores), "it has groups, or a result is written in parts")
    summing = [x for x in graph.stores if any(_is_weighted_sum(use.reduction) for use in reduces(x.value))]
    others = [x for x in graph.stores if x not in summing]
    _require(summing and (len(summing) == 1 or not others), "a result is neither a sum of values nor a row's statistic")
    matcher, chains = _Matcher(), list[Chain]()
    for store in summing:
        found = matcher.chain(store, others)
        if chains and chains[-1].shares_products_with(found):
            chains[-1] = chains[-1].joined(found)
        else:
            chains.append(found)
    return Attention(tuple(chains), tuple(matcher.row_sums.values()))


def _is_weighted_sum(reduction: Reduction) -> bool:
    def follows_product(node: Node) -> bool:
        return any(x.reduction.is_contraction or follows_product(x.reduction.term) for x in reduces(node))

    halves = mlir.element(f16), mlir.element(bf16)
    return any(x.type in halves and follows_product(x) for x in reduction.factors)


class _Matcher:
    def __init__(self) -> None:
        self.row_sums: dict[Reduction, RowSum] = {}
        self._products: dict[tuple[Node, Node, int], Product] = {}

    def chain(self, store: Store, statistics: Sequence[Store]) -> Chain:
        _require(len(store.loops) >= 2, "its result has one axis")
        *leading, (_, queries), (_, columns) = store.loops.items()
        _require(columns.is_constant, "its head size is left to run time")
        # Heads that no key or value depends on are a group, whose queries are taken together.
        streamed = frozenset().union(*(x.variables for x in self._streamed(store)))
        group = {
            name: n for name, n in leading if name not in streamed and n.is_constant and not _in_lookups(store, name)
        }
        batch = {f"_batch{i}": n for i, (name, n) in enumerate(leading) if name not in group}
        size = int(symbolic.product(group.values()))
        row, outer = _counter(M, queries * size), iter(batch.items())
        heads = dict(zip(group, symbolic.delinearize(row % size, list(group.values())), strict=True))
        at = [heads[name] if name in group else _counter(*next(outer)) for name, _ in leading]
        at += [row // size, _counter(_COLUMN, columns)]
        loops = {**batch, M: queries * size}

        def moved(x: Store, own: Loops) -> Store:
            _require(
                list(x.loops.values()) == list(store.loops.values())[: len(x.loops)], "its results differ in shape"
            )
            return x.over(own, dict(zip(x.loops, at, strict=False)))

        _require(all(len(x.loops) == len(at) - 1 for x in statistics), "a statistic is not one number for each row")
        stores = [moved(store, {**loops, _COLUMN: columns}), *(moved(x, loops) for x in statistics)]
        use = _weighted_sum(stores[0])
        keys, repeats = _streams(use)
        weight, values = _factors(use)
        softmax, known = None, dict[Node, Node]()
        if others := [x for x in reduces(*(x.value for x in stores)) if x is not use]:
            softmax, weight, known = _softmax(weight, others, keys, repeats)
        weight, visible = _without_mask(weight, -math.inf if softmax else 0)
        weight, products = self._with_products(weight)
        _require(values.variables.isdisjoint([M]) and _COLUMN not in weight.variables, "it is not [..., queries, size]")
        _require(all(x.rows.type == x.keys.type == values.type for x in products), "its products differ in type")

        result = known[use] = Supplied(use.type, f"sum_{store.tensor}", frozenset((M, N)))
        second = {N: _counter(K, keys), _COLUMN: _counter(N, columns)}
        stores = [
            replace(x, value=replaced(x.value, known)).over({**loops, N: columns} if i == 0 else loops, second)
            for i, x in enumerate(stores)
        ]
        sums = (WeightedSum(weight, substituted(values, second), int(columns), result),)
        live, sequences = _live_queries(stores, row // size, queries, batch)
        return Chain(
            batch, queries, size, keys, repeats, products, sums, tuple(stores), visible, softmax, live, sequences
        )

    def _streamed(self, store: Store) -> list[Node]:
        """The values, and the factors of the products that change along the keys."""
        weight, values = _factors(_weighted_sum(store))
        products = (x for x in reduces(weight) if x.reduction.is_contraction and N in x.variables)
        return [values, *(x for use in products for x in _along_depth(use) if N in x.variables)]

    def _with_products(self, weight: Node) -> tuple[Node, tuple[Product, ...]]:
        known: dict[Node, Node] = {}
        products, uses = [], reduces(weight)
        for use in uses:
            _require(use.reduction.is_contraction and _start(use) == 0, "its weights need more than products")
            if len(use.at) < max(len(x.at) for x in uses) and RowSum.suits(use.reduction):
                name = f"_row_sum{len(self.row_sums)}"
                known[use] = self.row_sums.setdefault(use.reduction, RowSum(name, use.reduction)).load(use)
                continue
            rows, keys = _along_depth(use)
            if {N, REPEAT} & rows.variables or M in keys.variables:
                rows, keys = keys, rows
            are_apart = rows.variables.isdisjoint((N, REPEAT)) and M not in keys.variables
            _require(are_apart, "its result is not [..., queries, size]")
            _require(use.mask.is_always, "the result of a reduction is padded or joined to another tensor")
            depth, result = _length(use), Supplied(use.type, f"product{len(self._products)}", frozenset((M, N)))
            _require(depth.is_constant, "its head size is left to run time")
            products.append(
                self._products.setdefault((rows, keys, int(depth)), Product(rows, keys, int(depth), result))
            )
            known[use] = products[-1].result
        _require(products, "its weights do not come from a product of queries and keys")
        return replaced(weight, known), tuple(dict.fromkeys(products))


def _in_lookups(store: Store, loop: str) -> bool:
    return any(loop in x.alone.variables for x in (*store.offset.lookups, *store.mask.lookups))


def _weighted_sum(store: Store) -> Reduce:
    use, *more = (x for x in reduces(store.value) if _is_weighted_sum(x.reduction))
    _require(not more, "a result has several sums of values")
    _require(use.mask.is_always, "the result of a reduction is padded or joined to another tensor")
    _require(_start(use) == 0, "a sum does not start at zero")
    return use


def _streams(use: Reduce) -> tuple[Index, int]:
    """How many keys a sum runs over, and how many times."""
    *outer, keys = use.reduction.over.values()
    _require(len(outer) <= 1 and all(x.is_constant for x in outer), "a reduction is along too many axes")
    return keys, int(symbolic.product(outer))


def _along_keys(use: Reduce, node: Node) -> Node:
    """A part of a reduction's term at the place of its use, with N for the keys."""
    keys, repeats = _streams(use)
    over = zip(reversed(list(use.reduction.over)), (_counter(N, keys), _counter(REPEAT, index(repeats))), strict=False)
    return substituted(node, {**use.at, **dict(over)})


def _factors(use: Reduce) -> tuple[Node, Node]:
    """The weights before they are rounded, and the values."""
    rounded, values = sorted((_along_keys(use, x) for x in use.reduction.factors), key=lambda x: not reduces(x))
    _require(not reduces(values), "Q, K or V comes from a reduction")
    is_rounded = is_op(rounded, "arith.truncf") and rounded.type == values.type
    _require(is_rounded and rounded.operands[0].type == use.type, "V is not multiplied by the rounded weights")
    return rounded.operands[0], values


def _along_depth(use: Reduce) -> list[Node]:
    factors = [
        substituted(x, {**use.at, **dict.fromkeys(use.reduction.over, _counter(K, _length(use)))})
        for x in use.reduction.factors
    ]
    _require(not reduces(*factors), "Q, K or V comes from a reduction")
    return factors


def _softmax(
    weight: Node, others: Sequence[Reduce], keys: Index, repeats: int
) -> tuple[Softmax, Node, dict[Node, Node]]:
    """Also the score, and what stands for the `others` in the stores: the weights' total, and perhaps the maximum."""
    totals = [x for x in others if x.reduction.combiner == "arith.addf" and not x.reduction.is_contraction]
    _require(len(totals) == 1 and repeats == 1, "its reductions are not those of a softmax")
    (total,) = totals
    _require(total.mask.is_always, "the result of a reduction is padded or joined to another tensor")
    own = _along_keys(total, total.reduction.term)
    score, largest = _operands(_operands(own, "math.exp")[0], "arith.subf")
    is_maximum = [x.reduction.combiner for x in reduces(largest)] == ["arith.maximumf"]
    _require(is_maximum, "its reductions are not those of a softmax")
    _require(
        isinstance(largest, Reduce) and N not in largest.variables, "it does not subtract one maximum from each row"
    )
    assert isinstance(largest, Reduce)
    _require(set(others) <= {total, largest} and largest.mask.is_always, "its reductions are not those of a softmax")
    _require(keys == _length(total) == _length(largest), "its reductions run over different keys")
    _require(_along_keys(largest, largest.reduction.term) is score, "it does not subtract the scores' own maximum")
    _require(weight is own, "V is not multiplied by the rounded weights")
    _require(_start(total) == 0, "a sum does not start at zero")
    _require(math.isfinite(_start(largest)), "its maximum has no finite start")
    softmax = Softmax(_start(largest), *(Supplied(total.type, name, frozenset([M])) for name in ("largest", "total")))
    return softmax, score, {largest: softmax.largest, total: softmax.total}


def _live_queries(
    stores: Sequence[Store], query: Index, queries: Index, batch: Loops
) -> tuple[Index, parts.Sequence | None]:
    """How many queries all stores take, and where they begin if each sequence begins at the end of the one before."""
    shared = [test for test in stores[0].mask.tests if all(test in x.mask.tests for x in stores)]
    counts = [n for x, n in shared if x == query and n.lookups and n.variables.isdisjoint((M, N))]
    if not counts:
        return queries, None
    live, loops = counts[0], counts[0].variables & batch.keys()
    starts = [
        x - query for x in stores[0].coordinates if (x - query).lookups and (x - query).variables.isdisjoint((M, N))
    ]
    if len(loops) == len(starts) == 1 and starts[0].variables & batch.keys() == loops:
        (loop,), (start,) = loops, starts
        earlier = variable(loop, max(_counter(loop, batch[loop]).high - 1, 0))
        own, following = (start.substitute({loop: earlier + i}) for i in (0, 1))
        if live.substitute({loop: earlier}) == maximum(following - own, 0) and start.low >= 0:
            return symbolic.minimum(live, queries), parts.Sequence(loop, start, queries)
    return symbolic.minimum(live, queries), None


def _counter(name: str, extent: Index) -> Index:
    _require(not extent.is_constant or 0 < int(extent) <= LONGEST, f"an axis has {extent} elements, not 1 to {LONGEST}")
    return counter(name, extent)


def _length(use: Reduce) -> Index:
    _require(len(use.reduction.over) == 1, "a reduction is not along one axis")
    return next(iter(use.reduction.over.values()))


def _start(use: Reduce) -> float:
    start = use.reduction.start
    _require(isinstance(start, Constant) and start.type == mlir.element(f32), "a reduction is not from an f32 constant")
    assert isinstance(start, Constant)
    return start.value


def _operands(node: Node, name: str) -> tuple[Node, ...]:
    _require(is_op(node, name), f"its weights have no {name} where a softmax has one")
    return node.operands


def _without_mask(weight: Node, hidden: float) -> tuple[Node, Mask]:
    match as_choice(weight):
        case mask, inside, Constant() as outside if outside.value == hidden:
            return inside, mask
    return weight, ALWAYS


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Unsupported(f"it resembles attention, but {otherwise}")
