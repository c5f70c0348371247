"""Scaled and packed operands, against float64."""

import warnings

import ml_dtypes
import numpy as np
import pytest
from quantized_support import (
    AWQ_ORDER,
    E8M0,
    NIBBLES,
    assert_product,
    data_of,
    quantized,
    scales_of,
    spread,
    words_of,
)

import ck_mlir as ck
from ck_mlir.inspect.main_loop_mix import main_loop, mix
from support import FNUZ, OCP, bf16, f16, f32, i8, is_hopper, shaped, target_of

E4M3 = OCP[0]
CHIPS = ("gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
MX = {"scale_type": E8M0, "word": np.uint8}
FORMATS = {
    "fp8_blocks": ({"kind": E4M3, "block": (1, 128)}, {"kind": E4M3, "block": (128, 128)}),
    "int8_rows_int4_groups": ({"kind": i8, "block": (1, None)}, {"kind": "int4", "block": (64, 1)}),
    "gptq": ({"kind": f16}, {"kind": "uint4", "block": (128, 1), "scale_type": f16, "zero": "uint4", "layout": "R"}),
    "mxfp8_mxfp4": ({"kind": E4M3, "block": (1, 32), **MX}, {"kind": "fp4", "block": (32, 1), **MX}),
}


def pytest_generate_tests(metafunc):
    if "where" in metafunc.fixturenames:
        given = metafunc.config.getoption("--device")
        metafunc.parametrize("where", [given] if given else ["cpu", *(f"emulator:{chip}" for chip in CHIPS)])


def operands(random, a, b, m, n, k):
    return (
        quantized(random, shape=(m, k), k_axis=1, **{"layout": "R", **a}),
        quantized(random, shape=(k, n), k_axis=0, **{"layout": "C", **b}),
    )


def run(a, b, device, dtype=f32, schedule=None, **options):
    """Into a poisoned result. Gives that, and how precisely the kernel's instruction sums."""
    op = ck.Gemm.like(a, b, out_dtype=dtype, **options)
    kernel = ck.compile(op, target_of(device), schedule)
    out = np.full(ck.Gemm.like(a, b)._out.shape, np.nan, dtype)
    kernel(a, b, out=out, device=device)
    mmas = [x.mma for entry in kernel._program.entries for x in entry.dispatches if x.mma]
    return out, 2.0**-9 if is_hopper(device) and any(x.a.is_fp8 for x in mmas) else 2.0**-20


def check(a, b, device, **options):
    out, precision = run(a[0], b[0], device, **options)
    assert_product(out, a[1], b[1], precision)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_with_ragged_blocks_and_scales_of_zero_and_nan(name, where):
    (a, a_values), (b, b_values) = operands(np.random.default_rng(0), *FORMATS[name], 21, 136, 288)
    factors = np.ones(b.scales.shape)
    factors[1, 0], factors[-1, -1] = b.scales.dtype == E8M0, np.nan  # E8M0 has no zero
    b.scales[...] = b.scales.astype(float) * factors
    schedule = None if where == "cpu" or is_hopper(where) else "block=16x32x128,waves=1x2"
    check((a, a_values), (b, b_values * spread(factors, b.block, b_values.shape)), where, schedule=schedule)


def draw_operand(random, k_axis, is_weight):
    def one_of(*options):
        return options[random.integers(len(options))]

    kind = one_of(*OCP, E4M3, FNUZ[0], i8, *NIBBLES, *([np.uint8] if is_weight else [f16, bf16] * 3))
    if kind in (f16, bf16) and random.random() < 0.9:
        return {"kind": kind, "layout": one_of("R", "R", "C")}
    block = one_of(1, 1, 128, 48, None), one_of(32, 32, 128, 128, 64, 16, 96, 256, None, None, 8)
    is_whole = kind in (i8, np.uint8, "uint4", "int4")
    return {
        "kind": kind,
        "layout": one_of("R", "C"),
        "block": None if kind in NIBBLES and random.random() < 0.1 else block if k_axis else block[::-1],
        "scale_type": one_of(f32, f32, f16, bf16, E8M0, E8M0, E8M0, E4M3),
        "zero": one_of(None, None, 8, np.uint8, i8, f16) if is_whole else None,
        "word": one_of(np.uint8, np.int32, np.int32, np.int16, np.int64),
    }


@pytest.mark.draws(5)
@pytest.mark.usefixtures("device")
def test_drawn_formats_sizes_and_schedules(seed, request):
    random = np.random.default_rng(seed)
    device = request.config.getoption("--device") or f"emulator:{('gfx950', *CHIPS[2:4], *CHIPS)[seed % 9]}"
    formats = draw_operand(random, 1, False), draw_operand(random, 0, True)
    m, n, k = int(random.integers(1, 150)), int(random.integers(1, 200)), 16 * int(random.integers(1, 40))
    schedule = (None, None, "split_k=3", "stream_k=5")[random.integers(4)] if device != "cpu" else None
    a, b = operands(random, *formats, m, n, k)
    options = {"dtype": (f32, bf16)[seed % 2]}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*spills")
        warnings.filterwarnings("ignore", ".*iree pipeline")  # Radeons and Hopper have no instruction for f32
        try:
            check(a, b, device, schedule=schedule, **options)
        except ck.ScheduleError as refusal:
            assert "beyond the iree pipeline" in str(refusal)


def test_awqs_tensors_as_they_are(device):
    random, (k, n) = np.random.default_rng(1), (256, 72)
    codes, zeros = random.integers(0, 16, (k, n)), random.integers(0, 16, (k // 64, n))
    scales = scales_of(random, (k, n), (64, 1), f16)
    data, zero = (ck.packed(words_of(x, 1, order=AWQ_ORDER), "uint4", interleaved=True) for x in (codes, zeros))
    values = (codes - zeros.repeat(64, 0)) * spread(scales, (64, 1), (k, n))
    x, x_values = data_of(random, f16, (5, k), 1, "R")
    result = ck.gemm(x, ck.scaled(data, scales, (64, 1), zero), device=device)
    assert result.dtype == f16
    assert_product(result, x_values, values)


def test_every_ocp_code_on_a_chip_that_multiplies_fnuz():
    codes = np.arange(256, dtype=np.uint8).view(E4M3)
    a = np.zeros((256, 32), E4M3)
    a[np.arange(256), np.arange(256) % 32] = codes
    kernel = ck.compile(ck.Gemm.like(a, np.ones((32, 16), E4M3), out_dtype=f32), "gfx942", "block=64x16x32")
    assert "v_mfma_f32_16x16x32_fp8_fp8" in kernel.asm and "float8_e4m3fnuz" in kernel.note
    result = kernel(a, np.ones((32, 16), E4M3), device="emulator:gfx942")
    np.testing.assert_array_equal(result[:, 0], codes.astype(f32))


@pytest.mark.parametrize(
    ("name", "chip", "mma", "most"),
    [("fp8_blocks", "gfx942", "16x16x32", 7), ("mxfp8_mxfp4", "gfx950", "16x16x128", 9)],
)
def test_instructions_for_each_mfma(name, chip, mma, most):
    (a, _), (b, _) = operands(np.random.default_rng(0), *FORMATS[name], 256, 128, 1024)
    kernel = ck.compile(ck.Gemm.like(a, b), chip, f"block=256x128x128,waves=4x2,mma={mma},split_k=1")
    loop = main_loop(kernel.hsaco, "gemm")
    assert f"{mma}_f" in kernel.asm and len(loop) <= most * mix(loop)["MFMA"] and not kernel.resources.scratch_bytes


def test_every_small_float_is_widened_exactly(device):
    codes = np.arange(256, dtype=np.uint8)
    tensors = [codes.view(dtype) for dtype in (*OCP, E8M0)]
    results = ck.fuse(lambda *xs: [x.astype(f32) for x in xs])(*tensors, device=device)
    np.testing.assert_array_equal(results, [x.astype(f32) for x in tensors])


@pytest.mark.parametrize("schedule", ["block=64x64x64", "block=16x32x64,copy=none"])
def test_every_fp4_code_is_widened_exactly_with_every_scale_that_keeps_it_finite(schedule, device):
    codes, exponents = np.arange(32 * 253).reshape(32, 253) % 16, np.arange(253, dtype=np.uint8)[None]
    w = ck.packed(np.asfortranarray(words_of(np.tile(codes, (2, 1)), 0)), "fp4", 0)
    scales = np.vstack([exponents, exponents[:, ::-1]]).view(E8M0)
    options = {"device": device, "schedule": None if device == "cpu" else schedule}
    result = ck.gemm(np.eye(64, dtype=bf16), ck.scaled(w, scales, (32, 1)), out_dtype=f32, **options)
    np.testing.assert_array_equal(result, np.tile(NIBBLES["fp4"][codes], (2, 1)) * scales.astype(float).repeat(32, 0))


def test_batches_an_epilogue_and_a_run_time_m(device):
    random = np.random.default_rng(2)
    b, b_values = quantized(random, i8, (2, 160, 40), 1, "R", (None, 1))
    bias, kernel = random.standard_normal(40).astype(f32), None
    for m in (3, 70):
        data, values = data_of(random, i8, (2, m, 160), 2, "R")
        a = ck.scaled(data, 0.25)
        op = ck.Gemm.like(a, b, bias, epilogue=lambda c, bias: ck.relu(c + bias), dynamic="m")
        kernel = kernel or ck.compile(op, target_of(device), sizes={"m": 64})
        expected = np.maximum(0.25 * values @ b_values + bias, 0)
        np.testing.assert_allclose(kernel(a, b, bias, device=device), expected, rtol=1e-6, atol=1e-4)
    assert not any("m" in entry.multiples for entry in kernel._program.entries)


def test_int8_sums_that_i32_cannot_hold(device):
    a = np.full((1, 2**17 + 128), -128, i8)
    result = ck.gemm(ck.scaled(a, 1.0), ck.scaled(a.T, 0.5), device=device, schedule="split_k=64")
    assert result[0, 0] == a.size * 2**13


@pytest.mark.parametrize(
    "fault",
    [
        lambda a, b: (a, ck.scaled(b.data, b.scales, b.block, ck.packed(b.zero.words, "uint4", interleaved=True))),
        lambda a, b: (a, ck.scaled(ck.packed(b.data.words, "int4", 0), b.scales, b.block, b.zero)),
        lambda a, b: (a, ck.scaled(b.data, b.scales, (160, 1), b.zero)),
    ],
    ids=["order", "sign", "block"],
)
def test_verify_tells_a_format_from_its_neighbours(fault):
    (a, _), (b, _) = operands(np.random.default_rng(3), *FORMATS["gptq"], 8, 16, 256)
    kernel = ck.compile(ck.Gemm.like(a, b), "gfx942", "block=16x16x64")
    ck.verify(kernel)
    impostor = ck.Kernel(ck.Gemm.like(*fault(a, b)), kernel.mlir, kernel._program, kernel._binary)
    with pytest.raises(ck.VerificationError):
        ck.verify(impostor)


X, W, WORDS = shaped(8, 256, dtype=E4M3), shaped(256, 300, dtype=E4M3), shaped(32, 300, dtype=np.int32)


def ones(*shape, dtype=f32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("describe", "complaint"),
    [
        (lambda: (X, ck.scaled(W, ones(2, 2), (128, 128))), r"shape \(2, 2\).* needs \(2, 3\)"),
        (lambda: (X, ck.scaled(W, ones(3, 2), (128, 128))), "Transpose them"),
        (lambda: (ck.scaled(X, ones(1, 2), (1, 128)), W), r"needs \(8, 2\)"),
        (lambda: (ck.scaled(X, ones(8, 2)), W), "pass block="),
        (lambda: (ck.scaled(X, 1.0, (1, 128)), W), r"needs \(8, 2\)"),
        (lambda: (ck.scaled(X, ones(8, 8, dtype=np.uint8), (1, 32)), W), "float8_e8m0fnu"),
        (lambda: (ck.scaled(X, ones(8, 2), (1, 1, 128)), W), "has 3 axes"),
        (lambda: (ck.scaled(X, ones(8, 2), (1, 0)), W), "at least 1"),
        (lambda: (ck.scaled(X, ones(8, 2), 128), W), "must be a tuple"),
        (lambda: (X, ck.scaled(W, ones(2, 3), (128, 128), ones(3, 3))), r"zero points .* needs \(2, 3\)"),
        (lambda: (X, ck.scaled(W, 1.0, zero=np.inf)), "finite"),
        (lambda: (X, ck.scaled(W, 1.0, zero=1e39)), "that float32 holds"),
        (lambda: (X, ck.scaled(W, 1.0, zero=np.complex64(1j))), "a finite number"),
        (lambda: (X, ck.packed(WORDS, "int3")), "'int4' or 'uint4' or 'fp4'"),
        (lambda: (X, ck.packed(WORDS, "int4", 2)), "along axis 2"),
        (lambda: (X, ck.packed(WORDS, "int4", 1)), "K is 256 in a but 32 in b.* axis= of ck.packed"),
        (lambda: (X, ck.packed(W, "int4", 0)), "in ck.packed"),
        (lambda: (shaped(8, 256, dtype=float), ck.packed(WORDS, "int4", 0)), "beside a quantised"),
        (lambda: (X, ck.scaled(ck.scaled(W, 1.0), 2.0)), "the data of ck.scaled"),
    ],
)
def test_refusals(describe, complaint):
    with pytest.raises(ck.OperandError, match=complaint):
        ck.Gemm.like(*describe())


def test_what_cannot_take_a_quantised_operand():
    with pytest.raises(ck.OperandError, match="'k' cannot be left to run time"):
        ck.Gemm.like(X, ck.packed(WORDS, "int4", 0), dynamic="mk")
    with pytest.raises(ck.OperandError, match="only the A and B of a GEMM"):
        ck.Conv.like(ck.scaled(shaped(1, 8, 8), 1.0), shaped(8, 3, 8), layout="NWC")
    with pytest.raises(ck.OperandError, match="nothing is rounded to float8_e8m0fnu"):
        ck.compile(ck.fuse(lambda x: x.astype(ml_dtypes.float8_e8m0fnu)).like(ones(4)), "cpu")
