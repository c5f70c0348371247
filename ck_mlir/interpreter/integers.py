"""The arith and math ops on integers, which wrap. Most are known exactly; rounding a float can leave a range."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from ck_mlir.interpreter import bounds
from ck_mlir.interpreter.bounds import Bounds
from ck_mlir.interpreter.elements import Array, Integer

Function = Callable[..., Array]  # of the type, then the operands


def _signed(function: Callable[..., Array]) -> Function:
    return lambda _, *operands: function(*operands)


def _unsigned(function: Callable[..., Array]) -> Function:
    return lambda kind, *operands: function(*map(kind.unsigned, operands))


def _toward_zero(x: Array, y: Array) -> Array:
    return (x - np.fmod(x, y)) // y


def _upward(x: Array, y: Array) -> Array:
    return x // y + (x % y != 0)


def _power(x: Array, n: Array) -> Array:
    return np.where(n < 0, np.where(np.abs(x) == 1, np.power(x, n & 1), 0), np.power(x, np.maximum(n, 0)))


def _leading_zeros(kind: Integer, x: Array) -> Array:
    smeared = functools.reduce(lambda bits, by: bits | bits >> np.uint64(by), (1, 2, 4, 8, 16, 32), kind.unsigned(x))
    return kind.bits - np.bitwise_count(smeared).astype(np.int64)


def _high_half(kind: Integer, x: Array, y: Array) -> Array:
    """In Python's integers, since a product of two i64 has 128 bits."""
    whole = np.asarray(x).astype(object) * np.asarray(y).astype(object)
    return np.asarray(whole >> kind.bits & 2**64 - 1, object).astype(np.uint64)


FUNCTIONS: dict[str, Function] = {
    "arith.addi": _signed(np.add),
    "arith.subi": _signed(np.subtract),
    "arith.muli": _signed(np.multiply),
    "arith.divsi": _signed(_toward_zero),
    "arith.divui": _unsigned(np.floor_divide),
    "arith.ceildivsi": _signed(_upward),
    "arith.ceildivui": _unsigned(_upward),
    "arith.floordivsi": _signed(np.floor_divide),
    "arith.remsi": _signed(np.fmod),
    "arith.remui": _unsigned(np.remainder),
    "arith.andi": _signed(np.bitwise_and),
    "arith.ori": _signed(np.bitwise_or),
    "arith.xori": _signed(np.bitwise_xor),
    "arith.shli": _unsigned(np.left_shift),
    "arith.shrui": _unsigned(np.right_shift),
    "arith.shrsi": _signed(np.right_shift),
    "arith.maxsi": _signed(np.maximum),
    "arith.minsi": _signed(np.minimum),
    "arith.maxui": _unsigned(np.maximum),
    "arith.minui": _unsigned(np.minimum),
    "math.absi": _signed(np.abs),
    "math.ipowi": _signed(_power),
    "math.ctpop": _unsigned(np.bitwise_count),
    "math.ctlz": _leading_zeros,
    "math.cttz": lambda kind, x: np.bitwise_count(kind.unsigned(~x & x - 1)),
    # The second results of the ops that have two.
    "arith.mulsi_extended": _high_half,
    "arith.mului_extended": lambda kind, x, y: _high_half(kind, kind.unsigned(x), kind.unsigned(y)),
    "arith.subui_extended": lambda kind, x, y: -(kind.unsigned(x) < kind.unsigned(y)).astype(np.int64),
    "arith.addui_extended": lambda kind, x, y: -(kind.unsigned(x + y) < kind.unsigned(x)).astype(np.int64),
}
# Their extremes lie at the ends of their operands, unless they overflow.
_MONOTONIC: dict[str, Callable[[Array, Array], Array]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
}


def apply(name: str, operands: Sequence[Bounds], kind: Integer) -> Bounds:
    corners = itertools.product(*(x.ends for x in operands))
    result = bounds.spanning([kind.wrap(FUNCTIONS[name](kind, *corner)) for corner in corners])
    has_middle = functools.reduce(np.logical_or, (x.is_open & (x.low + 1 != x.high) for x in operands))
    if np.any(has_middle):
        is_lost = has_middle & overflows(name, operands, kind) if name in _MONOTONIC else has_middle
        result = bounds.where(is_lost, Bounds.anything(kind), result)
    return result.undefined_where(_is_undefined(name, operands[0], operands[-1], kind))


def overflows(name: str, operands: Sequence[Bounds], kind: Integer, signed: bool = True) -> Array:
    """Where the true result may not fit. Long doubles hold every i64."""
    ends = [[(end if signed else kind.unsigned(end)).astype(np.longdouble) for end in x.ends] for x in operands]
    function = _MONOTONIC.get(name, lambda x, by: x * 2**by)
    true = bounds.spanning([function(*corner) for corner in itertools.product(*ends)])
    lowest, largest = (kind.lowest, kind.largest) if signed else (0, 2**kind.bits - 1)
    return (true.low < np.longdouble(lowest)) | (true.high > np.longdouble(largest))


def _is_undefined(name: str, x: Bounds, y: Bounds, kind: Integer) -> Array:
    def may_be(z: Bounds, number: int) -> Array:
        return (z.low <= number) & (number <= z.high)

    if "div" in name or "rem" in name:
        return may_be(y, 0) | (name.endswith("si") & may_be(x, kind.lowest) & may_be(y, -1))
    if name.startswith("arith.sh"):
        return (y.low < 0) | (y.high >= kind.bits)
    return may_be(x, 0) & (y.low < 0) if name == "math.ipowi" else np.False_


def as_unsigned(x: Bounds, kind: Integer) -> Bounds:
    """The ends in uint64."""
    if x.low is x.high:
        return Bounds.exactly(kind.unsigned(x.low))
    wraps = (x.low < 0) & (x.high >= 0)
    return Bounds(kind.unsigned(np.where(wraps, 0, x.low)), kind.unsigned(np.where(wraps, -1, x.high)))


def wrapped(x: Bounds, kind: Integer) -> Bounds:
    """Bounds in int64 or uint64, as that type holds them."""
    if x.low is x.high:
        return Bounds.exactly(kind.wrap(x.low))
    low, high = kind.wrap(x.low), kind.wrap(x.high)
    is_whole = (low <= high) & ((high - low).astype(np.uint64) == (x.high - x.low).astype(np.uint64))
    return bounds.where(is_whole, Bounds(low, high), Bounds.anything(kind))
