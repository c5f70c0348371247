"""Batch normalization, for training and for inference, and its gradients."""

from __future__ import annotations

from typing import Any

import numpy as np

from ck_mlir.arguments import as_flag, as_integer
from ck_mlir.errors import OperandError
from ck_mlir.ops import normalization as norm
from ck_mlir.ops.base import Epilogue
from ck_mlir.ops.formula import Formula
from ck_mlir.ops.rows import channel_axis, check_floats, finish, results
from ck_mlir.tracing import Traced


def batch_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *extras: Any,
    running_mean: Any = None,
    running_var: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    correction: int = 1,
    layout: str | None = None,
    eps: float = 1e-5,
    return_stats: bool = False,
    epilogue: Epilogue = None,
) -> Any:
    """Normalizes each channel, by the batch's own statistics in training and otherwise by the running ones.

    The results are y, then mean and rstd with `return_stats`, then in training the updated running statistics if they
    were given. The running variance divides by the count less `correction`, which is 1 in torch and 0 in CK.
    """
    channel, axes = _axes(x, layout)
    momentum, correction = norm.as_number(momentum, "momentum", most=1), as_integer(correction, "correction", most=1)
    running = [
        _statistic(value, name, x, channel)
        for value, name in ((running_mean, "running_mean"), (running_var, "running_var"))
        if value is not None
    ]
    if len(running) == 1 or not (as_flag(training, "training") or running):
        raise OperandError("pass both running_mean= and running_var=, or neither and training=True.")
    mean, variance = norm.moments(x, axes) if training else map(norm.widened, running)
    rstd = norm.inverse_deviation(variance, eps)
    scale = norm.affine(rstd, norm.per_channel(weight, "weight", x, channel))
    y = norm.affine(x - mean, scale, norm.per_channel(bias, "bias", x, channel))
    more = [mean, rstd] if as_flag(return_stats, "return_stats") else []
    if training and running:
        count = np.size(x, axes)
        if isinstance(count, int) and count <= correction:
            raise OperandError(
                f"x has shape {x.lengths}, so each channel has {count} value(s), too few to update a running "
                "variance. Use a larger batch, or training=False."
            )
        batch = mean, variance * (count / (count - correction))
        more += [
            ((1 - momentum) * old + momentum * new).typed(old.nominal) for old, new in zip(running, batch, strict=True)
        ]
    return results(finish(y, x.nominal, epilogue, extras), *(value.squeeze(axes) for value in more))


def batch_norm_backward(
    dy: Any,
    x: Any,
    weight: Any,
    mean: Any,
    rstd: Any,
    *extras: Any,
    training: bool,
    layout: str | None = None,
    epilogue: Epilogue = None,
) -> Any:
    """`(dx, dweight, dbias)`, from the statistics that `batch_norm` returned. `training` is as it was there."""
    channel, axes = _axes(x, layout)
    check_floats(dy, "dy", x.lengths, "as x has")
    mean, rstd = (norm.widened(_statistic(value, name, x, channel)) for value, name in ((mean, "mean"), (rstd, "rstd")))
    normal, scale = (x - mean) * rstd, norm.affine(rstd, norm.per_channel(weight, "weight", x, channel))
    dweight, dbias = norm.parameter_gradient(dy * normal, axes, weight, x), norm.parameter_gradient(dy, axes, weight, x)
    if as_flag(training, "training"):  # the statistics depend on x too
        along_bias, along_weight = (np.expand_dims(total, axes) / np.size(x, axes) for total in (dbias, dweight))
        dy = dy - along_bias - normal * along_weight
    return finish(dy * scale, x.nominal, epilogue, extras), dweight, dbias


def _axes(x: Any, layout: Any) -> tuple[int, norm.Axes]:
    """The channel axis, and all others."""
    check_floats(x, "x")
    channel = channel_axis(layout, x)
    return channel, tuple(axis for axis in range(x.ndim) if axis != channel)


def _statistic(value: Any, name: str, x: Traced, channel: int) -> Traced:
    check_floats(value, name)  # which None is not
    return norm.per_channel(value, name, x, channel)


class BatchNorm(Formula):
    _formula = staticmethod(batch_norm)

    @property
    def _in_place(self) -> frozenset[str]:
        """In training, each old value is read once, by the thread that stores the new one."""
        updates = self._description and self._description.call.options()["training"]
        return frozenset({"running_mean", "running_var"} if updates else ())


class BatchNormBackward(Formula):
    _formula = staticmethod(batch_norm_backward)
