"""Vector moves, and integer and bitwise arithmetic."""

import functools
import operator

import numpy as np

from ck_mlir.emulator.isa import numerics
from ck_mlir.emulator.isa.numerics import Array, shift_left, shift_right
from ck_mlir.emulator.isa.registry import Run, instruction
from ck_mlir.emulator.isa.valu import Op, build, define
from ck_mlir.emulator.syntax import Statement

_ALL = "u16 i16 u32 i32"


def _unsigned24(x: Array) -> Array:
    return x & 0xFFFFFF


def _signed24(x: Array) -> Array:
    return (x & 0xFFFFFF ^ 0x800000) - 0x800000


def _add_with_carry(a: Array, b: Array, carry: Array | int = 0) -> tuple[Array, Array]:
    exact = a.astype(np.int64) + b + carry
    return exact, exact >> 32 != 0


def _subtract_with_borrow(a: Array, b: Array, borrow: Array | int = 0) -> tuple[Array, Array]:
    exact = a.astype(np.int64) - b - borrow
    return exact, exact < 0


def _mad64(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """The second result is bit 64 of the exact sum."""
    product = a.astype(c.dtype) * b
    total = product + c
    if c.dtype.kind == "u":
        return total, total < product
    return total, np.where((product < 0) == (c < 0), c < 0, total < 0)


def _sum_of_differences(dtype: type, a: Array, b: Array, c: Array) -> Array:
    return np.abs(numerics.elements(a, dtype).astype(np.int64) - numerics.elements(b, dtype)).sum(axis=-1) + c


def _align(high: Array, low: Array, bits: Array) -> Array:
    return (high.astype(np.uint64) << 32 | low) >> bits


def _permute_bytes(high: Array, low: Array, selectors: Array) -> Array:
    """Selectors 0-7 pick a byte, 8-11 the sign of an odd byte, 12 zero, and anything above all ones."""
    data = numerics.elements(numerics.pack(low, high), np.uint8)
    if selectors.size == 1 or (selectors == selectors.flat[0]).all():
        picks = numerics.elements(selectors[:1, :1], np.uint8).ravel()
        if (picks < 8).all():  # What the compiler nearly always asks for.
            return np.ascontiguousarray(data[..., picks]).view(np.uint32)[..., 0]
    constants = np.broadcast_to(np.array([0, 255], np.uint8), (*data.shape[:-1], 2))
    choices = np.concatenate([data, (data[..., 1::2] >> 7) * np.uint8(255), constants], axis=-1)
    picks = np.minimum(numerics.elements(selectors, np.uint8), 13)
    return np.ascontiguousarray(np.take_along_axis(choices, picks, axis=-1)).view(np.uint32)[..., 0]


def _median(a: Array, b: Array, c: Array) -> Array:
    return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))


def _shift_and_pack(dtype: type) -> Op:
    def function(a: Array, b: Array, amount: Array) -> Array:
        return numerics.pack(*(numerics.saturate(shift_right(x, amount), dtype) for x in (a, b)))

    return Op("i32 i32 u32 -> b16", function, keeps_half=True)


define("mov_T", "T -> T", lambda a: a, "b16 b64")
for _name in ("accvgpr_read_b32", "accvgpr_write_b32", "accvgpr_mov_b32"):
    define(_name, "b32 -> b32", lambda a: a)
define("cndmask_T", "T T mask -> T", lambda a, b, mask: np.where(mask, b, a), "b16 b32")

define("add_T", "T T -> T", operator.add, "u16 u32 i32", saturates=True)
define("sub_T", "T T -> T", operator.sub, "u16 u32 i32", saturates=True)
define("add_i16", "i16 i16 -> i16", operator.add, saturates=True, keeps_half=True)
define("sub_i16", "i16 i16 -> i16", operator.sub, saturates=True, keeps_half=True)
define("subrev_T", "T T -> T", lambda a, b: b - a, "u16 u32", saturates=True)
define("add_co_u32", "u32 u32 -> u32 mask", _add_with_carry)
define("addc_co_u32", "u32 u32 mask -> u32 mask", _add_with_carry)
define("sub_co_u32", "u32 u32 -> u32 mask", _subtract_with_borrow)
define("subb_co_u32", "u32 u32 mask -> u32 mask", _subtract_with_borrow)
define("subrev_co_u32", "u32 u32 -> u32 mask", lambda a, b: _subtract_with_borrow(b, a))
define("subbrev_co_u32", "u32 u32 mask -> u32 mask", lambda a, b, c: _subtract_with_borrow(b, a, c))
define("add3_u32", "u32 u32 u32 -> u32", lambda a, b, c: a + b + c)
define("xad_u32", "u32 u32 u32 -> u32", lambda a, b, c: (a ^ b) + c)
for _t, _dtype in (("u8", np.uint8), ("u16", np.uint16), ("u32", np.uint32)):
    define(f"sad_{_t}", "b32 b32 u32 -> u32", functools.partial(_sum_of_differences, _dtype))
define("lshl_add_u32", "u32 u32 u32 -> u32", lambda a, b, c: shift_left(a, b) + c)
define("lshl_add_u64", "u64 u32 u64 -> u64", lambda a, b, c: shift_left(a, b & 7) + c)
define("add_lshl_u32", "u32 u32 u32 -> u32", lambda a, b, c: shift_left(a + b, c))

