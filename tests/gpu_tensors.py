"""Tensors that live on a GPU: torch's, or those of a stand-in library for the emulator."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from ck_mlir import dlpack
from ck_mlir.dtypes import as_dtype, i8
from ck_mlir.runtime import open_device
from ck_mlir.signature import packed_strides
from support import bf16


class EmulatedTensor(dlpack.TensorView):
    __slots__ = ()


class EmulatedGpu:
    """A tensor library for the emulator, whose memory the host can read. It takes the path that torch takes on ROCm."""

    device, target = "emulator:gfx942", "gfx942"
    takes_any_strides = True

    def installed(self, monkeypatch):
        monkeypatch.setattr(dlpack, "library_of", {EmulatedTensor: self}.get)
        monkeypatch.setattr(dlpack.tensors, "owner_of", {EmulatedTensor: self}.get)
        monkeypatch.setattr(EmulatedTensor, "__dlpack__", None, raising=False)
        return self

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

    def put(x):  # torch and numpy pass each other no bf16
        return (
            torch.from_numpy(x.view(np.int16)).view(torch.bfloat16) if x.dtype == bf16 else torch.from_numpy(x)
        ).cuda()

    def get(x):
        return x.cpu().view(torch.int16).numpy().view(bf16) if x.dtype == torch.bfloat16 else x.cpu().numpy()

    return SimpleNamespace(
        torch=torch,
        target=device.target,
        put=put,
        get=get,
        cut=lambda x, index: x[index],
    )
