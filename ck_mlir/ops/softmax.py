"""Softmax and its gradient."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ck_mlir.ops.base import Epilogue
from ck_mlir.ops.formula import Formula
from ck_mlir.ops.rows import check_floats, finish
from ck_mlir.tracing import as_axes, primitive


def softmax(x: Any, *extras: Any, axes: Any = -1, epilogue: Epilogue = None) -> Any:
    """`exp(x) / exp(x).sum(axes)`, without overflow. A row that is all minus infinity gives NaN, as in torch."""
    check_floats(x, "x")
    axes = as_axes(axes, x, "axes")
    shifted = x - x.max(axes, keepdims=True, initial=-math.inf)
    # The chip's own exponential is a third of the work. Its error is far below the rounding of a 16-bit input.
    weights = primitive("fast_exp2", shifted * math.log2(math.e)) if x.nominal.bits <= 16 else np.exp(shifted)
    return finish(weights * (1 / weights.sum(axes, keepdims=True)), x.nominal, epilogue, extras)


def softmax_backward(dy: Any, y: Any, *extras: Any, axes: Any = -1, epilogue: Epilogue = None) -> Any:
    """The gradient of `softmax` with respect to its input, given its result `y`."""
    check_floats(dy, "dy")
    check_floats(y, "y", dy.lengths, "as dy has")
    return finish(y * (dy - (dy * y).sum(as_axes(axes, y, "axes"), keepdims=True)), y.nominal, epilogue, extras)


class Softmax(Formula):
    _formula = staticmethod(softmax)


class SoftmaxBackward(Formula):
    _formula = staticmethod(softmax_backward)
