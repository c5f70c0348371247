"""The operators in `torch.ops.ck_mlir`. The derivatives of each are more of them, so they go to any order.

Each operator has a twin that only makes the empty result. The operator itself fills what its twin makes,
so the two cannot disagree on strides.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ck_mlir.api.specialization import run
from ck_mlir.ops.base import Op
from ck_mlir.ops.conv import Conv, ConvBackwardData, ConvBackwardWeight
from ck_mlir.ops.gemm import Gemm
from ck_mlir.torch.registration import define, differentiate

_WINDOW = "int[] stride, int[] padding, int[] dilation, int groups"


def _add(c: Any, bias: Any) -> Any:
    return c + bias


def _fill(
    out: Tensor, like: Callable[..., Op], a: Tensor, b: Tensor, bias: Tensor | None = None, **options: Any
) -> Tensor:
    # Autograd has seen these tensors already. An eager call would refuse one that carries a derivative.
    may_be_dual = torch.autograd.forward_ad._current_level >= 0
    arguments = tuple(x.detach() if may_be_dual or x.requires_grad else x for x in (a, b, bias) if x is not None)
    options = options if bias is None else {**options, "epilogue": _add}
    return run(like, arguments, options, out, "cpu" if out.is_cpu else "auto", None, wait=False)


def _geometry(stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int) -> dict[str, Any]:
    return {"layout": "NCHW", "stride": stride, "padding": padding, "dilation": dilation, "groups": groups}


def _empty_linear(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], w.shape[0])


def _linear(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    return _fill(_empty_linear(x, w, bias), Gemm.like, x, w.t(), bias)


def _empty_conv2d(x: Tensor, w: Tensor, bias: Tensor | None, *window: Any) -> Tensor:
    axes = zip(x.shape[2:], w.shape[2:], *window[:3], strict=True)
    image = [(size + 2 * pad - dilation * (taps - 1) - 1) // stride + 1 for size, taps, stride, pad, dilation in axes]
    shape = [x.shape[0], w.shape[0], *(torch.sym_max(size, 0) for size in image)]  # `Conv.like` explains an empty one
    is_last = any(y.stride(1) == 1 and y.stride(3) != 1 for y in (x, w))
    order = torch.channels_last if is_last else torch.contiguous_format
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=order)


def _conv2d(x: Tensor, w: Tensor, bias: Tensor | None, *window: Any) -> Tensor:
    return _fill(_empty_conv2d(x, w, bias, *window), Conv.like, x, w, bias, **_geometry(*window))


def _backward_data(dy: Tensor, x: Tensor, w: Tensor, *window: Any) -> Tensor:
    return _fill(torch.empty_like(x), ConvBackwardData.like, dy, w, input_shape=x.shape, **_geometry(*window))


def _backward_weight(dy: Tensor, x: Tensor, w: Tensor, *window: Any) -> Tensor:
    return _fill(torch.empty_like(w), ConvBackwardWeight.like, x, dy, weight_shape=w.shape, **_geometry(*window))


_BACKWARD = f"Tensor dy, Tensor x, Tensor w, {_WINDOW}"
linear = define("linear", "Tensor x, Tensor w, Tensor? bias", _linear, _empty_linear)
conv2d = define("conv2d", f"Tensor x, Tensor w, Tensor? bias, {_WINDOW}", _conv2d, _empty_conv2d)
backward_data = define("conv2d_backward_data", _BACKWARD, _backward_data, lambda dy, x, *_: torch.empty_like(x))
backward_weight = define(
    "conv2d_backward_weight", _BACKWARD, _backward_weight, lambda dy, x, w, *_: torch.empty_like(w)
)

differentiate(
    linear,
    factors=(0, 1),
    gradients=[
        lambda dy, x, w, *_: linear(dy, w.t(), None),
        lambda dy, x, w, *_: linear(dy.t(), x.t(), None),
        lambda dy, *_: dy.sum(0),
    ],
)
differentiate(
    conv2d,
    factors=(0, 1),
    gradients=[
        lambda dy, x, w, bias, *window: backward_data(dy, x, w, *window),
        lambda dy, x, w, bias, *window: backward_weight(dy, x, w, *window),
        lambda dy, *_: dy.sum((0, 2, 3)),
    ],
)
differentiate(
    backward_data,
    factors=(0, 2),
    gradients=[
        lambda ddx, dy, x, w, *window: conv2d(ddx, w, None, *window),
        None,
        lambda ddx, dy, x, w, *window: backward_weight(dy, ddx, w, *window),
    ],
)
differentiate(
    backward_weight,
    factors=(0, 1),
    gradients=[
        lambda ddw, dy, x, w, *window: conv2d(x, ddw, None, *window),
        lambda ddw, dy, x, w, *window: backward_data(dy, x, ddw, *window),
        None,
    ],
)
