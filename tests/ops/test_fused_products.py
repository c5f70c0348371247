"""Matrix products inside fused functions: chains of two, and products that feed a norm."""

import numpy as np
import pytest
from formula_support import INTERPRETER, any_chip, assert_matches, run

import ck_mlir as ck
from support import assert_close, bf16, f16, f32, i8, is_hopper, matrix, random, reseed, target_of, wide


@ck.fuse
def chain(a, b0, d0, b1, d1):
    return ck.relu(a @ b0 + d0) @ b1 + d1


@ck.fuse
def normed(a, b, d0, d1, gamma, beta):
    return ck.layer_norm((ck.relu(a @ b + d0) + d1).astype(a.dtype), gamma, beta)


def whole(x):
    """Small integers, in the same memory. Their first product is exact, so it rounds as the reference's does."""
    x[...] = np.rint(x.astype(f32) * 2)
    return x


def chain_operands(batch, m, n, k, o, dtype=f16, layouts="CR"):
    def stack(rows, columns, layout):
        shape = (rows, columns) if layout == "R" else (columns, rows)
        x = random(*batch, *shape, dtype=dtype)
        return x if layout == "R" else x.mT

    a, b0, d0 = map(whole, (stack(m, k, "R"), stack(k, n, layouts[0]), stack(m, n, "R")))
    return a, b0, d0, stack(n, o, layouts[1]), stack(m, o, "R")


def check_chain(result, operands):
    a, b0, d0, b1, d1 = wide(*operands)
    (between,) = wide(np.maximum(a @ b0 + d0, 0).astype(result.dtype))
    assert_close(result, between @ b1 + d1, b1.shape[-2], scale=between.max(initial=1))


def norm_operands(m, n, k, dtype=f16, layouts="RC"):
    first = matrix(m, k, layouts[0], dtype), matrix(k, n, layouts[1], dtype), random(n, dtype=dtype)
    return *map(whole, (*first, random(m, n, dtype=dtype))), random(n, dtype=dtype), random(n, dtype=dtype)


def check_normed(result, operands):
    a, b, d0, d1, gamma, beta = wide(*operands)
    (h,) = wide((np.maximum(a @ b + d0, 0) + d1).astype(result.dtype))
    assert_matches(result, (h - h.mean(-1, keepdims=True)) / np.sqrt(h.var(-1, keepdims=True) + 1e-5) * gamma + beta)


def launched(where, function, operands, **options):
    with ck.record() as launches:
        (result,) = run(where, function, *operands, **options)
    return result, len(launches)


@pytest.mark.draws(6)
@pytest.mark.usefixtures("device")
def test_a_chain_is_one_launch(seed, request):
    draw = reseed(seed)
    m, n = map(int, draw.integers(2, 150, 2))
    k, o = map(int, draw.choice([8, 24, 33, 64, 72], 2))
    operands = chain_operands(
        [(), (3,), (2, 2)][seed % 3], m, n, k, o, (f16, bf16)[seed % 2], draw.choice(list("RC"), 2)
    )
    result, launches = launched(any_chip(request, seed), chain, operands)
    check_chain(result, operands)
    assert launches == 1


@pytest.mark.parametrize(("dtype", "k"), [(f32, 16), (f16, 600)])
def test_a_chain_that_no_kernel_holds_is_two_launches_and_says_so(device, dtype, k):
    if dtype is f32 and is_hopper(device):
        pytest.skip("Hopper's matrix instructions take no f32")
    operands = chain_operands((2,), 20, 36, k, 12, dtype)
    kernel = ck.compile(chain.like(*operands), target_of(device), "split_k=1")
    with ck.record() as launches:
        check_chain(kernel._run(operands, None, device, poison=True), operands)
    assert len(launches) == 2
    assert f"goes through memory as {'f32' if dtype is f32 else 'f16'}" in kernel.note


