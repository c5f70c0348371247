"""A quantised operand's value. The product with its scale may be reassociated, which lets that leave the sum."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler.dialects import arith, tensor

from ck_mlir import mlir
from ck_mlir.dialects import scalar, tensors
from ck_mlir.dialects.positions import number
from ck_mlir.dtypes import DType, f32, fp4
from ck_mlir.mlir import Value
from ck_mlir.ops.operands import element_type
from ck_mlir.ops.quantized import WHOLE, Quantized, Spread


def dequantized(operand: Quantized, values: Sequence[Value]) -> Value:
    dtypes, stored = list(map(element_type, operand.inputs)), tensors.sizes(values[0])
    shape = list(operand.spreads[0].unpacked(stored, dtypes[0]))

    def element(*at: Value) -> Value:
        value, *others = (_value_at(*x, at) for x in zip(values, operand.spreads, dtypes, strict=True))
        if operand.zero:
            value = arith.subf(value, mlir.constant(operand.zero, value.type))
        if len(others) == 2:
            value = arith.subf(value, others[1])
            if dtypes[2].is_float:  # as in numpy, an integer less a float is of that float's type
                value = scalar.convert(scalar.convert(value, f32 if dtypes[0].is_float else dtypes[2]), f32)
        if not others:
            return value
        return mlir.create(
            "arith.mulf", value.type, value, others[0], fastmath=mlir.attribute("#arith.fastmath<reassoc>")
        )

    return tensors.generated(shape, f32, element)


def _value_at(source: Value, spread: Spread, dtype: DType, at: Sequence[Value]) -> Value:
    """The one of an input's numbers that serves a position of the operand, as an f32."""
    if not hasattr(source.type, "shape"):
        return source
    own = zip(at[len(at) - len(spread.blocks) :], spread.blocks, strict=True)
    places = [number(0) if block == WHOLE else x if block == 1 else arith.divui(x, number(block)) for x, block in own]
    if (packing := spread.packing) is None:
        return scalar.convert(tensor.extract(source, places), f32, dtype)
    count = dtype.bits // 4
    place = arith.remui(places[packing.axis], number(count))
    places[packing.axis] = arith.divui(places[packing.axis], number(count))
    if packing.interleaved:
        place = arith.addi(arith.divui(place, number(2)), arith.muli(arith.remui(place, number(2)), number(count // 2)))
    word = tensor.extract(source, places)
    bits = arith.trunci(mlir.integer(4), arith.shrui(word, arith.index_cast(word.type, arith.muli(place, number(4)))))
    if packing.format == "fp4":
        return arith.extf(mlir.element(f32), arith.bitcast(mlir.element(fp4), bits))
    return (arith.sitofp if packing.format == "int4" else arith.uitofp)(mlir.element(f32), bits)
