"""Attention on sequences of one length, which CK calls gemm_bias_softmax_gemm_permute, and its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from ck_mlir.dtypes import boolean
from ck_mlir.errors import OperandError
from ck_mlir.ops.attention_base import (
    FLOATS,
    AttentionOp,
    Scoring,
    Window,
    check_heads,
    check_operand_types,
    check_type,
    forward_results,
)
from ck_mlir.ops.operands import check_broadcast, tensor_type
from ck_mlir.signature import Parameter, TensorType


class DenseAttention(AttentionOp):
    """On tensors of [..., heads, sequence, size]."""

    _PATIENCE = {"n": 2, "m": 2, "mn": 2, "bmn": 8}  # noqa: RUF012 (the base declares it a ClassVar)

    @property
    def _heads(self) -> tuple[int, int]:
        return (int(self._q.shape[-3]), int(self._k.shape[-3])) if len(self._q.shape) > 2 else (1, 1)

    def _sizes_along(self, parameter: Parameter) -> Sequence[str]:
        name, shape = parameter.name, parameter.tensor.shape
        leading = ["b" if axis == 0 and len(self._q.shape) > 3 else "" for axis in range(len(self._q.shape) - 2)]
        if name in ("k", "v", "dk", "dv"):
            return [*leading, "n", ""]
        own = {"bias": ["m", "n"], "lse": ["m"], "alibi_slopes": [], "sinks": []}.get(name, ["m", ""])
        names = [*leading, *own][len(leading) + len(own) - len(shape) :]
        return [x if size != 1 or name != "bias" else "" for x, size in zip(names, shape, strict=True)]


class Attention(DenseAttention):
    """`softmax(scale * q @ k.mT + bias) @ v`."""

    @classmethod
    def like(
        cls,
        q: Any,
        k: Any,
        v: Any,
        bias: Any = None,
        scale: float | None = None,
        causal: bool | str = False,
        *,
        window: Window = None,
        softcap: float | None = None,
        alibi_slopes: Any = None,
        sinks: Any = None,
        return_lse: bool = False,
        out: Any = None,
        out_dtype: Any = None,
        dynamic: str = "",
    ) -> Self:
        """The op that `ck.attention` runs for these arguments.

        Its kernel takes `q`, `k` and `v`, then those of `bias`, `scale`, `alibi_slopes` and `sinks` that are not None
        here. `dynamic` leaves the batch (b), the queries (m) or the keys (n) to run time.
        """
        q, k, v = tensor_type(q, "q"), tensor_type(k, "k"), tensor_type(v, "v")
        _check_operands(q, k, v)
        rows = q.shape_at({})[:-1]
        if bias is not None:
            bias = tensor_type(bias, "bias")
            check_broadcast(bias, (*rows, k.shape_at({})[-2]), "bias", "the scores'")
            check_type(bias, "bias", (boolean, *FLOATS))
        result, lse = forward_results(out, out_dtype, q, v, return_lse, rows)
        scoring = Scoring(scale, causal, window, softcap, alibi_slopes, sinks)
        return cls._described((q, k, v), result, scoring, rows[:-1], False, lse, bias)._left_to_run_time(dynamic)


class AttentionBackward(DenseAttention):
    """The gradients of `Attention` with respect to q, k and v."""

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
        bias: Any = None,
        scale: float | None = None,
        causal: bool | str = False,
        *,
        window: Window = None,
        softcap: float | None = None,
        alibi_slopes: Any = None,
        sinks: Any = None,
        out: Any = None,
        out_dtype: Any = None,
        dynamic: str = "",
    ) -> Self:
        """The op that `ck.attention_backward` runs for these arguments.

        Its kernel takes the first six, then those of `bias`, `scale`, `alibi_slopes` and `sinks` that are not None.
        """
        options = Scoring(scale, causal, window, softcap, alibi_slopes, sinks)._asdict()
        forward = Attention.like(q, k, v, bias, **options, return_lse=True)
        return cls._gradients_of(forward, do, o, lse, out, out_dtype)._left_to_run_time(dynamic)


def _check_operands(q: TensorType, k: TensorType, v: TensorType) -> None:
    found = f"q is {q}, k is {k} and v is {v}"
    check_operand_types(found, q, k, v)
    if (
        not 2 <= len(q.shape) == len(k.shape)
        or (*k.shape[:-3], k.shape[-1]) != (*q.shape[:-3], q.shape[-1])
        or k.shape[:-1] != v.shape[:-1]
        or q.shape[-1] == 0
    ):
        raise OperandError(
            f"{found}; they must be [..., M, K], [..., N, K] and [..., N, O], with K above 0 and the same leading "
            "axes, but for more heads in q. Pass transposed or broadcast views, which cost no copy."
        )
    if len(q.shape) > 2:
        check_heads(found, int(q.shape[-3]), int(k.shape[-3]))
