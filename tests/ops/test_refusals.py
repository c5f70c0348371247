"""Each refusal gives the value, the limit and a remedy."""

import math
import re

import ml_dtypes
import numpy as np
import pytest

import ck_mlir as ck
from support import f32, i8, shaped

A, B = shaped(64, 32), shaped(32, 48)
X, W = shaped(2, 9, 9, 8), shaped(16, 3, 3, 8)


def endless(c):
    while True:
        c = c + 1


OPERANDS = {
    "K is 32 in a but 48 in b": lambda: ck.gemm(A, B.T),
    "do not broadcast": lambda: ck.gemm(shaped(2, 4, 4), shaped(3, 4, 4)),
    "int64 is not supported. Use one of float16": lambda: ck.gemm(shaped(64, 32, dtype=np.int64), B),
    "cannot multiply i8 by f16": lambda: ck.gemm(shaped(64, 32, dtype=i8), B),
    "not a str": lambda: ck.gemm("a", B),
    "d0 has shape (64,), which does not broadcast to the result's (64, 48)": lambda: ck.gemm(
        A, B, shaped(64), epilogue=np.add
    ),
    "1 extra operands but no epilogue": lambda: ck.gemm(A, B, shaped(48)),
    "required argument: 'd'. Pass a function with 1 parameter": lambda: ck.gemm(A, B, epilogue=lambda c, d: c + d),
    "Use ck.where": lambda: ck.gemm(A, B, epilogue=lambda c: max(c, 0)),
    "It may use arithmetic": lambda: ck.gemm(A, B, epilogue=math.exp),
    "Pass tensors as extra operands": lambda: ck.gemm(A, B, epilogue=lambda c: c + B),
    "may have 256 operations": lambda: ck.gemm(A, B, epilogue=endless),
    "out has shape (48, 64), but the result has shape (64, 48)": lambda: ck.gemm(A, B, out=shaped(48, 64)),
    "out is f16, but out_dtype is f32": lambda: ck.gemm(A, B, out=shaped(64, 48), out_dtype=f32),
    "adds into out=, which is missing": lambda: ck.gemm(A, B, accumulate=True),
    "no chip adds i8 atomically": lambda: ck.gemm(A, B, out=shaped(64, 48, dtype=i8), accumulate=True),
    "must be a string of the letters b, k, m, n": lambda: ck.Gemm.like(A, B, dynamic="x"),
    "axis 'k' has size 32 in a but 48 in b": lambda: ck.contract("mk,nk->mn", A, B),
    "subscript 'j'": lambda: ck.contract("mk,kj->m", A, B),
    "the lists have [2, 1] entries": lambda: ck.grouped_gemm([A, A], [B]),
    "For runs of the rows of one matrix, pass offsets=": lambda: ck.grouped_gemm(A, B[None]),
    "as ck.scaled(data, scales, block)": lambda: ck.gemm(A, (B, shaped(32, 1))),
    "a tensor cannot hold int4": lambda: ck.gemm(A, shaped(32, 48, dtype=ml_dtypes.int4)),
    "window is": lambda: ck.attention(A, A, A, window=(np.arange(2), 0)),
    "round keeps 0 digits here, not 2": lambda: ck.gemm(A, B, epilogue=lambda c: round(c, 2)),
    "cannot use or return a complex64": lambda: ck.gemm(A, B, epilogue=lambda c: c * np.complex64(1j)),
    "reductions must be a list": lambda: ck.gemm_reduce(A, B, reductions=ck.RowReduction("sum")),
    "'median' is not a row reduction": lambda: ck.RowReduction("median"),
    "layout='NHCW' is not known": lambda: ck.conv(X, W, layout="NHCW"),
    "its layout NHWGC has 5 axes": lambda: ck.conv(X, W, layout="NHWGC"),
    "axis C has 8 channels in the input (NHWC) but 4 in the weight": lambda: ck.conv(X, W[..., :4], layout="NHWC"),
    "axis K has 15 filters, which groups=2 does not divide": lambda: ck.conv(
        X, W[:15, ..., :4], layout="NHWC", groups=2
    ),
    "on axis W the filter reaches over 11 positions": lambda: ck.conv(X, W, layout="NHWC", dilation=(1, 5)),
    "the stride on axis H is 0": lambda: ck.conv(X, W, layout="NHWC", stride=0),
    "have one entry for each of H, W": lambda: ck.conv(X, W, layout="NHWC", padding=(1, 1, 1, 1)),
    "d0 has 7 values, but axis K has 16 channels": lambda: ck.conv(X, W, shaped(7), layout="NHWC", epilogue=np.add),
    "They differ on axis H, W": lambda: ck.conv_backward_data(
        shaped(2, 9, 9, 16), W, input_shape=X.shape, layout="NHWC"
    ),
}

