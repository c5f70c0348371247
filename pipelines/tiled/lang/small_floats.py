"""Conversions between f32 and the floats of 8 bits or fewer, in hardware where the chip knows the format."""

from __future__ import annotations

import ml_dtypes
import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith

from ck_mlir import mlir
from ck_mlir.dtypes import DType, bf8_ocp, e8m0, f16, f32, fp4, fp8_ocp
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.lang import vectors

_EQUAL, _BELOW = arith.CmpIPredicate.eq, arith.CmpIPredicate.ult


def bits_of(number: float, dtype: DType) -> int:
    return int(np.array(number).astype(dtype.numpy).view(np.int8))


class _Format:
    def __init__(self, dtype: DType, length: int) -> None:
        info = ml_dtypes.finfo(dtype.numpy)
        self.mantissa, self.bias, self.least = info.nmant, 1 - info.minexp, float(info.smallest_subnormal)
        self.largest, self.is_fnuz = bits_of(float(info.max), dtype), dtype.name.endswith("FNUZ")
        self.bytes, self.words, self.floats = (
            vectors.of(length, x) for x in (*map(mlir.integer, (8, 32)), mlir.element(f32))
        )
        self.native = ir.VectorType.get([length], mlir.element(dtype))

    def word(self, number: int) -> Value:
        return mlir.constant(number, self.words)

    def real(self, number: float) -> Value:
        return mlir.constant(number, self.floats)


def decode(value: Value, dtype: DType, in_hardware: bool) -> Value:
    if dtype is e8m0:
        return _power_of_two(value)
    if dtype in (fp4, fp8_ocp, bf8_ocp) and not in_hardware:
        return arith.extf(vectors.of(vectors.length(value), mlir.element(f32)), _as_f16(value, dtype))
    form = _Format(dtype, vectors.length(value))
    if in_hardware:
        return arith.extf(form.floats, arith.bitcast(form.native, value))
    code = arith.extui(form.words, value)
    magnitude = arith.andi(code, form.word(0x7F))
    rebiased = arith.addi(magnitude, form.word((127 - form.bias) << form.mantissa))
    normal = arith.bitcast(form.floats, arith.shli(rebiased, form.word(23 - form.mantissa)))
    subnormal = arith.mulf(arith.uitofp(form.floats, magnitude), form.real(form.least))
    number = arith.select(arith.cmpi(_BELOW, magnitude, form.word(1 << form.mantissa)), subnormal, normal)
    number = arith.select(arith.cmpi(_EQUAL, code, magnitude), number, arith.negf(number))
    return arith.select(arith.cmpi(_EQUAL, code, form.word(0x80)), form.real(np.nan), number)


def _as_f16(value: Value, dtype: DType) -> Value:
    """The fields move to their places in an f16, subnormals included, and a product mends the exponent's bias."""
    info, count = ml_dtypes.finfo(dtype.numpy), vectors.length(value)
    halves, floats = vectors.of(count, mlir.integer(16)), vectors.of(count, mlir.element(f16))
    bits = arith.shli(vectors.resized(value, halves), mlir.constant(16 - dtype.bits, halves))
    if dtype is bf8_ocp:
        return arith.bitcast(floats, bits)
    spare = 5 - info.nexp  # bits of the exponent
    bits = arith.andi(
        arith.shrsi(bits, mlir.constant(spare, halves)), mlir.constant((0x7FFF >> spare) - 0x8000, halves)
    )
    if dtype is fp8_ocp:  # only NaN carries into the exponent's top bit
        bits = arith.ori(bits, arith.andi(arith.addi(bits, mlir.constant(0x80, halves)), mlir.constant(0x4000, halves)))
    return arith.mulf(arith.bitcast(floats, bits), mlir.constant(2.0 ** (14 + info.minexp), floats))


def _power_of_two(value: Value) -> Value:
    """The top bit of the fraction turns 0 into the subnormal 2^-127, and infinity into NaN."""
    words, floats = (vectors.of(vectors.length(value), x) for x in (mlir.integer(32), mlir.element(f32)))
    bits = arith.shli(arith.extui(words, value), mlir.constant(23, words))
    is_nan = arith.cmpi(_EQUAL, value, mlir.constant(-1, value.type))
    bits = arith.select(is_nan, mlir.constant(0x7FC00000, words), arith.maxui(bits, mlir.constant(1 << 22, words)))
    return arith.bitcast(floats, bits)


def encode(value: Value, dtype: DType, in_hardware: bool) -> Value:
    """Round to nearest even. What is too large becomes infinity, or NaN in a format that has none."""
    form = _Format(dtype, vectors.length(value))
    if in_hardware:
        return arith.bitcast(form.bytes, arith.truncf(form.native, value))
    bits, dropped = arith.bitcast(form.words, value), 23 - form.mantissa
    magnitude = arith.andi(bits, form.word(0x7FFFFFFF))
    odd = arith.andi(arith.shrui(magnitude, form.word(dropped)), form.word(1))
    rounded = arith.addi(arith.addi(magnitude, odd), form.word((1 << dropped - 1) - 1 - ((127 - form.bias) << 23)))
    # Adding 2^23 least steps leaves the count of steps, rounded, in the low bits.
    counted = arith.addf(arith.bitcast(form.floats, magnitude), form.real(form.least * 2**23))
    subnormal = arith.andi(arith.bitcast(form.words, counted), form.word(0xFF))
    is_subnormal = arith.cmpi(_BELOW, magnitude, form.word((128 - form.bias) << 23))
    code = arith.select(is_subnormal, subnormal, arith.shrui(rounded, form.word(dropped)))
    code = arith.minui(code, form.word(form.largest + 1))
    signed = arith.ori(code, arith.andi(arith.shrui(bits, form.word(24)), form.word(0x80)))
    if form.is_fnuz:
        signed = arith.select(arith.cmpi(_EQUAL, code, form.word(0)), code, signed)
    is_nan = arith.cmpi(_BELOW, form.word(0x7F800000), magnitude)
    return arith.trunci(form.bytes, arith.select(is_nan, form.word(0x80 if form.is_fnuz else 0x7F), signed))
