"""What attention's result may be, from numpy in float64. docs/attention.md derives the bound."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from ck_mlir.dtypes import f32
from ck_mlir.ops.attention import DenseAttention
from ck_mlir.ops.attention_base import AttentionOp
from ck_mlir.verification import pieces, samples
from ck_mlir.verification.attention_heads import FUNCTION_ROUNDINGS, Head, Scores, heads, piece
from ck_mlir.verification.intervals import Interval, convert, roundoff, summation_error
from ck_mlir.verification.oracle import Data, Inputs, Oracle, Piece, Recipe, Run
from ck_mlir.verification.samples import refilled
from ck_mlir.verification.scales import Scale
from ck_mlir.verification.sums import Factor, fits, flushed, quantum, stray

_LOW_SCORE = -8  # so low that a key of zeros, read from past the end, would outweigh thousands of others
_VALUE_UNIT = 1024  # keeps an average over many keys above f16's subnormals


class AttentionOracle(Oracle[AttentionOp]):
    def valid(self, inputs: Inputs, random: np.random.Generator) -> Inputs:
        """Ragged sequences, of which one fills its table or has a third of the tokens, in shuffled pages."""
        named, values = self._named(inputs), dict[str, Any]()
        for name in (x for x in "qk" if f"cu_seqlens_{x}" in named):
            shares = np.append(0, random.random(len(named[f"cu_seqlens_{name}"]) - 1) ** 2)
            shares[-1:] += shares.sum() / 2
            values[f"cu_seqlens_{name}"] = np.round(shares.cumsum() / (shares.sum() or 1) * len(named[name]))
        if "block_table" in named:
            (batch, width), (pages, page) = named["block_table"].shape, named["k_cache"].shape[:2]
            values["block_table"] = np.resize(random.permutation(pages), (batch, width))
            values["kv_lengths"] = random.integers(0, width * page + 1, batch) * (pages > 0)
            values["kv_lengths"][-1:] = width * page * (pages > 0)
        values |= {x: np.abs(named[x]) / 4 + 0.5 for x in ("k_scale", "v_scale") if x in named}
        values |= {x: np.abs(named[x].astype(np.float32)) / 16 for x in ("alibi_slopes",) if x in named}
        return [refilled(x, values[name]) if name in values else x for name, x in named.items()]

    def recipes(self, inputs: Inputs) -> Iterator[Recipe]:
        yield Recipe("a softmax of another sharpness", Data.RANDOM, self._resharpened)
        yield Recipe("equal scores, and values whose sums nearly cancel", Data.WHOLE, self._equally_weighted)
        if not isinstance(self.op, DenseAttention):
            yield Recipe("shorter sequences, with NaN beyond them", Data.RANDOM, self._shortened)

    def _resharpened(self, inputs: Inputs, random: np.random.Generator) -> Inputs:
        """Random inputs give a flat softmax at the default scale, and a peaked one at a scale near 1."""
        named = self._named(inputs)
        if "scale" in named:
            named["scale"] /= math.sqrt(named["q"].shape[-1])
        else:
            named["q"] = Scale(2).applied(named["q"])
        if (bias := named.get("bias")) is not None:  # which also hides keys, and all of them from its last row
            is_hidden = np.asarray(random.random(bias.shape) < 0.25)
            if math.prod(is_hidden.shape[-2:-1]) > 1:
                is_hidden[..., -1, :] = True
            hiding = ~is_hidden if bias.dtype == bool else np.where(is_hidden, -np.inf, bias.astype(np.float32))
            named["bias"] = refilled(bias, hiding)
        return list(named.values())

    def _equally_weighted(self, inputs: Inputs, random: np.random.Generator) -> Inputs:
        named, (k_name, v_name, _) = self._named(inputs), self.op._NAMES
        along = -2 if isinstance(self.op, DenseAttention) else -3
        *others, keys = shape = named[v_name].swapaxes(along, -1).shape
        totals = np.resize(np.array([3, 0] if keys > 1 else [3], np.int8), others)
        v = samples.cancelling(shape, totals, random).swapaxes(along, -1).astype(np.float32)
        exponent = round(math.log2(-_LOW_SCORE / (self.op._fixed_scale or 1) / named["q"].shape[-1]))
        values = {"q": 1, k_name: -(2.0**exponent), v_name: v * (1 if self.op._v.dtype.is_fp8 else _VALUE_UNIT)}
        values |= {"bias": "bias" in named and named["bias"].dtype == bool, "alibi_slopes": 0, "sinks": -np.inf}
        values |= dict.fromkeys(("scale", "k_scale", "v_scale"), 1)
        return [refilled(x, values[name]) if name in values else x for name, x in named.items()]

    def _shortened(self, inputs: Inputs, random: np.random.Generator) -> Inputs:
        named = self._named(inputs)
        for name in {"cu_seqlens_q", "cu_seqlens_k", "kv_lengths"} & named.keys():
            named[name] = refilled(named[name], named[name].astype(np.int64) * 2 // 3)
        is_used = np.zeros(named[self.op._NAMES[0]].shape[:-2], bool)
        if "block_table" in named:
            table, page = named["block_table"], is_used.shape[1]
            sequences, keys = np.nonzero(np.arange(table.shape[1] * page) < named["kv_lengths"][:, None])
            is_used[table[sequences, keys // page], keys % page] = True
            is_live = np.arange(table.shape[1]) * page < named["kv_lengths"][:, None]
            named["block_table"] = refilled(table, np.where(is_live, table, np.iinfo(np.int32).max))
        else:
            is_used[: named["cu_seqlens_k"][-1]] = True
        for name in self.op._NAMES[:2]:
            named[name] = refilled(
                named[name], np.where(is_used[..., None, None], named[name].astype(np.float32), np.nan)
            )
        return list(named.values())

    def _named(self, inputs: Inputs) -> dict[str, Any]:
        return {p.name: x for p, x in zip(self.op._signature.inputs, inputs, strict=True)}

    def bounds(self, run: Run) -> Iterator[Piece]:
        for head in heads(self.op, self._named(run.inputs)):
            for rows, _ in pieces.cut((head.count, len(head.k)), [0]) if head.count else ():
                scores, error, values = _with_sink(head, head.scores(rows, run), run)
                value, margin = (x * head.value_scale for x in self._average(scores, error, values, run))
                margin = np.abs(margin) + ("v_scale" in head.named) * roundoff(f32) * np.abs(value)
                bounds = convert(Interval.exactly(value).widened(margin), f32, self.op._out.dtype)
                yield piece(0, head.queries, rows, head.count, bounds)
                if len(run.shapes) > 1:
                    yield piece(1, head.statistics, rows, head.count, _logarithms(scores, error))

    def _average(self, scores: np.ndarray, error: np.ndarray, values: Factor, run: Run) -> tuple[Any, Any]:
        """The softmax's average of V, and by how much each element may be off."""
        v, dtype, keys = values.values.T, self.op._q.dtype, scores.shape[1]
        exponents = scores - scores.max(axis=1, keepdims=True, initial=float(np.finfo(np.float32).min))
        weights = np.exp(exponents)
        total = np.maximum(weights.sum(axis=1, keepdims=True), 1)
        value, largest = weights @ v / total, np.abs(v).max(axis=0, initial=0)
        summing = keys * roundoff(f32) if run.data is Data.GIVEN else summation_error(keys, f32)
        if run.data is Data.WHOLE and _is_exact(weights, v, total * value):
            # Equal scores are off by equal amounts, so every weight rounds to 1. Only their own sum is not exact.
            relative = summing + 4 * FUNCTION_ROUNDINGS * roundoff(f32)
            absolute = 4 * FUNCTION_ROUNDINGS * roundoff(f32) * largest + stray(keys, largest, run.target)
            return value, relative * np.abs(value) + absolute / total
        # An exponent that is off by e scales its weight by up to exp(e), in the sum and in the divisor.
        error = error + roundoff(f32) * (4 * np.abs(exponents) + FUNCTION_ROUNDINGS)
        drift = np.where(np.isneginf(scores), 0, np.exp(exponents + error) - weights)
        least = np.nansum(np.exp(exponents - error), axis=1, keepdims=True)
        moved = (drift @ np.abs(v) + drift.sum(axis=1, keepdims=True) * np.abs(value)) / np.maximum(least, 1e-300)
        rounding = roundoff(dtype) + 2 * summing + FUNCTION_ROUNDINGS * roundoff(f32)
        underflow = np.minimum(weights, float(ml_dtypes.finfo(dtype.numpy).smallest_subnormal) / 2)
        lost = (rounding * weights + underflow + flushed(weights, dtype, run.target)) @ np.abs(v)
        if values.slack is not None:
            lost += weights @ values.slack.T
        # However uncertain the weights are, the result is an average of `v`.
        return value, np.fmin(moved, 2 * largest) + lost / total


