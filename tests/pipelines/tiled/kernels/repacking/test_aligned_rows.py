"""GEMMs whose operands are first copied into aligned rows."""

import numpy as np
import pytest

import ck_mlir as ck
from c_header import uncompiled
from ck_mlir.pipelines.tiled.kernels.repacking import aligned_rows, plan, rewrite
from support import assert_close, at_offset, bf16, embedded, f16, i8, random, reseed, shaped, target_of, wide


@pytest.mark.draws(4)
def test_any_odd_rows(seed, device, monkeypatch):
    """Only Hopper chooses this, but the copies are right on any chip."""
    monkeypatch.setattr(rewrite, "LEAST_PRODUCTS", 0)
    monkeypatch.setattr(rewrite, "LEAST_USES", 0)
    monkeypatch.setattr(plan, "repacked", aligned_rows.with_aligned_rows)
    draw = reseed(seed)
    dtype, batch = (f16, bf16, i8, f16)[seed % 4], (2,) * (seed % 4 == 1)
    m, n, k = (2 * int(x) + 1 for x in draw.integers(64, 100, 3))

    def operand(*shape):
        order = [*range(len(shape) - 2), *(len(shape) - 2 + draw.permutation(2))]
        return embedded(random(*shape, dtype=dtype), order, 2 * int(draw.integers(2)))[0]

    a, b = operand(*batch, m, k), operand(k, n)
    if seed % 4 == 3:
        op = ck.GemmReduce.like(a, b)
    else:
        op = ck.Gemm.like(at_offset(a, 1), b, out_dtype=np.int32 if dtype is i8 else None)
    kernel = ck.compile(op, target_of(device), "block=64x64x128")
    out = kernel(a, b, device=device)

    assert "repacks a and b" in kernel.note
    assert_close(out[0] if seed % 4 == 3 else out, np.matmul(*wide(a, b)), k)


@pytest.mark.parametrize(
    ("m", "n", "k", "chip", "copies"),
    [
        (2001, 2001, 2001, "sm_90a", "a and b"),
        (2000, 2001, 2000, "sm_90a", "b"),
        (8, 2001, 20001, "sm_90a", "a"),
        (2001, 2000, 2000, "sm_90a", ""),
        (201, 201, 201, "sm_90a", ""),
        (2001, 2001, 2001, "gfx942", ""),
    ],
)
def test_only_large_operands_with_odd_rows_are_copied(m, n, k, chip, copies):
    note = uncompiled(ck.Gemm.like(shaped(m, k), shaped(k, n)), chip, "block=64x64x64").note
    assert f"a call first repacks {copies}." in note if copies else not note