SCHEDULES = {
    ("gfx942", "block=256x256x128"): "needs 131072 bytes of LDS; gfx942 has 65536. Try block=(256, 256, 64).",
    (
        "gfx942",
        "block=100x128x32,waves=2x2,mma=32x32x8",
    ): "M=100 is not a multiple of 2 waves x MFMA size 32 = 64. Try M=128",
    ("gfx942", "block=64x64x24"): "K=24 must be a power of two",
    ("gfx942", "mma=32x32x16"): "no MFMA of shape (32, 32, 16) for f16. Use mma=(32, 32, 8) or (16, 16, 16).",
    ("gfx942", "block=256x256x32,waves=1x1"): "needs 1024 accumulator registers per lane; the limit is 256",
    ("gfx942", "block=65536x65536x65536"): "accumulator registers",
    ("gfx942", "block=256x256x32,waves=8x8"): "64 waves; the limit is 16",
    ("gfx942", "stages=2"): "gfx942 has no 16-byte load into LDS. Use stages=1.",
    ("gfx942", "split_k=2,stream_k=8"): "both divide K",
    ("gfx942", "split_k=0"): "split_k is 0; it must be an integer from 1 to 65536",
    ("gfx942", "stream_k=8/5"): "select is 5; it must be an integer from 0 to 4",
    ("gfx942", "block=64x64"): "must be 3 integers",
    ("gfx942", "tile=64x64x64"): "The names are pipeline, block",
    (
        "sm_90a",
        "block=256x128x32,waves=2x2,mma=32x32x8",
    ): "counts warpgroups, and the limit is 2. Try block=(128, 128, 128)",
    ("sm_90a", "block=128x256x64,stages=6"): "sm_90a has 232448. Try stages=4.",
    ("sm_90a", "block=64x64x64,waves=1x2"): "B is contiguous in N",
    ("sm_90a", "block=96x96x64"): "a multiple of 64 along M or N",
    ("sm_90a", "block=256x256x64"): "needs 256 accumulator registers per thread; the limit is 192",
    ("sm_90a", "cluster=4x4"): "has 16 workgroups, not 1, 2, 4 or 8",
    ("gfx942", "split_k=2,add_up=cluster"): "is for Hopper",
    ("gfx942", "cluster=2x1"): "cluster=(2, 1) is for Hopper",
    ("cpu", "pipeline=tiled"): "no main loop for the CPU",
}


@pytest.mark.parametrize("message", OPERANDS)
def test_operands(message):
    with pytest.raises(ck.OperandError, match=re.escape(message)):
        OPERANDS[message]()


@pytest.mark.parametrize(("target", "schedule"), SCHEDULES)
def test_schedules(target, schedule):
    with pytest.raises(ck.ScheduleError, match=re.escape(SCHEDULES[target, schedule])):
        ck.compile(ck.Gemm.like(A, B), target, schedule)


def test_a_kernel_refuses_what_it_was_not_compiled_for():
    kernel = ck.compile(ck.Gemm.like(A, B), "mi300x")
    with pytest.raises(
        ck.OperandError, match=re.escape("a is f16[32, 32], but the kernel was compiled for f16[64, 32]")
    ):
        kernel(A[:32], B, device="emulator:gfx942")
    with pytest.raises(ck.OperandError, match=re.escape("takes 2 arguments (a, b), not 3")):
        kernel(A, B, 1.0, device="emulator:gfx942")
    with pytest.raises(ck.DeviceError, match="this kernel is for gfx942, but emulator:gfx90a is a gfx90a"):
        kernel(A, B, device="emulator:gfx90a")


def test_unknown_devices_and_targets():
    with pytest.raises(ck.DeviceError, match="tpu"):
        ck.gemm(A, B, device="tpu")
    with pytest.raises(ck.DeviceError, match=r"'gfx9999' is not a supported target. Use one of gfx908"):
        ck.compile(ck.Gemm.like(A, B), "gfx9999")


@pytest.mark.parametrize(
    "schedule",
    [
        ck.Schedule(),
        ck.Schedule(block=[256, 128, 32], waves=(2, 2), mma=(32, 32, 8), split_k=4, pipeline="iree"),
        ck.Schedule(stream_k=ck.StreamK(), scheduler="interwave", stages=2),
        ck.Schedule(stream_k=ck.StreamK(grid=304, select=0)),
    ],
    ids=str,
)
def test_a_schedule_reads_back_from_its_printed_form(schedule):
    assert ck.Schedule.parse(str(schedule)) == schedule
