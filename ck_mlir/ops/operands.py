"""From the tensors and scalars that a user passes to their types."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ck_mlir import dlpack
from ck_mlir.arguments import refuse
from ck_mlir.dtypes import CK_TYPES, DType, as_dtype, check_among, f32, f64, i32
from ck_mlir.errors import OperandError
from ck_mlir.signature import ALIGNMENT, MAX_EXTENT, TensorType, packed_strides, span
from ck_mlir.tracing import Function, trace

Tensor = np.ndarray | dlpack.TensorView  # on the host, or on a GPU

# A host array that spans more than this many times its own size, and 1 MiB, is packed for the trip.
_SPARSEST = 16


class Composite:
    """An operand that is made of several of the kernel's arguments, in a way that `settings` says."""

    @property
    def arguments(self) -> tuple[Any, ...]:
        raise NotImplementedError

    @property
    def settings(self) -> Hashable:
        raise NotImplementedError


@dataclass(frozen=True)
class Elementwise:
    """What `ck.elementwise` returns."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    dtype: DType | None


def elementwise(function: Callable[..., Any], *arguments: Any, dtype: Any = None) -> Elementwise:
    """`function(*arguments)` as the A or B operand of an op, computed while the tiles are loaded.

    The first argument is a tensor; others broadcast to it, or are scalars. The value is rounded to
    `dtype`, by default the first argument's, before it is multiplied.
    """
    if function is not None and not callable(function):
        refuse(function, "function", "a function of the elements")
    return Elementwise(function, arguments, None if dtype is None else as_dtype(dtype))


_SEVERAL = (Elementwise, Composite)


def flatten(arguments: Iterable[Any]) -> list[Any]:
    """The tensors and scalars that a kernel is passed."""
    return [x for item in arguments for x in (item.arguments if isinstance(item, _SEVERAL) else (item,))]


@dataclass(frozen=True)
class Operand:
    """A or B: a tensor, or a function of several that is rounded to `dtype`."""

    inputs: tuple[TensorType | DType, ...]
    dtype: DType
    function: Function | None = None

    @property
    def tensor(self) -> TensorType:
        """The input that gives the operand its shape."""
        assert isinstance(self.inputs[0], TensorType)
        return self.inputs[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape_at({})


def is_scalar(value: Any) -> bool:
    return isinstance(value, int | float | np.generic)


def as_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, np.ma.MaskedArray):
        raise OperandError(f"{name} is a masked array, and kernels cannot see masks. Pass {name}.filled(...).")
    if isinstance(value, np.ndarray | dlpack.TensorView):
        return value
    if hasattr(value, "__dlpack__"):
        view = dlpack.view_of(value)
        return view.as_numpy() if view.device == "cpu" else view
    if isinstance(value, list | tuple):
        try:
            return np.asarray(value)
        except ValueError as error:
            is_pair = isinstance(value, tuple) and len(value) == 2
            remedy = " Pass data and scales as ck.scaled(data, scales, block)." * is_pair
            raise OperandError(f"{name} is not a tensor: {error}{remedy}") from None
    raise OperandError(f"{name} must be a numpy array or a tensor with DLPack, not a {type(value).__name__}.")


def tensor_type(value: Any, name: str) -> TensorType:
    if isinstance(value, TensorType):
        return value
    tensor = as_tensor(value, name)
    try:
        dtype = as_dtype(tensor.dtype)
    except OperandError as error:
        raise OperandError(f"{name}: {error}") from None
    shape = tuple(tensor.shape)
    check_extents(shape, name)
    if isinstance(tensor, np.ndarray):
        return TensorType(dtype, shape, _host_strides(tensor))
    if any(stride < 0 and size > 1 for size, stride in zip(shape, tensor.strides, strict=True)):
        raise OperandError(f"{name} has negative strides {tensor.strides} on a GPU. Pass a contiguous copy.")
    offset, misaligned = divmod(tensor.address % ALIGNMENT, dtype.size)
    if misaligned:
        raise OperandError(f"{name}'s address is not a multiple of its element size. Pass a copy.")
    return TensorType(dtype, shape, tuple(tensor.strides), offset)


def check_extents(shape: Sequence[int], name: str) -> None:
    if max(shape, default=0) > MAX_EXTENT:
        raise OperandError(f"{name} has shape {tuple(shape)}; the limit is {MAX_EXTENT} per axis. Split the call.")


def _host_strides(array: np.ndarray) -> tuple[int, ...]:
    """The array's own strides where a kernel can use them. Others are packed on the way to the device."""
    strides = tuple(stride // array.itemsize for stride in array.strides)
    usable = array.size and all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if usable and span(array.shape, strides) <= max(_SPARSEST * array.size, 2**20):
        return strides
    return packed_strides(array.shape)


def argument_type(value: Any, name: str, accumulator: DType) -> TensorType | DType:
    """Scalars take the accumulator's type, so that 1 and 0.5 share a kernel."""
    if not is_scalar(value):
        return tensor_type(value, name)
    return accumulator if accumulator.is_float or isinstance(value, int | np.integer | np.bool_) else f32


def element_type(argument: TensorType | DType) -> DType:
    return argument.dtype if isinstance(argument, TensorType) else argument


def describe_operand(value: Any, name: str) -> Operand:
    if isinstance(value, Composite):
        raise OperandError(f"{name} is quantised, which only the A and B of a GEMM may be. Use ck.elementwise.")
    if not isinstance(value, Elementwise):
        tensor = tensor_type(value, name)
        check_among(tensor.dtype, CK_TYPES, name)
        return Operand((tensor,), tensor.dtype)
    if not value.arguments:
        raise OperandError(f"ck.elementwise for {name} needs at least one tensor.")
    first = tensor_type(value.arguments[0], name)
    dtype = value.dtype or first.dtype
    check_among(dtype, CK_TYPES, name)
    working = f64 if f64 in (dtype, first.dtype) else f32 if dtype.is_float else i32
    others = [argument_type(x, f"{name}{i}", working) for i, x in enumerate(value.arguments[1:], 1)]
    for i, other in enumerate(others, 1):
        check_broadcast(other, first.shape_at({}), f"{name}{i}", f"{name}'s")
    inputs = (first, *others)
    function = trace(value.function, list(map(element_type, inputs)), working, f"function on {name}")
    return Operand(inputs, dtype, function)


def check_broadcast(argument: TensorType | DType, shape: Sequence[int], name: str, whose: str) -> None:
    if isinstance(argument, TensorType):
        pairs = zip(reversed(argument.shape), reversed(shape), strict=False)
        if len(argument.shape) > len(shape) or any(size not in (1, full) for size, full in pairs):
            raise OperandError(
                f"{name} has shape {argument.shape}, which does not broadcast to {whose} {tuple(shape)}. "
                "Counted from the last, each axis must match or be 1."
            )


def output_type(
    out: Any, out_dtype: Any, default: DType, shape: Sequence[int], order: Sequence[int] | None = None
) -> TensorType:
    dtype = default if out_dtype is None else as_dtype(out_dtype)
    if out is None:
        check_extents(shape, "the result")
        return TensorType(dtype, tuple(shape), packed_strides(shape, order))
    given = tensor_type(out, "out")
    if given.shape != tuple(shape):
        raise OperandError(f"out has shape {given.shape}, but the result has shape {tuple(shape)}.")
    if out_dtype is not None and given.dtype is not dtype:
        raise OperandError(f"out is {given.dtype}, but out_dtype is {dtype}. Leave out_dtype out.")
    check_distinct_elements(shape, given.strides_at({}))
    return given


def check_distinct_elements(shape: Sequence[int], strides: Sequence[int]) -> None:
    reach = 0
    for stride, size in sorted(zip(strides, shape, strict=True)) if math.prod(shape) else ():
        if size > 1 and stride <= reach:
            raise OperandError(
                f"out has shape {tuple(shape)} and strides {tuple(strides)}, so its elements may share memory. "
                "Pass a tensor that is not broadcast or overlapped."
            )
        reach += (size - 1) * stride
