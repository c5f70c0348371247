"""The `iree` pipeline through the public API, against numpy in float64."""

import dataclasses
import itertools
import math

import ml_dtypes
import numpy as np
import pytest

import ck_mlir as ck
from ck_mlir import pipelines
from ck_mlir.compiler import compile_module
from ck_mlir.dlpack import aligned_bytes
from ck_mlir.runtime import open_device

IREE = ck.Schedule(pipeline="iree")
CK_BILINEAR = ck.Schedule(pipeline="iree", block=(256, 128, 32), waves=(2, 2), mma=(32, 32, 8))
FP8 = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz]


@pytest.fixture(params=["cpu", "emulator:gfx942", "cuda"])
def device(request):
    if request.param == "cuda":
        try:
            open_device("cuda")
        except ck.DeviceError:
            pytest.skip("needs an NVIDIA GPU")
    return request.param


@pytest.fixture
def random():
    generator = np.random.default_rng(0)

    def sample(dtype, *shape):
        if np.dtype(dtype).kind == "i":
            return generator.integers(-128, 128, shape).astype(dtype)
        return generator.standard_normal(shape).astype(dtype)

    return sample


def wide(x):
    return np.asarray(x).astype(np.float64)


def assert_close(actual, expected):
    """Within one rounding to the result's type, and the rounding of short sums."""
    eps = float(ml_dtypes.finfo(actual.dtype).eps)
    sums = 16 * min(eps, 2**-23) * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(wide(actual), expected, rtol=eps, atol=sums)


def bilinear(c, d, alpha, beta):
    return alpha * c + beta * d


def blank_gemm(dtype, m=256, n=256, k=256, **options):
    return ck.Gemm.like(np.empty((m, k), dtype), np.empty((n, k), dtype).T, **options)


def compile_text(text, device):
    return ck.compile(text, target=open_device(device).target, schedule=IREE)


# Storage


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_bilinear_gemm_may_overwrite_d(device, random, dtype):
    a, b, d = random(dtype, 67, 35), random(dtype, 45, 35).T, random(dtype, 67, 45)
    expected = 0.5 * wide(a) @ wide(b) - 0.25 * wide(d)
    ck.gemm(a, b, d, 0.5, -0.25, epilogue=bilinear, out=d, device=device, schedule=IREE)
    assert_close(d, expected)


def test_strided_tensors_are_read_and_written_where_they_lie(device, random):
    a, b = random(np.float32, 40, 60)[:, :50:2], np.broadcast_to(random(np.float32, 25, 1), (25, 33))
    memory = np.full((33, 48), 7, np.float32)
    ck.gemm(a, b, out=memory[:, :40].T, device=device, schedule=IREE)
    assert_close(memory[:, :40].T, wide(a) @ wide(b))
    assert (memory[:, 40:] == 7).all()


def test_accumulate_adds_to_the_output(device, random):
    a, b, out = random(np.float32, 20, 30), random(np.float32, 30, 10), random(np.float32, 10, 20).T
    expected = wide(out) + wide(a) @ wide(b)
    ck.gemm(a, b, out=out, accumulate=True, device=device, schedule=IREE)
    assert_close(out, expected)


def test_one_kernel_serves_groups_of_any_size_even_empty(device, random):
    sizes = [(5, 7, 3), (130, 17, 70), (4, 6, 0), (0, 3, 2), (1, 1, 1)]
    a, b = [random(np.float32, m, k) for m, _, k in sizes], [random(np.float32, k, n) for _, n, k in sizes]
    results = ck.grouped_gemm(a, b, epilogue=lambda c: c + 1, device=device, schedule=IREE)
    for x, y, result in zip(a, b, results, strict=True):
        assert_close(result, wide(x) @ wide(y) + 1)


def test_a_sum_of_no_terms_is_zero(device):
    out = np.ones((7, 5), np.float32)
    ck.gemm(np.ones((7, 0), np.float32), np.ones((0, 5), np.float32), out=out, device=device, schedule=IREE)
    assert not out.any()


