"""GEMM's features, each run as machine code and compared with float64."""

import ml_dtypes
import numpy as np
import pytest

import ck_mlir as ck
from ck_mlir import compiler, dialects
from support import (
    FNUZ,
    OCP,
    assert_close,
    bf16,
    f16,
    f32,
    f64,
    i8,
    is_emulated,
    is_hopper,
    matrix,
    random,
    target_of,
    wide,
)

CK_TILE = ck.Schedule(block=(256, 128, 32), waves=(2, 2), mma=(32, 32, 8))


def bilinear(c, d, alpha, beta):
    return alpha * c + beta * d


def test_bilinear_on_cks_tile(each_chip):
    a, b, d = random(512, 160), random(256, 160).T, random(512, 256)
    schedule = CK_TILE if target_of(each_chip).startswith("gfx9") else None
    with ck.record() as launches:
        e = ck.gemm(a, b, d, 0.5, -1.5, epilogue=bilinear, device=each_chip, schedule=schedule)
    a, b, d = wide(a, b, d)
    assert_close(e, 0.5 * (a @ b) - 1.5 * d, 160)
    if is_emulated(each_chip) and schedule:
        (launch,) = launches
        assert launch.grid == (4, 1, 1)
        assert launch.mma_counts == (4 * 32 * 5,) * 4


def fast_gelu(x):
    return x / (1 + np.exp(-2 * x * (0.035677 * x**2 + 0.797885)))


@pytest.mark.parametrize(
    ("epilogue", "expected"),
    [
        (lambda c, bias, r: ck.relu(c + bias) + r, lambda c, bias, r: np.maximum(c + bias, 0) + r),
        (lambda c, bias, r: ck.fast_gelu(0.2 * c + bias + r), lambda c, bias, r: fast_gelu(0.2 * c + bias + r)),
        (lambda c, bias, r: ck.silu(c) * r - bias, lambda c, bias, r: c / (1 + np.exp(-c)) * r - bias),
        (
            lambda c, bias, r: ck.where((r > 0) & ~(bias >= 1), ck.clip(c, -2, 3), np.tanh(c) / (1 + abs(r)) ** 2),
            lambda c, bias, r: np.where((r > 0) & (bias < 1), np.clip(c, -2, 3), np.tanh(c) / (1 + abs(r)) ** 2),
        ),
        (
            lambda c, bias, r: ck.log(1 + c * c) - ck.sqrt(abs(r)) + 2**bias,
            lambda c, bias, r: np.log(1 + c * c) - np.sqrt(abs(r)) + 2**bias,
        ),
    ],
    ids=["bias_relu_add", "add_add_fastgelu", "silu", "where", "log"],
)
def test_epilogues(device, epilogue, expected):
    a, b, bias, r = random(40, 64), random(64, 72), random(72), random(40, 72)
    e = ck.gemm(a, b, bias, r, epilogue=epilogue, device=device)
    a, b, bias, r = wide(a, b, bias, r)
    assert_close(e, expected(a @ b, bias, r), 64, scale=4)


@pytest.mark.parametrize("dtype", [f32, f64])
def test_activations_of_huge_sums(device, dtype):
    sums, zeros = np.array([-1e30, -3000, -90, 0, 90, 3000, 1e30, 1], dtype), np.zeros((8, 8), f16)
    e = ck.gemm(zeros, zeros, sums, epilogue=lambda c, x: ck.fast_gelu(x) + ck.silu(x), out_dtype=dtype, device=device)
    np.testing.assert_allclose(e[0], [0, 0, 0, 0, 180, 6000, 2e30, 0.841192 + 0.731059], rtol=1e-6, atol=1e-30)


def test_extra_operands_broadcast_and_have_their_own_types(device):
    a, b = random(2, 24, 32), random(32, 40)
    extras = random(24, 1, dtype=f32), random(2, 1, 40, dtype=bf16), random(dtype=f16), random(40, 24, dtype=i8).T
    e = ck.gemm(a, b, *extras, epilogue=lambda c, p, q, r, s: c * p + q - r + s, out_dtype=f32, device=device)
    a, b, p, q, r, s = wide(a, b, *extras)
    assert_close(e, a @ b * p + q - r + s, 32, scale=4)


