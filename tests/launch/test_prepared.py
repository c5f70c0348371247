"""Calls with tensors that are already on a GPU."""

import math
import re
import threading

import numpy as np
import pytest

import ck_mlir as ck
from ck_mlir import dlpack
from ck_mlir.launch import staged
from ck_mlir.launch.prepared import side_by_side
from ck_mlir.runtime import open_device
from gpu_tensors import EmulatedGpu, EmulatedTensor, torch_gpu
from support import assert_is_product, in_two_launches, random


def bilinear(c, d, alpha):
    return alpha * c + d


SPLIT, IREE = "block=64x64x64,split_k=2", "pipeline=iree"
both_pipelines = pytest.mark.parametrize("schedule", [SPLIT, IREE], ids=["tiled", "iree"])


def general_kernel(target, schedule=SPLIT):
    op = ck.Gemm.like(random(64, 128), random(128, 64), random(64, 64), 0.5, epilogue=bilinear, dynamic="mk")
    return ck.compile(op, target, in_two_launches(schedule, target) if schedule == SPLIT else schedule)


@pytest.mark.parametrize(("m", "k"), [(64, 128), (5, 131), (0, 128), (3, 0)])
def test_prepared_call_serves_new_tensors_and_scalars(gpu, m, k):
    kernel = general_kernel(gpu.target)
    for alpha in 0.5, -2.0, 3:
        a, b, d = random(m, k), random(k, 64), random(m, 64)
        with ck.record() as launches:
            result = kernel.enqueue(gpu.put(a), gpu.put(b), gpu.put(d), alpha)
        assert_is_product(gpu.get(result), a, b, d, alpha)
        assert len([x for x in launches if not x.name.endswith("_repack")]) == 2 or m == 0


@pytest.mark.parametrize(("m", "k"), [(64, 128), (5, 131), (0, 128), (3, 0)])
def test_prepared_call_serves_the_iree_pipeline_unless_a_tensor_is_empty(gpu, m, k, monkeypatch):
    kernel = general_kernel(gpu.target, IREE)
    if m and k:
        monkeypatch.setattr(staged, "Transfer", lambda *_, **__: pytest.fail("the call took the long way"))
    for alpha in 0.5, -2.0, 3:
        a, b, d = random(m, k), random(k, 64), random(m, 64)
        with ck.record() as launches:
            result = kernel(gpu.put(a), gpu.put(b), gpu.put(d), alpha)
        assert_is_product(gpu.get(result), a, b, d, alpha)
        assert launches or m == 0


@both_pipelines
def test_views_at_every_offset(gpu, schedule):
    kernel, (a, b, d) = general_kernel(gpu.target, schedule), (random(8, 80), random(64, 64), random(8, 64))
    for start in 0, 8, 3:
        window = np.s_[:, start : start + 64]
        canvas = gpu.put(np.zeros((8, 80), np.float16))
        kernel(gpu.cut(gpu.put(a), window), gpu.put(b), gpu.put(d), 1.0, out=gpu.cut(canvas, window))
        assert_is_product(gpu.get(canvas)[window], a[window], b, d)
        assert not np.delete(gpu.get(canvas), window[1], axis=1).any()


@pytest.mark.parametrize("start", [8, 3], ids=["16 bytes", "6 bytes"])
def test_iree_pipeline_assumes_no_more_than_16_bytes_of_alignment(gpu, start):
    a, b, rows = random(65 * 64), random(64, 64), np.s_[start : start + 64 * 64]
    flat = gpu.cut(gpu.put(a), rows)
    if isinstance(flat, EmulatedTensor):
        view = EmulatedTensor(flat.address, (64, 64), (64, 1), flat.dtype, flat.device, False, flat)
    else:
        view = flat.reshape(64, 64)
    kernel = ck.compile(ck.Gemm.like(view, b), gpu.target, "pipeline=iree")
    assert_is_product(gpu.get(kernel(view, gpu.put(b))), a[rows].reshape(64, 64), b)
    claims = re.findall(r'(?:ptr addrspace\(1\)[^,]* align |"align"\([^,]*, i64 )(\d+)', kernel.stages["llvm"])
    assert max(map(int, claims)) == 16
    with pytest.raises(ck.DeviceError, match=r"cannot be queued.*iree"):
        kernel.enqueue(view, gpu.put(b))


@pytest.mark.parametrize("gpu", ["emulator"], indirect=True)
def test_iree_pipeline_waits_for_the_callers_stream(gpu, monkeypatch):
    kernel, waited = general_kernel(gpu.target, IREE), []
    tensors = [gpu.put(random(64, 64)) for _ in range(3)]
    monkeypatch.setattr(gpu, "stream", lambda ordinal: 7)
    monkeypatch.setattr(open_device(gpu.device)._memory, "wait", waited.append)
    kernel(*tensors, 1.0)
    assert sorted(waited) == [0, 7]


