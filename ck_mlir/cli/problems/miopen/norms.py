"""MIOpen's batch, layer, RMS and group norms. Unlike CK, it takes all of a norm's gradients in one call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import ck_mlir as ck
from ck_mlir.cli.parsing.positionals import Values
from ck_mlir.cli.problems import inits
from ck_mlir.cli.problems.miopen.tensors import Descriptor
from ck_mlir.cli.problems.problem import NamedTensor, Problem, dense, fused_problem
from ck_mlir.dtypes import DType, f32
from ck_mlir.targets import Target

EPS, FUSED_EPS = 1e-3, 1e-6  # of a batch norm
STATISTICS = ("scale", "shift", "mean", "variance")  # of one for inference
_DRAWN = dict.fromkeys(("variance", "running_variance", "inverse_deviation"), inits.Fill(0.5, 2.0).draw)


class _Batch:
    """A spatial norm has statistics for each channel. The other kind has them for each element of an image."""

    def __init__(self, values: Values, target: Target) -> None:
        self._x: Descriptor = values["x"]
        self.data, self.parameters, self.gradients = values["dtype"].on(target)
        self._is_spatial, (batch, channels, *image) = values["norm"] == "spatial", self._x.lengths
        self.count = batch * math.prod(image) if self._is_spatial else batch
        self._features = channels if self._is_spatial else channels * math.prod(image)
        # The features of an image are numbered as they lie in memory.
        self._channel = len(image) + 1 if self._x.layout.endswith("C") else 1

    def image(self, name: str, dtype: DType) -> NamedTensor:
        return self._x.tensor(name, dtype)

    def vectors(self, dtype: DType, *names: str) -> list[NamedTensor]:
        return [dense(name, dtype, [self._features]) for name in names]

    def ours(self, x: Any) -> Any:
        """With the features second."""
        return x if self._is_spatial else np.moveaxis(x, 1, self._channel).reshape(x.shape[0], self._features)

    def theirs(self, y: Any) -> Any:
        if self._is_spatial:
            return y
        batch, channels, *image = self._x.lengths
        image.insert(self._channel - 1, channels)
        return np.moveaxis(y.reshape(batch, *image), self._channel, 1)


def batch_training(values: Values, target: Target) -> Problem:
    batch, saves = _Batch(values, target), bool(values["save"])
    options = {"training": True, "return_stats": saves, "correction": int(batch.count > 1), "eps": values["eps"]}

    def function(x: Any, scale: Any, shift: Any, *running: Any) -> Any:
        old = dict(zip(("running_mean", "running_var"), running, strict=False))
        results = ck.batch_norm(batch.ours(x), scale, shift, **old, **options)
        y, *statistics = results if isinstance(results, tuple) else (results,)
        return values["activation"](batch.theirs(y)), *statistics

    running = ["running_mean", "running_variance"] * values["run"]
    inputs = [batch.image("x", batch.data), *batch.vectors(batch.parameters, "scale", "shift")]
    more = ["saved_mean", "saved_inverse_deviation"] * saves + [f"new_{name}" for name in running]
    outputs = [batch.image("y", batch.data), *batch.vectors(f32, *more)]
    return fused_problem(function, [*inputs, *batch.vectors(f32, *running)], outputs, drawn=_DRAWN)


def batch_inference(values: Values, target: Target) -> Problem:
    batch, is_inverse = _Batch(values, target), values["inverse_variance"]

    def function(x: Any, *vectors: Any) -> Any:
        x = batch.ours(x)
        scale, shift, mean, spread = (v.reshape(v.shape[0], *[1] * (x.ndim - 2)) for v in vectors)
        inverse = spread if is_inverse else ck.rsqrt(spread + values["eps"])
        return (values["activation"](batch.theirs((x - mean) * (inverse * scale) + shift)),)

    statistics = batch.vectors(f32, "mean", "inverse_deviation" if is_inverse else "variance")
    inputs = [batch.image("x", batch.data), *batch.vectors(batch.parameters, "scale", "shift"), *statistics]
    return fused_problem(function, inputs, [values["y"].tensor("y", batch.data)], drawn=_DRAWN)


def batch_backward(values: Values, target: Target) -> Problem:
    batch, activation = _Batch(values, target), values["activation"]
    parameters = batch.vectors(batch.parameters, "scale", *["shift"] * (activation.name != "identity"))

    def function(x: Any, dy: Any, scale: Any, *rest: Any) -> Any:
        x, dy, shift = batch.ours(x), batch.ours(dy), rest[: len(parameters) - 1]
        saved = rest[len(shift) :] or ck.batch_norm(x, training=True, return_stats=True, eps=values["eps"])[1:]
        if shift:  # the activation's input was not kept, and is computed again
            mean, inverse, gain, offset = (v.reshape(v.shape[0], *[1] * (x.ndim - 2)) for v in (*saved, scale, *shift))
            normal = (x - mean) * inverse * gain + offset
            dy = activation.gradient(dy, normal, activation(normal))
        dx, *others = ck.batch_norm_backward(dy, x, scale, *saved, training=True)
        return batch.theirs(dx), *others

    saved = batch.vectors(f32, *["mean", "inverse_deviation"] * values["save"])
    inputs = [batch.image("x", batch.data), batch.image("dy", batch.gradients), *parameters, *saved]
    outputs = [batch.image("dx", batch.gradients), *batch.vectors(f32, "dscale", "dshift")]
    return fused_problem(function, inputs, outputs, drawn=_DRAWN)


class _Rows:
    """The tensors of a layer, RMS or group norm, which all have one type."""

    def __init__(self, values: Values, target: Target) -> None:
        self.kind, lengths, self._dtype = values["norm"], values["lengths"], values["dtype"].on(target)[0]
        self.x = dense("x", self._dtype, lengths)
        if self.kind == "group":
            self.folded, self._each, self._kept = lengths, lengths[1:2], (lengths[0], values["groups"])
        else:
            outer, inner = lengths[: values["first_axis"]], lengths[values["first_axis"] :]
            self.folded = (math.prod(outer), math.prod(inner))
            self._each, self._kept = self.folded[1:], self.folded[:1]
        self.names = ("weight",) if self.kind == "rms" else ("weight", "bias")
        self.statistics = self._all(self._kept, [*["mean"] * (self.kind != "rms"), "inverse_deviation"])

    def parameters(self, names: Sequence[str]) -> list[NamedTensor]:
        return self._all(self._each, names)

    def _all(self, shape: Sequence[int], names: Sequence[str]) -> list[NamedTensor]:
        return [dense(name, self._dtype, shape) for name in names]


_FORWARD: dict[str, Any] = {"layer": ck.layer_norm, "rms": ck.rms_norm, "group": ck.group_norm}
_BACKWARD: dict[str, Any] = {
    "layer": ck.layer_norm_backward,
    "rms": ck.rms_norm_backward,
    "group": ck.group_norm_backward,
}


def rows_forward(values: Values, target: Target) -> Problem:
    rows = _Rows(values, target)
    terms = [rows.x, *[replace(rows.x, name="x2")] * values["adds"]]
    options = {"eps": values["eps"], "return_stats": True} | (
        {"groups": values["groups"]} if "groups" in values else {}
    )

    def function(*tensors: Any) -> Any:
        x = tensors[0] + tensors[1] if values["adds"] else tensors[0]
        y, *statistics = _FORWARD[rows.kind](x.reshape(rows.folded), *tensors[len(terms) :], **options)
        return y.reshape(x.shape), *statistics

    inputs = [*terms, *rows.parameters(rows.names * values["affine"])]
    return fused_problem(function, inputs, [replace(rows.x, name="y"), *rows.statistics])


def rows_backward(values: Values, target: Target) -> Problem:
    rows = _Rows(values, target)

    def function(dy: Any, x: Any, *rest: Any) -> Any:
        weight = () if values["affine"] else (None,)
        dx, *others = _BACKWARD[rows.kind](dy.reshape(rows.folded), x.reshape(rows.folded), *weight, *rest)
        return dx.reshape(x.shape), *others

    inputs = [replace(rows.x, name="dy"), rows.x, *rows.parameters(["weight"] * values["affine"]), *rows.statistics]
    outputs = [replace(rows.x, name="dx"), *rows.parameters([f"d{name}" for name in rows.names])]
    return fused_problem(function, inputs, outputs, drawn=_DRAWN)
