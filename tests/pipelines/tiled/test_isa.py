"""The machine code of CK's own problems, held to the counts in docs/performance.md, which are under CK's."""

import itertools
from collections import Counter

import numpy as np
import pytest

import ck_mlir as ck
from ck_mlir import dialects, emulator, pipelines
from ck_mlir.inspect.main_loop_mix import main_loop, mix
from ck_mlir.pipelines.tiled.kernels.contraction.model import model_of
from ck_mlir.targets import as_target
from support import assert_close, bf16, f16, matrix, shaped, wide

CHIPS = ("gfx908", "gfx90a", "gfx942", "gfx950")
CK_TILE = "block=256x128x32,waves=2x2,mma=32x32x8"
BILINEAR_LOOPS = {"gfx908": 76, "gfx90a": 72, "gfx942": 72, "gfx950": 84}
LARGE_TILE = "block=224x256x64,waves=2x2,mma=16x16x16"


def bilinear(m=3840, n=4096, k=4096, dynamic=""):
    arguments = shaped(m, k), shaped(n, k).T, shaped(m, n), 0.5, 0.5
    return ck.Gemm.like(*arguments, epilogue=lambda c, d, alpha, beta: alpha * c + beta * d, dynamic=dynamic)


def cks_conv():
    arguments = shaped(128, 71, 71, 192), shaped(256, 3, 3, 192), shaped(256), shaped(128, 36, 36, 256)
    return ck.Conv.like(*arguments, layout="NHWC", stride=2, padding=1, epilogue=lambda c, b, r: ck.relu(c + b) + r)


def assert_loop(kernel, symbol, mfmas, most, waves):
    loop, resources = main_loop(kernel.hsaco, symbol), kernel.resources.kernels[symbol]
    assert mix(loop)["MFMA"] == mfmas
    assert len(loop) <= most
    assert resources.scratch_bytes == 0
    assert resources.waves_per_simd >= waves
    return loop


@pytest.mark.parametrize(("block", "order"), [("96x128x16", "C"), ("16x128x16,waves=1x4", "F"), ("64x192x16", "C")])
def test_the_epilogue_has_no_bank_conflict_in_f64(block, order):
    a, b, out = matrix(96, 32, "R", np.float64), matrix(32, 192, "C", np.float64), np.empty((96, 192), order=order)
    with ck.record() as launches:
        assert_close(ck.gemm(a, b, out=out, device="emulator:gfx942", schedule=f"block={block}"), a @ b, 32)
    assert [x.lds_bank_conflicts for x in launches] == [0]


def test_a_square_is_a_product_however_its_exponent_is_written():
    a, b = matrix(32, 32, "R", f16), matrix(32, 32, "C", f16)
    kernel = ck.compile(ck.Gemm.like(a, b, epilogue=lambda c: c**2.0), "gfx942")
    assert "math.powf" in kernel.mlir and "math.powf" not in kernel._program.module
    assert_close(kernel(a, b, device="emulator:gfx942"), np.matmul(*wide(a, b)) ** 2, 32)


@pytest.mark.parametrize("dtype", [f16, bf16])
def test_attention_is_no_longer_than_tritons(dtype):
    """That has 370 instructions for 64 MFMAs."""
    kernel = ck.compile(ck.Attention.like(*[shaped(4, 16, 4096, 128, dtype=dtype)] * 3), "gfx942")
    assert_loop(kernel, "attention", 64, 370, waves=2)
    with ck.record() as launches:
        ck.attention(*[matrix(128, 128, "R", dtype)] * 3, device="emulator:gfx942", schedule=kernel.schedule)
    assert [x.lds_bank_conflicts for x in launches] == [0]


@pytest.mark.parametrize(("size", "value_size"), [(97, 97), (127, 127), (256, 256), (576, 512)])
def test_attention_does_not_spill_where_registers_are_scarcest(size, value_size):
    q, k, v = shaped(4, 8, 999, size), shaped(4, 2, 999, size), shaped(4, 2, 999, value_size)
    assert ck.compile(ck.Attention.like(q, k, v, causal=True), "gfx1100").resources.scratch_bytes == 0


