"""CK's layer, group and batch norms. It takes a gradient of the data and those of gamma and beta in two operations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import ck_mlir as ck
from ck_mlir.cli.parsing.flags import Flag, with_commas
from ck_mlir.cli.parsing.options import UsageError
from ck_mlir.cli.parsing.positionals import Values, integer
from ck_mlir.cli.problems import inits
from ck_mlir.cli.problems.problem import NamedTensor, Problem, dense, fused_problem
from ck_mlir.cli.problems.reductions import AXES, DUMP_OUT, check_axes
from ck_mlir.dtypes import DType, f32, f64
from ck_mlir.targets import Target

BATCH_FLAGS = Flag(with_commas(integer("inOutLengths", "the lengths of x")), "D"), AXES, DUMP_OUT
UPDATE = integer("update", "1 updates the running mean and variance", most=1)
SAVE = integer("save", "1 saves the mean and the inverse deviation", most=1)
USE_SAVED = integer("saved", "1 takes the mean and the inverse deviation as inputs; 0 computes them", most=1)
_BATCH_EPS = float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class Norm:
    """Layer norm is over all axes but the first. Group norm is of [N, H, W, G, C], over H, W and C."""

    has_groups: bool
    eps: float

    def _shapes(self, values: Values) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
        """Of x, of gamma and of the statistics."""
        x = values["length"]
        if len(x) != 5 if self.has_groups else len(x) < 2:
            raise UsageError(
                f"--length has {len(x)} values; it takes {'N H W G C' if self.has_groups else '2 or more'}."
            )
        return (x, x[3:], (x[0], x[3])) if self.has_groups else (x, x[1:], x[:1])

    def _folded(self, x: Any) -> Any:
        """As our calls take it, with gamma along its last axis."""
        kept = 3 if self.has_groups else 1
        return x.reshape(*x.shape[:kept], math.prod(x.shape[kept:]))

    def forward(self, values: Values, target: Target) -> Problem:
        (data, weights, _), dtype = self._shapes(values), values["dtype"].on(target)[0]

        def function(x: Any, gamma: Any, beta: Any) -> Any:
            arguments = self._folded(x), gamma.ravel(), beta.ravel()
            if self.has_groups:
                return (ck.group_norm(*arguments, groups=data[3], layout="NHWC", eps=self.eps).reshape(data),)
            return (ck.layer_norm(*arguments, eps=self.eps).reshape(data),)

        inputs = dense("x", dtype, data), dense("gamma", dtype, weights), dense("beta", dtype, weights)
        return fused_problem(function, inputs, [dense("y", dtype, data)])

    def _gradients(self, dy: Any, x: Any, gamma: Any, mean: Any, inv_std: Any) -> Any:
        arguments = self._folded(dy), self._folded(x), gamma, mean, inv_std
        if self.has_groups:
            return ck.group_norm_backward(*arguments, layout="NHWC")
        return ck.layer_norm_backward(*arguments)

    def backward_data(self, values: Values, target: Target) -> Problem:
        (data, weights, statistics), dtype = self._shapes(values), values["dtype"].on(target)[0]

        def function(dy: Any, x: Any, gamma: Any, mean: Any, inv_std: Any) -> Any:
            return (self._gradients(dy, x, gamma.ravel(), mean, inv_std)[0].reshape(data),)

        inputs = _all(dtype, dy=data, x=data, gamma=weights, mean=statistics, inv_std=statistics)
        return fused_problem(function, inputs, _all(dtype, dx=data))

    def backward_gamma_beta(self, values: Values, target: Target) -> Problem:
        (data, weights, statistics), dtype = self._shapes(values), values["dtype"].on(target)[0]

        def function(dy: Any, x: Any, mean: Any, inv_std: Any) -> Any:
            return tuple(total.reshape(weights) for total in self._gradients(dy, x, None, mean, inv_std)[1:])

        inputs = _all(dtype, dy=data, x=data, mean=statistics, inv_std=statistics)
        return fused_problem(function, inputs, _all(dtype, dgamma=weights, dbeta=weights))


LAYER, GROUP = Norm(has_groups=False, eps=1e-4), Norm(has_groups=True, eps=1e-6)


def _all(dtype: DType, **shapes: Sequence[int]) -> list[NamedTensor]:
    return [dense(name, dtype, shape) for name, shape in shapes.items()]


class _Batch:
    """The tensors of a batch norm. Statistics are in f32, or f64 for f64."""

    def __init__(self, values: Values, target: Target) -> None:
        self.lengths, axes = values["inOutLengths"], values["reduceDims"]
        check_axes(axes, self.lengths, "-R")
        if len(axes) != len(self.lengths) - 1:
            raise UsageError(f"-R has {len(axes)} axes; it must have all {len(self.lengths)} of -D but the channels'.")
        (self._channel,) = set(range(len(self.lengths))).difference(axes)
        self.dtype = values["dtype"].on(target)[0]
        self.wide, self.x = f64 if self.dtype is f64 else f32, dense("x", self.dtype, self.lengths)

    def per_channel(self, dtype: DType, *names: str) -> list[NamedTensor]:
        return [dense(name, dtype, [self.lengths[self._channel]]) for name in names]

    def ours(self, x: Any) -> Any:
        """With its channels second."""
        return np.moveaxis(x, self._channel, 1)

    def theirs(self, results: Any) -> tuple[Any, ...]:
        first, *others = results if isinstance(results, tuple) else (results,)
        return np.moveaxis(first, 1, self._channel), *others


def _drawn_near(mean: str, variance: str, noise: float) -> dict[str, Any]:
    """Normal data, and statistics that nearly fit them."""
    return {"x": inits.normal(0, 1), mean: inits.normal(0, noise), variance: inits.normal(1, noise)}


def batch_forward(values: Values, target: Target) -> Problem:
    batch, updates, saves = _Batch(values, target), values["update"], bool(values["save"])

    def function(x: Any, scale: Any, bias: Any, *running: Any) -> Any:
        options = dict(zip(("running_mean", "running_var"), running, strict=False), return_stats=saves, eps=_BATCH_EPS)
        return batch.theirs(ck.batch_norm(batch.ours(x), scale, bias, training=True, correction=0, **options))

    running = ["running_mean", "running_variance"] * updates
    inputs = [batch.x, *batch.per_channel(batch.dtype, "scale", "bias"), *batch.per_channel(batch.wide, *running)]
    more = ["saved_mean", "saved_inv_variance"] * saves + [f"new_{name}" for name in running]
    outputs = [dense("y", batch.dtype, batch.lengths), *batch.per_channel(batch.wide, *more)]
    drawn = _drawn_near("running_mean", "running_variance", 0.04) if updates else {"x": inits.Fill(-1.0, 1.0).draw}
    return fused_problem(function, inputs, outputs, drawn=drawn)


def batch_inference(values: Values, target: Target) -> Problem:
    batch = _Batch(values, target)

    def function(x: Any, scale: Any, bias: Any, mean: Any, variance: Any) -> Any:
        given = {"running_mean": mean, "running_var": variance}
        return batch.theirs(ck.batch_norm(batch.ours(x), scale, bias, eps=_BATCH_EPS, **given))

    statistics = batch.per_channel(batch.wide, "mean", "variance")
    inputs, y = (
        [batch.x, *batch.per_channel(batch.dtype, "scale", "bias"), *statistics],
        _all(batch.dtype, y=batch.lengths),
    )
    return fused_problem(function, inputs, y, uncounted=("variance",), drawn=_drawn_near("mean", "variance", 0.04))


def batch_backward(values: Values, target: Target) -> Problem:
    """dy and dx are as wide as the statistics."""
    batch = _Batch(values, target)

    def function(x: Any, dy: Any, scale: Any, *saved: Any) -> Any:
        x, dy = batch.ours(x), batch.ours(dy)
        saved = saved or ck.batch_norm(x, training=True, return_stats=True, eps=_BATCH_EPS)[1:]
        return batch.theirs(ck.batch_norm_backward(dy, x, scale, *saved, training=True))

    dy, dx = _all(batch.wide, dy=batch.lengths, dx=batch.lengths)
    saved = batch.per_channel(batch.wide, *["saved_mean", "saved_inv_variance"] * values["saved"])
    inputs = [batch.x, dy, *batch.per_channel(batch.dtype, "scale"), *saved]
    outputs = [dx, *batch.per_channel(batch.wide, "dscale", "dbias")]
    return fused_problem(function, inputs, outputs, ("scale",), _drawn_near("saved_mean", "saved_inv_variance", 1e-4))
