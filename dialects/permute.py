"""Permute: one generic, whose input is indexed in another order than its output."""

from __future__ import annotations

from collections.abc import Sequence

from ck_mlir.dialects import scalar, tensors
from ck_mlir.dialects.tensors import Indexed
from ck_mlir.mlir import Value
from ck_mlir.ops.permute import Permute


def permute(op: Permute, arguments: Sequence[Value]) -> list[Value]:
    x, out = arguments
    loops = [f"i{axis}" for axis in range(len(op._axes))]

    def body(element: Value, _: Value) -> Value:
        return scalar.convert(scalar.call(op._function, [element]), op._out.dtype)

    return [tensors.generic([Indexed(x, loops)], Indexed(out, [loops[axis] for axis in op._axes]), body)]
