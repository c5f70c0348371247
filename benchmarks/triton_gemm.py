"""An autotuned bilinear GEMM in Triton, for sizes that fill its tiles."""

import torch
import triton
import triton.language as tl

_TILES = ((128, 256, 64, 8), (256, 128, 64, 8), (128, 128, 64, 4), (128, 128, 64, 8))


@triton.autotune(
    [
        triton.Config({"ROWS": m, "COLUMNS": n, "DEPTH": k}, num_warps=warps, num_stages=stages)
        for m, n, k, warps in _TILES
        for stages in ((2,) if torch.version.hip else (3, 4))
    ],
    key=["M", "N", "K"],
)
@triton.jit
def _kernel(a, b, d, e, alpha, beta, M, N, K, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    row, column = tl.swizzle2d(tl.program_id(1), tl.program_id(0), M // ROWS, N // COLUMNS, 8)
    m, n, k = row * ROWS + tl.arange(0, ROWS), column * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, K, DEPTH):
        x, y = tl.load(a + m[:, None] * K + k[None, :] + start), tl.load(b + n[None, :] * K + k[:, None] + start)
        sums = tl.dot(x, y, sums)
    at = m[:, None] * N + n[None, :]
    tl.store(e + at, (alpha * sums + beta * tl.load(d + at).to(tl.float32)).to(tl.float16))


def triton_bilinear(a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, alpha: float, beta: float) -> torch.Tensor:
    """A is row-major and B column-major."""
    (m, k), n, e = a.shape, b.shape[1], torch.empty_like(d)
    _kernel[lambda tile: (n // tile["COLUMNS"], m // tile["ROWS"])](a, b, d, e, alpha, beta, m, n, k)
    return e
