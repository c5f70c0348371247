"""A kernel's printed form, and the search for its main loop."""

import re

import numpy as np
import pytest

import ck_mlir as ck
from ck_mlir.emulator import Instruction, disassembler
from ck_mlir.inspect.main_loop_mix import find_main_loop, hot_path, main_loop, mix


def gemm(m, n, k, target="gfx942", schedule=None, **options):
    return ck.compile(ck.Gemm.like(np.empty((m, k), "f2"), np.empty((n, k), "f2").T, **options), target, schedule)


def assemble(*lines):
    """One instruction per line, at the address of its line. A branch names its target's."""
    parts = [line.split() for line in lines]
    return [Instruction(i, 1, x[0], x[0], int(x[1]) if x[1:] else None) for i, x in enumerate(parts)]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        pytest.param(["s_mov", "v_mfma", "s_cbranch 1", "v_mfma", "s_endpgm"], [1, 2], id="plain"),
        pytest.param(["v_mfma", "v_add", "s_cbranch 1", "s_endpgm"], [], id="no MFMA in a loop"),
        pytest.param(
            ["s_mov", "v_mfma", "v_mfma", "v_mfma", "s_cbranch 3", "s_cbranch 1", "s_endpgm"], [3, 4], id="nested"
        ),
        pytest.param(
            ["v_mfma", "s_cbranch 4", "s_cbranch 0", "s_endpgm", "buffer_load", "s_branch 2"],
            [0, 1, 2, 4, 5],
            id="a block after the end",
        ),
        pytest.param(["s_branch 2", "v_mfma", "s_cmp", "s_cbranch 1", "s_endpgm"], [1, 2, 3], id="entered midway"),
        pytest.param(["v_mfma", "v_add", "s_cbranch 1", "s_cbranch 0", "s_endpgm"], [0, 1, 2, 3], id="inner copy"),
        pytest.param(
            ["v_mfma", "v_cndmask", "s_cbranch 0", "v_mfma", "s_cbranch 3", "s_endpgm"], [3, 4], id="masked copy"
        ),
    ],
)
def test_whole_loop_is_found(lines, expected):
    assert [x.address for x in find_main_loop(assemble(*lines))] == expected


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        pytest.param(["v_mfma", "s_cbranch_scc0 3", "v_cndmask", "s_cbranch 0"], [0, 1, 3], id="arithmetic"),
        pytest.param(["v_mfma", "s_cbranch_scc0 3", "buffer_load", "s_cbranch 0"], [0, 1, 2, 3], id="a load"),
        pytest.param(["v_mfma", "s_cbranch_execz 3", "v_add", "s_cbranch 0"], [0, 1, 2, 3], id="some lanes"),
        pytest.param(
            ["v_mfma", "s_cbranch_scc0 5", "v_add", "v_add", "s_branch 6", "v_add", "s_cbranch 0"],
            [0, 1, 5, 6],
            id="the shorter arm",
        ),
    ],
)
def test_hot_path_leaves_out_what_whole_waves_skip(lines, expected):
    assert [x.address for x in hot_path(assemble(*lines))] == expected


def test_attention_shows_what_an_unmasked_step_executes():
    def run(keys):
        q, k = np.ones((1, 1, 64, 32), "f2"), np.ones((1, 1, keys, 32), "f2")
        kernel = ck.compile(ck.Attention.like(q, k, k, causal="bottom_right"), "gfx942")
        with ck.record() as launches:
            kernel(q, k, k, device="emulator:gfx942")
        return str(kernel), launches[0]

    (_, before), (text, after) = run(256), run(512)
    length, mfmas = map(int, re.search(r"main loop +(\d+) instructions: (\d+) MFMA", text).groups())
    assert after.instructions - before.instructions == (after.mma_count - before.mma_count) // mfmas * length > 0


