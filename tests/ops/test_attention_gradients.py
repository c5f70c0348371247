"""Attention's backward pass."""

import dataclasses

import numpy as np
import pytest
from attention_support import dense, varlen

import ck_mlir as ck
from ck_mlir import dialects, pipelines
from ck_mlir.targets import as_target
from support import bf16, f32, random, reseed, shaped


def test_they_are_torchs(device):
    """From our own forward pass, through a boolean mask and grouped heads."""
    torch = pytest.importorskip("torch")
    keep = random(1, 4, 50, 70) > -1
    problem = dense(2, (4, 2), 50, 70, (64, 32), bias=keep, scale=0.2)
    o, lse = problem.check(device)
    do, leaves = random(*o.shape), [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in problem.tensors]
    theirs = torch.nn.functional.scaled_dot_product_attention(*leaves, torch.tensor(keep), scale=0.2, enable_gqa=True)
    ours = ck.attention_backward(do, *problem.tensors, o, lse, keep, 0.2, device=device)
    for result, expected in zip(ours, torch.autograd.grad(theirs, leaves, torch.tensor(do).double()), strict=True):
        np.testing.assert_allclose(result, expected, atol=6e-3, rtol=2e-3)


def test_the_reference_is_the_derivative_of_the_result():
    """It alone covers the options that torch lacks, so it is held to finite differences."""
    options = {"causal": True, "window": (3, 0), "softcap": 1.5, "alibi_slopes": np.float32([0.3]), "sinks": random(1)}
    (*_, head), do = next(varlen((1, 1), [6], [9], (4, 4), **options).heads()), random(6, 4, dtype=float)
    for name, (gradient, _) in zip("qkv", head.gradients(do, head.result()[0]), strict=True):
        step = 1e-6 * random(*gradient.shape, dtype=float)
        moved = dataclasses.replace(head, **{name: getattr(head, name) + step})
        assert ((moved.result()[0] - head.result()[0]) * do).sum() == pytest.approx((gradient * step).sum(), rel=1e-3)


def test_wide_heads_take_a_kernel_for_each_gradient(device):
    dense(1, (2, 1), 40, 50, (256, 256), bf16, causal=True).check_gradients(device)


def test_every_order_of_workgroups_gives_the_same_bits(device):
    problem, results = dense(1, (4, 1), 130, 130, (32, 32), causal=True), set()
    for seed in (None, 1):
        reseed(1)
        with ck.emulator_options(shuffle_seed=seed):
            results.add(b"".join(x.tobytes() for x in problem.check_gradients(device)))
    assert len(results) == 1


@pytest.mark.parametrize("chip", ["gfx942", "sm_90a"])
def test_memory_beyond_the_operands_is_one_number_for_each_query(chip):
    for length in (4096, 40960):
        q, lse = shaped(1, 2, length, 64), shaped(1, 2, length, dtype=f32)
        ops = ck.Attention.like(q, q, q, causal=True), ck.AttentionBackward.like(q, q, q, q, q, lse, causal=True)
        programs = [pipelines.lower(dialects.build(op), as_target(chip), ck.Schedule()) for op in ops]
        assert [sum(map(int, x.entries[0].workspaces)) for x in programs] == [0, lse.nbytes]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lse": shaped(1, 2, 8)}, "lse is f16; attention takes f32"),
        ({"lse": shaped(1, 8, 2, dtype=f32)}, r"must have shape \(1, 2, 8\)"),
        ({"do": shaped(1, 2, 8, 32, dtype=f32)}, "do is f32"),
        ({"out": (shaped(1, 2, 8, 32),) * 2}, "the results are dq, dk, dv"),
    ],
)
def test_operands_that_do_not_fit_are_refused(change, message):
    given = dict.fromkeys(("do", "q", "k", "v", "o"), shaped(1, 2, 8, 32)) | {"lse": shaped(1, 2, 8, dtype=f32)}
    with pytest.raises(ck.OperandError, match=message):
        ck.AttentionBackward.like(**given | change)
