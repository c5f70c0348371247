"""torch's tensors in the eager calls, and the operators of ck_mlir.torch."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import ck_mlir as ck
from ck_mlir.runtime import Device

torch = pytest.importorskip("torch")
ours = pytest.importorskip("ck_mlir.torch")
causal_lower_right = pytest.importorskip("torch.nn.attention.bias").causal_lower_right
F = torch.nn.functional


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs torch built for a GPU")
    return request.param


@pytest.fixture
def normal(device):
    random, dtype = torch.Generator().manual_seed(0), torch.float32 if device == "cpu" else torch.float16
    return lambda *shape: torch.randn(shape, generator=random).to(device, dtype)


def assert_close(result, expected):
    tolerance = 1e-4 if result.dtype == torch.float32 else 2e-3
    torch.testing.assert_close(result.double(), expected, rtol=tolerance, atol=tolerance * expected.abs().max().item())


def assert_same_gradients(function, reference, tensors):
    leaves, exact = ([x.detach().to(t or x.dtype).requires_grad_() for x in tensors] for t in (None, torch.float64))
    result, expected = function(*leaves), reference(*exact)
    dy = torch.randn_like(result)
    result.backward(dy), expected.backward(dy.double())
    assert_close(result, expected)
    for leaf, twin in zip(leaves, exact, strict=True):
        assert_close(leaf.grad, twin.grad)
    return result


def channels_last(x):
    return x.to(memory_format=torch.channels_last)


def test_importing_ck_mlir_leaves_torch_alone():
    code = "import sys, ck_mlir; sys.exit(any(x in sys.modules for x in ('torch', 'distributed', 'ck_mlir.emulator')))"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_transposed_and_channels_last_tensors_are_not_copied(normal, device, monkeypatch):
    for name in "upload", "download":
        monkeypatch.setattr(Device, name, None)
    where = "cpu" if device == "cpu" else "auto"
    a, w, out = normal(24, 16), normal(8, 16), normal(8, 24).T
    assert ck.gemm(a, w.T, out=out, device=where) is out
    assert_close(out, a.double() @ w.double().T)
    x, w = channels_last(normal(2, 8, 6, 6)), channels_last(normal(8, 8, 3, 3))
    y = ck.conv(x, w, layout="NCHW", device=where)
    assert y.device == x.device and y.is_contiguous(memory_format=torch.channels_last)
    assert_close(y, F.conv2d(x.double(), w.double()))


def test_autograd_is_not_bypassed(normal, device):
    a, w, out, where = normal(24, 16), normal(8, 16), normal(8, 24).T, "cpu" if device == "cpu" else "auto"
    loss = (out * torch.ones_like(out, requires_grad=True)).sum()
    with torch.no_grad():
        ck.gemm(a.requires_grad_(), w.T, out=out, device=where)
    with pytest.raises(ck.OperandError, match="requires grad"):
        ck.gemm(a, w.T, out=out, device=where)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_linear(normal, mode, device):
    backend = "aot_eager" if device == "cpu" else "inductor"  # on the CPU, Inductor would need a C++ compiler
    linear = ours.linear if mode == "eager" else torch.compile(ours.linear, fullgraph=True, backend=backend)
    assert_same_gradients(linear, F.linear, [normal(2, 12, 16), normal(8, 16), normal(8)])


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_conv2d(normal, mode, device):
    def conv(ops):
        return lambda *tensors: ops.conv2d(*tensors, stride=(2, 1), padding=1, dilation=(1, 2), groups=2)

    backend = "aot_eager" if device == "cpu" else "inductor"
    function = conv(ours) if mode == "eager" else torch.compile(conv(ours), fullgraph=True, backend=backend)
    tensors = [channels_last(normal(2, 16, 7, 6)), normal(16, 8, 3, 2), normal(16)]
    assert assert_same_gradients(function, conv(F), tensors).is_contiguous(memory_format=torch.channels_last)


NORMS = {
    "layer_norm": (lambda ops, x, w, b: ops.layer_norm(x, (4, 6), w, b), (3, 4, 6), (4, 6), (4, 6)),
    "layer_norm with a bias alone": (lambda ops, x, b: ops.layer_norm(x, (6,), None, b), (3, 4, 6), (6,)),
    "rms_norm": (lambda ops, x, w: ops.rms_norm(x, (6,), w, 1e-6), (3, 4, 6), (6,)),
    "group_norm": (lambda ops, x, w, b: ops.group_norm(x, 2, w, b), (3, 4, 6), (4,), (4,)),
    "batch_norm": (lambda ops, x, w: ops.batch_norm(x, x[0, :, 0].detach(), w.detach().exp(), w), (3, 4, 6), (4,)),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms(normal, name):
    call, *shapes = NORMS[name]
    assert_same_gradients(lambda *x: call(ours, *x), lambda *x: call(F, *x), [normal(*shape) for shape in shapes])


@pytest.mark.parametrize("backend", [None, "aot_eager", "ck_mlir"])
def test_batch_norm_updates_its_statistics(normal, backend):
    running = [normal(4), normal(4).exp()]
    exact = [x.double() for x in running]
    norm = torch.compile(ours.batch_norm, backend=backend, fullgraph=True) if backend else ours.batch_norm
    assert_same_gradients(
        lambda x, *affine: norm(x, *running, *affine, True, 0.25),
        lambda x, *affine: F.batch_norm(x, *exact, *affine, True, 0.25),
        [normal(3, 4, 6), normal(4), normal(4)],
    )
    for statistic, expected in zip(running, exact, strict=True):
        assert_close(statistic, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("mask", ["causal", "boolean", "trained"])
def test_attention(normal, device, dtype, mask):
    def attention(ops):
        keeps = (torch.arange(9, device=device)[:, None] * torch.arange(12, device=device)) % 4 > 0  # a row sees none
        options = {"causal": {"is_causal": True}, "boolean": {"attn_mask": keeps, "scale": 0.5}, "trained": {}}[mask]
        return lambda *x: ops.scaled_dot_product_attention(*x, **options, enable_gqa=True)

    shapes = [(2, 4, 9, 16), (2, 2, 12, 16), (2, 2, 12, 8), *[(9, 12)] * (mask == "trained")]
    assert_same_gradients(attention(ours), attention(F), [normal(*shape).to(dtype) for shape in shapes])


def test_operators_without_a_bias_pass_torchs_checks(normal):
    checks = ("test_schema", "test_faketensor", "test_autograd_registration")
    x, w = normal(24, 16).requires_grad_(), normal(8, 16).requires_grad_()
    torch.library.opcheck(torch.ops.ck_mlir.linear, (x, w, None), test_utils=checks)
    x, w = channels_last(normal(2, 8, 6, 6)).requires_grad_(), channels_last(normal(8, 8, 3, 3))
    torch.library.opcheck(torch.ops.ck_mlir.conv2d, (x, w, None, [1, 1], [0, 0], [1, 1], 1), test_utils=checks)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda x: ours.linear(x(4, 8), x(3, 7)), "K is 8 in a but 7 in b"),
        (lambda x: ours.linear(x(4, 8), x(3, 8).double()), "one type"),
        (lambda x: ours.linear(x(4, 8), x(3, 8), x(1)), "bias has shape"),
        (lambda x: ours.conv2d(x(1, 2, 2, 2), x(2, 2, 5, 5)), "filter reaches"),
        (lambda x: ours.conv2d(x(1, 2, 4, 4), x(2, 2, 3, 3), padding="same"), "padding='same'"),
        (lambda x: ours.layer_norm(x(4, 8), (4,)), r"normalized_shape is \(4,\)"),
        (lambda x: ours.group_norm(x(4, 8), 3), "groups=3 does not divide"),
        (lambda x: ours.scaled_dot_product_attention(x(4, 8), x(4, 8), x(4, 8).double()), "floats of one type"),
        (lambda x: ours.scaled_dot_product_attention(*x(3, 4, 8), x(4, 4).long()), "attn_mask is torch.int64"),
        (lambda x: ours.scaled_dot_product_attention(*x(3, 2, 4, 8), causal_lower_right(4, 4)), "CausalBias"),
    ],
)
def test_refusals(normal, call, complaint):
    with pytest.raises(ck.OperandError, match=complaint):
        call(normal)


def test_autocast_leaves_integers_alone():
    x = torch.full((2, 2), 257, dtype=torch.int32)
    with torch.autocast("cpu"), pytest.raises(ck.OperandError, match="cannot multiply i32"):
        ours.linear(x, x)


def test_training_follows_plain_torch(device):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_convnet.py"))
    assert example["main"](["--device", device, "--steps", "5"]) == 0
