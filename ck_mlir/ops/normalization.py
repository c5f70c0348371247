"""What the norms share. Each makes its data's mean 0 and their variance 1 along some axes, then scales and shifts."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ck_mlir.arguments import refuse
from ck_mlir.epilogue import rsqrt
from ck_mlir.errors import OperandError
from ck_mlir.ops.rows import check_floats, check_tensor, has_shape
from ck_mlir.tracing import Traced, promotion

Axes = tuple[int, ...]


def widened(x: Traced) -> Traced:
    """In the type of its statistics: f32, or f64 for f64."""
    return x.astype(promotion.working(x.nominal))


def as_number(value: Any, name: str, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | np.number) or not 0 <= value <= min(most, 1e38):
        refuse(value, name, "a number from 0 up" if most == math.inf else f"a number from 0 to {most}")
    return float(value)


def moments(x: Traced, axes: Axes) -> tuple[Traced, Traced]:
    """The mean and the variance, with the axes kept."""
    return widened(x).mean(axes, keepdims=True), widened(x).var(axes, keepdims=True)


def inverse_deviation(variance: Traced, eps: Any) -> Traced:
    return rsqrt(variance + as_number(eps, "eps"))


def affine(x: Traced, weight: Traced | None, bias: Traced | None = None) -> Traced:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def input_gradient(dy: Traced, normal: Traced, weight: Traced | None, rstd: Traced, axes: Axes) -> Traced:
    """`normal` is the input after its mean and variance were taken out along `axes`."""
    g = affine(widened(dy), weight)
    return rstd * (g - g.mean(axes, keepdims=True) - normal * (g * normal).mean(axes, keepdims=True))


def parameter_gradient(terms: Traced, axes: Axes, weight: Traced | None, x: Traced) -> Traced:
    return widened(terms).sum(axes).typed((x if weight is None else weight).nominal)


def weight_axes(x: Traced, weight: Traced | None) -> Axes:
    """The last axes of `x`, which `weight` covers. With none, the very last."""
    check_floats(x, "x")
    if weight is not None:
        check_floats(weight, "weight")
    rank = 1 if weight is None else weight.ndim
    if not 1 <= rank <= x.ndim or not (weight is None or has_shape(weight, x.lengths[-rank:])):
        raise OperandError(
            f"x has shape {x.lengths}{'' if weight is None else f' and weight {weight.lengths}'}. "
            f"The weight must match one or more of x's last axes, as {x.lengths[-1:]} does."
        )
    return tuple(range(x.ndim - rank, x.ndim))


def row_statistic(value: Any, name: str, x: Traced, axes: Axes) -> Traced:
    """One value for each row of `x`, shaped to broadcast against it. torch's keep their axes, and ours do not."""
    check_floats(value, name)
    rows = x.lengths[: axes[0]]
    if has_shape(value, (*rows, *[1] * len(axes))):
        return widened(value)
    check_tensor(value, name, rows, "with one value for each row of x")
    return np.expand_dims(widened(value), axes)  # type: ignore[return-value]


def per_channel(value: Any, name: str, x: Traced, channel: int) -> Any:
    """A vector with one value for each channel, shaped to broadcast against `x`. None stays None."""
    if value is None:
        return None
    check_floats(value, name, (x.lengths[channel],), f"with one value for each channel on axis {channel} of x")
    return np.expand_dims(value, tuple(axis for axis in range(x.ndim) if axis != channel))
