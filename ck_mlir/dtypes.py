"""The element types, with their names in numpy, MLIR and DLPack."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from ck_mlir.errors import OperandError


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    numpy: np.dtype[Any]
    dlpack_code: int
    bits: int  # of one element in memory

    @property
    def size(self) -> int:
        return self.bits // 8

    @property
    def is_float(self) -> bool:
        return self.numpy.kind not in "iub"

    @property
    def is_unsigned(self) -> bool:
        """True of bool too, which is a byte that holds 0 or 1."""
        return self.numpy.kind in "ub"

    @property
    def is_fp8(self) -> bool:
        return self.is_float and self.bits == 8 and self is not e8m0

    @property
    def mlir_name(self) -> str:
        """MLIR's integers have no sign. The ops on a value say how they read it."""
        return self.name if self.is_float else f"i{self.bits}"

    @property
    def limits(self) -> tuple[int, int]:
        """An integer type's least and greatest value."""
        if self is boolean:
            return 0, 1
        info = np.iinfo(self.numpy)
        return int(info.min), int(info.max)

    @property
    def largest(self) -> float:
        """A float type's greatest finite value."""
        return float(ml_dtypes.finfo(self.numpy).max)

    def holds(self, other: DType) -> bool:
        """Whether every value of `other` is exactly a value of this type."""
        if self is other:
            return True
        if self.is_float != other.is_float:
            return False
        if not self.is_float:
            return self.limits[0] <= other.limits[0] and other.limits[1] <= self.limits[1]
        wide, narrow = ml_dtypes.finfo(self.numpy), ml_dtypes.finfo(other.numpy)
        is_wider = self.bits > other.bits and self is not e8m0
        return is_wider and wide.nmant >= narrow.nmant and self.largest >= other.largest

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)


f16 = DType("f16", np.dtype(np.float16), 2, 16)
bf16 = DType("bf16", np.dtype(ml_dtypes.bfloat16), 4, 16)
f32 = DType("f32", np.dtype(np.float32), 2, 32)
f64 = DType("f64", np.dtype(np.float64), 2, 64)
fp8_fnuz = DType("f8E4M3FNUZ", np.dtype(ml_dtypes.float8_e4m3fnuz), 11, 8)
bf8_fnuz = DType("f8E5M2FNUZ", np.dtype(ml_dtypes.float8_e5m2fnuz), 13, 8)
fp8_ocp = DType("f8E4M3FN", np.dtype(ml_dtypes.float8_e4m3fn), 10, 8)
bf8_ocp = DType("f8E5M2", np.dtype(ml_dtypes.float8_e5m2), 12, 8)
e8m0 = DType("f8E8M0FNU", np.dtype(ml_dtypes.float8_e8m0fnu), 14, 8)  # an MX scale: 2 ** (byte - 127), or NaN at 255
fp4 = DType("f4E2M1FN", np.dtype(ml_dtypes.float4_e2m1fn), 17, 4)  # only ever packed into a tensor of integers
i8, i16, i32, i64 = (DType(f"i{bits}", np.dtype(f"int{bits}"), 0, bits) for bits in (8, 16, 32, 64))
u8, u16, u32, u64 = (DType(f"u{bits}", np.dtype(f"uint{bits}"), 1, bits) for bits in (8, 16, 32, 64))
boolean = DType("bool", np.dtype(np.bool_), 6, 8)

# The types of CK's tensors, which are all that products, attention and permute take.
CK_TYPES = (f16, bf16, f32, f64, i8, i32, fp8_fnuz, bf8_fnuz, fp8_ocp, bf8_ocp)
ALL = (*CK_TYPES, i16, i64, u8, u16, u32, u64, boolean)
IN_TENSORS = (*ALL, e8m0)
_BY_NAME = {name: dtype for dtype in IN_TENSORS for name in (dtype.name, dtype.numpy.name)} | {fp4.name: fp4}
_BY_NUMPY = {dtype.numpy: dtype for dtype in IN_TENSORS}


def as_dtype(value: object) -> DType:
    """The type that a numpy or torch dtype, or its name in numpy or MLIR, stands for."""
    if isinstance(value, DType):
        return value
    if isinstance(value, np.dtype) and value in _BY_NUMPY:
        return _BY_NUMPY[value]
    name = np.dtype(value).name if isinstance(value, type | np.dtype) else str(value).removeprefix("torch.")
    if name in ("int4", "uint4", fp4.numpy.name):
        raise OperandError(f"a tensor cannot hold {name}. Pack the numbers into integers, and pass ck.packed of those.")
    if name not in _BY_NAME:
        raise OperandError(_refusal(name, ALL))
    return _BY_NAME[name]


def check_among(dtype: DType, supported: Sequence[DType], what: str) -> None:
    if dtype not in supported:
        raise OperandError(f"{what}: {_refusal(dtype.numpy.name, supported)}")


def _refusal(name: str, supported: Sequence[DType]) -> str:
    return f"the element type {name} is not supported. Use one of {', '.join(x.numpy.name for x in supported)}."


def accumulator_for(a: DType, b: DType) -> DType:
    """The type in which products of `a` and `b` are summed."""
    if a is i8 and b is i8:
        return i32
    if not (a.is_float and b.is_float):
        raise OperandError(
            f"cannot multiply {a} by {b}: both must be floating point, or both i8. "
            "Convert on the way in with ck.elementwise(lambda x: x, tensor, dtype=...)."
        )
    return f64 if f64 in (a, b) else f32
