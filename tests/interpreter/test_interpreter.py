"""The interpreter against values that are known without it. Its bounds must hold those, and little else."""

import math

import ml_dtypes
import numpy as np
import pytest
from verification.impostors import fp8_wgmma

import ck_mlir as ck
from ck_mlir.interpreter import Leeway, interpret
from support import OCP, random

INF, NAN = np.inf, np.nan


def on_tensors(body, *columns, element="f32", result=None, leeway=None):
    """`body` defines %r from %x and %y. `!t` is their type, and `!r` its own."""
    arguments = ", ".join(f"%{name}: !t" for name in "xy"[: len(columns)])
    text = f"""!t = tensor<{len(columns[0])}x{element}>
        !r = tensor<{len(columns[0])}x{result or element}>
        func.func @f({arguments}) -> !r {{ {body}
          return %r : !r }}"""
    return interpret(text, list(map(np.array, columns)), leeway or Leeway())[0]


def assert_exactly(bounds, expected):
    np.testing.assert_array_equal([bounds.low, bounds.high], [expected, expected])
    assert not np.any(bounds.undefined)


def matmul(a, b, leeway=None):
    (m, k), n = a.shape, b.shape[1]
    text = f"""func.func @f(%a: tensor<{m}x{k}xf32>, %b: tensor<{k}x{n}xf32>) -> tensor<{m}x{n}xf32> {{
      %z = arith.constant dense<0.0> : tensor<{m}x{n}xf32>
      %c = linalg.matmul ins(%a, %b : tensor<{m}x{k}xf32>, tensor<{k}x{n}xf32>) outs(%z : tensor<{m}x{n}xf32>)
        -> tensor<{m}x{n}xf32>
      return %c : tensor<{m}x{n}xf32> }}"""
    return interpret(text, [a, b], leeway or Leeway())[0]


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("arith.addi", [-5, 5, -128, 97]),
        ("arith.divsi", [-3, -3, 127, -33]),
        ("arith.floordivsi", [-4, -4, 127, -34]),
        ("arith.ceildivsi", [-3, -3, 127, -33]),
        ("arith.remsi", [-1, 1, 0, 1]),
        ("arith.divui", [124, 0, 127, 0]),
        ("arith.maxui", [-7, -2, 127, -3]),
    ],
)
def test_integers_wrap_and_round_as_their_op_says(op, expected):
    x, y = [-7, 7, 127, 100], [2, -2, 1, -3]
    assert_exactly(on_tensors(f"%r = {op} %x, %y : !t", x, y, element="i8"), expected)


@pytest.mark.parametrize(
    ("body", "x", "y", "element", "result"),
    [
        ("%r = arith.divsi %x, %y : !t", [6, 6, -128], [2, 0, -1], "i8", "i8"),
        ("%r = arith.shli %x, %y : !t", [1, 1, 1], [7, 8, -1], "i8", "i8"),
        ("%r = arith.addi %x, %y overflow<nsw> : !t", [126, 127, -128], [1, 1, -1], "i8", "i8"),
        ("%r = arith.fptosi %x : !t to !r", [-128.9, 128, NAN], [0, 0, 0], "f32", "i8"),
        ("%r = arith.addf %x, %y fastmath<nnan> : !t", [1, NAN, INF], [1, 1, -INF], "f32", "f32"),
    ],
)
def test_poison_is_undefined(body, x, y, element, result):
    assert on_tensors(body, x, y, element=element, result=result).undefined.tolist() == [False, True, True]


def test_special_values_are_held_exactly():
    x, y = [NAN, NAN, 1, -INF], [2, NAN, INF, 0]
    assert_exactly(on_tensors("%r = arith.maxnumf %x, %y : !t", x, y), [2, NAN, INF, 0])
    assert_exactly(on_tensors("%r = arith.maximumf %x, %y : !t", x, y), [NAN, NAN, INF, 0])
    assert_exactly(on_tensors("%r = arith.divf %x, %y : !t", [1, 1, 0], [0.0, -0.0, 0]), [INF, -INF, NAN])
    root = "%half = arith.constant dense<0.5> : !t\n %r = math.powf %x, %half : !t"
    assert_exactly(on_tensors(root, [-INF, -1]), [INF, NAN])
    assert not on_tensors("%r = arith.negf %x : !t", [1.0]).allows(np.float32([NAN]))


def test_a_conversion_rounds_once():
    x = [1 + 2**-8 + 2**-40, 1 + 2**-8, 1e39]
    assert_exactly(on_tensors("%r = arith.truncf %x : !t to !r", x, element="f64", result="bf16"), [1 + 2**-7, 1, INF])


@pytest.mark.parametrize("name", ["sin", "tan", "exp", "log1p", "asinh", "erf", "cbrt"])
def test_a_real_function_may_be_off_by_a_few_ulps_and_no_more(name):
    x = np.float32([1e-20, 0.3, 7, 50])
    bounds, true = on_tensors(f"%r = math.{name} %x : !t", x), np.float32([getattr(math, name)(y) for y in x])
    assert bounds.allows(true + 4 * np.spacing(true)).all()
    assert not bounds.allows(true + 32 * np.spacing(true)).any()


def test_a_multiply_and_an_add_may_be_fused():
    x = np.float32([1 + 2**-12])
    bounds = on_tensors("%p = arith.mulf %x, %x : !t\n %r = arith.subf %p, %y : !t", x, x * x)
    assert [bounds.allows(np.float32([y]))[0] for y in (0, 2**-24, 2**-23)] == [True, True, False]


