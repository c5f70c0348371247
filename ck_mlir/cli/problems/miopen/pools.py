"""MIOpen's pooling. A maximum's index is unsigned, and counts the positions of its window or of its image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import ck_mlir as ck
from ck_mlir import dtypes
from ck_mlir.cli.parsing.options import UsageError
from ck_mlir.cli.parsing.positionals import Values
from ck_mlir.cli.problems.miopen.tensors import Descriptor
from ck_mlir.cli.problems.problem import NamedTensor, Problem, fused_problem
from ck_mlir.ops.pool_geometry import Pooling
from ck_mlir.targets import Target

INDEX_TYPES = {f"miopenIndexUint{x.bits}": x for x in (dtypes.u8, dtypes.u16, dtypes.u32, dtypes.u64)}


class _Pool:
    def __init__(self, values: Values, target: Target) -> None:
        self._values, self.dtype, self.shape = values, values["dtype"].on(target)[0], values["input"].lengths
        self.kind = "max" if values["mode"] == "max" else "avg"
        self.settings = {
            "layout": f"NC{'DHW'[2 - len(self.shape) :]}",
            "window": values["window"],
            "stride": values["stride"],
            "padding": values["padding"],
            "dilation": 1,
        }
        self.pooling = Pooling.describe(self.shape, **self.settings, ceil_mode=False)
        self.settings["count_include_pad"] = values["mode"] != "avg"
        self.pooled = (*self.shape[:2], *map(self.pooling.outputs, self.pooling.windows))
        if self.pooled != values["output"].lengths:
            raise UsageError(
                f"these windows make an output of {self.pooled}, not the {values['output'].lengths} that --output or "
                "--pad_mode asks for. Leave those out."
            )

    def tensor(self, name: str) -> NamedTensor:
        return self._values[name].tensor(name, self.dtype)

    @property
    def indices(self) -> NamedTensor:
        """The log omits their type, so by default it is the narrowest that serves."""
        count = math.prod(self.shape[2:] if self._values["image_indices"] else self._values["window"])
        narrowest = next(x for x in INDEX_TYPES.values() if count <= x.limits[1])
        dtype = self._values["index_type"] or narrowest
        if dtype.bits < narrowest.bits:
            raise UsageError(
                f"{dtype.bits} bits cannot count {count} positions. Use -I miopenIndexUint{narrowest.bits}."
            )
        return Descriptor(self.pooled, self._values["output"].layout).tensor("indices", dtype)

    def recounted(self, index: Any, to_window: bool) -> Any:
        """From our positions in the image to MIOpen's, or back. It takes arrays and traced tensors."""
        if self._values["image_indices"]:
            return index
        image, window = self.shape[2:], self._values["window"]
        old, new = (image, window) if to_window else (window, image)
        result = 0
        for i, (axis, w) in enumerate(self.pooling.windows.items()):
            starts = np.arange(self.pooled[axis], dtype=np.int32, like=index) * w.stride - w.left
            starts = starts.reshape(self.pooled[axis], *[1] * (len(image) - 1 - i))
            position = index // math.prod(old[i + 1 :]) % old[i]
            result = result * new[i] + (position - starts if to_window else position + starts)
        return result


def forward(values: Values, target: Target) -> Problem:
    pool = _Pool(values, target)
    has_indices = pool.kind == "max" and values["for_backward"]
    outputs = [pool.tensor("output"), *([pool.indices] if has_indices else [])]

    def function(x: Any) -> Sequence[Any]:
        if not has_indices:
            return (ck.pool(x, pool.kind, **pool.settings),)
        y, indices = ck.pool(x, "max", **pool.settings, return_indices=True)
        return y, pool.recounted(indices.astype(np.int32), to_window=True).astype(pool.indices.type.dtype.numpy)

    return fused_problem(function, [pool.tensor("input")], outputs)


def backward(values: Values, target: Target) -> Problem:
    pool = _Pool(values, target)

    def function(dy: Any, *chosen: Any) -> Sequence[Any]:
        indices = pool.recounted(chosen[0].astype(np.int32), to_window=False) if chosen else None
        return (ck.pool_backward(dy, pool.kind, input_shape=pool.shape, indices=indices, **pool.settings),)

    def draw(count: int, random: np.random.Generator) -> np.ndarray:
        indices = pool.recounted(pool.pooling.random_indices(pool.pooled, False, random), to_window=True)
        return indices.transpose(np.argsort(pool.indices.strides)[::-1]).ravel()

    inputs = [pool.tensor("doutput"), *([pool.indices] if pool.kind == "max" else [])]
    return fused_problem(function, inputs, [pool.tensor("dinput")], drawn={"indices": draw})
