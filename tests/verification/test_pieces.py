"""Bounds that are worked out a piece at a time."""

import tracemalloc

import numpy as np
import pytest
from verification.impostors import attention, backward_data, backward_weight, changed, conv, verify

import ck_mlir as ck
from ck_mlir.verification import pieces
from ck_mlir.verification.products import ProductOracle
from support import f32, shaped

X, W, GEOMETRY = shaped(3, 4, 4, 5), shaped(5, 3, 3, 5), {"layout": "NHWC", "padding": 1}
A, B = shaped(2, 1, 9, 13), shaped(3, 13, 11)
CASES = {
    "gemm": (
        ck.Gemm.like(
            ck.elementwise(np.maximum, A, shaped(13)),
            B,
            shaped(9, 1),
            epilogue=np.add,
            out=shaped(2, 3, 9, 11),
            accumulate=True,
        ),
        lambda a, floor, b, d: np.maximum(a, floor) @ b + d,
    ),
    "gemm_reduce": (ck.GemmReduce.like(A, B), lambda a, b: (a @ b, (a @ b).mean(-1), np.square(a @ b).mean(-1))),
    "conv": (ck.Conv.like(X, W, shaped(5), epilogue=np.add, **GEOMETRY), lambda x, w, d: conv(x, w) + d),
    "grouped conv": (
        ck.Conv.like(shaped(3, 4, 4, 4), shaped(6, 3, 3, 2), groups=2, **GEOMETRY),
        lambda x, w: np.concatenate([conv(x[..., :2], w[:3]), conv(x[..., 2:], w[3:])], axis=-1),
    ),
    "conv with a group axis": (
        ck.Conv.like(shaped(2, 3, 3, 3, 2), shaped(3, 2, 3, 3, 2), layout="NHWGC", padding=1),
        lambda x, w: np.stack([conv(x[..., g, :], w[g]) for g in range(3)], axis=-2),
    ),
    "backward data": (ck.ConvBackwardData.like(X, W, input_shape=X.shape, **GEOMETRY), backward_data),
    "backward weight": (ck.ConvBackwardWeight.like(X, X, weight_shape=W.shape, **GEOMETRY), backward_weight),
    "attention": (
        ck.Attention.like(A, A, A, shaped(9, 9), causal=True),
        lambda q, k, v, bias: attention(q, k, v, bias, visible=np.tri(9, dtype=bool)),
    ),
    "permute": (ck.Permute.like(X, (3, 0, 2, 1)), lambda x: x.transpose(3, 0, 2, 1)),
}


@pytest.mark.parametrize("name", CASES)
def test_small_pieces_pass_the_right_result_and_find_the_wrong_element(name, monkeypatch):
    def wrong(*inputs):
        result, *others = results if isinstance(results := right(*inputs), tuple) else (results,)
        return changed(result, last, 1000), *others

    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 50)
    op, right = CASES[name]
    last = tuple(size - 1 for size in op._out.shape)
    verify(op, right)
    with pytest.raises(ck.VerificationError, match=rf"^1 of \d+ elements .*: out\[{str(last)[1:-1]}\] is"):
        verify(op, wrong)


def test_memory_stays_near_the_size_of_the_result(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 2**14)
    op = ck.Gemm.like(shaped(1000, 4, dtype=f32), shaped(4, 1000, dtype=f32))
    tracemalloc.start()
    try:
        verify(op, np.matmul)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * 4_000_000  # the kernel itself makes two copies


def test_a_lack_of_memory_is_our_error(monkeypatch):
    monkeypatch.setattr(ProductOracle, "bounds", lambda *_: np.empty(2**55))
    monkeypatch.setattr(ck.Kernel, "__repr__", lambda _: "it")
    with pytest.raises(ck.OperandError, match="not enough memory to verify it"):
        verify(*CASES["conv"])
