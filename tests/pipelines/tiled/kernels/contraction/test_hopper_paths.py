"""Which of Hopper's paths a GEMM takes, as its code shows. test_hopper_properties.py runs them."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import ck_mlir as ck
from c_header import uncompiled
from support import OCP, bf16, f16, f32, i8, shaped

LOADS, STORES, SHARES = "global.mbarrier::complete_tx", "shared::cta.bulk_group", "multicast::cluster"
A, B = shaped(512, 256), shaped(512, 256).T
BLOCK = "block=128x128x64"


def code(op, schedule="default"):
    return uncompiled(op, "sm_90a", schedule).stages["kernel"]


def typed(dtype):
    return shaped(512, 256, dtype=dtype), shaped(512, 256, dtype=dtype).T


@pytest.mark.parametrize(
    ("op", "schedule", "loads", "stores"),
    [
        (ck.Gemm.like(A, B), BLOCK, 2, True),
        (ck.Gemm.like(A, B), f"{BLOCK},copy=threads", 0, False),
        (ck.Gemm.like(A[:, :24], B[:24]), BLOCK, 0, True),
        (ck.Gemm.like(A, B), f"{BLOCK},split_k=2", 2, False),
        (ck.Gemm.like(A, B, shaped(512), epilogue=lambda c, bias: c + bias), BLOCK, 2, True),
        (ck.Gemm.like(A, B, shaped(512, 512), epilogue=lambda c, d: c + d), BLOCK, 2, False),
        (ck.Gemm.like(A, B[:, :500], out=shaped(512, 512)[:, :500]), BLOCK, 2, False),
        (ck.Gemm.like(shaped(512, 260)[:, :256], B), BLOCK, 1, True),
        (ck.Gemm.like(A, ck.elementwise(lambda x: x, typed(i8)[1], dtype=f16)), BLOCK, 1, True),
        (ck.GemmReduce.like(A, B), BLOCK, 2, True),
    ],
)
def test_tma_serves_what_it_can(op, schedule, loads, stores):
    text = code(op, schedule)
    assert (text.count(LOADS), STORES in text, SHARES in text) == (loads, stores, False)


@pytest.mark.parametrize(
    ("dtype", "schedule", "instruction"),
    [
        (i8, "default", "s8"),
        (OCP[0], "default", "e4m3"),
        (OCP[1], "block=128x256x128", "e5m2"),
        (OCP[0], "mma=64x128x16", "bf16"),
        (OCP[0], "block=128x256x64", "bf16"),
    ],
)
def test_8_bit_types_have_their_own_instruction_unless_the_exact_one_is_asked_for(dtype, schedule, instruction):
    text = code(ck.Gemm.like(*typed(dtype), out_dtype=np.int32 if dtype is i8 else f32), schedule)
    wgmmas = [line for line in text.splitlines() if "wgmma.mma_async" in line]
    assert wgmmas
    assert all(line.count(f"<{instruction}>") == 2 for line in wgmmas)
    if instruction.startswith("e"):  # every fourth starts a new sum, which makes 128 products
        assert ["<zero>" in line for line in wgmmas] == [True, False, False, False] * (len(wgmmas) // 4)


def test_a_loop_that_never_laps_its_ring_adds_nothing_to_a_descriptor():
    """ptxas would drop the high word of the constant."""
    op = ck.Gemm.like(shaped(376, 344), shaped(344, 1672))
    ptx = ck.compile(op, "sm_90a", "block=128x64x64,copy=threads")._binary.assembly
    descriptors = [x for pair in re.findall(r"wgmma.mma_async.*}, (%rd\d+), (%rd\d+)", ptx) for x in pair]
    assert len(descriptors) == 8
    assert all(f"mov.b64 {x}, {{" in ptx for x in descriptors)


@pytest.mark.parametrize(
    ("dynamic", "has_constants", "may_build"), [("", True, False), ("m", True, True), ("mnk", False, True)]
)
def test_maps_are_built_only_where_the_rows_lengths_are_not_known(dynamic, has_constants, may_build):
    text = code(ck.Gemm.like(A, B, dynamic=dynamic), "block=64x64x64")
    assert ("llvm.insertvalue" in text.partition("func.func")[0], "tensormap.replace" in text) == (
        has_constants,
        may_build,
    )


@pytest.mark.parametrize(("add_up", "launches"), [("cluster", 1), ("launch", 2)])
def test_a_cluster_adds_up_its_own_sums(add_up, launches):
    text = code(ck.Gemm.like(A, B), f"{BLOCK},split_k=3,add_up={add_up}")
    assert (text.count("flow.dispatch"), "st.async" in text) == (launches, launches == 1)


@pytest.mark.parametrize(
    ("schedule", "reason"),
    [
        (f"{BLOCK},split_k=9", "at most 8 workgroups"),
        (f"{BLOCK},split_k=2,cluster=2x1", "shares its loads"),
        ("block=256x192x64,split_k=2", "the sums take 196608 bytes"),
    ],
)
def test_a_cluster_that_cannot_add_up_is_refused(schedule, reason):
    with pytest.raises(ck.ScheduleError, match=reason):
        code(ck.Gemm.like(A, B), f"{schedule},add_up=cluster")


def test_a_tile_that_is_too_short_to_share_is_refused():
    with pytest.raises(ck.ScheduleError, match="each must load a multiple of 8"):
        code(ck.Gemm.like(A, B), "block=16x128x64,cluster=1x4")


def test_the_maps_leave_an_op_all_its_buffers():
    op = ck.Gemm.like(shaped(2048, 2047), shaped(2047, 2048), *[shaped(2048)] * 13, epilogue=lambda *x: sum(x))
    assert uncompiled(op, "sm_90a").schedule.copy == "threads"


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")
@pytest.mark.parametrize(
    ("dtype", "schedule"), [(bf16, "block=256x192x64,cluster=1x2"), (OCP[0], "block=128x256x128,cluster=2x1")]
)
def test_the_largest_tiles_neither_spill_nor_wait_for_each_wgmma(dtype, schedule, tmp_path):
    a, b = shaped(1000, 1040, dtype=dtype), shaped(1000, 1040, dtype=dtype).T
    op = ck.Gemm.like(a, b, shaped(1000), epilogue=lambda c, bias: c + bias, out_dtype=bf16)
    (tmp_path / "kernel.ptx").write_text(ck.compile(op, "sm_90a", schedule)._binary.assembly)
    run = subprocess.run(["ptxas", "-arch=sm_90a", "-v", "kernel.ptx"], cwd=tmp_path, capture_output=True, text=True)
    assert " 0 bytes spill stores" in run.stderr
    assert "Performance Loss" not in run.stderr
