"""ck.verify on machine code: each variant of a kernel, and kernels from text."""

import dataclasses

import pytest

import ck_mlir as ck
from ck_mlir import dialects
from support import f32, i8, shaped

DYNAMIC = {
    "all sizes": lambda: ck.Gemm.like(shaped(8, 8), shaped(8, 8), dynamic="mnk"),
    # Its odd sizes leave the strides alone to decide between the variants.
    "rows": lambda: ck.Gemm.like(shaped(21, 8).T, shaped(21, 13), dynamic="m"),
    "groups": lambda: ck.GroupedGemm.like([shaped(8, 8)], [shaped(8, 8).T]),
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_every_variant_runs(name, device, target):
    kernel = ck.compile(DYNAMIC[name](), target, "block=64x64x64")
    variants = {entry.dispatches[0].symbol for entry in kernel._program.entries}
    assert len(variants) == 3
    assert {launch.name for launch in ck.verify(kernel, device=device).launches} == variants


def test_a_variant_that_is_wrong_is_caught_whatever_sizes_are_asked_for():
    kernel = ck.compile(DYNAMIC["all sizes"](), "gfx942", "block=64x64x64")
    whole, aligned, general = kernel._program.entries
    # The general variant is now the code for aligned sizes.
    entries = whole, aligned, dataclasses.replace(aligned, multiples=general.multiples)
    broken = ck.Kernel(kernel._op, kernel.mlir, dataclasses.replace(kernel._program, entries=entries), kernel._binary)
    with pytest.raises((ck.VerificationError, ck.EmulatorFault)):
        ck.verify(broken, sizes={"m": 8, "n": 8, "k": 8})


def miscompiled(kernel, op):
    """As if it had come from the linalg of another op."""
    return ck.Kernel(None, dialects.build(op), kernel._program, kernel._binary)


def test_text_is_its_own_reference(device, target):
    def op(epilogue):
        return ck.Gemm.like(
            shaped(8, 40), shaped(40, 8), epilogue=epilogue, out=shaped(8, 8, dtype=f32), accumulate=True
        )

    kernel = ck.compile(dialects.build(op(ck.relu)), target)
    assert ck.verify(kernel, device=device).elements == 64
    with pytest.raises(ck.VerificationError):
        ck.verify(miscompiled(kernel, op(abs)), device=device)


def test_text_is_kept_out_of_saturation():
    def op(bias):
        a = shaped(16, 1024, dtype=i8)
        return ck.Gemm.like(
            a,
            a.T,
            shaped(16, dtype=f32),
            epilogue=lambda c, d: ck.clip(ck.rint(4.0 * c + bias * d), -128, 127),
            out_dtype=i8,
        )

    kernel = ck.compile(dialects.build(op(0)), "cpu")
    ck.verify(kernel)
    with pytest.raises(ck.VerificationError):
        ck.verify(miscompiled(kernel, op(1)))


LOOKUP = """
func.func @lookup(%table: tensor<5xf32>, %positions: tensor<64xi32>) -> tensor<64xf32> {
  %empty = tensor.empty() : tensor<64xf32>
  %found = linalg.map ins(%positions : tensor<64xi32>) outs(%empty : tensor<64xf32>) (%position: i32, %unused: f32) {
    %i = arith.index_cast %position : i32 to index
    %x = tensor.extract %table[%i] : tensor<5xf32>
    linalg.yield %x : f32
  }
  return %found : tensor<64xf32>
}
"""


def test_positions_stay_inside_a_table_and_a_check_of_nothing_is_refused():
    kernel = ck.compile(LOOKUP, "cpu")
    ck.verify(kernel)
    shifted = ck.Kernel(
        None,
        LOOKUP.replace("%table[%i]", "%table[%j]").replace(
            "%x =", "%c = arith.constant 5 : index\n%j = arith.addi %i, %c : index\n%x ="
        ),
        kernel._program,
        kernel._binary,
    )
    with pytest.raises(ck.OperandError, match="undefined or unbounded"):
        ck.verify(shifted)
