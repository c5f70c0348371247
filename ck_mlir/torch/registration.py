"""Making a kernel a torch operator, with its derivatives in both modes and its rule for vmap.

`torch.library.custom_op` has reverse mode only, and takes a tangent for zero in silence. So each operator gets an
autograd kernel of our own. Like those of torch's operators, it serves one level of `torch.func` at a time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.forward_ad import _set_fwd_grad_enabled
from torch.autograd.function import _SingleLevelFunction

from ck_mlir.api.specialization import run
from ck_mlir.ops.base import Op

_LIBRARY = torch.library.Library("ck_mlir", "DEF")

# For some operators, the same in torch's own. The back end takes that instead, and fuses it with its neighbours.
IN_TORCH: dict[Any, Callable[..., Any]] = {}


class Derivatives(Protocol):
    """Of an operator whose first arguments are tensors or None, and whose others are settings."""

    def saved(self, tensors: Sequence[Any], results: Sequence[Tensor]) -> Sequence[Any]: ...

    def gradients(
        self, given: Sequence[Any], saved: Sequence[Any], settings: Sequence[Any], wanted: Sequence[bool]
    ) -> Sequence[Any]:
        """Of the tensors, given those of the results."""

    def tangents(
        self, given: Sequence[Any], saved: Sequence[Any], settings: Sequence[Any], shapes: Sequence[Any]
    ) -> Sequence[Any]:
        """Of the results, which have these shapes, given those of the tensors."""


def define(
    name: str,
    signature: str,
    kernel: Callable[..., Any],
    twin: Callable[..., Any],
    mapped: Callable[..., Any] | None = None,
) -> Any:
    """`twin` only makes the empty results. The kernel fills what it makes, so the two cannot disagree on strides."""
    _LIBRARY.define(f"{name}{signature}", tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, torch._disable_dynamo(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(f"ck_mlir::{name}", twin, lib=_LIBRARY)
    op = getattr(torch.ops.ck_mlir, name).default
    torch.library.register_vmap(op, functools.partial(mapped or one_call_each, op), lib=_LIBRARY)
    return op


def fill(out: Any, kind: Any, operands: Mapping[str, Any], **options: Any) -> Any:
    """Queue the op of that kind, whose `like` takes these operands by name. They are in its kernel's order."""
    given = {name: _detached(x) for name, x in operands.items() if x is not None}
    options = {**options, **dict.fromkeys(operands.keys() - given.keys()), "names": tuple(given)}
    is_on_cpu = (out[0] if isinstance(out, tuple) else out).is_cpu
    return run(_by_names(kind), tuple(given.values()), options, out, "cpu" if is_on_cpu else "auto", None, wait=False)


@functools.cache
def _by_names(kind: Any) -> Callable[..., Op]:
    def like(*operands: Any, names: Sequence[str], **options: Any) -> Op:
        named = dict(zip(names, operands, strict=True))
        by_position = [named.pop(name) for name in names if name.startswith("_")]
        return kind.like(*by_position, **named, **options)

    return like


def _detached(x: Any) -> Any:
    """Autograd has seen it already. An eager call would refuse a tensor that carries a derivative."""
    return x.detach() if isinstance(x, Tensor) and (x.requires_grad or is_forward_mode()) else x


def is_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def tensor_count(op: Any) -> int:
    return sum("Tensor" in str(x.type) for x in op._schema.arguments)


def differentiate(
    op: Any, rules: Derivatives, results: int | None = None, in_forward_mode: Callable[..., Any] | None = None
) -> None:
    """Only so many of its results have derivatives, if that is said. `in_forward_mode` then takes its place."""
    count = tensor_count(op)
    is_list = str(op._schema.returns[0].type) != "Tensor"

    class Function(_SingleLevelFunction):
        @staticmethod
        def forward(*arguments: Any) -> tuple[Tensor, ...]:
            # torch turns both modes off in here, but the levels of torch.func around this one still need them.
            with torch.enable_grad(), _set_fwd_grad_enabled(True), torch._C._AutoDispatchBelowAutograd():
                return tuple(op(*arguments)) if is_list else (op(*arguments),)

        @staticmethod
        def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
            ctx.settings, ctx.shapes = inputs[count:], [x.shape for x in output]
            saved = rules.saved(inputs[:count], output)
            ctx.mark_non_differentiable(*output[results or len(output) :])
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(*saved)
            ctx.save_for_forward(*saved)

        @staticmethod
        def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
            wanted = ctx.needs_input_grad[:count]
            if all(x is None for x in given):
                return (None,) * len(ctx.needs_input_grad)
            found = rules.gradients(given, ctx.saved_tensors, ctx.settings, wanted)
            of_tensors = (x if is_wanted else None for x, is_wanted in zip(found, wanted, strict=True))
            return *of_tensors, *[None] * len(ctx.settings)

        @staticmethod
        def jvp(ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:
            # With forward mode off, an outer jvp would take this tangent for a constant.
            with _set_fwd_grad_enabled(True):
                saved = [
                    x if x is None else torch.autograd.forward_ad.unpack_dual(x, level=0).primal
                    for x in ctx.saved_tensors
                ]
                return tuple(rules.tangents(given[:count], saved, ctx.settings, ctx.shapes))

    def with_derivatives(*arguments: Any) -> Any:
        if not any(map(_is_differentiated, arguments[:count])):  # which spares inference the cost
            with torch._C._AutoDispatchBelowAutograd():
                return op(*arguments)
        if in_forward_mode and is_forward_mode():
            return in_forward_mode(*arguments)
        with enable_single_level_autograd_function():
            found = Function.apply(*arguments)
        return list(found) if is_list else found[0]

    Function._backward_cls.__name__ = f"ck_mlir_{op._opname}_backward"
    _LIBRARY.impl(op, torch._disable_dynamo(with_derivatives), "Autograd")


def _is_differentiated(x: Tensor | None) -> bool:
    return x is not None and (x.requires_grad or torch._unpack_dual(x, 0)[1] is not None)


def one_call_each(op: Any, info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
    """The rule for vmap that serves any operator."""
    results = [
        op(*(x.select(axis, i) if isinstance(axis, int) else x for x, axis in zip(arguments, axes, strict=True)))
        for i in range(info.batch_size)
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return [torch.stack(x) for x in zip(*results, strict=True)], [0] * len(results[0])
