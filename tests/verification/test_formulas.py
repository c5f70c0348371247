"""`ck.verify` passes right reductions and norms, and catches the usual ways to get them wrong."""

import numpy as np
import pytest
from verification.impostors import verify

import ck_mlir as ck
from ck_mlir.verification import pieces
from support import f32, shaped, target_of

X, W, ROWS, IMAGE = shaped(4, 2048), shaped(2048), shaped(4, dtype=f32), shaped(2, 6, 3)
WINDOWS = {"window": 3, "stride": 1, "padding": 1, "layout": "NWC"}


def mean(x):
    return x.mean(-1, keepdims=True)


def layer_norm(x, variance=lambda x: mean((x - mean(x)) ** 2), eps=1e-5):
    return (x - mean(x)) / np.sqrt(variance(x) + f32(eps))


def softmax(x, largest=lambda x: x.max(-1, keepdims=True), summed=slice(None)):
    weights = np.exp(x - largest(x))
    return weights / weights[:, summed].sum(-1, keepdims=True)


def max_pool(x, filler=-np.inf):
    padded = np.pad(x, [(0, 0), (1, 1), (0, 0)], constant_values=filler)
    return np.maximum.reduce([padded[:, tap : tap + 6] for tap in range(3)])


def scatter(dy, indices, add=np.add.at):
    dx, (image, _, channel) = np.zeros_like(dy), np.indices(dy.shape)
    add(dx, (image, indices, channel), dy)
    return dx


def quantized(x, to_whole=np.rint):
    return to_whole(x * (127 / abs(x).max(-1, keepdims=True))).astype(np.int8)


def rms_norm_backward(dy, x, weight, rstd, rows=slice(None)):
    normal = x * rstd[:, None]
    return rstd[:, None] * (dy * weight - normal * mean(dy * weight * normal)), (dy * normal)[rows].sum(0)


# An op, a right kernel for it, and wrong ones.
CASES = {
    "layer_norm": (
        lambda: ck.LayerNorm.like(X),
        layer_norm,
        lambda x: layer_norm(x, lambda x: mean(x * x) - mean(x) ** 2),
        lambda x: layer_norm(x, lambda x: x.var(-1, keepdims=True, ddof=1)),
        lambda x: layer_norm(x, eps=1e-3),
    ),
    "softmax": (
        lambda: ck.Softmax.like(X),
        softmax,
        lambda x: softmax(x, largest=lambda x: 0),
        lambda x: softmax(x, summed=slice(-1)),
    ),
    "sum": (lambda: ck.Reduce.like(shaped(3, 100_000), "sum", axes=1), lambda x: x.sum(1), lambda x: x[:, 1:].sum(1)),
    "max": (
        lambda: ck.Reduce.like(X, "max", axes=1, return_indices=True),
        lambda x: (x.max(1), x.argmax(1)),
        lambda x: (x.max(1), 2047 - x[:, ::-1].argmax(1)),
        lambda x: (np.nanmax(x, 1), np.nanargmax(x, 1)),
        lambda x: (x.max(1, initial=0), x.argmax(1)),
    ),
    "pool": (lambda: ck.Pool.like(IMAGE, "max", **WINDOWS), max_pool, lambda x: max_pool(x, 0)),
    "pool_backward": (
        lambda: ck.PoolBackward.like(
            IMAGE, "max", input_shape=IMAGE.shape, indices=shaped(2, 6, 3, dtype=int), **WINDOWS
        ),
        scatter,
        lambda dy, indices: scatter(dy, indices, np.ndarray.__setitem__),
    ),
    "rms_norm_backward": (
        lambda: ck.RmsNormBackward.like(X, X, W, ROWS),
        rms_norm_backward,
        lambda *x: rms_norm_backward(*x, rows=slice(-1)),
    ),
    "quantize": (lambda: ck.fuse(quantized).like(X), quantized, lambda x: quantized(x, np.trunc)),
}


@pytest.mark.parametrize("name", CASES)
def test_only_the_right_kernel_passes(name):
    describe, right, *wrong_ones = CASES[name]
    verify(describe(), right)
    for wrong in wrong_ones:
        with pytest.raises(ck.VerificationError):
            verify(describe(), wrong)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - mean(x),
        lambda x: x - x.mean(0),
        lambda x: x + x.T,
        lambda x: x / x.shape[0],
        lambda x: x + np.arange(x.shape[0], like=x)[:, None],
    ],
)
def test_large_problems_are_cut_only_between_independent_rows(function, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 20)
    op = ck.fuse(function).like(shaped(7, 7))
    verify(op, function)
    with pytest.raises(ck.VerificationError, match=r"out\[6, 0\]"):
        verify(op, lambda x: function(x) + (np.arange(7) == 6)[:, None])


def test_a_real_kernel_passes(device):
    op = ck.LayerNorm.like(shaped(5, 520), shaped(520), return_stats=True, dynamic=0)
    assert ck.verify(ck.compile(op, target_of(device)), device=device).runs > 4
