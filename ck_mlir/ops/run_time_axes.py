"""Leaving some axes of a formula's tensors to run time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ck_mlir.errors import OperandError
from ck_mlir.signature import Extent, Parameter, TensorType
from ck_mlir.tracing import as_axis
from ck_mlir.tracing.steps import RunTimeLength, Shape

Origin = tuple[int, int]  # an argument, and one of its axes

# How many calls get kernels of their own if they differ in one leading axis, in several, in the row, or in all.
_PATIENCE, _PATIENCE_WITH_SEVERAL, _PATIENCE_WITH_ROWS, _PATIENCE_WITH_ALL = 2, 8, 16, 32


def chosen(dynamic: Any, inputs: Sequence[Parameter]) -> list[Origin]:
    """The axes that `dynamic=` names."""
    number, first = next((i, p) for i, p in enumerate(inputs) if isinstance(p.type, TensorType))
    if isinstance(dynamic, str) and dynamic:
        raise OperandError(
            f"dynamic={dynamic!r} must list axes of {first.name} by number, as dynamic=0 does its first."
        )
    axes = dynamic if isinstance(dynamic, list | tuple | str) else [dynamic]
    return sorted({(number, as_axis(axis, first.tensor.shape, "dynamic")) for axis in axes})


def candidates(shape: Sequence[int]) -> list[tuple[tuple[int, ...], int]]:
    """The sets of axes that eager calls may come to leave to run time, each with how many kernels come first.

    The last axis is usually the row, and a kernel is faster if it knows that length. An axis of 0 or 1 changes the
    trace, by broadcasting, and so is never among them.
    """
    long = [axis for axis, n in enumerate(shape) if n > 1 and 0 not in shape]
    leading = [axis for axis in long if axis < len(shape) - 1 or len(shape) == 1]
    patience = {tuple(long): _PATIENCE_WITH_ALL}
    patience |= {(axis,): _PATIENCE_WITH_ROWS for axis in long}
    patience[tuple(leading)] = _PATIENCE_WITH_SEVERAL
    patience |= {(axis,): _PATIENCE for axis in leading}
    return sorted(((axes, calls) for axes, calls in patience.items() if axes), key=lambda x: x[1])


def tied(axes: Sequence[Origin], ties: Sequence[set[Origin]]) -> dict[Origin, str]:
    """A name for each of the axes, which it shares with all that must be as long."""
    names: dict[Origin, str] = {}
    for axis in axes:
        group = {axis}
        while more := {x for tie in ties if tie & group for x in tie} - group:
            group |= more
        names = dict.fromkeys(group, f"size{axis[1]}") | names
    return names


def loosened(parameter: Parameter, shape: Shape) -> TensorType:
    """Its type with the run-time lengths of `shape`. A stride stays fixed unless it steps over one of those."""
    tensor = parameter.tensor
    lengths, strides = tensor.shape_at({}), tensor.strides_at({})
    loose = [axis for axis, n in enumerate(shape) if isinstance(n, RunTimeLength)]

    def length(n: int | RunTimeLength) -> Extent:
        if isinstance(n, RunTimeLength) and (n.factor, len(n.names)) != (1, 1):
            raise OperandError(
                f"{parameter.name} would have shape {shape}, and a kernel's lengths cannot be products of run-time "
                "sizes. Reshape the result outside the function."
            )
        return n if isinstance(n, int) else n.names[0]

    def stride(axis: int) -> Extent:
        if shape[axis] == 1:
            return 1
        steps_over = any(other != axis and 0 < strides[other] <= strides[axis] for other in loose)
        return f"{parameter.name}_stride{axis}" if steps_over or lengths[axis] <= 1 else strides[axis]

    if not loose:
        return tensor
    extents = tuple(int(n) if isinstance(n, int) else length(n) for n in shape)
    return TensorType(tensor.dtype, extents, tuple(map(stride, range(len(shape)))), tensor.offset)
