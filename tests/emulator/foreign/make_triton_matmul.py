"""Makes triton_matmul.hsaco: `pip install triton==3.9.0`, then run this file. It needs no GPU."""

import os
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def matmul(a, b, c, m, n, k, BLOCK: tl.constexpr, DEPTH: tl.constexpr):
    """c = a @ b, all row-major."""
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    sums = tl.zeros((BLOCK, BLOCK), tl.float32)
    for first in range(0, k, DEPTH):
        ks = first + tl.arange(0, DEPTH)
        left = tl.load(a + rows * k + ks[None, :], (rows < m) & (ks[None, :] < k), 0.0)
        right = tl.load(b + ks[:, None] * n + columns, (ks[:, None] < k) & (columns < n), 0.0)
        sums = tl.dot(left, right, sums)
    tl.store(c + rows * n + columns, sums, (rows < m) & (columns < n))


if __name__ == "__main__":
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # It would hold this file's path.
    signature = {"a": "*fp16", "b": "*fp16", "c": "*fp32", "m": "i32", "n": "i32", "k": "i32"}
    constants = {"BLOCK": 64, "DEPTH": 32}
    multiples_of_16 = {(position,): [["tt.divisibility", 16]] for position in (0, 1, 2, 4, 5)}
    source = ASTSource(matmul, signature | dict.fromkeys(constants, "constexpr"), constants, multiples_of_16)
    kernel = triton.compile(source, GPUTarget("hip", "gfx942", 64), {"num_warps": 4, "num_stages": 2})
    Path(__file__).with_name("triton_matmul.hsaco").write_bytes(kernel.asm["hsaco"])
    print(f"Launch it with {kernel.metadata.shared} bytes of dynamic LDS.")
