"""How torch's operators are broken into those that the back end knows."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._inductor.decomposition  # imported while torch traces for us, it would keep our replacements
from torch import Tensor
from torch._decomp import get_decompositions

from ck_mlir.torch import attention
from ck_mlir.torch.backend.nodes import aten
from ck_mlir.torch.registration import IN_TORCH

# torch's own decompositions of these are all element-wise steps, reductions and views.
_BY_TORCH = """
    _fused_rms_norm _fused_rms_norm_backward native_layer_norm native_layer_norm_backward native_group_norm_backward
    native_batch_norm native_batch_norm_backward _native_batch_norm_legit _native_batch_norm_legit_functional
    _batch_norm_with_update _batch_norm_with_update_functional _batch_norm_no_update batch_norm_backward
    cudnn_batch_norm cudnn_batch_norm_backward miopen_batch_norm_backward _weight_norm_interface
    _softmax_backward_data _log_softmax_backward_data logsumexp all aminmax count_nonzero nansum norm std std_mean
    addcdiv addcmul addmv addr dot mv vdot lerp masked_fill nan_to_num frac sgn logaddexp logit xlogy floor_divide
    isneginf isposinf deg2rad rad2deg heaviside
    celu glu hardshrink hardsigmoid hardswish mish softplus softshrink threshold log_sigmoid_forward _prelu_kernel
    elu_backward gelu_backward glu_backward hardsigmoid_backward hardswish_backward hardtanh_backward
    leaky_relu_backward log_sigmoid_backward mish_backward sigmoid_backward silu_backward softplus_backward
    tanh_backward threshold_backward native_dropout_backward _prelu_kernel_backward
    mse_loss mse_loss_backward huber_loss smooth_l1_loss binary_cross_entropy_with_logits
    split unsafe_split unsafe_split_with_sizes stack unbind pixel_shuffle pixel_unshuffle channel_shuffle
    fill new_full new_ones new_zeros ones ones_like zero zeros zeros_like
"""


def _batch_norm_inference(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> Any:
    """With the views first, so that all the rest is element-wise and goes into a convolution's epilogue."""
    working = torch.promote_types(x.dtype, torch.float32)

    def per_channel(values: Tensor) -> Tensor:
        return values.view(-1, *[1] * (x.ndim - 2)).to(working)

    scale = torch.rsqrt(per_channel(variance) + eps)
    y = (x - per_channel(mean)) * (scale if weight is None else scale * per_channel(weight))
    y = y if bias is None else y + per_channel(bias)
    statistics = (
        (x.new_zeros(0), x.new_zeros(0))
        if x.is_cpu
        else (mean.to(working, copy=True), torch.rsqrt(variance.to(working) + eps))
    )
    return y.to(x.dtype), *statistics


def _miopen_batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, mean: Any, variance: Any, training: bool, *rates: float
) -> Any:
    y, *statistics = aten.native_batch_norm(x, weight, bias, mean, variance, training, *rates)
    return y, *(statistics if training else [weight.new_zeros(0), weight.new_zeros(0)])


class _Scores(torch.autograd.Function):
    """The f32 product of 16-bit factors. Its gradient is rounded to 16 bits, so the matrix units can take that too."""

    @staticmethod
    def forward(context: Any, a: Tensor, b: Tensor) -> Tensor:
        context.save_for_backward(a, b)
        return attention.wide_product(a, b)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        a, b = context.saved_tensors
        dy = dy.to(a.dtype)
        return dy @ b.mT, a.mT @ dy


def _in_attention(a: Tensor, b: Tensor) -> Tensor:
    """One of the products of an attention that is not fused, rounded where the fused kernel rounds."""
    if torch._C._are_functorch_transforms_active():  # which cannot reach an autograd function from inside an operator
        return attention.wide_product(a, b)
    return _Scores.apply(a, b) if a.itemsize == 2 else a.to(b.dtype) @ b


@functools.cache
def table() -> dict[Any, Callable[..., Any]]:
    return {
        **get_decompositions([getattr(aten, name) for name in _BY_TORCH.split() if hasattr(aten, name)]),
        aten._native_batch_norm_legit_no_training.default: _batch_norm_inference,
    }


@contextlib.contextmanager
def before_autograd() -> Iterator[None]:
    """While torch traces, these operators are replaced before it picks a kernel of its own and that one's gradient."""
    keys = torch._C.DispatchKey
    replacements = {
        aten.scaled_dot_product_attention.default: functools.partial(
            attention.attend, _in_attention, aten._safe_softmax
        ),
        aten.miopen_batch_norm.default: _miopen_batch_norm,
        **IN_TORCH,
    }
    earlier = {op: dict(op.py_kernels) for op in replacements}
    try:
        for op, function in replacements.items():
            op.py_kernels |= dict.fromkeys(
                (keys.AutogradCPU, keys.AutogradCUDA, keys.CompositeImplicitAutograd), function
            )
            op._dispatch_cache.clear()
        yield
    finally:
        for op, kernels in earlier.items():
            op.py_kernels = kernels
            op._dispatch_cache.clear()
