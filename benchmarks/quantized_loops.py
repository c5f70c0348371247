"""Count the instructions in the main loops of quantised GEMMs on AMD's chips, beside Triton's at the same tile.

    python benchmarks/quantized_loops.py

It needs Triton, and no GPU. Nothing is run, so the counts are no times. All problems are 4096 x 4096 x 4096, with both
operands contiguous in K.
"""

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from rich.console import Console
from rich.table import Table
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import ck_mlir as ck
from ck_mlir.code_object import read_code_object
from ck_mlir.inspect.main_loop_mix import main_loop, mix

SIZE = tl.constexpr(4096)
KINDS = ("MFMA", "VALU", "global load", "LDS read", "LDS write")


@triton.jit
def block_scaled(a, sa, b, sb, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows, columns = tl.program_id(0) * M + tl.arange(0, M)[:, None], tl.program_id(1) * N + tl.arange(0, N)[None, :]
    sums, ks = tl.zeros((M, N), tl.float32), tl.arange(0, K)
    for k in range(0, SIZE, K):
        part = tl.dot(tl.load(a + rows * SIZE + k + ks[None, :]), tl.load(b + columns * SIZE + k + ks[:, None]))
        of_b = tl.load(sb + tl.program_id(1) * N // 128 * (SIZE // 128) + k // 128)
        sums += part * (tl.load(sa + rows * (SIZE // 128) + k // 128) * of_b)
    tl.store(c + rows * SIZE + columns, sums)


@triton.jit
def int4(a, b, sb, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    """It rounds each scaled weight to f16, where ck_mlir scales the sums."""
    rows, columns = tl.program_id(0) * M + tl.arange(0, M)[:, None], tl.program_id(1) * N + tl.arange(0, N)
    sums = tl.zeros((M, N), tl.float32)
    for k in range(0, SIZE, K):
        pairs = tl.load(b + (columns[:, None] * SIZE + k) // 2 + tl.arange(0, K // 2)[None, :])
        scales = tl.load(sb + k // 128 * SIZE + columns[:, None])
        weights = (tl.interleave(pairs & 15, pairs >> 4).to(tl.float16) - 8) * scales
        sums = tl.dot(tl.load(a + rows * SIZE + k + tl.arange(0, K)[None, :]), tl.trans(weights), sums)
    tl.store(c + rows * SIZE + columns[None, :], sums)


@triton.jit
def mxfp4(a, sa, b, sb, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows, columns = tl.program_id(0) * M + tl.arange(0, M)[:, None], tl.program_id(1) * N + tl.arange(0, N)
    sums, pairs, blocks = tl.zeros((M, N), tl.float32), tl.arange(0, K // 2), tl.arange(0, K // 32)[None, :]
    for k in range(SIZE // K):
        left = tl.load(a + rows * (SIZE // 2) + k * (K // 2) + pairs[None, :])
        right = tl.load(b + columns[None, :] * (SIZE // 2) + k * (K // 2) + pairs[:, None])
        of_a = tl.load(sa + rows * (SIZE // 32) + k * (K // 32) + blocks)
        of_b = tl.load(sb + columns[:, None] * (SIZE // 32) + k * (K // 32) + blocks)
        sums = tl.dot_scaled(left, of_a, "e2m1", right, of_b, "e2m1", sums)
    tl.store(c + rows * SIZE + columns[None, :], sums)


def problems() -> list[tuple[str, str, object, str, tuple[object, object]]]:
    """The name, the chip, Triton's kernel with its types, and our operands."""
    n, half = SIZE.value, np.float16

    def tensor(rows: int, columns: int, dtype: object) -> np.ndarray:
        return np.empty((n // rows, n // columns), dtype)

    def blocks(dtype: object) -> tuple[object, object]:
        data = tensor(1, 1, dtype)
        scales = tensor(1, 128, np.float32), tensor(128, 128, np.float32).T
        return ck.scaled(data, scales[0], (1, 128)), ck.scaled(data.T, scales[1], (128, 128))

    pairs, exponents = tensor(1, 2, np.uint8), tensor(1, 32, ml_dtypes.float8_e8m0fnu)
    weights = tensor(1, 1, half), ck.scaled(ck.packed(pairs.T, "uint4", 0), tensor(128, 1, half), (128, 1), 8)
    mx = (
        ck.scaled(ck.packed(pairs, "fp4"), exponents, (1, 32)),
        ck.scaled(ck.packed(pairs.T, "fp4", 0), exponents.T, (32, 1)),
    )
    return [
        ("fp8 in blocks", "gfx942", block_scaled, "fp8e4b8 fp32 fp8e4b8 fp32", blocks(ml_dtypes.float8_e4m3fnuz)),
        ("fp8 in blocks", "gfx950", block_scaled, "fp8e4nv fp32 fp8e4nv fp32", blocks(ml_dtypes.float8_e4m3fn)),
        ("f16 x int4", "gfx942", int4, "fp16 u8 fp16", weights),
        ("MXFP4", "gfx950", mxfp4, "u8 u8 u8 u8", mx),
    ]


def by_triton(function: object, types: str, chip: str, schedule: ck.Schedule) -> bytes:
    pointers = {name: f"*{kind}" for name, kind in zip(function.arg_names, [*types.split(), "bf16"], strict=False)}
    constants = dict(zip("MNK", schedule.block, strict=True))
    facts = {(i,): [["tt.divisibility", 16], ["tt.pointer_range", 32]] for i in range(len(pointers))}
    source = ASTSource(function, pointers | dict.fromkeys(constants, "constexpr"), constants, facts)
    options = {"num_warps": schedule.waves[0] * schedule.waves[1], "matrix_instr_nonkdim": schedule.mma[0]}
    options |= {"num_stages": 2, "kpack": 2 if chip == "gfx942" else 1}
    return triton.compile(source, GPUTarget("hip", chip, 64), options).asm["hsaco"]


def main() -> None:
    table = Table("Problem", "Chip", "Block", "By", *KINDS, "All", "Per MFMA", "Scratch", box=None)
    for name, chip, function, types, operands in problems():
        ours = ck.compile(ck.Gemm.like(*operands, out_dtype=ml_dtypes.bfloat16), chip)
        for maker, hsaco in (("ck_mlir", ours.hsaco), ("Triton", by_triton(function, types, chip, ours.schedule))):
            ((symbol, code),) = read_code_object(hsaco).kernels.items()
            counts = mix(loop := main_loop(hsaco, symbol))
            figures = *(counts[kind] for kind in KINDS), len(loop), round(len(loop) / counts["MFMA"], 2)
            table.add_row(name, chip, str(ours.schedule.block), maker, *map(str, (*figures, code.scratch_bytes)))
    Console(width=160).print(table)


if __name__ == "__main__":
    main()
