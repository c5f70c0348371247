"""Where a tensor's elements are, whichever library made it, and new tensors of the same kind.

numpy arrays and torch tensors are read directly, which is faster than DLPack and covers numpy's bf16 and fp8.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from ck_mlir import dtypes
from ck_mlir.dtypes import DType
from ck_mlir.errors import OperandError
from ck_mlir.signature import span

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


def view_of(tensor: Any) -> TensorView:
    """Describe a numpy array, or anything with `__dlpack__`, without copying it."""
    if isinstance(tensor, np.ndarray):
        view = _view_of_numpy(tensor)
    elif _is_torch(tensor):
        view = _view_of_torch(tensor)
    else:
        view = _view_of_capsule(_export(tensor))
    if view.address % view.dtype.size and 0 not in view.shape:
        raise OperandError(
            f"a {view.dtype} tensor at {view.address:#x} is not aligned to its {view.dtype.size}-byte "
            "elements. Pass a copy."
        )
    return view


def empty_like(example: Any, shape: Sequence[int], strides: Sequence[int], dtype: DType) -> Any:
    """An uninitialized tensor of `example`'s library, on its device. No stride may be negative."""
    if isinstance(example, np.ndarray):
        memory = aligned_bytes(span(shape, strides) * dtype.size)
        return np.ndarray(shape, dtype.numpy, memory, strides=[s * dtype.size for s in strides])
    if _is_torch(example):
        torch = sys.modules["torch"]
        element = getattr(torch, dtype.numpy.name)
        return torch.empty_strided(shape, strides, dtype=element, device=example.device)
    refusal = (
        f"cannot make a writable {_type_name(example)} of {dtype} with shape {tuple(shape)} and "
        f"strides {tuple(strides)}. Pass out=."
    )
    try:
        tensor = _empty_from_namespace(example, shape, strides, dtype)
        view = view_of(tensor)
    except (AttributeError, TypeError, ValueError, OperandError) as error:
        raise OperandError(refusal) from error
    # A library is free to choose another layout, or a narrower type.
    laid_out = 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, strides, view.strides, strict=True))
    if view.read_only or view.dtype is not dtype or not laid_out:
        raise OperandError(refusal)
    return tensor


def wait_for_producer(*tensors: Any) -> None:
    """Put the work that is queued for these tensors before the next kernel.

    Afterwards that work is done, or the GPU's default stream waits for it. The runtime waits for that stream.
    """
    torch_gpus = set()
    for tensor in tensors:
        if _is_torch(tensor):
            torch_gpus.add(tensor.get_device())
        elif not isinstance(tensor, np.ndarray | TensorView):
            _export(tensor)  # DLPack has the producer order its own stream before the default one
    for ordinal in torch_gpus - {-1}:
        sys.modules["torch"].cuda.current_stream(ordinal).synchronize()


def aligned_bytes(size: int) -> np.ndarray:
    """Uninitialized host memory that a CPU kernel can use in place."""
    padded = np.empty(size + 2 * HOST_ALIGNMENT, np.uint8)
    start = -padded.ctypes.data % HOST_ALIGNMENT
    return padded[start : start + size]


