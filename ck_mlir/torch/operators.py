"""Matrix products and convolutions as operators in `torch.ops.ck_mlir`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ck_mlir.ops.conv import Conv, ConvBackwardData, ConvBackwardWeight
from ck_mlir.ops.gemm import Gemm
from ck_mlir.torch.derivatives import Bilinear
from ck_mlir.torch.registration import IN_TORCH, define, differentiate, fill, one_call_each

_WINDOW = "int[] stride, int[] padding, int[] dilation, int groups"


def _add(c: Any, bias: Any) -> Any:
    return c + bias


def _fill(out: Tensor, kind: Any, a: Tensor, b: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    if bias is None:
        return fill(out, kind, {"_a": a, "_b": b}, **options)
    return fill(out, kind, {"_a": a, "_b": b, "_bias": bias}, epilogue=_add, **options)


def _geometry(stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int) -> dict[str, Any]:
    return {"layout": "NCHW", "stride": stride, "padding": padding, "dilation": dilation, "groups": groups}


def _empty_linear(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    """With no bias, both may have the same batch axes."""
    return x.new_empty(*x.shape[:-1], w.shape[-2])


def _linear(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    return _fill(_empty_linear(x, w, bias), Gemm, x, w.mT, bias)


def _empty_conv2d(x: Tensor, w: Tensor, bias: Tensor | None, *window: Any) -> Tensor:
    axes = zip(x.shape[2:], w.shape[2:], *window[:3], strict=True)
    image = [(size + 2 * pad - dilation * (taps - 1) - 1) // stride + 1 for size, taps, stride, pad, dilation in axes]
    shape = [x.shape[0], w.shape[0], *(torch.sym_max(size, 0) for size in image)]  # `Conv.like` explains an empty one
    is_last = any(y.stride(1) == 1 and y.stride(3) != 1 for y in (x, w))
    order = torch.channels_last if is_last else torch.contiguous_format
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=order)


def _conv2d(x: Tensor, w: Tensor, bias: Tensor | None, *window: Any) -> Tensor:
    return _fill(_empty_conv2d(x, w, bias, *window), Conv, x, w, bias, **_geometry(*window))


def _backward_data(dy: Tensor, x: Tensor, w: Tensor, *window: Any) -> Tensor:
    return _fill(torch.empty_like(x), ConvBackwardData, dy, w, input_shape=x.shape, **_geometry(*window))


def _backward_weight(dy: Tensor, x: Tensor, w: Tensor, *window: Any) -> Tensor:
    return _fill(torch.empty_like(w), ConvBackwardWeight, x, dy, weight_shape=w.shape, **_geometry(*window))


def _mapped(op: Any, info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:
    """Mapped over its first tensor alone, a linear or a convolution is one call on a larger batch."""
    if axes[1] is axes[2] is None and (op is conv2d or arguments[1].ndim == 2):
        x = arguments[0].movedim(axes[0], 0)
        return op(x.flatten(end_dim=1), *arguments[1:]).unflatten(0, x.shape[:2]), 0
    return one_call_each(op, info, axes, *arguments)


_FORWARD, _BACKWARD = "Tensor x, Tensor w, Tensor? bias", f"(Tensor dy, Tensor x, Tensor w, {_WINDOW}) -> Tensor"
linear = define("linear", f"({_FORWARD}) -> Tensor", _linear, _empty_linear, _mapped)
conv2d = define("conv2d", f"({_FORWARD}, {_WINDOW}) -> Tensor", _conv2d, _empty_conv2d, _mapped)
backward_data = define("conv2d_backward_data", _BACKWARD, _backward_data, lambda dy, x, *_: torch.empty_like(x))
backward_weight = define(
    "conv2d_backward_weight", _BACKWARD, _backward_weight, lambda dy, x, w, *_: torch.empty_like(w)
)

IN_TORCH[linear] = lambda x, w, bias: torch.nn.functional.linear(x, w, bias) if w.ndim == 2 else x @ w.mT
IN_TORCH[conv2d] = torch.nn.functional.conv2d

_RULES = (
    Bilinear(
        linear,
        (0, 1),
        [
            lambda dy, x, w, *_: linear(dy, w.mT, None),
            lambda dy, x, w, *_: linear(dy.mT, x.mT, None),
            lambda dy, *_: dy.sum(0),
        ],
    ),
    Bilinear(
        conv2d,
        (0, 1),
        [
            lambda dy, x, w, bias, *window: backward_data(dy, x, w, *window),
            lambda dy, x, w, bias, *window: backward_weight(dy, x, w, *window),
            lambda dy, *_: dy.sum((0, 2, 3)),
        ],
    ),
    Bilinear(
        backward_data,
        (0, 2),
        [
            lambda ddx, dy, x, w, *window: conv2d(ddx, w, None, *window),
            None,
            lambda ddx, dy, x, w, *window: backward_weight(dy, ddx, w, *window),
        ],
    ),
    Bilinear(
        backward_weight,
        (0, 1),
        [
            lambda ddw, dy, x, w, *window: conv2d(x, ddw, None, *window),
            lambda ddw, dy, x, w, *window: backward_data(dy, x, ddw, *window),
            None,
        ],
    ),
)
for _rules in _RULES:
    differentiate(_rules.op, _rules)
