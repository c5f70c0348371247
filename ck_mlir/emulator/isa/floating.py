"""Vector floating-point arithmetic. A function may return more precision; writing rounds it."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from ck_mlir.emulator.isa.numerics import Array, flush_subnormals, fma
from ck_mlir.emulator.isa.operands import bits_of
from ck_mlir.emulator.isa.valu import define

_ALL = "f16 f32 f64"
_NARROW = "f16 f32"


def _ordered(pick: Callable[[Array, Array], Array], zeros: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    """A minimum or maximum, of any number of values, in which -0 is less than +0."""

    def function(a: Array, *others: Array) -> Array:
        for b in others:
            a = np.where(a == b, zeros(bits_of(a), bits_of(b)).view(a.dtype), pick(a, b))
        return a

    return function


_min, _max = _ordered(np.fmin, operator.or_), _ordered(np.fmax, operator.and_)
_minimum, _maximum = _ordered(np.minimum, operator.or_), _ordered(np.maximum, operator.and_)  # These keep NaN.


def _median(a: Array, b: Array, c: Array) -> Array:
    any_nan = np.isnan(a) | np.isnan(b) | np.isnan(c)
    return np.where(any_nan, _min(a, b, c), _max(_min(a, b), _min(_max(a, b), c)))


def _mad(a: Array, b: Array, c: Array) -> Array:
    """Unlike an FMA, this rounds twice and never keeps subnormals."""
    a, b, c = map(flush_subnormals, (a, b, c))
    return flush_subnormals(flush_subnormals(a * b) + c)


def _transcendental(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """The f32 forms flush subnormals in any mode, which is why the compiler scales around them."""

    def rounded(x: Array) -> Array:
        if x.dtype != np.float32:
            return function(x.astype(np.float64))
        return flush_subnormals(function(flush_subnormals(x).astype(np.float64)).astype(np.float32))

    return rounded


def _fraction(x: Array) -> Array:
    return np.minimum(x - np.floor(x), np.nextafter(x.dtype.type(1), x.dtype.type(0)))


def _ldexp(x: Array, exponent: Array) -> Array:
    return np.ldexp(x.astype(np.float64), np.clip(exponent.astype(np.int32), -5000, 5000))


define("add_T", "T T -> T", operator.add, _ALL)
define("sub_T", "T T -> T", operator.sub, _NARROW)
define("subrev_T", "T T -> T", lambda a, b: b - a, _NARROW)
define("mul_T", "T T -> T", operator.mul, _ALL)
define("mul_legacy_f32", "f32 f32 -> f32", lambda a, b: np.where((a == 0) | (b == 0), 0, a * b))
define("fma_T", "T T T -> T", fma, _ALL, keeps_half=True)
define("fma_legacy_f16", "f16 f16 f16 -> f16", fma)
define("fmac_T", "T T dst -> T", fma, _ALL)
define("mad_T", "T T T -> T", _mad, _NARROW, keeps_half=True)
define("mad_legacy_f16", "f16 f16 f16 -> f16", _mad)
define("mac_T", "T T dst -> T", _mad, _NARROW)
for _literal in ("ak", "mk"):  # The literal is printed in its place among the sources.
    define(f"fma{_literal}_T", "T T T -> T", fma, _NARROW)
    define(f"mad{_literal}_T", "T T T -> T", _mad, _NARROW)

define("min_T", "T T -> T", _min, _ALL)
define("max_T", "T T -> T", _max, _ALL)
define("min3_T", "T T T -> T", _min, _NARROW, keeps_half=True)
define("max3_T", "T T T -> T", _max, _NARROW, keeps_half=True)
define("med3_T", "T T T -> T", _median, _NARROW, keeps_half=True)
define("minmax_T", "T T T -> T", lambda a, b, c: _max(_min(a, b), c), _NARROW)
define("maxmin_T", "T T T -> T", lambda a, b, c: _min(_max(a, b), c), _NARROW)
define("minimum_T", "T T -> T", _minimum, _ALL)
define("maximum_T", "T T -> T", _maximum, _ALL)
define("minimum3_T", "T T T -> T", _minimum, _NARROW)
define("maximum3_T", "T T T -> T", _maximum, _NARROW)
define("minimummaximum_T", "T T T -> T", lambda a, b, c: _maximum(_minimum(a, b), c), _NARROW)
define("maximumminimum_T", "T T T -> T", lambda a, b, c: _minimum(_maximum(a, b), c), _NARROW)

define("floor_T", "T -> T", np.floor, _ALL)
define("ceil_T", "T -> T", np.ceil, _ALL)
define("trunc_T", "T -> T", np.trunc, _ALL)
define("rndne_T", "T -> T", np.rint, _ALL)
define("fract_T", "T -> T", _fraction, _ALL)
define("ldexp_f16", "f16 i16 -> f16", _ldexp)
define("ldexp_T", "T i32 -> T", _ldexp, "f32 f64")
define("frexp_mant_T", "T -> T", lambda x: np.frexp(x)[0], _ALL)
define("frexp_exp_i16_f16", "f16 -> i16", lambda x: np.where(np.isfinite(x), np.frexp(x)[1], 0))
define("frexp_exp_i32_T", "T -> i32", lambda x: np.where(np.isfinite(x), np.frexp(x)[1], 0), "f32 f64")

define("rcp_T", "T -> T", _transcendental(np.reciprocal), _ALL)
define("rcp_iflag_f32", "f32 -> f32", _transcendental(np.reciprocal))
define("sqrt_T", "T -> T", _transcendental(np.sqrt), _ALL)
define("rsq_T", "T -> T", _transcendental(lambda x: 1 / np.sqrt(x)), _ALL)
define("exp_T", "T -> T", _transcendental(np.exp2), _NARROW)
define("log_T", "T -> T", _transcendental(np.log2), _NARROW)
define("sin_T", "T -> T", lambda x: np.sin(2 * np.pi * np.fmod(x.astype(np.float64), 1)), _NARROW)
define("cos_T", "T -> T", lambda x: np.cos(2 * np.pi * np.fmod(x.astype(np.float64), 1)), _NARROW)


@functools.cache
def _two_over_pi(bits: int) -> int:
    """2 / pi in fixed point, by Machin's formula."""
    one = 1 << bits + 32

    def arccot(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(bits // 4))

    return (one << bits) // (8 * arccot(5) - 2 * arccot(239))


def _trig_preop(x: Array, segment: Array) -> Array:
    """The 53 bits of 2 / pi that a segment of x's range reduction multiplies by."""

    def one(exponent: int, segment: int) -> float:
        end = 53 * (segment + 1) + max(exponent - 1077, 0)
        mantissa = (_two_over_pi(1201) << end >> 1201) % 2**53
        return math.ldexp(mantissa, 128 * (exponent >= 1968) - end)

    return np.frompyfunc(one, 2, 1)(bits_of(x) >> 52 & 0x7FF, segment & 31).astype(np.float64)


define("trig_preop_f64", "f64 u32 -> f64", _trig_preop)


# Division is a sequence: `div_scale` moves both operands away from the ends of the range, Newton
# steps refine a reciprocal, `div_fmas` takes the last step and scales back, and `div_fixup` supplies
# the special cases. By item size: the power of two that scales, and the exponent gap that needs it.
_DIVISION_SCALE = {4: (64, 96), 8: (128, 768)}


def _div_scale(x: Array, denominator: Array, numerator: Array) -> tuple[Array, Array]:
    """`x` is one of the other two. The mask is set if the quotient comes out scaled."""
    scale, gap = _DIVISION_SCALE[x.itemsize]
    info = np.finfo(x.dtype)
    tiny = info.smallest_normal
    huge_denominator = np.abs(denominator) > 1 / tiny
    tiny_quotient = np.abs(numerator / denominator) < tiny
    is_denominator, is_numerator = np.abs(x) == np.abs(denominator), np.abs(x) == np.abs(numerator)
    cases = [  # The first that holds gives the power of two for x, and the mask.
        (np.frexp(numerator)[1] - np.frexp(denominator)[1] >= gap, is_denominator * scale, True),
        (np.abs(denominator) < tiny, scale, False),
        (huge_denominator & tiny_quotient, is_denominator * -scale, True),
        (huge_denominator, -scale, False),
        (tiny_quotient, is_numerator * scale, True),
        (np.abs(numerator) < np.ldexp(tiny, info.nmant + 1), scale, False),
    ]
    conditions, powers, masks = zip(*cases, strict=True)
    scaled = np.ldexp(x, np.select(conditions, powers).astype(np.int32))
    return np.where((numerator == 0) | (denominator == 0), np.nan, scaled), np.select(conditions, masks, False)


def _div_fmas(a: Array, b: Array, quotient: Array, scaled: Array) -> Array:
    scale, _ = _DIVISION_SCALE[a.itemsize]
    power = scaled * np.where(np.abs(quotient) >= 1, scale, -scale)
    return np.ldexp(fma(a, b, quotient), power.astype(np.int32))


def _div_fixup(quotient: Array, denominator: Array, numerator: Array) -> Array:
    exact = numerator / denominator
    special = ~np.isfinite(exact) | (exact == 0)
    return np.where(special, exact, np.copysign(quotient, exact))


define("div_scale_T", "T T T -> T mask", _div_scale, "f32 f64")
define("div_fmas_T", "T T T vcc -> T", _div_fmas, "f32 f64")
define("div_fixup_T", "T T T -> T", _div_fixup, _ALL, keeps_half=True)
define("div_fixup_legacy_f16", "f16 f16 f16 -> f16", _div_fixup)
