"""The norms and softmax as operators in `torch.ops.ck_mlir`. Each gives its result, and then its statistics."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ck_mlir.ops.batch_norm import BatchNorm, BatchNormBackward
from ck_mlir.ops.group_norm import GroupNorm, GroupNormBackward
from ck_mlir.ops.layer_norm import LayerNorm, LayerNormBackward
from ck_mlir.ops.rms_norm import RmsNorm, RmsNormBackward
from ck_mlir.ops.softmax import Softmax, SoftmaxBackward
from ck_mlir.torch.derivatives import with_backward_kernel
from ck_mlir.torch.registration import IN_TORCH, define, fill


def _define(
    name: str,
    kinds: tuple[Any, Any],
    reference: Callable[..., Sequence[Tensor]],
    tensors: Sequence[str],
    statistics: Sequence[str],
    settings: Sequence[str],
    shapes: Callable[..., Sequence[Any]],
) -> Any:
    """`shapes` gives those of all results but the first. Our ops know the tensors and settings by the same names."""
    options = [x.split()[1] for x in settings]
    gradients = [x for x in tensors if x in ("x", "weight", "bias")]

    def twin(x: Tensor, *others: Any) -> list[Tensor]:
        working = torch.promote_types(x.dtype, torch.float32)
        return [torch.empty_like(x), *(x.new_empty(shape, dtype=working) for shape in shapes(x, *others))]

    def kernel(*arguments: Any) -> list[Tensor]:
        given = dict(zip((*tensors, *options), arguments, strict=True))
        operands = {x: given.pop(x) for x in tensors}
        return list(fill(tuple(twin(*arguments)), kinds[0], operands, return_stats=True, **given))

    def backward_twin(dy: Tensor, *arguments: Any) -> list[Tensor]:
        return [torch.empty_like(x) for x in arguments[: len(gradients)] if x is not None]

    def backward_kernel(dy: Tensor, *arguments: Any) -> list[Tensor]:
        given = dict(zip((*tensors, *statistics, *options), arguments, strict=True))
        outs = tuple(None if given[x] is None else torch.empty_like(given[x]) for x in gradients)
        operands = {"dy": dy} | {x: given[x] for x in ("x", "weight", *statistics)}
        fill(outs, kinds[1], operands, **{x: given[x] for x in options if x == "training"})
        return [x for x in outs if x is not None]

    operands = ", ".join(f"Tensor{'?' * (x != 'x')} {x}" for x in tensors)
    saved, end = ", ".join(f"Tensor {x}" for x in statistics), f"{', '.join(settings)}) -> Tensor[]"
    forward = define(name, f"({operands}, {end}", kernel, twin)
    backward = define(f"{name}_backward", f"(Tensor dy, {operands}, {saved}, {end}", backward_kernel, backward_twin)
    with_backward_kernel(forward, backward, reference, len(gradients))
    IN_TORCH[forward] = reference
    return forward


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _affine(x: Tensor, normal: Tensor, weight: Tensor | None, bias: Tensor | None, axes_after: int = 0) -> Tensor:
    spread = (..., *[None] * axes_after)
    normal = normal if weight is None else normal * weight[spread]
    return (normal if bias is None else normal + bias[spread]).to(x.dtype)


def _standardized(x: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Along the last axis, with its mean and its rstd."""
    variance, mean = torch.var_mean(_widened(x), -1, correction=0, keepdim=True)
    rstd = torch.rsqrt(variance + eps)
    return (x - mean) * rstd, mean.squeeze(-1), rstd.squeeze(-1)


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> list[Tensor]:
    rstd = torch.rsqrt(_widened(x).square().mean(-1, keepdim=True) + eps)
    return [_affine(x, x * rstd, weight, None), rstd.squeeze(-1)]


def _layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> list[Tensor]:
    normal, *statistics = _standardized(x, eps)
    return [_affine(x, normal, weight, bias), *statistics]


def _group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float) -> list[Tensor]:
    normal, *statistics = _standardized(x.reshape(x.shape[0], groups, -1), eps)
    return [_affine(x, normal.reshape(x.shape), weight, bias, x.ndim - 2), *statistics]


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, old_mean: Any, old_variance: Any, training: bool, momentum: float, eps: float
) -> list[Tensor]:
    """In training, the last two results are the new running statistics, if it has old ones."""
    if training:
        variance, mean = torch.var_mean(_widened(x), [0, *range(2, x.ndim)], correction=0)
    else:
        variance, mean = _widened(old_variance).clone(), _widened(old_mean).clone()
    rstd, spread = torch.rsqrt(variance + eps), (..., *[None] * (x.ndim - 2))
    results = [_affine(x, (x - mean[spread]) * rstd[spread], weight, bias, x.ndim - 2), mean, rstd]
    if training and old_mean is not None:
        count = x.numel() // x.shape[1]
        news = mean, variance * (count / (count - 1))
        results += [
            torch.lerp(_widened(old), new.detach(), momentum)
            for old, new in zip((old_mean, old_variance), news, strict=True)
        ]
    return results


_AFFINE, _MOMENTS = ("x", "weight", "bias"), ("mean", "rstd")
rms_norm = _define(
    "rms_norm",
    (RmsNorm, RmsNormBackward),
    _rms_norm,
    _AFFINE[:2],
    ["rstd"],
    ["float eps"],
    lambda x, *_: [x.shape[:-1]],
)
layer_norm = _define(
    "layer_norm",
    (LayerNorm, LayerNormBackward),
    _layer_norm,
    _AFFINE,
    _MOMENTS,
    ["float eps"],
    lambda x, *_: [x.shape[:-1]] * 2,
)
group_norm = _define(
    "group_norm",
    (GroupNorm, GroupNormBackward),
    _group_norm,
    _AFFINE,
    _MOMENTS,
    ["int groups", "float eps"],
    lambda x, weight, bias, groups, eps: [(x.shape[0], groups)] * 2,
)
batch_norm = _define(
    "batch_norm",
    (BatchNorm, BatchNormBackward),
    _batch_norm,
    (*_AFFINE, "running_mean", "running_var"),
    _MOMENTS,
    ["bool training", "float momentum", "float eps"],
    lambda x, weight, bias, mean, variance, training, *_: [x.shape[1:2]] * (4 if training and mean is not None else 2),
)

softmax = define(
    "softmax",
    "(Tensor x, int axis) -> Tensor[]",
    lambda x, axis: [fill(torch.empty_like(x), Softmax, {"x": x}, axes=axis)],
    lambda x, axis: [torch.empty_like(x)],
)
_softmax_backward = define(
    "softmax_backward",
    "(Tensor dy, Tensor x, Tensor y, int axis) -> Tensor[]",
    lambda dy, x, y, axis: [fill(torch.empty_like(x), SoftmaxBackward, {"dy": dy, "y": y}, axes=axis)],
    lambda dy, x, y, axis: [torch.empty_like(x)],
)
IN_TORCH[softmax] = lambda x, axis: [torch.softmax(x, axis)]
with_backward_kernel(softmax, _softmax_backward, IN_TORCH[softmax], differentiated=1, needs_result=True)