def test_int8_wraps_between_products_unless_it_is_widened(device):
    a, b0, b1 = random(20, 32, dtype=i8), random(32, 48, dtype=i8), random(48, 16, dtype=i8)
    function = ck.fuse(lambda a, b0, b1: (a @ b0).astype(np.int32) @ b1.astype(np.int32))
    (result,) = run(device, function, a, b0, b1)
    assert_matches(result, (a @ b0).astype(np.int32) @ b1.astype(np.int32))


@pytest.mark.draws(4)
@pytest.mark.usefixtures("device")
def test_a_norm_follows_a_product_through_memory(seed, request):
    draw = reseed(seed)
    m, n, k = map(int, draw.integers(2, 140, 3))
    operands = norm_operands(m, n, k, (f16, bf16)[seed % 2], draw.choice(list("RC"), 2))
    where = any_chip(request, seed)
    kernel = ck.compile(normed.like(*operands), target_of(where))
    check_normed(kernel._run(operands, None, where, poison=True), operands)
    assert f"goes through memory as {('f16', 'bf16')[seed % 2]}" in kernel.note


def test_what_is_not_rounded_is_handed_on_whole(device):
    a, b = random(20, 32), random(32, 40)
    products, weights = run(device, ck.fuse(lambda a, b: ((c := a @ b).T, ck.softmax(c))), a, b)
    exact = np.matmul(*wide(a, b))
    assert_close(products, exact.T, 32)
    assert_matches(weights, np.exp(exact) / np.exp(exact).sum(-1, keepdims=True), slack=8)


def test_rows_may_be_left_to_run_time(device):
    for function, operands, check in (
        (chain, lambda m: chain_operands((), m, 40, 16, 24), check_chain),
        (normed, lambda m: norm_operands(m, 40, 16), check_normed),
    ):
        kernel = ck.compile(function.like(*operands(8), dynamic=0), target_of(device), sizes={"size0": 64})
        assert kernel.schedule.pipeline == "tiled"
        for given in map(operands, (1, 70)):
            check(kernel._run(given, None, device, poison=True), given)


@pytest.mark.parametrize(
    "shapes",
    [((5,), (5,)), ((5,), (2, 5, 3)), ((2, 4, 5), (5,)), ((2, 1, 4, 5), (3, 5, 6)), ((1, 1), (1, 3)), ((4, 0), (0, 3))],
    ids=str,
)
def test_shapes_are_numpys(shapes):
    a, b = (random(*shape) for shape in shapes)
    (result,) = run(INTERPRETER, ck.fuse(lambda a, b: a @ b), a, b)
    assert_close(result, np.matmul(*wide(a, b)), 5)


def test_on_the_cpu():
    operands = chain_operands((2,), 9, 20, 8, 12)
    check_chain(chain(*operands, device="cpu"), operands)
    operands = norm_operands(9, 20, 8)
    check_normed(normed(*operands, device="cpu"), operands)


def test_both_compile_for_hopper():
    for function, operands in (chain, chain_operands((2,), 256, 256, 64, 64)), (normed, norm_operands(256, 256, 64)):
        assert "wgmma" in ck.compile(function.like(*operands), "sm_90a").asm


@pytest.mark.parametrize("function", [chain, normed], ids=["chain", "normed"])
def test_verify_passes_them_and_fails_a_kernel_without_the_relu(device, function):
    operands = chain_operands((2,), 20, 40, 16, 24) if function is chain else norm_operands(20, 40, 16)
    impostor = ck.fuse(
        (lambda a, b0, d0, b1, d1: (a @ b0 + d0) @ b1 + d1)
        if function is chain
        else lambda a, b, d0, d1, gamma, beta: ck.layer_norm((a @ b + d0 + d1).astype(f16), gamma, beta)
    )
    right, wrong = (ck.compile(x.like(*operands), target_of(device)) for x in (function, impostor))
    ck.verify(right, device=device)
    with pytest.raises(ck.VerificationError):
        ck.verify(ck.Kernel(right._op, right._linalg, wrong._program, wrong._binary), device=device)
