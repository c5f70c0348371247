"""Calls with tensors that are already on a GPU, and the keys by which repeated calls skip their checks."""

import gc
import math
import re
import sys
import threading
import tracemalloc
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import ck_mlir as ck
from ck_mlir import dlpack
from ck_mlir.dtypes import as_dtype, i8
from ck_mlir.launch import fingerprint, libraries
from ck_mlir.launch import runner as launching
from ck_mlir.runtime import open_device
from ck_mlir.signature import packed_strides

random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape).astype(np.float16)


def bilinear(c, d, alpha):
    return alpha * c + d


def assert_close(result, a, b, d=0, alpha=1):
    expected = alpha * (a.astype(np.float64) @ b.astype(np.float64)) + d
    np.testing.assert_allclose(result, expected, rtol=2e-3, atol=2e-3)


class EmulatedTensor(dlpack.TensorView):
    __slots__ = ()


class EmulatedGpu:
    """A tensor library for the emulator, whose memory the host can read. It takes the path that torch takes on ROCm."""

    device, target = "emulator:gfx942", "gfx942"

    def empty(self, example, shape, strides, dtype):
        buffer = open_device(self.device).allocate(math.prod(shape) * dtype.size)
        return EmulatedTensor(buffer.address, tuple(shape), tuple(strides), dtype, self.device, False, buffer)

    def put(self, array):
        tensor = self.empty(None, array.shape, packed_strides(array.shape), as_dtype(array.dtype))
        self.get(tensor)[...] = array
        return tensor

    def get(self, x):
        return dlpack.TensorView(x.address, x.shape, x.strides, x.dtype, "cpu", False, x).as_numpy()

    def cut(self, tensor, index):
        x = dlpack.view_of(self.get(tensor)[index])
        return EmulatedTensor(x.address, x.shape, x.strides, x.dtype, self.device, False, tensor)

    def layout(self, x):
        return x.dtype, x.shape, x.strides, x.address % 16

    def address(self, x):
        return x.address

    def stream(self, ordinal):
        return 0

    def scratch(self, example, size):
        return self.empty(example, (size,), (1,), i8)

    def mark_written(self, tensor):
        pass


def torch_gpu():
    device = open_device("auto")
    if device.kind == "cpu" or not (torch := pytest.importorskip("torch")).cuda.is_available():
        pytest.skip("needs torch and a GPU")
    return SimpleNamespace(
        torch=torch,
        target=device.target,
        put=lambda x: torch.from_numpy(x).cuda(),
        get=lambda x: x.cpu().numpy(),
        cut=lambda x, index: x[index],
    )


@pytest.fixture(params=["emulator", "torch", "cupy"])
def gpu(request, monkeypatch):
    if request.param == "torch":
        return torch_gpu()
    if request.param == "cupy":
        cupy, target = pytest.importorskip("cupy"), open_device("auto").target
        return SimpleNamespace(target=target, put=cupy.asarray, get=cupy.asnumpy, cut=lambda x, index: x[index])
    library = EmulatedGpu()
    monkeypatch.setattr(libraries, "library_of", {EmulatedTensor: library}.get)
    monkeypatch.setattr(dlpack, "empty_like", library.empty)
    monkeypatch.setattr(EmulatedTensor, "__dlpack__", None, raising=False)
    return library


SPLIT, IREE = "block=64x64x64,split_k=2", "pipeline=iree"
both_pipelines = pytest.mark.parametrize("schedule", [SPLIT, IREE], ids=["tiled", "iree"])


def general_kernel(target, schedule=SPLIT):
    op = ck.Gemm.like(normal(64, 128), normal(128, 64), normal(64, 64), 0.5, epilogue=bilinear, dynamic="mk")
    return ck.compile(op, target, schedule)


@pytest.mark.parametrize(("m", "k"), [(64, 128), (5, 131), (0, 128), (3, 0)])
def test_plan_serves_new_tensors_and_scalars(gpu, m, k):
    kernel = general_kernel(gpu.target)
    for alpha in 0.5, -2.0, 3:
        a, b, d = normal(m, k), normal(k, 64), normal(m, 64)
        with ck.record() as launches:
            result = kernel.enqueue(gpu.put(a), gpu.put(b), gpu.put(d), alpha)
        assert_close(gpu.get(result), a, b, d, alpha)
        assert len(launches) == 2 or m == 0


