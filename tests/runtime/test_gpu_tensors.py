"""Tensors that another library keeps on a GPU."""

import threading

import pytest

from ck_mlir import dtypes
from ck_mlir.dlpack import empty_like, view_of, wait_for_producer

pytestmark = pytest.mark.parametrize("device", ["cuda", "hip"], indirect=True)


@pytest.fixture
def torch(device):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs torch built for this GPU")
    return torch


def triple(module, x):
    y = empty_like(x, x.shape, (1,), dtypes.i32)
    views = view_of(x), view_of(y)
    assert [view.device for view in views] == [module.device.name] * 2
    buffers = [module.device.borrow(view.address, 4 * len(x), view) for view in views]
    wait_for_producer(x, y)
    module.call("scale", [*buffers, len(x), 3 << 32])
    return y


def test_torch_tensor_inside_a_larger_one(module, torch):
    x = torch.arange(1000, dtype=torch.int32, device="cuda")[4:]
    assert torch.equal(triple(module, x), 3 * x)


@pytest.mark.parametrize("side_stream", [False, True])
def test_kernel_waits_for_torch(module, torch, side_stream):
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
        x = torch.zeros(1000, dtype=torch.int32, device="cuda")
        for value in 1, 2:  # the first round loads kernels and allocates, which synchronizes by itself
            torch.cuda._sleep(100_000_000)
            assert triple(module, x.fill_(value)).tolist() == [3 * value] * 1000


def test_kernel_waits_for_cupy(module):
    cupy = pytest.importorskip("cupy")
    spin = cupy.RawKernel(
        'extern "C" __global__ void spin() { for (auto t = clock64(); clock64() - t < 1e8;); }', "spin"
    )
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.zeros(1000, "int32")
        for value in 1, 2:
            spin((1,), (1,), ())
            x.fill(value)
            assert triple(module, x).tolist() == [3 * value] * 1000


def test_buffer_is_freed_by_a_thread_that_never_used_the_gpu(device, torch):
    before, _ = torch.cuda.mem_get_info()
    buffers = [device.allocate(1 << 30)]
    assert torch.cuda.mem_get_info()[0] < before - (1 << 29)
    thread = threading.Thread(target=buffers.clear)
    thread.start()
    thread.join()
    assert torch.cuda.mem_get_info()[0] > before - (1 << 29)
