"""Which of a graph's steps become one kernel."""

import pytest

import ck_mlir as ck

torch = pytest.importorskip("torch")

import torch_support  # noqa: E402
from ck_mlir.api.kernel import compile_for  # noqa: E402
from ck_mlir.torch.backend import launcher  # noqa: E402
from torch_support import check, compiled, left_to_torch  # noqa: E402

F, normal = torch.nn.functional, torch.randn


def repeated_heads(q, k, v):
    k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).reshape(q.shape) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def folded_batch_norm(x, w, statistics, shortcut):
    mean, variance, weight, bias = statistics
    return (F.batch_norm(F.conv2d(x, w, padding=1), mean, variance, weight, bias) + shortcut).relu()


def rope(x, cos, sin):
    return x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin


ONE_KERNEL = {
    "an epilogue across a reshape": (
        lambda x, w, r, m: F.gelu(F.linear(x, w, w[:, 0])) * m + r,
        (2, 5, 16),
        (24, 16),
        (2, 5, 24),
        (2, 5, 1),
    ),
    "a gate": (lambda x, g, u: F.silu(F.linear(x, g)) * F.linear(x, u), (2, 5, 16), (24, 16), (24, 16)),
    "batch axes": (lambda a, b: (a.transpose(1, 2) @ b).tanh(), (2, 5, 3, 16), (3, 16, 8)),
    "a transposed convolution": (
        lambda x, w, b: F.conv_transpose2d(x, w, b, 1, 1).relu(),
        (1, 16, 4, 4),
        (16, 8, 3, 3),
        (8,),
    ),
    "an operand along the width": (lambda x, w, row: F.conv1d(x, w) + row, (2, 16, 10), (8, 16, 3), (8,)),
    "repeated heads": (repeated_heads, (2, 4, 9, 16), (2, 2, 9, 16), (2, 2, 9, 16)),
    "rope": (rope, (2, 3, 5, 16), (5, 16), (5, 16)),
    "a residual and its norm": (lambda x, r, w: (y := x + r, F.rms_norm(y, (32,), w, 1e-6)), (5, 32), (5, 32), (32,)),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_is_one_launch(name, device):
    function, *shapes = ONE_KERNEL[name]
    assert len(check(function, *map(normal, shapes), device=device)) == 1 and not left_to_torch()


def test_batch_norm_is_folded_into_a_convolution(device):
    tensors = normal(2, 16, 6, 6), normal(16, 16, 3, 3), torch.rand(4, 16) + 0.5, normal(2, 16, 6, 6)
    assert len(check(folded_batch_norm, *tensors, device=device)) == 1 and not left_to_torch()


def test_a_pooling_is_fused_with_steps_but_not_with_totals(interpreted):
    def function(x, y):
        return F.max_pool2d(x.relu(), 2), F.max_pool2d(F.batch_norm(y, None, None, training=True), 2)

    check(function, normal(2, 4, 6, 6), normal(2, 4, 6, 6), device=interpreted)
    assert "fuse(relu, max_pool2d_with_indices)" in (report := ck.torch.report())
    assert "fuse(max_pool2d_with_indices)" in report


@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_attention_that_is_not_fused_multiplies_16_bit_factors(dropout, device, monkeypatch):
    def gradients(attend, dtype):
        own = [x.to(torch_support.home(device), dtype).requires_grad_() for x in tensors]
        torch.manual_seed(1)
        return (result := attend(*own)), *torch.autograd.grad(result, own, own[0].detach())

    def plain(q, k, v, bias):
        """Dropout draws as many numbers of one type as ours does, and so the same ones."""
        scores = q @ k.mT / 4 + bias
        kept = F.dropout(torch.ones_like(scores, dtype=torch.float32), dropout)
        return (scores.softmax(-1) * kept).to(v.dtype) @ v

    def attend(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, bias, dropout, enable_gqa=True)

    ops = []
    monkeypatch.setattr(launcher, "compile_for", lambda op, *x, **y: ops.append(op) or compile_for(op, *x, **y))
    tensors = [x.half() for x in (4 * normal(2, 2, 24, 16), normal(2, 1, 40, 16), normal(2, 1, 40, 16), normal(24, 40))]
    results = gradients(compiled(attend, device), torch.float16)
    torch_support.assert_as_exact_as_torch(results, *(gradients(plain, x) for x in (torch.float16, torch.float64)), 0.7)
    assert [str(x._signature.inputs[0].dtype) for x in ops if isinstance(x, ck.Gemm)].count("f32") == 0 < len(ops)


def test_attention_that_is_not_fused_may_be_transformed(interpreted):
    def gradient(q, k, bias):
        return torch.func.grad(lambda bias: F.scaled_dot_product_attention(q, k, k, bias).square().sum())(bias)

    check(gradient, normal(1, 2, 6, 8), normal(1, 2, 7, 8), normal(6, 7), device=interpreted)


def test_a_product_that_is_also_returned_keeps_its_value(interpreted):
    check(lambda x, w: (y := x @ w, y.relu(), (y + 1).view(-1)), normal(5, 8), normal(8, 6), device=interpreted)


def test_gradients_of_slices_are_fused_with_symbolic_sizes_too(interpreted):
    x, cos, sin = normal(3, 5, 16, requires_grad=True), normal(5, 16), normal(5, 16)
    ours = compiled(lambda x, cos, sin: rope(x.view(len(x), -1, 16), cos, sin), interpreted, dynamic=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(x, cos, sin).square().sum(), x) for f in (ours, rope)))
    assert not left_to_torch()


def test_a_product_by_an_earlier_one_is_no_gate(interpreted):
    def function(x, w):
        y, z = x @ w, w @ x
        return y * (x @ y.relu()), z * (w @ z)

    check(function, normal(8, 8), normal(8, 8), device=interpreted, dtype=torch.float32)
    assert not left_to_torch()


@pytest.mark.parametrize("recipe", ["tensor", "rows"])
def test_scaled_products(recipe, device):
    a, b = (normal(rows, 32).to(torch_support.home(device), torch.float8_e4m3fn) for rows in (16, 48))
    scales = [torch.rand(shape, device=a.device) for shape in (((), ()) if recipe == "tensor" else ((16, 1), (1, 48)))]
    function = compiled(lambda a, b, *x: torch._scaled_mm(a, b.T, *x, out_dtype=torch.bfloat16).relu(), device)
    with ck.record() as launches:
        result = function(a, b, *scales)
    exact = ((a.double() * scales[0]) @ (b.T.double() * scales[1])).relu()
    torch.testing.assert_close(result.double(), exact, rtol=2**-8, atol=1e-2)
    assert len(launches) == 1


def test_grouped_products(device):
    x, w = torch_support.moved([normal(20, 16), normal(3, 16, 8)], torch.bfloat16, device)
    ends = torch.tensor([4, 4, 20], dtype=torch.int32, device=x.device)
    result = compiled(lambda *x: torch._grouped_mm(*x) * 2, device)(x, w, ends)
    exact = torch.cat([x[:4].double() @ w[0].double(), x[4:].double() @ w[2].double()]) * 2
    torch.testing.assert_close(result.double(), exact, rtol=2**-8, atol=1e-4)
    assert not left_to_torch()


def test_a_product_with_no_sum_is_fused_as_element_wise(interpreted):
    check(lambda a, b: (a @ b).cos(), normal(2, 5, 1), normal(2, 1, 7), device=interpreted, dtype=torch.float32)
    assert "1x fuse(bmm, cos)" in ck.torch.report()
