"""Making a product of two tensors a torch operator, with its derivatives in both modes and its rule for vmap.

`torch.library.custom_op` has reverse mode only, and takes a tangent for zero in silence. So each operator gets an
autograd kernel of our own. Like those of torch's operators, it serves one level of `torch.func` at a time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.forward_ad import _set_fwd_grad_enabled
from torch.autograd.function import _SingleLevelFunction

_LIBRARY = torch.library.Library("ck_mlir", "DEF")

# From the result's gradient, the two factors, the third tensor and the settings, to one tensor's gradient.
Gradient = Callable[..., Tensor]


def define(name: str, parameters: str, kernel: Callable[..., Tensor], twin: Callable[..., Tensor]) -> Any:
    """Its parameters are three tensors, then settings. `twin` only makes the empty result."""
    _LIBRARY.define(f"{name}({parameters}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, torch._disable_dynamo(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(f"ck_mlir::{name}", twin, lib=_LIBRARY)
    op = getattr(torch.ops.ck_mlir, name).default
    torch.library.register_vmap(op, functools.partial(_mapped, op), lib=_LIBRARY)
    return op


def differentiate(op: Any, factors: tuple[int, int], gradients: Sequence[Gradient | None]) -> None:
    """The result is linear in each of the tensors at the positions `factors`.

    `gradients` has an entry for each tensor. The one that is no factor is a bias or, with None, only gives a shape.
    """
    (other,) = {0, 1, 2} - set(factors)
    has_bias = gradients[other] is not None

    class Derivatives(_SingleLevelFunction):
        @staticmethod
        def forward(*arguments: Any) -> Tensor:
            # torch turns both modes off in here, but the levels of torch.func around this one still need them.
            with torch.enable_grad(), _set_fwd_grad_enabled(True), torch._C._AutoDispatchBelowAutograd():
                return op(*arguments)

        @staticmethod
        def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
            tensors = [None if has_bias and i == other else x for i, x in enumerate(inputs[:3])]
            ctx.settings, ctx.shape = inputs[3:], output.shape
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(*tensors)
            ctx.save_for_forward(*tensors)

        @staticmethod
        def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
            rules, tensors = [*gradients, *[None] * len(ctx.settings)], ctx.saved_tensors
            return tuple(
                rule(gradient, *tensors, *ctx.settings) if rule and is_needed and gradient is not None else None
                for rule, is_needed in zip(rules, ctx.needs_input_grad, strict=True)
            )

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> Tensor:
            # With forward mode off, an outer jvp would take this tangent for a constant.
            with _set_fwd_grad_enabled(True):
                tensors = [
                    x if x is None else torch.autograd.forward_ad.unpack_dual(x, level=0).primal
                    for x in ctx.saved_tensors
                ]
                terms = [
                    op(*tensors[:i], tangents[i], *tensors[i + 1 :], *ctx.settings)
                    for i in factors
                    if tangents[i] is not None
                ]
                if has_bias and (bias := tangents[other]) is not None:  # which runs along the result's second axis
                    terms.append(bias.reshape(-1, *[1] * (len(ctx.shape) - 2)).expand(ctx.shape).clone())
                return functools.reduce(torch.add, terms) if terms else ctx.saved_tensors[0].new_zeros(ctx.shape)

    def with_derivatives(*arguments: Any) -> Tensor:
        if not any(map(_is_differentiated, arguments[:3])):  # which spares inference the cost
            with torch._C._AutoDispatchBelowAutograd():
                return op(*arguments)
        with enable_single_level_autograd_function():
            return Derivatives.apply(*arguments)

    Derivatives._backward_cls.__name__ = f"ck_mlir_{op._opname}_backward"
    _LIBRARY.impl(op, torch._disable_dynamo(with_derivatives), "Autograd")


def _is_differentiated(x: Tensor | None) -> bool:
    return x is not None and (x.requires_grad or torch._unpack_dual(x, 0)[1] is not None)


def _mapped(op: Any, info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:
    """Mapped over its first tensor alone, a linear or a convolution is one call on a larger batch."""
    first, *others = [x if axis is None else x.movedim(axis, 0) for x, axis in zip(arguments[:3], axes, strict=False)]
    if op._opname in ("linear", "conv2d") and axes[1] is axes[2] is None:
        return op(first.flatten(end_dim=1), *arguments[1:]).unflatten(0, first.shape[:2]), 0
    calls = (
        [x if axis is None else x[i] for x, axis in zip((first, *others), axes, strict=False)]
        for i in range(info.batch_size)
    )
    return torch.stack([op(*tensors, *arguments[3:]) for tensors in calls]), 0
