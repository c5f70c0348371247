"""Scalar functions that IREE lacks or gets wrong on a target, spelled out in those that it gets right.

Its software fp8 conversions lose values next to the subnormals, it rounds f64 twice on the way to 16
bits, its `pow` gives NaN for 0 ** 0 and most infinities, and its CPU kernels link to no f64 `tanh` or `erf`.
On GPUs it swaps `maximumf` and `minimumf` for the ops that drop NaN.
"""

from __future__ import annotations

import itertools
import math

import ml_dtypes
import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith

from ck_mlir import dtypes, mlir
from ck_mlir.dtypes import DType
from ck_mlir.mlir import Operation, Type
from ck_mlir.pipelines.iree import build
from ck_mlir.pipelines.iree.build import Scalar
from ck_mlir.targets import Target

_FP8 = {dtype.name: dtype for dtype in dtypes.ALL if dtype.is_fp8}
_F32_FRACTION, _F32_BIAS, _F32_INFINITY = 23, 127, 0x7F800000


def expand(module: ir.Module, target: Target) -> None:
    for op in build.body_of(mlir.only_function(module)).operations:
        if op.operation.name == "linalg.generic" and len(op.inputs) == 2 and not build.is_elementwise(op):
            _shield_unary_ops(op)
    for op in list(build.nested(module.operation)):
        if op.operation.name.startswith(("arith.", "math.")) and isinstance(op.results[0].type, ir.FloatType):
            with ir.InsertionPoint(op):
                replacement = _replacement(op, target)
            if replacement:
                op.result.replace_all_uses_with(replacement.value)
                op.erase()


def _shield_unary_ops(reduction: Operation) -> None:
    """In a sum of products IREE takes any op of one operand for a signed extension. An identity of two stops that."""
    for op, after in itertools.pairwise(list(build.body_of(reduction).operations)):
        if len(op.operands) != 1 or len(op.results) != 1 or str(op.result.type) in (*_FP8, "i1"):
            continue
        if op.operation.name in ("arith.extf", "arith.extsi") and isinstance(op.operands[0], ir.BlockArgument):
            continue
        x, uses = Scalar(op.result), build.users(op.result)
        with ir.InsertionPoint(after):
            same = x.apply("math.copysign", x) if isinstance(op.result.type, ir.FloatType) else (x & 1) | (x & -2)
        for user, operand in uses:
            user.operands[operand] = same.value


def _replacement(op: Operation, target: Target) -> Scalar | None:
    name, result, operands = op.operation.name, op.result.type, list(map(Scalar, op.operands))
    if name == "arith.truncf" and (operands[0].value.type.width, result.width) == (64, 16):
        return _resize(_round_to_odd(*operands), result)
    if name in ("arith.extf", "arith.truncf"):
        (x,) = operands
        narrow = _FP8.get(str(x.value.type if name == "arith.extf" else result))
        if narrow is None or (target.is_amd and narrow in target.fp8):
            return None
        fp8 = _Fp8(narrow)
        return _resize(fp8.decode(x), result) if name == "arith.extf" else fp8.encode(_resize(x, ir.F32Type.get()))
    if name in ("arith.maximumf", "arith.minimumf") and target.family != "cpu":
        x, y = op.operands
        extreme = (arith.maxnumf if name == "arith.maximumf" else arith.minnumf)(x, y)
        return Scalar(arith.select(arith.cmpf(arith.CmpFPredicate.UNO, x, y), arith.addf(x, y), extreme))
    if name == "math.powf" and not target.is_amd:
        return _resize(_power(*(_resize(x, ir.F64Type.get()) for x in operands)), result)
    if name in ("math.tanh", "math.erf") and target.family == "cpu" and result.width == 64:
        return (_tanh if name == "math.tanh" else _erf)(*operands)
    return None


def _resize(x: Scalar, result: Type) -> Scalar:
    if x.value.type == result:
        return x
    return x.cast("arith.extf" if result.width > x.value.type.width else "arith.truncf", result)


def _round_to_odd(x: Scalar) -> Scalar:
    """An f64 as an f32 whose last bit is set if it is inexact, so that rounding it again is rounding once."""
    nearest = _resize(x, ir.F32Type.get())
    back, bits = _resize(nearest, x.value.type), nearest.cast("arith.bitcast", mlir.integer(32))
    toward_zero = (back.apply("math.absf") > x.apply("math.absf")).select(bits - 1, bits)
    return back.compare("ONE", x).select(toward_zero | 1, bits).cast("arith.bitcast", nearest.value.type)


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


def _power(x: Scalar, y: Scalar) -> Scalar:
    """C's `pow` in f64, to about |y log x| units in the last place."""

    def is_whole(number: Scalar) -> Scalar:
        return number.apply("math.floor").equals(number)

    base = x.apply("math.absf")
    size = base.equals(1).select(base, (y * base.apply("math.log")).apply("math.exp"))
    whole = is_whole(y).select(is_whole(y * 0.5).select(size, size.apply("math.copysign", x)), size)
    is_real = is_whole(y) | x.compare("UGE", 0) | base.equals(math.inf)
    return y.equals(0).select(x.constant(1), is_real.select(whole, math.nan))


def _tanh(x: Scalar) -> Scalar:
    doubled = x.apply("math.absf").apply("arith.minimumf", 20) * 2  # beyond that, it rounds to 1
    grown = doubled.apply("math.exp")
    # Kahan's expm1: dividing by the logarithm cancels the rounding error of `grown`.
    expm1 = grown.equals(1).select(doubled, (grown - 1) * doubled / grown.apply("math.log"))
    return (expm1 / (expm1 + 2)).apply("math.copysign", x)


def _erf(x: Scalar) -> Scalar:
    """`2 / sqrt(pi) * x * exp(-x^2) * sum((2 x^2)^n / (2n + 1)!!)`, whose terms do not cancel."""
    size = x.apply("math.absf").apply("arith.minimumf", 6)  # beyond that, it rounds to 1
    square, series = size * size, x.constant(0)
    for n in reversed(range(100)):
        series = series * square + 2**n / math.prod(range(1, 2 * n + 2, 2))
    value = size * series * square.apply("arith.negf").apply("math.exp") * (2 / math.sqrt(math.pi))
    return size.equals(6).select(x.constant(1), value.apply("arith.minimumf", 1)).apply("math.copysign", x)
