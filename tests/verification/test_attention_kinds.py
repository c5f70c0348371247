"""`ck.verify` on each kind of attention: it passes the kernel, and fails one for a slightly different op."""

import numpy as np
import pytest

import ck_mlir as ck
from support import OCP, bf16, f32, shaped


def integers(*shape):
    return shaped(*shape, dtype=np.int32)


def dense(**options):
    q, k = shaped(2, 4, 20, 32), shaped(2, 2, 70, 32)
    extras = {"alibi_slopes": shaped(2, 4, dtype=f32), "sinks": shaped(4), "return_lse": True}
    return ck.Attention.like(q, k, k, shaped(20, 70, dtype=bool), **extras, **options)


def varlen(**options):
    q, k = shaped(60, 2, 32, dtype=bf16), shaped(150, 1, 32, dtype=bf16)
    return ck.VarlenAttention.like(q, k, k, integers(4), integers(4), return_lse=True, **options)


def paged(**options):
    cache, scales = shaped(20, 8, 2, 32, dtype=OCP[0]), {"k_scale": shaped(20, 8, 2, dtype=f32), "v_scale": 1.0}
    return ck.PagedAttention.like(shaped(3, 2, 4, 32), cache, cache, integers(3, 9), integers(3), **scales, **options)


def gradients(**options):
    q, k = shaped(1, 2, 40, 32), shaped(1, 1, 90, 32)
    return ck.AttentionBackward.like(q, q, k, k, q, shaped(1, 2, 40, dtype=f32), **options)


def varlen_gradients(**options):
    q, k, offsets = shaped(60, 2, 32), shaped(90, 2, 32), integers(3)
    return ck.VarlenAttentionBackward.like(q, q, k, k, q, shaped(2, 60, dtype=f32), offsets, offsets, **options)


@pytest.mark.parametrize("like", [dense, varlen, paged, gradients, varlen_gradients])
def test_a_window_of_one_key_more_is_found(device, target, like):
    right = ck.compile(like(window=(30, 2), softcap=5), target)
    ck.verify(right, device=device)
    other = like(window=(30, 3) if like is not paged else (31, 2), softcap=5)
    with pytest.raises(ck.VerificationError):
        ck.verify(ck.Kernel(other, right.mlir, right._program, right._binary), device=device)


def test_run_time_sizes(device, target):
    q, cache = shaped(9, 2, 32), shaped(40, 4, 1, 32)
    options = {"cu_seqlens_q": integers(3), "causal": True, "dynamic": "bmn"}
    op = ck.PagedAttention.like(q, cache, cache, integers(2, 5), integers(2), **options)
    assert ck.verify(ck.compile(op, target, "block=32x32x32"), device=device).runs > 4
