"""An attention op's inputs, one sequence and head at a time, and the scores of each with their errors."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ck_mlir.dtypes import f32
from ck_mlir.ops.attention import DenseAttention
from ck_mlir.ops.attention_base import AttentionOp
from ck_mlir.ops.paged_attention import PagedAttention
from ck_mlir.verification.intervals import Interval, roundoff
from ck_mlir.verification.oracle import Piece, Run
from ck_mlir.verification.sums import Factor, SumOfProducts

FUNCTION_ROUNDINGS = 16  # of exp or tanh, as in an epilogue
Place = tuple[int | slice, ...]
Named = Mapping[str, Any]


class Scores(NamedTuple):
    values: np.ndarray  # minus infinity where a key is hidden
    error: np.ndarray
    slope: Any  # the soft cap's derivative, and its error
    slope_error: Any


@dataclass(frozen=True)
class Head:
    """One query head of one sequence. Each place has one slice, along the tokens."""

    op: AttentionOp
    named: Named
    queries: Place  # in a tensor that is laid out as q is
    statistics: Place  # as lse is
    keys: Place  # as k is; for a cache, nothing
    number: tuple[int, ...]  # its sequence and head
    k: np.ndarray
    v: np.ndarray
    key_scale: Any = 1.0  # for each key
    value_scale: float = 1.0

    @property
    def count(self) -> int:
        return len(self.named["q"][self.queries])

    def _own(self, name: str) -> float:
        """Of a tensor that has a number for each head, or for each sequence and head."""
        x = self.named[name]
        return float(x[self.number[len(self.number) - x.ndim :]]) if len(self.k) or x.ndim < 2 else 0

    @property
    def sink(self) -> float:
        return self._own("sinks") if "sinks" in self.named else -np.inf

    @property
    def scale(self) -> float:
        return float(np.float32(self.named.get("scale", self.op._fixed_scale or 0)))

    def factor(self, x: np.ndarray, run: Run) -> Factor:
        return Factor.of(Interval.exactly(x), self.op._q.dtype, run.target)

    def products(self, a: np.ndarray, b: np.ndarray, run: Run) -> tuple[np.ndarray, np.ndarray]:
        """`a @ b.T`, and by how much each element may be off."""
        sums = SumOfProducts(np.matmul, a.shape[1], f32, run.data, run.target)
        sums.add(self.factor(a, run), self.factor(b.T, run))
        low, high = sums.bounds()
        return (low + high) / 2, (high - low) / 2

    def scores(self, rows: slice, run: Run) -> Scores:
        op, unit, scale = self.op, roundoff(f32), self.scale * self.key_scale
        products, error = self.products(self.named["q"][self.queries][rows], self.k, run)
        values, slope, slope_error = scale * products, 1.0, 0.0
        error = abs(scale) * error + (2 + ("k_scale" in self.named)) * unit * np.abs(values)
        if cap := op._softcap:
            bounded = np.tanh(values / cap)
            of_tanh = FUNCTION_ROUNDINGS * unit * cap * abs(bounded)
            error = np.minimum(error + 2 * unit * np.abs(values), 2 * cap) + of_tanh
            values, slope, slope_error = cap * bounded, 1 - bounded**2, 2 * error / cap + 2 * unit
        ahead = np.arange(len(self.k)) - np.arange(self.count)[rows, None] - op._from_end * (len(self.k) - self.count)
        is_seen = (ahead <= _or(op._horizon, np.inf)) & (-ahead <= _or(op._lookback, np.inf))
        if "bias" in self.named:
            shape = (*self.named["q"].shape[:-1], len(self.k))
            bias = np.broadcast_to(self.named["bias"], shape)[self.queries][rows]
            is_seen &= bias if bias.dtype == bool else bias != -np.inf
            values = values if bias.dtype == bool else values + bias.astype(np.float64)
        if "alibi_slopes" in self.named:
            distance = self._own("alibi_slopes") * np.abs(ahead)
            error, values = error + 2 * unit * (np.abs(distance) + np.abs(values)), values - distance
        error = error + 2 * unit * np.abs(values)
        hidden = (np.where(is_seen, x, filler) for x, filler in ((error, 0), (slope, 0), (slope_error, 0)))
        return Scores(np.where(is_seen, values, -np.inf), *hidden)


def _or(limit: int | None, otherwise: float) -> float:
    return otherwise if limit is None else limit


def heads(op: AttentionOp, named: Named) -> Iterator[Head]:
    """The heads of a group follow each other. Tokens that no sequence has come last, as sequences of their own."""
    if isinstance(op, DenseAttention):
        for number in np.ndindex(*named["q"].shape[:-2]):
            own, keys = (*number, slice(None)), (*number[:-1], *(x // op._group for x in number[-1:]), slice(None))
            yield Head(op, named, own, own, keys, number, named["k"][keys], named["v"][keys])
        return
    is_paged, is_packed = isinstance(op, PagedAttention), "cu_seqlens_q" in named
    queries = _spans(named, "q") if is_packed else [slice(None)] * len(named["q"])
    spans = [] if is_paged else _spans(named, "k")
    spans.insert(len(spans) - 1, slice(0))
    for b, (rows, tokens) in enumerate(itertools.zip_longest(queries, spans, fillvalue=slice(0))):
        for h in range(op._heads[0]):
            batch, shared = () if is_packed else (b,), h // op._group
            places = (*batch, rows, h), (*batch, h, rows), (tokens, shared)
            operands = _paged(op, named, b, shared) if is_paged else (named[x][tokens, shared] for x in "kv")
            yield Head(op, named, *places, (b, h), *operands)


def _spans(named: Named, name: str) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise([*map(int, named[f"cu_seqlens_{name}"]), None])))


def _paged(op: AttentionOp, named: Named, b: int, head: int) -> tuple[np.ndarray, np.ndarray, Any, float]:
    pages, page, _ = each = named["k_cache"].shape[:3]
    keys = np.arange(named["kv_lengths"][b] if b < len(named["kv_lengths"]) else 0)
    # The pages that a window has left behind need not exist.
    place = np.clip(named["block_table"][b : b + 1, keys // page].ravel(), 0, pages - 1), keys % page, head
    k, v = named["k_cache"][place], named["v_cache"][place]
    key_scale, value_scale = (np.broadcast_to(np.float32(named.get(f"{x}_scale", 1)), each) for x in "kv")
    if np.ndim(named.get("v_scale", 1)) == 3:
        return k, (v.astype(np.float32) * value_scale[place][:, None]).astype(op._q.dtype.numpy), key_scale[place], 1.0
    return k, v, key_scale[place], float(value_scale[0, 0, head]) if pages else 1.0


def piece(result: int, place: Place, rows: slice, count: int, bounds: Interval) -> Piece:
    """For those rows, of the `count` that `place` has."""
    first, stop, _ = rows.indices(count)
    where = [
        slice(x, x + 1) if isinstance(x, int) else slice((x.start or 0) + first, (x.start or 0) + stop) for x in place
    ]
    numbers = tuple(axis for axis, x in enumerate(place) if isinstance(x, int))
    return Piece(result, tuple(where), Interval(*(np.expand_dims(x, numbers) for x in bounds)))
