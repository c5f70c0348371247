"""The GEMMs for gpu.py that nobody tuned for: drawn ones, and those that lie one step from the usual."""

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from gemm_sizes import between, sizes
from gpu_cases import gemm, matrix
from problem import Case, Problem, normal

import ck_mlir as ck
from ck_mlir.api.specialization import kernel_for
from ck_mlir.runtime import open_device
from ck_mlir.targets import target_of

DRAWN, EARLIER_CALLS = 100, 3
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def with_run_time_m(*settings: Any) -> Problem:
    """One kernel for any M, which is told nothing of this one."""
    problem = gemm(*settings)
    return replace(problem, op=ck.Gemm.like(*problem.arguments, out=problem.out, dynamic="m"))


def in_an_eager_loop(m: int, *settings: Any) -> Problem:
    """The kernel that `ck.gemm` runs, after calls with other M."""

    def choose() -> ck.Kernel:
        draw = random.Random(m)
        for _ in range(EARLIER_CALLS):
            ck.gemm(*gemm(between(draw, 16, 4096, 8), *settings).arguments)
        return kernel_for(problem.op, target_of(open_device("auto")), ck.Schedule())

    problem = gemm(m, *settings)
    return replace(problem, default=choose)


def _bytes(rows: int, columns: int) -> torch.Tensor:
    return torch.randint(-128, 128, (rows, columns), device="cuda", dtype=torch.int8)


def _scales(*shape: int) -> torch.Tensor:
    return torch.rand(shape, device="cuda") + 0.5


def fp8(m: int, n: int, k: int) -> Problem:
    """With a scale for each row and each column."""
    a, b, out = matrix(m, k, "R").to(FP8), matrix(k, n, "C").to(FP8), normal(m, n, dtype=BF16)
    arguments = a, b, _scales(m, 1), _scales(1, n)
    return Problem(
        ck.Gemm.like(*arguments, epilogue=lambda c, rows, columns: c * rows * columns, out=out),
        arguments,
        out,
        lambda: a.float() @ b.float() * arguments[2] * arguments[3],
        {"torch._scaled_mm": lambda: torch._scaled_mm(*arguments, out_dtype=BF16)},
        2 * m * n * k,
    )


def fp8_in_blocks(m: int, n: int, k: int) -> Problem:
    """With a scale for each 1 x 128 of A, and each 128 x 128 of B."""
    a, b, out = matrix(m, k, "R").to(FP8), matrix(k, n, "C").to(FP8), normal(m, n, dtype=BF16)
    of_a, of_b = _scales(k // 128, m).T, _scales(n // 128, k // 128).T
    arguments = ck.scaled(a, of_a, block=(1, 128)), ck.scaled(b, of_b, block=(128, 128))

    def expected() -> torch.Tensor:
        return (a.float() * of_a.repeat_interleave(128, 1)) @ (
            b.float() * of_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
        )

    peers = {"torch._scaled_mm": lambda: torch._scaled_mm(a, b, of_a, of_b, out_dtype=BF16)}
    return Problem(ck.Gemm.like(*arguments, out=out), arguments, out, expected, peers, 2 * m * n * k)


def int8(m: int, n: int, k: int) -> Problem:
    a, b, out = _bytes(m, k), _bytes(n, k).T, torch.empty(m, n, device="cuda", dtype=torch.int32)
    op, peers = ck.Gemm.like(a, b, out=out), {"torch._int_mm": lambda: torch._int_mm(a, b)}
    return Problem(op, (a, b), out, lambda: a.double() @ b.double(), peers, 2 * m * n * k, tolerance=0)


def int8_weights(m: int, n: int, k: int) -> Problem:
    """They are widened on the way. The peer's are bf16 already."""
    a, weights, scales, out = matrix(m, k, "R", BF16), _bytes(n, k).T, _scales(n).to(BF16), normal(m, n, dtype=BF16)
    b, wide = ck.elementwise(lambda x, scale: x * scale, weights, scales, dtype=BF16), weights * scales
    op, peers = ck.Gemm.like(a, b, out=out), {"torch.mm in bf16": lambda: a @ wide}
    return Problem(op, (a, b), out, lambda: a.float() @ wide.float(), peers, 2 * m * n * k)


def gemm_cases(seed: int) -> Iterator[Case]:
    draw = random.Random(seed)
    for size in sizes(seed, DRAWN):
        make, dtype = draw.choice((gemm,) * 8 + (with_run_time_m, in_an_eager_loop)), draw.choice((torch.half, BF16))
        how = "" if make is gemm else f", {make.__name__.replace('_', ' ')}"
        yield Case("drawn_gemm", f"{size} {str(dtype)[6:]}{how}", make, (*size, dtype))
    plain = [(with_run_time_m, 300, 6144, 4096), (with_run_time_m, 3000, 6144, 4096)]
    plain += [(in_an_eager_loop, m, 6144, 4096) for m in (300, 1000, 3000)]
    plain += [(gemm, *x) for x in ((5120, 4096, 3000), (8192, 8192, 256), (200, 2112, 7168), (200, 8192, 8192))]
    for make, *size in (*plain, (gemm, 2001, 2001, 2001)):
        yield Case("gemm_cliffs", f"{make.__name__} {'x'.join(map(str, size))}", make, (*size, "RC", BF16))
    narrow = [(fp8, 4096, 8192, 8192), (fp8_in_blocks, 4096, 8192, 8192), (int8, 4096, 4096, 4096)]
    for make, *size in (*narrow, (int8_weights, 1, 14336, 4096)):
        yield Case("gemm_cliffs", f"{make.__name__} {'x'.join(map(str, size))}", make, tuple(size))
