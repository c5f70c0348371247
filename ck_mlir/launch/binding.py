"""Matching one call's tensors and scalars to a kernel's signature."""

from __future__ import annotations

import struct
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ck_mlir.arguments import is_real
from ck_mlir.dtypes import DType, f32, i32
from ck_mlir.errors import OperandError
from ck_mlir.ops.operands import check_distinct_elements
from ck_mlir.signature import Extent, Parameter, Role, Signature, TensorType
from ck_mlir.tracing import as_whole


@dataclass(frozen=True)
class Given:
    """What binding needs to know of a tensor."""

    type: TensorType
    is_on_host: bool


@dataclass(frozen=True)
class Binding:
    sizes: dict[str, int]
    layouts: tuple[TensorType, ...]  # of each tensor, as the kernel will see it


def bind(signature: Signature, tensors: Sequence[Given | None]) -> Binding:
    """None stands for an output that is yet to be made. Host tensors may be given another layout."""
    sizes: dict[str, int] = {}
    pairs = list(zip(signature.tensors, tensors, strict=True))
    for parameter, given in pairs:
        if given:
            _bind_shape(parameter, given.type, sizes)
        elif parameter.role is Role.ACCUMULATE:
            raise OperandError("this kernel adds into out=, which is missing. Pass the tensor to add into.")
    sizes = signature.completed(sizes)
    _check_promises(signature, sizes)
    layouts = tuple(_bind_layout(signature, parameter, given, sizes) for parameter, given in pairs)
    _check_promises(signature, sizes)
    return Binding(sizes, layouts)


def _check_promises(signature: Signature, sizes: Mapping[str, int]) -> None:
    for promise in signature.promises:
        if sizes.keys() >= {promise.name, *promise.factors} and (wanted := promise.breach(sizes)):
            raise OperandError(
                f"the run-time size {promise.name} is {sizes[promise.name]}, and for this kernel it must be {wanted}. "
                "Compile an op that is like these arguments."
            )


def scalar_bits(parameter: Parameter, value: Any) -> int:
    if type(value) is float and parameter.type is f32 and abs(value) < 1e38:  # the usual case, without numpy's delay
        return int.from_bytes(struct.pack("<f", value), "little", signed=True)
    if not is_real(value):
        raise OperandError(f"{parameter.name} must be a real number, not a {type(value).__name__}.")
    dtype: DType = parameter.dtype
    if dtype.is_float and isinstance(value, int) and abs(value) > sys.float_info.max:
        raise OperandError(f"{parameter.name} has {value.bit_length()} bits, too large for {dtype}. Pass math.inf.")
    if not dtype.is_float:
        value = as_whole(value, dtype if dtype.bits >= 32 else i32, parameter.name)
    with np.errstate(over="ignore"):
        number = np.array(value).astype(dtype.numpy)
    return int(number.view(f"i{dtype.size}"))


def _agrees(expected: Extent, actual: int, sizes: dict[str, int]) -> bool:
    return actual == (sizes.setdefault(expected, actual) if isinstance(expected, str) else expected)


def _bind_shape(parameter: Parameter, given: TensorType, sizes: dict[str, int]) -> None:
    expected, shape = parameter.tensor, given.shape_at({})
    same_rank = len(shape) == len(expected.shape)
    if given.dtype is expected.dtype and same_rank and all(map(_agrees, expected.shape, shape, [sizes] * len(shape))):
        return
    known = ", ".join(f"{name}={sizes[name]}" for name in expected.shape if isinstance(name, str) and name in sizes)
    raise OperandError(
        f"{parameter.name} is {given}, but the kernel was compiled for {expected}{f' with {known}' * bool(known)}. "
        "Compile an op that is like these arguments, or leave sizes to run time with dynamic=."
    )


def _bind_layout(signature: Signature, parameter: Parameter, given: Given | None, sizes: dict[str, int]) -> TensorType:
    expected = parameter.tensor
    if unknown := [name for name in expected.shape if isinstance(name, str) and name not in sizes]:
        raise OperandError(f"no input gives the size {unknown[0]} of {parameter.name}. Pass out=.")
    shape = expected.shape_at(sizes)
    if given:
        if parameter.role is not Role.INPUT:
            check_distinct_elements(shape, given.type.strides_at({}))
        trial = dict(sizes)
        axes = zip(expected.strides, given.type.strides_at({}), shape, strict=True)
        same_strides = all(size == 1 or _agrees(want, have, trial) for want, have, size in axes)
        fits = 0 not in shape and same_strides and _agrees(expected.offset, int(given.type.offset), trial)
        is_better_packed = given.is_on_host and any(
            trial.get(x.name, 0) % (x.multiple or 1) for x in signature.promises
        )
        if fits and not is_better_packed:
            sizes.update({x: 0 for x in expected.strides if isinstance(x, str)} | trial)
            return given.type
        if not given.is_on_host and 0 not in shape:
            raise OperandError(
                f"{parameter.name} has strides {given.type.strides} and lies {given.type.offset} elements past an "
                f"aligned address, but the kernel was compiled for strides {expected.strides} and offset "
                f"{expected.offset}. Compile an op that is like this tensor, or copy it into that layout."
            )
    layout = _fresh_layout(signature, expected, shape, sizes)
    try:
        check_distinct_elements(shape, layout.strides_at({}))
    except OperandError:
        raise OperandError(
            f"the kernel was compiled for a {parameter.name} whose elements share memory (strides "
            f"{expected.strides}), and this one's do not. Compile an op that is like it."
        ) from None
    return layout


def _fresh_layout(
    signature: Signature, expected: TensorType, shape: tuple[int, ...], sizes: dict[str, int]
) -> TensorType:
    """Give the strides that are still open the smallest values that keep the axes apart, last axis first."""
    fixed = [(sizes.get(x, 0) if isinstance(x, str) else x) * n for x, n in zip(expected.strides, shape, strict=True)]
    stride = max([1, *fixed])
    for name, size in reversed(list(zip(expected.strides, shape, strict=True))):
        if isinstance(name, str) and name not in sizes:
            sizes[name] = stride + -stride % (signature.promise(name).multiple or 1)
            stride = sizes[name] * max(size, 1)
    offset = sizes.setdefault(expected.offset, 0) if isinstance(expected.offset, str) else expected.offset
    return TensorType(expected.dtype, shape, expected.strides_at(sizes), offset)
