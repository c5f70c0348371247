from types import SimpleNamespace

import pytest

from ck_mlir.runtime import open_device
from gpu_tensors import EmulatedGpu, torch_gpu


@pytest.fixture(params=["emulator", "torch", "cupy"])
def gpu(request, monkeypatch):
    if request.param == "torch":
        return torch_gpu()
    if request.param == "cupy":
        cupy, target = pytest.importorskip("cupy"), open_device("auto").target
        return SimpleNamespace(target=target, put=cupy.asarray, get=cupy.asnumpy, cut=lambda x, index: x[index])
    return EmulatedGpu().installed(monkeypatch)
