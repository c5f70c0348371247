"""What a graph frees early, and what it does not save."""

import pytest

torch = pytest.importorskip("torch")

import torch_support  # noqa: E402
from torch_support import check, compiled  # noqa: E402

normal = torch.randn


def test_a_kernel_that_frees_memory_runs_early(interpreted, monkeypatch):
    def function(x):
        y = x.cumsum(0)
        return x.cumprod(0), y.exp(), x.sin()

    check(function, x := normal(6, 6), device=interpreted, dtype=torch.float32)
    monkeypatch.setattr(torch_support.Interpreted, "__call__", lambda *_, **__: x.sinh())
    (function := compiled(function, interpreted))(x)
    with torch.profiler.profile() as profile:
        function(x)
    order = ["aten::cumsum", "aten::sinh", "aten::cumprod", "aten::sinh"]
    assert [x.name for x in profile.events() if x.name in order] == order


def test_what_is_cheap_is_computed_again_and_not_saved(interpreted):
    x, saved = normal(50, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y = compiled(lambda x: x * x.tanh(), interpreted)(x)
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), x) for z in (y, x * x.tanh())))
    assert len(saved) == 1
