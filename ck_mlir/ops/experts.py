"""Products whose rows each go to one expert's weight, by offsets or ids that stay on the device."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ck_mlir.dtypes import bf16, check_among, f16, f32, i32
from ck_mlir.errors import OperandError
from ck_mlir.ops.base import Epilogue, Op, parameters_of
from ck_mlir.ops.gated_gemm import swiglu
from ck_mlir.ops.gemm import Contraction, describe_product
from ck_mlir.ops.labels import FIXED, loosened_operand, with_any_alignment, with_symbols
from ck_mlir.ops.operands import Operand, output_type, tensor_type
from ck_mlir.ops.quantized import Quantized, describe_factors
from ck_mlir.signature import MAX_EXTENT, Parameter, Role, Signature, SizePromise, TensorType
from ck_mlir.tracing import Function, trace

MOST_EXPERTS, _MOST_CHOSEN = 4096, 64
_PATIENCE = 2  # counts of tokens that get kernels of their own


@dataclass(frozen=True, repr=False)
class RaggedGemm(Contraction):
    """A grouped GEMM whose groups are runs of one matrix's rows. Its kernel takes their ends last."""

    _offsets: TensorType

    @classmethod
    def like(  # type: ignore[override]
        cls,
        a: Any,
        b: Any,
        *extras: Any,
        offsets: Any,
        epilogue: Epilogue = None,
        out: Any = None,
        out_dtype: Any = None,
        dynamic: str = "",
    ) -> Self:
        """The op that `ck.grouped_gemm` runs if it is given `offsets`. `dynamic` may have "m", "n" and "k"."""
        (a, b), ends = describe_factors(a, b), _positions(offsets, "offsets")
        if len(a.shape) != 2 or len(b.shape) != 3 or ends.shape != b.shape[:1] or a.shape[1] != b.shape[1]:
            raise OperandError(
                f"a has shape {a.shape}, b {b.shape} and offsets {ends.shape}. Pass [T, K], [E, K, N] and [E]: "
                "each group's end, with no 0 before them."
            )
        _check_experts(b, "b")
        labels = ("m", "k"), ("expert", "k", "n"), ("m", "n")
        return describe_product(cls, a, b, labels, extras, epilogue, out, out_dtype, False, dynamic, ends)

    @property
    def _signature(self) -> Signature:
        *inputs, out = signature = super()._signature
        parameters = (*inputs, Parameter("offsets", self._offsets), out)
        most = MAX_EXTENT // 2  # so that a group's start plus a row fits in 32 bits
        return _with_most_rows(replace(signature, parameters=parameters), most)

    @property
    def _in_place(self) -> frozenset[str]:
        return super()._in_place - {"offsets"}

    def _check_values(self, tensors: Mapping[str, Any]) -> None:
        if isinstance(ends := tensors["offsets"], np.ndarray):
            rows, starts = tensors["a"].shape[0], np.concatenate([[0], ends[:-1]])
            if (wrong := np.flatnonzero((ends < starts) | (ends > rows))).size:
                raise OperandError(
                    f"offsets[{wrong[0]}] is {ends[wrong[0]]}, but must be from {starts[wrong[0]]} to a's {rows} rows. "
                    "Pass the end of each group, as the cumulative sum of their sizes."
                )


