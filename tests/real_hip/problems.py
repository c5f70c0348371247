"""A small problem for each kind of launch, with numpy's answer. program.c has the same sizes."""

import functools
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import ck_mlir as ck
from ck_mlir import dialects
from ck_mlir.api.kernel import lower_and_compile
from ck_mlir.pipelines.tiled.kernels import launcher
from ck_mlir.targets import as_target
from support import f32, in_two_launches, random, reseed, wide

WIDEST_GRID = 4  # of the folded kernel, since HIP's own limit is millions of workgroups


class Problem(NamedTuple):
    kernel: ck.Kernel
    arguments: tuple[Any, ...]
    expected: list[np.ndarray]  # each result, or each group's
    tolerance: float = 1e-3

    def check(self, results):
        results = results if isinstance(results, tuple | list) else [results]
        for result, expected in zip(results, self.expected, strict=True):
            assert result.shape == expected.shape
            np.testing.assert_allclose(*wide(result, expected), rtol=1e-3, atol=self.tolerance, equal_nan=False)


def gemm(target):
    a, b, bias = random(72, 64), random(136, 64).T, random(136)
    op = ck.Gemm.like(a, b, bias, 0.5, epilogue=lambda c, bias, alpha: alpha * c + bias)
    return Problem(ck.compile(op, target), (a, b, bias, 0.5), [0.5 * np.matmul(*wide(a, b)) + bias])


def split_k(target):
    a, b = random(70, 128), random(128, 64)
    kernel = ck.compile(ck.Gemm.like(a, b, dynamic="m"), target, in_two_launches("block=64x64x64,split_k=2", target))
    return Problem(kernel, (a, b), [np.matmul(*wide(a, b))])


def grouped(target):
    a, b = [random(33, 5), random(0, 8), random(3, 70)], [random(5, 7), random(8, 8), random(70, 81)]
    kernel = ck.compile(ck.GroupedGemm.like(a, b), target, "block=64x64x64")
    return Problem(kernel, (a, b), [np.matmul(*wide(*pair)) for pair in zip(a, b, strict=True)])


def attention(target):
    arguments = tuple(random(1, 2, 40, 64) for _ in "qkv")
    q, k, v = wide(*arguments)
    weights = np.tril(np.exp(q @ k.swapaxes(2, 3) / 8))
    kernel = ck.compile(ck.Attention.like(*arguments, causal=True), target)
    return Problem(kernel, arguments, [weights @ v / weights.sum(3, keepdims=True)], tolerance=4e-3)


def rms_norm(target):
    arguments = random(9, 200), random(200)
    x, weight = wide(*arguments)
    expected = x * weight / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6)
    return Problem(ck.compile(ck.RmsNorm.like(*arguments), target), arguments, [expected])


def column_sums(target):
    """A row kernel that hands partial sums to a second launch, in a workspace."""
    x = random(600, 24, dtype=f32)
    kernel = ck.compile(ck.Reduce.like(x, "sum", axes=0), target, "split_k=16")
    return Problem(kernel, (x,), [x.astype(float).sum(0)])


def folded(target):
    a, b = random(5, 16, 64), random(5, 64, 16)
    linalg = dialects.build(op := ck.Gemm.like(a, b))
    with mock.patch.object(launcher, "widest_grid", return_value=WIDEST_GRID):
        compiled = lower_and_compile(linalg, as_target(target), ck.Schedule.parse("block=64x64x64,split_k=1"))
    return Problem(ck.Kernel(op, linalg, *compiled), (a, b), [np.matmul(*wide(a, b))])


MAKERS = {x.__name__: x for x in (gemm, split_k, grouped, attention, rms_norm, column_sums, folded)}


@functools.cache
def problem(name, target):
    reseed(0)
    return MAKERS[name](target)
