"""Attention as an operator in `torch.ops.ck_mlir`, and torch's `scaled_dot_product_attention` in terms of it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ck_mlir.errors import OperandError
from ck_mlir.ops.attention import Attention, AttentionBackward
from ck_mlir.torch.derivatives import with_backward_kernel
from ck_mlir.torch.registration import define, fill

_WIDEST_HEAD = 576


def _by_token(like: Tensor, size: Any) -> Tensor:
    """[..., heads, sequence, size] with each token's heads together, as the projections around it want them."""
    if like.ndim < 4:
        return like.new_empty(*like.shape[:-1], size)
    return like.new_empty(*like.shape[:-3], like.shape[-2], like.shape[-3], size).transpose(-2, -3)


def _empty_forward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[Tensor]:
    return [_by_token(q, v.shape[-1]), q.new_empty(q.shape[:-1], dtype=torch.float32)]


def _forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float | None) -> list[Tensor]:
    operands = {"q": q, "k": k, "v": v, "bias": bias, "scale": scale}
    return list(fill(tuple(_empty_forward(q, k, v)), Attention, operands, causal=causal, return_lse=True))


def _empty_backward(do: Tensor, *tensors: Any) -> list[Tensor]:
    return [_by_token(x, x.shape[-1]) for x in tensors[:3]]


def _backward(
    do: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Any, o: Tensor, lse: Tensor, causal: bool, scale: Any
) -> list[Tensor]:
    operands = {"do": do, "q": q, "k": k, "v": v, "o": o, "lse": lse, "bias": bias, "scale": scale}
    return list(fill(tuple(_empty_backward(do, q, k, v)), AttentionBackward, operands, causal=causal))


def widening(matmul: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """That product, in f32 or wider."""
    return lambda *factors: matmul(*(x.to(torch.promote_types(x.dtype, torch.float32)) for x in factors))


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    return widening(torch.matmul)(a, b)


def _product(matmul: Callable[..., Tensor], a: Tensor, b: Tensor) -> Tensor:
    """With each head of `b` shared by a group of those of `a`."""
    if a.ndim == 2 or a.shape[-3] == b.shape[-3]:
        return matmul(a, b)
    return matmul(a.unflatten(-3, (b.shape[-3], -1)), b.unsqueeze(-3)).flatten(-4, -3)


def _scores(
    matmul: Callable[..., Tensor], q: Tensor, k: Tensor, bias: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    scores = _product(matmul, q, k.mT) * (1 / torch.sym_sqrt(q.shape[-1] or 1) if scale is None else scale)
    if bias is not None:
        scores = scores.masked_fill(~bias, -math.inf) if bias.dtype == torch.bool else scores + bias
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf) if causal else scores


def _reference(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> list[Tensor]:
    scores = _scores(wide_product, q, k, *options)
    return [_product(wide_product, safely(torch.softmax, scores, -1), v).to(q.dtype), scores.detach().logsumexp(-1)]


def safely(softmax: Callable[..., Tensor], scores: Tensor, axis: int) -> Tensor:
    """That softmax, but with zeros for a row that is all minus infinity."""
    sees_none = (scores == -math.inf).all(axis, keepdim=True)
    return softmax(scores.masked_fill(sees_none, 0), axis).masked_fill(sees_none, 0)


_OPERANDS, _SETTINGS = "Tensor q, Tensor k, Tensor v, Tensor? bias", "bool causal, float? scale) -> Tensor[]"
forward = define("attention", f"({_OPERANDS}, {_SETTINGS}", _forward, _empty_forward)
backward = define(
    "attention_backward", f"(Tensor do_, {_OPERANDS}, Tensor o, Tensor lse, {_SETTINGS}", _backward, _empty_backward
)
with_backward_kernel(
    forward,
    backward,
    _reference,
    differentiated=3,
    needs_result=True,
)


def attend(
    matmul: Callable[..., Tensor],
    softmax: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's `scaled_dot_product_attention`. Where the fused kernel cannot serve, it is made of those two functions.

    `matmul` gives scores in f32 or wider, and takes such weights. `softmax` gives zeros for a row that sees no key.
    """
    tensors = query, key, value
    if any(x.ndim < 2 + enable_gqa or x.dtype != query.dtype for x in tensors) or not query.is_floating_point():
        found = ", ".join(f"{x.dtype}{list(x.shape)}" for x in tensors)
        raise OperandError(
            f"query, key and value are {found}. They must be floats of one type, with {2 + enable_gqa} axes or more."
        )
    if is_causal and attn_mask is not None:
        raise OperandError(
            "attn_mask and is_causal cannot both be given, as in torch. Fold the causal mask into the other."
        )
    if attn_mask is not None and not (attn_mask.dtype == torch.bool or attn_mask.is_floating_point()):
        raise OperandError(f"attn_mask is {attn_mask.dtype}; it must be of bools or floats. Convert it with .bool().")
    own = 3 if enable_gqa else 2  # axes that do not broadcast
    batch = torch.broadcast_shapes(*(x.shape[:-own] for x in tensors))
    q, k, v = (x.expand(*batch, *x.shape[-own:]) for x in tensors)
    if enable_gqa and k.shape[-3] != v.shape[-3]:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    trains_bias = attn_mask is not None and attn_mask.requires_grad and torch.is_grad_enabled()
    fits = q.dtype in (torch.float16, torch.bfloat16) and all(0 < x.shape[-1] <= _WIDEST_HEAD for x in (q, v))
    if fits and not (dropout_p or trains_bias):
        return forward(q, k, v, attn_mask, is_causal, scale)[0]
    weights = softmax(_scores(matmul, q, k, attn_mask, is_causal, scale), -1)
    return _product(matmul, torch.dropout(weights, dropout_p, True) if dropout_p else weights, v).to(q.dtype)
