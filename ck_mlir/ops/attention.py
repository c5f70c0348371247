"""Attention, which CK calls gemm_bias_softmax_gemm_permute."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Self

from ck_mlir.arguments import is_flag, refuse
from ck_mlir.capabilities import INPUT_TYPES
from ck_mlir.dtypes import bf16, f16, f32
from ck_mlir.errors import OperandError
from ck_mlir.ops.base import Op
from ck_mlir.ops.operands import check_broadcast, is_scalar, output_type, tensor_type
from ck_mlir.signature import Parameter, Role, Signature, TensorType


@dataclass(frozen=True, repr=False)
class Attention(Op):
    """`softmax(scale * q @ k.mT + bias) @ v`."""

    _q: TensorType
    _k: TensorType
    _v: TensorType
    _bias: TensorType | None
    _fixed_scale: float | None  # None if the kernel is passed one
    _horizon: int | None  # under a causal mask, query m sees the keys up to m plus this
    _out: TensorType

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
        out: Any = None,
        out_dtype: Any = None,
    ) -> Self:
        """The op that `ck.attention` runs for these arguments.

        Its kernel takes `q`, `k` and `v`, then those of `bias` and `scale` that are not None here.
        """
        q, k, v = tensor_type(q, "q"), tensor_type(k, "k"), tensor_type(v, "v")
        _check_operands(q, k, v)
        *rows, size = q.shape_at({})
        if bias is not None:
            bias = tensor_type(bias, "bias")
            check_broadcast(bias, (*rows, k.shape_at({})[-2]), "bias", "the scores'")
        if not (scale is None or is_scalar(scale)):
            raise OperandError(f"scale must be a number, or None for 1 / sqrt({size}), not a {type(scale).__name__}.")
        result = output_type(out, out_dtype, q.dtype, (*rows, v.shape_at({})[-1]))
        for name, tensor in (("bias", bias), ("the result", result)):
            if tensor and tensor.dtype not in (f16, bf16, f32):
                raise OperandError(f"{name} is {tensor.dtype}; attention takes f16, bf16 or f32 there. Convert it.")
        horizon = _horizon(causal, rows[-1], k.shape_at({})[-2])
        return cls(q, k, v, bias, 1 / math.sqrt(size) if scale is None else None, horizon, result)

    @property
    def _signature(self) -> Signature:
        scale = f32 if self._fixed_scale is None else None
        inputs = {"q": self._q, "k": self._k, "v": self._v, "bias": self._bias, "scale": scale}
        given = (Parameter(name, kind) for name, kind in inputs.items() if kind)
        return Signature((*given, Parameter("out", self._out, Role.OUTPUT)))


def _horizon(causal: Any, queries: int, keys: int) -> int | None:
    alignments = {"top_left": 0, "bottom_right": keys - queries}
    if isinstance(causal, str) and causal in alignments:
        return alignments[causal]
    if not is_flag(causal):
        refuse(causal, "causal", 'False, True, "top_left" or "bottom_right"')
    return 0 if causal else None


def _check_operands(q: TensorType, k: TensorType, v: TensorType) -> None:
    found = f"q is {q}, k is {k} and v is {v}"
    if not (q.dtype is k.dtype is v.dtype and q.dtype in INPUT_TYPES["attention"]):
        raise OperandError(f"{found}; they must all be f16, or all bf16. Convert them.")
    if (
        min(len(x.shape) for x in (q, k, v)) < 2
        or k.shape != (*q.shape[:-2], v.shape[-2], q.shape[-1])
        or k.shape[:-1] != v.shape[:-1]
        or q.shape[-1] == 0
    ):
        raise OperandError(
            f"{found}; they must be [..., M, K], [..., N, K] and [..., N, O], with the same leading axes and K above "
            "0. Pass transposed or broadcast views, which cost no copy."
        )
