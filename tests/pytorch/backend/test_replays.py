"""A launch that is replayed from addresses must notice whatever changes between calls."""

import pytest

torch = pytest.importorskip("torch")

import torch_support  # noqa: E402
from ck_mlir.torch.backend.replays import Replay  # noqa: E402
from support import is_emulated  # noqa: E402
from torch_support import compiled  # noqa: E402

F = torch.nn.functional


@pytest.fixture
def normal(device, monkeypatch):
    if is_emulated(device):
        torch_support.interpreting(monkeypatch)
    return lambda *shape: torch.randn(shape).to(torch_support.home(device), torch.float16)


@pytest.fixture
def replayed(monkeypatch):
    found, run = [], Replay.__call__
    monkeypatch.setattr(Replay, "__call__", lambda *arguments: found.append(None) or run(*arguments))
    return found


def assert_follows(function, calls, device, **options):
    ours = compiled(function, device, **options)
    for arguments in calls:
        exact = function(*torch_support.moved(arguments, torch.float64))
        torch_support.assert_as_exact_as_torch(ours(*arguments), function(*arguments), exact)


def test_views_are_not_made_again(normal, device, replayed):
    def function(x, w):
        a, b = x.chunk(2)
        return F.linear(a[1:], w[8:, :16]) + b[:-1, 8:]

    assert_follows(function, [(normal(12, 16), normal(16, 32)) for _ in range(4)], device)
    assert len(replayed) == 2
    ours, tensors = compiled(function, device), (normal(12, 16), normal(16, 32))
    ours(*tensors), ours(*tensors)
    with torch.profiler.profile() as profile:
        ours(*tensors)
    assert not {"aten::slice", "aten::split", "aten::t"} & {x.name for x in profile.events()}


def test_tensors_that_shared_memory_may_part(normal, device, replayed):
    shared = [(x := normal(8, 16), x.view(8, 16)) for _ in range(3)]
    assert_follows(lambda a, b: a.exp() - b, [*shared, (normal(8, 16), normal(8, 16))], device)
    assert len(replayed) == 2


def test_a_tensor_may_move_in_its_memory(normal, device, replayed):
    starts = (0, 0, 0, 8, 3, 3, 3, 11, 0)
    assert_follows(lambda x: x[1:].softmax(-1), [(normal(160)[n : n + 128].view(8, 16),) for n in starts], device)
    assert len(replayed) == 5


def test_integers_and_sizes_may_change(normal, device, replayed):
    def function(x, start):
        return x[start : start + 4].tanh() * start

    calls = [(normal(rows, 16), start) for rows, start in [(20, 2), (20, 5), (30, 2)] * 3]
    assert_follows(function, calls, device, dynamic=True)
    assert len(replayed) == 3


def test_reals_that_were_equal_may_part(normal, device, replayed):
    def function(x, a, b):
        return x * a + b

    assert_follows(
        function, [(normal(8, 16), *reals) for reals in [(0.5, 0.5)] * 3 + [(2.5, -4.0)]], device, dynamic=True
    )
    assert replayed


def test_a_subclass_is_checked_on_every_call(normal, device, replayed):
    class Weight(torch.nn.Parameter):
        pass

    ours, w = compiled(torch.mm, device), Weight(normal(16, 8), requires_grad=False)
    for x in (normal(4, 16) for _ in range(3)):
        torch_support.assert_as_exact_as_torch(ours(x, w), x @ w, x.double() @ w.double())
    assert not replayed
