"""The eager calls inside a compiled function."""

import functools

import pytest

import ck_mlir as ck
from ck_mlir import compiler

torch = pytest.importorskip("torch")

from torch.utils._pytree import tree_leaves  # noqa: E402

import torch_support  # noqa: E402

FP8 = torch.float8_e4m3fn


@ck.fuse
def scaled_norm(x, w, *, power=2):
    return ck.rms_norm(x, w) ** power, x.sum(-1)


def ends(x):
    return torch.tensor([5, 24], dtype=torch.int32, device=x.device)


def paged(x, w, on):
    table, lengths = (torch.tensor(y, dtype=torch.int32, device=x.device) for y in ([[1, 0]], [20]))
    return ck.paged_attention(x[:2].view(1, 1, 2, 32), *[w.view(2, 16, 1, 32)] * 2, table, lengths, device=on)


def experts(x, w, on):
    ids = (torch.arange(24, dtype=torch.int32, device=x.device) % 2).view(24, 1)
    return ck.moe(
        x, w.view(2, 16, 32), w[:16].view(2, 32, 8), torch.ones_like(ids, dtype=torch.float32), ids, device=on
    )


def into(x, w, on):
    total = torch.ones(24, 32, dtype=torch.float32, device=x.device)
    return ck.gemm(x, w, out=total, accumulate=True, device=on) is total, total


CALLS = {
    "gemm": lambda x, w, on: ck.gemm(x, w.T, w[0], 0.5, epilogue=lambda c, b, a: ck.relu(a * c + b), device=on),
    "a schedule": lambda x, w, on: ck.gemm(x, w, schedule=ck.Schedule(split_k=1), out_dtype=torch.float32, device=on),
    "gemm_reduce": lambda x, w, on: ck.gemm_reduce(x, w, reductions=[ck.RowReduction("max", abs)], device=on),
    "gated_gemm": lambda x, w, on: ck.gated_gemm(x, w, w.T, device=on),
    "listed groups": lambda x, w, on: ck.grouped_gemm([x[:5], x[5:]], [w, w], device=on),
    "groups by offsets": lambda x, w, on: ck.grouped_gemm(x, w.view(2, 16, 32).mT, offsets=ends(x), device=on),
    "moe": experts,
    "contract": lambda x, w, on: ck.contract("mk,nk->nm", x, w, device=on),
    "elementwise": lambda x, w, on: ck.gemm(ck.elementwise(lambda a: a * a, x), w, device=on),
    "scaled": lambda x, w, on: ck.gemm(x, ck.scaled(*ck.quantize(w, FP8, device=on)), device=on),
    "packed": lambda x, w, on: ck.gemm(x, ck.scaled(ck.packed(w[:8].view(torch.int16), "int4", 0), w[0]), device=on),
    "conv": lambda x, w, on: ck.conv(x.view(1, 4, 6, 32), w.view(8, 2, 2, 32), layout="NHWC", padding=1, device=on),
    "attention": lambda x, w, on: ck.attention(x, w, w, causal=True, return_lse=True, device=on),
    "varlen": lambda x, w, on: ck.varlen_attention(*[x[:, None]] * 3, *[ends(x) - 5] * 2, device=on),
    "paged": paged,
    "permute": lambda x, w, on: ck.permute(x, (1, 0), device=on),
    "layer_norm": lambda x, w, on: ck.layer_norm(x, w[0], None, eps=1e-3, return_stats=True, device=on),
    "pool": lambda x, w, on: ck.pool(x.view(1, 4, 6, 32), "max", window=2, layout="NHWC", device=on),
    "fuse": lambda x, w, on: scaled_norm(x, w[0], power=3, device=on),
    "accumulate": into,
}


@pytest.fixture
def tensors(device):
    random = torch.Generator().manual_seed(0)
    return [torch.randn(rows, 32, generator=random).to(torch_support.home(device), torch.bfloat16) for rows in (24, 32)]


def assert_same(results, expected):
    assert type(results) is type(expected)
    for x, y in zip(tree_leaves(results), tree_leaves(expected), strict=True):
        torch.testing.assert_close(*(torch.as_tensor(z).squeeze() for z in (x, y)), rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("name", CALLS)
def test_each_call_is_one_graph(name, tensors, device):
    torch.compiler.reset()
    results = torch.compile(CALLS[name], fullgraph=True, backend="aot_eager")(*tensors, device)
    assert_same(results, CALLS[name](*tensors, device))


def test_a_call_runs_on_the_back_ends_device(tensors, device):
    with ck.record() as launches:
        result = torch_support.compiled(lambda x, w: ck.gemm(x, w).relu(), device)(*tensors)
    assert [x.device.partition(":")[0] for x in launches] == [device.partition(":")[0]] * 2
    assert_same(result, ck.gemm(*tensors, device=device).relu())
    assert "ck.gemm" in ck.torch.report() and not torch_support.left_to_torch()


def times(factor):
    return lambda c: c * factor


class Scaling:
    def __init__(self, factor):
        self.factor = factor


def times_attribute(scaling):
    return lambda c: c * scaling.factor


def by(factor, c):
    return c * factor


@pytest.mark.parametrize(
    "make",
    [times, lambda x: times_attribute(Scaling(x)), lambda x: functools.partial(by, x), lambda x: lambda c, y=x: c * y],
    ids=["closure", "object", "partial", "default"],
)
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_an_epilogue_with_the_same_code_and_other_values_is_another(make, is_wrapped, tensors, device):
    def function(x, epilogue):
        return ck.permute(x, (0, 1), (lambda c: epilogue(c)) if is_wrapped else epilogue, device=device)

    torch.compiler.reset()
    compiled, x = torch.compile(function, backend="eager", fullgraph=True), tensors[0]
    for factor in (2.0, 4.0, 0.5):
        assert_same(compiled(x, make(factor)), x * factor)


def test_an_epilogue_may_close_over_an_argument(tensors, device):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x, by: ck.permute(x, (0, 1), lambda c: c * by, device=device), backend="eager", fullgraph=True
    )
    for factor in (2.0, 4.0, 0.5):
        assert_same(compiled(tensors[0], factor), tensors[0] * factor)


def test_symbolic_sizes_need_one_graph(tensors, device):
    def function(x, w):
        return ck.rms_norm(ck.gemm(x, w, device=device), w[0], device=device)

    torch.compiler.reset()
    compiled, (x, w) = torch.compile(function, backend="aot_eager", fullgraph=True), tensors
    torch._dynamo.mark_dynamic(x, 0)
    compiled(x, w)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled(x[:7], w), function(x[:7], w))


def test_a_gradient_is_still_refused(tensors, device):
    torch.compiler.reset()
    with pytest.raises(ck.OperandError, match="requires grad"):
        torch.compile(lambda x, w: ck.gemm(x, w, device=device), backend="eager")(
            tensors[0].requires_grad_(), tensors[1]
        )


def test_a_compiled_kernel_is_called_in_the_graph(tensors, device, target):
    kernel = ck.compile(ck.Gemm.like(*tensors), target)
    torch.compiler.reset()
    compiled, runs = (
        torch.compile(lambda x, w: kernel(x, w, device=device) + 1, fullgraph=True, backend="aot_eager"),
        compiler.runs,
    )
    assert_same(compiled(*tensors), kernel(*tensors, device=device) + 1)
    assert compiler.runs == runs
