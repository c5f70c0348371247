"""Hopper's layouts, against the PTX manual's formulas. There is no emulator for its machine code."""

import dataclasses
import functools
import itertools
import types

import numpy as np
import pytest
from iree.compiler import ir
from iree.compiler.dialects import arith, gpu, llvm, math

import ck_mlir as ck
from ck_mlir import mlir, targets
from ck_mlir.pipelines.tiled import applied
from ck_mlir.pipelines.tiled.arch import architectures
from ck_mlir.pipelines.tiled.arch.hopper import matrix
from ck_mlir.pipelines.tiled.lang import vectors
from support import random, wide

HOPPER = targets.as_target("sm_90a")


@pytest.mark.parametrize("columns", [16, 208])
def test_wgmmas_accumulator(columns):
    layout = matrix.Wgmma(next(x for x in HOPPER.mmas if x.n == columns)).accumulator("n", "m")
    assert (layout.thread_count, layout.register_count) == (128, columns // 2)
    for thread, i in itertools.product(range(0, 128, 7), range(columns // 2)):
        row, column = thread // 32 * 16 + thread % 32 // 4 + i // 2 % 2 * 8, i // 4 * 8 + thread % 4 * 2 + i % 2
        assert layout.at(thread, i) == {"m": row, "n": column}


def mma_sync_by_shuffles(result_type, operands, *_, **__):
    """m16n8k16 on any chip with 32 lanes, from the registers that the instruction would be given."""
    a, b, totals, whole = operands[:4], operands[4:6], list(operands[6:]), mlir.integer(32)
    number = functools.partial(mlir.constant, value_type=whole)
    thread = arith.index_castui(whole, gpu.thread_id(gpu.Dimension.x))

    @functools.cache
    def two_k(word, first_lane, distance):
        lane = arith.addi(first_lane, number(distance))
        word = gpu.ShuffleOp(word, lane, number(32), gpu.ShuffleMode.IDX).shuffleResult
        return arith.extf(vectors.of(2, ir.F32Type.get()), vectors.bitcast(word, vectors.of(2, ir.F16Type.get())))

    # Four lanes share a row of A or a column of B. Each has two k of the first eight, and two of the last.
    own_row, own_columns = arith.andi(thread, number(28)), arith.muli(arith.andi(thread, number(3)), number(8))
    for lower, right, half, lane in itertools.product(range(2), range(2), range(2), range(4)):
        x, y = two_k(a[2 * half + lower], own_row, lane), two_k(b[half], own_columns, 4 * right + lane)
        for k in range(2):
            totals[2 * lower + right] = math.fma(vectors.item(x, k), vectors.item(y, k), totals[2 * lower + right])
    result = llvm.mlir_zero(result_type)
    for i, total in enumerate(totals):
        result = llvm.insertvalue(result, total, [i])
    return result


@pytest.mark.filterwarnings("ignore:.*scratch")
def test_attention_in_the_layouts_of_mma_sync(monkeypatch, tmp_path):
    """A Radeon also has 32 lanes, so it can stand in for Hopper in all but the instruction itself."""
    radeon = targets.as_target("gfx1201")
    stand_in = dataclasses.replace(architectures.architecture(radeon), matrix_instruction=matrix.MmaSync)
    monkeypatch.setenv("CK_MLIR_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(vars(radeon), "mmas", HOPPER.mmas)
    monkeypatch.setitem(architectures._ARCHITECTURES, "rdna", stand_in)
    monkeypatch.setattr(matrix, "llvm", types.SimpleNamespace(**vars(llvm) | {"inline_asm": mma_sync_by_shuffles}))
    monkeypatch.setattr(applied, "check_applied", lambda program, binary: None)
    q, k, v = random(50, 24), random(40, 24), random(40, 24)
    kernel = ck.compile(ck.Attention.like(q, k, v, scale=1.0), radeon, "block=32x32x32,waves=1x1,mma=16x8x16")
    weights = np.exp(np.matmul(*wide(q, k.T)))
    expected = weights / weights.sum(axis=1, keepdims=True) @ v
    np.testing.assert_allclose(kernel(q, k, v, 1.0, device="emulator:gfx1201"), expected, atol=4e-3)