def test_row_reductions_see_d_before_it_is_overwritten(device, random):
    a, b, d = random(np.float32, 37, 20), random(np.float32, 20, 45), random(np.float32, 37, 45)
    c = wide(a) @ wide(b) + wide(d)
    results = ck.gemm_reduce(a, b, d, epilogue=lambda c, d: c + d, out=d, device=device, schedule=IREE)
    for result, expected in zip(results, (c, c.mean(1), (c * c).mean(1)), strict=True):
        assert_close(result, expected)


# Ops and types


def test_contraction_over_several_axes_is_exact_in_int8(device, random):
    a, b = random(np.int8, 3, 20, 4, 9), random(np.int8, 9, 3, 4, 17)
    result = ck.contract("gmkl,lgkn->mgn", a, b, out_dtype=np.int32, device=device, schedule=IREE)
    np.testing.assert_array_equal(result, np.einsum("gmkl,lgkn->mgn", wide(a), wide(b)))


def test_mixed_types_are_widened_exactly_after_the_prologue(device, random):
    a, scale, b = random(np.float16, 20, 30), random(np.float16, 30), random(ml_dtypes.bfloat16, 30, 10)
    result = ck.gemm(ck.elementwise(lambda x, s: x * s, a, scale), b, device=device, schedule=IREE)
    assert_close(result, wide(a * scale) @ wide(b))


def test_the_three_convolutions(device, random):
    x, w, dy = random(np.float32, 2, 9, 2, 5), random(np.float32, 2, 6, 3, 5), random(np.float32, 2, 5, 2, 6)
    reads = np.zeros((5, 3, 9))  # whether an output position and a tap read an input position
    for output, tap in itertools.product(range(5), range(3)):
        if 0 <= 2 * output + tap - 1 < 9:
            reads[output, tap, 2 * output + tap - 1] = 1
    options = {"layout": "NWGC", "stride": 2, "padding": 1, "device": device, "schedule": IREE}
    assert_close(ck.conv(x, w, **options), np.einsum("oti,nigc,gktc->nogk", reads, x, w))
    dx = ck.conv_backward_data(dy, w, input_shape=x.shape, **options)
    assert_close(dx, np.einsum("oti,nogk,gktc->nigc", reads, dy, w))
    dw = ck.conv_backward_weight(x, dy, weight_shape=w.shape, **options)
    assert_close(dw, np.einsum("oti,nigc,nogk->gktc", reads, x, dy))


def test_a_convolution_that_reads_only_padding_is_zero(device, random):
    x, w = random(np.float16, 2, 1, 4), random(np.float16, 8, 1, 4)
    y = np.ones((2, 1, 8), np.float16)
    ck.conv(x, w, layout="NWC", stride=3, padding=1, out=y, device=device, schedule=IREE)
    assert not y.any()


def on_cpu(function, *columns, **options):
    """`function` of each row of `columns`, as the epilogue of a product of zeros."""
    zeros = np.zeros((len(columns[0]), 1), np.float64 if columns[0].dtype == np.float64 else np.float32)
    extras = [column[:, None] for column in columns]
    return ck.gemm(zeros, zeros[:1], *extras, epilogue=lambda _, *x: function(*x), device="cpu", **options)[:, 0]


