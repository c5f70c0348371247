"""Each case is an op, a right way to compute it and a wrong one. ck.verify must tell them apart."""

import functools

import numpy as np
import pytest
from verification.impostors import attention, backward_data, backward_weight, changed, conv, verify, windows

import ck_mlir as ck
from support import FNUZ, bf16, f16, f32, f64, i8, random, shaped

fp8 = FNUZ[0]
CASES = {}


def gemm(m, n, k, *extras, dtype=f16, **options):
    return ck.Gemm.like(shaped(m, k, dtype=dtype), shaped(k, n, dtype=dtype), *extras, **options)


def fused(name, op_of, epilogue, wrong):
    """A GEMM whose epilogue is computed as `wrong`."""
    CASES[name] = (op_of(epilogue=epilogue), *(lambda a, b, *d, f=f: f(a @ b, *d) for f in (epilogue, wrong)))


def less_one_product(a, b):
    """In a single element of the result."""
    c, k = a @ b, len(b) * 2 // 3
    c[-1, -1] -= a[-1, k] * b[k, -1]
    return c


def through(dtype, x):
    return x.astype(dtype).astype(f32)


for dtype, out, k in [
    (f16, f16, 3),
    (f16, f16, 4096),
    (f16, f32, 300_000),
    (bf16, bf16, 300_000),
    (f32, f32, 20_000),
    (f64, f64, 1000),
    (fp8, fp8, 20_000),
    (i8, i8, 1000),
    (i8, f16, 20_000),
]:
    name = f"one product of {k}, {np.dtype(dtype)} to {np.dtype(out)}"
    CASES[name] = gemm(2, 2, k, dtype=dtype, out_dtype=out), np.matmul, less_one_product

for name, wrong in {
    "a product counted twice": lambda a, b: a @ b + a[:, :1] @ b[:1],
    "a step of K skipped": lambda a, b: changed(a, np.s_[:, 64:96]) @ b,
    "a stale column of A": lambda a, b: changed(a, np.s_[:, -1], a[:, -33]) @ b,
    "two rows of A swapped in one step": lambda a, b: changed(a, np.s_[:2, -8:], a[1::-1, -8:]) @ b,
    "A and B swapped": lambda a, b: b.T @ a.T,
    "halves of K rounded before they are added": lambda a, b: sum(through(f16, a[:, i::2] @ b[i::2]) for i in (0, 1)),
    "operands narrowed": lambda a, b: through(bf16, a) @ b,
    "the last element unwritten": lambda a, b: changed(a @ b, (-1, -1), np.nan),
}.items():
    CASES[name] = gemm(8, 8, 1024 if "halves" in name else 30_000), np.matmul, wrong

CASES["f32 through tf32"] = gemm(8, 8, 256, dtype=f32), np.matmul, lambda a, b: through(f16, a) @ b
CASES["f64 summed in f32"] = gemm(8, 8, 256, dtype=f64), np.matmul, lambda a, b: (a @ b).astype(f32)
CASES["int8 read as unsigned"] = gemm(8, 8, 64, dtype=i8, out_dtype=np.int32), np.matmul, lambda a, b: a % 256 @ b
CASES["rounding toward zero"] = (
    gemm(8, 8, 64, dtype=bf16),
    np.matmul,
    lambda a, b: ((a @ b).view("i4") & -65536).view(f32),
)
CASES["an accumulating sum doubled"] = (
    gemm(8, 8, 64, out=shaped(8, 8), accumulate=True),
    np.matmul,
    lambda a, b: 2 * a @ b,
)

biased = functools.partial(gemm, 16, 16, 64, shaped(16))
fused("no bias", biased, lambda c, d: c + d, lambda c, d: c)
fused("the bias along rows", biased, lambda c, d: c + d, lambda c, d: c + d[:, None])
fused("rounding before the epilogue", biased, lambda c, d: c + d, lambda c, d: through(f16, c) + d)
fused("relu before the bias", biased, lambda c, d: ck.relu(c + d), lambda c, d: ck.relu(c) + d)
fused("fast_gelu for gelu", biased, lambda c, d: ck.gelu(c + d), lambda c, d: ck.fast_gelu(c + d))
fused(
    "a limit far away left out", biased, lambda c, d: ck.clip(c + d, -5000, 5000), lambda c, d: ck.minimum(c + d, 5000)
)
fused("a tie taken the wrong way", biased, lambda c, d: ck.where(c > 3, c, d), lambda c, d: ck.where(c >= 3, c, d))
long = functools.partial(gemm, 4, 4, 100_000, shaped(4, dtype=bf16), dtype=bf16)
fused("no bias beside large sums", long, lambda c, d: c + d, lambda c, d: c)
fused("no bias inside tanh", long, lambda c, d: ck.tanh(c + d), lambda c, d: ck.tanh(c))
fused("sign for tanh", long, lambda c, d: d * ck.tanh(c), lambda c, d: d * np.sign(c))
bilinear = functools.partial(gemm, 8, 8, 64, shaped(8, 8), 1.0, 1.0)
fused("scalars swapped", bilinear, lambda c, d, x, y: x * c + y * d, lambda c, d, x, y: y * c + x * d)

