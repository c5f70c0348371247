"""Attention as it is defined: a product, a softmax along the keys, and another product. Then its gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from iree.compiler.dialects import arith, tensor

from ck_mlir import mlir
from ck_mlir.dialects import scalar, tensors
from ck_mlir.dialects.positions import all_of, is_at_most, plus
from ck_mlir.dialects.sequences import At, Dense, Sequences, sequences_of
from ck_mlir.dialects.tensors import Indexed
from ck_mlir.dtypes import boolean, f32, i32
from ck_mlir.mlir import Value
from ck_mlir.ops.attention_base import AttentionOp

# A row's maximum starts here and not at minus infinity, so that a fully masked row has weights of 0 and not NaN.
_LOWEST = float(np.finfo(np.float32).min)
_LOG2_E = math.log2(math.e)


def attention(op: AttentionOp, arguments: Sequence[Value]) -> list[Value]:
    sequences = sequences_of(op, arguments)
    if _is_empty(op):
        return _without_keys(sequences)
    named, rows, (k_name, v_name, _) = sequences.arguments, [*sequences.heads, "m"], op._NAMES
    compute, blank, dtype = sequences.compute, sequences.blank, op._q.dtype
    q, k = sequences.per_query(named["q"], "k"), _operand(sequences, named[k_name], "k")
    v = _operand(sequences, named[v_name], "o", named.get("v_scale"), only_seen=op._hides_nan)

    scorer = _Scorer(sequences)
    products = _reduce(sequences, [q, k], [*rows, "n"])
    scores = compute([products, *scorer.inputs], blank([*rows, "n"]), scorer.masked)
    largest = _reduce(sequences, [scores], rows, _LOWEST, arith.maximumf)
    weights = compute([scores, largest], blank([*rows, "n"]), lambda _, x, top: scalar.apply("exp", arith.subf(x, top)))
    total = _reduce(sequences, [weights], rows, 0, arith.addf)
    rounded = compute([weights], blank([*rows, "n"], dtype), lambda _, x: scalar.convert(x, dtype))
    sums = _reduce(sequences, [rounded, v], [*rows, "o"])

    sinks = [largest, sequences.per_head(named["sinks"])] if "sinks" in named else []
    value_scale = _head_scale(sequences, named.get("v_scale"))

    def normalize(_: At, value: Value, divisor: Value, *rest: Value) -> Value:
        if sinks:
            _top, shrink, divisor = _with_sink(divisor, *rest[:2])
            value = arith.mulf(value, shrink)
        # The largest weight is 1, so this changes only a fully masked row, from 0 / 0 to 0 / 1.
        value = scalar.apply("fast_divide", value, arith.maximumf(divisor, _float(1)))
        return scalar.convert(arith.mulf(value, rest[-1]) if value_scale else value, op._out.dtype)

    def logarithm(_: At, divisor: Value, top: Value, *sink: Value) -> Value:
        if sink:
            top, _shrink, divisor = _with_sink(divisor, top, *sink)
        return arith.addf(top, scalar.apply("log", divisor))

    results = [sequences.result("out", [*rows, "o"], [sums, total, *sinks, *value_scale], normalize)]
    if "lse" in named:
        results.append(sequences.result("lse", rows, [total, *(sinks or [largest])], logarithm))
    return results


def attention_backward(op: AttentionOp, arguments: Sequence[Value]) -> list[Value]:
    """The weights are rebuilt from lse. A score's gradient is its weight times (do . v - do . o)."""
    sequences = sequences_of(op, arguments)
    if _is_empty(op):
        return _without_keys(sequences)
    named, rows, dtype = sequences.arguments, [*sequences.heads, "m"], op._q.dtype
    q, do = sequences.per_query(named["q"], "k"), sequences.per_query(named["do"], "o")
    k, v = _operand(sequences, named["k"], "k", only_seen=True), _operand(sequences, named["v"], "o")
    lse, along_o = sequences.per_query(named["lse"]), sequences.per_query(_row_products(sequences))

    scorer, pairs = _Scorer(sequences), [*rows, "n"]
    products, along_v = _reduce(sequences, [q, k], pairs), _reduce(sequences, [do, v], pairs)

    def weight(at: At, product: Value, logarithm: Value, *rest: Value) -> tuple[Value, Value | None]:
        score, slope = scorer.score(at, product, *rest)
        return scalar.apply("fast_exp2", arith.mulf(_contracted(arith.subf, score, logarithm), _float(_LOG2_E))), slope

    def seen_weight(at: At, product: Value, logarithm: Value, *rest: Value) -> Value:
        return scalar.convert(scorer.hidden_as(0, at, weight(at, product, logarithm, *rest)[0], *rest), dtype)

    def seen_gradient(at: At, on_v: Value, on_o: Value, product: Value, logarithm: Value, *rest: Value) -> Value:
        (own, slope), difference = weight(at, product, logarithm, *rest), arith.subf(on_v, on_o)
        gradient = arith.mulf(own, difference if slope is None else arith.mulf(difference, slope))
        return scalar.convert(scorer.hidden_as(0, at, gradient, *rest), dtype)

    inputs = [products, lse, *scorer.inputs]
    weights = sequences.compute(inputs, sequences.blank(pairs, dtype), seen_weight)
    gradients = sequences.compute([along_v, along_o, *inputs], sequences.blank(pairs, dtype), seen_gradient)

    def summed(name: str, factors: Sequence[Indexed], loops: Sequence[str]) -> Value:
        def finish(_: At, x: Value) -> Value:
            return scalar.convert(x if name == "dv" else arith.mulf(x, scorer.scale()), op._named[name].dtype)

        return sequences.result(name, loops, [_reduce(sequences, factors, loops)], finish)

    keys = [*sequences.batch, "n"]
    dq = summed("dq", [gradients, k], [*rows, "k"])
    return [dq, summed("dk", [gradients, q], [*keys, "k"]), summed("dv", [weights, do], [*keys, "o"])]


