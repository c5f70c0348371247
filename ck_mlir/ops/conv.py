"""Convolutions, forward and backward."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from ck_mlir.errors import OperandError
from ck_mlir.ops import conv_reference
from ck_mlir.ops.base import Epilogue, Product, common_fields
from ck_mlir.ops.conv_geometry import LAYOUTS, Geometry, describe_geometry
from ck_mlir.ops.conv_sizes import RunTimeSizes, left_open, lengths_of, loosened
from ck_mlir.ops.operands import Operand, check_broadcast, describe_operand
from ck_mlir.signature import Signature, SizePromise, TensorType, checked_promises

PerAxis = int | Sequence[int]
Padding = int | Sequence[int | Sequence[int]]

# How many eager calls that differ only in these sizes get kernels of their own.
_PATIENCE = {"n": 2, "ndhw": 3}


@dataclass(frozen=True, repr=False)
class _Convolution(Product):
    _geometry: Geometry
    _promises: tuple[SizePromise, ...] = ()

    _PARTS: ClassVar[str]  # which of x, w and y its two operands and its result are shaped as

    @property
    def _layouts(self) -> list[str]:
        return [LAYOUTS[self._geometry.layout]["xwy".index(part)] for part in self._PARTS]

    @property
    def _axes(self) -> tuple[Sequence[str], Sequence[str], Sequence[str]]:
        a, b, out = (self._geometry.labels["xwy".index(part)] for part in self._PARTS)
        return a, b, out

    @property
    def _signature(self) -> Signature:
        return replace(super()._signature, promises=self._promises)

    @property
    def _channel_axis(self) -> str:
        """Of the result."""
        return "C" if self._PARTS[-1] == "x" else "K"

    def _is_per_channel(self, extra: Any) -> bool:
        """Whether an extra operand has one value for each channel of the result."""
        geometry, axis = self._geometry, self._channel_axis
        by_group = geometry.groups, geometry.channels if axis == "C" else geometry.filters
        return getattr(extra, "shape", None) in ((self._out.shape[self._layouts[2].index(axis)],), by_group)

    def _check_extras(self) -> None:
        shape, layout, axis = self._out.shape_at({}), self._layouts[2], self._channel_axis
        for i, extra in enumerate(self._extras):
            if isinstance(extra, TensorType) and not self._is_per_channel(extra):
                if len(extra.shape) == 1 and extra.shape != (1,):
                    channels = shape[layout.index(axis)]
                    raise OperandError(f"d{i} has {extra.shape[0]} values, but axis {axis} has {channels} channels.")
                check_broadcast(extra, shape, f"d{i}", f"the {layout} result's")

    def _against_output(self, extra: np.ndarray) -> np.ndarray:
        if not self._is_per_channel(extra):
            return extra
        kept = f"G{self._channel_axis}"[-extra.ndim :]
        return extra.reshape(
            [int(n) if x in kept else 1 for x, n in zip(self._layouts[2], self._out.shape, strict=True)]
        )

    def _left_to_run_time(self, letters: str) -> Self:
        """The op that serves all sizes of these axes."""
        from_outputs = self._PARTS[-1] == "x"
        sizes = RunTimeSizes(left_open(self._geometry, letters, from_outputs), from_outputs)
        if not sizes.geometry.run_time_axes:
            return self
        if any(type(x) is not Operand for x in (self._a, self._b)):
            raise OperandError("a convolution with quantised operands has fixed sizes. Leave dynamic out.")
        promises = sizes.promises

        def opened(x: Any, name: str, which: int) -> Any:
            full, names = (self._a.tensor, self._b.tensor, self._out)[which], sizes.names(self._PARTS[which] == "y")
            if not isinstance(x, TensorType) or (which == 2 and self._is_per_channel(x)):
                return x
            tensor, strides = loosened(x, name, lengths_of(x, full, self._layouts[which], names))
            promises.extend(strides)
            return tensor

        a, b = (
            replace(x, inputs=tuple(opened(y, f"{name}{i or ''}", which) for i, y in enumerate(x.inputs)))
            for which, (x, name) in enumerate(zip((self._a, self._b), self._NAMES, strict=True))
        )
        extras = tuple(opened(x, f"d{i}", 2) for i, x in enumerate(self._extras))
        op = replace(self, _a=a, _b=b, _extras=extras, _out=opened(self._out, "out", 2), _geometry=sizes.geometry)
        return replace(op, _promises=checked_promises(promises, op._signature.symbols))

    def _generalizations(self) -> Iterator[tuple[Self, int]]:
        tensors = [p.tensor for p in self._signature.tensors]
        # An operand may be repacked with more channels, and must then still be within the limit for run-time sizes.
        has_room = all(0 < x.span_at({}) * x.dtype.size <= 2**30 for x in tensors)
        if has_room and type(self._a) is type(self._b) is Operand:
            for letters, patience in _PATIENCE.items():
                own = "".join(x for x in letters if x.upper() in self._geometry.layout)
                yield self._left_to_run_time(own), patience


@dataclass(frozen=True, repr=False)
class Conv(_Convolution):
    """`epilogue(x * w, *extras)`. As in torch and CK, the filter is not flipped."""

    _NAMES, _PARTS = ("x", "w"), "xwy"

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
        dynamic: str = "",
    ) -> Self:
        """The op that `ck.conv` runs for these arguments.

        `dynamic` names the axes whose sizes are left to run time: any of "n", "d", "h" and "w".
        """
        x, w = describe_operand(x, "x"), describe_operand(w, "w")
        geometry = describe_geometry(layout, x.shape, w.shape, stride, padding, dilation, groups)
        shape = geometry.output_shape
        order = _channels_like(x, layout, geometry.output_layout)
        op = cls(*common_fields(x, w, extras, epilogue, shape, out, out_dtype, accumulate, order), geometry)
        op._check_extras()
        return op._left_to_run_time(dynamic)

    @property
    def _summed_axes(self) -> list[int]:
        return _positions("ZYXC", self._geometry.weight_layout)

    def _product(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return conv_reference.forward(self._geometry, a, b)

    def _terms(self, a_shape: Sequence[int]) -> int:
        return self._geometry.channels * math.prod(window.taps for window in self._geometry.windows)


@dataclass(frozen=True, repr=False)
class ConvBackwardData(_Convolution):
    """`epilogue(dx, *extras)`, where dx is the gradient of a convolution with respect to its input."""

    _NAMES, _PARTS = ("dy", "w"), "ywx"

    @classmethod
    def like(
        cls,
        dy: Any,
        w: Any,
        *extras: Any,
        input_shape: Sequence[int],
        layout: str,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int | None = None,
        epilogue: Epilogue = None,
        out: Any = None,
        out_dtype: Any = None,
        dynamic: str = "",
    ) -> Self:
        """The op that `ck.conv_backward_data` runs for these arguments.

        With `dynamic`, the input's size follows from dy's, and has the same remainder by the stride as `input_shape`.
        """
        dy, w = describe_operand(dy, "dy"), describe_operand(w, "w")
        geometry = describe_geometry(layout, input_shape, w.shape, stride, padding, dilation, groups)
        _check_gradient(dy, geometry)
        shape, order = list(map(int, input_shape)), _channels_like(dy, geometry.output_layout, layout)
        op = cls(*common_fields(dy, w, extras, epilogue, shape, out, out_dtype, False, order), geometry)
        op._check_extras()
        return op._left_to_run_time(dynamic)

    @property
    def _in_place(self) -> frozenset[str]:
        """None, since one launch may fill the result before others read the extra operands."""
        return frozenset()

    @property
    def _summed_axes(self) -> list[int]:
        return _positions("ZYXK", self._geometry.weight_layout)

    def _product(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return conv_reference.backward_data(self._geometry, a, b)

    def _terms(self, a_shape: Sequence[int]) -> int:
        return self._geometry.filters * math.prod(window.taps for window in self._geometry.windows)


@dataclass(frozen=True, repr=False)
class ConvBackwardWeight(_Convolution):
    """The gradient of a convolution with respect to its weight."""

    _NAMES, _PARTS = ("x", "dy"), "xyw"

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
        dynamic: str = "",
    ) -> Self:
        """The op that `ck.conv_backward_weight` runs for these arguments."""
        x, dy = describe_operand(x, "x"), describe_operand(dy, "dy")
        geometry = describe_geometry(layout, x.shape, weight_shape, stride, padding, dilation, groups)
        _check_gradient(dy, geometry)
        shape, order = list(map(int, weight_shape)), _channels_like(x, layout, geometry.weight_layout)
        op = cls(*common_fields(x, dy, (), None, shape, out, out_dtype, accumulate, order), geometry)
        return op._left_to_run_time(dynamic)

    @property
    def _summed_axes(self) -> list[int]:
        return _positions("DHWN", self._geometry.output_layout)

    def _product(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return conv_reference.backward_weight(self._geometry, a, b)

    def _terms(self, a_shape: Sequence[int]) -> int:
        geometry = self._geometry.like(a_shape, self._geometry.layout)
        return geometry.batch * math.prod(window.outputs for window in geometry.windows)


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
