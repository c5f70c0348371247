"""Kernels have their own tensor maps, so each way to launch must work with new addresses and sizes every time."""

import ctypes
import subprocess

import numpy as np
import pytest

import ck_mlir as ck
from c_header import needs_nvcc
from ck_mlir import dtypes
from ck_mlir.pipelines.tiled.arch.hopper.boxes import Matrices, TensorMap
from ck_mlir.pipelines.tiled.arch.hopper.fixed_maps import encoded
from ck_mlir.pipelines.tiled.arch.hopper.slabs import Slabs
from ck_mlir.symbolic import index, variable, within
from support import assert_close, is_hopper, random, shaped, wide

torch = pytest.importorskip("torch")

N, K = 264, 1096
SOURCE = f"""
#include "kernel.h"
int run(void *a, void *b, void *out, int m, void *workspace, size_t bytes) {{
    k_arguments x = {{.a = a, .b = b, .out = out, .m = m, .a_stride0 = {K}, .out_stride0 = {N}}};
    return k_launch(&x, workspace, bytes, 0);
}}
"""


@pytest.fixture
def kernel(device):
    if not is_hopper(device):
        pytest.skip("needs a Hopper GPU")
    return ck.compile(ck.Gemm.like(shaped(8, K), shaped(K, N), dynamic="m"), "sm_90a", "block=128x128x64,cluster=2x1")


def on_gpu(m):
    return [torch.from_numpy(x).cuda() for x in (random(m, K), random(K, N), random(m, N))]


def check(a, b, out):
    assert_close(out.cpu().numpy(), np.matmul(*wide(a.cpu(), b.cpu())), K)


def test_in_a_captured_graph_and_on_two_streams(kernel, device):
    problems, graph = [on_gpu(m) for m in (300, 77, 1000, 5)], torch.cuda.CUDAGraph()
    kernel(*problems[0][:2])
    with torch.cuda.graph(graph):
        for a, b, out in problems[:2]:
            kernel.enqueue(a, b, out=out)
    for a, _, _ in problems:
        a.neg_()
    torch.cuda.synchronize()
    for _ in range(20):
        graph.replay()
        for a, b, out in problems[2:]:
            with torch.cuda.stream(torch.cuda.Stream()):
                kernel.enqueue(a, b, out=out)
    torch.cuda.synchronize()
    for problem in problems:
        check(*problem)


def test_rows_that_are_all_the_same(kernel, device):
    a, b, out = on_gpu(300)
    check(a[:1].expand(300, K), b, kernel(a[:1].expand(300, K), b, out=out))


@pytest.mark.parametrize(
    ("dtype", "code", "line_bytes", "stride"),
    [(dtypes.i8, 0, 32, 2**37 + 16), (dtypes.f16, 1, 128, 1416), (dtypes.f32, 2, 64, 400)],
)
def test_a_fixed_map_has_the_bits_that_the_driver_gives_it(dtype, code, line_bytes, stride, kernel):
    row, column = variable("_row"), variable("_column")
    view = Matrices("x", dtype, column + stride * row, within(row, 77) & within(column, 300), "_column", "_row")
    tensor_map = TensorMap(view, Slabs("_column", 128, "_row", 56, dtype, line_bytes)).for_rows_of(index(300))
    dimensions, theirs = tensor_map.usual_dimensions(56), torch.zeros(128, dtype=torch.uint8)
    extents, strides, boxes = ([int(x) for x in field] for field in zip(*dimensions, strict=True))
    wide_fields, fields = (ctypes.c_uint64 * 4), (ctypes.c_uint32 * 4)
    tensor = torch.zeros(4, device="cuda")
    shape = wide_fields(*extents), wide_fields(*strides[1:]), fields(*boxes), fields(1, 1, 1, 1)
    pointers = [ctypes.c_void_p(x.data_ptr()) for x in (theirs, tensor)]
    settings = 0, line_bytes.bit_length() - 5, 0, 0
    assert ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled(pointers[0], code, 4, pointers[1], *shape, *settings) == 0
    theirs[10] &= 0xDF  # a bit that it sets for large tensors, and that `tensormap.replace` has no field for
    assert encoded(tensor_map, dimensions)[8:64] == bytes(theirs[8:64].tolist())


@needs_nvcc
def test_from_the_c_header(kernel, device, tmp_path):
    kernel.save(tmp_path, header="k")
    (tmp_path / "run.c").write_text(SOURCE)
    subprocess.run(["nvcc", "-shared", "-Xcompiler", "-fPIC", "run.c", "-o", "k.so"], cwd=tmp_path, check=True)
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    run, workspace = ctypes.CDLL(str(tmp_path / "k.so")).run, torch.empty(2**18, dtype=torch.uint8, device="cuda")
    for m in (300, 9):
        tensors = on_gpu(m)
        pointers = [ctypes.c_void_p(x.data_ptr()) for x in tensors]
        assert run(*pointers, m, ctypes.c_void_p(workspace.data_ptr() + 16), ctypes.c_size_t(2**17)) == 0
        check(*tensors)
