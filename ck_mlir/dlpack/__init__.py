"""Tensors of numpy, torch, CuPy and any other library with DLPack."""

from ck_mlir.dlpack.capsule import DLManagedTensor
from ck_mlir.dlpack.libraries import Library, device_of_torch, library_of
from ck_mlir.dlpack.tensors import empty_like, view_of, wait_for_producer
from ck_mlir.dlpack.view import HOST_ALIGNMENT, TensorView, aligned_bytes

__all__ = [
    "HOST_ALIGNMENT",
    "DLManagedTensor",
    "Library",
    "TensorView",
    "aligned_bytes",
    "device_of_torch",
    "empty_like",
    "library_of",
    "view_of",
    "wait_for_producer",
]
