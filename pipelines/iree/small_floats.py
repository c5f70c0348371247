"""Conversions to and from floats of 16 and 8 bits, where IREE's own are wrong.

Its software fp8 loses values next to the subnormals, it rounds f64 twice on the way to 16 bits, and it
computes bf16 in f32 without rounding where the program does.
"""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np
from iree.compiler import ir

from ck_mlir import dtypes, mlir
from ck_mlir.dtypes import DType
from ck_mlir.mlir import Type
from ck_mlir.pipelines.iree.scalar import Scalar
from ck_mlir.targets import Target

_FP8 = {dtype.name: dtype for dtype in dtypes.ALL if dtype.is_fp8}
_F32_FRACTION, _F32_BIAS, _F32_INFINITY = 23, 127, 0x7F800000


def convert(x: Scalar, result: Type, target: Target, is_stored: bool = False) -> Scalar:
    """Between any two float types. A result that `is_stored` at once cannot escape its rounding."""
    f32 = ir.F32Type.get()

    def in_software(kind: Type) -> _Fp8 | None:
        dtype = _FP8.get(str(kind))
        return _Fp8(dtype) if dtype and not (target.is_amd and dtype in target.fp8) else None

    if x.type == result:
        return x
    if str(x.type) in _DECODERS:
        x = _DECODERS[str(x.type)](x)
    if x.type.width < 32:
        x = fp8.decode(x) if (fp8 := in_software(x.type)) else resize(x, f32)
    if result.width >= 32:
        return resize(x, result)
    x = _round_to_odd(x) if (x.type.width, result.width) == (64, 16) else resize(x, f32)
    if isinstance(result, ir.BF16Type) and not is_stored:
        return _to_bf16(x)
    return fp8.encode(x) if (fp8 := in_software(result)) else resize(x, result)


def _from_e8m0(x: Scalar) -> Scalar:
    """IREE's own gives 0 for the least, which is 2^-127."""
    code = x.cast("arith.bitcast", mlir.integer(8)).cast("arith.extui", mlir.integer(32))
    is_extreme = code.equals(0) | code.equals(255)
    return (code << _F32_FRACTION | is_extreme.select(1 << 22, code.constant(0))).cast(
        "arith.bitcast", ir.F32Type.get()
    )


def _from_fp4(x: Scalar) -> Scalar:
    code = x.cast("arith.bitcast", mlir.integer(4)).cast("arith.extui", mlir.integer(32))
    magnitude = code & 7
    bits = (magnitude < 2).select(magnitude * 0x3F000000, (magnitude << 22) + 0x3F000000)
    return (bits | (code & 8) << 28).cast("arith.bitcast", ir.F32Type.get())


_DECODERS = {dtypes.e8m0.name: _from_e8m0, dtypes.fp4.name: _from_fp4}


def _to_bf16(x: Scalar) -> Scalar:
    bits = x.cast("arith.bitcast", mlir.integer(32))
    rounded = x.compare("UNO", x).select(0x7FC0, (bits + (bits >> 16 & 1) + 0x7FFF) >> 16)
    return rounded.cast("arith.trunci", mlir.integer(16)).cast("arith.bitcast", ir.BF16Type.get())


def resize(x: Scalar, result: Type) -> Scalar:
    """Between f32 and f64, or wherever else the target converts by itself."""
    return x.cast("arith.extf" if result.width > x.type.width else "arith.truncf", result)


def _round_to_odd(x: Scalar) -> Scalar:
    """An f64 as an f32 whose last bit is set if it is inexact, so that rounding it again is rounding once."""
    nearest = resize(x, ir.F32Type.get())
    back, bits = resize(nearest, x.type), nearest.cast("arith.bitcast", mlir.integer(32))
    toward_zero = (back.apply("math.absf") > x.apply("math.absf")).select(bits - 1, bits)
    return back.compare("ONE", x).select(toward_zero | 1, bits).cast("arith.bitcast", nearest.type)


class _Fp8:
    """Conversions to and from f32, on the bits. A code is the seven bits below the sign."""

    def __init__(self, dtype: DType) -> None:
        def code(number: float) -> int:
            return int(np.array(number).astype(dtype.numpy).view(np.uint8))

        info = ml_dtypes.finfo(dtype.numpy)
        self.dtype, self.fraction = dtype, int(info.nmant)
        self.dropped = _F32_FRACTION - self.fraction
        self.rebias = (_F32_BIAS - 1 + int(info.minexp)) << _F32_FRACTION
        self.step, self.least_normal = float(info.smallest_subnormal), float(info.smallest_normal)
        self.largest, self.infinity, self.nan = code(float(info.max)), code(math.inf), code(math.nan)
        self.has_negative_zero = self.nan != 0x80  # the FNUZ types spend it on their NaN

    def decode(self, x: Scalar) -> Scalar:
        f32, i32 = ir.F32Type.get(), mlir.integer(32)
        bits = x.cast("arith.bitcast", mlir.integer(8)).cast("arith.extui", i32)
        code = bits & 0x7F
        normal = ((code << self.dropped) + self.rebias).cast("arith.bitcast", f32)
        size = (code < 1 << self.fraction).select(code.cast("arith.sitofp", f32) * self.step, normal)
        size = (code > self.largest).select(size.constant(math.nan), size)
        if self.infinity != self.nan:
            size = code.equals(self.infinity).select(size.constant(math.inf), size)
        value = (bits > 0x7F).select(size.apply("arith.negf"), size)
        return value if self.has_negative_zero else bits.equals(self.nan).select(size.constant(math.nan), value)

    def encode(self, x: Scalar) -> Scalar:
        """Round to nearest even. Like `arith.truncf`, this does not saturate."""
        i32 = mlir.integer(32)
        bits, size = x.cast("arith.bitcast", i32), x.apply("math.absf")
        magnitude = bits & 0x7FFFFFFF
        tie_break = (magnitude >> self.dropped & 1) + (1 << self.dropped - 1) - 1
        normal = (magnitude - self.rebias + tie_break) >> self.dropped
        # Adding a number whose last place is one step rounds to whole steps, and leaves their count in its low bits.
        subnormal = (size + self.step * 2**_F32_FRACTION).cast("arith.bitcast", i32) & 0x7F
        code = (size < self.least_normal).select(subnormal, normal)
        code = (code > self.largest).select(code.constant(self.infinity), code)
        code = (magnitude > _F32_INFINITY).select(code.constant(self.nan), code)
        signed = code | (bits >> 24 & 0x80)
        if not self.has_negative_zero:
            signed = code.equals(0).select(code, signed)
        return signed.cast("arith.trunci", mlir.integer(8)).cast("arith.bitcast", mlir.element(self.dtype))
