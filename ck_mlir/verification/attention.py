"""What attention's result may be, from numpy in float64. docs/attention.md derives the bound."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ck_mlir.dtypes import DType, f32
from ck_mlir.ops.attention import Attention
from ck_mlir.verification.intervals import Interval, convert, roundoff, summation_error

_EXP_ROUNDINGS = 16  # as for an epilogue's exp


def expected(op: Attention, arguments: Sequence[Any]) -> Interval:
    named = {p.name: np.asarray(x).astype(p.dtype.numpy) for p, x in zip(op._signature.inputs, arguments, strict=True)}
    scale = float(np.float32(named.get("scale", op._fixed_scale or 0)))
    *batch, queries, _ = op._q.shape_at({})
    keys = op._k.shape_at({})[-2]
    bias = np.broadcast_to(named.get("bias", 0), (*batch, queries, keys))
    mask = np.where(np.tri(queries, keys, dtype=bool), 0, -np.inf) if op._causal else 0
    value, margin = np.empty((2, *op._out.shape_at({})))
    for head in np.ndindex(*batch):  # one at a time, as the scores are large
        q, k, v = (named[name][head].astype(np.float64) for name in "qkv")
        scores, error = _scores(q, k, scale, bias[head].astype(np.float64) + mask, op._q.dtype)
        value[head], margin[head] = _average(scores, error, v, op._v.dtype)
    return convert(Interval.exactly(value).widened(margin), f32, op._out.dtype)


def _subnormal(x: np.ndarray, dtype: DType) -> np.ndarray:
    """What is lost if a matrix instruction flushes subnormals, as gfx90a's do."""
    return np.where(np.abs(x) < float(ml_dtypes.finfo(dtype.numpy).tiny), np.abs(x), 0)


def _scores(
    q: np.ndarray, k: np.ndarray, scale: float, bias: np.ndarray, dtype: DType
) -> tuple[np.ndarray, np.ndarray]:
    """The scores, and by how much each may be off."""
    products = q @ k.T
    error = summation_error(q.shape[1], f32) * (np.abs(products) + 4 * np.sqrt(q**2 @ k.T**2))
    error += _subnormal(q, dtype) @ np.abs(k.T) + np.abs(q) @ _subnormal(k.T, dtype)
    scores = scale * products + bias
    return scores, abs(scale) * error + 2 * roundoff(f32) * (np.abs(scale * products) + np.abs(scores))


def _average(scores: np.ndarray, error: np.ndarray, v: np.ndarray, dtype: DType) -> tuple[np.ndarray, np.ndarray]:
    """The softmax's average of `v`, and by how much each element may be off."""
    exponents = scores - scores.max(axis=1, keepdims=True, initial=float(np.finfo(np.float32).min))
    weights = np.exp(exponents)
    total = np.maximum(weights.sum(axis=1, keepdims=True), 1)
    value = weights @ v / total
    # An exponent that is off by e scales its weight by up to exp(e), in the sum and in the divisor.
    error = error + roundoff(f32) * (4 * np.abs(exponents) + _EXP_ROUNDINGS)
    drift = np.where(np.isneginf(scores), 0, np.exp(exponents + error) - weights)
    least = np.nansum(np.exp(exponents - error), axis=1, keepdims=True)
    moved = (drift @ np.abs(v) + drift.sum(axis=1, keepdims=True) * np.abs(value)) / np.maximum(least, 1e-300)
    rounding = roundoff(dtype) + 2 * summation_error(len(v), f32) + _EXP_ROUNDINGS * roundoff(f32)
    lost = (rounding * weights + _subnormal(weights, dtype)) @ np.abs(v) + weights @ _subnormal(v, dtype)
    # However uncertain the weights are, the result is an average of `v`.
    return value, np.fmin(moved, 2 * np.abs(v).max(axis=0, initial=0)) + lost / total
