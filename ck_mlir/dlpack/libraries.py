"""One adapter for each tensor library whose current stream we can join: torch and CuPy.

Their allocators are ordered by that stream, so memory that is dropped while a kernel is queued is not reused
before the kernel has run.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from ck_mlir.dlpack.capsule import export, view_of_capsule
from ck_mlir.dlpack.view import TensorView, type_name
from ck_mlir.dtypes import DType, as_dtype
from ck_mlir.errors import OperandError
from ck_mlir.signature import ALIGNMENT, slowest_first

element_type = functools.cache(as_dtype)


class Library(Protocol):
    plain_types: tuple[type, ...]  # its own tensor classes
    takes_any_strides: bool  # in `empty`

    def view(self, tensor: Any) -> TensorView: ...

    def layout(self, tensor: Any) -> Hashable:
        """Equal for two tensors only if every check would treat them alike. May raise RuntimeError."""

    def address(self, tensor: Any) -> int: ...

    def empty(self, example: Any, shape: Sequence[int], strides: Sequence[int], dtype: DType) -> Any:
        """An uninitialized tensor on the example's device."""

    def scratch(self, example: Any, size: int) -> Any:
        """A tensor of so many bytes, on the example's GPU."""

    def stream(self, ordinal: int) -> int:
        """The handle of this thread's current stream on that GPU."""

    def wait_for(self, tensors: Sequence[Any]) -> None:
        """Put the work that is queued for these tensors before later work on the default stream."""

    def mark_written(self, tensor: Any) -> None: ...


class _Torch:
    takes_any_strides = True

    def __init__(self, torch: Any) -> None:
        self._torch, self.plain_types = torch, (torch.Tensor, torch.nn.Parameter)
        self._forward_ad = torch.autograd.forward_ad
        self._device_name = functools.cache(device_of_torch)
        self._element = functools.cache(lambda dtype: getattr(torch, dtype.numpy.name))
        self.address = torch.Tensor.data_ptr
        self.mark_written = torch.autograd.graph.increment_version  # so autograd notices if it had saved the tensor
        # The public way builds a Stream object, which takes longer than a launch.
        raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        self.stream = raw or (lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream)

    def view(self, tensor: Any) -> TensorView:
        dtype, device = element_type(tensor.dtype), self._device_name(tensor.device)
        if tensor.requires_grad and self._torch.is_grad_enabled():
            raise OperandError(
                "a tensor requires grad, and this call would not record one. "
                "Pass tensor.detach(), or call under torch.no_grad()."
            )
        if self._forward_ad._current_level >= 0 and self._has_tangent(tensor):
            raise OperandError(
                "a tensor has a forward-mode tangent, and this call would drop it. "
                "Use ck_mlir.torch, or pass tensor.detach()."
            )
        if tensor.is_neg():  # the conjugate bit needs a complex type, which is refused above
            raise OperandError("a tensor's memory holds the negation of its values. Pass tensor.resolve_neg().")
        try:
            address, shape, strides = tensor.data_ptr(), tuple(tensor.shape), tensor.stride()
        except RuntimeError:
            address, shape, strides = 0, (), ()
        if not address and 0 not in shape:
            raise OperandError(
                f"a {type_name(tensor)} with layout {tensor.layout} has no strided memory. Pass a dense tensor."
            )
        return TensorView(address, shape, strides, dtype, device, False, tensor)

    def layout(self, tensor: Any) -> Hashable:
        address = tensor.data_ptr()
        is_unusable = not address or tensor.is_neg() or (tensor.requires_grad and self._torch.is_grad_enabled())
        if self._forward_ad._current_level >= 0:  # only then can there be a tangent, and asking takes long
            is_unusable = is_unusable or self._has_tangent(tensor)
        return tensor.dtype, tensor.shape, tensor.stride(), tensor.device, address % ALIGNMENT, is_unusable

    def empty(self, example: Any, shape: Sequence[int], strides: Sequence[int], dtype: DType) -> Any:
        return self._torch.empty_strided(shape, strides, dtype=self._element(dtype), device=example.device)

    def scratch(self, example: Any, size: int) -> Any:
        return example.new_empty(size, dtype=self._torch.uint8)

    def wait_for(self, tensors: Sequence[Any]) -> None:
        for ordinal in {tensor.get_device() for tensor in tensors} - {-1}:
            self._torch.cuda.current_stream(ordinal).synchronize()

    def _has_tangent(self, tensor: Any) -> bool:
        return self._forward_ad.unpack_dual(tensor).tangent is not None


def device_of_torch(device: Any) -> str:
    """Our name for one of torch's devices."""
    if device.type == "cpu":
        return "cpu"
    if device.type != "cuda":
        raise OperandError(f"a tensor is on {device}. Move it to the CPU, or to an AMD or NVIDIA GPU.")
    # torch's ROCm build calls AMD GPUs "cuda" too.
    return f"{'hip' if sys.modules['torch'].version.hip else 'cuda'}:{device.index}"


class _CuPy:
    takes_any_strides = False

    def __init__(self, cupy: Any) -> None:
        self._cupy, self.plain_types = cupy, (cupy.ndarray,)

    def view(self, tensor: Any) -> TensorView:
        return view_of_capsule(export(tensor))

    def layout(self, tensor: Any) -> Hashable:
        return tensor.dtype, tensor.shape, tensor.strides, tensor.data.device_id, tensor.data.ptr % ALIGNMENT

    def address(self, tensor: Any) -> int:
        return tensor.data.ptr

    def empty(self, example: Any, shape: Sequence[int], strides: Sequence[int], dtype: DType) -> Any:
        stored_shape, axes = in_memory_order(shape, strides)
        with example.device:
            return self._cupy.empty(stored_shape, dtype.numpy).transpose(axes)

    def scratch(self, example: Any, size: int) -> Any:
        with example.device:
            return self._cupy.empty(size, "uint8")

    def stream(self, ordinal: int) -> int:
        return self._cupy.cuda.get_current_stream(ordinal).ptr

    def wait_for(self, tensors: Sequence[Any]) -> None:
        for tensor in tensors:
            export(tensor)  # DLPack has the producer order its own stream before the default one

    def mark_written(self, tensor: Any) -> None:
        pass


def in_memory_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """For a library that takes no strides: a row-major shape, and the transposition that gives it this layout."""
    order = slowest_first(strides)
    return tuple(shape[axis] for axis in order), tuple(order.index(axis) for axis in range(len(shape)))


_adapter = functools.cache(lambda kind, module: kind(module))


def _find_owner(kind: type) -> Library | None:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and issubclass(kind, torch.Tensor):
        return _adapter(_Torch, torch)
    return _adapter(_CuPy, cupy) if cupy and issubclass(kind, cupy.ndarray) else None


def _find_library(kind: type) -> Library | None:
    """None for a subclass, which may keep its elements anywhere, and so must be checked on every call."""
    library = owner_of(kind)
    return library if library and kind in library.plain_types else None


owner_of: Callable[[type], Library | None] = functools.cache(_find_owner)
library_of: Callable[[type], Library | None] = functools.cache(_find_library)
