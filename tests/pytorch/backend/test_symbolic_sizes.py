"""Sizes and numbers that change from call to call."""

import pytest

import ck_mlir as ck
from ck_mlir import compiler

torch = pytest.importorskip("torch")

import torch_support  # noqa: E402
from torch_support import compiled, left_to_torch  # noqa: E402

F, normal = torch.nn.functional, torch.randn


def test_symbolic_sizes_compile_once(device):
    def layer(x, w):
        y = F.layer_norm(F.linear(x, w).relu() + x, (16,))
        return F.scaled_dot_product_attention(y, y, y, is_causal=True)[:, -1] * x.shape[1]

    function, w, runs = compiled(layer, device), normal(16, 16) / 4, None
    for length in (5, 3, 70):
        x, w = torch_support.moved([normal(2, length, 16), w], torch.float16, device)
        torch._dynamo.mark_dynamic(x, 1, min=2, max=128)
        torch_support.assert_as_exact_as_torch(function(x, w), layer(x, w), layer(x.double(), w.double()))
        assert compiler.runs == (runs := runs or compiler.runs)
    assert not left_to_torch()


def test_symbolic_floats_and_reals_on_the_host_are_arguments_of_kernels(device):
    def layer(x, w, eps, scale):
        y = F.linear(x, w) / scale
        return y * (y.float().square().mean(-1, keepdim=True) + eps).rsqrt().to(x.dtype)

    function = compiled(layer, device, dynamic=True)
    x, w = torch_support.moved([normal(5, 16), normal(24, 16)], torch.float16, device)
    torch._dynamo.mark_static(x), torch._dynamo.mark_static(w)
    for eps in (0.5, 0.25, 9.0, 3.0):
        with ck.record() as launches:
            result = function(x, w, eps, scale := torch.tensor(eps + 1))
        torch_support.assert_as_exact_as_torch(
            result, layer(x, w, eps, scale), layer(x.double(), w.double(), eps, scale)
        )
        assert len(launches) == 2
    assert "gemm(mm, div)" in ck.torch.report() and not left_to_torch()


def test_a_real_on_the_host_keeps_its_meaning_where_torch_computes(monkeypatch):
    def refusing(*_, **__):
        raise ck.CompileError("No room.")

    def function(x, y):
        return y - x, x / y, x.int() * y, x.double() * y.float()

    monkeypatch.setattr("ck_mlir.torch.backend.launcher.compile_for", refusing)
    x, y = normal(4, 4), torch.tensor(1 / 3, dtype=torch.float64)
    torch.testing.assert_close(compiled(function, "cpu")(x, y), function(x, y), rtol=0, atol=0)


def test_every_size_may_be_symbolic(interpreted):
    def network(x, w):
        y = F.max_pool2d(F.conv2d(x, w, stride=2, padding=1).relu(), 2)
        return torch.cat([y, y], 2).flatten(1).softmax(-1), F.conv_transpose2d(y, w, stride=2)

    function, w = compiled(network, interpreted, dynamic=True), normal(4, 3, 3, 3)
    for shape in ((2, 3, 9, 12), (5, 3, 14, 11)):
        torch.testing.assert_close(function(x := normal(shape), w), network(x, w), rtol=1e-4, atol=1e-4)
    assert left_to_torch() == {"cat"}
