"""A header is clean C and C++, whatever its names are, and its arithmetic is Python's."""

import ctypes
import operator
import subprocess

import numpy as np
import pytest

import ck_mlir as ck
from c_header import HIP_INCLUDE, WARNINGS, Header, needs_nvcc, uncompiled
from ck_mlir import symbolic
from ck_mlir.artifacts.header import syntax
from support import shaped

X = shaped(8, 8)
AWKWARD = """
func.func @main(
    %a: tensor<?x?xf16> {ck.name = "class", ck.shape = ["int", "NULL"], ck.strides = ["int64_t", 1]},
    %b: tensor<?x?xf16> {ck.name = "int", ck.shape = ["NULL", "int_"], ck.strides = ["a__b", 1], ck.offset = 3},
    %x: f16 {ck.name = "errno"}, %y: i64 {ck.name = "errno_bits"}, %z: i8 {ck.name = "linux"},
    %out: tensor<?x?xf32> {ck.name = "given", ck.shape = ["int", "int_"], ck.strides = ["sizes", 1],
                           ck.role = "output"})
    -> tensor<?x?xf32> {
  %zero = arith.constant 0.0 : f32
  %zeros = linalg.fill ins(%zero : f32) outs(%out : tensor<?x?xf32>) -> tensor<?x?xf32>
  %c = linalg.matmul ins(%a, %b : tensor<?x?xf16>, tensor<?x?xf16>) outs(%zeros : tensor<?x?xf32>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}"""


@pytest.fixture(scope="module")
def awkward():
    kernel = uncompiled(AWKWARD, schedule="block=32x32x32")
    return ck.Kernel(None, kernel.mlir, kernel._program, kernel._binary, title="*/ #error $name ??/\n\\ /* é")


@pytest.fixture(scope="module")
def plain():
    return uncompiled(ck.Gemm.like(X, X))