bytes_in = functools.partial(gemm, 8, 8, 1024, shaped(8, dtype=f32), 1.0, dtype=i8, out_dtype=i8)


def requantized(c, d, scale, rounding=ck.rint, low=-128):
    return ck.clip(rounding(scale * c + d), low, 127)


fused("int8 with no bias", bytes_in, requantized, lambda c, d, s: requantized(c, 0, s))
fused("int8 with its scale off by 1%", bytes_in, requantized, lambda c, d, s: requantized(c, d, 1.01 * s))
fused("int8 truncated", bytes_in, requantized, functools.partial(requantized, rounding=np.trunc))
fused("int8 limited to -127", bytes_in, requantized, functools.partial(requantized, low=-127))
fused(
    "int8 with a fixed scale and no bias",
    bytes_in,
    lambda c, d, s: requantized(c, d, 0.5),
    lambda c, d, s: requantized(c, 0, 0.5),
)

for name, epilogue in {"relu": ck.relu, "relu of minus c": lambda c: ck.relu(-c), "sigmoid": ck.sigmoid}.items():
    ways = (lambda a, b, f=f, g=epilogue: g(f(a, b)) for f in (np.matmul, less_one_product))
    CASES[f"one product under {name}"] = (gemm(2, 2, 50_000, epilogue=epilogue), *ways)

scaled = ck.elementwise(lambda w, s: w * s, shaped(50_000, 2, dtype=i8), shaped(2), dtype=f16)
CASES["one product of dequantised weights"] = (
    ck.Gemm.like(shaped(2, 50_000), scaled, out_dtype=f32),
    *(lambda a, w, s, f=f: f(a, through(f16, w * s)) for f in (np.matmul, less_one_product)),
)

groups = ck.GroupedGemm.like([shaped(8, 8)], [shaped(8, 8)], 1.0, epilogue=lambda c, s: s * c)
CASES["one product in the last group"] = (
    groups,
    lambda a, b, s: s * (a @ b),
    lambda a, b, s: s * (less_one_product(a, b) if len(b) > 240 else a @ b),
)
CASES["the tail of an odd K"] = (
    gemm(8, 8, 8, dynamic="mnk"),
    np.matmul,
    lambda a, b: (a if len(b) % 2 == 0 else changed(a, np.s_[:, -1])) @ b,
)


def reduced(name, kind, n, wrong, function=None):
    op = ck.GemmReduce.like(shaped(2, 8), shaped(8, n), reductions=[ck.RowReduction(kind, function)])
    right = getattr(np, kind)
    ways = (lambda a, b, f=f: (a @ b, f((function or np.asarray)(a @ b), axis=1)) for f in (right, wrong))
    CASES[name] = (op, *ways)


reduced("one column of a sum", "sum", 100_000, lambda c, axis: c[:, 1:].sum(axis))
reduced(
    "one column of a mean square", "mean", 50_000, lambda c, axis: changed(c, np.s_[:, 7]).mean(axis), lambda c: c * c
)
reduced("a mean over the padded row", "mean", 50_000, lambda c, axis: c.sum(axis) / 50_001)
reduced("a sum of rounded elements", "sum", 16, lambda c, axis: through(f16, c).sum(axis))
reduced("the last column of a maximum", "max", 5000, lambda c, axis: c[:, :-1].max(axis))
reduced("the first column of a minimum", "min", 5000, lambda c, axis: c[:, 1:].min(axis))
reduced("a maximum that starts at zero", "max", 100, lambda c, axis: c.max(axis, initial=0))

GEOMETRY = {"layout": "NHWC", "padding": 1}
for channels in (1, 8192):
    x, w = shaped(1, 3, 3, channels, dtype=bf16), shaped(2, 3, 3, channels, dtype=bf16)
    forward = ck.Conv.like(x, w, **GEOMETRY)
    CASES[f"one weight of {channels} channels"] = forward, conv, lambda x, w: conv(x, changed(w, (-1, 0, 2, -1)))
    CASES[f"one pixel of {channels} channels"] = forward, conv, lambda x, w: conv(changed(x, (0, 2, 2, 0)), w)
    CASES[f"one gradient of {channels} filters"] = (
        ck.ConvBackwardData.like(x, w.transpose(3, 1, 2, 0), input_shape=(1, 3, 3, 2), **GEOMETRY),
        backward_data,
        lambda dy, w: backward_data(changed(dy, (0, 0, 1, -1)), w),
    )
forward = ck.Conv.like(shaped(2, 5, 5, 4), shaped(3, 3, 3, 4), **GEOMETRY)
CASES["a flipped filter"] = forward, conv, lambda x, w: conv(x, w[:, ::-1, ::-1])
CASES["padding read from the next row"] = (
    forward,
    conv,
    lambda x, w: np.einsum("nhwcyx,kyxc->nhwk", windows(x, (3, 3), mode="wrap"), w),
)
for images, side in ((1, 300), (128, 28)):
    x = shaped(images, side, side, 1, dtype=bf16)
    op = ck.ConvBackwardWeight.like(x, x, weight_shape=(1, 3, 3, 1), **GEOMETRY)
    for name, where in {"one product": (-1, -1, -1), "a corner of every image": np.s_[:, 0, 0]}.items():
        CASES[f"{name} in the weight gradient of {images}"] = (
            op,
            backward_weight,
            lambda x, dy, where=where: backward_weight(x, changed(dy, where)),
        )


