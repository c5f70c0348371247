"""Convolutions, forward and backward."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ck_mlir.errors import OperandError
from ck_mlir.ops import conv_reference
from ck_mlir.ops.base import Epilogue, Product, common_fields
from ck_mlir.ops.conv_geometry import Geometry, describe_geometry
from ck_mlir.ops.operands import Operand, check_broadcast, describe_operand
from ck_mlir.signature import TensorType

PerAxis = int | Sequence[int]
Padding = int | Sequence[int | Sequence[int]]


@dataclass(frozen=True, repr=False)
class Conv(Product):
    """`epilogue(x * w, *extras)`. As in torch and CK, the filter is not flipped."""

    _geometry: Geometry

    _NAMES = ("x", "w")

    @classmethod
    def like(
        cls,
        x: Any,
        w: Any,
        *extras: Any,
        layout: str,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int | None = None,
        epilogue: Epilogue = None,
        out: Any = None,
        out_dtype: Any = None,
        accumulate: bool = False,
    ) -> Self:
        """The op that `ck.conv` runs for these arguments."""
        x, w = describe_operand(x, "x"), describe_operand(w, "w")
        geometry = describe_geometry(layout, x.shape, w.shape, stride, padding, dilation, groups)
        shape = geometry.output_shape
        order = _channels_like(x, layout, geometry.output_layout)
        op = cls(*common_fields(x, w, extras, epilogue, shape, out, out_dtype, accumulate, order), geometry)
        for i, extra in enumerate(op._extras):
            if isinstance(extra, TensorType) and not geometry.is_per_channel(extra.shape):
                if len(extra.shape) == 1 and extra.shape != (1,):
                    channels = shape[geometry.output_layout.index("K")]
                    raise OperandError(f"d{i} has {extra.shape[0]} values, but axis K has {channels} channels.")
                check_broadcast(extra, shape, f"d{i}", f"the {geometry.output_layout} result's")
        return op

    @property
    def _axes(self) -> tuple[Sequence[str], Sequence[str], Sequence[str]]:
        x, w, y = self._geometry.labels
        return x, w, y

    @property
    def _summed_axes(self) -> list[int]:
        return _positions("ZYXC", self._geometry.weight_layout)

    def _product(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return conv_reference.forward(self._geometry, a, b)

    def _terms(self, a_shape: Sequence[int]) -> int:
        return self._geometry.channels * math.prod(window.taps for window in self._geometry.windows)

    def _against_output(self, extra: np.ndarray) -> np.ndarray:
        geometry = self._geometry
        if not geometry.is_per_channel(extra.shape):
            return extra
        kept = "GK"[-extra.ndim :]
        sizes = zip(geometry.output_layout, geometry.output_shape, strict=True)
        return extra.reshape([size if axis in kept else 1 for axis, size in sizes])


@dataclass(frozen=True, repr=False)
class ConvBackwardData(Product):
    """The gradient of a convolution with respect to its input."""

    _geometry: Geometry

    _NAMES = ("dy", "w")

    @classmethod
    def like(
        cls,
        dy: Any,
        w: Any,
        *,
        input_shape: Sequence[int],
        layout: str,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int | None = None,
        out: Any = None,
        out_dtype: Any = None,
    ) -> Self:
        """The op that `ck.conv_backward_data` runs for these arguments."""
        dy, w = describe_operand(dy, "dy"), describe_operand(w, "w")
        geometry = describe_geometry(layout, input_shape, w.shape, stride, padding, dilation, groups)
        _check_gradient(dy, geometry)
        shape, order = list(map(int, input_shape)), _channels_like(dy, geometry.output_layout, layout)
        return cls(*common_fields(dy, w, (), None, shape, out, out_dtype, False, order), geometry)

    @property
    def _axes(self) -> tuple[Sequence[str], Sequence[str], Sequence[str]]:
        x, w, y = self._geometry.labels
        return y, w, x

    @property
    def _summed_axes(self) -> list[int]:
        return _positions("ZYXK", self._geometry.weight_layout)

    def _product(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return conv_reference.backward_data(self._geometry, a, b)

    def _terms(self, a_shape: Sequence[int]) -> int:
        return self._geometry.filters * math.prod(window.taps for window in self._geometry.windows)


@dataclass(frozen=True, repr=False)
class ConvBackwardWeight(Product):
    """The gradient of a convolution with respect to its weight."""

    _geometry: Geometry

    _NAMES = ("x", "dy")

    @classmethod
    def like(
        cls,
        x: Any,
        dy: Any,
        *,
        weight_shape: Sequence[int],
        layout: str,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int | None = None,
        out: Any = None,
        out_dtype: Any = None,
        accumulate: bool = False,
    ) -> Self:
        """The op that `ck.conv_backward_weight` runs for these arguments."""
        x, dy = describe_operand(x, "x"), describe_operand(dy, "dy")
        geometry = describe_geometry(layout, x.shape, weight_shape, stride, padding, dilation, groups)
        _check_gradient(dy, geometry)
        shape, order = list(map(int, weight_shape)), _channels_like(x, layout, geometry.weight_layout)
        return cls(*common_fields(x, dy, (), None, shape, out, out_dtype, accumulate, order), geometry)

    @property
    def _axes(self) -> tuple[Sequence[str], Sequence[str], Sequence[str]]:
        x, w, y = self._geometry.labels
        return x, y, w

    @property
    def _summed_axes(self) -> list[int]:
        return _positions("DHWN", self._geometry.output_layout)

    def _product(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return conv_reference.backward_weight(self._geometry, a, b)

    def _terms(self, a_shape: Sequence[int]) -> int:
        return self._geometry.batch * math.prod(window.outputs for window in self._geometry.windows)


def _positions(axes: str, layout: str) -> list[int]:
    return [layout.index(axis) for axis in axes if axis in layout]


def _check_gradient(dy: Operand, geometry: Geometry) -> None:
    layout, expected = geometry.output_layout, geometry.output_shape
    if dy.shape != expected:
        wrong = [axis for axis, got, size in zip(layout, dy.shape, expected, strict=False) if got != size]
        where = f" They differ on axis {', '.join(wrong)}." if wrong else ""
        raise OperandError(f"dy has shape {dy.shape}, but this convolution's {layout} output has {expected}.{where}")


def _channels_like(image: Operand, layout: str, result_layout: str) -> list[int] | None:
    """The result's axes in memory. As in torch, an NCHW tensor that is stored channels last passes that on."""
    if layout[:2] in ("NC", "NK") and image.shape[1] > 1 and image.tensor.strides[1] == 1 != image.tensor.strides[-1]:
        return [0, *range(2, len(result_layout)), 1]
    return None
