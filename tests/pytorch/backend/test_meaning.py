"""That torch's updates, aliases, rounding and graph breaks mean the same through the back end."""

import pytest

import ck_mlir as ck

torch = pytest.importorskip("torch")

import torch_support  # noqa: E402
from torch_support import check, compiled, left_to_torch  # noqa: E402

F, normal = torch.nn.functional, torch.randn


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_gelu_of_every_16_bit_number_is_rounded_right_or_nearly(dtype, device):
    x, kind = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype), torch.finfo(dtype)
    exact = x.double() * torch.erfc(-x.double() / 2**0.5) / 2
    result = compiled(F.gelu, device)(x.to(torch_support.home(device))).cpu().double()
    least = max(0.51 * kind.eps * kind.smallest_normal, 1e-11)
    torch.testing.assert_close(result, exact, rtol=0.505 * kind.eps, atol=least, equal_nan=True)


def updates_an_input(x, w):
    x[1:3].add_(1)
    y = x @ w
    x.mul_(2)
    return y


def swaps(x, w):
    old = x.clone()
    x.copy_(w)
    return w.copy_(old)


def updates_through_a_view(x, w):
    y = x @ w
    y.T[0].zero_()
    return y.relu_(), y[2]


def fills_a_cache(x, w):
    x.index_copy_(0, torch.tensor([1, 4]), w[:2] * 2)
    return x @ w


def keeps_the_old_cache(x, w):
    old = x * 1
    x[torch.tensor([1, 4])] = old[:2] + w[:2]
    return old, x.sum(0)


ALIASING = {
    **{x.__name__: x for x in (updates_an_input, swaps, updates_through_a_view, fills_a_cache, keeps_the_old_cache)},
    "views of one result": lambda x, w: (y := (x @ w).exp(), y.T, y[1:, ::2], y),
    "views of an input": lambda x, w: (x, x.T[1], x.clone(), x.contiguous(), x + 0),
    "copies of one result": lambda x, w: (y := x @ w, y.clone(), y.T.clone().T),
    "parts of a copy": lambda x, w: (x.clone().unsafe_chunk(2)[0], x.add_(1)),
    "the memory of a copy": lambda x, w: (
        torch.as_strided_copy(x[2:].clone(), (2,), (1,), 0) * 2,
        torch.as_strided_scatter(x[3:].clone(), w[0], (6,), (1,), 0) * 2,
        x.view(-1)[1:5].clone().view(torch.int64) & 255,
    ),
    "as_strided": lambda x, w: (
        F.conv2d(x.view(1, 4, 3, 3), w.view(-1)[:8].view(2, 4, 1, 1)).as_strided((4, 3), (2, 1)) + 1
    ),
}


@pytest.mark.parametrize("name", ALIASING)
def test_updates_and_aliases_are_torchs(name, interpreted):
    def outcome(function):
        torch.manual_seed(0)
        tensors = [normal(6, 6), normal(6, 6)]
        found = [*tensors, *torch.utils._pytree.tree_leaves(function(*tensors))]
        memory = [x.untyped_storage().data_ptr() for x in found]
        return found, [(memory.index(y), x.stride(), x.storage_offset()) for x, y in zip(found, memory, strict=True)]

    (results, sharing), (expected, own) = outcome(compiled(ALIASING[name], interpreted)), outcome(ALIASING[name])
    torch.testing.assert_close(results, expected)
    assert sharing == own


def test_a_cache_is_updated_where_it_lies(interpreted):
    compiled(fills_a_cache, interpreted)(normal(6, 6), normal(6, 6))
    assert "index_copy_" in left_to_torch() and "copy_" not in left_to_torch()


def test_equal_steps_are_computed_once_but_random_ones_each_time(interpreted):
    def function(x):
        return (x.cumsum(0) + torch.randn_like(x)) * 1.0, (x.cumsum(0) + torch.randn_like(x)) * 1.0

    for requires_grad in (False, True):
        first, second = compiled(function, interpreted)(normal(50, requires_grad=requires_grad))
        assert (first - second).std() > 0.5
        assert "1x cumsum" in ck.torch.report() and "2x randn_like" in ck.torch.report()


def test_a_step_is_computed_again_after_an_update_or_with_another_zero(interpreted):
    def function(x):
        before = x.cumsum(0) + 1
        x.index_copy_(0, torch.tensor([0]), x[1:2] + 5)
        return before, x.cumsum(0) + 1, (1 / (x * 0.0)).sign() - (1 / (x * -0.0)).sign()

    check(function, normal(6), device=interpreted, dtype=torch.float32)


def test_integers_are_made_from_floats_as_torch_rounds_them(interpreted):
    def function(x):
        y = x * 1.75
        return y.int(), torch.empty_like(x, dtype=torch.int32).copy_(y), y.sum(dtype=torch.int64)

    x = torch.linspace(0, 100, 400).bfloat16()
    torch.testing.assert_close(compiled(function, interpreted)(x), function(x))


def test_autocast(device):
    def block(x, w):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.dtype != torch.float64):
            y = F.linear(x, w)
            return y, F.layer_norm(F.scaled_dot_product_attention(y, y, x).float(), (16,))

    check(block, normal(2, 9, 16), normal(16, 16) / 4, device=device, dtype=torch.float32)
    assert "attention(" in ck.torch.report()


def test_graph_breaks_and_sizes_that_depend_on_data(interpreted):
    def function(x, w):
        y = x @ w
        y = y.sin() if y.sum() > 0 else y.cos()
        return (y[y > 0.5] * 2).sum() + y.mean().item()

    for capture in (False, True):
        with torch._dynamo.config.patch(capture_scalar_outputs=capture, capture_dynamic_output_shape_ops=capture):
            check(function, normal(5, 8), normal(8, 6), device=interpreted, dtype=torch.float32, fullgraph=False)
