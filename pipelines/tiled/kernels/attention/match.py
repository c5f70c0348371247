"""Matching attention: two products with a softmax between them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ck_mlir import mlir, symbolic
from ck_mlir.dtypes import f32
from ck_mlir.pipelines.tiled.graph.function import Graph, Unsupported
from ck_mlir.pipelines.tiled.graph.gemm import BATCH, GemmView, K, M, N, matrix_operands
from ck_mlir.pipelines.tiled.graph.loops import LONGEST, counter
from ck_mlir.pipelines.tiled.graph.nodes import (
    Apply,
    Constant,
    Node,
    Reduce,
    Reduction,
    Supplied,
    Test,
    reduces,
    replaced,
    substituted,
)
from ck_mlir.symbolic import ALWAYS, Index, Mask

_COLUMN = "_column"  # of V and the result; N stands for the keys until the products are told apart
_DOT = "dot"  # in place of a combiner: a sum of products


@dataclass(frozen=True)
class Attention:
    """Each product has coordinates of its own: the keys are N in the first, and K in the second."""

    scoring: GemmView  # Q times K
    score: Node  # a function of that sum
    visible: Mask  # the score is minus infinity where this fails
    floor: float  # where a row's maximum starts
    averaging: GemmView  # the weights, exp(score - maximum), times V
    total: Supplied  # of a row's weights, which the store of `averaging` may use


def match(graph: Graph) -> Attention | None:
    """None unless the graph has two contractions, two other reductions and one result. No other family takes that."""
    is_contraction = sorted(reduction.is_contraction for reduction in graph.reductions)
    if is_contraction != [False, False, True, True] or len(graph.signature.outputs) != 1:
        return None
    store = graph.only_store
    _require(store, "it has run-time sizes or groups, or its result is accumulated or written in parts")
    assert store
    _require(len(store.loops) >= 2, "its result has one axis")
    *batch, queries, columns = store.loops.values()
    rows = {BATCH: symbolic.product(batch), M: queries}
    at = *symbolic.delinearize(_counter(BATCH, rows[BATCH]), batch), _counter(M, queries), _counter(_COLUMN, columns)
    store = store.over({**rows, _COLUMN: columns}, dict(zip(store.loops, at, strict=True)))

    average, total = _reduces_in(store.value, _DOT, "arith.addf")
    keys, weight = _length(average), _along(total, N, total.reduction.term)
    score, subtracted = _operands(_operands(weight, "math.exp")[0], "arith.subf")
    (largest,) = _reduces_in(subtracted, "arith.maximumf")
    _require(keys == _length(total) == _length(largest), "its reductions run over different keys")
    _require(subtracted is largest and N not in largest.variables, "it does not subtract one maximum from each row")
    _require(_along(largest, N, largest.reduction.term) is score, "it does not subtract the scores' own maximum")
    rounded, v = sorted(
        (_along(average, N, x) for x in matrix_operands(average.reduction)), key=lambda x: not reduces(x)
    )
    _require(_operands(rounded, "arith.truncf") == (weight,), "V is not multiplied by the rounded weights")
    (product,) = _reduces_in(score, _DOT)
    q, k = (_along(product, K, x) for x in matrix_operands(product.reduction))
    if N in q.variables or M in k.variables:
        q, k = k, q
    for node, own in ((q, {M, K}), (k, {N, K}), (v, {N, _COLUMN}), (score, {M, N})):
        _require(node.variables <= {BATCH, *own}, "its result is not [..., queries, size]")
    _require(not reduces(q, k, v), "Q, K or V comes from a reduction")
    _require(q.type == k.type == v.type == rounded.type, "its products are of different types")
    _require(_start(average) == _start(total) == _start(product) == 0, "a sum does not start at zero")
    _require(math.isfinite(_start(largest)), "its maximum has no finite start")

    products, averages = (Supplied(product.type, name, frozenset((M, N))) for name in ("products", "averages"))
    totals = Supplied(product.type, "totals", frozenset([M]))
    second = {N: _counter(K, keys), _COLUMN: _counter(N, columns)}
    store = replace(store, value=replaced(store.value, {average: averages, total: totals}))
    operands = Supplied(rounded.type, "weights"), substituted(v, second)
    return Attention(
        GemmView({**rows, N: keys, K: _length(product)}, (q, k), products, ()),
        *_without_mask(replaced(score, {product: products})),
        _start(largest),
        GemmView({**rows, N: columns, K: keys}, operands, averages, (store.over({**rows, N: columns}, second),)),
        totals,
    )


def _kind(reduction: Reduction) -> str:
    return _DOT if reduction.is_contraction else reduction.combiner


def _counter(name: str, extent: Index) -> Index:
    _require(0 < int(extent) <= LONGEST, f"an axis has {extent} elements, and not 1 to {LONGEST}")
    return counter(name, extent)


def _reduces_in(root: Node, *kinds: str) -> Sequence[Reduce]:
    """The reductions that an expression uses, which must be one of each of these kinds, each at one place."""
    found = reduces(root)
    _require(sorted(_kind(x.reduction) for x in found) == sorted(kinds), "its reductions are not those of a softmax")
    _require(all(x.mask.is_always for x in found), "the result of a reduction is padded or joined to another tensor")
    return sorted(found, key=lambda x: kinds.index(_kind(x.reduction)))


def _length(use: Reduce) -> Index:
    _require(len(use.reduction.over) == 1, "a reduction is not along one axis")
    return next(iter(use.reduction.over.values()))


def _along(use: Reduce, axis: str, node: Node) -> Node:
    """A part of a reduction's term at the place of its use, with `axis` for the loop that it reduces."""
    return substituted(node, {**use.at, **dict.fromkeys(use.reduction.over, _counter(axis, _length(use)))})


def _start(use: Reduce) -> float:
    start = use.reduction.start
    _require(isinstance(start, Constant) and start.type == mlir.element(f32), "a reduction is not from an f32 constant")
    assert isinstance(start, Constant)
    return start.value


def _operands(node: Node, name: str) -> tuple[Node, ...]:
    _require(isinstance(node, Apply) and node.name == name, f"its weights have no {name} where a softmax has one")
    return node.operands


def _without_mask(score: Node) -> tuple[Node, Mask]:
    if isinstance(score, Apply) and score.name == "arith.select":
        test, inside, outside = score.operands
        if isinstance(test, Test) and isinstance(outside, Constant) and outside.value == -math.inf:
            return inside, test.mask
    return score, ALWAYS


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Unsupported(f"it resembles attention, but {otherwise}")