@dataclass(frozen=True, repr=False)
class Moe(Op):
    """A layer of gated experts, and the weighted sum of each token's."""

    _x: Operand
    _w1: Operand
    _w2: Operand
    _weights: TensorType
    _ids: TensorType
    _activation: Function
    _out: TensorType

    @classmethod
    def like(
        cls,
        x: Any,
        w1: Any,
        w2: Any,
        topk_weights: Any,
        topk_ids: Any,
        *,
        activation: Epilogue = swiglu,
        out: Any = None,
        out_dtype: Any = None,
        dynamic: str = "",
    ) -> Self:
        """The op that `ck.moe` runs. With `dynamic="m"` it serves any number of tokens."""
        (tokens, first), (_, second) = describe_factors(x, w1, ("x", "w1")), describe_factors(x, w2, ("x", "w2"))
        if isinstance(tokens, Quantized) or tokens.dtype not in (f16, bf16, f32):
            raise OperandError(
                "x must be float16, bfloat16 or float32. Of a layer of experts, quantise the weights. For quantised "
                "tokens, sort them by expert and call ck.grouped_gemm with offsets=."
            )
        for name, weight in (("w1", first), ("w2", second)):
            if not weight.dtype.is_float or weight.dtype.bits > 32:
                raise OperandError(
                    f"{name} is {weight.dtype.numpy.name}. Convert it to the type of x, or give integers their scales "
                    "with ck.scaled."
                )
        weights, ids = tensor_type(topk_weights, "topk_weights"), _positions(topk_ids, "topk_ids")
        check_among(weights.dtype, (f32, f16, bf16), "topk_weights")
        _check_shapes(tokens, first, second, weights, ids)
        if activation is None:
            raise OperandError("activation must be a function of the gate and the up product, as silu(g) * u is.")
        result = output_type(out, out_dtype, tokens.dtype, tokens.shape)
        check_among(result.dtype, (f32, f16, bf16), "the result")
        op = cls(tokens, first, second, weights, ids, trace(activation, [f32, f32], f32, "activation"), result)
        if dynamic not in ("", "m"):
            raise OperandError(f"dynamic={dynamic!r} must be 'm', for the tokens, or be left out.")
        return op._for_any_tokens() if dynamic else op

    @property
    def _factors(self) -> tuple[Operand, ...]:
        return self._x, self._w1, self._w2

    @property
    def _typed_tensors(self) -> list[Parameter]:
        return []  # `like` has looked at each

    @property
    def _most_tokens(self) -> int:
        """With run-time sizes no tensor may pass 2 GiB, and that goes for what the experts give, too."""
        return MAX_EXTENT // max(int(self._ids.shape[1]) * max(self._w2.shape[1:]) * self._x.dtype.size, 1)

    @property
    def _signature(self) -> Signature:
        routing = Parameter("topk_weights", self._weights), Parameter("topk_ids", self._ids)
        operands = parameters_of(("x", "gate_up", "down"), self._factors)
        signature = Signature((*operands, *routing, Parameter("out", self._out, Role.OUTPUT)))
        return _with_most_rows(with_any_alignment(signature, routing), self._most_tokens)

    def _for_any_tokens(self) -> Self:
        axes = "m", FIXED
        return replace(
            self,
            _x=loosened_operand(self._x, "x", axes, "m"),
            _weights=with_symbols(self._weights, axes, "m", "topk_weights"),
            _ids=with_symbols(self._ids, axes, "m", "topk_ids"),
            _out=with_symbols(self._out, axes, "m", "out"),
        )

    def _generalizations(self) -> Iterator[tuple[Op, int]]:
        if self._out.is_static and self._x.shape[0] <= self._most_tokens:
            yield self._for_any_tokens(), _PATIENCE

    def _check_values(self, tensors: Mapping[str, Any]) -> None:
        ids, experts = tensors["topk_ids"], self._w1.shape[0]
        if isinstance(ids, np.ndarray) and (wrong := np.argwhere((ids < 0) | (ids >= experts))).size:
            place = tuple(map(int, wrong[0]))
            raise OperandError(
                f"topk_ids{list(place)} is {ids[place]}, but w1 has {experts} experts. Pass 0 to {experts - 1}."
            )


def _with_most_rows(signature: Signature, most: int) -> Signature:
    if "m" not in signature.symbols:
        return signature
    rows = SizePromise("m", multiple=1, most=most)  # no variant gains from whole tiles, as each expert has its own
    return replace(signature, promises=(rows, *(x for x in signature.promises if x.name != "m")))


def _positions(value: Any, name: str) -> TensorType:
    if (tensor := tensor_type(value, name)).dtype is not i32:
        raise OperandError(f"{name} is {tensor.dtype.numpy.name}, and must be int32. Convert it first.")
    return tensor


def _check_experts(weight: Operand, name: str) -> None:
    if not 1 <= weight.shape[0] <= MOST_EXPERTS:
        raise OperandError(f"{name} has {weight.shape[0]} experts. Pass from 1 to {MOST_EXPERTS}.")


def _check_shapes(x: Operand, w1: Operand, w2: Operand, weights: TensorType, ids: TensorType) -> None:
    if len(x.shape) != 2 or len(w2.shape) != 3 or w2.shape[1] != x.shape[1]:
        raise OperandError(f"x has shape {x.shape} and w2 {w2.shape}. Pass [T, H] and [E, H, I].")
    if w1.shape != (wanted := (w2.shape[0], 2 * w2.shape[2], x.shape[1])):
        raise OperandError(f"w1 has shape {w1.shape}, but w2's {w2.shape} needs {wanted}: the gate's rows, then up's.")
    _check_experts(w1, "w1")
    if len(ids.shape) != 2 or ids.shape[0] != x.shape[0] or weights.shape != ids.shape:
        raise OperandError(
            f"topk_weights has shape {weights.shape} and topk_ids {ids.shape}. Pass both as [{x.shape[0]}, top_k]."
        )
    if not 1 <= int(ids.shape[1]) <= _MOST_CHOSEN:
        raise OperandError(f"topk_ids chooses {ids.shape[1]} experts for each token. Pass from 1 to {_MOST_CHOSEN}.")