def _view_of_numpy(array: np.ndarray) -> TensorView:
    if not array.dtype.isnative:
        raise OperandError(
            f"an array of {array.dtype.str} is not in this machine's byte order. "
            "Convert it with x.astype(x.dtype.newbyteorder('='))."
        )
    dtype, size = _element_type(array.dtype), array.itemsize
    strides = []
    for length, stride in zip(array.shape, array.strides, strict=True):
        if stride % size and length > 1:
            raise OperandError(f"the byte strides {array.strides} are not whole {dtype} elements. Pass a copy.")
        strides.append(stride // size)
    return TensorView(array.ctypes.data, array.shape, tuple(strides), dtype, "cpu", not array.flags.writeable, array)


def _is_torch(tensor: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)


def _view_of_torch(tensor: Any) -> TensorView:
    torch = sys.modules["torch"]
    dtype, device = _element_type(tensor.dtype), _torch_device(tensor.device)
    if tensor.requires_grad and torch.is_grad_enabled():
        raise OperandError(
            "a tensor requires grad, and this call would not record one. "
            "Pass tensor.detach(), or call under torch.no_grad()."
        )
    if tensor.is_neg():  # the conjugate bit needs a complex type, which is refused above
        raise OperandError("a tensor's memory holds the negation of its values. Pass tensor.resolve_neg().")
    try:
        address, shape, strides = tensor.data_ptr(), tuple(tensor.shape), tensor.stride()
    except RuntimeError:
        address, shape, strides = 0, (), ()
    if not address and 0 not in shape:
        raise OperandError(
            f"a {_type_name(tensor)} with layout {tensor.layout} has no strided memory. Pass a dense tensor."
        )
    return TensorView(address, shape, strides, dtype, device, False, tensor)


_element_type = functools.cache(dtypes.as_dtype)


@functools.cache
def _torch_device(device: Any) -> str:
    if device.type == "cpu":
        return "cpu"
    if device.type != "cuda":
        raise OperandError(f"a tensor is on {device}. Move it to the CPU, or to an AMD or NVIDIA GPU.")
    # torch's ROCm build calls AMD GPUs "cuda" too.
    return f"{'hip' if sys.modules['torch'].version.hip else 'cuda'}:{device.index}"


def _empty_from_namespace(example: Any, shape: Sequence[int], strides: Sequence[int], dtype: DType) -> Any:
    """The array API has no strides, but every dense layout is a permutation of the row-major one."""
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    stored_shape = tuple(shape[axis] for axis in order)
    axes = tuple(order.index(axis) for axis in range(len(shape)))
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(example, cupy.ndarray):
        with example.device:
            return cupy.empty(stored_shape, dtype.numpy).transpose(axes)
    namespace = example.__array_namespace__()
    element = getattr(namespace, dtype.numpy.name, dtype.numpy)
    return namespace.permute_dims(namespace.empty(stored_shape, dtype=element, device=example.device), axes)


def _type_name(value: object) -> str:
    return f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}".removeprefix("builtins.")


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class DLManagedTensor(ctypes.Structure):
    _fields_ = (("tensor", DLTensor), ("context", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


class DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


_READ_ONLY, _IS_COPY = 1, 2
# Pinned host memory (3, 11) is the CPU's; managed memory (13) is its GPU's.
_DEVICES = {1: "cpu", 2: "cuda:{}", 3: "cpu", 10: "hip:{}", 11: "cpu", 13: "cuda:{}"}
_TYPES = {(dtype.dlpack_code, 8 * dtype.size, 1): dtype for dtype in dtypes.ALL}
_TYPE_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}

# Our own prototypes: the attributes of `ctypes.pythonapi` are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _export(tensor: Any) -> object:
    if not hasattr(tensor, "__dlpack__"):
        raise OperandError(
            f"a {_type_name(tensor)} is not a tensor. Pass a numpy array, or anything that supports DLPack."
        )
    try:
        with contextlib.suppress(TypeError):  # a producer from before DLPack 1.0
            return tensor.__dlpack__(max_version=(1, 1))
        return tensor.__dlpack__()
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise OperandError(f"a {_type_name(tensor)} refused to share its memory: {error}") from error


def _view_of_capsule(capsule: object) -> TensorView:
    """The capsule is left unconsumed as the view's owner, so its destructor releases the tensor."""
    name = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        tensor, read_only = DLTensor.from_address(pointer), False
    elif name == b"dltensor_versioned" and (managed := DLManagedTensorVersioned.from_address(pointer)).major == 1:
        tensor, read_only = managed.tensor, bool(managed.flags & (_READ_ONLY | _IS_COPY))
    else:
        raise OperandError(f"the capsule {name!r} is not an unused one of DLPack 0.x or 1.x.")

    dtype = _TYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        family = _TYPE_FAMILIES.get(tensor.code, f"DLPack code {tensor.code}, width ")
        lanes = f"x{tensor.lanes}" if tensor.lanes != 1 else ""
        supported = ", ".join(known.numpy.name for known in dtypes.ALL)
        raise OperandError(f"the element type {family}{tensor.bits}{lanes} is not supported. Use one of {supported}.")
    if tensor.device_type not in _DEVICES:
        raise OperandError(
            f"a tensor is on DLPack's device type {tensor.device_type}. Move it to the CPU, or to an AMD or NVIDIA GPU."
        )
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.strides:
        strides = tuple(tensor.strides[: tensor.ndim])
    else:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    device = _DEVICES[tensor.device_type].format(tensor.device_id)
    return TensorView(tensor.data + tensor.byte_offset, shape, strides, dtype, device, read_only, capsule)
