"""The operators with the arguments of their namesakes in `torch.nn.functional`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias

from ck_mlir.arguments import refuse
from ck_mlir.errors import OperandError
from ck_mlir.torch import attention, norms, operators


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, for a weight of two axes."""
    _check_tensors(input, weight, bias)
    if input.dim() < 1 or weight.dim() != 2:
        raise OperandError(f"linear takes [..., K] and [N, K], not {list(input.shape)} and {list(weight.shape)}.")
    if input.dim() == 2:
        return operators.linear(*_operands(input, weight, bias))
    rows = input.unsqueeze(0).flatten(end_dim=-2)
    return operators.linear(*_operands(rows, weight, bias)).view(*input.shape[:-1], weight.shape[0])


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv2d`, with padding in numbers. Channels-last tensors are the fastest."""
    _check_tensors(input, weight, bias)
    if not isinstance(groups, (Integral, torch.SymInt)) or groups < 1:  # torch 2.6 cannot trace a union
        refuse(groups, "groups", "an integer of at least 1")
    if input.dim() == 3:
        return conv2d(input.unsqueeze(0), weight, bias, stride, padding, dilation, groups).squeeze(0)
    if input.dim() != 4 or weight.dim() != 4:
        raise OperandError(
            f"conv2d takes [N, C, H, W] and [K, C / groups, Y, X], not {list(input.shape)} and {list(weight.shape)}."
        )
    window = _pair(stride, "stride", 1), _pair(padding, "padding", 0), _pair(dilation, "dilation", 1), groups
    return operators.conv2d(*_operands(input, weight, bias), *window)


def scaled_dot_product_attention(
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
    """`torch.nn.functional.scaled_dot_product_attention`.

    It is one kernel for f16 and bf16. With other types, dropout or a mask that trains, it is two GEMMs and a softmax.
    """
    for name, x in (("query", query), ("key", key), ("value", value), ("attn_mask", attn_mask)):
        if not isinstance(x, Tensor) and not (name == "attn_mask" and x is None):
            refuse(x, name, "a torch tensor")
    if isinstance(attn_mask, CausalBias):
        raise OperandError("attn_mask is a CausalBias, whose elements are no mask. Give is_causal, or a mask of bools.")
    softmax = functools.partial(attention.safely, lambda x, axis: norms.softmax(x, axis)[0])
    q, k, v = map(_as_autocast_would, (query, key, value))
    return attention.attend(
        attention.widening(_matmul),
        softmax,
        q,
        k,
        v,
        attn_mask,
        dropout_p,
        is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
    )


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return operators.linear(a, b.mT.expand(*a.shape[:-2], -1, -1), None)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`torch.nn.functional.rms_norm`."""
    rows = _as_rows(input, normalized_shape, weight)
    working = torch.promote_types(input.dtype, torch.float32)
    return norms.rms_norm(*rows, torch.finfo(working).eps if eps is None else eps)[0].view(input.shape)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.layer_norm`."""
    return norms.layer_norm(*_as_rows(input, normalized_shape, weight, bias), eps)[0].view(input.shape)


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`torch.nn.functional.group_norm`."""
    return norms.group_norm(input, weight, bias, num_groups, eps)[0]


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.batch_norm`. In training it updates the running statistics in place."""
    # Autograd keeps what the operator is given, so that must not be what is then overwritten.
    running = [x.clone() if training and x is not None else x for x in (running_mean, running_var)]
    y, _, _, *updated = norms.batch_norm(input, weight, bias, *running, training, momentum, eps)
    for old, new in zip((running_mean, running_var), updated):  # noqa: B905 (there may be none)
        torch.detach(old).copy_(new.detach())
    return y


def _as_rows(input: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> list[Tensor | None]:
    """With the axes that are normalized merged into one."""
    if not isinstance(input, Tensor):
        refuse(input, "input", "a torch tensor")
    shape = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    others = [tuple(x.shape) for x in parameters if x is not None]
    if not shape or any(x != shape for x in (tuple(input.shape[-len(shape) :]), *others)):
        raise OperandError(
            f"normalized_shape is {shape}, the input has shape {tuple(input.shape)}, and the parameters {others}. "
            "It must be the end of the input's shape, and all of theirs."
        )
    return [input.flatten(-len(shape)), *(x if x is None else x.flatten() for x in parameters)]


def _as_autocast_would(x: Tensor) -> Tensor:
    is_cast = torch.is_autocast_enabled(kind := x.device.type) and x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(kind)) if is_cast else x


def _check_tensors(input: Any, weight: Any, bias: Any) -> None:
    for name, value in (("input", input), ("weight", weight), ("bias", bias)):
        if not isinstance(value, Tensor) and not (name == "bias" and value is None):
            refuse(value, name, "a torch tensor")


def _pair(value: Any, name: str, least: int) -> list[int]:
    pair = list(value) if isinstance(value, (list, tuple)) else [value, value]
    if len(pair) != 2 or not all(isinstance(x, int) and x >= least for x in pair):
        raise OperandError(f"{name}={value!r} must be one or two integers, of at least {least}.")
    return pair


def _operands(input: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor | None]:
    """Cast as autocast would for torch's own operator, and checked as that would check them."""
    tensors, device = [_as_autocast_would(x) for x in (input, weight, bias) if x is not None], input.device
    if any(x.dtype != tensors[0].dtype or x.device != device for x in tensors[1:]):
        found = ", ".join(f"{x.dtype} on {x.device}" for x in tensors)
        raise OperandError(f"the tensors must have one type and one device, and have {found}. Convert them with .to().")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise OperandError(f"bias has shape {list(bias.shape)}, but the weight has {weight.shape[0]} outputs.")
    return [*tensors, None][:3]
