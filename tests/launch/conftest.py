from types import SimpleNamespace

import pytest

from ck_mlir import dlpack
from ck_mlir.runtime import open_device
from gpu_tensors import EmulatedGpu, EmulatedTensor, torch_gpu


@pytest.fixture(params=["emulator", "torch", "cupy"])
def gpu(request, monkeypatch):
    if request.param == "torch":
        return torch_gpu()
    if request.param == "cupy":
        cupy, target = pytest.importorskip("cupy"), open_device("auto").target
        return SimpleNamespace(target=target, put=cupy.asarray, get=cupy.asnumpy, cut=lambda x, index: x[index])
    library = EmulatedGpu()
    monkeypatch.setattr(dlpack, "library_of", {EmulatedTensor: library}.get)
    monkeypatch.setattr(dlpack.tensors, "owner_of", {EmulatedTensor: library}.get)
    monkeypatch.setattr(EmulatedTensor, "__dlpack__", None, raising=False)
    return library
