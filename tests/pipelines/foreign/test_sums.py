"""Products whose types are not those of a matrix instruction, as they are written."""

import numpy as np
import pytest
from foreign_support import on_matrix_cores, product

import ck_mlir as ck
from support import assert_close, bf16, f16, f32, i8, random, target_of, wide


@pytest.mark.parametrize(("name", "dtype"), [("f16", f16), ("bf16", bf16)])
def test_a_result_of_16_bits_is_summed_in_f32_and_rounded_once(device, name, dtype):
    """A running sum in either type would stop growing at 2048 or before."""
    kernel = on_matrix_cores(product(f"16x3000x{name}", f"3000x8x{name}", f"16x8x{name}"), device)
    a, b, c = np.ones((16, 3000), dtype), np.ones((3000, 8), dtype), np.rint(9 * random(16, 8)).astype(dtype)
    np.testing.assert_array_equal(kernel(a, b, c, device=device), (3000 + c.astype(f32)).astype(dtype))
    assert f"{name} reductions in f32" in kernel.note
    ck.verify(kernel, device=device)


def test_the_cpu_rounds_once_too():
    kernel = ck.compile(product("1x3000xf16", "3000x1xf16", "1x1xf16"), "cpu")
    assert kernel(np.ones((1, 3000), f16), np.ones((3000, 1), f16), np.zeros((1, 1), f16), device="cpu") == 3000


def test_a_result_of_bytes_wraps(device):
    a, b, c = random(20, 64, dtype=i8), random(64, 24, dtype=i8), random(20, 24, dtype=i8)
    kernel = on_matrix_cores(product("20x64xi8", "64x24xi8", "20x24xi8"), device)
    np.testing.assert_array_equal(kernel(a, b, c, device=device), a @ b + c)


@pytest.mark.parametrize(("first", "second", "total"), [(f32, f32, f16), (f16, i8, f32), (i8, i8, f32)])
def test_factors_that_the_op_converts(device, first, second, total):
    names = [{f32: "f32", f16: "f16", i8: "i8"}[x] for x in (first, second, total)]
    kernel = on_matrix_cores(product(*map("".join, zip(("20x32x", "32x24x", "20x24x"), names, strict=True))), device)
    a, b, c = random(20, 32, dtype=first), random(32, 24, dtype=second), random(20, 24, dtype=total)
    expected = np.matmul(*wide(a.astype(total), b.astype(total))) + c
    assert_close(kernel(a, b, c, device=device), expected, 32, scale=128 ** (first, second).count(i8))


@pytest.mark.parametrize(("narrow", "total", "extension"), [("f16", "f32", "extf"), ("i8", "i32", "extsi")])
def test_factors_that_were_extended_as_whole_tensors_stay_narrow(device, narrow, total, extension):
    text = f"""
    func.func @f(%a: tensor<18x32x{narrow}>, %b: tensor<3x8x32x{narrow}>) -> tensor<20x24x{total}> {{
      %zero = arith.constant {"0" if total == "i32" else "0.0"} : {total}
      %x = arith.{extension} %a : tensor<18x32x{narrow}> to tensor<18x32x{total}>
      %padded = tensor.pad %x low[2, 0] high[0, 0] {{ ^bb0(%i: index, %j: index): tensor.yield %zero : {total} }}
          : tensor<18x32x{total}> to tensor<20x32x{total}>
      %none = tensor.empty() : tensor<3x8x32x{total}>
      %y = linalg.copy ins(%b : tensor<3x8x32x{narrow}>) outs(%none : tensor<3x8x32x{total}>) -> tensor<3x8x32x{total}>
      %rows = tensor.collapse_shape %y [[0, 1], [2]] : tensor<3x8x32x{total}> into tensor<24x32x{total}>
      %start = tensor.splat %zero : tensor<20x24x{total}>
      %c = linalg.matmul_transpose_b ins(%padded, %rows : tensor<20x32x{total}>, tensor<24x32x{total}>)
          outs(%start : tensor<20x24x{total}>) -> tensor<20x24x{total}>
      return %c : tensor<20x24x{total}>
    }}"""
    kernel, dtype = on_matrix_cores(text, device), f16 if narrow == "f16" else i8
    assert kernel._program.entries[0].dispatches[0].mma.a.name == narrow
    a, b = random(18, 32, dtype=dtype), random(3, 8, 32, dtype=dtype)
    assert_close(kernel(a, b, device=device), np.matmul(*wide(np.pad(a, [(2, 0), (0, 0)]), b.reshape(24, 32).T)), 32)


def quantized(zero_point):
    x, w, y = "tensor<1x6x6x16xi8>", "tensor<3x3x16x24xi8>", "tensor<1x4x4x24xi32>"
    return f"""
    util.func public @f(%x: {x}, %w: {w}, %y: {y}) -> {y} {{
      %zero = arith.constant {zero_point} : i32
      %r = linalg.conv_2d_nhwc_hwcf_q ins(%x, %w, %zero, %zero : {x}, {w}, i32, i32) outs(%y : {y}) -> {y}
      util.return %r : {y}
    }}"""


@pytest.mark.filterwarnings("ignore:.*lowered by the iree pipeline")
@pytest.mark.parametrize("zero_point", [0, 3])
def test_zero_points_keep_a_product_from_the_matrix_cores_unless_they_are_zero(device, zero_point):
    kernel = ck.compile(quantized(zero_point), target_of(device))
    assert "take zero points off" in kernel.note if zero_point else kernel.schedule.pipeline == "tiled"
    x, w, y = random(1, 6, 6, 16, dtype=i8), random(3, 3, 16, 24, dtype=i8), np.zeros((1, 4, 4, 24), np.int32)
    image, taps = (z - zero_point for z in wide(x, w))
    expected = sum(image[:, i : i + 4, j : j + 4] @ taps[i, j] for i, j in np.ndindex(3, 3))
    np.testing.assert_array_equal(kernel(x, w, y, device=device), expected)


def test_a_sum_and_a_softmax_of_halves(device):
    row, whole = "tensor<3xf16>", "tensor<3x3000xf16>"
    text = f"""
    func.func @f(%x: {whole}, %start: {row}) -> ({row}, {whole}) {{
      %sums = linalg.reduce {{ arith.addf }} ins(%x : {whole}) outs(%start : {row}) dimensions = [1]
      %shares = linalg.softmax dimension(1) ins(%x : {whole}) outs(%x : {whole}) -> {whole}
      return %sums, %shares : {row}, {whole}
    }}"""
    kernel = ck.compile(text, target_of(device), "pipeline=tiled")
    sums, shares = kernel(np.ones((3, 3000), f16), np.array([0, 2, 4], f16), device=device)
    np.testing.assert_array_equal(sums, [3000, 3002, 3004])
    np.testing.assert_array_equal(shares, f16(1 / 3000))
