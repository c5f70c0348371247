"""Attention on keys and values that lie in the pages of a cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from ck_mlir.dtypes import CK_TYPES, f32, i32
from ck_mlir.errors import OperandError
from ck_mlir.ops.attention_base import (
    LONGEST_SEQUENCE,
    AttentionOp,
    Scoring,
    Window,
    check_heads,
    check_operand_types,
    check_type,
    forward_results,
    shaped,
)
from ck_mlir.ops.operands import Tensor, is_scalar, tensor_type
from ck_mlir.ops.varlen_attention import check_offsets, offsets, sizes_along_packed
from ck_mlir.signature import Parameter, TensorType

_FP8 = tuple(dtype for dtype in CK_TYPES if dtype.is_fp8)


class PagedAttention(AttentionOp):
    """Attention of each sequence's queries on its own pages. Lengths and page numbers are read on the device."""

    _NAMES = ("k_cache", "v_cache", "out")

    @classmethod
    def like(
        cls,
        q: Any,
        k_cache: Any,
        v_cache: Any,
        block_table: Any,
        kv_lengths: Any,
        *,
        cu_seqlens_q: Any = None,
        scale: float | None = None,
        causal: bool | str = False,
        window: Window = None,
        softcap: float | None = None,
        alibi_slopes: Any = None,
        sinks: Any = None,
        k_scale: Any = None,
        v_scale: Any = None,
        return_lse: bool = False,
        out: Any = None,
        out_dtype: Any = None,
        dynamic: str = "",
    ) -> Self:
        """The op that `ck.paged_attention` runs for these arguments.

        Its kernel takes the first five, then those of `cu_seqlens_q`, `scale`, `alibi_slopes`, `sinks`, `k_scale` and
        `v_scale` that are not None here. `dynamic` leaves the number of sequences (b), the queries (m) or the width of
        the table (n) to run time.
        """
        q, k, v = tensor_type(q, "q"), tensor_type(k_cache, "k_cache"), tensor_type(v_cache, "v_cache")
        _check_operands(q, k, v, is_packed=cu_seqlens_q is not None)
        *rows, heads, _ = q.shape_at({})
        others = [] if cu_seqlens_q is None else [offsets(cu_seqlens_q, "cu_seqlens_q")]
        batch = int(others[0].tensor.shape[0]) - 1 if others else rows[0]
        others += [_table(block_table, batch, int(k.shape[1])), shaped(kv_lengths, "kv_lengths", [i32], (batch,))]
        others += [_scale(x, name, k) for name, x in (("k_scale", k_scale), ("v_scale", v_scale)) if x is not None]
        result, lse = forward_results(out, out_dtype, q, v, return_lse, (*rows[:-1], heads, rows[-1]))
        scoring = Scoring(scale, causal, window, softcap, alibi_slopes, sinks)
        op = cls._described((q, k, v), result, scoring, (batch, heads), True, [*others, *lse])
        return op._left_to_run_time(dynamic)

    @property
    def _is_packed(self) -> bool:
        return len(self._q.shape) == 3

    @property
    def _PATIENCE(self) -> Mapping[str, int]:  # type: ignore[override]
        """A server's batch and tables change with every step, but it has few numbers of queries for each sequence."""
        return {"bmn": 0} if self._is_packed or int(self._q.shape[1]) > 16 else {"bn": 0}

    def _sizes_along(self, parameter: Parameter) -> Sequence[str]:
        name, rank = parameter.name, len(parameter.tensor.shape)
        if name.endswith(("_cache", "_scale")):
            return [""] * rank
        if name in ("block_table", "kv_lengths"):
            return ("b", "pages")[:rank]
        is_batched = not self._is_packed and name in ("q", "out", "lse")
        return [*["b"] * is_batched, *sizes_along_packed(parameter)]

    def _check_values(self, tensors: Mapping[str, Tensor]) -> None:
        """Only the pages that some query may see must exist."""
        table, lengths, starts = tensors["block_table"], tensors["kv_lengths"], tensors.get("cu_seqlens_q")
        pages, page = tensors["k_cache"].shape[:2]
        if starts is not None:
            check_offsets(tensors, "cu_seqlens_q", "q")
        if not isinstance(lengths, np.ndarray):
            return
        for b in np.flatnonzero((lengths < 0) | (lengths > table.shape[1] * page))[:1]:
            raise OperandError(
                f"kv_lengths[{b}] is {lengths[b]}; it must be from 0 to {table.shape[1] * page}, which is what "
                f"block_table's {table.shape[1]} pages of {page} hold."
            )
        if not isinstance(table, np.ndarray) or not isinstance(starts, np.ndarray | None):
            return
        queries = tensors["q"].shape[1] if starts is None else np.diff(starts)
        first = np.zeros(len(lengths), np.int64)
        if self._from_end and self._lookback is not None:
            first = first + lengths - queries - self._lookback
        begins = np.arange(table.shape[1]) * page
        is_live = (begins < lengths[:, None]) & (begins + page > first[:, None])
        for b, i in np.argwhere(is_live & ((table < 0) | (table >= pages)))[:1]:
            raise OperandError(
                f"block_table[{b}, {i}] is {table[b, i]}, but k_cache has pages 0 to {pages - 1}, and "
                f"kv_lengths[{b}]={lengths[b]} reaches that entry."
            )


def _check_operands(q: TensorType, k: TensorType, v: TensorType, is_packed: bool) -> None:
    found = f"q is {q}, k_cache is {k} and v_cache is {v}"
    check_operand_types(f"q is {q}", q)
    for name, cache in (("k_cache", k), ("v_cache", v)):
        check_type(cache, name, (q.dtype, *_FP8))
    if (
        (len(q.shape), len(k.shape)) != (3 if is_packed else 4, 4)
        or k.shape[:-1] != v.shape[:-1]
        or k.shape[3] != q.shape[-1]
        or 0 in (k.shape[1], k.shape[3])
    ):
        raise OperandError(
            f"{found}; q must be [batch, M, heads, K], or [tokens, heads, K] with cu_seqlens_q, and the caches "
            "[pages, page, kv_heads, K] and [pages, page, kv_heads, O], with page and K above 0."
        )
    check_heads(found, int(q.shape[-2]), int(k.shape[2]))


def _table(value: Any, batch: int, page: int) -> Parameter:
    table = tensor_type(value, "block_table")
    check_type(table, "block_table", [i32])
    if len(table.shape) != 2 or table.shape[0] != batch:
        raise OperandError(
            f"block_table has shape {table.shape}; it must have a row for each of the {batch} sequences."
        )
    if int(table.shape[1]) * page > LONGEST_SEQUENCE:
        raise OperandError(
            f"block_table's rows have {table.shape[1]} pages of {page}; the limit is {LONGEST_SEQUENCE} keys."
        )
    return Parameter("block_table", table)


def _scale(value: Any, name: str, cache: TensorType) -> Parameter:
    """One for the cache, for each head, or for each token and head."""
    *_, heads = each = cache.shape_at({})[:3]
    return Parameter(name, f32) if is_scalar(value) else shaped(value, name, [f32], (), (1,), (heads,), each)
