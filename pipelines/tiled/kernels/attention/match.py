"""Reading attention: two products with a softmax between them, found by reading backwards from the result."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from iree.compiler import ir

from ck_mlir import symbolic
from ck_mlir.mlir import Operation, Value
from ck_mlir.pipelines.tiled.graph.elements import (
    Coordinates,
    Elements,
    body,
    check_result_map,
    maps,
    producer,
    reduction_loops,
    yielded,
)
from ck_mlir.pipelines.tiled.graph.nodes import Apply, Constant, Load, Node, Position, Sum, Test, loads, rewrite, walk
from ck_mlir.pipelines.tiled.graph.problem import BATCH, K, M, N, Problem, Store, Unsupported
from ck_mlir.pipelines.tiled.kernels.contraction.match import is_multiply_add, reductions
from ck_mlir.pipelines.tiled.kernels.elementwise.match import LONGEST, check_reads, only_output
from ck_mlir.signature import Signature
from ck_mlir.symbolic import ALWAYS, Index, Mask, variable

_COLUMN = "_column"  # of V and the result; N stands for the keys until the products are told apart
_DOT = "dot"  # in place of a combiner: a sum of products


@dataclass(frozen=True)
class Attention:
    """Each product has coordinates of its own: the keys are N in the first, and K in the second."""

    scoring: Problem  # Q times K
    score: Node  # a function of that sum
    visible: Mask  # the score is minus infinity where this fails
    floor: float  # where a row's maximum starts
    averaging: Problem  # the weights, exp(score - maximum), times V
    total: Sum  # of a row's weights, which the store of `averaging` may use


@dataclass(frozen=True, eq=False)
class _Reduced(Sum):
    combiner: str
    terms: tuple[Node, ...]  # one, or two factors
    extent: Index
    start: float


class _Nested(Elements):
    """Also reads through reductions. An element that is read twice is the same node."""

    def __init__(self, function: Operation, signature: Signature) -> None:
        super().__init__(dict(zip(body(function).arguments, signature, strict=False)), {})
        self._reduced = {result for op in reductions(function) for result in op.results}
        self._known: dict[Hashable, Node] = {}

    def element(self, value: Value, at: Coordinates, guard: Mask = ALWAYS) -> Node:
        key = (value, *at, guard)
        if key not in self._known:
            is_reduced = value in self._reduced
            self._known[key] = self._reduce(producer(value), at) if is_reduced else super().element(value, at, guard)
        return self._known[key]

    def _reduce(self, op: Operation, at: Coordinates) -> Node:
        plain = all(isinstance(x, ir.AffineDimExpr) for results in maps(op) for x in results)
        _require(plain and len(reduction_loops(op)) == len(op.results) == 1, "a reduction is not along one plain axis")
        check_result_map(op)
        (reduced,), read = reduction_loops(op), [x.position for x in maps(op)[0]]
        _require(reduced in read, "a reduction does not run along its first operand")
        extent = self.shape(op.operands[0])[read.index(reduced)]
        loops = {x.position: value for x, value in zip(maps(op)[-1], at, strict=True)}
        loops[reduced] = _counter(K if any(N in x.variables for x in at) else N, int(extent))
        scope = self.scope(op, [loops[i] for i in range(len(loops))])
        *terms, start = (self.scalar(x, scope) for x in body(op).arguments)
        combiner = producer(yielded(op)[0])
        is_plain = combiner and len(terms) == 1 and set(combiner.operands) == set(body(op).arguments)
        _require(is_plain or is_multiply_add(op), "a reduction does more than combine its operands")
        _require(
            isinstance(start, Constant) and start.type == ir.F32Type.get(), "a reduction is not from an f32 constant"
        )
        return _Reduced(start.type, combiner.name if combiner and is_plain else _DOT, tuple(terms), extent, start.value)


def is_attention(function: Operation) -> bool:
    """Whether it has attention's reductions. With one result, those cannot be anything else that `tiled` takes."""
    kinds = sorted(map(is_multiply_add, reductions(function)))
    return len(yielded(function)) == 1 and kinds == [False, False, True, True]