def test_kernel_without_a_matrix_instruction():
    text = str(ck.compile(ck.Permute.like(np.empty((128, 128), "f2"), (1, 0)), "gfx942"))
    assert re.search(r"code +\d+ instructions: \d+ global load, \d+ global store", text)
    assert re.search(r"grid +\d+ workgroups; the chip holds \d+ at once", text)
    assert "main loop" not in text


def test_loop_is_what_a_longer_k_executes_more_of():
    short, long = (gemm(64, 64, k, schedule="block=64x64x64,waves=2x2") for k in (64 * 9, 64 * 17))
    (before,), (after,) = (ck.verify(kernel).launches for kernel in (short, long))
    loop = main_loop(long.hsaco, "gemm")
    rounds = (after.mma_count - before.mma_count) // mix(loop)["MFMA"]
    assert after.instructions - before.instructions == rounds * len(loop) > 0
    assert f"{len(loop)} instructions: {mix(loop)['MFMA']} MFMA" in str(long)


@pytest.mark.parametrize(
    ("target", "schedule", "grid"),
    [
        (
            "gfx942",
            "block=256x128x32",
            "480 workgroups for 480 tiles of 128 steps; .* takes 256 steps",
        ),
        ("gfx942", "block=256x128x32,stream_k=304", "304 workgroups for 480 tiles .* takes 203 steps"),
        ("h100", "block=128x256x64", "132 workgroups for 480 tiles .* takes 256 steps"),
    ],
)
def test_printed_form(target, schedule, grid):
    kernel = gemm(3840, 4096, 4096, target, schedule)
    text = str(kernel)
    assert "\n" not in repr(kernel)
    assert str(kernel.schedule) in text
    assert f"{kernel.resources.lds_bytes} bytes of LDS" in text
    assert re.search(r"occupancy +\d workgroups? per compute unit.*limited by (registers|LDS)", text)
    assert re.search(grid, text)
    assert ("not counted" in text) == (target == "h100")


@pytest.mark.parametrize(
    ("sizes", "target", "schedule", "bound"),
    [
        ((3840, 4096, 4096), "gfx942", "block=256x128x32", "the matrix units"),
        ((3840, 4096, 4096), "h100", "block=128x256x64", "the matrix units"),
        ((4096, 4096, 4096), "gfx950", "block=256x256x64,waves=16x1", "LDS"),
        ((8, 32768, 8192), "gfx942", "block=16x64x128", "memory"),
        ((64, 64, 64), "gfx942", "block=64x64x64,waves=2x2", "latency"),
        ((64, 64, 65536), "gfx942", "block=64x64x64,waves=2x2", "an idle chip"),
    ],
)
def test_the_estimate_names_the_bound(sizes, target, schedule, bound):
    assert re.search(f"estimate +bound by {bound};", str(gemm(*sizes, target, schedule)))


def test_the_estimate_compares_with_the_default(tmp_path):
    default, poor = gemm(512, 512, 4096), gemm(512, 512, 4096, schedule="block=256x128x32")
    assert re.search(r"estimate +bound by [a-zA-Z ]+; the default schedule\n", str(default))
    ratio, block = re.search(r"; ([\d.]+) times the cost of the default, (\S+)", str(poor)).groups()
    assert float(ratio) > 3
    assert ck.Schedule.parse(block).block == default.schedule.block
    poor.save(tmp_path)
    assert str(ck.load(tmp_path)) == str(poor)


def test_each_variant_says_when_it_is_used():
    text = str(gemm(64, 64, 128, schedule="block=64x64x64", dynamic="m"))
    assert re.search(r"estimate +if run-time sizes are 4096: bound by", text)
    assert re.search(r"kernel gemm_whole\n  used when +64 divides m", text)
    assert re.search(r"kernel gemm\n  used when +no other variant", text)


def test_says_so_without_the_disassembler(monkeypatch):
    def missing():
        raise ck.DeviceError("LLVM's disassembler did not load.")

    monkeypatch.setattr(disassembler, "llvm", missing)
    assert "not counted: LLVM's disassembler" in str(gemm(3840, 4096, 4096, schedule="block=256x128x32"))
