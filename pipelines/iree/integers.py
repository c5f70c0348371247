"""Integer ops that IREE lacks or folds wrongly, or that can end the process, as a division by zero does."""

from __future__ import annotations

from collections.abc import Callable

from ck_mlir.pipelines import queries
from ck_mlir.pipelines.iree import scalar
from ck_mlir.pipelines.iree.scalar import Scalar


def _divide(name: str, x: Scalar, y: Scalar) -> Scalar:
    if name.startswith("arith.rem"):  # IREE takes -16 * i + 144 for a multiple of 3, and would fold its remainder
        return x - _divide(name.replace("rem", "div"), x, y) * y
    if (queries.constant_of(y.value) or 0) > 0 and getattr(y.type, "width", 64) > 1:
        return x.apply(name, y)
    if name.endswith("ui"):
        return x.apply(name, y.apply("arith.maxui", 1))
    # The least integer divided by -1 traps too.
    return y.equals(-1).select(-x, x.apply(name, (y.equals(0) | y.equals(-1)).select(1, y)))


def _rounded_quotient(x: Scalar, y: Scalar, upward: bool) -> Scalar:
    quotient = _divide("arith.divsi", x, y)
    is_inexact, is_positive = (quotient * y).compare("ne", x), (x ^ y).compare("sge", 0)
    if upward:
        return (is_inexact & is_positive).select(quotient + 1, quotient)
    return (is_inexact & (is_positive ^ -1)).select(quotient - 1, quotient)


def _unsigned_ceiling(x: Scalar, y: Scalar) -> Scalar:
    return x.equals(0).select(x, _divide("arith.divui", x - 1, y) + 1)


def _power(x: Scalar, n: Scalar) -> Scalar:
    def square_and_multiply(_: list[Scalar], carried: list[Scalar]) -> list[Scalar]:
        total, base, bits = carried
        return [(bits & 1).equals(0).select(total, total * base), base * base, bits >> 1]

    total = scalar.fold([(0, x.type.width, 1)], [x.constant(1), x, n], square_and_multiply)[0]
    return ((n < 0) & abs(x).compare("ne", 1)).select(0, total)


OPS: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "arith.divsi": lambda x, y: _divide("arith.divsi", x, y),
    "arith.divui": lambda x, y: _divide("arith.divui", x, y),
    "arith.remsi": lambda x, y: _divide("arith.remsi", x, y),
    "arith.remui": lambda x, y: _divide("arith.remui", x, y),
    "arith.ceildivsi": lambda x, y: _rounded_quotient(x, y, upward=True),
    "arith.floordivsi": lambda x, y: _rounded_quotient(x, y, upward=False),
    "arith.ceildivui": _unsigned_ceiling,
    "math.ipowi": _power,
}