def attending(queries, keys, *optional, dtype=f16, **options):
    q, k = shaped(queries, 8, dtype=dtype), shaped(keys, 8, dtype=dtype)
    return ck.Attention.like(q, k, k, *optional, **options)


def masked(visible):
    return lambda q, k, v: attention(q, k, v, visible=visible(np.arange(len(q))[:, None], np.arange(len(k))))


def with_a_key_of_zeros(q, k, v):
    return attention(q, *(np.pad(x, ((0, 1), (0, 0))) for x in (k, v)))


many = attending(2, 50_000, dtype=bf16)
CASES["one key of many"] = many, attention, masked(lambda m, n: n != 30_000)
CASES["a tile of keys, for one query"] = many, attention, masked(lambda m, n: (n // 64 != 99) | (m == 0))
CASES["one value of many"] = many, attention, lambda q, k, v: attention(q, k, changed(v, (-1, 0)))
CASES["a key from past the end"] = many, attention, with_a_key_of_zeros
causal, aligned = attending(400, 400, causal=True, dtype=bf16), attending(3, 20_000, causal="bottom_right", dtype=bf16)
CASES["the diagonal hidden from the last query"] = (
    causal,
    masked(np.greater_equal),
    masked(lambda m, n: n <= m - (m == 399)),
)
CASES["one key too many for one query"] = causal, masked(np.greater_equal), masked(lambda m, n: n <= m + (m == 383))
CASES["the mask off by one"] = aligned, *(masked(lambda m, n, last=last: n <= m + last) for last in (19_997, 19_996))
with_bias = attending(8, 64, shaped(8, 64), 1.0)
CASES["the bias scaled"] = with_bias, attention, lambda q, k, v, b, s: attention(q, k, v, b * s, s)
CASES["weights rounded to bf16"] = with_bias, attention, functools.partial(attention, dtype=bf16)
CASES["no zeros for a hidden row"] = (
    with_bias,
    attention,
    lambda q, k, v, b, s: attention(q, k, v, np.maximum(b, -1e9), s),
)
CASES["one product of a score"] = attending(2, 5000), attention, lambda q, k, v: attention(changed(q, (1, 7)), k, v)

CASES["a permute that moves nothing"] = ck.Permute.like(shaped(8, 8), (1, 0)), np.transpose, np.asarray
CASES["a saturated function"] = (
    ck.Permute.like(shaped(8, 8), (1, 0), lambda x: ck.tanh(4096 * x)),
    *(lambda x, factor=factor: np.tanh(factor * x.T) for factor in (4096, 4000)),
)


@pytest.mark.draws(1)
@pytest.mark.parametrize("name", CASES)
def test_the_right_result_passes_and_the_wrong_one_fails(name, seed):
    op, right, wrong = CASES[name]
    verify(op, right, seed=seed)
    with pytest.raises(ck.VerificationError):
        verify(op, wrong, seed=seed)


@pytest.mark.parametrize("chip", ["gfx90a", "gfx1100"])
@pytest.mark.parametrize("name", ["one product of 300000, float16 to float32", "one key of many"])
def test_what_is_allowed_for_an_inexact_chip_hides_no_term(name, chip):
    op, _, wrong = CASES[name]
    with pytest.raises(ck.VerificationError):
        verify(op, wrong, chip=chip)


def test_the_users_data_does_not_have_to_show_the_fault():
    zeros = np.zeros((8, 8), f16)
    with pytest.raises(ck.VerificationError, match=r"out\[7, 7\] is .* It was run on random data\.$"):
        verify(gemm(8, 8, 8), less_one_product, zeros, zeros)


def test_a_fault_that_only_the_users_data_shows():
    a, b = changed(random(8, 8), (2, 3), np.nan), random(8, 8)
    with pytest.raises(ck.VerificationError, match=r"8 of 64 elements .* not in \[nan, nan\]$"):
        verify(gemm(8, 8, 8, epilogue=ck.relu), lambda a, b: np.fmax(a @ b, 0), a, b)


def test_subnormal_factors_may_count_as_zero_on_gfx90a_alone():
    a, b = np.full((4, 8), 2**-16, f16), np.ones((8, 4), f16)

    def flushing(a, b):
        return np.where(np.abs(a) < 2**-14, 0, a) @ b

    verify(gemm(4, 4, 8), flushing, a, b, chip="gfx90a")
    with pytest.raises(ck.VerificationError):
        verify(gemm(4, 4, 8), flushing, a, b, chip="gfx942")


def test_one_product_shows_against_a_reference_function_too():
    op = gemm(2, 2, 300_000, out_dtype=f32)
    verify(op, np.matmul, reference=np.matmul)
    with pytest.raises(ck.VerificationError):
        verify(op, less_one_product, reference=np.matmul)
