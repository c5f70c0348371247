"""The ops by which a reduction may combine its terms. Each is associative and commutative, but for rounding."""

from __future__ import annotations

import math
from collections.abc import Callable

from ck_mlir.mlir import Type

# Each one's identity, given the type's width in bits. Integers are written as signed numbers.
COMBINERS: dict[str, Callable[[int], float]] = {
    "arith.addf": lambda bits: 0.0,
    "arith.mulf": lambda bits: 1.0,
    "arith.maximumf": lambda bits: -math.inf,
    "arith.minimumf": lambda bits: math.inf,
    # These two skip NaN, so with an infinite identity a row of nothing but NaN would come out infinite.
    "arith.maxnumf": lambda bits: math.nan,
    "arith.minnumf": lambda bits: math.nan,
    "arith.addi": lambda bits: 0,
    "arith.muli": lambda bits: 1,
    "arith.maxsi": lambda bits: -(2 ** (bits - 1)),
    "arith.minsi": lambda bits: 2 ** (bits - 1) - 1,
    "arith.maxui": lambda bits: 0,
    "arith.minui": lambda bits: -1,
    "arith.andi": lambda bits: -1,
    "arith.ori": lambda bits: 0,
    "arith.xori": lambda bits: 0,
}
SUMS = ("arith.addf", "arith.addi")


def identity(combiner: str, value_type: Type) -> float:
    """The value that changes nothing when it is combined with another."""
    return COMBINERS[combiner](value_type.width)
