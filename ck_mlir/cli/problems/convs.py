"""Convolutions in CK's terms: their arguments and layouts, and the problems that they state."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import ck_mlir as ck
from ck_mlir.cli.parsing.positionals import Values, integer, per_dim
from ck_mlir.cli.problems.problem import NamedTensor, Problem, packed
from ck_mlir.dtypes import DType
from ck_mlir.ops.base import Op
from ck_mlir.ops.conv_geometry import LAYOUTS, describe_geometry
from ck_mlir.signature import TensorType
from ck_mlir.targets import Target


class ConvLayout(NamedTuple):
    """Each tensor's axes in memory, slowest first. S stands for the image's axes, and F for the filter's."""

    input: str
    weight: str
    output: str

    def spelled(self, ndim: int) -> ConvLayout:
        return ConvLayout(*(axes.replace("S", "DHW"[-ndim:]).replace("F", "ZYX"[-ndim:]) for axes in self))

    def __str__(self) -> str:
        return "_".join(self.spelled(2))


GROUP_FIRST = ConvLayout("GNSC", "GKFC", "GNSK")
CHANNELS_LAST = ConvLayout("NSGC", "GKFC", "NSGK")
CHANNELS_FIRST = ConvLayout("NGCS", "GKFC", "NGKS")
DESCRIPTOR = ConvLayout("GNCS", "GKCF", "GNKS")  # the order in which CK prints lengths, whatever the layout

UNGROUPED = (
    integer("N", "images in the batch"),
    integer("K", "output channels per group"),
    integer("C", "input channels per group"),
    per_dim(integer("filter", "the filter's size", least=1)),
    per_dim(integer("input", "the image's size")),
    per_dim(integer("stride", "the step between windows", least=1)),
    per_dim(integer("dilation", "the step between taps", least=1)),
    per_dim(integer("left_pad", "zeros before the image")),
    per_dim(integer("right_pad", "zeros after the image")),
)
CONV = (integer("ndim", "spatial axes: 1, 2 or 3", 1, 3), integer("G", "groups", least=1), *UNGROUPED)


class _Shapes:
    """The three tensors of a convolution, and what the library is told about its windows."""

    def __init__(self, values: Values) -> None:
        ndim = len(values["filter"])
        self._memory, self._shown = values["layout"].spelled(ndim), DESCRIPTOR.spelled(ndim)
        # The library takes any strides, so a layout that it has no name for is a view of one that it has.
        name = self._memory.input if self._memory.input in LAYOUTS else GROUP_FIRST.spelled(ndim).input
        self._axes = ConvLayout(*LAYOUTS[name])
        padding = list(zip(values["left_pad"], values["right_pad"], strict=True))
        self.windows = {"layout": name, "stride": values["stride"], "padding": padding, "dilation": values["dilation"]}

        self._sizes = {axis: values[axis] for axis in "GNKC"}
        self._sizes |= zip("DHW"[-ndim:] + "ZYX"[-ndim:], values["input"] + values["filter"], strict=True)
        x, w = ([self._sizes[axis] for axis in axes] for axes in self._axes[:2])
        geometry = describe_geometry(x_shape=x, w_shape=w, **self.windows, groups=None)
        self._outputs = {window.axis: window.outputs for window in geometry.windows}
        self._flop = 2 * math.prod((self._sizes | self._outputs).values())

    def tensor(self, role: str, dtype: DType, name: str = "") -> NamedTensor:
        axes, memory, shown = (getattr(layout, role) for layout in (self._axes, self._memory, self._shown))
        sizes = self._sizes | self._outputs if role == "output" else self._sizes
        return NamedTensor(name or role, packed(dtype, sizes, axes, memory), [axes.index(axis) for axis in shown])

    def problem(self, op: Op, *tensors: NamedTensor) -> Problem:
        return Problem(op, tensors[:-1], tensors[-1], self._flop, sum(x.nbytes for x in tensors))


@dataclass(frozen=True)
class ForwardBuilder:
    """Builds a problem from a command line's values. An epilogue takes a bias, and perhaps a residual."""

    epilogue: Callable[..., Any] | None = None
    has_residual: bool = False
    accumulate: bool = False

    def __call__(self, values: Values, target: Target) -> Problem:
        shapes, types = _Shapes(values), values["dtype"]
        x, w, y = map(shapes.tensor, ("input", "weight", "output"), types.on(target))
        bias = NamedTensor("bias", TensorType(y.type.dtype, (values["G"], values["K"]), (values["K"], 1)))
        extras = [bias] if self.epilogue else []
        if self.has_residual:
            extras.append(shapes.tensor("output", y.type.dtype, "residual"))
        operands = (*types.operands(x, w, target), *(extra.type for extra in extras))
        op = ck.Conv.like(*operands, **shapes.windows, epilogue=self.epilogue, out=y.type, accumulate=self.accumulate)
        return shapes.problem(op, x, w, *extras, y)


def backward_data(values: Values, target: Target) -> Problem:
    shapes, types = _Shapes(values), values["dtype"]
    dy, w, dx = map(shapes.tensor, ("output", "weight", "input"), types.on(target))
    operands, shape = types.operands(dy, w, target), dx.type.shape_at({})
    op = ck.ConvBackwardData.like(*operands, input_shape=shape, **shapes.windows, out=dx.type)
    return shapes.problem(op, dy, w, dx)


def backward_weight(values: Values, target: Target) -> Problem:
    shapes, types = _Shapes(values), values["dtype"]
    x, dy, dw = map(shapes.tensor, ("input", "output", "weight"), types.on(target))
    operands, shape = types.operands(x, dy, target), dw.type.shape_at({})
    op = ck.ConvBackwardWeight.like(*operands, weight_shape=shape, **shapes.windows, out=dw.type)
    return shapes.problem(op, x, dy, dw)
