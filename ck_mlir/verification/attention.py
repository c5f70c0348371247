"""What attention's result may be, from numpy in float64. docs/attention.md derives the bound."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from ck_mlir.dtypes import f32
from ck_mlir.ops.attention import Attention
from ck_mlir.verification import pieces, samples
from ck_mlir.verification.intervals import Interval, convert, roundoff, summation_error
from ck_mlir.verification.oracle import Data, Inputs, Oracle, Piece, Recipe, Run
from ck_mlir.verification.samples import refilled
from ck_mlir.verification.scales import Scale
from ck_mlir.verification.sums import Factor, SumOfProducts, fits, flushed, quantum, stray

_EXP_ROUNDINGS = 16  # as for an epilogue's exp
_LOW_SCORE = -8  # so low that a key of zeros, read from past the end, would outweigh thousands of others
_VALUE_UNIT = 1024  # keeps an average over many keys above f16's subnormals


class AttentionOracle(Oracle[Attention]):
    def recipes(self, inputs: Inputs) -> Iterator[Recipe]:
        yield Recipe("a softmax of another sharpness", Data.RANDOM, self._resharpened)
        yield Recipe("equal scores, and values whose sums nearly cancel", Data.WHOLE, self._equally_weighted)

    def _resharpened(self, inputs: Inputs, random: np.random.Generator) -> Inputs:
        """Random inputs give a flat softmax at the default scale, and a peaked one at a scale near 1."""
        named = self._named(inputs)
        if "scale" in named:
            named["scale"] /= math.sqrt(named["q"].shape[-1])
        else:
            named["q"] = Scale(2).applied(named["q"])
        if "bias" in named:  # which also hides keys, and all of them from its last row
            is_hidden = np.asarray(random.random(named["bias"].shape) < 0.25)
            if math.prod(is_hidden.shape[-2:-1]) > 1:
                is_hidden[..., -1, :] = True
            named["bias"] = refilled(named["bias"], np.where(is_hidden, -np.inf, named["bias"].astype(np.float32)))
        return list(named.values())

    def _equally_weighted(self, inputs: Inputs, random: np.random.Generator) -> Inputs:
        named = self._named(inputs)
        *batch, keys, columns = named["v"].shape
        totals = np.resize(np.array([3, 0] if keys > 1 else [3], np.int8), columns)
        v = samples.cancelling([*batch, columns, keys], totals, random).swapaxes(-1, -2) * np.float32(_VALUE_UNIT)
        exponent = round(math.log2(-_LOW_SCORE / (self.op._fixed_scale or 1) / named["q"].shape[-1]))
        values = {"q": 1, "k": -(2.0**exponent), "v": v, "bias": 0, "scale": 1}
        return [refilled(x, values[name]) for name, x in named.items()]

    def _named(self, inputs: Inputs) -> dict[str, Any]:
        return {p.name: x for p, x in zip(self.op._signature.inputs, inputs, strict=True)}

    def bounds(self, run: Run) -> Iterator[Piece]:
        op, named = self.op, self._named(run.inputs)
        scale = float(np.float32(named.get("scale", op._fixed_scale or 0)))
        (*batch, queries, _), keys = named["q"].shape, named["k"].shape[-2]
        biases = np.broadcast_to(named.get("bias", 0), (*batch, queries, keys))
        for head in np.ndindex(*batch):
            k, v = (Factor.of(Interval.exactly(named[x][head].T), op._k.dtype, run.target) for x in "kv")
            for rows, _ in pieces.cut((queries, keys), [0]):
                q = Factor.of(Interval.exactly(named["q"][head][rows]), op._q.dtype, run.target)
                bias = biases[head][rows].astype(np.float64)
                if op._horizon is not None:
                    bias[np.arange(keys) > np.arange(queries)[rows, None] + op._horizon] = -np.inf
                value, margin = self._average(*_scores(q, k, scale, bias, run), v, run)
                bounds = convert(Interval.exactly(value).widened(margin), f32, op._out.dtype)
                yield Piece(0, (*(slice(i, i + 1) for i in head), rows), bounds)

    def _average(self, scores: np.ndarray, error: np.ndarray, values: Factor, run: Run) -> tuple[Any, Any]:
        """The softmax's average of V, and by how much each element may be off."""
        v, dtype, keys = values.values.T, self.op._v.dtype, scores.shape[1]
        exponents = scores - scores.max(axis=1, keepdims=True, initial=float(np.finfo(np.float32).min))
        weights = np.exp(exponents)
        total = np.maximum(weights.sum(axis=1, keepdims=True), 1)
        value, largest = weights @ v / total, np.abs(v).max(axis=0, initial=0)
        summing = keys * roundoff(f32) if run.data is Data.GIVEN else summation_error(keys, f32)
        if run.data is Data.WHOLE and _is_exact(weights, v, total * value):
            # Equal scores are off by equal amounts, so every weight rounds to 1. Only their own sum is not exact.
            relative = summing + 4 * _EXP_ROUNDINGS * roundoff(f32)
            absolute = 4 * _EXP_ROUNDINGS * roundoff(f32) * largest + stray(keys, largest, run.target)
            return value, relative * np.abs(value) + absolute / total
        # An exponent that is off by e scales its weight by up to exp(e), in the sum and in the divisor.
        error = error + roundoff(f32) * (4 * np.abs(exponents) + _EXP_ROUNDINGS)
        drift = np.where(np.isneginf(scores), 0, np.exp(exponents + error) - weights)
        least = np.nansum(np.exp(exponents - error), axis=1, keepdims=True)
        moved = (drift @ np.abs(v) + drift.sum(axis=1, keepdims=True) * np.abs(value)) / np.maximum(least, 1e-300)
        rounding = roundoff(dtype) + 2 * summing + _EXP_ROUNDINGS * roundoff(f32)
        underflow = np.minimum(weights, float(ml_dtypes.finfo(dtype.numpy).smallest_subnormal) / 2)
        lost = (rounding * weights + underflow + flushed(weights, dtype, run.target)) @ np.abs(v)
        if values.slack is not None:
            lost += weights @ values.slack.T
        # However uncertain the weights are, the result is an average of `v`.
        return value, np.fmin(moved, 2 * largest) + lost / total


def _scores(q: Factor, k: Factor, scale: float, bias: np.ndarray, run: Run) -> tuple[np.ndarray, np.ndarray]:
    """The scores, and by how much each may be off."""
    sums = SumOfProducts(np.matmul, q.values.shape[1], f32, run.data, run.target)
    sums.add(q, k)
    low, high = sums.bounds()
    scaled = scale * (low + high) / 2
    scores = scaled + bias
    return scores, abs(scale) * (high - low) / 2 + 2 * roundoff(f32) * (np.abs(scaled) + np.abs(scores))


def _is_exact(weights: np.ndarray, v: np.ndarray, sums: np.ndarray) -> bool:
    partial_sums = np.abs(sums) + 8 * np.sqrt((v * v).sum(axis=0))
    return bool(np.isin(weights, (0, 1)).all() and fits(partial_sums, quantum(v), f32).all())
