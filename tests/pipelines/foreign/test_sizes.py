"""`?` sizes with no names."""

import numpy as np
import pytest
from foreign_support import on_matrix_cores, product

import ck_mlir as ck
from ck_mlir import declarations, mlir
from ck_mlir.pipelines import adopt
from support import assert_close, f32, random, target_of, wide

ROW = "tensor<?xf32>"


def signature_of(text):
    linalg = adopt(text).linalg
    assert adopt(linalg).linalg == linalg
    with mlir.context():
        module = mlir.parse(linalg)
        return declarations.read_signature(mlir.only_function(module))


def on_rows(ops, result=ROW):
    return f"""func.func @f(%a: {ROW}, %b: {ROW}) -> {result} {{
      %first = arith.constant 0 : index
      %n = tensor.dim %a, %first : {ROW}
      {ops}
      return %r : {result}
    }}"""


def test_a_product_of_any_sizes(device):
    kernel = on_matrix_cores(product("?x?xf16", "?x?xf16", "?x?xf32"), device, sizes={"m": 40, "n": 24, "k": 64})
    for m, n, k in (40, 24, 64), (1, 7, 13), (3, 5, 0):
        a, b, c = random(m, k), random(n, k).T, random(m, n, dtype=f32)
        assert_close(kernel(a, b, c, device=device), np.matmul(*wide(a, b)) + c, k + 1)
    with pytest.raises(ck.OperandError, match=r"arg1 is f16\[9, 8\], but .* f16\[k, n\] with k=8"):
        kernel(random(8, 8), random(9, 8), random(8, 8, dtype=f32), device=device)
    ck.verify(kernel, device=device)


@pytest.mark.parametrize(
    ("types", "op", "shapes"),
    [
        (("?x?xf16", "64x?xf16", "?x?xf32"), "matmul", [("m", 64), (64, "n"), ("m", "n"), ("m", "n")]),
        (("?x?xf16", "?x8xf16", "4x?xf32"), "matmul", [(4, "k"), ("k", 8), (4, 8), (4, 8)]),
        (("?x4x?xf16", "?x?x8xf16", "?x4x8xf32"), "batch_matmul", [("batch", 4, "k"), ("batch", "k", 8)]),
    ],
)
def test_sizes_follow_from_the_loops(types, op, shapes):
    assert [p.tensor.shape for p in signature_of(product(*types, f"linalg.{op}"))][: len(shapes)] == shapes


def test_a_convolution_whose_sizes_are_computed_in_i64(device):
    x, padded, w, y = "tensor<2x?x8xf16>", "tensor<2x?x8xf16>", "tensor<5x8x16xf16>", "tensor<2x?x16xf32>"
    text = f"""
    func.func @f(%x: {x}, %w: {w}) -> {y} {{
      %axis = arith.constant 1 : index
      %none = arith.constant 0.0 : f16
      %zero = arith.constant 0.0 : f32
      %one = arith.constant 1 : i64
      %two = arith.constant 2 : i64
      %reach = arith.constant 3 : i64
      %padded = tensor.pad %x low[0, 1, 0] high[0, 1, 0] {{
        ^bb0(%i: index, %j: index, %k: index): tensor.yield %none : f16
      }} : {x} to {padded}
      %width = tensor.dim %x, %axis : {x}
      %long = arith.index_cast %width : index to i64
      %room = arith.subi %long, %reach : i64
      %steps = arith.floordivsi %room, %two : i64
      %count = arith.addi %steps, %one : i64
      %size = arith.index_cast %count : i64 to index
      %start = tensor.splat %zero[%size] : {y}
      %y = linalg.conv_1d_nwc_wcf {{strides = dense<2> : vector<1xi64>}}
          ins(%padded, %w : {padded}, {w}) outs(%start : {y}) -> {y}
      return %y : {y}
    }}"""
    kernel = on_matrix_cores(text, device, sizes={"arg0_dim1": 20})
    for width in (3, 20, 21):
        x, w = random(2, width, 8), random(5, 8, 16)
        image, taps = wide(np.pad(x, [(0, 0), (1, 1), (0, 0)]), w)
        assert_close(kernel(x, w, device=device), sum(image[:, i : width - 2 + i : 2] @ taps[i] for i in range(5)), 40)
    ck.verify(kernel, device=device)


def test_a_convolution_cannot_be_asked_for_more_than_its_input_gives():
    kernel = ck.compile(product("1x?x4xf32", "3x4x4xf32", "1x?x4xf32", "linalg.conv_1d_nwc_wcf"), "cpu")
    x, w = np.ones((1, 9, 4), f32), np.ones((3, 4, 4), f32)
    np.testing.assert_array_equal(kernel(x, w, np.zeros((1, 7, 4), f32), device="cpu"), np.full((1, 7, 4), 12))
    with pytest.raises(ck.OperandError, match="must be 7"):
        kernel(x, w, np.zeros((1, 8, 4), f32), device="cpu")


def test_a_slice_and_a_split_bound_a_size(device):
    ops = f"""%four = arith.constant 4 : index
      %rows = arith.divui %n, %four : index
      %split = tensor.expand_shape %a [[0, 1]] output_shape [%rows, 4] : {ROW} into tensor<?x4xf32>
      %r = tensor.extract_slice %split[2, 0] [1, 4] [1, 1] : tensor<?x4xf32> to tensor<4xf32>"""
    kernel, a = ck.compile(on_rows(ops, "tensor<4xf32>"), target_of(device)), random(16, dtype=f32)
    np.testing.assert_array_equal(kernel(a, a[:1], device=device), a[8:12])
    for size, wanted in (8, "at least 12"), (14, "a multiple of 4"):
        with pytest.raises(ck.OperandError, match=wanted):
            kernel(a[:size], a, device=device)


def test_sizes_pass_through_loops():
    ops = f"""%step = arith.constant 1 : index
      %r = scf.for %i = %first to %n step %step iter_args(%x = %a) -> {ROW} {{
        %sum = arith.addf %x, %b : {ROW}
        scf.yield %sum : {ROW}
      }}"""
    assert {p.tensor.shape for p in signature_of(on_rows(ops))} == {("arg0_dim0",)}


def test_what_cannot_be_checked_is_said():
    text = on_rows(f"%r = tensor.insert_slice %a into %b[0] [%n] [1] : {ROW} into {ROW}")
    assert adopt(text).notes == ("A call must keep -1*arg0_dim0 + arg1_dim0 >= 0, and that is not checked.",)


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        (f"%r = tensor.concat dim(0) %a, %b : ({ROW}, {ROW}) -> {ROW}", r"is arg0_dim0 \+ arg1_dim0, which"),
        (
            f"""%x = tensor.extract %a[%first] : {ROW}  %i = arith.fptosi %x : f32 to i32
            %size = arith.index_cast %i : i32 to index  %r = tensor.splat %x[%size] : {ROW}""",
            "the shape of out cannot be told",
        ),
    ],
)
def test_a_result_whose_size_no_promise_states_is_refused(ops, message):
    with pytest.raises(ck.CompileError, match=message + r".*ck\.shape"):
        ck.compile(on_rows(ops), "gfx942")