@pytest.mark.parametrize("chip", CHIPS)
def test_the_bilinear_gemm_is_one_kernel_of_480_workgroups(chip):
    kernel = ck.compile(bilinear(), chip, CK_TILE)
    (dispatch,) = kernel._program.entries[0].dispatches
    assert list(kernel.resources.kernels) == ["gemm"]
    assert (dispatch.grid, dispatch.threads) == (480, 256)
    assert_loop(kernel, "gemm", 32, BILINEAR_LOOPS[chip], waves=2)
    accesses = {
        x.mnemonic for x in emulator.disassemble(kernel.hsaco)["gemm"] if x.mnemonic.startswith(("buffer", "global"))
    }
    assert accesses == {"buffer_load_dwordx4", "buffer_store_dwordx4"}


def default(op, chip="gfx942", given=""):
    return pipelines.ranked(dialects.build(op), as_target(chip), ck.Schedule.parse(given), {})[0].schedule


def test_the_default_for_cks_problem():
    kernel = ck.compile(bilinear(), "gfx942")
    assert (kernel.schedule.block, kernel.schedule.mma) == ((224, 256, 64), (16, 16, 16))
    assert_loop(kernel, "gemm", 112, 180, waves=2)
    assert default(bilinear(), "gfx90a").block == (256, 128, 32)


def test_a_block_alone_derives_what_it_always_has():
    derived = default(bilinear(), given="block=256x128x64")
    assert (derived.waves, derived.mma) == ((2, 2), (32, 32, 8))