def test_a_tiny_term_may_break_the_tie_of_a_fused_product():
    bounds = on_tensors("%r = math.fma %x, %x, %y : !t", [1 + 2**-12], [1e-30])
    assert bounds.allows(np.float32([1 + 2**-11 + 2**-23]))


def test_a_comparison_that_rounding_decides_goes_either_way():
    body = "%e = math.exp %x : !t\n %c = arith.cmpf ogt, %e, %y : !t\n %r = arith.extui %c : tensor<3xi1> to !r"
    bounds = on_tensors(body, [1.0] * 3, [2, math.e, 3], result="i8")
    assert (bounds.low.tolist(), bounds.high.tolist()) == ([1, 0, 0], [1, 1, 0])


def test_subnormals_may_be_flushed_only_where_the_device_does():
    body, x, zero = "%r = arith.addf %x, %x : !t", [1e-40], np.float32([0])
    assert on_tensors(body, x, leeway=Leeway(flushed=frozenset({"f32"}))).allows(zero)
    assert not on_tensors(body, x).allows(zero)


def test_a_sum_may_come_in_any_order_but_not_in_less_precision():
    a, b = random(8, 1000, dtype=np.float32), random(1000, 8, dtype=np.float32)
    bounds, terms = matmul(a, b), a[:, :, None] * b
    for total in (a @ b, terms.cumsum(1)[:, -1], terms[:, ::-1].cumsum(1)[:, -1]):
        assert bounds.allows(total).all()
    assert bounds.allows(a.astype(np.float16).astype(np.float32) @ b).mean() < 0.5


def test_a_long_sum_of_equal_terms_may_drift():
    a = np.full((1, 50000), 0.1, np.float32)
    assert matmul(a, np.ones((50000, 1), np.float32)).allows(a.cumsum()[-1])


def test_a_sum_of_whole_numbers_is_exact_unless_the_device_says_otherwise():
    a, b = (np.rint(random(*shape, dtype=np.float32)) for shape in ((3, 100000), (100000, 3)))
    assert_exactly(matmul(a, b), a @ b)
    assert matmul(a, b, Leeway(exact_sums=False)).is_open.all()


def test_short_sums_are_allowed_only_where_the_device_has_them():
    a, b = (random(*shape, dtype=OCP[0]).astype(np.float32) for shape in ((8, 300), (300, 8)))
    short = Leeway(short_sums=(128, 13))
    assert matmul(a, b, short).allows(fp8_wgmma(a, b)).all()
    assert not matmul(a, b).allows(fp8_wgmma(a, b)).all()
    assert_exactly(matmul(np.rint(a), np.rint(b), short), np.rint(a) @ np.rint(b))


def test_infinities_in_a_sum():
    a = np.float32([[INF, 1], [INF, -INF], [3e38, 3e38], [1, 2]])
    bounds = matmul(a, np.ones((2, 1), np.float32))
    assert bounds.allows(np.float32([[INF], [NAN], [INF], [3]])).all()
    assert not bounds.allows(np.float32([[NAN], [INF], [0], [INF]])).any()


def test_slices_pads_and_loops():
    text = """func.func @f(%x: tensor<4x6xi32>, %old: tensor<3x5xi32> {ck.role = "output"}) -> tensor<3x5xi32> {
      %s = tensor.extract_slice %x[1, 1] [1, 3] [1, 2] : tensor<4x6xi32> to tensor<3xi32>
      %p = tensor.pad %s low[1] high[1] {
      ^bb0(%i: index):
        %v = arith.index_cast %i : index to i32
        tensor.yield %v : i32
      } : tensor<3xi32> to tensor<5xi32>
      %c1 = arith.constant 1 : index
      %c3 = arith.constant 3 : index
      %r:2 = scf.for %i = %c1 to %c3 step %c1 iter_args(%t = %old, %row = %p) -> (tensor<3x5xi32>, tensor<5xi32>) {
        %u = tensor.insert_slice %row into %t[%i, 0] [1, 5] [1, 1] : tensor<5xi32> into tensor<3x5xi32>
        %twice = arith.addi %row, %row : tensor<5xi32>
        scf.yield %u, %twice : tensor<3x5xi32>, tensor<5xi32>
      }
      return %r#0 : tensor<3x5xi32> }"""
    x, rows = np.arange(24).reshape(4, 6), [[0, 7, 9, 11, 4], [0, 14, 18, 22, 8]]
    assert_exactly(interpret(text, [x, np.full((3, 5), -1)])[0], [[-1] * 5, *rows])
    assert interpret(text, [x, None])[0].undefined.all(axis=1).tolist() == [True, False, False]


def test_a_large_convolution_is_worked_through_in_pieces():
    text = """!x = tensor<2x4000x64xbf16>
        !w = tensor<3x64x8xbf16>
        !y = tensor<2x3996x8xf32>
        func.func @f(%x: !x, %w: !w) -> !y {
          %z = arith.constant dense<1.0> : !y
          %y = linalg.conv_1d_nwc_wcf {dilations = dense<2> : tensor<1xi64>} ins(%x, %w : !x, !w) outs(%z : !y) -> !y
          return %y : !y }"""
    x, w = (np.rint(random(*shape, dtype=np.float32)) for shape in ((2, 4000, 64), (3, 64, 8)))
    expected = 1 + sum(x[:, 2 * tap : 2 * tap + 3996] @ w[tap] for tap in range(3))
    assert_exactly(interpret(text, [x.astype(ml_dtypes.bfloat16), w.astype(ml_dtypes.bfloat16)])[0], expected)


def test_an_unknown_op_is_named():
    with pytest.raises(ck.OperandError, match=r"does not know util\.optimization_barrier"):
        on_tensors("%r = util.optimization_barrier %x : !t", [1.0])