class _Scorer:
    """From a product of a query and a key to its score. The methods take an element of each of `inputs` last."""

    def __init__(self, sequences: Sequences) -> None:
        self._sequences, self._op, named = sequences, sequences.op, sequences.arguments
        self._inputs: dict[str, Indexed] = {}
        if self._op._bias and isinstance(sequences, Dense):
            self._inputs["bias"] = sequences.per_score(named["bias"], self._op._bias.shape)
        if "alibi_slopes" in named:
            self._inputs["slope"] = sequences.per_head(named["alibi_slopes"])
        if (key_scale := named.get("k_scale")) is not None:
            self._inputs["key_scale"] = (_head_scale(sequences, key_scale) or [sequences.per_key(key_scale)])[0]
        self.inputs = list(self._inputs.values())

    def scale(self) -> Value:
        return self._sequences.arguments["scale"] if self._op._fixed_scale is None else _float(self._op._fixed_scale)

    def score(self, at: At, product: Value, *elements: Value) -> tuple[Value, Value | None]:
        """The score, and the soft cap's derivative if there is one."""
        op, given, slope = self._op, dict(zip(self._inputs, elements, strict=True)), None
        factor = arith.mulf(self.scale(), given["key_scale"]) if "key_scale" in given else self.scale()
        score = _contracted(arith.mulf, product, factor)
        if op._softcap:
            bounded = scalar.apply("tanh", arith.mulf(score, _float(1 / op._softcap)))
            score, slope = arith.mulf(bounded, _float(op._softcap)), arith.subf(_float(1), arith.mulf(bounded, bounded))
        if op._bias and op._bias.dtype is not boolean:
            score = _contracted(arith.addf, score, scalar.widen(given["bias"], f32))
        if "slope" in given:
            apart = arith.index_cast(mlir.element(i32), arith.subi(_position(self._sequences, at), at("n")))
            distance = scalar.apply("absolute", scalar.convert(apart, f32))
            score = _contracted(arith.subf, score, _contracted(arith.mulf, scalar.widen(given["slope"], f32), distance))
        return score, slope

    def hidden_as(self, filler: float, at: At, value: Value, *elements: Value) -> Value:
        """`value` where the query sees the key. A choice, unlike a sum, hides a NaN too."""
        op, sequences = self._op, self._sequences
        if op._bias and op._bias.dtype is boolean:
            value = arith.select(scalar.from_memory(elements[0], boolean), value, _float(filler))
        elif op._bias and op._hides_nan:
            is_seen = scalar.apply("not_equal", scalar.widen(elements[0], f32), _float(-math.inf))
            value = arith.select(is_seen, value, _float(filler))
        # Only gradients, whose filler is 0, sum over the queries, and so must hide those past their sequence's end.
        tests = sequences.exists(at, "n") if filler else sequences.exists(at, "m", "n")
        if (op._horizon, op._lookback) != (None, None):
            query, key = _position(sequences, at), at("n")
            tests += [] if op._horizon is None else [is_at_most(key, plus(query, op._horizon))]
            tests += [] if op._lookback is None else [is_at_most(plus(query, -op._lookback), key)]
        return arith.select(all_of(tests), value, _float(filler)) if tests else value

    def masked(self, at: At, product: Value, *elements: Value) -> Value:
        return self.hidden_as(-math.inf, at, self.score(at, product, *elements)[0], *elements)


def _position(sequences: Sequences, at: At) -> Value:
    """A query's, among the keys."""
    shift = sequences.shift(at)
    return at("m") if shift is None else arith.addi(at("m"), shift)


