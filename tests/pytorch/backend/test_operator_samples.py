"""The inputs that torch tests its own operators with, through the back end. `--draws` takes more of them."""

import functools
import random
import warnings

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")

from torch.utils._pytree import tree_leaves  # noqa: E402

import torch_support  # noqa: E402

PRODUCTS = """
    mm bmm addmm baddbmm matmul mv addmv einsum linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    scaled_dot_product_attention
"""
ROWS = """
    sum mean prod amax amin max min argmax argmin any all var std var_mean logsumexp softmax log_softmax
    linalg.vector_norm normalize layer_norm rms_norm group_norm instance_norm batch_norm
    max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool2d
    cat stack constant_pad_nd flip roll repeat tril triu pixel_shuffle contiguous full_like
"""
ELEMENTWISE = """
    add sub rsub mul div floor_divide remainder fmod pow neg abs sign round floor ceil trunc reciprocal rsqrt sqrt
    exp exp2 expm1 log log2 log10 log1p tanh sin cos erf sigmoid maximum minimum fmax fmin copysign clamp
    clamp_min clamp_max where masked_fill lerp addcmul addcdiv nan_to_num isnan isinf isfinite eq ne lt le gt ge
    logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor bitwise_not
    bool half int long char float mse_loss
    relu relu6 leaky_relu elu selu celu gelu silu mish glu hardtanh hardswish hardsigmoid softplus threshold prelu
"""
NAMES = (PRODUCTS + ROWS + ELEMENTWISE).split()
TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool)


@functools.cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return {
        name: [
            x
            for x in op_db
            if x.name.removeprefix("nn.functional.") == name and x.variant_test_name not in ("complex", "without_cudnn")
        ]
        for name in NAMES
    }


def drawn(name, seed):
    """One of the operator's samples, as a function of its tensors, and those."""
    pick = random.Random(f"{name} {seed}")
    info = pick.choice(operators()[name])
    dtype = pick.choice([x for x in (*TYPES, *TYPES[:2]) if info.supports_dtype(x, "cpu")])
    torch.manual_seed(seed)
    samples = [x for x in info.sample_inputs("cpu", dtype) if not x.kwargs.get("dropout_p")]
    sample = pick.choice(
        [x for x in samples if all(y.numel() for y in tree_leaves(x.input) if torch.is_tensor(y))] or samples
    )
    leaves, structure = torch.utils._pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [i for i, x in enumerate(leaves) if torch.is_tensor(x)]
    operator = (
        functools.reduce(getattr, info.name.split("."), torch) if name not in METHODS else getattr(torch.Tensor, name)
    )

    def function(*tensors):
        given = dict(zip(places, tensors))  # noqa: B905
        first, others, options = torch.utils._pytree.tree_unflatten(
            [given.get(i, x) for i, x in enumerate(leaves)], structure
        )
        return (
            operator(*others, first, **options)
            if name == "einsum"
            else operator(*others[:1], first, *others[1:])
            if name == "where"
            else operator(first, *others, **options)
        )

    return function, [leaves[i] for i in places], f"{info.name} {info.variant_test_name} {sample.summary()}"


METHODS = {"bool", "half", "int", "long", "char", "float", "repeat", "contiguous"}


def same_layout(x):
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def compare(name, seed, device):
    function, tensors, description = drawn(name, seed)
    tensors = [x.to(torch_support.home(device)) for x in tensors]
    copies = [x.clone() for x in tensors]
    expected, ours = function(*copies), torch_support.compiled(function, device)
    with warnings.catch_warnings(action="ignore"):
        _earlier = [ours(*map(same_layout, tensors)) for _ in torch_support.calls_on(device)[1:]]
        results = ours(*tensors)
    for result, own in zip(tree_leaves([results, tensors]), tree_leaves([expected, copies]), strict=True):
        least = min(
            (x.dtype for x in (own, *tensors) if x.is_floating_point()), key=lambda x: -torch.finfo(x).eps, default=None
        )
        tolerance = (
            0
            if not own.is_floating_point()
            else torch.finfo(least or torch.float32).eps * (4 if least.itemsize == 2 else 64)
        )
        scale = (
            own.double().nan_to_num(0, 0, 0).abs().max().item()
            if own.numel() and name not in ELEMENTWISE.split()
            else 1
        )
        torch.testing.assert_close(
            result,
            own,
            rtol=tolerance,
            atol=tolerance * max(scale, 1),
            equal_nan=True,
            msg=lambda x: f"{description}\n{x}",
        )


@pytest.mark.draws(1)
@pytest.mark.parametrize("name", NAMES)
def test_the_op_that_is_made_means_what_torchs_does(name, seed, monkeypatch):
    torch_support.interpreting(monkeypatch)
    compare(name, seed, "cpu")


@pytest.mark.draws(16)
def test_on_kernels(seed, device):
    names = random.Random(0).sample(NAMES, len(NAMES))
    compare(names[seed % len(names)], 1000 + seed, device)