@pytest.mark.parametrize("pipeline", ["tiled", "iree"])
def test_relu_and_row_maxima_keep_nan(device, pipeline):
    a, b = random(16, 32), random(32, 64)
    a[3, 5] = np.nan
    options = {"reductions": [ck.RowReduction("max")], "device": device, "schedule": f"pipeline={pipeline}"}
    e, maxima = ck.gemm_reduce(a, b, epilogue=ck.relu, **options)
    assert np.isnan(e[3]).all()
    assert np.isnan(maxima[3])
    assert_close(np.delete(maxima, 3), np.delete(np.matmul(*wide(a, b)).max(1), 3), 32)


def _types():
    plain = [(f16, f16, f32), (bf16, bf16, bf16), (f32, f32, f16), (f64, f64, f64), (i8, i8, np.int32)]
    return [*plain, (*FNUZ, FNUZ[0]), (*OCP[::-1], OCP[1]), (FNUZ[0], f16, f16)]


@pytest.mark.parametrize(("a_type", "b_type", "out_type"), _types(), ids=lambda t: np.dtype(t).name)
def test_types(device, a_type, b_type, out_type):
    a, b = random(40, 144, dtype=a_type), random(144, 48, dtype=b_type)
    # Hopper's own fp8 instruction is less exact, and has tests of its own.
    on_hopper = "pipeline=iree" if a_type in (f32, f64) else "mma=64x64x16" if a_type in OCP else None
    with ck.record() as launches:
        e = ck.gemm(a, b, out_dtype=out_type, device=device, schedule=on_hopper if is_hopper(device) else None)
    assert e.dtype == out_type
    assert_close(e, np.matmul(*wide(a, b)), 144)
    assert not is_emulated(device) or launches[0].mma_count > 0


@pytest.mark.parametrize(("chip", "dtype", "mnemonic"), [("gfx942", FNUZ[0], "fp8_fp8"), ("gfx950", OCP[1], "f8f6f4")])
def test_fp8_is_multiplied_as_fp8_where_the_chip_has_that_format(chip, dtype, mnemonic):
    kernel = ck.compile(ck.Gemm.like(random(32, 64, dtype=dtype), random(32, 64, dtype=dtype).T), chip)
    assert any(name.endswith(mnemonic) for name in ck.verify(kernel).launches[0].opcodes)


@pytest.mark.parametrize("dtype", [*FNUZ, *OCP], ids=lambda t: np.dtype(t).name)
def test_every_fp8_value_is_read_and_every_rounding_saturates(device, dtype):
    codes = np.arange(256, dtype=np.uint8).view(dtype).reshape(16, 16)
    largest = float(ml_dtypes.finfo(dtype).max)
    zeros, factors = np.zeros((4, 16, 8), f16), np.array([1, 1.0625, 0.53125, 300], f32).reshape(4, 1, 1)
    e = ck.gemm(
        zeros, np.zeros((8, 16), f16), codes, factors, epilogue=lambda c, x, y: x * y, out_dtype=dtype, device=device
    )
    expected = np.clip(codes.astype(f32) * factors, -largest, largest).astype(dtype)
    np.testing.assert_array_equal(e.astype(f32), expected.astype(f32))


def test_floats_saturate_at_the_ends_of_i32(device):
    values = np.array([np.inf, 2.0**31, 2**31 - 128, -(2.0**31), -1e20, np.nan, -1.75, 1.75], f32)
    e = ck.gemm(random(1, 8), random(8, 8), values, epilogue=lambda c, x: x, out_dtype=np.int32, device=device)
    assert e.tolist() == [[2**31 - 1, 2**31 - 1, 2**31 - 128, -(2**31), -(2**31), 0, -1, 1]]


def test_int8_wraps_unless_the_epilogue_saturates(device):
    a, b = random(32, 64, dtype=i8), random(64, 32, dtype=i8)
    exact = np.matmul(*wide(a, b))
    assert_close(ck.gemm(a, b, device=device), exact, 64)
    e = ck.gemm(a, b, 2**-8, epilogue=lambda c, s: ck.clip(ck.rint(c * s), -128, 127), device=device)
    assert_close(e, np.clip(np.rint(exact / 256), -128, 127), 64)
    assert (abs(exact / 256) > 128).any()


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 8), (8, 0, 8), (5, 9, 0), (1, 1, 1)])
def test_empty_and_unit_sizes(device, m, n, k):
    a, b, bias = random(m, k), random(k, n), random(n)
    e = ck.gemm(a, b, bias, epilogue=lambda c, bias: c + bias, device=device)
    assert_close(e, np.matmul(*wide(a, b)) + bias, k)


