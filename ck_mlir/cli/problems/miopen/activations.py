"""MIOpen's activations and their gradients, by its codes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import ck_mlir as ck

_LEAST_BASE = float(np.finfo(np.float32).eps)  # a power of anything less is 0


class _Formulas(NamedTuple):
    name: str
    value: Callable[[Any, Activation], Any]  # of x
    slope: Callable[[Any, Any, Activation], Any]  # of x and y


def _power(x: Any, p: Activation) -> Any:
    base = p.alpha + p.beta * x
    return ck.where(base <= _LEAST_BASE, 0.0, ck.maximum(base, _LEAST_BASE) ** p.gamma)


def _power_slope(x: Any, y: Any, p: Activation) -> Any:
    base = p.alpha + p.beta * x
    return ck.where(base <= _LEAST_BASE, 0.0, p.gamma * p.beta * y / ck.maximum(base, _LEAST_BASE))


def _between(x: Any, low: float, high: float) -> Any:
    return ck.where((x > low) & (x < high), 1.0, 0.0)


_MODES = (
    _Formulas("identity", lambda x, p: x, lambda x, y, p: 1.0),
    _Formulas("sigmoid", lambda x, p: ck.sigmoid(x), lambda x, y, p: y * (1 - y)),
    _Formulas(
        "tanh",
        lambda x, p: p.beta * ck.tanh(p.alpha * x),
        lambda x, y, p: p.alpha * (p.beta - y * y / p.beta) if p.beta else 0.0,
    ),
    _Formulas("relu", lambda x, p: ck.relu(x), lambda x, y, p: ck.where(x > 0, 1.0, 0.0)),
    _Formulas("softplus", lambda x, p: np.logaddexp(x, 0.0), lambda x, y, p: ck.sigmoid(x)),
    _Formulas("abs", lambda x, p: abs(x), lambda x, y, p: ck.where(x > 0, 1.0, -1.0)),
    _Formulas("power", _power, _power_slope),
    _Formulas("clipped relu", lambda x, p: ck.minimum(ck.relu(x), p.alpha), lambda x, y, p: _between(x, 0, p.alpha)),
    _Formulas(
        "leaky relu", lambda x, p: ck.where(x > 0, x, p.alpha * x), lambda x, y, p: ck.where(x > 0, 1.0, p.alpha)
    ),
    _Formulas(
        "elu",
        lambda x, p: ck.where(x > 0, x, p.alpha * np.expm1(ck.minimum(x, 0.0))),
        lambda x, y, p: ck.where(x > 0, 1.0, y + p.alpha),
    ),
    _Formulas(
        "clamp", lambda x, p: ck.maximum(ck.minimum(x, p.beta), p.alpha), lambda x, y, p: _between(x, p.alpha, p.beta)
    ),
)
NAMES = {number: mode.name for number, mode in enumerate(_MODES)}
_BY_NAME = {mode.name: mode for mode in _MODES}


@dataclass(frozen=True)
class Activation:
    name: str = "identity"
    alpha: float = 1.0
    beta: float = 1.0
    gamma: float = 1.0

    def __call__(self, x: Any) -> Any:
        return _BY_NAME[self.name].value(x, self)

    def gradient(self, dy: Any, x: Any, y: Any) -> Any:
        return dy * _BY_NAME[self.name].slope(x, y, self)
