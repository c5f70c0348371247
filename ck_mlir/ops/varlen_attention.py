"""Attention on sequences that lie one after another in [tokens, heads, size], and its gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from ck_mlir.dtypes import i32
from ck_mlir.errors import OperandError
from ck_mlir.ops.attention_base import (
    AttentionOp,
    Scoring,
    Window,
    check_heads,
    check_operand_types,
    check_type,
    forward_results,
    shaped,
)
from ck_mlir.ops.operands import Tensor, tensor_type
from ck_mlir.signature import Parameter


class PackedAttention(AttentionOp):
    _PATIENCE = {"bmn": 0}  # noqa: RUF012 (the base declares it a ClassVar)

    def _sizes_along(self, parameter: Parameter) -> Sequence[str]:
        if parameter.name in ("k", "v", "dk", "dv"):
            return "n", "", ""
        return sizes_along_packed(parameter)

    def _check_values(self, tensors: Mapping[str, Tensor]) -> None:
        check_offsets(tensors, "cu_seqlens_q", "q")
        check_offsets(tensors, "cu_seqlens_k", "k")


class VarlenAttention(PackedAttention):
    """Attention within each of several sequences, whose lengths are read on the device."""

    @classmethod
    def like(
        cls,
        q: Any,
        k: Any,
        v: Any,
        cu_seqlens_q: Any,
        cu_seqlens_k: Any,
        *,
        scale: float | None = None,
        causal: bool | str = False,
        window: Window = None,
        softcap: float | None = None,
        alibi_slopes: Any = None,
        sinks: Any = None,
        return_lse: bool = False,
        out: Any = None,
        out_dtype: Any = None,
        dynamic: str = "",
    ) -> Self:
        """The op that `ck.varlen_attention` runs for these arguments.

        Its kernel takes the first five, then those of `scale`, `alibi_slopes` and `sinks` that are not None here.
        `dynamic` leaves the number of sequences (b), of all queries (m) or of all keys (n) to run time.
        """
        q, k, v = tensor_type(q, "q"), tensor_type(k, "k"), tensor_type(v, "v")
        found = f"q is {q}, k is {k} and v is {v}"
        check_operand_types(found, q, k, v)
        if not (len(q.shape) == len(k.shape) == 3 and k.shape[:-1] == v.shape[:-1] and k.shape[2] == q.shape[2] != 0):
            raise OperandError(
                f"{found}; they must be [queries, heads, K], [keys, kv_heads, K] and [keys, kv_heads, O], "
                "with K above 0."
            )
        tokens, heads, _ = q.shape_at({})
        check_heads(found, heads, int(k.shape[1]))
        starts = offsets(cu_seqlens_q, "cu_seqlens_q")
        others = [starts, shaped(cu_seqlens_k, "cu_seqlens_k", [i32], starts.tensor.shape_at({}))]
        result, lse = forward_results(out, out_dtype, q, v, return_lse, (heads, tokens))
        scoring = Scoring(scale, causal, window, softcap, alibi_slopes, sinks)
        per_head = int(starts.tensor.shape[0]) - 1, heads
        return cls._described((q, k, v), result, scoring, per_head, True, [*others, *lse])._left_to_run_time(dynamic)


class VarlenAttentionBackward(PackedAttention):
    """The gradients of `VarlenAttention` with respect to q, k and v."""

    _NAMES = ("k", "v", "dq")

    @classmethod
    def like(
        cls,
        do: Any,
        q: Any,
        k: Any,
        v: Any,
        o: Any,
        lse: Any,
        cu_seqlens_q: Any,
        cu_seqlens_k: Any,
        *,
        scale: float | None = None,
        causal: bool | str = False,
        window: Window = None,
        softcap: float | None = None,
        alibi_slopes: Any = None,
        sinks: Any = None,
        out: Any = None,
        out_dtype: Any = None,
        dynamic: str = "",
    ) -> Self:
        """The op that `ck.varlen_attention_backward` runs for these arguments.

        Its kernel takes the first eight, then those of `scale`, `alibi_slopes` and `sinks` that are not None here.
        """
        options = Scoring(scale, causal, window, softcap, alibi_slopes, sinks)._asdict()
        forward = VarlenAttention.like(q, k, v, cu_seqlens_q, cu_seqlens_k, **options, return_lse=True)
        return cls._gradients_of(forward, do, o, lse, out, out_dtype)._left_to_run_time(dynamic)


def offsets(value: Any, name: str) -> Parameter:
    tensor = tensor_type(value, name)
    check_type(tensor, name, [i32])
    if len(tensor.shape) != 1 or tensor.shape[0] == 0:
        raise OperandError(f"{name} has shape {tensor.shape}; it must list 0, and then where each sequence ends.")
    return Parameter(name, tensor)


def sizes_along_packed(parameter: Parameter) -> Sequence[str]:
    """For the tensors that go with packed queries."""
    if parameter.name.startswith("cu_seqlens"):
        return ["offsets"]
    if parameter.name in ("alibi_slopes", "sinks"):
        return ("b", "")[2 - len(parameter.tensor.shape) :]
    return ("", "m") if parameter.name == "lse" else ("m", "", "")


def check_offsets(tensors: Mapping[str, Tensor], name: str, into: str) -> None:
    """Those on a GPU are never read by the host."""
    starts, tokens = tensors[name], tensors[into].shape[0]
    if not isinstance(starts, np.ndarray):
        return
    least = np.concatenate([[0], starts[:-1]])[: len(starts)]
    most = np.where(np.arange(len(starts)) == 0, 0, tokens)
    for i in np.flatnonzero((starts < least) | (starts > most))[:1]:
        raise OperandError(
            f"{name}[{i}] is {starts[i]}; the offsets must start at 0, never fall, and stay within the {tokens} "
            f"tokens of {into}."
        )
