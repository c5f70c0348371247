"""Group normalization and its gradients."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ck_mlir.arguments import as_flag, as_integer
from ck_mlir.errors import OperandError
from ck_mlir.ops import normalization as norm
from ck_mlir.ops.base import Epilogue
from ck_mlir.ops.formula import Formula
from ck_mlir.ops.rows import channel_axis, check_extras, check_floats, finish
from ck_mlir.tracing import Traced, fixed_length

_SECTOR = 32  # bytes that memory delivers at once
_MANY_ELEMENTS = 2**22  # for fewer, further launches cost more than they save


def group_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *extras: Any,
    groups: int,
    layout: str | None = None,
    eps: float = 1e-5,
    return_stats: bool = False,
    epilogue: Epilogue = None,
) -> Any:
    """Normalizes each group of channels of each image. The weight and the bias are per channel.

    `return_stats` gives `(y, mean, rstd)`, the last two of shape [N, groups].
    """
    split = _Split(x, layout, groups)
    if split.sums_per_channel and split.group_bytes % _SECTOR:
        means, variances = norm.moments(split(x), split.image_axes)
        mean = means.mean(split.member, keepdims=True)
        variance = (variances + (means - mean) * (means - mean)).mean(split.member, keepdims=True)
    else:
        mean, variance = norm.moments(split(x), split.axes)
    rstd = norm.inverse_deviation(variance, eps)
    y = norm.affine((split(x) - mean) * rstd, split.per_channel(weight, "weight"), split.per_channel(bias, "bias"))
    y = split.finish(y, epilogue, extras)
    return (y, mean.squeeze(split.axes), rstd.squeeze(split.axes)) if as_flag(return_stats, "return_stats") else y


def group_norm_backward(
    dy: Any,
    x: Any,
    weight: Any,
    mean: Any,
    rstd: Any,
    *extras: Any,
    layout: str | None = None,
    epilogue: Epilogue = None,
) -> Any:
    """`(dx, dweight, dbias)`, from the statistics that `group_norm` returned. Their shape gives the groups."""
    check_floats(mean, "mean")
    if mean.ndim != 2:
        raise OperandError(f"mean has shape {mean.lengths}. Pass one of shape [N, groups], as group_norm returns it.")
    split = _Split(x, layout, fixed_length(mean, 1, "the number of groups"))
    check_floats(dy, "dy", x.lengths, "as x has")
    mean, rstd = split.per_group(mean, "mean"), split.per_group(rstd, "rstd")
    dy, normal = split(dy), (split(x) - mean) * rstd
    scale = split.per_channel(weight, "weight")
    if split.sums_per_channel:
        sums = [norm.widened(terms).sum(split.image_axes, keepdims=True) for terms in (dy * normal, dy)]
        count = np.size(dy, split.axes)
        along_normal, along_one = (norm.affine(x, scale).sum(split.member, keepdims=True) / count for x in sums)
        dx = rstd * (norm.affine(norm.widened(dy), scale) - along_one - normal * along_normal)
    else:
        sums, dx = [dy * normal, dy], norm.input_gradient(dy, normal, scale, rstd, split.axes)
    dweight, dbias = (norm.parameter_gradient(terms, (0, *split.image_axes), weight, x).ravel() for terms in sums)
    return split.finish(dx, epilogue, extras), dweight, dbias


class _Split:
    """Splits the channel axis of tensors that broadcast against `x` into the group, and the channel in the group."""

    def __init__(self, x: Any, layout: Any, groups: Any) -> None:
        check_floats(x, "x")
        self._x, self.channel, self._groups = x, channel_axis(layout, x), as_integer(groups, "groups", least=1)
        channels = fixed_length(x, self.channel, "a split into groups")
        if channels % self._groups:
            raise OperandError(
                f"x has {channels} channels on axis {self.channel}, which groups={groups} does not divide. "
                "Check groups= and layout=."
            )
        self._parts = self._groups, channels // self._groups
        self.axes = tuple(axis for axis in range(1, x.ndim + 1) if axis != self.channel)  # of one group
        self.member, self.group_bytes = self.channel + 1, self._parts[1] * x.nominal.bits // 8
        self.image_axes = tuple(axis for axis in self.axes if axis != self.member)

    @property
    def sums_per_channel(self) -> bool:
        """Where channels are contiguous, a group is short pieces of memory. Sums per channel read whole lines."""
        x = self._x
        contiguous = x.tape.contiguous_axes.get(x.position, x.ndim - 1)
        is_large = not all(isinstance(n, int) for n in x.lengths) or math.prod(x.shape) >= _MANY_ELEMENTS
        return contiguous == self.channel and bool(self.image_axes) and is_large

    def __call__(self, tensor: Traced) -> Traced:
        shape, axis = tensor.lengths, self.channel - self._x.ndim + tensor.ndim
        if axis < 0:
            return tensor
        return tensor.reshape((*shape[:axis], *((1, 1) if shape[axis] == 1 else self._parts), *shape[axis + 1 :]))

    def per_channel(self, value: Any, name: str) -> Traced | None:
        return None if value is None else self(norm.per_channel(value, name, self._x, self.channel))

    def per_group(self, value: Any, name: str) -> Any:
        check_floats(value, name, (self._x.lengths[0], self._groups), "with one value for each image and group")
        return np.expand_dims(norm.widened(value), self.axes)

    def finish(self, value: Traced, epilogue: Epilogue, extras: Any) -> Traced:
        check_extras(extras, epilogue, self._x.lengths)
        return finish(value, self._x.nominal, epilogue, list(map(self, extras))).reshape(self._x.lengths)


class GroupNorm(Formula):
    _formula = staticmethod(group_norm)


class GroupNormBackward(Formula):
    _formula = staticmethod(group_norm_backward)
