"""Conversions between number formats."""

import ml_dtypes
import numpy as np

from ck_mlir.emulator.faults import Unsupported
from ck_mlir.emulator.isa.numerics import Array, elements, from_e8m0, nibbles, pack, saturate
from ck_mlir.emulator.isa.operands import TYPES, bits_of
from ck_mlir.emulator.isa.registry import Run, instruction
from ck_mlir.emulator.isa.valu import Op, build, define
from ck_mlir.emulator.syntax import Statement


def _f16_toward_zero(x: Array) -> Array:
    nearest = x.astype(np.float16)
    return bits_of(nearest) - (np.abs(nearest) > np.abs(x))


def _insert_byte(x: Array, index: Array, old: Array) -> Array:
    shift = 8 * (index & 3)
    return old & ~(0xFF << shift) | saturate(np.rint(x), np.uint8).astype(np.uint32) << shift


# Writing a result converts it, rounding to nearest even.
for _to, _from in {"f16": "f32 u16 i16", "f32": "f16 bf16 f64 u32 i32", "f64": "f32 u32 i32"}.items():
    define(f"cvt_{_to}_T", f"T -> {_to}", lambda x: x, _from)
for _to, _from in {"u16": "f16", "i16": "f16", "u32": "f32 f64", "i32": "f32 f64"}.items():
    define(f"cvt_{_to}_T", f"T -> {_to}", lambda x, to=TYPES[_to]: saturate(x, to), _from)
define("cvt_u32_u16", "u16 -> u32", lambda x: x)
define("cvt_i32_i16", "i16 -> i32", lambda x: x)
define("cvt_flr_i32_f32", "f32 -> i32", lambda x: saturate(np.floor(x), np.int32))
define("cvt_rpi_i32_f32", "f32 -> i32", lambda x: saturate(np.floor(x.astype(np.float64) + 0.5), np.int32))
for _byte in range(4):
    define(f"cvt_f32_ubyte{_byte}", "u32 -> f32", lambda x, shift=8 * _byte: x >> shift & 0xFF)

define("pack_b32_f16", "f16 f16 -> b32", pack)
define("cvt_pkrtz_f16_f32", "f32 f32 -> b32", lambda a, b: pack(_f16_toward_zero(a), _f16_toward_zero(b)))
for _to in ("f16", "bf16"):
    define(f"cvt_pk_{_to}_f32", "f32 f32 -> b32", lambda a, b, to=TYPES[_to]: pack(a.astype(to), b.astype(to)))
define("cvt_pk_u16_u32", "u32 u32 -> b32", lambda a, b: pack(saturate(a, np.uint16), saturate(b, np.uint16)))
define("cvt_pk_i16_i32", "i32 i32 -> b32", lambda a, b: pack(saturate(a, np.int16), saturate(b, np.int16)))
for _to in ("u16", "i16"):
    define(f"cvt_pk_{_to}_f32", "f32 f32 -> b32", lambda a, b, to=TYPES[_to]: pack(saturate(a, to), saturate(b, to)))
define("cvt_pk_u8_f32", "f32 u32 b32 -> b32", _insert_byte)
define("sat_pk_u8_i16", "b32 -> b16", lambda x: saturate(elements(x, np.int16), np.uint8).view(np.uint16)[..., 0])


def _power_of_two(scale: Array) -> Array:
    """The `scalef32` instructions use only their scale's exponent."""
    return from_e8m0(bits_of(scale) >> 23 & 0xFF)


@instruction("v_cvt_(scalef32_)?(pk_)?(f32|f16|bf16)_(fp8|bf8)")
def _from_float8(statement: Statement, scaled: str | None, pair: str | None, to: str, float8: str) -> Run:
    """Widens one byte or two. SDWA picks them for CDNA's plain forms, and `op_sel` for the scaled."""
    dtype = statement.chip.float8[float8]
    *select, high = statement.per_operand("op_sel") if scaled else (0, 0, 0)
    first = 2 * select[0] if pair else select[0] + 2 * select[1]
    if statement.chip.is_rdna:  # A pair is a named half of a register, or `op_sel`'s half of a scalar one.
        in_high_half = statement.per_operand("op_sel")[0] and statement.operands[1].half is None
        first = 2 * in_high_half if pair else statement.integer("byte_sel")

    def function(x: Array, scale: Array | None = None) -> Array:
        values = [elements(x, dtype)[..., first + i].astype(np.float64) for i in range(2 if pair else 1)]
        if scale is not None:
            values = [value * _power_of_two(scale) for value in values]
        return pack(*(value.astype(TYPES[to]) for value in values)) if pair else values[0]

    result = f"b{16 * TYPES[to].itemsize}" if pair else to
    return build(statement, Op(f"b32 {'f32' if scaled else ''} -> {result}", function, keeps_half=True), [0, 0, high])


@instruction("v_cvt_(scalef32_)?pk_(fp8|bf8)_(f32|f16|bf16)")
def _to_float8(statement: Statement, scaled: str | None, float8: str, source: str) -> Run:
    """Narrows two values into half a register. Overflow does not saturate: it gives NaN or infinity."""
    dtype = statement.chip.float8[float8]

    def function(*values: Array) -> Array:
        divisor = _power_of_two(values[-1]) if scaled else 1
        two = values[:2] if source == "f32" else np.moveaxis(elements(values[0], TYPES[source]), -1, 0)
        return pack(*((x.astype(np.float64) / divisor).astype(np.float32).astype(dtype) for x in two))

    sources = "f32 f32" if source == "f32" else f"pk_{source}"
    return build(statement, Op(f"{sources} {'f32' if scaled else ''} -> b16", function, keeps_half=True))


@instruction("v_cvt_scalef32_pk_(f32|f16|bf16)_fp4")
def _from_fp4(statement: Statement, to: str) -> Run:
    """Widens the two values in the byte that `op_sel` picks."""
    low, high, _ = statement.per_operand("op_sel")

    def function(x: Array, scale: Array) -> Array:
        codes = nibbles(elements(x, np.uint8)[..., low + 2 * high, None])
        two = np.moveaxis(codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64), -1, 0)
        return pack(*((value * _power_of_two(scale)).astype(TYPES[to]) for value in two))

    return build(statement, Op(f"b32 f32 -> b{16 * TYPES[to].itemsize}", function), [0, 0, 0])


@instruction("v_cvt_scalef32_pk_fp4_(f32|f16|bf16)")
def _to_fp4(statement: Statement, source: str) -> Run:
    """Narrows two values into the byte that `op_sel` picks. The format has no infinity, so overflow saturates."""
    *halves, low, high = [*statement.per_operand("op_sel"), 0][:4]
    if any(halves):
        raise Unsupported("modifier op_sel")
    shift = 8 * (low + 2 * high)

    def function(old: Array, *values: Array) -> Array:
        two = values[:2] if source == "f32" else np.moveaxis(elements(values[0], TYPES[source]), -1, 0)
        scaled = (np.clip(x.astype(np.float64) / _power_of_two(values[-1]), -6, 6) for x in two)
        first, second = (x.astype(ml_dtypes.float4_e2m1fn).view(np.uint8).astype(np.uint32) for x in scaled)
        return old & ~np.uint32(0xFF << shift) | (first | second << 4) << shift

    sources = "f32 f32" if source == "f32" else f"pk_{source}"
    return build(statement, Op(f"dst {sources} f32 -> b32", function), [0] * 4)
