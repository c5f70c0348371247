"""Attention as it is defined: a product, a softmax along the keys, and another product."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from iree.compiler.dialects import arith, linalg

from ck_mlir import mlir
from ck_mlir.dialects import scalar, tensors
from ck_mlir.dialects.tensors import Indexed
from ck_mlir.dtypes import DType, f32
from ck_mlir.mlir import Value
from ck_mlir.ops.attention import Attention
from ck_mlir.ops.gemm import broadcast_labels

# A row's maximum starts here and not at minus infinity, so that a fully masked row has weights of 0 and not NaN.
_LOWEST = float(np.finfo(np.float32).min)


def attention(op: Attention, arguments: Sequence[Value]) -> list[Value]:
    named = {parameter.name: value for parameter, value in zip(op._signature, arguments, strict=True)}
    batch = [f"b{axis}" for axis in range(len(op._q.shape) - 2)]
    q, k, v, out = (
        Indexed(named[name], [*batch, *loops]) for name, loops in (("q", "mk"), ("k", "nk"), ("v", "no"), ("out", "mo"))
    )
    sizes = {loop: size for x in (q, k, v) for loop, size in zip(x.subscripts, x.value.type.shape, strict=True)}
    if 0 in sizes.values():
        return [tensors.filled(out.value, 0)]

    def blank(loops: str, dtype: DType = f32) -> Indexed:
        return Indexed(tensors.empty([sizes[loop] for loop in (*batch, *loops)], dtype), [*batch, *loops])

    def compute(inputs: Sequence[Indexed], into: Indexed, body: Callable[..., Value]) -> Indexed:
        return Indexed(tensors.generic(inputs, into, body), into.subscripts)

    def reduce(inputs: Sequence[Indexed], loops: str, start: float, body: Callable[..., Value]) -> Indexed:
        into = blank(loops)
        return compute(inputs, Indexed(tensors.filled(into.value, start), into.subscripts), body)

    products = reduce([q, k], "mn", 0, _multiply_add)
    scores = _scores(op, products, blank("mn"), named.get("bias"), named.get("scale"))
    largest = reduce([scores], "m", _LOWEST, arith.maximumf)
    weights = compute([scores, largest], blank("mn"), lambda x, top, _: scalar.apply("exp", arith.subf(x, top)))
    total = reduce([weights], "m", 0, arith.addf)
    rounded = compute([weights], blank("mn", op._v.dtype), lambda x, _: scalar.convert(x, op._v.dtype))
    sums = reduce([rounded, v], "mo", 0, _multiply_add)

    def normalize(value: Value, divisor: Value, _: Value) -> Value:
        # The largest weight is 1, so this changes only a fully masked row, from 0 / 0 to 0 / 1.
        divisor = arith.maximumf(divisor, mlir.constant(1, divisor.type))
        return scalar.convert(scalar.apply("fast_divide", value, divisor), op._out.dtype)

    return [compute([sums, total], out, normalize).value]


def _multiply_add(x: Value, y: Value, total: Value) -> Value:
    return arith.addf(total, arith.mulf(scalar.widen(x, f32), scalar.widen(y, f32)))


def _scores(op: Attention, products: Indexed, into: Indexed, bias: Value | None, scale: Value | None) -> Indexed:
    loops, inputs = tuple(map(str, into.subscripts)), [products]
    if op._bias and bias:
        inputs.append(Indexed(bias, broadcast_labels(op._bias.shape, into.value.type.shape, loops)))

    def body(product: Value, *rest: Value) -> Value:
        may_fuse = mlir.attribute("#arith.fastmath<contract>")
        factor = scale if op._fixed_scale is None else mlir.constant(op._fixed_scale, product.type)
        score = arith.mulf(product, factor, fastmath=may_fuse)
        if op._bias:
            score = arith.addf(score, scalar.widen(rest[0], f32), fastmath=may_fuse)
        if op._horizon is not None:
            query, key = (linalg.IndexOp(loops.index(loop)).result for loop in "mn")
            if op._horizon:
                query = arith.addi(query, mlir.constant(op._horizon, query.type))
            is_visible = arith.cmpi(arith.CmpIPredicate.sle, key, query)
            score = arith.select(is_visible, score, mlir.constant(-math.inf, score.type))
        return score

    return Indexed(tensors.generic(inputs, into, body), loops)
