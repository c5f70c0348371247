"""A copy that reorders a tensor's axes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ck_mlir.dtypes import f32, f64, i32
from ck_mlir.errors import OperandError
from ck_mlir.ops.base import Op
from ck_mlir.ops.operands import output_type, tensor_type
from ck_mlir.signature import Parameter, Role, Signature, TensorType
from ck_mlir.tracing import Function, trace


@dataclass(frozen=True, repr=False)
class Permute(Op):
    """`function(numpy.transpose(x, axes))`, in memory of its own."""

    _x: TensorType
    _axes: tuple[int, ...]
    _function: Function
    _out: TensorType

    @classmethod
    def like(
        cls,
        x: Any,
        axes: Sequence[int],
        function: Callable[[Any], Any] | None = None,
        *,
        out: Any = None,
        out_dtype: Any = None,
    ) -> Self:
        """The op that `ck.permute` runs for these arguments. Its kernel takes `x` alone."""
        source = tensor_type(x, "x")
        order = _checked_axes(axes, len(source.shape))
        result = output_type(out, out_dtype, source.dtype, [source.shape_at({})[axis] for axis in order])
        dtypes = source.dtype, result.dtype
        working = f64 if f64 in dtypes else f32 if any(dtype.is_float for dtype in dtypes) else i32
        return cls(source, order, trace(function, [source.dtype], working, "function"), result)

    @property
    def _signature(self) -> Signature:
        return Signature((Parameter("x", self._x), Parameter("out", self._out, Role.OUTPUT)))


def _checked_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    try:
        order = tuple(axis + rank * (axis < 0) for axis in map(operator.index, axes))
    except TypeError:
        order = None
    if order is None or sorted(order) != list(range(rank)):
        raise OperandError(
            f"axes={axes!r} must name each of x's {rank} axes once, as {tuple(reversed(range(rank)))} does."
        )
    return order
