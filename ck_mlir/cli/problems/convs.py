"""Convolutions in CK's terms: their arguments and layouts, and the problems that they state."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

import ck_mlir as ck
from ck_mlir.cli.parsing.positionals import Values, integer, per_dim
from ck_mlir.cli.problems.problem import NamedTensor, Problem, dense, element_type, fused_problem, packed
from ck_mlir.dtypes import DType
from ck_mlir.ops.base import Op
from ck_mlir.ops.conv_geometry import LAYOUTS, describe_geometry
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
ALL_CHANNELS_FIRST = ConvLayout("NGCS", "GKCF", "NGKS")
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


class Extra(NamedTuple):
    """A tensor of the epilogue. Unless it is per channel, it is laid out as the result is."""

    name: str
    is_per_channel: bool


BIAS, RESIDUAL = Extra("bias", True), Extra("residual", False)
_ROLES = "input", "weight", "output"


class Shapes:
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
        order = [axes.index(axis) for axis in shown if axis in axes]
        return NamedTensor(name or role, packed(dtype, sizes, axes, memory), order)

    def extra(self, extra: Extra, role: str, dtype: DType) -> NamedTensor:
        """For the epilogue whose result has that role."""
        if not extra.is_per_channel:
            return self.tensor(role, dtype, extra.name)
        axes = [x for x in ("G", "K" if role == "output" else "C") if x in self._axes.weight]
        return dense(extra.name, dtype, [self._sizes[axis] for axis in axes])

    def problem(self, op: Op, *tensors: NamedTensor) -> Problem:
        return Problem(op, tensors[:-1], tensors[-1], self._flop, sum(x.nbytes for x in tensors))


@dataclass(frozen=True)
class ForwardBuilder:
    """Builds a problem from a command line's values. The epilogue takes the extras, and then the scalars."""

    epilogue: Callable[..., Any] | None = None
    extras: Sequence[Extra] = ()
    accumulate: bool = False
    scalars: Sequence[str] = ()  # their names among the values
    names: tuple[str, str, str] = _ROLES

    def __call__(self, values: Values, target: Target) -> Problem:
        shapes, types, scalars = Shapes(values), values["dtype"], [values[name] for name in self.scalars]
        x, w, y = map(shapes.tensor, _ROLES, types.on(target), self.names)
        extras = [shapes.extra(extra, "output", element_type(types.d or types.out, target)) for extra in self.extras]
        operands = (*types.operands(x, w, target), *(extra.type for extra in extras), *scalars)
        op = ck.Conv.like(*operands, **shapes.windows, epilogue=self.epilogue, out=y.type, accumulate=self.accumulate)
        return replace(shapes.problem(op, x, w, *extras, y), arguments=(x, w, *extras, *scalars))


def forward_of_sums(values: Values, target: Target) -> Problem:
    """Each operand is the sum of two tensors, which CK calls multiple A and B."""
    shapes = Shapes(values)
    x, w, y = map(shapes.tensor, _ROLES, values["dtype"].on(target))
    operands = (ck.elementwise(operator.add, tensor.type, tensor.type) for tensor in (x, w))
    op = ck.Conv.like(*operands, **shapes.windows, out=y.type)
    return shapes.problem(op, x, replace(x, name="in_bias"), w, replace(w, name="wei_bias"), y)


@dataclass(frozen=True)
class BackwardDataBuilder:
    """The same for the gradient of the input."""

    epilogue: Callable[..., Any] | None = None
    extras: Sequence[Extra] = ()

    def __call__(self, values: Values, target: Target) -> Problem:
        shapes, types = Shapes(values), values["dtype"]
        dy, w, dx = map(shapes.tensor, reversed(_ROLES), types.on(target))
        extras = [shapes.extra(extra, "input", dx.type.dtype) for extra in self.extras]
        operands, shape = (*types.operands(dy, w, target), *(x.type for x in extras)), dx.type.shape_at({})
        op = ck.ConvBackwardData.like(
            *operands, input_shape=shape, **shapes.windows, epilogue=self.epilogue, out=dx.type
        )
        return shapes.problem(op, dy, w, *extras, dx)


backward_data = BackwardDataBuilder()


def rearrange(values: Values, target: Target) -> Problem:
    """im2col, or col2im. The columns are a matrix for each group, and CK counts their bytes twice."""
    shapes, dtype = Shapes(values), values["dtype"].on(target)[0]
    to_columns, options = values["direction"] == "im2col", {**shapes.windows, "window": values["filter"]}
    image = shapes.tensor("input", dtype, "input" if to_columns else "output")
    spread = ck.Im2col.like(image.type, **options)._outputs[0].shape_at({})
    group = options["layout"].index("G")
    positions = spread[:group] + spread[group + 1 : -1]
    sizes = {"g": values["G"], "m": math.prod(positions), "k": spread[-1]}
    columns = NamedTensor("output" if to_columns else "input", packed(dtype, sizes, "gmk", "mgk" if group else "gmk"))

    def im2col(x: Any) -> list[Any]:
        return [np.moveaxis(ck.im2col(x, **options), group, 0).reshape(columns.lengths)]

    def col2im(x: Any) -> list[Any]:
        x = np.moveaxis(x.reshape(sizes["g"], *positions, sizes["k"]), 0, group)
        return [ck.col2im(x, input_shape=image.type.shape, **options)]

    problem = fused_problem(im2col, [image], [columns]) if to_columns else fused_problem(col2im, [columns], [image])
    return replace(problem, nbytes=2 * columns.nbytes)


def backward_weight(values: Values, target: Target, accumulate: bool = False) -> Problem:
    shapes, types = Shapes(values), values["dtype"]
    x, dy, dw = map(shapes.tensor, ("input", "output", "weight"), types.on(target))
    operands, shape = types.operands(x, dy, target), dw.type.shape_at({})
    op = ck.ConvBackwardWeight.like(*operands, weight_shape=shape, **shapes.windows, out=dw.type, accumulate=accumulate)
    return shapes.problem(op, x, dy, dw)
