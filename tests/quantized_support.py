"""Quantised matrices with their values in float64, made by code that shares nothing with the library."""

import ml_dtypes
import numpy as np

import ck_mlir as ck

E8M0 = ml_dtypes.float8_e8m0fnu
NIBBLES = {
    "uint4": np.arange(16.0),
    "int4": np.array([*range(8), *range(-8, 0)], float),
    "fp4": np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]),
}
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def words_of(codes, axis, dtype=np.int32, order=None):
    """Nibble i of each word holds the word's code number `order[i]`."""
    count = 2 * np.dtype(dtype).itemsize
    groups = np.moveaxis(codes, axis, -1).astype(np.uint64)
    groups = groups.reshape(*groups.shape[:-1], groups.shape[-1] // count, count)
    words = sum(groups[..., source] << np.uint64(4 * i) for i, source in enumerate(order or range(count)))
    return np.ascontiguousarray(np.moveaxis(words.astype(f"u{count // 2}").view(dtype), -1, axis))


def laid_out(x, layout):
    return np.ascontiguousarray(x) if layout == "R" else np.asfortranarray(x)


def spread(x, block, shape):
    x = np.asarray(x).astype(float)
    for axis, extent in enumerate(block, -len(block)):
        x = x.repeat(extent or shape[axis], axis).take(range(shape[axis]), axis)
    return x


def data_of(random, kind, shape, k_axis, layout, word=np.int32):
    """Of a type or a 4-bit format, with its values. The first 16 nibbles are all the codes."""
    if kind not in NIBBLES:
        is_whole = np.dtype(kind).kind in "iu"
        data = (random.integers(0, 256, shape) if is_whole else 2 * random.standard_normal(shape)).astype(kind)
        return laid_out(data, layout), data.astype(float)
    codes = random.integers(0, 16, shape)
    codes.flat[:16] = np.arange(16)[: codes.size]
    return ck.packed(laid_out(words_of(codes, k_axis, word), layout), kind, k_axis), NIBBLES[kind][codes]


def scales_of(random, shape, block, dtype=np.float32):
    counts = [-(-n // extent) if extent else 1 for n, extent in zip(shape[-len(block) :], block, strict=True)]
    return (2.0 ** random.uniform(-5, -1, [*shape[: -len(block)], *counts])).astype(dtype)


def quantized(random, kind, shape, k_axis, layout, block=None, scale_type=np.float32, zero=None, word=np.int32):
    """An operand and its values. `zero` is a number, or the type or format of a tensor."""
    data, values = data_of(random, kind, shape, k_axis, layout, word)
    if block is None:
        return data, values
    scales, zeros = laid_out(scales_of(random, shape, block, scale_type), layout), zero or 0
    if zero is not None and not isinstance(zero, int | float):
        zeros = random.integers(0, 16, scales.shape)
        zero = ck.packed(words_of(zeros, 1), zero, 1) if zero == "uint4" else zeros.astype(zero)
        zeros = spread(zeros, block, shape)
    return ck.scaled(data, scales, block, zero), (values - zeros) * spread(scales, block, shape)


def assert_product(result, a, b, precision=2.0**-20):
    """Within one rounding of `a @ b`, after an error of `precision` times the sum of the terms' sizes."""
    expected, sizes = a @ b, np.abs(a) @ np.abs(b)
    assert result.shape == expected.shape
    np.testing.assert_array_equal(np.isnan(result.astype(float)), np.isnan(expected))
    info = ml_dtypes.finfo(result.dtype)
    allowed = 0.51 * float(info.eps) * np.abs(expected) + precision * sizes + float(info.smallest_subnormal)
    is_wrong = np.abs(result.astype(float) - expected) > allowed
    assert not is_wrong.any(), f"{is_wrong.sum()} of {is_wrong.size} are wrong, first {np.argwhere(is_wrong)[0]}"
