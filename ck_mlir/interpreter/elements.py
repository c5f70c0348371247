"""Element types, their rounding, and the liberties that a device takes with them."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from ck_mlir.errors import OperandError

Array = Any  # a numpy array or scalar

_FLOATS = {
    "f64": np.float64,
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "f8E5M2": ml_dtypes.float8_e5m2,
    "f8E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "f8E8M0FNU": ml_dtypes.float8_e8m0fnu,
    "f4E2M1FN": ml_dtypes.float4_e2m1fn,
}


@dataclass(frozen=True)
class Leeway:
    """Where a device departs from IEEE 754."""

    flushed: frozenset[str] = frozenset()  # the types, such as "f32", whose subnormals it may take for zero
    exact_sums: bool = True  # whether a sum of products is exact if every partial sum is representable
    short_sums: tuple[int, int] | None = None  # if it sums so many terms at a time, in so many bits after the first


@dataclass(frozen=True)
class Integer:
    """Held in int64 with its sign extended, so that an i1 is 0 or -1."""

    bits: int

    @property
    def lowest(self) -> int:
        return -(1 << self.bits - 1)

    @property
    def largest(self) -> int:
        return (1 << self.bits - 1) - 1

    def wrap(self, x: Array) -> Array:
        spare = np.int64(64 - self.bits)
        return np.asarray(x).astype(np.int64) << spare >> spare

    def unsigned(self, x: Array) -> Array:
        return np.asarray(x).astype(np.uint64) & np.uint64((1 << self.bits) - 1)


@dataclass(frozen=True)
class Float:
    """Held in float64."""

    name: str
    numpy: Any
    bits: int
    precision: int  # in bits, with the leading one
    least_normal: float
    largest: float

    @property
    def roundoff(self) -> float:
        return 2.0**-self.precision

    @property
    def least(self) -> float:
        """The smallest subnormal."""
        return self.least_normal * 2.0 ** (1 - self.precision)

    @property
    def has_infinity(self) -> bool:
        return "FN" not in self.name

    def round(self, x: Array, to_whole: Any = np.rint) -> Array:
        """Overflow gives infinity, even in a type that has none. ml_dtypes would round twice, through f32."""
        if self.bits == 64 or (self.bits == 32 and to_whole is np.rint):
            return np.asarray(x).astype(self.numpy).astype(np.float64, copy=False)
        step = np.maximum(np.ldexp(self.roundoff, np.frexp(x)[1]), self.least)
        rounded = to_whole(x / step) * step
        rounded = np.where(np.abs(rounded) > self.largest, rounded * np.inf, rounded)
        return rounded + 0.0 if self.name.endswith("UZ") else rounded  # those have no negative zero


Element = Integer | Float


@functools.cache
def element(name: str) -> Element:
    """The type that MLIR spells so."""
    if name in _FLOATS:
        info = ml_dtypes.finfo(_FLOATS[name])
        return Float(name, _FLOATS[name], info.bits, info.nmant + 1, float(info.smallest_normal), float(info.max))
    if (match := re.fullmatch(r"[su]?i(\d+)", "i64" if name == "index" else name)) and 0 < int(match[1]) <= 64:
        return Integer(int(match[1]))
    raise unknown(f"the type {name}")


def unknown(what: str) -> OperandError:
    return OperandError(f"the linalg interpreter does not know {what}. Pass reference=, a function of the inputs.")


F32: Any = element("f32")
