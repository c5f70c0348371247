"""The real functions for every argument, on the CPU and on Hopper. They rest on the target's f64 `exp` and `log`."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence

from ck_mlir import mlir
from ck_mlir.pipelines.iree import scalar, trigonometry
from ck_mlir.pipelines.iree.scalar import Scalar

_HUGE = 2.0**28  # its square swallows 1


def _exp(x: Scalar) -> Scalar:
    return x.apply("math.exp")


def _log(x: Scalar) -> Scalar:
    return x.apply("math.log")


def _sqrt(x: Scalar) -> Scalar:
    return x.apply("math.sqrt")


def _odd(function: Callable[[Scalar], Scalar]) -> Callable[[Scalar], Scalar]:
    return lambda x: function(abs(x)).apply("math.copysign", x)


def _round_even(x: Scalar) -> Scalar:
    whole = 2.0 ** {32: 23, 64: 52}[x.type.width]  # from here on, there are no fractions
    return (x < whole).select(x + whole - whole, x)


def _round_away(x: Scalar) -> Scalar:
    below = x.apply("math.floor")
    return (x - below).compare("OGE", 0.5).select(below + 1, below)


def _exp2(x: Scalar) -> Scalar:
    """The whole part goes into the exponent in two halves, so that the result can overflow and be subnormal."""
    bits, (fraction, bias) = mlir.integer(x.type.width), {32: (23, 127), 64: (52, 1023)}[x.type.width]
    limit = bias + 2 * fraction
    clamped = (x > limit).select(limit, (x < -limit).select(-limit, x))
    whole = x.compare("UNO", x).select(0, (clamped + 0.5).apply("math.floor"))
    n, result = whole.cast("arith.fptosi", bits), _exp((clamped - whole) * math.log(2))
    for half in (first := n.apply("arith.shrsi", 1), n - first):
        result = result * ((half + bias) << fraction).cast("arith.bitcast", x.type)
    return result


def _expm1(x: Scalar) -> Scalar:
    """Kahan's: dividing by the logarithm cancels the rounding error of the exponential."""
    grown = _exp(x)
    return (abs(x) > 1).select(grown - 1, grown.equals(1).select(x, (grown - 1) * (x / _log(grown))))


def _log1p(x: Scalar) -> Scalar:
    total = x + 1
    return (x > 1).select(_log(total), total.equals(1).select(x, _log(total) * (x / (total - 1))))


def _power(x: Scalar, y: Scalar) -> Scalar:
    """C's `pow`, to about |y log x| units in the last place."""

    def is_whole(number: Scalar) -> Scalar:
        return number.apply("math.floor").equals(number)

    base = abs(x)
    size = base.equals(1).select(base, _exp(y * _log(base)))
    whole = is_whole(y).select(is_whole(y * 0.5).select(size, size.apply("math.copysign", x)), size)
    is_real = is_whole(y) | x.compare("UGE", 0) | base.equals(math.inf)
    return y.equals(0).select(1, is_real.select(whole, math.nan))


def _cbrt(x: Scalar) -> Scalar:
    """A subnormal is scaled first. That makes it zero on the CPU, which flushes them, and normal elsewhere."""
    is_tiny = x < sys.float_info.min
    x = is_tiny.select(x * 2.0**54, x)
    guess = _exp(_log(x) / 3)
    root = x.equals(math.inf).select(x, guess - (guess - x / (guess * guess)) / 3)
    return (x < sys.float_info.min).select(0, is_tiny.select(root * 2.0**-18, root))


def _sinh(x: Scalar) -> Scalar:
    grown = _expm1(x)
    return (x > 20).select(_cosh(x), (grown + grown / (grown + 1)) * 0.5)


def _cosh(x: Scalar) -> Scalar:
    root = _exp(abs(x) * 0.5)  # the whole exponential would overflow first
    return root * 0.5 * root + 0.5 / (root * root)


def _tanh(x: Scalar) -> Scalar:
    grown = _expm1(x * 2)
    return (x > 20).select(1, grown / (grown + 2))


def _asinh(x: Scalar) -> Scalar:
    return (x > _HUGE).select(_log(x) + math.log(2), _log1p(x + x * x / (_sqrt(x * x + 1) + 1)))


def _acosh(x: Scalar) -> Scalar:
    excess = x - 1
    near = (x < 1).select(math.nan, _log1p(excess + _sqrt(excess * (x + 1))))
    return (x > _HUGE).select(_log(x) + math.log(2), near)


