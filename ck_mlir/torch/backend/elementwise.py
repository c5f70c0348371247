"""torch's element-wise operators on traced values. They serve fused functions and epilogues alike."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from ck_mlir import epilogue
from ck_mlir.dtypes import DType, as_dtype, boolean
from ck_mlir.errors import OperandError
from ck_mlir.torch.backend.nodes import aten, example, value_of
from ck_mlir.tracing import Tape, Traced, primitive, promotion

# A minimax fit of log2(erfc(x / sqrt(2)) / 2), highest power first. The tail is within 4e-6 of itself up to x = 4.5,
# and 3e-4 up to 6, where it is 1e-9. From there on the fit keeps falling.
_LOG2_OF_TAIL = (-1.5980526e-6, 5.7511511e-5, -9.0291038e-4, 8.4152446e-3, -0.053798649, -0.45860323, -1.1512012, -1.0)


def _times(alpha: Any, x: Any) -> Any:
    return x if isinstance(alpha, int | float) and alpha == 1 else alpha * x


def _divide(x: Traced, y: Traced, rounding_mode: str | None = None) -> Traced:
    if rounding_mode is None:
        return x / y
    if x.nominal.is_float:
        raise OperandError("a rounded quotient of floats needs an exact remainder, which has no kernel.")
    return x // y if rounding_mode == "floor" else (x - _fmod(x, y)) // y


def _fmod(x: Traced, y: Traced) -> Any:
    rest = x % y
    return np.where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


def _power(x: Traced, exponent: Any) -> Any:
    if isinstance(exponent, int | float) and exponent in (0, 1, 2, 3):  # which torch multiplies out too
        return x ** int(exponent) if exponent else x.tape.lift(1, x.step.dtype)
    return np.power(x, exponent)


def _sign(x: Traced) -> Any:
    if x.nominal is boolean:
        return x
    zero = 0 if x.nominal.is_float else x * 0  # the sign of NaN is 0, and an integer keeps its type
    return np.where(x > 0, 1, np.where(x < 0, -1, zero))


def _sigmoid(x: Traced) -> Any:
    """The chip's fast exponential and reciprocal are far more exact than a 16-bit result."""
    return epilogue.sigmoid(x) if x.nominal.bits <= 16 else 1 / (1 + np.exp(-x))


def _normal_below(x: Traced) -> Any:
    """The normal distribution, in half of erf's instructions. It too is far more exact than a 16-bit result."""
    size = abs(x)
    tail = primitive("fast_exp2", functools.reduce(lambda total, term: total * size + term, _LOG2_OF_TAIL))
    return np.where(x > 0, 1 - tail, tail)


def _gelu(x: Traced, approximate: str = "none") -> Any:
    if approximate == "none":
        return x * _normal_below(x) if x.nominal.bits <= 16 else epilogue.gelu(x)
    return x * _sigmoid((x * (1 + 0.044715 * x * x) * math.sqrt(8 / math.pi)).typed(x.nominal))


def _elu(x: Traced, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Any:
    return np.where(x > 0, _times(scale, x), np.expm1(_times(input_scale, x)) * (alpha * scale))


def _clamp(x: Traced, min: Any = None, max: Any = None) -> Any:
    return epilogue.clip(x, min, max)


_BY_NUMPY = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "tanh", "sin", "cos", "floor", "ceil", "trunc"),
    *("maximum", "minimum", "fmax", "fmin", "copysign", "remainder", "bitwise_and", "bitwise_or", "bitwise_xor"),
)

