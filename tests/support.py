"""Random tensors, and a comparison with float64 that shares no code with the library."""

from pathlib import Path

import ml_dtypes
import numpy as np

from ck_mlir.dtypes import as_dtype
from ck_mlir.runtime import open_device
from ck_mlir.signature import TensorType

f16, bf16, f32, f64, i8 = np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.int8
FNUZ = ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz
OCP = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
GUARD = 7
ROOT = Path(__file__).parents[1]

_random = np.random.default_rng(0)


def reseed(seed):
    global _random
    _random = np.random.default_rng(seed)
    return _random


def random(*shape, dtype=f16):
    if np.dtype(dtype).kind == "i":
        return _random.integers(-128, 128, shape).astype(dtype)
    return np.asarray(_random.standard_normal(shape)).astype(dtype)


def shaped(*shape, dtype=f16):
    """A tensor to describe an op by. Its memory is never touched."""
    return np.empty(shape, dtype)


def matrix(rows, columns, layout, dtype=f16):
    return random(rows, columns, dtype=dtype) if layout == "R" else random(columns, rows, dtype=dtype).T


def embedded(values, order, padding, filler=np.nan):
    """`values` as a view into a larger array whose axes lie in `order`, and that array."""
    sizes = [values.shape[axis] + (padding if axis == order[-1] else 1) for axis in order]
    storage = np.full(sizes, GUARD if values.dtype.kind == "i" else filler).astype(values.dtype)
    view = storage.transpose(np.argsort(order))[tuple(slice(size) for size in values.shape)]
    view[...] = values
    return view, storage


def at_offset(array, offset):
    """The type of a GPU tensor like `array` that starts `offset` elements past an aligned address."""
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return TensorType(as_dtype(array.dtype), array.shape, strides, offset)


def wide(*arrays):
    return [np.asarray(array).astype(f64) for array in arrays]


def assert_close(result, expected, terms, scale=1.0):
    """One rounding to the result's type, after `terms` products of about `scale` were summed in f32 or f64."""
    assert result.shape == np.shape(expected)
    if result.dtype.kind == "i":
        np.testing.assert_array_equal(result, np.asarray(expected).astype(np.int64).astype(result.dtype))
        return
    info = ml_dtypes.finfo(result.dtype)
    expected = np.clip(expected, -float(info.max), float(info.max)) if result.itemsize == 1 else expected
    summing = 16 * max(terms, 4) * scale * np.finfo(f64 if result.dtype == f64 else f32).eps
    flushed = 3e-4 * scale * (result.dtype != f64)  # gfx90a takes a subnormal f16 factor for zero
    absolute = summing + flushed + float(info.smallest_subnormal)
    np.testing.assert_allclose(
        result.astype(f64), expected, rtol=0.51 * float(info.eps), atol=absolute, equal_nan=False
    )


def assert_is_product(result, a, b, d=0, alpha=1):
    """Of a small GEMM in f16."""
    expected = alpha * (a.astype(np.float64) @ b.astype(np.float64)) + d
    np.testing.assert_allclose(result, expected, rtol=2e-3, atol=2e-3)


def target_of(device):
    return open_device(device).target


def is_hopper(device):
    return target_of(device) == "sm_90a"


def is_emulated(device):
    return device.startswith("emulator")


def in_two_launches(split_schedule, target):
    """Hopper would rather add up the parts of K in a cluster, with no workspace."""
    return split_schedule + ",add_up=launch" * (str(target) == "sm_90a")
