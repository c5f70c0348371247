"""Ops by the names that they had in earlier releases."""

import numpy as np
import pytest
from foreign_support import product

import ck_mlir as ck
from ck_mlir.interpreter import interpret
from ck_mlir.pipelines import adopt
from support import f32, random

T = "tensor<4x6xf32>"


def value_of(text, *arguments):
    (result,) = interpret(adopt(text).linalg, arguments)
    return result.low


def function(ops, result=T):
    return f"func.func @f(%a: {T}, %b: {T}) -> {result} {{\n{ops}\nreturn %r : {result} }}"


def whole(*shape):
    return np.rint(3 * random(*shape, dtype=f32))


@pytest.mark.parametrize(
    ("name", "subscripts"),
    [
        ("matmul_transpose_a", "km,kn->mn"),
        ("matmul_transpose_b", "mk,nk->mn"),
        ("batch_matmul_transpose_a", "bkm,bkn->bmn"),
        ("batch_matmul_transpose_b", "bmk,bnk->bmn"),
    ],
)
def test_transposed_products(name, subscripts):
    shapes = [[{"b": 2, "m": 3, "n": 4, "k": 5}[x] for x in axes] for axes in subscripts.replace("->", ",").split(",")]
    text = product(*("x".join(map(str, [*x, "f32"])) for x in shapes), f"linalg.{name} {{marked}}")
    a, b, c = (whole(*x) for x in shapes)
    np.testing.assert_array_equal(value_of(text, a, b, c), np.einsum(subscripts, a, b) + c)


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        ("linalg.sub", np.subtract),
        ("linalg.max", np.maximum),
        ("linalg.elementwise kind=#linalg.elementwise_kind<mul>", np.multiply),
        ("linalg.elemwise_binary {fun = #linalg.binary_fn<min_signed>}", np.minimum),
    ],
)
def test_element_wise_ops(head, expected):
    a, b = whole(4, 6), whole(4, 6)
    text = function(f"%r = {head} ins(%a, %b : {T}, {T}) outs(%a : {T}) -> {T}")
    np.testing.assert_array_equal(value_of(text, a, b), expected(a, b))


def test_a_maximum_a_reshape_and_a_pack():
    split, packed = "tensor<2x2x6xf32>", "tensor<2x2x2x3xf32>"
    ops = f"""%most = arith.maxf %a, %b : {T}
        %split = tensor.expand_shape %most [[0, 1], [2]] : {T} into {split}
        %none = tensor.empty() : {packed}
        %r = tensor.pack %split inner_dims_pos = [2] inner_tiles = [3] into %none : {split} -> {packed}"""
    a, b = whole(4, 6), whole(4, 6)
    np.testing.assert_array_equal(value_of(function(ops, packed), a, b), np.maximum(a, b).reshape(2, 2, 2, 3))


def test_comments_strings_and_names_are_left_alone():
    text = function(f'%linalg.add = arith.addf %a, %b {{x = "linalg.init_tensor"}} : {T} // tensor.pack\n')
    text = text.replace("return %r", "return %linalg.add")
    assert adopt(text) == (text, ())


def test_lowering_configs_of_any_age_are_ignored_with_a_note():
    config = "#tuned = #iree_codegen.compilation_info<tiles = <[[8, 8]], (i) -> (i)>,\n  Unheard_of>\n"
    adopted = adopt(config + product("4x4xf32", "4x4xf32", "4x4xf32", "linalg.matmul {compilation_info = #tuned}"))
    assert "compilation_info" not in adopted.linalg
    assert "lowering configs in it are ignored" in adopted.notes[0]
    with pytest.raises(ck.CompileError, match=r'loc\("-":4:'):
        adopt(config + function("%r = unheard.of"))


def test_a_removed_op_is_refused_with_its_successor():
    with pytest.raises(ck.CompileError, match=r"line 2 has linalg.init_tensor.* Write tensor.empty"):
        ck.compile(function(f"%r = linalg.init_tensor [4, 6] : {T}"), "gfx942")


def test_a_kernel_for_one_thread_is_refused_as_that_and_not_for_its_age():
    with pytest.raises(ck.CompileError, match=r"line 2 has gpu.thread_id.* Pass linalg on tensors"):
        ck.compile(function("%x = gpu.thread_id x\n%r = amdgpu.mfma %a * %b + %a {m = 16 : i32}"), "gfx942")
