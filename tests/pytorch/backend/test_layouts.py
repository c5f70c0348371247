"""Where tensors lie in memory, between kernels and as they are given."""

import pytest

torch = pytest.importorskip("torch")

import torch_support  # noqa: E402
from torch_support import check, compiled  # noqa: E402

F, normal = torch.nn.functional, torch.randn


@pytest.fixture
def written(monkeypatch):
    """The results of interpreted kernels, in order."""
    found, run = [], torch_support.Interpreted.__call__

    def recording(self, inputs, outputs, *others, **options):
        found.extend(filter(torch.is_tensor, outputs))
        run(self, inputs, outputs, *others, **options)

    monkeypatch.setattr(torch_support.Interpreted, "__call__", recording)
    return found


class Flattening(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(context, dy):
        (x,) = context.saved_tensors
        return dy * (x.view(-1) + dy.mean()).cumsum(0).view_as(x) / 100


def test_between_convolutions_channels_lie_last_and_results_as_in_torch(interpreted, written):
    def network(x, w):
        return F.conv2d(F.max_pool2d(F.conv2d(x, w), 2), w), F.conv2d(x, w.flip(0)).flatten(1) + 1

    tensors = normal(2, 4, 10, 10), normal(4, 4, 3, 3)
    check(network, *tensors, device=interpreted, dtype=torch.float32)
    assert [x.stride(1) == 1 for x in written[:3]] == [True, True, False]


def test_a_result_whose_channels_are_its_last_axis_keeps_its_layout(interpreted, written):
    def network(x, w):
        y = F.conv2d(x, w)
        normed = F.layer_norm((y * y.mean()).permute(0, 2, 3, 1), (8,))
        return F.conv2d(normed.permute(0, 3, 1, 2), w)

    check(network, normal(2, 8, 5, 6), normal(8, 8, 1, 1), device=interpreted, dtype=torch.float32)
    assert {x.is_contiguous() for x in written if x.shape == (2, 5, 6, 8)} == {True}


BETWEEN_CONVOLUTIONS = {
    "only our kernels read it": lambda y: y.tanh(),
    "torch reads it in the backward pass": lambda y: y.tanh().cumprod(-1),
    "the backward pass flattens it": Flattening.apply,
}


@pytest.mark.parametrize("name", BETWEEN_CONVOLUTIONS)
def test_saved_images_lie_channels_last_but_results_do_not(name, interpreted, written):
    def network(x, w):
        y = F.conv2d(BETWEEN_CONVOLUTIONS[name](F.conv2d(x, w, padding=1)), w, padding=1).exp()
        return y, F.conv2d(y, w)

    def outcome(function):
        results = function(*tensors)
        return *results, *torch.autograd.grad(results, tensors, [x.detach() for x in results])

    tensors = [normal(2, 4, 5, 6, requires_grad=True), (normal(4, 4, 3, 3) / 20).requires_grad_()]
    results, expected = outcome(compiled(network, interpreted)), outcome(network)
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4, check_stride=True)
    assert name.startswith("torch") or written[0].stride(1) == 1


def test_a_reshaped_product_may_feed_a_convolution(interpreted):
    tensors = normal(2, 8), normal(8, 36), normal(5, 4, 2, 2)
    check(lambda x, w, taps: F.conv2d((x @ w).view(-1, 4, 3, 3).relu(), taps), *tensors, device=interpreted)


def test_a_saved_tensor_may_have_a_size_that_depends_on_data(interpreted):
    def function(x):
        return x.tanh()[x > 0].exp().sum()

    x = normal(5, 8, requires_grad=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled(function, interpreted), function)))


def test_a_tensor_need_not_start_where_the_first_one_did(device):
    whole = normal(8 * 16 + 3).to(torch_support.home(device), torch.float16)
    function = compiled(lambda x: x.softmax(-1), device)
    for x in (whole[:-3].view(8, 16), whole[3:].view(8, 16)):
        torch_support.assert_as_exact_as_torch(function(x), x.softmax(-1), x.double().softmax(-1))


@pytest.mark.parametrize("where", ["cpu", "emulator:gfx942"])
def test_weights_that_are_mapped_from_a_file_may_start_at_any_byte(where):
    w = torch.frombuffer(bytearray(4 * 64 + 2), dtype=torch.float32, offset=2).view(8, 8).copy_(normal(8, 8))
    assert w.data_ptr() % 4
    torch.testing.assert_close(compiled(torch.mm, where)(x := normal(5, 8), w), x @ w.clone())
