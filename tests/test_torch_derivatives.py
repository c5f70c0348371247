"""The torch operators' derivatives, in every mode and order, against those of torch's own."""

import warnings

import pytest

torch = pytest.importorskip("torch")
ours = pytest.importorskip("ck_mlir.torch")
F, func, forward_ad = torch.nn.functional, torch.func, torch.autograd.forward_ad

WINDOW = [2, 1], [1, 0], [1, 2], 2
OPERATORS = {
    "linear": (ours.linear, F.linear, [(2, 2, 3), (2, 3), (2,)]),
    "torch.ops' linear": (torch.ops.ck_mlir.linear, F.linear, [(2, 3), (2, 3), (2,)]),
    "conv2d": (*(lambda *x, f=f: f(*x, *WINDOW) for f in (ours.conv2d, F.conv2d)), [(1, 2, 2, 3), (2, 1, 2, 2), (2,)]),
}
ALL = (0, 1, 2)


@pytest.fixture
def numpy_kernels(monkeypatch):
    """The rules are under test here, and each of the many layouts that they make would compile a kernel."""

    def run(like, arguments, options, out, *_, wait):
        a, b, *bias = (x.numpy() for x in arguments)
        op = like(a, b, *bias, **options)
        out.copy_(torch.tensor(op._product(a, b) + sum(map(op._against_output, bias))))
        return out

    monkeypatch.setattr(ours.operators, "run", run)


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


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_each_transform(numpy_kernels, transform, operator):
    assert_same(TRANSFORMS[transform], operator)


def test_forward_mode_under_torch_compile(numpy_kernels):
    assert_same(lambda f, *x: torch.compile(tangent(f), fullgraph=True, backend="aot_eager")(*x), "linear")


def test_forward_mode_on_real_kernels():
    assert_same(TRANSFORMS["jvp"], "linear", torch.float32)
