"""Makes the code objects beside it: `pip install triton==3.9.0`, then run this file. It needs no GPU."""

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


@triton.jit
def attention(q, k, v, o, length, scale, ROWS: tl.constexpr, KEYS: tl.constexpr, HEAD: tl.constexpr):
    """Causal attention over [heads, length, HEAD] tensors, by the online softmax."""
    head = tl.program_id(1) * length * HEAD + tl.arange(0, HEAD)[None, :]
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    queries = tl.load(q + head + rows * HEAD, rows < length, 0.0)
    largest, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, HEAD), tl.float32)
    for first in range(0, (tl.program_id(0) + 1) * ROWS, KEYS):
        keys = first + tl.arange(0, KEYS)
        offsets, exist = head + keys[:, None] * HEAD, keys[:, None] < length
        scores = scale * tl.dot(queries, tl.trans(tl.load(k + offsets, exist, 0.0)))
        scores = tl.where(keys[None, :] <= rows, scores, -float("inf"))
        raised = tl.maximum(largest, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - raised[:, None]), tl.exp(largest - raised)
        sums = tl.dot(weights.to(tl.float16), tl.load(v + offsets, exist, 0.0), shrink[:, None] * sums)
        largest, total = raised, shrink * total + tl.sum(weights, 1)
    tl.store(o + head + rows * HEAD, sums / total[:, None], rows < length)


@triton.jit
def scaled(a, a_scales, b, b_scales, c, k, A: tl.constexpr, B: tl.constexpr):
    """c = a @ b.T for 64 rows of each, in MX formats. A bf16 `a` has no scales."""
    rows, sums = tl.arange(0, 64)[:, None], tl.zeros((64, 64), tl.float32)
    A_EACH: tl.constexpr = 2 if A == "e2m1" else 1
    B_EACH: tl.constexpr = 2 if B == "e2m1" else 1
    for first in range(0, k, 256):
        left = tl.load(a + (rows * k + first) // A_EACH + tl.arange(0, 256 // A_EACH)[None, :])
        right = tl.load(b + (rows * k + first) // B_EACH + tl.arange(0, 256 // B_EACH)[None, :])
        blocks = (rows * k + first) // 32 + tl.arange(0, 8)[None, :]
        left_scales = None if A == "bf16" else tl.load(a_scales + blocks)
        sums = tl.dot_scaled(left, left_scales, A, tl.trans(right), tl.load(b_scales + blocks), B, sums)
    tl.store(c + rows * 64 + tl.arange(0, 64)[None, :], sums)


def write(function, chip, signature, constants, multiples_of_16, suffix="", **options):
    facts = {(list(signature).index(name),): [["tt.divisibility", 16]] for name in multiples_of_16}
    source = ASTSource(function, signature | dict.fromkeys(constants, "constexpr"), constants, facts)
    kernel = triton.compile(source, GPUTarget("hip", chip, 64), {"num_warps": 4, "num_stages": 2} | options)
    path = Path(__file__).with_name(f"triton_{kernel.name}{suffix}_{chip}.hsaco")
    path.write_bytes(kernel.asm["hsaco"])
    print(f"Launch {path.name} with {kernel.metadata.shared} bytes of dynamic LDS.")


if __name__ == "__main__":
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # It would hold this file's path.
    factors = {"a": "*fp16", "b": "*fp16", "c": "*fp32", "m": "i32", "n": "i32", "k": "i32"}
    for chip in ("gfx942", "gfx950"):
        write(matmul, chip, factors, {"BLOCK": 64, "DEPTH": 32}, "abcnk")
    heads = {"q": "*fp16", "k": "*fp16", "v": "*fp16", "o": "*fp32", "length": "i32", "scale": "fp32"}
    write(attention, "gfx942", heads, {"ROWS": 128, "KEYS": 32, "HEAD": 64}, "qkvo")
    for a, b, side in (("e4m3", "e2m1", 16), ("e2m1", "e5m2", 32), ("e4m3", "e4m3", 32), ("bf16", "e2m1", 16)):
        tensors = {"a": "*bf16" if a == "bf16" else "*u8", "a_scales": "*u8", "b": "*u8", "b_scales": "*u8"}
        arguments, options = tensors | {"c": "*fp32", "k": "i32"}, {"matrix_instr_nonkdim": side, "num_stages": 1}
        write(scaled, "gfx950", arguments, {"A": a, "B": b}, arguments, f"_{a}_{b}", **options)
