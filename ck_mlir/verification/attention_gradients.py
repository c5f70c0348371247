"""What attention's gradients may be, from numpy in float64, given `o` and `lse` as they are."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from ck_mlir.dtypes import f32
from ck_mlir.targets import as_target
from ck_mlir.verification import pieces
from ck_mlir.verification.attention import AttentionOracle
from ck_mlir.verification.attention_heads import FUNCTION_ROUNDINGS, Head, heads, piece
from ck_mlir.verification.intervals import Interval, convert, roundoff
from ck_mlir.verification.oracle import Data, Inputs, Piece, Recipe, Run
from ck_mlir.verification.samples import refilled
from ck_mlir.verification.sums import flushed

_SWING = 6  # times the root of their sum of squares, which independent roundings pass once in 10^20 times


class AttentionGradientOracle(AttentionOracle):
    def valid(self, inputs: Inputs, random: np.random.Generator) -> Inputs:
        return self._with_results(super().valid(inputs, random))

    def recipes(self, inputs: Inputs) -> Iterator[Recipe]:
        for name, data, make in super().recipes(inputs):
            if data is Data.RANDOM:
                yield Recipe(name, data, lambda *given, make=make: self._with_results(make(*given)))

    def _with_results(self, inputs: Inputs) -> Inputs:
        """With the `o` and `lse` of the forward pass."""
        named, run = self._named(inputs), Run(inputs, (), (), Data.RANDOM, as_target("cpu"))
        o, lse = np.zeros(named["o"].shape), np.zeros(named["lse"].shape)
        for head in heads(self.op, named):
            for rows in _rows(head):
                scores = head.scores(rows, run).values
                own = lse[head.statistics][rows] = np.logaddexp.reduce(scores, axis=1, initial=-np.inf)
                weights = np.exp(scores - np.where(np.isneginf(own), 0, own)[:, None])
                o[head.queries][rows] = weights @ np.nan_to_num(head.v.astype(np.float64))
        return list((named | {"o": refilled(named["o"], o), "lse": refilled(named["lse"], lse)}).values())

    def bounds(self, run: Run) -> Iterator[Piece]:
        types = [p.dtype for p in self.op._signature.outputs]

        def bounded(result: int, sums: np.ndarray, scale: float, terms: int) -> Interval:
            value, sizes, squares, drift = sums
            rounding = sizes if run.data is Data.GIVEN else np.minimum(sizes, _SWING * np.sqrt(squares))
            margin = (
                drift + roundoff(self.op._q.dtype) * rounding + (terms + FUNCTION_ROUNDINGS) * roundoff(f32) * sizes
            )
            return convert(Interval.exactly(scale * value).widened(abs(scale) * margin), f32, types[result])

        everyone = heads(self.op, self._named(run.inputs))
        while group := list(itertools.islice(everyone, self.op._group)):
            first = group[0]
            dk, dv = (np.zeros((4, *x.shape)) for x in (first.k, first.v))
            for head, rows in [(x, rows) for x in group for rows in _rows(x)]:
                weights, gradients = _weights_and_gradients(head, rows, run)
                q, do = (head.named[x][head.queries][rows] for x in ("q", "do"))
                dq = _summed(head, gradients, head.k, run)
                dk += _summed(head, gradients.swapaxes(1, 2), q, run)
                dv += _summed(head, weights.swapaxes(1, 2), do, run)
                yield piece(0, head.queries, rows, head.count, bounded(0, dq, head.scale, len(head.k)))
            for result, sums, scale in ((1, dk, first.scale), (2, dv, 1)) if len(first.k) else ():
                yield piece(
                    result,
                    first.keys,
                    slice(None),
                    len(first.k),
                    bounded(result, sums, scale, first.count * len(group)),
                )


def _rows(head: Head) -> list[slice]:
    return [rows for rows, _ in pieces.cut((head.count, len(head.k)), [0])] if head.count else []


def _weights_and_gradients(head: Head, rows: slice, run: Run) -> tuple[np.ndarray, np.ndarray]:
    """The weights and the scores' gradients, each stacked on its error before it is rounded."""
    scores, unit = head.scores(rows, run), roundoff(f32)
    do, o = (head.named[x][head.queries][rows].astype(np.float64) for x in ("do", "o"))
    is_seen, lse = ~np.isneginf(scores.values), head.named["lse"][head.statistics][rows, None].astype(np.float64)
    exponents = np.where(is_seen, scores.values - lse, -np.inf)
    weights = np.exp(exponents)
    drift = np.where(is_seen, weights * np.expm1(scores.error + unit * (4 * np.abs(exponents) + FUNCTION_ROUNDINGS)), 0)
    along_v, error = head.products(do, head.v, run)
    difference = np.where(is_seen, along_v - (do * o).sum(axis=1, keepdims=True), 0)
    error = np.where(
        is_seen, error + unit * (o.shape[1] * np.abs(do * o).sum(axis=1, keepdims=True) + 4 * abs(difference)), 0
    )
    gradients = weights * difference * scores.slope
    most = (weights + drift) * (np.abs(difference) + error) * (scores.slope + scores.slope_error)
    return np.stack([weights, drift]), np.stack([gradients, most - np.abs(gradients)])


def _summed(head: Head, weights: np.ndarray, values: Any, run: Run) -> np.ndarray:
    """`weights @ values`, the sums of its terms' magnitudes and of their squares, and how far the weights move it."""
    (own, error), dtype = weights, head.op._q.dtype
    factor = head.factor(np.where(own.any(axis=0)[:, None], values.astype(np.float64), 0), run)
    sizes, least = np.abs(factor.values), float(ml_dtypes.finfo(dtype.numpy).smallest_subnormal)
    lost = error + np.minimum(np.abs(own), least / 2) + flushed(own, dtype, run.target)
    drift = lost @ sizes + (0 if factor.slack is None else np.abs(own) @ factor.slack)
    return np.stack([own @ factor.values, np.abs(own) @ sizes, own**2 @ sizes**2, drift])
