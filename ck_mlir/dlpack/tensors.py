"""Reading and making the tensors of any library.

numpy arrays and torch tensors are read directly, which is faster than DLPack and covers numpy's bf16 and fp8.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ck_mlir.dlpack.capsule import export, view_of_capsule
from ck_mlir.dlpack.libraries import element_type, in_memory_order, owner_of
from ck_mlir.dlpack.view import TensorView, aligned_bytes, type_name
from ck_mlir.dtypes import DType
from ck_mlir.errors import OperandError
from ck_mlir.signature import span


def view_of(tensor: Any) -> TensorView:
    """Describe a numpy array, or anything with `__dlpack__`, without copying it."""
    if isinstance(tensor, np.ndarray):
        return _view_of_numpy(tensor)
    return library.view(tensor) if (library := owner_of(type(tensor))) else view_of_capsule(export(tensor))


def empty_like(example: Any, shape: Sequence[int], strides: Sequence[int], dtype: DType) -> Any:
    """An uninitialized tensor of `example`'s library, on its device. No stride may be negative."""
    if isinstance(example, np.ndarray):
        memory = aligned_bytes(span(shape, strides) * dtype.size)
        return np.ndarray(shape, dtype.numpy, memory, strides=[s * dtype.size for s in strides])
    library = owner_of(type(example))
    if library and library.takes_any_strides:
        return library.empty(example, shape, strides, dtype)
    refusal = (
        f"cannot make a writable {type_name(example)} of {dtype} with shape {tuple(shape)} and "
        f"strides {tuple(strides)}. Pass out=."
    )
    try:
        tensor = (library.empty if library else _empty_from_namespace)(example, shape, strides, dtype)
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
    by_library: dict[Any, list[Any]] = {}
    for tensor in tensors:
        if library := owner_of(type(tensor)):
            by_library.setdefault(library, []).append(tensor)
        elif not isinstance(tensor, np.ndarray | TensorView):
            export(tensor)  # DLPack has the producer order its own stream before the default one
    for library, own in by_library.items():
        library.wait_for(own)


def _view_of_numpy(array: np.ndarray) -> TensorView:
    if not array.dtype.isnative:
        raise OperandError(
            f"an array of {array.dtype.str} is not in this machine's byte order. "
            "Convert it with x.astype(x.dtype.newbyteorder('='))."
        )
    dtype, size = element_type(array.dtype), array.itemsize
    strides = []
    for length, stride in zip(array.shape, array.strides, strict=True):
        if stride % size and length > 1:
            raise OperandError(f"the byte strides {array.strides} are not whole {dtype} elements. Pass a copy.")
        strides.append(stride // size)
    return TensorView(array.ctypes.data, array.shape, tuple(strides), dtype, "cpu", not array.flags.writeable, array)


def _empty_from_namespace(example: Any, shape: Sequence[int], strides: Sequence[int], dtype: DType) -> Any:
    stored_shape, axes = in_memory_order(shape, strides)
    namespace = example.__array_namespace__()
    element = getattr(namespace, dtype.numpy.name, dtype.numpy)
    return namespace.permute_dims(namespace.empty(stored_shape, dtype=element, device=example.device), axes)
