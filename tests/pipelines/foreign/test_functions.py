"""Modules with more in them than one function of tensors. The dumps are those that IREE writes of our own text."""

import subprocess

import numpy as np
import pytest
from foreign_support import on_matrix_cores, product
from iree.compiler.tools import binaries

import ck_mlir as ck
from ck_mlir import dialects
from ck_mlir.interpreter import interpret
from ck_mlir.pipelines import adopt
from support import assert_close, f32, random, wide

T = "tensor<4xf32>"
LINEAR = """
func.func @linear(%a: tensor<?x32xf16>, %b: tensor<32x24xf16>, %c: tensor<?x24xf32>) -> tensor<?x24xf16> {
  %sums = linalg.matmul ins(%a, %b : tensor<?x32xf16>, tensor<32x24xf16>)
      outs(%c : tensor<?x24xf32>) -> tensor<?x24xf32>
  %half = arith.truncf %sums : tensor<?x24xf32> to tensor<?x24xf16>
  return %half : tensor<?x24xf16>
}"""


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    """By a part of their names, for a run-time M and for a fixed one."""
    found = {}
    for rows, model in ("?", "async-internal"), ("40", "async-external"):
        folder = tmp_path_factory.mktemp("dumps")
        flags = ["--iree-hal-target-device=hip", "--iree-rocm-target=gfx942", f"--iree-execution-model={model}"]
        flags += ["--compile-to=executable-configurations", f"--dump-compilation-phases-to={folder}"]
        flags += [f"--iree-hal-dump-executable-{x}-to={folder}" for x in ("sources", "configurations", "benchmarks")]
        (folder / "linear.mlir").write_text(LINEAR.replace("?", rows))
        subprocess.run(
            [binaries.find_tool("iree-compile"), folder / "linear.mlir", *flags], check=True, stdout=subprocess.DEVNULL
        )
        found[rows] = {path.name: path.read_text() for path in folder.iterdir()}
    return lambda rows, ending: found[rows][min((x for x in found[rows] if ending in x), key=len)]


@pytest.mark.parametrize(
    ("rows", "name"),
    [("?", ".abi."), ("40", "global-optimization"), ("?", "module_"), ("40", "configured_"), ("40", "benchmark")],
)
def test_irees_dumps(dumps, rows, name, device):
    kernel = on_matrix_cores(dumps(rows, name), device, sizes={"m": 40} if rows == "?" else None)
    a, b, c = random(40, 32), random(32, 24), random(40, 24, dtype=f32)
    assert_close(kernel(a, b, c, device=device), np.matmul(*wide(a, b)) + c, 32)


@pytest.mark.parametrize("name", ["dispatch-creation", ".flow.", ".stream.", "executable-sources"])
def test_a_later_phase_is_refused_with_the_dump_to_take(dumps, name):
    with pytest.raises(ck.CompileError, match="Pass that phase or an earlier one, or one dispatch"):
        adopt(dumps("40", name))


def test_a_dispatch_that_updates_a_part_in_place_by_a_scalar():
    memory, binding = "!flow.dispatch.tensor<readwrite:tensor<8xf32>>", "#hal.pipeline.binding<storage_buffer>"
    text = f"""
    #layout = #hal.pipeline.layout<constants = 1, bindings = [{binding}]>
    func.func @f() {{
      %bits = hal.interface.constant.load layout(#layout) ordinal(0) : i32
      %scale = arith.bitcast %bits : i32 to f32
      %memory = hal.interface.binding.subspan layout(#layout) binding(0) : {memory}
      %even = flow.dispatch.tensor.load %memory, offsets = [0], sizes = [4], strides = [2] : {memory} -> {T}
      %scales = tensor.splat %scale : {T}
      %scaled = arith.mulf %even, %scales : {T}
      flow.dispatch.tensor.store %scaled, %memory, offsets = [3], sizes = [4], strides = [1] : {T} -> {memory}
      return
    }}"""
    (result,) = interpret(adopt(text).linalg, [np.arange(8, dtype=f32), f32(10)])
    np.testing.assert_array_equal(result.low, [0, 1, 2, 0, 20, 40, 60, 7])


def test_calls_constants_regions_and_reshapes_in_a_nested_module():
    text = f"""
    module @outer {{ module @inner {{
      util.global private @bias = dense<[1.0, 2.0, 3.0, 4.0]> : {T}
      util.func private @declared(%x: {T}) -> {T}
      util.func private @twice(%x: {T}) -> {T} {{ %y = arith.addf %x, %x : {T}  util.return %y : {T} }}
      util.func public @main(%square: tensor<2x2xf32>, %holds: i32) -> {T} {{
        %truth = arith.trunci %holds : i32 to i1
        cf.assert %truth, "it does"
        %x = flow.tensor.reshape %square : tensor<2x2xf32> -> {T}
        %y = util.call @twice(%x) : ({T}) -> {T}
        %z = util.call @twice(%y) : ({T}) -> {T}
        %bias = util.global.load @bias : {T}
        %ones = util.unfoldable_constant dense<1.0> : {T}
        %r = flow.dispatch.region -> ({T}) {{ %sum = math.fma %z, %ones, %bias : {T}  flow.return %sum : {T} }}
        util.return %r : {T}
      }}
    }} }}"""
    adopted = adopt(text)
    (result,) = interpret(adopted.linalg, [np.array([[10, 20], [30, 40]], f32), 1])
    np.testing.assert_array_equal(result.low, [41, 82, 123, 164])
    assert adopted.notes == ("Its cf.assert ops are left out.",)


def calling(name, callee, visibility=""):
    calls = "".join(f"%x{i + 1} = call @{callee}(%x{i}) : ({T}) -> {T}\n" for i in range(2))
    return f"func.func {visibility} @{name}(%x0: {T}) -> {T} {{ {calls} return %x2 : {T} }}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LINEAR + LINEAR.replace("@linear", "@other"), "it has 2: @linear, @other. Keep the one"),
        (calling("f", "g") + f"func.func private @g({T}) -> {T}", "calls @g, which has no body"),
        (calling("f", "g") + calling("g", "g", "private"), "recurse, or come to over"),
        (
            f"""util.global private mutable @w : {T}
            util.func @f() -> {T} {{ %w = util.global.load @w : {T}  util.return %w : {T} }}""",
            "reads the global @w.* Make it an argument",
        ),
    ],
    ids=["two", "declared", "recursive", "global"],
)
def test_refusals(text, message):
    with pytest.raises(ck.CompileError, match=message):
        ck.compile(text, "gfx942")


def test_text_in_the_accepted_form_stays_as_it_is():
    x = random(2, 4, 16, 32)
    ops = [
        ck.Gemm.like(x[0, 0], x[0, 0].T, dynamic="mk"),
        ck.Attention.like(x, x, x, causal=True),
        ck.Softmax.like(x),
        ck.Reduce.like(x, kind="max", axes=-1),
    ]
    for text in (*map(dialects.build, ops), product("4x4xf16", "4x4xf16", "4x4xf32")):
        assert adopt(text) == (text, ())
