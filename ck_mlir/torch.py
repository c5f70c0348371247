"""`linear` and `conv2d` as torch operators, with autograd. They work under `torch.compile`.

Each operator has a twin that only makes the empty result. The operator itself fills what its twin makes,
so the two cannot disagree on strides.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ck_mlir.api.specialization import run
from ck_mlir.errors import OperandError
from ck_mlir.ops.base import Op
from ck_mlir.ops.conv import Conv, ConvBackwardData, ConvBackwardWeight
from ck_mlir.ops.gemm import Gemm

__all__ = ["conv2d", "linear"]

_WINDOW = "int[] stride, int[] padding, int[] dilation, int groups"


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, for a weight of two axes."""
    if input.dim() < 1 or weight.dim() != 2:
        raise OperandError(f"linear takes [..., K] and [N, K], not {list(input.shape)} and {list(weight.shape)}.")
    rows = input.unsqueeze(0).flatten(end_dim=-2)
    return _linear(*_operands(rows, weight, bias)).view(*input.shape[:-1], weight.shape[0])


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
    if input.dim() == 3:
        return conv2d(input.unsqueeze(0), weight, bias, stride, padding, dilation, groups).squeeze(0)
    if input.dim() != 4 or weight.dim() != 4:
        raise OperandError(
            f"conv2d takes [N, C, H, W] and [K, C / groups, Y, X], not {list(input.shape)} and {list(weight.shape)}."
        )
    window = _pair(stride, "stride", 1), _pair(padding, "padding", 0), _pair(dilation, "dilation", 1), groups
    return _conv2d(*_operands(input, weight, bias), *window)


def _pair(value: Any, name: str, least: int) -> list[int]:
    pair = list(value) if isinstance(value, list | tuple) else [value, value]
    if len(pair) != 2 or not all(isinstance(x, int) and x >= least for x in pair):
        raise OperandError(f"{name}={value!r} must be one or two integers, of at least {least}.")
    return pair


def _operands(input: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor | None]:
    """Cast as autocast would for torch's own operator, and checked as that would check them."""
    tensors = [input, weight] if bias is None else [input, weight, bias]
    if torch.is_autocast_enabled(kind := input.device.type):
        tensors = [x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(kind)) for x in tensors]
    if any(x.dtype != tensors[0].dtype or x.device != input.device for x in tensors):
        found = ", ".join(f"{x.dtype} on {x.device}" for x in tensors)
        raise OperandError(f"the tensors must have one type and one device, and have {found}. Convert them with .to().")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise OperandError(f"bias has shape {list(bias.shape)}, but the weight has {weight.shape[0]} outputs.")
    return [*tensors, None][:3]


def _add(c: Any, bias: Any) -> Any:
    return c + bias


def _fill(
    out: Tensor, like: Callable[..., Op], a: Tensor, b: Tensor, bias: Tensor | None = None, **options: Any
) -> Tensor:
    arguments, options = ((a, b), options) if bias is None else ((a, b, bias), {**options, "epilogue": _add})
    return run(like, arguments, options, out, "cpu" if out.is_cpu else "auto", None, wait=False)


def _geometry(stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int) -> dict[str, Any]:
    return {"layout": "NCHW", "stride": stride, "padding": padding, "dilation": dilation, "groups": groups}


def _operator(name: str, parameters: str, twin: Callable[..., Tensor]) -> Callable[[Callable[..., Tensor]], Any]:
    def register(function: Callable[..., Tensor]) -> Any:
        op = torch.library.custom_op(f"ck_mlir::{name}", function, mutates_args=(), schema=f"({parameters}) -> Tensor")
        op.register_fake(twin)
        return op

    return register


def _empty_linear(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], w.shape[0])


@_operator("linear", "Tensor x, Tensor w, Tensor? bias", _empty_linear)
def _linear(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    return _fill(_empty_linear(x, w, bias), Gemm.like, x, w.t(), bias)


def _empty_conv2d(x: Tensor, w: Tensor, bias: Tensor | None, *window: Any) -> Tensor:
    axes = zip(x.shape[2:], w.shape[2:], *window[:3], strict=True)
    image = [(size + 2 * pad - dilation * (taps - 1) - 1) // stride + 1 for size, taps, stride, pad, dilation in axes]
    shape = [x.shape[0], w.shape[0], *(torch.sym_max(size, 0) for size in image)]  # `Conv.like` explains an empty one
    is_last = any(y.stride(1) == 1 and y.stride(3) != 1 for y in (x, w))
    order = torch.channels_last if is_last else torch.contiguous_format
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=order)


@_operator("conv2d", f"Tensor x, Tensor w, Tensor? bias, {_WINDOW}", _empty_conv2d)
def _conv2d(x: Tensor, w: Tensor, bias: Tensor | None, *window: Any) -> Tensor:
    return _fill(_empty_conv2d(x, w, bias, *window), Conv.like, x, w, bias, **_geometry(*window))


@_operator("conv2d_backward_data", f"Tensor dy, Tensor x, Tensor w, {_WINDOW}", lambda dy, x, *_: torch.empty_like(x))
def _backward_data(dy: Tensor, x: Tensor, w: Tensor, *window: Any) -> Tensor:
    return _fill(torch.empty_like(x), ConvBackwardData.like, dy, w, input_shape=x.shape, **_geometry(*window))


@_operator(
    "conv2d_backward_weight", f"Tensor dy, Tensor x, Tensor w, {_WINDOW}", lambda dy, x, w, *_: torch.empty_like(w)
)
def _backward_weight(dy: Tensor, x: Tensor, w: Tensor, *window: Any) -> Tensor:
    return _fill(torch.empty_like(w), ConvBackwardWeight.like, x, dy, weight_shape=w.shape, **_geometry(*window))


def _remember(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, w, bias, *ctx.window = inputs
    ctx.has_bias = bias is not None
    ctx.save_for_backward(x, w)


def _linear_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (x, w), needs = ctx.saved_tensors, ctx.needs_input_grad
    return (
        _linear(dy, w.t(), None) if needs[0] else None,
        _linear(dy.t(), x.t(), None) if needs[1] else None,
        dy.sum(0) if ctx.has_bias and needs[2] else None,
    )


def _conv2d_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (x, w), needs = ctx.saved_tensors, ctx.needs_input_grad
    return (
        _backward_data(dy, x, w, *ctx.window) if needs[0] else None,
        _backward_weight(dy, x, w, *ctx.window) if needs[1] else None,
        dy.sum((0, 2, 3)) if ctx.has_bias and needs[2] else None,
        *[None] * len(ctx.window),
    )


_linear.register_autograd(_linear_gradients, setup_context=_remember)
_conv2d.register_autograd(_conv2d_gradients, setup_context=_remember)
