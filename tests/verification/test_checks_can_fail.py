"""Broken kernels, made by editing good machine code, and what catches each."""

import dataclasses
import io

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

import ck_mlir as ck
from ck_mlir import emulator, pipelines
from support import shaped

S_NOP, S_ENDPGM = (word.to_bytes(4, "little") for word in (0xBF800000, 0xBF810000))


def bilinear(chip="gfx942"):
    arguments = shaped(256, 128), shaped(128, 128).T, shaped(256, 128), 0.5, 0.5
    op = ck.Gemm.like(*arguments, epilogue=lambda c, d, alpha, beta: alpha * c + beta * d)
    return ck.compile(op, chip, "block=256x128x32")


def without(kernel, instructions, filler=S_NOP):
    code = bytearray(kernel.hsaco)
    for instruction in instructions:
        (start,) = ELFFile(io.BytesIO(kernel.hsaco)).address_offsets(instruction.address)
        code[start : start + instruction.size] = filler * (instruction.size // 4)
    assert kernel._binary.vmfb.count(kernel.hsaco) == 1
    binary = dataclasses.replace(
        kernel._binary, vmfb=kernel._binary.vmfb.replace(kernel.hsaco, code), hsaco=bytes(code)
    )
    return ck.Kernel(kernel._op, kernel.mlir, kernel._program, binary)


def test_the_unedited_kernel_passes():
    assert ck.verify(without(bilinear(), [])).elements == 256 * 128


MAIN_KERNELS = {
    "bilinear": bilinear,
    "direct to LDS": lambda: bilinear("gfx950"),
    "Stream-K": lambda: ck.compile(
        ck.Gemm.like(shaped(192, 192), shaped(192, 64)), "gfx942", "block=64x64x64,stream_k=2"
    ),
    "conv": lambda: ck.compile(
        ck.Conv.like(shaped(1, 9, 9, 64), shaped(64, 3, 3, 64), layout="NHWC", padding=1), "gfx942", "block=64x64x64"
    ),
}


def is_redundant(before, wait):
    """Whether the same complete wait comes earlier, with no load and no branch in between."""
    for earlier in reversed(before):
        if "load" in earlier.mnemonic or earlier.target is not None:
            return False
        if earlier.text == wait.text == "s_waitcnt vmcnt(0)":
            return True
    return False


@pytest.mark.parametrize("name", MAIN_KERNELS)
def test_each_deleted_barrier_and_wait_is_caught(name):
    kernel, deleted = MAIN_KERNELS[name](), set()
    for code in emulator.disassemble(kernel.hsaco).values():
        # These chips preload the arguments, and skip the 256 bytes that would otherwise load them.
        code = [x for x in code if x.address >= code[0].address + 256]
        for i, victim in enumerate(code):
            if victim.mnemonic in ("s_barrier", "s_waitcnt") and not is_redundant(code[:i], victim):
                deleted.add(victim.mnemonic)
                with pytest.raises(ck.EmulatorFault, match=r"race|wait"):
                    ck.verify(without(kernel, [victim]))
    assert deleted == {"s_barrier", "s_waitcnt"}


def test_a_kernel_that_writes_nothing_is_caught_even_after_a_right_answer():
    kernel = bilinear()
    ck.verify(kernel)
    stores = [x for x in emulator.disassemble(kernel.hsaco)["gemm"] if "buffer_store" in x.mnemonic]
    with pytest.raises(ck.VerificationError, match=r"32768 of 32768 elements of out differ .* is nan"):
        ck.verify(without(kernel, stores, S_ENDPGM))


SKIPS_THE_LAST_K = """
func.func @gemm(%a: tensor<64x{k}xf16>, %b: tensor<{k}x64xf16>) -> tensor<64x64xf16> {{
  %x = tensor.extract_slice %a[0, 0] [64, {used}] [1, 1] : tensor<64x{k}xf16> to tensor<64x{used}xf16>
  %y = tensor.extract_slice %b[0, 0] [{used}, 64] [1, 1] : tensor<{k}x64xf16> to tensor<{used}x64xf16>
  %zeros = arith.constant dense<0.0> : tensor<64x64xf32>
  %c = linalg.matmul ins(%x, %y : tensor<64x{used}xf16>, tensor<{used}x64xf16>) outs(%zeros : tensor<64x64xf32>)
      -> tensor<64x64xf32>
  %empty = tensor.empty() : tensor<64x64xf16>
  %e = linalg.copy ins(%c : tensor<64x64xf32>) outs(%empty : tensor<64x64xf16>) -> tensor<64x64xf16>
  return %e : tensor<64x64xf16>
}}
"""


@pytest.mark.parametrize("k", [512, 16384])
def test_a_kernel_that_skips_the_last_k_is_caught(k):
    right = ck.compile(ck.Gemm.like(shaped(64, k), shaped(k, 64)), "gfx942")
    wrong = ck.compile(SKIPS_THE_LAST_K.format(k=k, used=k - 1), "gfx942", "block=64x64x64")
    ck.verify(right)
    with pytest.raises(ck.VerificationError, match="differ from numpy"):
        ck.verify(ck.Kernel(right._op, wrong.mlir, wrong._program, wrong._binary))
    with pytest.raises(ck.VerificationError, match="differ from numpy"):
        ck.verify(wrong, reference=np.matmul)


def test_a_schedule_that_was_not_applied_is_caught():
    kernel = bilinear()
    other_mfma = dataclasses.replace(kernel._binary, assembly=kernel.asm.replace("32x32x8", "16x16x16"))
    with pytest.raises(ck.CompileError, match=r"gemm lacks the matrix instruction \(32, 32, 8\)"):
        pipelines.check_applied(kernel._program, other_mfma)
    with pytest.raises(ck.CompileError, match="gemm lacks 256 threads"):
        pipelines.check_applied(kernel._program, ck.compile(kernel._op, "gfx942", "block=32x32x32,waves=1x1")._binary)
