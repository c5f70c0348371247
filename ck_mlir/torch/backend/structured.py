"""torch's operators that work along axes, on traced tensors: views, joins, reductions, norms and pooling."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ck_mlir.dtypes import DType, boolean
from ck_mlir.errors import OperandError
from ck_mlir.ops import normalization as norm
from ck_mlir.ops.group_norm import group_norm
from ck_mlir.ops.pool import pool, pool_backward
from ck_mlir.ops.softmax import softmax
from ck_mlir.torch.backend.elementwise import cast, converted, number, rounded
from ck_mlir.torch.backend.nodes import aten
from ck_mlir.tracing import Tape, Traced


class Application(SimpleNamespace):
    """One use of an operator. Its attributes are the arguments by torch's names, with `x` for `self` or `input`."""

    tape: Tape
    result_type: DType  # of the first result
    result_shape: Callable[[], tuple[Any, ...]]


Rule = Callable[[Application], Any]
RULES: dict[Any, Rule] = {}


def _add(rule: Rule, *names: str) -> None:
    for name in names:
        packet, _, overload = name.partition(".")
        RULES[getattr(getattr(aten, packet), overload or "default")] = rule


def _along(x: Traced, axis: int, key: Any) -> Any:
    return x[(*[slice(None)] * (axis % x.ndim), key)]


def _slice(a: Application) -> Any:
    is_whole = a.start in (None, 0) and (a.end is None or (isinstance(a.end, int) and a.end >= 2**62)) and a.step == 1
    return a.x if is_whole else _along(a.x, a.dim, slice(a.start, a.end, a.step))