@pytest.mark.parametrize("shapes", [((40,), (40, 24)), ((24, 40), (40,)), ((3, 1, 8, 16), (2, 16, 24))])
def test_shapes_follow_numpy(device, shapes):
    a, b = (random(*shape) for shape in shapes)
    assert_close(ck.gemm(a, b, device=device), np.matmul(*wide(a, b)), 40)


def test_in_place(device):
    a, b, d = random(72, 64), random(64, 40), random(72, 40)
    expected = np.matmul(*wide(a, b)) + 2.0 * d.astype(f64)
    assert ck.gemm(a, b, d, 1, 2, epilogue=bilinear, out=d, device=device) is d
    assert_close(d, expected, 64)


def test_functions_of_several_tensors_as_operands(each_chip):
    # f(0) is not 0, so the tail of K must be masked after the function.
    a, shift, b, scale = random(40, 72), random(72), random(72, 48, dtype=i8), random(1, 48)
    e = ck.gemm(
        ck.elementwise(lambda a, shift, gain: (a + shift) * gain + 1, a, shift, 0.5),
        ck.elementwise(lambda b, scale: b * scale / 64 + 1, b, scale, dtype=f16),
        device=each_chip,
    )
    left, right = (a.astype(f32) + shift) * 0.5 + 1, b.astype(f32) * scale / 64 + 1
    assert_close(e, np.matmul(*wide(left.astype(f16), right.astype(f16))), 72, scale=4)


@pytest.mark.parametrize(("dtype", "columns"), [(f16, 48), (f16, 47), (bf16, 48), (f32, 47)])
def test_accumulate_adds_atomically(each_chip, dtype, columns):
    a, b, out = random(40, 64), random(64, columns), random(40, columns, dtype=dtype)
    kernel = ck.compile(ck.Gemm.like(a, b, out=out, accumulate=True), target_of(each_chip))
    term = np.matmul(*wide(a, b))
    expected = out.astype(f64) + term
    with ck.record() as launches:
        kernel(a, b, out=out, device=each_chip)
    two_roundings = float(ml_dtypes.finfo(dtype).eps) * (abs(term) + abs(expected)) + 4e-4
    assert (abs(out.astype(f64) - expected) <= two_roundings).all()
    if is_emulated(each_chip):
        assert any("atomic" in name for name in launches[0].opcodes)
        assert not any("store" in name and not name.startswith("ds_") for name in launches[0].opcodes)


@pytest.mark.parametrize("layout", ["RR", "RC", "CR", "CC"])
def test_gemm_reduce_on_cks_cases(device, layout):
    a, b = matrix(512, 128, layout[0]), matrix(128, 256, layout[1])
    with ck.record() as launches:
        c, mean, mean_square = ck.gemm_reduce(a, b, device=device)
    exact = np.matmul(*wide(a, b))
    assert_close(c, exact, 128)
    np.testing.assert_allclose(mean, exact.mean(1), atol=2e-5)
    np.testing.assert_allclose(mean_square, (exact**2).mean(1), rtol=1e-5)
    assert mean.dtype == mean_square.dtype == f32
    if is_emulated(device):
        assert sum(launch.global_bytes_read for launch in launches[1:]) < c.nbytes / 2  # C is not read again


@pytest.mark.parametrize("schedule", [None, "block=64x64x64,split_k=2", "block=64x64x64,stream_k=7"])
def test_other_row_reductions(device, schedule):
    a, b, bias = random(70, 200), random(2, 200, 75), random(75)
    reductions = [ck.RowReduction("max", lambda c: -abs(c) - 1), ck.RowReduction("sum"), ck.RowReduction("min")]
    c, *rows = ck.gemm_reduce(
        a, b, bias, epilogue=lambda c, d: c + d, reductions=reductions, device=device, schedule=schedule
    )
    exact = np.matmul(*wide(a, b)) + bias
    assert_close(c, exact, 200)
    for row, expected in zip(rows, [(-abs(exact) - 1).max(-1), exact.sum(-1), exact.min(-1)], strict=True):
        assert_close(row, expected, 200)


def test_batched_with_a_permuted_output(device):
    a, b, stored = random(2, 3, 40, 32), random(2, 3, 24, 32).swapaxes(-1, -2), random(2, 40, 3, 24)
    ck.gemm(a, b, out=stored.transpose(0, 2, 1, 3), device=device)
    assert_close(stored, np.matmul(*wide(a, b)).transpose(0, 2, 1, 3), 32)


