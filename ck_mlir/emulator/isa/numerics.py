"""Arithmetic that several families share and numpy lacks."""

import numpy as np

Array = np.ndarray
_BELOW_F32 = 1 << 29  # An f64's mantissa has this many values for each of an f32's.


def width(x: Array) -> int:
    return 8 * x.itemsize


def shift_left(x: Array, amount: Array) -> Array:
    """Shifts use only as many bits of the amount as the width needs."""
    return x << (amount & width(x) - 1).astype(x.dtype)


def shift_right(x: Array, amount: Array) -> Array:
    """Arithmetic if `x` is signed."""
    return x >> (amount & width(x) - 1).astype(x.dtype)


def low_bits(count: Array, dtype: np.dtype) -> Array:
    """A mask of `count` ones. Numpy defines a shift beyond the width, so `count` may be that large."""
    return (np.ones((), dtype) << count.astype(dtype)) - np.ones((), dtype)


def bit_field(x: Array, offset: Array, count: Array) -> Array:
    """`count` bits from `offset`, sign-extended if `x` is signed."""
    spare = (width(x) - np.minimum(count, width(x))).astype(x.dtype)
    return np.where(count == 0, 0, shift_right(x, offset) << spare >> spare)


def multiply_high(a: Array, b: Array) -> Array:
    return a.astype(f"{a.dtype.kind}8") * b >> 32


def reverse_bits(x: Array) -> Array:
    bits = np.unpackbits(np.ascontiguousarray(x)[..., None].view(np.uint8), axis=-1, bitorder="little")
    return np.packbits(bits[..., ::-1], axis=-1, bitorder="little").view(x.dtype)[..., 0]


def trailing_zeros(x: Array) -> Array:
    """-1 if there is no one."""
    return np.where(x == 0, -1, np.bitwise_count(~x & x - 1).astype(np.int32))


def leading_zeros(x: Array) -> Array:
    """-1 if there is no one."""
    return trailing_zeros(reverse_bits(x))


def leading_sign_bits(x: Array) -> Array:
    """-1 if all bits are equal."""
    return leading_zeros((x ^ x >> width(x) - 1).view(f"u{x.itemsize}"))


def saturate(x: Array, dtype: np.dtype | type) -> Array:
    """Convert to an integer type, toward zero and clamping. NaN gives zero."""
    limits = np.iinfo(dtype)
    return np.clip(np.nan_to_num(x.astype(np.float64)), limits.min, limits.max).astype(dtype)


def clamp_unit(x: Array) -> Array:
    """The `clamp` modifier of a float result. NaN gives zero."""
    return np.where(x > 0, np.minimum(x, 1), 0)


def flush_subnormals(x: Array, smallest_normal: float | None = None) -> Array:
    limit = np.finfo(x.dtype).smallest_normal if smallest_normal is None else smallest_normal
    return np.where(np.abs(x) < limit, np.copysign(0, x), x)


def fma(a: Array, b: Array, c: Array) -> Array:
    """a * b + c with an exact product. Narrow types come back as f64, for the caller to round."""
    if a.itemsize < 8:
        product = a.astype(np.float64) * b
        total = product + c
        # Rounding twice goes wrong only where the first lands halfway between two f32 values.
        is_halfway = total.view(np.uint64) & _BELOW_F32 - 1 == _BELOW_F32 // 2
        return np.where(is_halfway, _sum_rounded_to_odd(product, c), total) if is_halfway.any() else total
    # Boldo and Melquiond's emulation, on mantissas so that no step overflows.
    (a_mantissa, a_exponent), (b_mantissa, b_exponent) = np.frexp(a), np.frexp(b)
    exponent = a_exponent + b_exponent
    product, product_error = _exact_product(a_mantissa, b_mantissa)
    total, total_error = _exact_sum(product, np.ldexp(c, -exponent))
    result = np.ldexp(total + _sum_rounded_to_odd(total_error, product_error), exponent)
    return np.where(np.isfinite(total) & (product != 0), result, a * b + c)


def _exact_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _exact_product(a: Array, b: Array) -> tuple[Array, Array]:
    def split(x: Array) -> tuple[Array, Array]:
        scaled = x * (2.0**27 + 1)
        high = scaled - (scaled - x)
        return high, x - high

    product, (a_high, a_low), (b_high, b_low) = a * b, split(a), split(b)
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _sum_rounded_to_odd(a: Array, b: Array) -> Array:
    total, error = _exact_sum(a, b)
    even = total.view(np.uint64) & 1 == 0
    return np.where(even & (error != 0), np.nextafter(total, np.copysign(np.inf, error)), total)


def elements(x: Array, dtype: np.dtype | type) -> Array:
    """The narrower elements packed in each of `x`, along a new last axis."""
    return np.ascontiguousarray(x)[..., None].view(dtype)


def pack(*parts: Array) -> Array:
    """Join values of one type into an unsigned integer, the first in the lowest bits."""
    joined = np.stack(np.broadcast_arrays(*parts), axis=-1)
    return joined.view(f"u{len(parts) * joined.itemsize}")[..., 0]


def nibbles(x: Array) -> Array:
    """The halves of each byte along the last axis, the low one first."""
    return np.stack([x & 0xF, x >> 4], axis=-1).reshape(*x.shape[:-1], -1)


def from_e8m0(exponent: Array) -> Array:
    """The power of two that a biased exponent stands for. All ones mean NaN."""
    return np.where(exponent == 0xFF, np.nan, np.ldexp(1.0, exponent.astype(np.int32) - 127))
