"""Ready-made element-wise functions. They also work on numpy arrays, so an epilogue is its own reference."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ck_mlir.tracing import primitive

_LOG2_E = math.log2(math.e)

maximum, minimum, exp, log, sqrt, tanh, rint = (
    np.maximum,
    np.minimum,
    np.exp,
    np.log,
    np.sqrt,
    np.tanh,
    np.rint,
)


def where(condition: Any, x: Any, y: Any) -> Any:
    return primitive("where", condition, x, y)


def clip(x: Any, low: Any, high: Any) -> Any:
    """`x` limited to [low, high]. A limit of None is no limit."""
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def rsqrt(x: Any) -> Any:
    """1 / sqrt(x), in one instruction."""
    return primitive("rsqrt", x)


def relu(x: Any) -> Any:
    """max(x, 0). NaN stays NaN."""
    return maximum(x, 0)


def sigmoid(x: Any) -> Any:
    return primitive("fast_divide", 1.0, 1.0 + primitive("fast_exp2", -_LOG2_E * x))


def silu(x: Any) -> Any:
    return x * sigmoid(x)


def fast_gelu(x: Any) -> Any:
    """CK's FastGelu: the tanh approximation, with CK's constants."""
    cubic, linear = -2 * _LOG2_E * 0.035677, -2 * _LOG2_E * 0.797885
    return primitive("fast_divide", x, 1.0 + primitive("fast_exp2", x * (cubic * x * x + linear)))


def gelu(x: Any) -> Any:
    """The exact GELU, through erf."""
    return 0.5 * x * (1.0 + primitive("erf", x * math.sqrt(0.5)))
