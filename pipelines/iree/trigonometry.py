"""Sine, cosine and the angle of a point, in f64 and for arguments of any size."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from iree.compiler.dialects import arith

from ck_mlir import mlir
from ck_mlir.pipelines.iree.scalar import Scalar

_WORDS = 21  # of 64 bits, enough for the largest exponent


def decompose(x: Scalar) -> tuple[Scalar, Scalar]:
    """The integers for which |x| is `digits * 2**exponent`."""
    bits = abs(x).cast("arith.bitcast", mlir.integer(64))
    biased, fraction = bits >> 52, bits & 2**52 - 1
    return biased.equals(0).select(fraction, fraction | 2**52), biased.apply("arith.maxui", 1) - 1075


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients[:-1]), x.constant(coefficients[-1]))


@functools.cache
def _two_over_pi() -> list[int]:
    """Its bits in signed words, of which the first lies before the point. Pi is from Machin's formula."""
    one = 1 << 64 * (_WORDS + 1)

    def arccot(n: int) -> int:
        return sum((-1) ** k * (one // (n ** (2 * k + 1) * (2 * k + 1))) for k in range(16 * _WORDS))

    digits = (2 * one << 64 * (_WORDS - 1)) // (16 * arccot(5) - 4 * arccot(239))
    return [((digits >> 64 * i) + 2**63) % 2**64 - 2**63 for i in reversed(range(_WORDS))]


def _quarter_turns(x: Scalar) -> tuple[Scalar, Scalar]:
    """For x from 0.5: the nearest multiple of pi / 2, modulo 4, and the angle that is left (Payne and Hanek).

    Of 2 / pi it takes the 192 bits that, times x, are worth less than 4. Earlier ones add whole turns.
    """
    digits, exponent = decompose(x)
    first = exponent.apply("arith.maxsi", -62) + 62
    number, shift, table = first >> 6, first & 63, _two_over_pi()
    words = [digits.constant(0)] * 4
    for start in range(_WORDS - 3):
        is_it = number.equals(start)
        words = [is_it.select(table[start + i], word) for i, word in enumerate(words)]
    window = [words[i] << shift | words[i + 1] >> 1 >> 63 - shift for i in range(3)]
    (middle, carried), (_, below) = (map(Scalar, arith.mului_extended(digits.value, w.value)) for w in window[1:])
    low = middle + below
    high = digits * window[0] + carried + low.compare("ult", below).cast("arith.extui", digits.type)
    # Read as signed, the bits after the two that count quarter turns are the distance to the nearest one.
    fraction = high << 2 | low >> 62
    parts = fraction.cast("arith.sitofp", x.type), (low & 2**62 - 1).cast("arith.sitofp", x.type)
    return (high + 2**61) >> 62, (parts[0] + parts[1] * 2.0**-62) * (math.pi / 2**65)


def sine_and_cosine(x: Scalar) -> tuple[Scalar, Scalar]:
    size = abs(x)
    turns, rest = _quarter_turns(size)
    turns, rest = (size < 0.75).select(0, turns), (size < 0.75).select(size, (size < math.inf).select(rest, math.nan))
    sine = rest * _polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n + 1) for n in range(9)])
    cosine = _polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n) for n in range(10)])

    def sine_after(turns: Scalar) -> Scalar:
        value = (turns & 1).equals(0).select(sine, cosine)
        return (turns & 2).equals(0).select(value, -value)

    return sine_after(turns) * x.constant(1).apply("math.copysign", x), sine_after(turns + 1)


def angle(y: Scalar, x: Scalar) -> Scalar:
    """C's `atan2`."""
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    slope = is_steep.select(run, rise) / is_steep.select(rise, run)
    slope = rise.equals(run).select(rise.equals(0).select(rise, 1), slope)
    # Past tan(pi / 8), measuring from the diagonal keeps the series short.
    is_far = slope > math.tan(math.pi / 8)
    near = is_far.select((slope - 1) / (slope + 1), slope)
    series = near * _polynomial(near * near, [(-1) ** n / (2 * n + 1) for n in range(21)])
    octant = is_far.select(series + math.pi / 4, series)
    quadrant = is_steep.select(math.pi / 2 - octant, octant)
    is_left = x.cast("arith.bitcast", mlir.integer(64)) < 0
    return is_left.select(math.pi - quadrant, quadrant).apply("math.copysign", y)