@pytest.mark.parametrize(
    ("subscripts", "a_shape", "b_shape"),
    [
        ("gmk,gnk->mgn", (3, 20, 32), (3, 24, 32)),
        ("abkl,cdlk->acbd", (3, 10, 5, 8), (2, 16, 8, 5)),
        ("m,n->nm", (24,), (9,)),
    ],
)
def test_contract(device, subscripts, a_shape, b_shape):
    a, b = random(*a_shape), random(*b_shape)
    assert_close(ck.contract(subscripts, a, b, device=device), np.einsum(subscripts, *wide(a, b)), 40)


@pytest.mark.parametrize("schedule", ["block=64x64x64", "block=64x64x64,split_k=3"])
def test_grouped_gemm_is_one_launch(device, schedule):
    sizes = [(70, 72, 200), (0, 16, 8), (1, 130, 64), (33, 8, 0), (64, 64, 64), (5, 3, 77)]
    a, b = [random(m, k) for m, _, k in sizes], [random(n, k).T for _, n, k in sizes]
    biases = [random(n) for _, n, _ in sizes]
    with ck.record() as launches:
        es = ck.grouped_gemm(a, b, biases, 2.0, epilogue=lambda c, d, s: s * c + d, device=device, schedule=schedule)
    assert len(launches) == (2 if "split_k" in schedule else 1)
    for x, y, bias, e in zip(a, b, biases, es, strict=True):
        assert_close(e, 2 * np.matmul(*wide(x, y)) + bias, 200, scale=2)


def test_one_compile_serves_every_size(each_chip):
    a, b, d = random(8, 8), random(8, 8).T, random(8, 8)
    op = ck.Gemm.like(a, b, d, 1.0, 1.0, epilogue=bilinear, dynamic="mnk")
    kernel = ck.compile(op, target_of(each_chip), "block=64x64x64")
    variants = {(128, 64, 128): "_whole", (77, 40, 72): "_aligned", (33, 35, 37): "", (1, 1, 1): "", (8, 8, 0): ""}
    for (m, n, k), suffix in variants.items():
        a, b, d = random(m, k), random(n, k).T, random(m, n)
        with ck.record() as launches:
            e = kernel(a, b, d, 0.5, 2, device=each_chip)
        assert launches[0].name == f"gemm{suffix}"
        assert_close(e, 0.5 * np.matmul(*wide(a, b)) + 2.0 * d, k)


def test_an_eager_loop_over_m_compiles_a_handful_of_kernels(device, monkeypatch):
    modules, compile_module = [], compiler.compile_module
    monkeypatch.setattr(compiler, "compile_module", lambda *x: modules.append(x) or compile_module(*x))
    b = random(24, 16).T
    for m in range(1, 201):
        a = random(m, 16)
        assert_close(ck.gemm(a, b, epilogue=lambda c: c + 0.125, device=device), np.matmul(*wide(a, b)) + 0.125, 16)
    assert 1 <= len(modules) <= 5


def test_a_repeated_call_compiles_and_builds_nothing(device, monkeypatch):
    a, b, d = random(32, 32), random(32, 32), random(32, 32)
    ck.gemm(a, b, d, 1, 1, epilogue=lambda c, d, alpha, beta: alpha * c + beta * d, device=device)
    monkeypatch.setattr(dialects, "build", None)
    monkeypatch.setattr(compiler, "compile_module", None)
    e = ck.gemm(a, b, d, 0.25, 3, epilogue=lambda c, d, alpha, beta: alpha * c + beta * d, device=device)
    assert_close(e, 0.25 * np.matmul(*wide(a, b)) + 3.0 * d.astype(f64), 32)


def test_a_changed_closure_is_a_new_kernel(device):
    a, b = random(32, 32), random(32, 32)
    for gain in (2.0, 3.0):
        e = ck.gemm(a, b, epilogue=lambda c: gain * c, device=device)  # noqa: B023
        assert_close(e, gain * np.matmul(*wide(a, b)), 32, scale=3)


@pytest.mark.parametrize(("chip", "dtype"), [("gfx90a", f16), ("gfx1100", f32)])
def test_accumulating_avoids_the_atomics_that_fail_on_fine_grained_memory(chip, dtype):
    op = ck.Gemm.like(random(32, 32), random(32, 32), out=random(32, 32, dtype=dtype), accumulate=True)
    (launch,) = ck.verify(ck.compile(op, chip, "block=32x32x32"), device=f"emulator:{chip}").launches
    atomics = [name for name in launch.opcodes if "atomic" in name]
    assert atomics and all("cmpswap" in name for name in atomics)
