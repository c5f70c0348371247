"""The torch operators' derivatives, in every mode and order, against those of torch's own."""

import warnings

import pytest

from ck_mlir.ops.base import Product

torch = pytest.importorskip("torch")
ours = pytest.importorskip("ck_mlir.torch")
torch_support = pytest.importorskip("torch_support")
F, func, forward_ad = torch.nn.functional, torch.func, torch.autograd.forward_ad

WINDOW = [2, 1], [1, 0], [1, 2], 2
OPERATORS = {
    "linear": (ours.linear, F.linear, [(2, 2, 3), (2, 3), (2,)]),
    "torch.ops' linear": (torch.ops.ck_mlir.linear, F.linear, [(2, 3), (2, 3), (2,)]),
    "conv2d": (*(lambda *x, f=f: f(*x, *WINDOW) for f in (ours.conv2d, F.conv2d)), [(1, 2, 2, 3), (2, 1, 2, 2), (2,)]),
}


def standard(x, axis):
    """torch's own norms take their statistics for constants in a tangent's gradient."""
    return (x - x.mean(axis, keepdim=True)) / (x.var(axis, correction=0, keepdim=True) + 1e-5).sqrt()


SHAPES = [(3, 4), (4,), (4,)]
OTHERS = {
    "layer_norm": (lambda x, w, b: ours.layer_norm(x, (4,), w, b), lambda x, w, b: standard(x, 1) * w + b, SHAPES),
    "rms_norm": (*(lambda x, w, b, f=f: f(x + b, (4,), w, 1e-3) for f in (ours.rms_norm, F.rms_norm)), SHAPES),
    "group_norm": (lambda x, w, b: ours.group_norm(x, 1, w, b), lambda x, w, b: standard(x, 1) * w + b, SHAPES),
    "batch_norm": (
        lambda x, *y: ours.batch_norm(x, None, None, *y, True),
        lambda x, w, b: standard(x, 0) * w + b,
        SHAPES,
    ),
}
OPERATORS |= OTHERS
ALL = (0, 1, 2)


@pytest.fixture
def numpy_kernels(monkeypatch):
    """The rules are under test here, and each of the many layouts that they make would compile a kernel."""

    def run(like, arguments, options, out, *_, wait):
        arrays = [x.numpy() for x in arguments]
        if not isinstance(op := like(*arrays, **options), Product):
            op = like(*arguments, out=out, **options)
            outs = out if isinstance(out, tuple) else (out,)
            outs = [
                torch.empty(p.tensor.shape, dtype=arguments[0].dtype) if x is None else x
                for x, p in zip(outs, op._signature.outputs, strict=True)
            ]
            torch_support.Interpreted(op)(arguments, outs, "cpu", wait)
            return out
        a, b, *bias = arrays
        out.copy_(torch.tensor(op._product(a, b) + sum(map(op._against_output, bias))))
        return out

    monkeypatch.setattr(ours.registration, "run", run)


def loss(f):
    return lambda *x: f(*x).sin().sum()


def tangent(f):
    return lambda *x: func.jvp(f, x, tuple(y.cos() for y in x))[1]


def dual_numbers(f, *x, only=ALL):
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(y, y.cos()) if i in only else y for i, y in enumerate(x)]
        return forward_ad.unpack_dual(f(*duals)).tangent


def backward_twice(f, *x):
    leaves = [y.clone().requires_grad_() for y in x]
    first = torch.autograd.grad(loss(f)(*leaves), leaves, create_graph=True)
    return torch.autograd.grad(sum(y.sin().sum() for y in first), leaves)


def pair(x):
    return torch.stack([x, x.cos()], dim=1)


TRANSFORMS = {
    "dual numbers": dual_numbers,
    "a dual bias alone": lambda f, *x: dual_numbers(f, *x, only=[2]),
    "jvp": lambda f, *x: tangent(f)(*x),
    "jvp under no_grad": lambda f, *x: torch.no_grad()(tangent(f))(*x),
    "jvp of jvp": lambda f, *x: tangent(tangent(loss(f)))(*x),
    "grad": lambda f, *x: func.grad(loss(f), ALL)(*x),
    "grad of jvp": lambda f, *x: func.grad(tangent(loss(f)), ALL)(*x),
    "jacfwd": lambda f, *x: func.jacfwd(f, ALL)(*x),
    "jacrev": lambda f, *x: func.jacrev(f, ALL)(*x),
    "hessian": lambda f, *x: func.hessian(loss(f), ALL)(*x),
    "linearize": lambda f, *x: func.linearize(f, *x)[1](*x),
    "backward twice": backward_twice,
    "backward through a tangent": lambda f, *x: backward_twice(lambda *y: dual_numbers(f, *y), *x),
    "vmap": lambda f, x, w, b: func.vmap(f, (1, None, None))(pair(x), w, b),
    "vmap over weights": lambda f, x, w, b: func.vmap(f, (None, 1, 1))(x, pair(w), pair(b)),
    "gradients per sample": lambda f, x, w, b: func.vmap(func.grad(loss(f), 1), (1, None, None))(pair(x), w, b),
    "functionalize": lambda f, *x: func.functionalize(func.grad(loss(f), ALL))(*x),
}


def assert_same(transform, operator, dtype=torch.float64):
    (function, reference, shapes), random = OPERATORS[operator], torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=random, dtype=dtype) for shape in shapes]
    with warnings.catch_warnings(action="ignore"):  # torch's own, about its tracing
        torch.testing.assert_close(transform(function, *tensors), transform(reference, *tensors))


@pytest.mark.parametrize("operator", [x for x in OPERATORS if x not in OTHERS])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_each_transform(numpy_kernels, transform, operator):
    assert_same(TRANSFORMS[transform], operator)


@pytest.mark.parametrize("operator", OTHERS)
@pytest.mark.parametrize(
    "transform", ["jvp", "grad", "grad of jvp", "backward twice", "gradients per sample", "hessian"]
)
def test_transforms_of_norms(numpy_kernels, transform, operator):
    assert_same(TRANSFORMS[transform], operator)


@pytest.mark.parametrize("transform", ["jvp", "grad", "grad of jvp", "backward twice", "vmap", "gradients per sample"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["one kernel", "in steps"])
def test_transforms_of_attention(transform, dtype):
    def formula(q, k, v):
        return (q @ k.mT / 8**0.5).masked_fill(torch.ones(4, 4, dtype=torch.bool).triu(1), -torch.inf).softmax(-1) @ v

    random = torch.Generator().manual_seed(0)
    tensors = [torch.randn(2, 4, 8, generator=random).to(dtype) for _ in "qkv"]
    results = TRANSFORMS[transform](lambda *x: ours.scaled_dot_product_attention(*x, is_causal=True), *tensors)
    exact = TRANSFORMS[transform](formula, *(x.double() for x in tensors))
    tolerance = 30 * torch.finfo(dtype).eps
    torch.testing.assert_close(results, exact, check_dtype=False, rtol=tolerance, atol=tolerance)


def test_forward_mode_under_torch_compile(numpy_kernels):
    assert_same(lambda f, *x: torch.compile(tangent(f), fullgraph=True, backend="aot_eager")(*x), "linear")


def test_forward_mode_on_real_kernels():
    assert_same(TRANSFORMS["jvp"], "linear", torch.float32)
