"""What the back end fuses, and that torch's meaning survives it."""

import subprocess
import sys
import warnings

import pytest

import ck_mlir as ck
from ck_mlir import compiler

torch = pytest.importorskip("torch")

import torch_support  # noqa: E402
from ck_mlir.api.kernel import compile_for  # noqa: E402
from ck_mlir.torch.backend import launcher  # noqa: E402
from torch_support import check, compiled, left_to_torch  # noqa: E402

F, normal = torch.nn.functional, torch.randn


@pytest.fixture(autouse=True)
def _same_tensors():
    torch.manual_seed(0)


@pytest.fixture
def interpreted(monkeypatch):
    """For what is decided before any kernel is lowered."""
    torch_support.interpreting(monkeypatch)
    return "cpu"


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


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_gelu_of_every_16_bit_number_is_rounded_right_or_nearly(dtype, device):
    x, kind = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype), torch.finfo(dtype)
    exact = x.double() * torch.erfc(-x.double() / 2**0.5) / 2
    result = compiled(F.gelu, device)(x.to(torch_support.home(device))).cpu().double()
    least = max(0.51 * kind.eps * kind.smallest_normal, 1e-11)
    torch.testing.assert_close(result, exact, rtol=0.505 * kind.eps, atol=least, equal_nan=True)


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


def test_gradients_of_slices_are_fused_with_symbolic_sizes_too(interpreted):
    x, cos, sin = normal(3, 5, 16, requires_grad=True), normal(5, 16), normal(5, 16)
    ours = compiled(lambda x, cos, sin: rope(x.view(len(x), -1, 16), cos, sin), interpreted, dynamic=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(x, cos, sin).square().sum(), x) for f in (ours, rope)))
    assert not left_to_torch()


def test_a_reshaped_product_may_feed_a_convolution(interpreted):
    tensors = normal(2, 8), normal(8, 36), normal(5, 4, 2, 2)
    check(lambda x, w, taps: F.conv2d((x @ w).view(-1, 4, 3, 3).relu(), taps), *tensors, device=interpreted)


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


def test_a_product_with_no_sum_is_fused_as_element_wise(interpreted):
    check(lambda a, b: (a @ b).cos(), normal(2, 5, 1), normal(2, 1, 7), device=interpreted, dtype=torch.float32)
    assert "1x fuse(bmm, cos)" in ck.torch.report()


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


def test_a_saved_tensor_may_have_a_size_that_depends_on_data(interpreted):
    def function(x):
        return x.tanh()[x > 0].exp().sum()

    x = normal(5, 8, requires_grad=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled(function, interpreted), function)))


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


def test_what_stays_with_torch_is_reported_and_a_product_or_a_pooling_warned_of(interpreted, capsys):
    function = torch.compile(
        lambda x: F.adaptive_avg_pool2d(x.cumsum(0), 3) + 1, backend="ck_mlir", options={"report": True}
    )
    with pytest.warns(UserWarning, match="adaptive_avg_pool2d stays with torch: the windows .* of one size"):
        function(normal(2, 2, 7, 7))
    printed = capsys.readouterr().out
    assert "1x cumsum: it has no kernel" in printed and "1x fuse(add) -> float32[2, 2, 3, 3]" in printed
    assert printed.strip() in ck.torch.report()


def test_a_refused_kernel_is_split_and_then_left_to_torch(monkeypatch):
    def refusing(op, *_, **__):
        if isinstance(op, ck.Gemm):
            raise ck.CompileError("No room. Details.")
        return torch_support.Interpreted(op)

    monkeypatch.setattr("ck_mlir.torch.backend.launcher.compile_for", refusing)
    x = normal(4, 4)
    with pytest.warns(UserWarning, match="mm stays with torch: No room"):
        torch.testing.assert_close(compiled(lambda x: (x @ x).relu(), "cpu")(x), (x @ x).relu())
    assert "1x No room" in ck.torch.report()


WITH_WORKERS = """
import torch
from ck_mlir.torch.backend import compiling, workers

def only_a_worker(_):
    made = workers.Workers(1)
    made._free.get()
    return made

print("started")
compiling.Workers = only_a_worker
sums = torch.compile(lambda x: (x.sum(0), x.sum(1)), backend="ck_mlir", options={"device": "emulator:gfx942"})
sums(torch.ones(7, 33))
"""


def test_workers_do_not_run_the_script_again_and_leave_nothing_for_a_warm_start(tmp_path, monkeypatch):
    monkeypatch.setenv("CK_MLIR_CACHE_DIR", str(tmp_path / "cache"))
    (script := tmp_path / "script.py").write_text(WITH_WORKERS)
    assert subprocess.check_output([sys.executable, script], text=True) == "started\n"
    monkeypatch.setattr("ck_mlir.pipelines.tiled.lower", None)
    runs = compiler.runs
    check(lambda x: (x.sum(0), x.sum(1)), normal(7, 33), device="emulator:gfx942", dtype=torch.float32)
    assert compiler.runs == runs


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"options": {"devise": "cpu"}}, "no option 'devise'"),
        ({"options": {"device": "emulator:gfx9"}}, "gfx9"),
        ({"mode": "reduce-overhead"}, "modes are Inductor's"),
    ],
)
def test_refusals(settings, complaint):
    torch.compiler.reset()
    with pytest.raises(Exception, match=complaint), warnings.catch_warnings(action="ignore"):
        torch.compile(lambda x: x + 1, backend="ck_mlir", **settings)(normal(3))
