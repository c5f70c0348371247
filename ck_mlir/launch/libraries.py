"""The tensor libraries whose current stream we can join, with the quickest way to ask each about a tensor.

Their allocators are ordered by that stream, so memory that is dropped while a kernel is queued is not reused
before the kernel has run.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any, Protocol

from ck_mlir.signature import ALIGNMENT


class Library(Protocol):
    def layout(self, tensor: Any) -> Hashable:
        """Equal for two tensors only if every check would treat them alike. May raise RuntimeError."""

    def address(self, tensor: Any) -> int: ...

    def stream(self, ordinal: int) -> int:
        """The handle of this thread's current stream on that GPU."""

    def scratch(self, example: Any, size: int) -> Any:
        """A tensor of so many bytes, on the example's GPU."""

    def mark_written(self, tensor: Any) -> None: ...


class _Torch:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self.address = torch.Tensor.data_ptr
        self.mark_written = torch.autograd.graph.increment_version  # so autograd notices if it had saved the tensor
        # The public way builds a Stream object, which takes longer than a launch.
        raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        self.stream = raw or (lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream)

    def layout(self, tensor: Any) -> Hashable:
        address = tensor.data_ptr()
        is_unusable = not address or tensor.is_neg() or (tensor.requires_grad and self._torch.is_grad_enabled())
        return tensor.dtype, tensor.shape, tensor.stride(), tensor.device, address % ALIGNMENT, is_unusable

    def scratch(self, example: Any, size: int) -> Any:
        return example.new_empty(size, dtype=self._torch.uint8)


class _CuPy:
    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def layout(self, tensor: Any) -> Hashable:
        return tensor.dtype, tensor.shape, tensor.strides, tensor.data.device_id, tensor.data.ptr % ALIGNMENT

    def address(self, tensor: Any) -> int:
        return tensor.data.ptr

    def stream(self, ordinal: int) -> int:
        return self._cupy.cuda.get_current_stream(ordinal).ptr

    def scratch(self, example: Any, size: int) -> Any:
        with example.device:
            return self._cupy.empty(size, "uint8")

    def mark_written(self, tensor: Any) -> None:
        pass


_adapter = functools.cache(lambda kind, module: kind(module))


def _find_library(kind: type) -> Library | None:
    """None for a subclass too, which may keep its elements anywhere."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and kind in (torch.Tensor, torch.nn.Parameter):
        return _adapter(_Torch, torch)
    return _adapter(_CuPy, cupy) if cupy and kind is cupy.ndarray else None


library_of: Callable[[type], Library | None] = functools.cache(_find_library)
