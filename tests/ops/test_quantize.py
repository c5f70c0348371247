"""ck.quantize, against its definition in float64."""

import ml_dtypes
import numpy as np
import pytest
from quantized_support import E8M0, NIBBLES, spread

import ck_mlir as ck
from support import OCP, bf16, f32, i8, random, shaped

E4M3 = OCP[0]


def block_maxima(x, block):
    starts = [np.arange(0, n, extent or n) for n, extent in zip(x.shape, block, strict=True)]
    return np.maximum.reduceat(np.maximum.reduceat(np.abs(x), starts[0], 0), starts[1], 1)


def levels_of(dtype):
    if dtype in NIBBLES:
        return np.setdiff1d(NIBBLES[dtype], [-8])
    levels = np.arange(256, dtype=np.uint8).view(dtype).astype(float)
    return np.setdiff1d(levels[np.isfinite(levels)], [-128] * (dtype is i8))


def assert_quantized(x, data, scales, dtype, block, tolerance=1e-6):
    """Each scale is as defined, and each element is a level that is nearest to its quotient."""
    levels, x = levels_of(dtype), x.astype(float)
    expected = block_maxima(x, block) / levels.max()
    if scales.dtype == E8M0:
        expected = 2 ** np.ceil(np.log2(np.maximum(expected, 2.0**-127)))
    np.testing.assert_allclose(scales.astype(float), expected, rtol=tolerance)
    values = NIBBLES[dtype][np.dstack([data & 15, data >> 4]).reshape(x.shape)] if dtype in NIBBLES else data
    divisors = spread(scales, block, x.shape)
    quotients = np.divide(x, divisors, out=np.zeros_like(x), where=divisors != 0)
    nearest = np.abs(quotients[..., None] - levels).min(-1)
    assert not (np.abs(values.astype(float) - quotients) > nearest + 2 * tolerance * np.abs(quotients)).any()


@pytest.mark.parametrize(
    ("dtype", "block", "scale_dtype"),
    [
        (E4M3, (1, 128), None),
        (i8, (16, 64), None),
        ("fp4", (1, 32), None),
        ("int4", (1, None), None),
        (E4M3, (1, 32), E8M0),
    ],
    ids=str,
)
def test_blocks_that_are_ragged_or_zero_or_hold_nan(dtype, block, scale_dtype, device):
    x = (random(20, 200) * 2.0 ** np.arange(-10, 10)[:, None]).astype(bf16)
    x[:16, :128], x[-1, -1], x[-2, 0] = 0, np.nan, 448 * 2.0**7
    assert_quantized(x, *ck.quantize(x, dtype, block=block, scale_dtype=scale_dtype, device=device), dtype, block)


def test_fp4_rounds_ties_to_even_on_the_cpu():
    x = np.tile(np.arange(-6, 6.25, 0.25, dtype=f32), (2, 1))[:, 1:]
    data, scales = ck.quantize(x, "fp4", device="cpu")
    codes = np.dstack([data & 15, data >> 4]).reshape(x.shape)
    assert (scales.astype(f32) == 1).all()
    np.testing.assert_array_equal(NIBBLES["fp4"][codes], x.astype(ml_dtypes.float4_e2m1fn).astype(float))


def test_it_ends_a_fused_norm_in_the_same_kernel(device, target):
    @ck.fuse
    def add_norm_quantize(x, residual, weight):
        y, total = ck.rms_norm(x, weight, residual=residual)
        return *ck.quantize(y, E4M3), total

    x, residual, weight = random(6, 320, dtype=bf16), random(6, 320, dtype=bf16), random(320, dtype=bf16)
    kernel = ck.compile(add_norm_quantize.like(x, residual, weight), target)
    data, scales, _ = kernel(x, residual, weight, device=device)
    total = x.astype(float) + residual.astype(float)
    y = total * weight.astype(float) / np.sqrt((total**2).mean(-1, keepdims=True) + 1e-6)
    assert_quantized(y, data, scales, E4M3, (1, None), tolerance=1e-5)
    assert len(kernel._program.entries[0].dispatches) <= 1
    ck.verify(kernel, device=device)


@pytest.mark.parametrize(
    ("arguments", "options", "complaint"),
    [
        ((shaped(4, 8), f32), {}, "int4"),
        ((shaped(4, 8), "fp8"), {}, "one of the types float8_e4m3fnuz"),
        ((shaped(4, 0), i8), {}, r"shape \(4, 0\), so a block"),
        ((shaped(4, 8, dtype=i8), i8), {}, "floating point"),
        ((shaped(4, 7), "fp4"), {}, "in pairs"),
        ((shaped(4, 8), i8), {"block": (1, 1, 4)}, "3 axes"),
        ((shaped(4, 8), i8), {"scale_dtype": i8}, "scale_dtype"),
        ((shaped(4, 8), i8), {"block": (1, 4), "dynamic": (1,)}, "dynamic="),
    ],
)
def test_refusals(arguments, options, complaint):
    with pytest.raises(ck.OperandError, match=complaint):
        ck.Quantize.like(*arguments, **options)