define("mul_lo_T", "T T -> T", operator.mul, "u16 u32")
define("mul_hi_T", "T T -> T", numerics.multiply_high, "u32 i32")
for _t, _24, _low in (("u32", "u24", _unsigned24), ("i32", "i24", _signed24)):
    define(f"mul_T_{_24}", "T T -> T", lambda a, b, low=_low: low(a) * low(b), _t, saturates=True)
    define(f"mad_T_{_24}", "T T T -> T", lambda a, b, c, low=_low: low(a) * low(b) + c, _t, saturates=True)
    define(f"mul_hi_T_{_24}", "T T -> T", lambda a, b, low=_low: numerics.multiply_high(low(a), low(b)), _t)
define("mad_T", "T T T -> T", lambda a, b, c: a * b + c, "u16 i16", saturates=True, keeps_half=True)
define("mad_legacy_T", "T T T -> T", lambda a, b, c: a * b + c, "u16 i16", saturates=True)
define("mad_u32_u16", "u16 u16 u32 -> u32", lambda a, b, c: a.astype(c.dtype) * b + c, saturates=True)
define("mad_i32_i16", "i16 i16 i32 -> i32", lambda a, b, c: a.astype(c.dtype) * b + c, saturates=True)
define("mad_u64_u32", "u32 u32 u64 -> u64 mask", _mad64)
define("mad_i64_i32", "i32 i32 i64 -> i64 mask", _mad64)

define("min_T", "T T -> T", np.minimum, _ALL)
define("max_T", "T T -> T", np.maximum, _ALL)
define("min3_T", "T T T -> T", lambda a, b, c: np.minimum(np.minimum(a, b), c), _ALL, keeps_half=True)
define("max3_T", "T T T -> T", lambda a, b, c: np.maximum(np.maximum(a, b), c), _ALL, keeps_half=True)
define("med3_T", "T T T -> T", _median, _ALL, keeps_half=True)
define("minmax_T", "T T T -> T", lambda a, b, c: np.maximum(np.minimum(a, b), c), "u32 i32")
define("maxmin_T", "T T T -> T", lambda a, b, c: np.minimum(np.maximum(a, b), c), "u32 i32")

define("not_T", "T -> T", operator.invert, "b16 b32")
define("and_T", "T T -> T", operator.and_, "b16 b32")
define("or_T", "T T -> T", operator.or_, "b16 b32")
define("xor_T", "T T -> T", operator.xor, "b16 b32")
define("xor3_b32", "b32 b32 b32 -> b32", lambda a, b, c: a ^ b ^ c)
define("xnor_b32", "b32 b32 -> b32", lambda a, b: ~(a ^ b))
define("or3_b32", "b32 b32 b32 -> b32", lambda a, b, c: a | b | c)
define("and_or_b32", "b32 b32 b32 -> b32", lambda a, b, c: a & b | c)
define("lshl_or_b32", "b32 b32 b32 -> b32", lambda a, b, c: shift_left(a, b) | c)
define("lshlrev_b16", "u16 b16 -> b16", lambda amount, x: shift_left(x, amount))
define("lshlrev_T", "u32 T -> T", lambda amount, x: shift_left(x, amount), "b32 b64")
for _name, _narrow, _wide in (("lshrrev", "b16", "b32 b64"), ("ashrrev", "i16", "i32 i64")):
    define(f"{_name}_T", "u16 T -> T", lambda amount, x: shift_right(x, amount), _narrow)
    define(f"{_name}_T", "u32 T -> T", lambda amount, x: shift_right(x, amount), _wide)

define("bfe_T", "T u32 u32 -> T", lambda x, offset, count: numerics.bit_field(x, offset, count & 31), "u32 i32")
define("bfi_b32", "b32 b32 b32 -> b32", lambda mask, a, b: mask & a | ~mask & b)
define("bfm_b32", "u32 u32 -> b32", lambda n, offset: shift_left(numerics.low_bits(n & 31, n.dtype), offset))
define("bfrev_b32", "b32 -> b32", numerics.reverse_bits)
define("bcnt_u32_b32", "b32 u32 -> u32", lambda a, b: np.bitwise_count(a) + b)
define("ffbh_u32", "u32 -> i32", numerics.leading_zeros)
define("ffbh_i32", "i32 -> i32", numerics.leading_sign_bits)
define("ffbl_b32", "b32 -> i32", numerics.trailing_zeros)
define("alignbit_b32", "b32 b32 u32 -> b32", lambda high, low, n: _align(high, low, n & 31))
define("alignbyte_b32", "b32 b32 u32 -> b32", lambda high, low, n: _align(high, low, 8 * (n & 3)))
define("perm_b32", "b32 b32 b32 -> b32", _permute_bytes)


@instruction("v_ashr_pk_([iu])8_i32")
def _shift_right_and_pack(statement: Statement, sign: str) -> Run:
    return build(statement, _shift_and_pack(np.int8 if sign == "i" else np.uint8))


@instruction("v_bitop3_(b16|b32)")
def _truth_table(statement: Statement, t: str) -> Run:
    table = statement.integer("bitop3")

    def function(a: Array, b: Array, c: Array) -> Array:
        result = np.zeros_like(a)
        for row in range(8):
            if table >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return build(statement, Op(f"{t} {t} {t} -> {t}", function, keeps_half=True))
