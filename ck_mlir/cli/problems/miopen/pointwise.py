"""MIOpen's softmax, activations and tensor operations. All their tensors have one shape."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import ck_mlir as ck
from ck_mlir.cli.parsing.positionals import Values
from ck_mlir.cli.problems.problem import Problem, dense, fused_problem
from ck_mlir.cli.problems.reductions import blended
from ck_mlir.targets import Target

COMBINERS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "multiply": operator.mul,
    "min": ck.minimum,
    "max": ck.maximum,
}


def _problem(function: Callable[..., Any], inputs: Sequence[str], out: str, values: Values, target: Target) -> Problem:
    dtype = values["dtype"].on(target)[0]
    tensors = [dense(name, dtype, values["lengths"]) for name in (*inputs, out)]
    return fused_problem(lambda *given: (function(*given),), tensors[:-1], tensors[-1:])


def softmax(values: Values, target: Target) -> Problem:
    axes, alpha, beta = values["axes"], values["alpha"], values["beta"]

    def function(x: Any, *old: Any) -> Any:
        if not values["is_log"]:
            return blended(ck.softmax(x, axes=axes), old, alpha, beta)
        shifted = x - x.max(axes, keepdims=True)
        return blended(shifted - ck.log(ck.exp(shifted).sum(axes, keepdims=True)), old, alpha, beta)

    return _problem(function, ["x", *["prior_y"] * bool(beta)], "y", values, target)


def softmax_backward(values: Values, target: Target) -> Problem:
    axes, alpha, beta = values["axes"], values["alpha"], values["beta"]

    def function(dy: Any, y: Any, *old: Any) -> Any:
        dx = dy - dy.sum(axes, keepdims=True) * ck.exp(y) if values["is_log"] else ck.softmax_backward(dy, y, axes=axes)
        return blended(dx, old, alpha, beta)

    return _problem(function, ["dy", "y", *["prior_dx"] * bool(beta)], "dx", values, target)


def activation(values: Values, target: Target) -> Problem:
    return _problem(values["activation"], ["x"], "y", values, target)


def activation_backward(values: Values, target: Target) -> Problem:
    return _problem(values["activation"].gradient, ["dy", "x", "y"], "dx", values, target)


def tensor_op(values: Values, target: Target) -> Problem:
    kind, beta = values["tensor_op"], values["beta"]
    if kind == "set":
        dtype, lengths = values["dtype"].on(target)[0], values["lengths"]
        value, out = dense("value", dtype, [1]), dense("c", dtype, lengths)
        drawn = {"value": lambda count, _: np.full(count, values["tensor_val"])}
        return fused_problem(lambda x: (np.broadcast_to(x, lengths),), [value], [out], drawn=drawn)
    if kind == "scale":
        return _problem(lambda a: a * values["tensor_val"], ["a"], "c", values, target)

    def function(a: Any, b: Any, *old: Any) -> Any:
        return blended(COMBINERS[kind](values["alpha1"] * a, values["alpha2"] * b), old, 1, beta)

    return _problem(function, ["a", "b", *["prior_c"] * bool(beta)], "c", values, target)