def _with_sink(head: Head, scores: Scores, run: Run) -> tuple[np.ndarray, np.ndarray, Factor]:
    """The scores, their errors and the values. A sink is one more key, whose value is zero."""
    values, error = scores.values, scores.error
    is_unseen = np.all(np.isneginf(values).T, axis=1, keepdims=True)  # and so may hold anything
    v = np.where(is_unseen, 0, head.v.astype(np.float64))
    if "sinks" in head.named:
        values, error = (np.pad(x, ((0, 0), (0, 1)), constant_values=y) for x, y in ((values, head.sink), (error, 0)))
        v = np.pad(v, ((0, 1), (0, 0)))
    return values, error, head.factor(v.T, run)


def _logarithms(scores: np.ndarray, error: np.ndarray) -> Interval:
    low, high = (np.logaddexp.reduce(scores + sign * error, axis=1, initial=-np.inf) for sign in (-1, 1))
    rounding = FUNCTION_ROUNDINGS * (4 + np.where(np.isfinite(high), np.abs(high), 0)) + scores.shape[1]
    return convert(Interval(low, high).widened(roundoff(f32) * rounding), f32, f32)


def _is_exact(weights: np.ndarray, v: np.ndarray, sums: np.ndarray) -> bool:
    partial_sums = np.abs(sums) + 8 * np.sqrt((v * v).sum(axis=0))
    return bool(np.isin(weights, (0, 1)).all() and fits(partial_sums, quantum(v), f32).all())