@pytest.mark.parametrize("dtype", FP8)
def test_fp8_converts_every_value_and_every_tie(dtype):
    codes = np.arange(256, dtype=np.uint8).view(dtype)
    np.testing.assert_array_equal(on_cpu(lambda x: x, codes), codes.astype(np.float32))

    values = np.unique(codes.astype(np.float32)[np.isfinite(codes.astype(np.float32))])
    ties = (values[1:] + values[:-1]) / 2
    x = np.concatenate([values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    x = np.append(x, np.float32([1e30, -np.inf, np.nan]))
    expected = np.clip(x, values[0], values[-1]).astype(dtype)
    np.testing.assert_array_equal(wide(on_cpu(lambda x: x, x, out_dtype=dtype)), wide(expected))


def test_f64_is_rounded_once_on_the_way_to_f16():
    x = np.array([1 + 2**-11 + 2**-40, -1 - 3 * 2**-11 + 2**-40, 1 + 2**-11, 1e300, np.nan])
    expected = [1 + 2**-10, -1 - 2**-10, 1, np.inf, np.nan]
    np.testing.assert_array_equal(on_cpu(lambda x: x, x, out_dtype=np.float16), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_keep_their_precision_and_special_values(random, dtype):
    special = np.array([0, 1, -1, 2, -3, 0.5, -0.5, 1e-9, np.inf, -np.inf, np.nan], dtype)
    x = np.concatenate([np.repeat(special, len(special)), 2 * random(dtype, 500)])
    y = np.concatenate([np.tile(special, len(special)), random(dtype, 500)])
    references = [np.exp, np.log, np.tanh, np.vectorize(lambda x: math.erf(x / math.sqrt(2)))]
    with np.errstate(all="ignore"):
        exp, log, tanh, erf = (reference(wide(x)) for reference in references)
        expected = [exp, log, tanh, wide(x) * (1 + erf) / 2, wide(x) ** wide(y), np.maximum(wide(x), 0)]

    def pick(which, x, y):
        result = ck.relu(x)
        for number, value in enumerate([ck.exp(x), ck.log(x), ck.tanh(x), ck.gelu(x), x**y]):
            result = ck.where(which == number, value, result)
        return result

    eps = np.finfo(dtype).eps
    for number, values in enumerate(expected):
        cancellation = 16 * eps if number == 3 else 0  # of gelu's 1 + erf
        actual = on_cpu(pick, np.full_like(x, number), x, y)
        np.testing.assert_allclose(actual, values, rtol=64 * eps, atol=cancellation, err_msg=f"function {number}")


# Hand-written linalg


def test_named_products_in_a_chain_with_an_initial_value(device, random):
    kernel = compile_text(
        """!t = tensor<32x32xf32>
        func.func @chain(%a: !t, %b: !t {ck.strides = [1, 32]}) -> !t {
          %p = linalg.matmul ins(%a, %a : !t, !t) outs(%b : !t) -> !t
          %q = linalg.matmul ins(%p, %b : !t, !t) outs(%a : !t) -> !t
          return %q : !t
        }""",
        device,
    )
    a, b = random(np.float32, 32, 32), random(np.float32, 32, 32).T
    assert_close(kernel(a, b, device=device), (wide(a) @ wide(a) + b) @ wide(b) + a)


def test_an_input_is_not_updated_in_place(device, random):
    kernel = compile_text(
        """func.func @rows(%a: tensor<16x40xf32>, %v: tensor<16xf32>) -> (tensor<16xf32>, tensor<16xf32>) {
          %r = linalg.reduce { arith.addf } ins(%a : tensor<16x40xf32>) outs(%v : tensor<16xf32>) dimensions = [1]
          return %r, %v : tensor<16xf32>, tensor<16xf32>
        }""",
        device,
    )
    a, v = random(np.float32, 16, 40), aligned_bytes(64).view(np.float32)  # the CPU borrows aligned memory
    v[:] = original = random(np.float32, 16)
    sums, copy = kernel(a, v, device=device)
    assert_close(sums, wide(a).sum(1) + original)
    np.testing.assert_array_equal([v, copy], [original, original])
    assert ("no spec" in kernel.note) == (device != "cpu")


# Specs


def test_cks_bilinear_instance_is_one_mfma_kernel_without_scratch():
    a, b, d = (np.empty(shape, np.float16) for shape in [(3840, 4096), (4096, 4096), (3840, 4096)])
    kernel = ck.compile(ck.Gemm.like(a, b.T, d, 0.5, 0.5, epilogue=bilinear), "gfx942", CK_BILINEAR)
    assert (kernel.schedule, kernel.note) == (CK_BILINEAR, "")
    assert (len(kernel.resources.kernels), kernel.resources.threads, kernel.resources.scratch_bytes) == (1, 256, 0)
    assert "v_mfma_f32_32x32x8_f16" in kernel.asm
    assert "i64 64)" not in kernel.stages["llvm"], "it assumes more alignment than buffers have"


def test_the_schedule_decides_the_grid_and_the_instruction_count(random):
    a, b, d = random(np.float16, 512, 96), random(np.float16, 256, 96).T, random(np.float16, 512, 256)
    with ck.record() as launches:
        e = ck.gemm(a, b, d, 0.5, 2, epilogue=bilinear, device="emulator:gfx942", schedule=CK_BILINEAR)
    assert_close(e, 0.5 * wide(a) @ wide(b) + 2 * wide(d))
    assert [(math.prod(x.grid), x.mma_count) for x in launches] == [(4, 512 * 256 * 96 // (32 * 32 * 8))]


@pytest.mark.parametrize(
    ("target", "dtype", "instruction", "remark"),
    [
        ("gfx908", np.float64, "v_fma_f64", "off the matrix cores"),
        ("gfx90a", ml_dtypes.float8_e4m3fn, "v_mfma_f32_32x32x8f16", "widens"),
        ("gfx950", ml_dtypes.bfloat16, "v_mfma_f32_32x32x16_bf16", ""),
        ("sm_90a", np.float16, "mma.sync", ""),
        ("sm_90a", np.float32, "fma.rn.f32", "off the matrix cores"),
        ("sm_90a", np.float64, "fma.rn.f64", "off the matrix cores"),
    ],
)
def test_each_type_gets_an_exact_instruction_and_says_if_it_is_slow(target, dtype, instruction, remark):
    kernel = ck.compile(blank_gemm(dtype), target, IREE)
    assert instruction in kernel.asm and "tf32" not in kernel.asm
    assert remark in kernel.note if remark else not kernel.note


@pytest.mark.parametrize(
    ("target", "dtype", "schedule", "message"),
    [
        (
            "gfx942",
            np.float16,
            "block=256x256x128",
            "block=(256, 256, 128) needs 131072 bytes of LDS; gfx942 has 65536. Try block=(256, 256, 64).",
        ),
        ("gfx942", np.float16, "block=96x64x32,waves=2x2,mma=32x32x8", "Try block=(128, 64, 32)."),
        ("gfx942", np.float16, "block=256x256x32,waves=1x1", "needs 1024 accumulator registers"),
        ("gfx942", np.float16, "waves=8x4", "2048 threads"),
        ("gfx942", np.float16, "mma=32x32x16", "Use mma=(32, 32, 8) or mma=(16, 16, 16)."),
        ("gfx942", np.float16, "split_k=4", "split_k=4 is beyond the iree pipeline"),
        ("gfx942", np.float16, "stream_k=304", "stream_k="),
        ("gfx942", np.float16, "scheduler=interwave", "scheduler='interwave'"),
        ("sm_90a", np.float32, "mma=16x8x16", "no matrix instruction on sm_90a"),
        ("cpu", np.float32, "block=64x64x16", "no meaning on the CPU"),
    ],
)
def test_a_schedule_that_cannot_apply_is_refused(target, dtype, schedule, message):
    with pytest.raises(ck.ScheduleError) as refusal:
        ck.compile(blank_gemm(dtype), target, ck.Schedule.parse(f"pipeline=iree,{schedule}"))
    assert message in str(refusal.value)


def test_a_dropped_spec_is_noticed():
    kernel = ck.compile(blank_gemm(np.float16), "gfx942", CK_BILINEAR)
    program, binary = kernel._program, kernel._binary
    misspelt = program.module.replace("compilation_info = ", "compilation_hint = ")
    with pytest.raises(ck.CompileError, match="ignored the schedule"):
        pipelines.check_applied(program, compile_module(misspelt, program.flags))
    with pytest.raises(ck.CompileError, match="32x32x8 instruction"):
        pipelines.check_applied(program, dataclasses.replace(binary, assembly="v_fma_f32"))