def compile_c(folder, source, *options, compiler="cc"):
    (folder / "main.c").write_text(source)
    return subprocess.run([compiler, HIP_INCLUDE, *options, "main.c"], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("standard", ["c99", "gnu17", "c++11", "gnu++20"])
def test_headers_compile_together_with_no_warning(standard, awkward, plain, tmp_path):
    awkward.save(tmp_path / "awkward", header="class")
    plain.save(tmp_path / "plain", header="class_plan")
    plain.save(tmp_path / "unused", header="main")
    source = """
        #include <errno.h>
        #include "awkward/kernel.h"
        #include "awkward/kernel.h"
        #include "plain/kernel.h"
        #include "unused/kernel.h"
        int run(const class_arguments *x, const class_plan_arguments *y) {
            return class_launch(x, NULL, 0, NULL) + class_plan_launch(y, NULL, 0, NULL);
        }
    """
    compiler, optimizing = "c++" if "++" in standard else "cc", "-O2" if standard == "c99" else "-O0"
    done = compile_c(tmp_path, source, "-c", optimizing, f"-std={standard}", *WARNINGS, compiler=compiler)
    assert (done.returncode, done.stderr) == (0, "")


@needs_nvcc
def test_a_header_compiles_as_cuda(tmp_path):
    """`pytest --device cuda tests/real_hip` builds and runs a whole program."""
    uncompiled(ck.Gemm.like(X, X), "sm_90a").save(tmp_path, header="k")
    source = '#include "kernel.h"\nint run(k_arguments x, cudaStream_t stream) { return k_launch(&x, 0, 0, stream); }'
    options = ["-c", "-x", "cu", "-Werror", "all-warnings", "-Xcompiler", "-Wall,-Wextra,-Werror"]
    done = compile_c(tmp_path, source, *options, compiler="nvcc")
    assert (done.returncode, done.stderr) == (0, "")


def test_two_kernels_of_one_name_are_an_error(awkward, plain, tmp_path):
    awkward.save(tmp_path / "first", header="k")
    plain.save(tmp_path / "second", header="k")
    done = compile_c(tmp_path, '#include "first/kernel.h"\n#include "second/kernel.h"\n', "-fsyntax-only")
    assert done.returncode and "redefinition" in done.stderr


def test_awkward_names_reach_their_own_parameters(awkward, tmp_path):
    header = Header(awkward, tmp_path)
    tensors = {"class_": 1 << 40, "int_2_": (2 << 40) + 6, "given": 3 << 40}
    scalars = {"errno_bits": 0x3C00, "errno_bits_2_": -(2**32) - 2, "linux_": -3}
    sizes = {"int_3_": 5, "NULL_": 6, "int_": 7, "int64_t_": 8, "a_b": 9, "sizes": 10}
    assert header.launch(tensors | scalars | sizes) == 0
    pointers, words = [1 << 40, 2 << 40, 3 << 40], [0x3C00, 2**32 - 2, 2**32 - 2, 0xFD]
    assert header.launches[0].parameters == [*pointers, *words, 5, 6, 8, 7, 9, 10]


def random_expression(draw, depth):
    if not depth:
        return (
            symbolic.index(str(draw.choice(list("abc"))))
            if draw.random() < 0.7
            else symbolic.index(int(draw.integers(1, 99)))
        )
    x, y = (random_expression(draw, depth - 1) for _ in range(2))
    functions = (
        operator.add,
        operator.sub,
        operator.mul,
        operator.floordiv,
        operator.mod,
        symbolic.minimum,
        symbolic.maximum,
    )
    return functions[draw.integers(len(functions))](x, y)


def test_arithmetic_is_pythons_or_reports_overflow(plain, tmp_path):
    draw, (a, b, c) = np.random.default_rng(0), map(symbolic.index, "abc")
    expressions = [(a - b) // c, (a - b) % c, a ^ b, a * b * c, a * a + b * b + c * c, 0 - a * a - b * b - c * c]
    expressions += [random_expression(draw, 3) for _ in range(60)]
    source = '#include "kernel.h"\n'
    for number, expression in enumerate(expressions):
        block = syntax.Arithmetic("ck_mlir_k_", {name: name for name in "abc"})
        value = block.value(expression)
        source += f"int64_t f{number}(int64_t a, int64_t b, int64_t c, bool *overflow) {{"
        source += f"{''.join(block.statements)} return {value}; }}\n"
    plain.save(tmp_path, header="k")
    assert compile_c(tmp_path, source, "-shared", "-fPIC", "-o", "f.so").stderr == ""

    library, overflows = ctypes.CDLL(str(tmp_path / "f.so")), 0
    for number, expression in enumerate(expressions):
        function = getattr(library, f"f{number}")
        function.restype = ctypes.c_int64
        for values in draw.choice([0, 1, 2, 7, 64, 1001, 2**31 - 1, 2**31 - 1], (40, 3)).tolist():
            overflow = ctypes.c_bool()
            result = function(*map(ctypes.c_int64, values), ctypes.byref(overflow))
            overflows += overflow.value
            if overflow:
                assert max(values) == 2**31 - 1, (expression, values)
            else:
                assert result == expression.evaluate(dict(zip("abc", values, strict=True))), (expression, values)
    assert 0 < overflows < 400


@pytest.mark.parametrize("name", ["", "2x", "a b", "a__b", "_a", "a_", "é", "a\n", "a" * 200, "../a", True, b"a", 1])
def test_a_name_that_is_no_identifier_is_refused(name, plain, tmp_path):
    with pytest.raises(ck.OperandError, match=r"header is .*ffn_up"):
        plain.save(tmp_path / "kernel", header=name)
    assert not (tmp_path / "kernel").exists()


@pytest.mark.parametrize("target", ["cpu", "gfx942"])
def test_what_only_iree_launches_has_no_header(target, tmp_path):
    with pytest.raises(ck.OperandError, match="without header="):
        uncompiled(ck.Gemm.like(X, X), target, "pipeline=iree").save(tmp_path, header="k")


def test_a_loaded_kernel_writes_the_same_header(tmp_path):
    kernel = uncompiled(ck.Gemm.like(X, X, dynamic="m"), schedule="block=32x32x32")
    kernel.save(tmp_path / "first", header="k")
    ck.load(tmp_path / "first").save(tmp_path / "second", header="k")
    assert (tmp_path / "first" / "kernel.h").read_text() == (tmp_path / "second" / "kernel.h").read_text()


def test_saving_again_drops_our_header_and_keeps_the_users(plain, tmp_path):
    plain.save(tmp_path, header="k")
    plain.save(tmp_path)
    path = tmp_path / "kernel.h"
    assert not path.exists()
    path.write_text("int mine;")
    plain.save(tmp_path)
    with pytest.raises(ck.Error, match="did not write it"):
        plain.save(tmp_path, header="k")
    assert path.read_text() == "int mine;"
