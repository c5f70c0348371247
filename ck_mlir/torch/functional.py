"""The operators with the arguments of their namesakes in `torch.nn.functional`."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ck_mlir.arguments import refuse
from ck_mlir.errors import OperandError
from ck_mlir.torch import operators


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
    if not isinstance(groups, Integral | torch.SymInt) or groups < 1:
        refuse(groups, "groups", "an integer of at least 1")
    if input.dim() == 3:
        return conv2d(input.unsqueeze(0), weight, bias, stride, padding, dilation, groups).squeeze(0)
    if input.dim() != 4 or weight.dim() != 4:
        raise OperandError(
            f"conv2d takes [N, C, H, W] and [K, C / groups, Y, X], not {list(input.shape)} and {list(weight.shape)}."
        )
    window = _pair(stride, "stride", 1), _pair(padding, "padding", 0), _pair(dilation, "dilation", 1), groups
    return operators.conv2d(*_operands(input, weight, bias), *window)


def _check_tensors(input: Any, weight: Any, bias: Any) -> None:
    for name, value in (("input", input), ("weight", weight), ("bias", bias)):
        if not isinstance(value, Tensor) and not (name == "bias" and value is None):
            refuse(value, name, "a torch tensor")


def _pair(value: Any, name: str, least: int) -> list[int]:
    pair = list(value) if isinstance(value, list | tuple) else [value, value]
    if len(pair) != 2 or not all(isinstance(x, int) and x >= least for x in pair):
        raise OperandError(f"{name}={value!r} must be one or two integers, of at least {least}.")
    return pair


def _operands(input: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor | None]:
    """Cast as autocast would for torch's own operator, and checked as that would check them."""
    tensors = [input, weight] if bias is None else [input, weight, bias]
    device = input.device
    if torch.is_autocast_enabled(kind := device.type):
        tensors = [x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(kind)) for x in tensors]
    if any(x.dtype != tensors[0].dtype or x.device != device for x in tensors[1:]):
        found = ", ".join(f"{x.dtype} on {x.device}" for x in tensors)
        raise OperandError(f"the tensors must have one type and one device, and have {found}. Convert them with .to().")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise OperandError(f"bias has shape {list(bias.shape)}, but the weight has {weight.shape[0]} outputs.")
    return [*tensors, None][:3]
