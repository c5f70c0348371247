"""Right kernels on awkward data, in the orders and roundings of real matrix instructions. ck.verify must pass them."""

import numpy as np
import pytest
from verification.impostors import attention, changed, fp8_wgmma, in_order, rdna3, truncating, verify

import ck_mlir as ck
from ck_mlir.targets import TARGETS
from support import OCP, bf16, f16, f32, i8, random, shaped

K = 2048
FP8_WGMMA = {"chip": "sm_90a", "mma": next(x for x in TARGETS["sm_90a"].mmas if x.sums_shortly)}


def constant(value):
    return np.full((3, K), value) * np.array([[1], [1.37], [1.83]])


def growing_then_cancelling():
    return np.where(np.arange(K) < K // 2, 1, -1) * constant(0.3)


# Rows of A, and of B transposed.
DATA = {
    "constant": lambda: (constant(0.1), constant(0.7)),
    "positive": lambda: (abs(random(3, K)), abs(random(3, K))),
    "sorted": lambda: (np.sort(random(3, K)), constant(0.9)),
    "growing, then cancelling": lambda: (growing_then_cancelling(), constant(0.7)),
    "alternating": lambda: ((-1.0) ** np.arange(K) * constant(1), np.ones((3, K))),
    "one large term, then terms that it swallows": lambda: (changed(constant(1e-4), np.s_[:, 0], 1000), constant(0.3)),
    "many magnitudes": lambda: (random(3, K) * 4.0 ** np.clip(2 * random(3, K), -4, 4), random(3, K)),
    "zeros": lambda: (0 * random(3, K), random(3, K)),
}
HARDWARE = {
    "f32 MFMA": (in_order, f32, "gfx942"),
    "truncating": (truncating, bf16, "sm_90a"),
    "gfx1100": (rdna3, f16, "gfx1100"),
    "eight lanes": (lambda a, b: sum(in_order(a[:, i::8], b[i::8]) for i in range(min(len(b), 8))), f32, "cpu"),
}


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("hardware", HARDWARE)
def test_any_data_in_any_order(hardware, data):
    product, dtype, chip = HARDWARE[hardware]
    a, b = (x.astype(dtype) for x in DATA[data]())
    verify(ck.Gemm.like(a, b.T, out_dtype=f32), product, a, b.T, chip=chip)


@pytest.mark.draws(1)
@pytest.mark.parametrize("k", [1, 2, 17, 5000])
@pytest.mark.parametrize("hardware", HARDWARE)
def test_every_run_of_our_own(hardware, k, seed):
    product, dtype, chip = HARDWARE[hardware]
    verify(
        ck.Gemm.like(shaped(8, k, dtype=dtype), shaped(k, 16, dtype=dtype), out_dtype=f32),
        product,
        chip=chip,
        seed=seed,
    )


@pytest.mark.parametrize("data", DATA)
def test_any_data_in_short_sums(data):
    a, b = (np.clip(x, -448, 448).astype(OCP[0]) for x in DATA[data]())
    verify(ck.Gemm.like(a, b.T, out_dtype=f32), fp8_wgmma, a, b.T, **FP8_WGMMA)


def test_short_sums_are_allowed_only_to_their_instruction_and_hide_no_product():
    op = ck.Gemm.like(shaped(8, 5000, dtype=OCP[0]), shaped(5000, 16, dtype=OCP[0]), out_dtype=f32)
    verify(op, fp8_wgmma, **FP8_WGMMA)
    verify(op, fp8_wgmma, reference=np.matmul, **FP8_WGMMA)
    with pytest.raises(ck.VerificationError):
        verify(ck.Gemm.like(shaped(8, 256, dtype=OCP[0]), shaped(256, 16, dtype=OCP[0]), out_dtype=f32), fp8_wgmma)
    with pytest.raises(ck.VerificationError):
        verify(op, lambda a, b: fp8_wgmma(a[:, 1:], b[1:]), **FP8_WGMMA)


@pytest.mark.parametrize("out_dtype", [f32, np.int32])
def test_small_integers_are_inexact_on_gfx1100_alone(out_dtype):
    op = ck.Gemm.like(shaped(8, 64), shaped(64, 8), out_dtype=out_dtype)
    verify(op, rdna3, chip="gfx1100")
    with pytest.raises(ck.VerificationError, match=r"is 2(\.99\d+)?, not in \[3, 3\].*small integers"):
        verify(op, rdna3, chip="gfx1201")


def test_attention_and_a_reference_function_on_gfx1100():
    def on_gfx1100(q, k, v):
        scores = rdna3(q, k.T) * f32(8**-0.5)
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        return rdna3(weights.astype(f16), v) / weights.sum(axis=1, keepdims=True)

    verify(
        ck.Attention.like(shaped(2, 8), shaped(1500, 8), shaped(1500, 16), out_dtype=f32), on_gfx1100, chip="gfx1100"
    )
    verify(ck.Gemm.like(shaped(4, 4200), shaped(4200, 4), out_dtype=f32), rdna3, chip="gfx1100", reference=np.matmul)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (np.full((2, 64), 1e-21), np.full((64, 2), 3e-22)),  # products that are subnormal
        (np.float32([[3e38, 3e38, -3e38]]), np.ones((3, 1))),  # a partial sum that overflows
        (np.float32([[np.inf, 1], [np.inf, -np.inf], [np.nan, 0]]), np.float32([[1, 0], [1, 1]])),
        (np.ones((3, 0)), np.ones((0, 2))),
        (np.ones((0, 3)), np.ones((3, 2))),
        (np.ones(5), np.ones(5)),
    ],
)
def test_the_ends_of_the_range_and_of_the_shapes(a, b):
    a, b = a.astype(f32), b.astype(f32)
    verify(ck.Gemm.like(a, b), in_order if a.size and a.ndim == 2 else np.matmul, a, b)


def test_integer_sums_that_wrap():
    a = np.full((2, 140_000), -128, i8)
    verify(ck.Gemm.like(a, a.T, out_dtype=np.int32), np.matmul, a, a.T)


def test_row_sums_of_a_constant():
    def kernel(a, b):
        c = a @ b
        return c, *(np.cumsum(x, axis=1)[:, -1] / f32(c.shape[1]) for x in (c, c * c))

    a, b = constant(0.1)[:, :1].astype(f32), np.full((1, 20_000), 0.7, f32)
    verify(ck.GemmReduce.like(a, b), kernel, a, b)


@pytest.mark.parametrize("value", [0, 0.1, 30])
def test_attention_on_constants(value):
    q, k = np.full((2, 16), value, f16), np.full((5000, 16), 0.7, f16)
    verify(ck.Attention.like(q, k, k, out_dtype=f32), attention, q, k, k)


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda c, d: d / c,
        lambda c, d: ck.log(c) + ck.sqrt(d),
        lambda c, d: ck.exp(c) - ck.exp(c + d),
        lambda c, d: np.floor(c / 3 + d),
        lambda c, d: ck.where(c == d, 1.0, c * c * c),
        lambda c, d: d,
    ],
)
def test_epilogues_with_poles_and_steps(epilogue):
    op = ck.Gemm.like(shaped(8, 300), shaped(300, 8), shaped(8), epilogue=epilogue)
    verify(op, lambda a, b, d: np.broadcast_to(epilogue(a @ b, d), (8, 8)))


def test_a_reference_function_beside_constants_and_an_accumulating_kernel():
    a, b = constant(0.1).astype(f32), constant(0.7).T.astype(f32)
    verify(ck.Gemm.like(a, b, out=shaped(3, 3, dtype=f32), accumulate=True), in_order, a, b, reference=np.matmul)
