"""CK's pooling. Lengths are given as N, C and the image, and channels are last in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import ck_mlir as ck
from ck_mlir.cli.parsing.flags import Flag
from ck_mlir.cli.parsing.options import UsageError
from ck_mlir.cli.parsing.positionals import Values, code, integer
from ck_mlir.cli.problems.problem import NamedTensor, Problem, dense, fused_problem
from ck_mlir.dtypes import DType, i32
from ck_mlir.ops.pool_geometry import Pooling
from ck_mlir.targets import Target

INDEX = integer("index", "1 also gives each maximum's offset in the whole input", most=1)
KIND = code("op", {0: "max", 1: "avg"})
_WINDOW = {  # each with its meaning, its least value, and its value in a run with no arguments
    "wsize": ("the window's size", 1, 2),
    "wstride": ("its stride", 1, 2),
    "wdilation": ("its dilation", 1, 1),
    "pad1": ("the padding on the left", 0, 1),
    "pad2": ("the padding on the right", 0, 1),
}


def flags(ndim: int) -> list[Flag]:
    window = (Flag(integer(name, help, least), words=ndim) for name, (help, least, _) in _WINDOW.items())
    return [Flag(integer("length", f"the input's N, C, {', '.join('DHW'[-ndim:])}"), words=2 + ndim), *window]


def default_sizes(ndim: int) -> Values:
    return {"length": (2, 32, *[30] * ndim)} | {name: (value,) * ndim for name, (*_, value) in _WINDOW.items()}


class _Pool:
    def __init__(self, values: Values, target: Target) -> None:
        batch, channels, *image = values["length"]
        self.dtype = values["dtype"].on(target)[0]
        self._axes, self.shape = "dhw"[-len(image) :], (batch, *image, channels)
        self.settings = {
            "layout": f"N{self._axes.upper()}C",
            "window": values["wsize"],
            "stride": values["wstride"],
            "padding": tuple(zip(values["pad1"], values["pad2"], strict=True)),
            "dilation": values["wdilation"],
        }
        self.pooling = Pooling.describe(self.shape, **self.settings, ceil_mode=False)
        self.pooled = (batch, *map(self.pooling.outputs, self.pooling.windows), channels)

    def _tensor(self, name: str, side: str, dtype: DType, shape: Sequence[int]) -> NamedTensor:
        own = dense("_".join([name, "n_c", *(axis + side for axis in self._axes)]), dtype, shape)
        return NamedTensor(own.name, own.type, shown=(0, len(shape) - 1, *range(1, len(shape) - 1)))

    def input(self, name: str) -> NamedTensor:
        return self._tensor(name, "i", self.dtype, self.shape)

    def output(self, name: str, dtype: DType | None = None) -> NamedTensor:
        return self._tensor(name, "o", dtype or self.dtype, self.pooled)


def forward(values: Values, target: Target) -> Problem:
    pool, kind, has_indices = _Pool(values, target), values["op"], bool(values["index"])
    if has_indices and kind == "avg":
        raise UsageError("index is 1, but an average has no indices. Make it 0.")
    of_maxima = {"return_indices": has_indices, "global_indices": has_indices, "propagate_nan": kind != "max"}

    def function(x: Any) -> Any:
        results = ck.pool(x, kind, **pool.settings, **of_maxima)
        return results if has_indices else (results,)

    outputs = [pool.output("out"), *[pool.output("out_indices", i32)] * has_indices]
    return fused_problem(function, [pool.input("in")], outputs)


def backward(values: Values, target: Target) -> Problem:
    pool, kind = _Pool(values, target), values["op"]
    indices = pool.output("out_indices", i32)

    def function(dy: Any, *chosen: Any) -> Any:
        of_maxima = {"indices": chosen[0], "global_indices": True} if chosen else {}
        dy = dy if pool.dtype.is_float else dy.astype(np.float32)
        return (ck.pool_backward(dy, kind, input_shape=pool.shape, **pool.settings, **of_maxima),)

    def draw(count: int, random: np.random.Generator) -> np.ndarray:
        return pool.pooling.random_indices(pool.pooled, True, random).ravel()

    inputs = [pool.output("dout"), *[indices] * (kind == "max")]
    return fused_problem(function, inputs, [pool.input("din")], drawn={indices.name: draw})
