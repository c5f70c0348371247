"""linalg that was written by hand, and that no op of the library would produce."""

from pathlib import Path

import numpy as np
import pytest

import ck_mlir as ck
from support import assert_close, f32, random, target_of, wide

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(text, device, *arguments):
    kernel = ck.compile(text, target_of(device))
    assert kernel.schedule.pipeline == "tiled"
    return kernel(*arguments, device=device)


def test_an_epilogue_that_the_library_does_not_know(device):
    a, b, bias = random(100, 96), random(72, 96), random(72, dtype=f32)
    e = run((EXAMPLES / "banded_gemm.mlir").read_text(), device, a, b, bias, 0.25)
    c, (rows, columns) = np.matmul(*wide(a, b.T)) + bias, np.indices(e.shape)
    assert_close(e, np.where(columns <= rows, np.copysign(np.sqrt(abs(c)), c), 0.25 * columns), 96, scale=40)


def test_views_of_slices_reshapes_and_transposes(device):
    text = """
    func.func @f(%flat: tensor<4000xf16>, %b: tensor<3x8x40xf16>, %c: tensor<30x40xf32>, %old: tensor<64x48xf32>)
        -> tensor<64x48xf32> {
      %rows = tensor.expand_shape %flat [[0, 1]] output_shape [50, 80] : tensor<4000xf16> into tensor<50x80xf16>
      %at = tensor.extract_slice %rows[1, 8] [24, 30] [2, 1] : tensor<50x80xf16> to tensor<24x30xf16>
      %empty = tensor.empty() : tensor<30x24xf16>
      %a = linalg.transpose ins(%at : tensor<24x30xf16>) outs(%empty : tensor<30x24xf16>) permutation = [1, 0]
      %bk = tensor.collapse_shape %b [[0, 1], [2]] : tensor<3x8x40xf16> into tensor<24x40xf16>
      %e = linalg.matmul ins(%a, %bk : tensor<30x24xf16>, tensor<24x40xf16>) outs(%c : tensor<30x40xf32>)
          -> tensor<30x40xf32>
      %new = tensor.insert_slice %e into %old[2, 4] [30, 40] [2, 1] : tensor<30x40xf32> into tensor<64x48xf32>
      return %new : tensor<64x48xf32>
    }"""
    flat, b, c, old = random(4000), random(3, 8, 40), random(30, 40, dtype=f32), random(64, 48, dtype=f32)
    (expected,) = wide(old)
    expected[2:62:2, 4:44] = np.matmul(*wide(flat.reshape(50, 80)[1:49:2, 8:38].T, b.reshape(24, 40))) + c
    assert_close(run(text, device, flat, b, c, old), expected, 24)


def test_a_named_convolution_padded_with_ones(device):
    text = """
    func.func @f(%x: tensor<2x9x8xf16>, %w: tensor<3x8x16xf16>) -> tensor<2x9x16xf32> {
      %one = arith.constant 1.0 : f16
      %padded = tensor.pad %x low[0, 1, 0] high[0, 1, 0] {
      ^bb0(%i: index, %j: index, %k: index):
        tensor.yield %one : f16
      } : tensor<2x9x8xf16> to tensor<2x11x8xf16>
      %zeros = arith.constant dense<0.0> : tensor<2x9x16xf32>
      %y = linalg.conv_1d_nwc_wcf ins(%padded, %w : tensor<2x11x8xf16>, tensor<3x8x16xf16>)
          outs(%zeros : tensor<2x9x16xf32>) -> tensor<2x9x16xf32>
      return %y : tensor<2x9x16xf32>
    }"""
    x, w = random(2, 9, 8), random(3, 8, 16)
    padded, taps = wide(np.pad(x, [(0, 0), (1, 1), (0, 0)], constant_values=1), w)
    assert_close(run(text, device, x, w), sum(padded[:, i : i + 9] @ taps[i] for i in range(3)), 24)


CHAINED = """
func.func @f(%a: tensor<32x32xf32>, %b: tensor<32x32xf32>) -> tensor<32x32xf32> {
  %zeros = arith.constant dense<0.0> : tensor<32x32xf32>
  %c = linalg.matmul ins(%a, %b : tensor<32x32xf32>, tensor<32x32xf32>) outs(%zeros : tensor<32x32xf32>)
      -> tensor<32x32xf32>
  %e = linalg.matmul ins(%c, %b : tensor<32x32xf32>, tensor<32x32xf32>) outs(%zeros : tensor<32x32xf32>)
      -> tensor<32x32xf32>
  return %e : tensor<32x32xf32>
}"""


def test_other_ir_goes_to_the_iree_pipeline_with_the_reason():
    with pytest.warns(UserWarning, match="one contraction feeds another"):
        kernel = ck.compile(CHAINED, "gfx942")
    assert kernel.schedule.pipeline == "iree"
    assert "one contraction feeds another" in kernel.note
    ck.verify(kernel, reference=lambda a, b: a @ b @ b)
    with pytest.raises(ck.ScheduleError, match="one contraction feeds another"):
        ck.compile(CHAINED, "gfx942", "pipeline=tiled")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("func.func @f(", "the MLIR is invalid at"),
        ("", "must hold one function"),
        ("func.func @f(%a: tensor<?xf16>) -> tensor<?xf16> { return %a : tensor<?xf16> }", r"each \? needs a name"),
        ("func.func @f(%a: tensor<4xi64>) -> tensor<4xi64> { return %a : tensor<4xi64> }", "i64 is not supported"),
        ("func.func @f(%a: f32) -> f32 { return %a : f32 }", "must return one or more tensors"),
    ],
)
def test_bad_text_is_refused(text, message):
    with pytest.raises(ck.CompileError, match=message):
        ck.compile(text, "gfx942")


def test_an_ops_own_linalg_compiles_to_the_same_code():
    kernel = ck.compile(
        ck.Gemm.like(random(40, 64), random(48, 64).T, random(48), epilogue=lambda c, d: c + d), "gfx942"
    )
    assert ck.compile(kernel.mlir, "gfx942").hsaco == kernel.hsaco