def _counting_down(count: int, start: Scalar, step: Callable[[Scalar, Scalar], Scalar]) -> Scalar:
    """Apply `step(n, value)` for n from `count` down to 1."""

    def next_value(counters: list[Scalar], carried: list[Scalar]) -> Sequence[Scalar]:
        n = (count - counters[0]).cast("arith.index_cast", mlir.integer(32)).cast("arith.sitofp", start.type)
        return [step(n, carried[0])]

    return scalar.fold([(0, count, 1)], [start], next_value)[0]


def _erf_series(x: Scalar) -> Scalar:
    """`2 / sqrt(pi) * x * exp(-x^2) * sum((2 x^2)^n / (2n + 1)!!)`, whose terms do not cancel. For x up to 1."""
    square = x * x
    series = _counting_down(20, x.constant(1), lambda n, rest: rest * square / (n + 0.5) + 1)
    return x * (series * _exp(-square) * (2 / math.sqrt(math.pi)))


def _erfc_fraction(x: Scalar) -> Scalar:
    """The even part of Laplace's continued fraction. For x from 1."""
    square = x * x
    tail = _counting_down(100, x.constant(0), lambda n, rest: n * (n - 0.5) / (square + n * 2 + 0.5 - rest))
    gaussian = _exp(-square) * (1 - x.apply("math.fma", x, -square))  # mends the rounding of the square
    return (x > 28).select(0, x / (square + 0.5 - tail) / math.sqrt(math.pi) * gaussian)


def _erf(x: Scalar) -> Scalar:
    return scalar.branch(x < 1, x.type, lambda: _erf_series(x), lambda: 1 - _erfc_fraction(x))


def _erfc(x: Scalar) -> Scalar:
    size = abs(x)
    right = scalar.branch(size < 1, x.type, lambda: 1 - _erf_series(size), lambda: _erfc_fraction(size))
    return (x < 0).select(2 - right, right)


def _remainder(x: Scalar, y: Scalar) -> Scalar:
    """C's `fmod`: long division of the digits, eleven bits at a time."""
    (digits, exponent), (divisor, least) = trigonometry.decompose(x), trigonometry.decompose(y)

    def shift_in(counters: list[Scalar], carried: list[Scalar]) -> Sequence[Scalar]:
        done = counters[0].cast("arith.index_cast", digits.type)
        return [(carried[0] << (exponent - least - done).apply("arith.minsi", 11)) % divisor]

    divisor = divisor.apply("arith.maxui", 1)
    gap = (exponent - least).cast("arith.index_cast", mlir.index_type())
    (rest,) = scalar.fold([(0, gap, 11)], [digits % divisor], shift_in)
    unit = ((least + 1075) << 52).cast("arith.bitcast", x.type)
    size = (abs(x) < abs(y)).select(abs(x), rest.cast("arith.sitofp", x.type) * 2.0**-52 * unit)
    return ((abs(x) < math.inf) & y.compare("ONE", 0)).select(size.apply("math.copysign", x), math.nan)


IN_F64: dict[str, Callable[..., Scalar]] = {
    "arith.remf": _remainder,
    "math.roundeven": _odd(_round_even),
    "math.round": _odd(_round_away),
    "math.exp2": _exp2,
    "math.expm1": _expm1,
    "math.log2": lambda x: _log(x) / math.log(2),
    "math.log10": lambda x: _log(x) / math.log(10),
    "math.log1p": _log1p,
    "math.powf": _power,
    "math.cbrt": _odd(_cbrt),
    "math.sinh": _odd(_sinh),
    "math.cosh": _cosh,
    "math.tanh": _odd(_tanh),
    "math.asinh": _odd(_asinh),
    "math.acosh": _acosh,
    "math.atanh": _odd(lambda x: _log1p(x * 2 / (1 - x)) * 0.5),
    "math.erf": _odd(_erf),
    "math.erfc": _erfc,
    "math.sin": lambda x: trigonometry.sine_and_cosine(x)[0],
    "math.cos": lambda x: trigonometry.sine_and_cosine(x)[1],
    "math.tan": lambda x: Scalar.__truediv__(*trigonometry.sine_and_cosine(x)),
    "math.asin": lambda x: trigonometry.angle(x, _sqrt((1 - x) * (x + 1))),
    "math.acos": lambda x: trigonometry.angle(_sqrt((1 - x) * (x + 1)), x),
    "math.atan": lambda x: trigonometry.angle(x, x.constant(1)),
    "math.atan2": trigonometry.angle,
}
# Those that networks are full of stay in f32, where IREE's own approximations run on vectors.
IN_F32: dict[str, Callable[..., Scalar]] = {
    **{name: IN_F64[name] for name in ("math.roundeven", "math.round", "math.exp2")},
    "math.tanh": lambda x: x.apply("math.tanh"),
    "math.erf": lambda x: x.apply("math.erf"),
}