def _operand(
    sequences: Sequences, value: Value, feature: str, scale: Value | None = None, only_seen: bool = False
) -> Indexed:
    """The keys or values in the queries' type. With `only_seen`, they are zero where no query's window reaches."""
    op, operand, dtype = sequences.op, sequences.per_key(value, feature), sequences.op._q.dtype
    scales = [sequences.per_key(scale)] if scale is not None and not _head_scale(sequences, scale) else []
    queries, keys = sequences.sizes["m"], sequences.sizes["n"]
    is_square = isinstance(sequences, Dense) and isinstance(queries, int) and queries == keys
    cuts_start = only_seen and not is_square and op._from_end and op._lookback is not None
    cuts_end = only_seen and not is_square and not op._from_end and op._horizon is not None
    if mlir.dtype_of(value.type) is dtype and not (scales or cuts_start or cuts_end):
        return operand

    def element(at: At, x: Value, *factor: Value) -> Value:
        x = scalar.convert(arith.mulf(scalar.convert(x, f32), *factor) if factor else x, dtype)
        if cuts_start:
            is_seen = is_at_most(plus(sequences.shift(at), -(op._lookback or 0)), at("n"))
        elif cuts_end:
            is_seen = is_at_most(at("n"), plus(sequences.counts(at)[0], (op._horizon or 0) - 1))
        return arith.select(is_seen, x, mlir.constant(0, x.type)) if cuts_start or cuts_end else x

    return sequences.compute([operand, *scales], sequences.blank([*sequences.batch, "n", feature], dtype), element)


def _head_scale(sequences: Sequences, scale: Value | None) -> list[Indexed]:
    """A cache's scale, if it is the same for all of a head's keys."""
    if scale is None or (rank := getattr(scale.type, "rank", None)) == 3:
        return []
    if rank is None:
        return [Indexed(tensor.from_elements(mlir.tensor([], scale.type), [scale]), [])]
    return [Indexed(scale, ["h" if size == sequences.sizes["h"] else "" for size in scale.type.shape])]


def _with_sink(total: Value, largest: Value, sink: Value) -> tuple[Value, Value, Value]:
    """The new maximum, by how much that shrinks the weights, and their new total."""
    sink = scalar.widen(sink, f32)
    top = arith.maximumf(largest, sink)
    shrink, own = (scalar.apply("exp", arith.subf(x, top)) for x in (largest, sink))
    return top, shrink, arith.addf(arith.mulf(total, shrink), own)


def _row_products(sequences: Sequences) -> Value:
    """do . o for each query, laid out as lse is."""
    do, o, lse = (sequences.arguments[name] for name in ("do", "o", "lse"))
    axes = [f"x{axis}" for axis in range(lse.type.rank)]
    loops = [*(axes if isinstance(sequences, Dense) else reversed(axes)), "o"]
    zeros = tensors.filled(tensors.empty(tensors.sizes(lse), f32), 0)
    return tensors.generic([Indexed(do, loops), Indexed(o, loops)], Indexed(zeros, axes), _multiply_add)


def _is_empty(op: AttentionOp) -> bool:
    """Whether there is no score. Values of size 0 still leave scores, and so an lse."""
    as_wide_as_values = ("v", "v_cache", "do", "o", "dv", "out")
    return any(0 in p.tensor.shape for p in op._signature.tensors if p.name not in as_wide_as_values)


def _without_keys(sequences: Sequences) -> list[Value]:
    named, results = sequences.arguments, []
    for p in sequences.op._signature.outputs:
        if p.name == "lse" and "sinks" in named:
            axes = [f"x{axis}" for axis in range(len(p.tensor.shape))]
            sinks = Indexed(named["sinks"], axes[-2:-1])
            results.append(tensors.generic([sinks], Indexed(named["lse"], axes), lambda x, _: scalar.widen(x, f32)))
        else:
            results.append(tensors.filled(named[p.name], -math.inf if p.name == "lse" else 0))
    return results


def _reduce(
    sequences: Sequences,
    inputs: Sequence[Indexed],
    loops: Sequence[str],
    start: float = 0,
    body: Callable[..., Value] | None = None,
) -> Indexed:
    """By default, a sum of products."""
    into = Indexed(tensors.filled(sequences.blank(loops).value, start), loops)
    return Indexed(tensors.generic(inputs, into, body or _multiply_add), loops)


def _multiply_add(x: Value, y: Value, total: Value) -> Value:
    return arith.addf(total, arith.mulf(scalar.widen(x, f32), scalar.widen(y, f32)))


def _contracted(operation: Callable[..., Value], x: Value, y: Value) -> Value:
    """An op that may be fused with its neighbour into one multiply-add."""
    return operation(x, y, fastmath=mlir.attribute("#arith.fastmath<contract>"))


def _float(value: float) -> Value:
    return mlir.constant(value, mlir.element(f32))