@pytest.mark.parametrize(("m", "k"), [(64, 128), (5, 131), (0, 128), (3, 0)])
def test_plan_serves_the_iree_pipeline_unless_a_tensor_is_empty(gpu, m, k, monkeypatch):
    kernel = general_kernel(gpu.target, IREE)
    if m and k:
        monkeypatch.setattr(launching, "Transfer", lambda *_, **__: pytest.fail("the call took the long way"))
    for alpha in 0.5, -2.0, 3:
        a, b, d = normal(m, k), normal(k, 64), normal(m, 64)
        with ck.record() as launches:
            result = kernel(gpu.put(a), gpu.put(b), gpu.put(d), alpha)
        assert_close(gpu.get(result), a, b, d, alpha)
        assert launches or m == 0


@both_pipelines
def test_views_at_every_offset(gpu, schedule):
    kernel, (a, b, d) = general_kernel(gpu.target, schedule), (normal(8, 80), normal(64, 64), normal(8, 64))
    for start in 0, 8, 3:
        window = np.s_[:, start : start + 64]
        canvas = gpu.put(np.zeros((8, 80), np.float16))
        kernel(gpu.cut(gpu.put(a), window), gpu.put(b), gpu.put(d), 1.0, out=gpu.cut(canvas, window))
        assert_close(gpu.get(canvas)[window], a[window], b, d)
        assert not np.delete(gpu.get(canvas), window[1], axis=1).any()


@pytest.mark.parametrize("start", [8, 3], ids=["16 bytes", "6 bytes"])
def test_iree_pipeline_assumes_no_more_than_16_bytes_of_alignment(gpu, start):
    a, b, rows = normal(65 * 64), normal(64, 64), np.s_[start : start + 64 * 64]
    flat = gpu.cut(gpu.put(a), rows)
    if isinstance(flat, EmulatedTensor):
        view = EmulatedTensor(flat.address, (64, 64), (64, 1), flat.dtype, flat.device, False, flat)
    else:
        view = flat.reshape(64, 64)
    kernel = ck.compile(ck.Gemm.like(view, b), gpu.target, "pipeline=iree")
    assert_close(gpu.get(kernel(view, gpu.put(b))), a[rows].reshape(64, 64), b)
    claims = re.findall(r'(?:ptr addrspace\(1\)[^,]* align |"align"\([^,]*, i64 )(\d+)', kernel.stages["llvm"])
    assert max(map(int, claims)) == 16
    with pytest.raises(ck.DeviceError, match=r"cannot be queued.*iree"):
        kernel.enqueue(view, gpu.put(b))


@pytest.mark.parametrize("gpu", ["emulator"], indirect=True)
def test_iree_pipeline_waits_for_the_callers_stream(gpu, monkeypatch):
    kernel, waited = general_kernel(gpu.target, IREE), []
    tensors = [gpu.put(normal(64, 64)) for _ in range(3)]
    monkeypatch.setattr(gpu, "stream", lambda ordinal: 7)
    monkeypatch.setattr(open_device(gpu.device)._memory, "wait", waited.append)
    kernel(*tensors, 1.0)
    assert sorted(waited) == [0, 7]


def test_view_at_another_offset_than_was_compiled_is_refused(gpu):
    wide, b = gpu.put(normal(64, 72)), gpu.put(normal(64, 64))
    aligned, shifted = gpu.cut(wide, np.s_[:, :64]), gpu.cut(wide, np.s_[:, 1:65])
    kernel = ck.compile(ck.Gemm.like(aligned, b), gpu.target, "block=64x64x64")
    kernel(aligned, b)
    with pytest.raises(ck.OperandError, match="1 elements past an aligned address"):
        kernel(shifted, b)


@both_pipelines
def test_overlap_is_checked_on_every_call(gpu, schedule):
    kernel, (a, b, d) = general_kernel(gpu.target, schedule), (normal(64, 64), normal(64, 64), normal(65, 64))
    x, y, taller = gpu.put(a), gpu.put(b), gpu.put(d)
    z, shifted = gpu.cut(taller, np.s_[:64]), gpu.cut(taller, np.s_[1:])
    kernel(x, y, z, 1.0, out=gpu.put(a))
    for out, name in (x, "a"), (shifted, "d0"):
        with pytest.raises(ck.OperandError, match=f"shares memory with {name}"):
            kernel(x, y, z, 1.0, out=out)
    assert_close(gpu.get(kernel(x, y, z, 1.0, out=z)), a, b, d[:64])