def read(function: Operation, signature: Signature) -> Attention:
    output, elements = only_output(signature), _Nested(function, signature)
    _require(len(output.tensor.shape) >= 2, "its result has one axis")
    *batch, queries, columns = map(symbolic.index, output.tensor.shape)
    batches = symbolic.product(batch)
    at = [*symbolic.delinearize(_counter(BATCH, int(batches)), batch), _counter(M, int(queries))]
    at.append(_counter(_COLUMN, int(columns)))
    result = elements.element(yielded(function)[0], at)

    average, total = _sums_in(result, _DOT, "arith.addf")
    (rounded, v), (weight,) = average.terms, total.terms
    _require(_operands(rounded, "arith.truncf") == (weight,), "V is not multiplied by the rounded weights")
    score, subtracted = _operands(_operands(weight, "math.exp")[0], "arith.subf")
    (largest,) = _sums_in(subtracted, "arith.maximumf")
    _require(subtracted is largest and largest.terms == (score,), "it does not subtract the scores' own maximum")
    _require(average.extent == total.extent == largest.extent, "its reductions run over different keys")
    _require(math.isfinite(largest.start), "its maximum has no finite start")
    (product,) = _sums_in(score, _DOT)
    _require(average.start == total.start == product.start == 0, "a sum does not start at zero")
    q, k = product.terms
    for node, own in ((q, {M, K}), (k, {N, K}), (v, {N, _COLUMN}), (score, {M, N})):
        _require(_variables(node) <= {BATCH, *own}, "its result is not [..., queries, size], or K comes before Q")
    for operand in (q, k, v):
        _sums_in(operand)
    _require(q.type == k.type == v.type == rounded.type, "its products are of different types")
    check_reads(output, loads(q, k, v, score, result))

    second = {N: _counter(K, int(average.extent)), _COLUMN: _counter(N, int(columns))}
    moved = rewrite([v, result], second, {})
    store = Store(output.name, elements.offset(output, at).substitute(second), ALWAYS, moved[result])
    rows, weights = {BATCH: batches, M: queries}, Sum(rounded.type)
    return Attention(
        Problem({**rows, N: average.extent, K: product.extent}, (q, k), product, ()),
        *_without_mask(score),
        largest.start,
        Problem({**rows, N: columns, K: average.extent}, (weights, moved[v]), average, (store,)),
        total,
    )


def _counter(name: str, extent: int) -> Index:
    _require(0 < extent <= LONGEST, f"an axis has {extent} elements, and not 1 to {LONGEST}")
    return variable(name, max(extent - 1, 1))  # a variable even for one element, to mask a tile's overhang by


def _sums_in(root: Node, *combiners: str) -> Sequence[_Reduced]:
    """The reductions that an expression uses, which must be one of each of these kinds."""
    found = [node for node in walk([root]) if isinstance(node, _Reduced)]
    _require(sorted(x.combiner for x in found) == sorted(combiners), "its reductions are not those of a softmax")
    return sorted(found, key=lambda x: combiners.index(x.combiner))


def _operands(node: Node, name: str) -> tuple[Node, ...]:
    _require(isinstance(node, Apply) and node.name == name, f"its weights have no {name} where a softmax has one")
    return node.operands


def _variables(root: Node) -> set[str]:
    found: set[str] = set()
    for node in walk([root]):
        if isinstance(node, Load | Position):
            found |= (node.offset if isinstance(node, Load) else node.index).variables
        if isinstance(node, Load | Test):
            found |= node.mask.variables
    return found


def _without_mask(score: Node) -> tuple[Node, Mask]:
    if isinstance(score, Apply) and score.name == "arith.select":
        test, inside, outside = score.operands
        if isinstance(test, Test) and isinstance(outside, Constant) and outside.value == -math.inf:
            return inside, test.mask
    return score, ALWAYS


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Unsupported(f"it resembles attention, but {otherwise}")