def test_the_largest_tile_is_no_longer_than_tritons_385_per_256_mfmas():
    kernel = ck.compile(bilinear(4096, 4864), "gfx942")
    assert kernel.schedule.block == (256, 256, 64)
    assert_loop(kernel, "gemm", 128, 385 // 2, waves=2)


def test_the_default_gives_up_area_where_registers_are_short():
    m, n, k = 4096, 4864, 4096
    transposed = ck.Gemm.like(shaped(k, m).T, shaped(k, n))
    addends = [shaped(m, n, dtype=np.float32)] * 8
    loaded = ck.Gemm.like(shaped(m, k), shaped(n, k).T, *addends, epilogue=lambda c, *ds: sum(ds, c))
    for op in (transposed, loaded):
        kernel = ck.compile(op, "gfx942")
        assert kernel.schedule.block != (256, 256, 64)
        assert kernel.resources.scratch_bytes == 0


def test_mfmas_run_while_loads_are_in_flight():
    loop = main_loop(ck.compile(bilinear(), "gfx942", CK_TILE).hsaco, "gemm")
    assert not any("vmcnt(0)" in x.text for x in loop)
    kinds = [next(iter(mix([x]))) for x in loop]
    kinds = [kind for kind in kinds if kind in ("MFMA", "global load", "LDS read", "LDS write")]
    assert max(len(list(run)) for is_mfma, run in itertools.groupby(kinds, "MFMA".__eq__) if not is_mfma) <= 3


def test_interwave_multiplies_in_one_burst():
    kernel = ck.compile(bilinear(), "gfx942", f"{CK_TILE},scheduler=interwave")
    texts = [x.text for x in assert_loop(kernel, "gemm", 32, 79, waves=2)]
    burst = texts[texts.index("s_setprio 1") : texts.index("s_setprio 0")]
    assert sum("mfma" in text for text in burst) == 32
    assert not any("buffer_load" in text or "s_barrier" in text for text in burst)


def test_run_time_sizes():
    kernel = ck.compile(bilinear(dynamic="mnk"), "gfx942", CK_TILE)
    assert_loop(kernel, "gemm_whole", 32, 77, waves=2)
    assert_loop(kernel, "gemm_aligned", 32, 91, waves=2)
    assert kernel.resources.scratch_bytes == 0


def test_ragged_sizes():
    assert_loop(ck.compile(bilinear(3841, 4088, 4072), "gfx942", CK_TILE), "gemm", 32, 85, waves=2)


def test_the_large_tile():
    kernel = ck.compile(ck.Gemm.like(shaped(3584, 4096), shaped(4096, 4096).T), "gfx942", LARGE_TILE)
    assert_loop(kernel, "gemm", 224, 315, waves=1)


def test_cks_stream_k_instance():
    kernel = ck.compile(ck.Gemm.like(shaped(3840, 4096), shaped(4096, 4096)), "gfx942", f"{LARGE_TILE},stream_k=304")
    moves = Counter(x.mnemonic for x in assert_loop(kernel, "gemm", 224, 455, waves=1))
    assert (moves["buffer_load_dwordx4"], moves["ds_write_b128"], moves["ds_read_b128"]) == (15, 15, 30)
    assert kernel.resources.scratch_bytes == 0


@pytest.mark.parametrize("chip", CHIPS)
def test_cks_conv_is_one_kernel(chip):
    resources = ck.compile(cks_conv(), chip).resources
    assert list(resources.kernels) == ["conv"]
    assert resources.scratch_bytes == 0


def test_cks_conv_loop():
    assert_loop(ck.compile(cks_conv(), "gfx942", "block=128x256x32,mma=32x32x8"), "conv", 32, 100, waves=2)


def test_gfx950_uses_its_own_instructions():
    kernel = ck.compile(ck.Gemm.like(shaped(3840, 4096), shaped(4096, 4096)), "gfx950")
    loop = main_loop(kernel.hsaco, "gemm")
    assert {"v_mfma_f32_16x16x32_f16", "ds_read_b64_tr_b16"} <= {x.mnemonic for x in loop}
    assert all(x.text.endswith(" lds") for x in loop if x.mnemonic.startswith("buffer_load"))
    assert (mix(loop)["LDS write"], mix(loop)["barrier"]) == (0, 1)


NAMED = [(chip, named) for chip in ("gfx942", "gfx950") for named in model_of(as_target(chip)).schedules]


@pytest.mark.draws(len(NAMED))
def test_named_schedules_are_right_with_no_bank_conflicts_and_no_scratch(seed):
    """One operand is read as it lies and the other is transposed, so one kernel shows both ways into LDS."""
    (chip, schedule), dtype = NAMED[seed % len(NAMED)], (f16, bf16)[seed % 2]
    layout, (m, n, k) = ("RR", "CC")[seed // len(NAMED) % 2], schedule.block
    if (chip, m, n) == ("gfx942", 256, 256):
        layout = "RC"  # which alone leaves it enough registers to be a default
    a, b = matrix(m, 4 * k, layout[0], dtype), matrix(4 * k, n, layout[1], dtype)
    kernel, out = ck.compile(ck.Gemm.like(a, b), chip, schedule), np.full((m, n), np.nan, dtype)
    report = emulator.launch(kernel.hsaco, [x if x.flags.c_contiguous else x.T for x in (a, b, out)])
    assert_close(out, np.matmul(*wide(a, b)), 4 * k)
    assert (report.lds_bank_conflicts, kernel.resources.scratch_bytes) == (0, 0)


@pytest.mark.parametrize(("chip", "dtype", "cycles"), [("gfx1100", f16, 32), ("gfx942", np.float64, 64)])
def test_accumulators_that_are_written_singly_have_only_two_way_conflicts(chip, dtype, cycles):
    """Each phase of the epilogue's writes then takes one extra cycle."""
    a, out = matrix(32, 32, "R", dtype), shaped(32, 32, dtype=dtype)
    kernel = ck.compile(ck.Gemm.like(a, a.T), chip, "block=32x32x32,waves=1x1")
    assert emulator.launch(kernel.hsaco, [a, a, out]).lds_bank_conflicts <= cycles


def test_workgroups_that_share_an_l2_cache_take_neighbouring_tiles():
    a, b, out = matrix(1024, 64, "R"), matrix(64, 1024, "C"), shaped(1024, 1024)
    kernel = ck.compile(ck.Gemm.like(a, b), "gfx942", "block=64x64x64")
    out[...] = 0
    on_first_cache = emulator.Options(workgroups=tuple(range(0, 256, 8)))
    emulator.launch(kernel.hsaco, [a, b.T, out], grid=(256, 1, 1), block=(256, 1, 1), options=on_first_cache)
    written = out.reshape(16, 64, 16, 64).any(axis=(1, 3))
    assert written[:8, :4].all()
    assert written.sum() == 32
