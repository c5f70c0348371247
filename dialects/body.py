"""The three steps of every product: prepare A and B, multiply them, and apply the epilogue."""

from __future__ import annotations

from collections.abc import Sequence

from ck_mlir import mlir
from ck_mlir.dialects import scalar, tensors
from ck_mlir.dialects.quantized import dequantized
from ck_mlir.dialects.tensors import Indexed
from ck_mlir.dtypes import DType
from ck_mlir.mlir import Value
from ck_mlir.ops.base import Product
from ck_mlir.ops.labels import Labels, broadcast_labels
from ck_mlir.ops.operands import Operand
from ck_mlir.ops.quantized import Quantized
from ck_mlir.signature import TensorType


class Body:
    """A function's arguments, sorted by their part in the op. It is made inside the function."""

    def __init__(self, op: Product, arguments: Sequence[Value]) -> None:
        self.op = op
        remaining = iter(arguments)
        self.factors = [prologue(x, [next(remaining) for _ in x.inputs]) for x in op._factors]
        self.a, self.b = self.factors[:2]
        self.extras = [next(remaining) for _ in op._extras]
        self.out, *self.more_outputs = remaining

    def multiply(self, a: Indexed, b: Indexed, shape: Sequence[int | Value], loops: Sequence[str]) -> Value:
        return multiply(a, b, shape, loops, self.op._accumulator)

    def epilogue(self, product: Value, extras: Sequence[Indexed], loops: Labels, into: Value) -> Value:
        """The epilogue's value, rounded once to the type of `into`."""

        def body(*elements: Value) -> Value:
            value = scalar.convert(scalar.call(self.op._epilogue, elements[:-1]), mlir.dtype_of(into.type))
            return scalar.apply("add", elements[-1], value) if self.op._accumulate else value

        return tensors.generic([Indexed(product, loops), *extras], Indexed(into, loops), body)

    def broadcast_extras(self, loops: Labels) -> list[Indexed]:
        return _broadcast(self.extras, self.op._extras, self.op._out, loops)


def multiply(a: Indexed, b: Indexed, shape: Sequence[int | Value], loops: Sequence[str], accumulator: DType) -> Value:
    def multiply_add(x: Value, y: Value, total: Value) -> Value:
        product = scalar.apply("multiply", *(scalar.widen(value, accumulator) for value in (x, y)))
        return scalar.apply("add", total, product)

    zeros = tensors.filled(tensors.empty(shape, accumulator), 0)
    return tensors.generic([a, b], Indexed(zeros, loops), multiply_add)


def _broadcast(values: Sequence[Value], types: Sequence[object], full: TensorType, loops: Labels) -> list[Indexed]:
    shapes = [x.shape if isinstance(x, TensorType) else () for x in types]
    return [Indexed(x, broadcast_labels(shape, full.shape, loops)) for x, shape in zip(values, shapes, strict=True)]


def prologue(operand: Operand, values: Sequence[Value]) -> Value:
    if isinstance(operand, Quantized):
        return dequantized(operand, values)
    if (function := operand.function) is None:
        return values[0]
    loops = tuple(f"i{axis}" for axis in range(len(operand.tensor.shape)))
    return tensors.generic(
        _broadcast(values, operand.inputs, operand.tensor, loops),
        Indexed(tensors.empty(tensors.sizes(values[0]), operand.dtype), loops),
        lambda *elements: scalar.convert(scalar.call(function, elements[:-1]), operand.dtype),
    )
