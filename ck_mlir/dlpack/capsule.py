"""Reading the capsules of the DLPack protocol."""

from __future__ import annotations

import contextlib
import ctypes
import math
from typing import Any

from ck_mlir import dtypes
from ck_mlir.dlpack.view import TensorView, type_name
from ck_mlir.errors import OperandError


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
_TYPES = {(dtype.dlpack_code, 8 * dtype.size, 1): dtype for dtype in dtypes.IN_TENSORS}
_TYPE_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}

# Our own prototypes: the attributes of `ctypes.pythonapi` are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def export(tensor: Any) -> object:
    if not hasattr(tensor, "__dlpack__"):
        raise OperandError(
            f"a {type_name(tensor)} is not a tensor. Pass a numpy array, or anything that supports DLPack."
        )
    try:
        with contextlib.suppress(TypeError):  # a producer from before DLPack 1.0
            return tensor.__dlpack__(max_version=(1, 1))
        return tensor.__dlpack__()
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise OperandError(f"a {type_name(tensor)} refused to share its memory: {error}") from error


def view_of_capsule(capsule: object) -> TensorView:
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