def test_view_at_another_offset_than_was_compiled_is_refused(gpu):
    wide, b = gpu.put(random(64, 72)), gpu.put(random(64, 64))
    aligned, shifted = gpu.cut(wide, np.s_[:, :64]), gpu.cut(wide, np.s_[:, 1:65])
    kernel = ck.compile(ck.Gemm.like(aligned, b), gpu.target, "block=64x64x64")
    kernel(aligned, b)
    with pytest.raises(ck.OperandError, match="1 elements past an aligned address"):
        kernel(shifted, b)


@both_pipelines
def test_overlap_is_checked_on_every_call(gpu, schedule):
    kernel, (a, b, d) = general_kernel(gpu.target, schedule), (random(64, 64), random(64, 64), random(65, 64))
    x, y, taller = gpu.put(a), gpu.put(b), gpu.put(d)
    z, shifted = gpu.cut(taller, np.s_[:64]), gpu.cut(taller, np.s_[1:])
    kernel(x, y, z, 1.0, out=gpu.put(a))
    for out, name in (x, "a"), (shifted, "d0"):
        with pytest.raises(ck.OperandError, match=f"shares memory with {name}"):
            kernel(x, y, z, 1.0, out=out)
    assert_is_product(gpu.get(kernel(x, y, z, 1.0, out=z)), a, b, d[:64])


@both_pipelines
def test_threads_keep_their_own_arguments(gpu, schedule):
    kernel, results = general_kernel(gpu.target, schedule), {}
    operands = [(random(8, 128), random(128, 64), random(8, 64)) for _ in range(4)]

    def work(i):
        tensors = [gpu.put(x) for x in operands[i]]
        results[i] = [gpu.get(kernel(*tensors, float(i))) for _ in range(2 if isinstance(gpu, EmulatedGpu) else 300)]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(len(operands))]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    for i, own in enumerate(operands):
        for result in results[i]:
            assert_is_product(result, *own, i)


def test_host_arrays_cannot_be_queued():
    with pytest.raises(ck.DeviceError, match=r"cannot be queued.*on the GPU"):
        general_kernel("gfx942").enqueue(random(8, 8), random(8, 64), random(8, 64), 1.0)


@pytest.mark.parametrize("side_stream", [False, True])
@pytest.mark.parametrize("how", ["enqueue", "call", "through IREE", "iree pipeline"])
def test_order_on_torchs_stream_on_a_gpu(side_stream, how):
    gpu = torch_gpu()
    torch, kernel = gpu.torch, general_kernel(gpu.target, IREE if how == "iree pipeline" else SPLIT)
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
        a, b, d = (gpu.put(np.ones(shape, np.float16)) for shape in ((64, 128), (128, 64), (64, 64)))
        for value in 1, 2:  # the first round loads the kernels, which synchronizes by itself
            torch.cuda._sleep(200_000_000)
            arguments = (a * value, dlpack.view_of(b) if how == "through IREE" else b, d, 1.0)
            result = (kernel.enqueue if how == "enqueue" else kernel)(*arguments)
            assert value == 1 or torch.cuda.current_stream().query() == (how != "enqueue")
            del arguments
            torch.full_like(a, math.nan)  # takes the memory of the dropped argument
            assert (result == 128 * value + 1).all()


def test_enqueue_is_captured_in_a_graph_on_a_gpu():
    gpu = torch_gpu()
    kernel, (a, b, d) = general_kernel(gpu.target), (random(64, 128), random(128, 64), random(64, 64))
    tensors, graph = [gpu.put(x) for x in (0 * a, b, d)], gpu.torch.cuda.CUDAGraph()
    kernel(*tensors, 1.0)
    with gpu.torch.cuda.graph(graph):
        result = kernel.enqueue(*tensors, 1.0)
    tensors[0].copy_(gpu.put(a))
    graph.replay()
    assert_is_product(gpu.get(result), a, b, d)


def test_workspaces_that_share_an_allocation_are_aligned_and_apart():
    assert side_by_side([(7, 16), (3, 1024), (4, 513), (9, 20)]) == (2580, [(7, 0), (3, 512), (4, 1536), (9, 2560)])


def test_a_warm_eager_call_looks_at_each_tensor_once(monkeypatch):
    gpu, seen = EmulatedGpu().installed(monkeypatch), []
    for _ in range(2):
        a, b = random(16, 32), random(32, 16)
        result = ck.gemm(gpu.put(a), gpu.put(b), schedule="block=16x16x32")
        assert_is_product(gpu.get(result), a, b)
        monkeypatch.setattr(gpu, "layout", lambda x: seen.append(x) or EmulatedGpu.layout(gpu, x))
    assert len(seen) == 2
