"""The kinds of value that CK's template parameters take, and CK's usual spellings of them."""

from __future__ import annotations

import numbers
import re
from collections.abc import Callable
from typing import Any

from ck_mlir import dtypes
from ck_mlir.dtypes import DType
from ck_mlir.targets import Target

# A kind returns the value in its one spelling, or raises a ValueError that says what it takes.
Kind = Callable[[Any], Any]

_LARGEST = 65536
_MOST_D_TENSORS = 8
_ELEMENT_TYPES = {  # each with its other spellings
    "F16": (dtypes.f16, ("half_t", "FP16", "_Float16")),
    "BF16": (dtypes.bf16, ("bhalf_t",)),
    "F32": (dtypes.f32, ("float", "FP32")),
    "F64": (dtypes.f64, ("double", "FP64")),
    "I8": (dtypes.i8, ("int8_t", "INT8")),
    "I32": (dtypes.i32, ("int32_t", "int", "INT32")),
    "F8": (dtypes.fp8_fnuz, ("f8_t", "FP8")),
    "BF8": (dtypes.bf8_fnuz, ("bf8_t",)),
}
_OCP = {"F8": dtypes.fp8_ocp, "BF8": dtypes.bf8_ocp}


def dtype_of(name: str, target: Target) -> DType:
    """CK's 8-bit floats are in the format that the chip multiplies."""
    return _OCP[name] if _OCP.get(name) in target.fp8 else _ELEMENT_TYPES[name][0]


def integer(least: int, most: int = _LARGEST) -> Kind:
    def read(value: Any) -> int:
        if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
            raise ValueError(f"an integer from {least} to {most}")
        return int(value)

    return read


def sequence(length: int, least: int) -> Kind:
    def read(value: Any) -> tuple[int, ...]:
        if not isinstance(value, tuple) or len(value) != length:
            raise ValueError(f"a sequence of {length} integers")
        try:
            return tuple(map(integer(least), value))
        except ValueError as error:
            raise ValueError(f"a sequence in which each entry is {error}") from None

    return read


def choice(*names: str, **synonyms: str) -> Kind:
    spellings = {spelling.lower(): name for spelling, name in ({x: x for x in names} | synonyms).items()}

    def read(value: Any) -> str:
        if not isinstance(value, str) or value.lower() not in spellings:
            raise ValueError(f"one of {', '.join(names)}")
        return spellings[value.lower()]

    return read


def tuple_of(kind: Kind) -> Kind:
    def read(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str) and value.endswith("_Tuple"):  # CK's aliases, such as F16_F16_Tuple
            value = tuple(name for name in value.split("_")[:-1] if name != "Empty")
        if not isinstance(value, tuple) or len(value) > _MOST_D_TENSORS:
            raise ValueError(f"a tuple with an entry for each D tensor, up to {_MOST_D_TENSORS}")
        try:
            return tuple(map(kind, value))
        except ValueError as error:
            raise ValueError(f"a tuple in which each entry is {error}") from None

    return read


def functor(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("the name of an element-wise operation, such as PassThrough")
    return value


def layout(value: Any) -> str:
    """Row or Col, or a convolution tensor's axes, slowest first. CK's strided layouts count as packed."""
    name = value.replace("_", "") if isinstance(value, str) else ""
    name = {"RowMajor": "Row", "ColumnMajor": "Col"}.get(name, name)
    if not re.fullmatch("Row|Col|[GNKCDHWZYX]{2,6}", name):
        raise ValueError("Row, Col, or a convolution's layout such as NHWGC")
    return name


_PADDINGS = ("Default", *(f"{axes}Padding" for axes in ("M", "N", "K", "MN", "MK", "NK", "MNK")))

COUNT = integer(1)
ELEMENT_TYPE = choice(*_ELEMENT_TYPES, **{x: name for name, (_, others) in _ELEMENT_TYPES.items() for x in others})
GEMM_SPECIALIZATION = choice(*_PADDINGS, **{f"Gemm{name}": name for name in _PADDINGS})
CONV_SPECIALIZATION = choice(
    "Default",
    "Filter1x1Pad0",
    "Filter1x1Stride1Pad0",
    "Filter3x3",
    "OddC",
    ConvFwdDefault="Default",
    ConvFwd1x1P0="Filter1x1Pad0",
    ConvFwd1x1S1P0="Filter1x1Stride1Pad0",
    ConvFwd3x3="Filter3x3",
    ConvFwdOddC="OddC",
)
