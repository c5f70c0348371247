"""Layer normalization and its gradients."""

from __future__ import annotations

from typing import Any

from ck_mlir.arguments import as_flag
from ck_mlir.ops import normalization as norm
from ck_mlir.ops.base import Epilogue
from ck_mlir.ops.formula import Formula
from ck_mlir.ops.rows import check_floats, finish


def layer_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *extras: Any,
    eps: float = 1e-5,
    return_stats: bool = False,
    epilogue: Epilogue = None,
) -> Any:
    """`(x - mean) * rstd * weight + bias` over the weight's axes, where rstd is `1 / sqrt(variance + eps)`.

    `return_stats` gives `(y, mean, rstd)`.
    """
    axes = norm.weight_axes(x, weight)
    if bias is not None:
        check_floats(bias, "bias", x.lengths[axes[0] :], "that of the axes which are normalized")
    mean, variance = norm.moments(x, axes)
    rstd = norm.inverse_deviation(variance, eps)
    y = finish(norm.affine((x - mean) * rstd, weight, bias), x.nominal, epilogue, extras)
    return (y, mean.squeeze(axes), rstd.squeeze(axes)) if as_flag(return_stats, "return_stats") else y


def layer_norm_backward(
    dy: Any, x: Any, weight: Any, mean: Any, rstd: Any, *extras: Any, epilogue: Epilogue = None
) -> Any:
    """`(dx, dweight, dbias)`, from the statistics that `layer_norm` returned."""
    axes = norm.weight_axes(x, weight)
    check_floats(dy, "dy", x.lengths, "as x has")
    mean, rstd = norm.row_statistic(mean, "mean", x, axes), norm.row_statistic(rstd, "rstd", x, axes)
    normal, rows = (x - mean) * rstd, tuple(range(axes[0]))
    dx = finish(norm.input_gradient(dy, normal, weight, rstd, axes), x.nominal, epilogue, extras)
    return dx, norm.parameter_gradient(dy * normal, rows, weight, x), norm.parameter_gradient(dy, rows, weight, x)


class LayerNorm(Formula):
    _formula = staticmethod(layer_norm)


class LayerNormBackward(Formula):
    _formula = staticmethod(layer_norm_backward)
