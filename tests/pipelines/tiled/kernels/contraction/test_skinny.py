"""The main loop for few rows, against float64."""

import numpy as np
import pytest
from quantized_support import E8M0, assert_product, quantized

import ck_mlir as ck
from ck_mlir import dialects, pipelines
from ck_mlir.targets import as_target
from support import OCP, bf16, f16, f32, i8, random, shaped, target_of, wide

CHIPS = ("gfx942", "gfx950", "gfx1201", "gfx90a", "gfx1100", "gfx908")
WEIGHTS = (
    {"kind": "uint4", "block": (128, 1), "scale_type": f16, "zero": "uint4", "layout": "R"},
    {"kind": "fp4", "block": (32, 1), "scale_type": E8M0, "word": np.uint8, "layout": "C"},
    {"kind": "int4", "block": (32, 1), "layout": "C"},
    {"kind": None, "layout": "C"},
    {"kind": i8, "block": (None, 1), "layout": "R"},
    {"kind": OCP[0], "block": (128, 128), "layout": "C"},
    {"kind": None, "layout": "R"},
)


@pytest.fixture
def some_chip(request, seed):
    return request.config.getoption("--device") or f"emulator:{CHIPS[seed % len(CHIPS)]}"


def weights(generator, form, dtype, *shape):
    return quantized(generator, shape=shape, k_axis=len(shape) - 2, **{**form, "kind": form["kind"] or dtype})


def schedule_of(generator, device):
    """Small enough for a Radeon's registers."""
    along_k, along_n, depth = generator.integers(1, 5), generator.integers(1, 3), generator.choice((32, 64))
    rows = generator.choice((8, 16, 32)) if target_of(device) == "sm_90a" else 16
    return f"block={rows}x{32 * along_n}x{depth * along_k},waves={along_k}x{along_n},copy=none"


@pytest.mark.draws(7)
def test_drawn_sizes_and_schedules_in_each_format(seed, some_chip):
    generator, dtype = np.random.default_rng(seed), (bf16, f16)[seed % 2]
    m, n, k = int(generator.integers(1, 20)), 8 * int(generator.integers(1, 12)), 8 * int(generator.integers(20, 90))
    x, (w, values) = random(m, k, dtype=dtype), weights(generator, WEIGHTS[seed % len(WEIGHTS)], dtype, k, n)
    out = np.full((m, n), np.nan, (f32, dtype)[seed % 3 == 0], "CF"[seed % 4 == 3])
    schedule = schedule_of(generator, some_chip) + ",split_k=2" * (seed % 5 == 2)
    ck.gemm(x, w, out=out, device=some_chip, schedule=schedule)
    assert_product(out, x.astype(float), values)


def test_a_gate_an_extra_and_a_run_time_m(device):
    generator = np.random.default_rng(0)
    (gate, gates), (up, ups) = (weights(generator, WEIGHTS[2], f16, 384, 21) for _ in "gu")
    bias = random(21, dtype=f32)
    op = ck.GatedGemm.like(
        shaped(8, 384), gate, up, bias, epilogue=lambda g, u, bias: g - 2 * u + bias, out_dtype=f32, dynamic="m"
    )
    kernel = ck.compile(op, target_of(device), "block=16x32x256,copy=none")
    for x in (random(1, 384), random(35, 384)):
        x[-1, -1] = np.nan if len(x) > 1 else 1  # the rows beyond M repeat this one
        result = kernel(x, gate, up, bias, out=np.full((len(x), 21), np.inf, f32), device=device)
        np.testing.assert_allclose(result, wide(x)[0] @ (gates - 2 * ups) + bias, atol=1e-4)


def test_experts_with_none_few_and_many_rows(device):
    x, (w, values) = random(37, 264, dtype=bf16), weights(np.random.default_rng(0), WEIGHTS[2], bf16, 4, 264, 40)
    ends, out = np.int32([3, 3, 30, 35]), np.full((37, 40), 7, f32)
    ck.grouped_gemm(x, w, offsets=ends, out=out, device=device, schedule="block=16x32x128,waves=2x1,copy=none")
    for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        assert_product(out[start:end], x[start:end].astype(float), values[expert])
    assert (out[35:] == 7).all()


def int4_layer(m):
    w = ck.scaled(ck.packed(shaped(512, 6144, dtype=np.int32), "uint4", 0), shaped(32, 6144), (128, 1), 8)
    return ck.Gemm.like(shaped(m, 4096), w)


@pytest.mark.parametrize(
    ("op", "chip", "is_default"),
    [
        (int4_layer(1), "sm_90a", True),
        (int4_layer(16), "sm_90a", True),
        (int4_layer(64), "sm_90a", False),
        (int4_layer(1), "gfx942", False),
        (ck.Gemm.like(shaped(1, 4099), shaped(6144, 4099).T), "sm_90a", False),
        (ck.Gemm.like(shaped(1, 4096), shaped(4096, 6144)), "sm_90a", False),
    ],
)
def test_it_is_the_default_only_for_what_it_was_timed_on(op, chip, is_default):
    best = pipelines.ranked(dialects.build(op), as_target(chip), ck.Schedule(), {})[0]
    assert (best.schedule.copy == "none") == is_default


@pytest.mark.parametrize(
    ("op", "schedule", "complaint"),
    [
        (int4_layer(1), "stream_k=4", "stream_k=.* has no meaning"),
        (int4_layer(1), "block=16x24x128", "a multiple of"),
        (int4_layer(1), "block=16x32x4096", "over 1024 threads"),
        (int4_layer(1), "block=16x512x256,waves=1x1", "2048 elements of B"),
        (int4_layer(64), "block=64x64x1024", "bytes of LDS"),
        (int4_layer(1), "block=32x32x128,mma=32x32x8", "Leave mma out"),
        (ck.Gemm.like(shaped(1, 256, dtype=i8), shaped(256, 64, dtype=i8)), "", "as f16 or bf16"),
    ],
)
def test_refusals(op, schedule, complaint):
    with pytest.raises(ck.ScheduleError, match=complaint):
        ck.compile(op, "gfx942", f"copy=none,{schedule}".rstrip(","))
