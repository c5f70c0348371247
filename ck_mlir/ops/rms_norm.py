"""RMSNorm and its gradients."""

from __future__ import annotations

from typing import Any

from ck_mlir.arguments import as_flag
from ck_mlir.ops import normalization as norm
from ck_mlir.ops.base import Epilogue
from ck_mlir.ops.formula import Formula
from ck_mlir.ops.rows import check_floats, finish, results


def rms_norm(
    x: Any,
    weight: Any = None,
    *extras: Any,
    eps: float = 1e-6,
    residual: Any = None,
    return_stats: bool = False,
    epilogue: Epilogue = None,
) -> Any:
    """`x * rstd * weight`, where rstd is `1 / sqrt(mean(x * x) + eps)` over the weight's axes.

    With a `residual` it normalizes `x + residual`, unrounded, and returns that sum too. `return_stats` adds rstd.
    """
    axes, total, more = norm.weight_axes(x, weight), norm.widened(x), []
    if residual is not None:
        check_floats(residual, "residual", x.lengths, "as x has")
        total = total + residual
        more.append(total.typed(residual.nominal))
    rstd = norm.inverse_deviation((total * total).mean(axes, keepdims=True), eps)
    if as_flag(return_stats, "return_stats"):
        more.append(rstd.squeeze(axes))
    return results(finish(norm.affine(total * rstd, weight), x.nominal, epilogue, extras), *more)


def rms_norm_backward(dy: Any, x: Any, weight: Any, rstd: Any, *extras: Any, epilogue: Epilogue = None) -> Any:
    """`(dx, dweight)`. If the forward pass had a residual, `x` is the sum that it returned."""
    axes = norm.weight_axes(x, weight)
    check_floats(dy, "dy", x.lengths, "as x has")
    rstd = norm.row_statistic(rstd, "rstd", x, axes)
    normal, g = x * rstd, norm.affine(norm.widened(dy), weight)
    dx = rstd * (g - normal * (g * normal).mean(axes, keepdims=True))
    dx, rows = finish(dx, x.nominal, epilogue, extras), tuple(range(axes[0]))
    return dx, norm.parameter_gradient(dy * normal, rows, weight, x)


class RmsNorm(Formula):
    _formula = staticmethod(rms_norm)


class RmsNormBackward(Formula):
    _formula = staticmethod(rms_norm_backward)