def _pad(a: Application) -> Any:
    sides = [(0, 0)] * (a.x.ndim - len(a.pad) // 2) + list(zip(a.pad[-2::-2], a.pad[::-2], strict=True))
    kept = tuple(slice(-left if left < 0 else None, right if right < 0 else None) for left, right in sides)
    filler = torch.scalar_tensor(a.value, dtype=getattr(torch, a.result_type.numpy.name)).item()
    return np.pad(a.x[kept], np.maximum(sides, 0), constant_values=filler)


def _slice_backward(a: Application) -> Any:
    if a.step != 1:
        raise OperandError("the gradient of a slice with a step has no kernel.")
    axis = a.dim % a.grad_output.ndim
    length = operator.index(a.input_sizes[axis])
    kept = range(length)[a.start : a.end]
    sides = [(kept.start, length - kept.start - len(kept)) if i == axis else (0, 0) for i in range(a.grad_output.ndim)]
    return np.pad(a.grad_output, sides)


def _roll(a: Application) -> Any:
    x = a.x if a.dims else a.x.reshape(-1)
    for shift, axis in zip(a.shifts, a.dims or [0], strict=True):
        if start := -shift % operator.index(x.lengths[axis]):
            x = np.concatenate([_along(x, axis, slice(start, None)), _along(x, axis, slice(start))], axis)
    return x.reshape(a.result_shape())


def _filled(value: Callable[[Application], Any]) -> Rule:
    return lambda a: np.broadcast_to(number(a.tape, value(a), a.result_type), a.result_shape())


_add(
    lambda a: a.x.reshape(a.result_shape()),
    "view",
    "_unsafe_view",
    "unsqueeze",
    "squeeze",
    "squeeze.dim",
    "squeeze.dims",
)
_add(lambda a: np.broadcast_to(a.x, a.result_shape()), "expand")
_add(lambda a: np.broadcast_to(cast(a.src, a.result_type), a.result_shape()), "copy")
_add(lambda a: a.x, "alias", "detach")
_add(lambda a: a.x.T, "t")
_add(lambda a: a.x.swapaxes(a.dim0, a.dim1) if a.x.ndim else a.x, "transpose.int")
_add(lambda a: a.x.transpose(tuple(a.dims)), "permute")
_add(lambda a: _along(a.x, a.dim, a.index), "select.int")
_add(_slice, "slice.Tensor")
_add(lambda a: np.split(a.x, np.cumsum(a.split_sizes)[:-1].tolist(), a.dim), "split_with_sizes")
_add(lambda a: np.concatenate([converted(x, a.result_type) for x in a.tensors], a.dim), "cat")
_add(_pad, "constant_pad_nd")
_add(_roll, "roll")
_add(_slice_backward, "slice_backward")
_add(lambda a: np.flip(a.x, tuple(a.dims)) if a.x.ndim else a.x, "flip")
_add(lambda a: np.tile(a.x, tuple(a.repeats)), "repeat")
_add(lambda a: np.tril(a.x, a.diagonal), "tril")
_add(lambda a: np.triu(a.x, a.diagonal), "triu")
_add(_filled(lambda a: a.fill_value), "full", "full_like")


def _axes(a: Application) -> tuple[int, ...]:
    """To torch an empty list is all axes, and a scalar has an axis 0."""
    named = getattr(a, "dim", None)
    listed = named if isinstance(named, Sequence) else [] if named is None else [named]
    return tuple(listed) if listed and a.x.ndim else tuple(range(a.x.ndim))


def _reduction(function: Callable[..., Any]) -> Rule:
    def rule(a: Application) -> Any:
        x = converted(a.x, a.result_type) if getattr(a, "dtype", None) is None else cast(a.x, a.result_type)
        return function(x, _axes(a), keepdims=getattr(a, "keepdim", False))

    return rule


def _any(a: Application) -> Any:
    axes = () if getattr(a, "dim", None) in ([], ()) else _axes(a)
    return np.any(a.x if a.x.nominal is boolean else rounded(a.x) != 0, axes, keepdims=getattr(a, "keepdim", False))


def _extreme(value: Callable[..., Any], position: Callable[..., Any]) -> Rule:
    def rule(a: Application) -> Any:
        x, axis = rounded(a.x), a.dim if a.x.ndim else None
        return value(x, axis, keepdims=a.keepdim), position(x, axis, keepdims=a.keepdim)

    return rule


def _variance(a: Application) -> Any:
    x, lost = norm.widened(a.x), 1 if a.correction is None else a.correction
    return x.var(_axes(a), ddof=lost, keepdims=a.keepdim), x.mean(_axes(a), keepdims=a.keepdim)


def _softmax(a: Application) -> Any:
    return softmax(converted(a.x, a.result_type), axes=_axes(a))


def _safe_softmax(a: Application) -> Any:
    """A row that is all minus infinity gives zeros."""
    return np.where(a.x.max(_axes(a), keepdims=True) == -math.inf, 0.0, _softmax(a))


def _log_softmax(a: Application) -> Any:
    shifted = a.x - a.x.max(_axes(a), keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(_axes(a), keepdims=True))


def _vector_norm(a: Application) -> Any:
    return np.linalg.vector_norm(converted(a.x, a.result_type), axis=_axes(a), keepdims=a.keepdim, ord=a.ord)


_add(_reduction(np.sum), "sum", "sum.dim_IntList")
_add(_reduction(np.prod), "prod", "prod.dim_int")
_add(_reduction(np.mean), "mean", "mean.dim")
_add(_reduction(np.max), "amax", "max")
_add(_reduction(np.min), "amin", "min")
_add(_any, "any", "any.dim", "any.dims")
_add(_extreme(np.max, np.argmax), "max.dim")
_add(_extreme(np.min, np.argmin), "min.dim")
_add(lambda a: _extreme(np.max, np.argmax)(a)[1], "argmax")
_add(lambda a: _extreme(np.min, np.argmin)(a)[1], "argmin")
_add(lambda a: _variance(a)[0], "var.correction")
_add(_variance, "var_mean.correction")
_add(_vector_norm, "linalg_vector_norm")
_add(_softmax, "_softmax")
_add(_safe_softmax, "_safe_softmax")
_add(_log_softmax, "_log_softmax")
_add(lambda a: group_norm(a.x, a.weight, a.bias, groups=a.group, eps=a.eps, return_stats=True), "native_group_norm")


def _pooling(a: Application, rank: int) -> dict[str, Any]:
    """The options of our pooling. torch takes one number for all axes, and no stride for the window."""
    if getattr(a, "divisor_override", None) is not None:
        raise OperandError("an average with divisor_override has no kernel.")
    if a.x.ndim != rank + 2:
        raise OperandError("pooling needs a batch axis.")
    if not hasattr(a, "kernel_size"):  # it is adaptive
        sizes = zip(
            a.x.lengths[2:], a.output_size if hasattr(a, "output_size") else a.grad_output.lengths[2:], strict=True
        )
        windows, rests = zip(*(divmod(size, count) for size, count in sizes), strict=True)
        if any(rests):
            raise OperandError("the windows of an adaptive pooling must all be of one size.")
        return {"layout": "NC" + "DHW"[-rank:], "window": windows}
    given = {"window": a.kernel_size, "stride": a.stride or a.kernel_size, "padding": a.padding}
    given["dilation"] = getattr(a, "dilation", 1)
    options = {name: tuple(np.broadcast_to(x, rank).tolist()) for name, x in given.items()}
    flags = {"ceil_mode": a.ceil_mode, "count_include_pad": getattr(a, "count_include_pad", True)}
    return {"layout": "NC" + "DHW"[-rank:], **options, **flags}


def _add_pooling(rank: int) -> None:
    def gradient(a: Application, kind: str) -> Any:
        indices = getattr(a, "indices", None)
        return pool_backward(a.grad_output, kind, input_shape=a.x.shape, indices=indices, **_pooling(a, rank))

    largest, average = f"max_pool{rank}d_with_indices", f"avg_pool{rank}d"
    _add(lambda a: pool(rounded(a.x), "max", return_indices=True, **_pooling(a, rank)), largest)
    _add(lambda a: pool(a.x, "avg", **_pooling(a, rank)), average, f"_adaptive_{average}")
    _add(lambda a: gradient(a, "max"), f"{largest}_backward")
    _add(lambda a: gradient(a, "avg"), f"{average}_backward", f"_adaptive_{average}_backward")


_add_pooling(2)
_add_pooling(3)