# Their tensors are first converted to the result's type.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _BY_NUMPY},
    "add": lambda x, y, alpha=1: x + _times(alpha, y),
    "sub": lambda x, y, alpha=1: x - _times(alpha, y),
    "rsub": lambda x, y, alpha=1: y - _times(alpha, x),
    "mul": operator.mul,
    "div": _divide,
    "fmod": _fmod,
    "pow": _power,
    "neg": operator.neg,
    "abs": abs,
    "sign": _sign,
    "round": np.round,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": epilogue.rsqrt,
    "erf": functools.partial(primitive, "erf"),
    "bitwise_not": operator.invert,
    "clamp": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min),
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "hardtanh": lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val),
    "relu": epilogue.relu,
    "leaky_relu": lambda x, negative_slope=0.01: np.where(x > 0, x, x * negative_slope),
    "elu": _elu,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": _gelu,
    "clone": lambda x, memory_format=None: x,
}
_COMPARISONS: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_TESTS: dict[str, Callable[..., Any]] = {"isnan": np.isnan, "isinf": np.isinf}
_LOGIC = {f"logical_{name}": getattr(np, f"logical_{name}") for name in ("and", "or", "xor", "not")}
_STEPWISE = ("floor", "ceil", "trunc", "round", "sign")  # a last bit of their operand can change them by a whole step
CASTS = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)

# Their value is one number, and this argument holds it.
CONSTANTS = {aten.scalar_tensor.default: 0, aten.full.default: 1}


def is_elementwise(node: Node) -> bool:
    if node.target in (*CASTS, *CONSTANTS, aten.where.self):
        return True
    is_aten = getattr(node.target, "namespace", None) == "aten" and "out" not in node.target._overloadname
    return is_aten and any(node.target._opname in table for table in (_ARITHMETIC, _COMPARISONS, _TESTS, _LOGIC))


def rounded(x: Traced) -> Traced:
    """As torch would have stored it."""
    return converted(x.tape.convert(x, x.nominal), x.nominal)


def converted(x: Traced, dtype: DType) -> Traced:
    """Of that type, but with no rounding to a narrow float."""
    return x.tape.convert(x, promotion.working(dtype)).typed(dtype)


def cast(x: Traced, dtype: DType) -> Traced:
    """As `Tensor.to`. A last bit can change an integer or a truth value, so those are made from what torch stores."""
    return converted(x.tape.convert(x if dtype.is_float else rounded(x), dtype), dtype)


def number(tape: Tape, value: Any, dtype: DType) -> Traced:
    """A Python number, or one that is known at run time, as torch would put it into a tensor of that type."""
    if isinstance(value, Traced):
        return rounded(converted(value, dtype))
    if dtype is boolean:
        return tape.lift(1) != (0 if value else 1)
    exact = torch.scalar_tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)
    return tape.lift(exact.to(getattr(torch, dtype.numpy.name)).item(), promotion.working(dtype)).typed(dtype)


def compute(tape: Tape, node: Node, arguments: Sequence[Any], options: Mapping[str, Any]) -> Traced:
    """The node's value, given its arguments with traced values in place of nodes."""
    dtype = as_dtype(value_of(node).dtype)
    if node.target in CONSTANTS:
        return number(tape, arguments[CONSTANTS[node.target]], dtype)
    if node.target in CASTS:
        return cast(arguments[0], dtype)
    if node.target is aten.where.self:
        return converted(epilogue.where(arguments[0], *(converted(x, dtype) for x in arguments[1:])), dtype)
    name = node.target._opname
    if name in _LOGIC:
        return _LOGIC[name](*(x if x.nominal is boolean else rounded(x) != 0 for x in arguments))
    if name in _TESTS:
        return _TESTS[name](rounded(arguments[0]))
    if name in _COMPARISONS:
        common = as_dtype(torch.result_type(*(example(x) if isinstance(x, Node) else x for x in node.args)))
        return _COMPARISONS[name](*(_compared(tape, x, common) for x in arguments))
    arguments = [converted(x, dtype) if isinstance(x, Traced) else x for x in arguments]
    if not isinstance(arguments[0], Traced):
        arguments[0] = tape.lift(arguments[0], promotion.working(dtype)).typed(dtype)
    if name in _STEPWISE:
        arguments[0] = rounded(arguments[0])
    return converted(_ARITHMETIC[name](*arguments, **options), dtype)


def _compared(tape: Tape, x: Any, common: DType) -> Any:
    if isinstance(x, Traced):
        return rounded(converted(rounded(x), common))
    return number(tape, x, common)