@both_pipelines
def test_threads_keep_their_own_arguments(gpu, schedule):
    kernel, results = general_kernel(gpu.target, schedule), {}
    operands = [(normal(8, 128), normal(128, 64), normal(8, 64)) for _ in range(4)]

    def work(i):
        tensors = [gpu.put(x) for x in operands[i]]
        results[i] = [gpu.get(kernel(*tensors, float(i))) for _ in range(2 if isinstance(gpu, EmulatedGpu) else 300)]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(len(operands))]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    for i, own in enumerate(operands):
        for result in results[i]:
            assert_close(result, *own, i)


def test_host_arrays_cannot_be_queued():
    with pytest.raises(ck.DeviceError, match=r"cannot be queued.*on the GPU"):
        general_kernel("gfx942").enqueue(normal(8, 8), normal(8, 64), normal(8, 64), 1.0)


@pytest.mark.parametrize("side_stream", [False, True])
@pytest.mark.parametrize("how", ["enqueue", "call", "through IREE", "iree pipeline"])
def test_order_on_torchs_stream(side_stream, how):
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


def test_enqueue_is_captured_in_a_graph():
    gpu = torch_gpu()
    kernel, (a, b, d) = general_kernel(gpu.target), (normal(64, 128), normal(128, 64), normal(64, 64))
    tensors, graph = [gpu.put(x) for x in (0 * a, b, d)], gpu.torch.cuda.CUDAGraph()
    kernel(*tensors, 1.0)
    with gpu.torch.cuda.graph(graph):
        result = kernel.enqueue(*tensors, 1.0)
    tensors[0].copy_(gpu.put(a))
    graph.replay()
    assert_close(gpu.get(result), a, b, d)


def test_repeated_calls_hold_no_memory():
    a = normal(4, 4).astype(np.float32)

    def held_after(count):
        for _ in range(count):
            ck.gemm(a, a, epilogue=lambda c: 2 * c, device="cpu")
        gc.collect()
        sys._clear_type_cache()  # which keeps the names of attributes that C code looks up
        return tracemalloc.get_traced_memory()[0]

    held_after(1)
    tracemalloc.start()
    try:
        before = held_after(20)
        assert held_after(500) - before < 2000
    finally:
        tracemalloc.stop()


SCALE = 2.0
config = ModuleType("config")
config.scale = 2.0
settings = SimpleNamespace(scale=2.0)
table = [2.0]


def helper(c):
    return SCALE * c


def importing(c):
    import config

    return config.scale * c


@pytest.mark.parametrize(
    ("epilogue", "has_key"),
    [
        (lambda c: SCALE * c, True),
        (lambda c: helper(c), True),
        (lambda c: config.scale * c, True),
        (lambda c: settings.scale * c, False),
        (lambda c: table[0] * c, False),
        (lambda c: (lambda: SCALE)() * c, False),
        (lambda c: globals()["SCALE"] * c, False),
        (importing, False),
    ],
)
def test_changed_global_is_never_stale(epilogue, has_key, monkeypatch):
    a = normal(4, 4).astype(np.float32)
    monkeypatch.setitem(sys.modules, "config", config)
    for scale in 2.0, 3.0, 2.0:
        monkeypatch.setitem(globals(), "SCALE", scale)
        config.scale = settings.scale = table[0] = scale
        assert_close(ck.gemm(a, a, epilogue=epilogue, device="cpu"), a, a, alpha=scale)
    with nullcontext() if has_key else pytest.raises(fingerprint.Opaque):
        fingerprint.of_option(epilogue)


def test_changed_closure_or_default_is_never_stale():
    a, scale = normal(4, 4).astype(np.float32), None
    for scale in 2.0, 3.0:
        for epilogue in (lambda c: scale * c), (lambda c, scale=scale: scale * c):  # noqa: B023
            assert_close(ck.gemm(a, a, epilogue=epilogue, device="cpu"), a, a, alpha=scale)


def test_keys_tell_apart_what_equality_does_not():
    assert len({fingerprint.of_option(lambda c, x=x: c * x) for x in (0, 0.0, -0.0, False, np.float32(0))}) == 5
    assert fingerprint.of_option(lambda c: ck.fast_gelu(np.tanh(c)) / math.sqrt(2))
    with pytest.raises(fingerprint.Opaque):
        fingerprint.of_option(lambda c: c * np.random.rand())
