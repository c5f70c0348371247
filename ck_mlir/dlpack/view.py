"""Where a tensor's elements are, whichever library made it."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

from ck_mlir.dtypes import DType
from ck_mlir.errors import OperandError

HOST_ALIGNMENT = 64
"""What IREE's CPU kernels assume of a buffer's address."""


@dataclass(slots=True, eq=False)
class TensorView:
    """A tensor's memory, valid for as long as this view lives."""

    address: int  # of the element whose indices are all 0
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: DType
    device: str  # "cpu", "cuda:0" or "hip:0"
    read_only: bool
    owner: object = field(repr=False)

    def as_numpy(self) -> np.ndarray:
        """The same memory as a numpy array."""
        if self.device != "cpu":
            raise OperandError(f"numpy cannot read a tensor on {self.device}. Copy it to the CPU first.")
        if 0 in self.shape:  # its address may be null
            return np.empty(self.shape, self.dtype.numpy)
        interface = {
            "version": 3,
            "data": (self.address, self.read_only),
            "shape": self.shape,
            "strides": tuple(stride * self.dtype.size for stride in self.strides),
            "typestr": f"u{self.dtype.size}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, view=self)).view(self.dtype.numpy)


def aligned_bytes(size: int) -> np.ndarray:
    """Uninitialized host memory that a CPU kernel can use in place."""
    padded = np.empty(size + 2 * HOST_ALIGNMENT, np.uint8)
    start = -padded.ctypes.data % HOST_ALIGNMENT
    return padded[start : start + size]


def type_name(value: object) -> str:
    return f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}".removeprefix("builtins.")
