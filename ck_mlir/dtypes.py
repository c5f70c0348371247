"""The element types, with their names in numpy, MLIR and DLPack."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from ck_mlir.errors import OperandError


@dataclass(frozen=True, eq=False)
class DType:
    name: str  # as MLIR spells it
    numpy: np.dtype[Any]
    dlpack_code: int

    @property
    def size(self) -> int:
        return self.numpy.itemsize

    @property
    def is_float(self) -> bool:
        return self.name[0] != "i"

    @property
    def is_fp8(self) -> bool:
        return self.is_float and self.size == 1

    def holds(self, other: DType) -> bool:
        """Whether every value of `other` is exactly a value of this type."""
        if self is other:
            return True
        if self.is_float != other.is_float or self.size <= other.size:
            return False
        if not self.is_float:
            return True
        wide, narrow = ml_dtypes.finfo(self.numpy), ml_dtypes.finfo(other.numpy)
        return bool(wide.nmant >= narrow.nmant and float(wide.max) >= float(narrow.max))

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)


f16 = DType("f16", np.dtype(np.float16), 2)
bf16 = DType("bf16", np.dtype(ml_dtypes.bfloat16), 4)
f32 = DType("f32", np.dtype(np.float32), 2)
f64 = DType("f64", np.dtype(np.float64), 2)
i8 = DType("i8", np.dtype(np.int8), 0)
i32 = DType("i32", np.dtype(np.int32), 0)
fp8_fnuz = DType("f8E4M3FNUZ", np.dtype(ml_dtypes.float8_e4m3fnuz), 11)
bf8_fnuz = DType("f8E5M2FNUZ", np.dtype(ml_dtypes.float8_e5m2fnuz), 13)
fp8_ocp = DType("f8E4M3FN", np.dtype(ml_dtypes.float8_e4m3fn), 10)
bf8_ocp = DType("f8E5M2", np.dtype(ml_dtypes.float8_e5m2), 12)

ALL = (f16, bf16, f32, f64, i8, i32, fp8_fnuz, bf8_fnuz, fp8_ocp, bf8_ocp)
_BY_NAME = {name: dtype for dtype in ALL for name in (dtype.name, dtype.numpy.name)}
_BY_NUMPY = {dtype.numpy: dtype for dtype in ALL}


def as_dtype(value: object) -> DType:
    """The type that a numpy or torch dtype, or its name in numpy or MLIR, stands for."""
    if isinstance(value, DType):
        return value
    if isinstance(value, np.dtype) and value in _BY_NUMPY:
        return _BY_NUMPY[value]
    name = np.dtype(value).name if isinstance(value, type | np.dtype) else str(value).removeprefix("torch.")
    if name not in _BY_NAME:
        supported = ", ".join(dtype.numpy.name for dtype in ALL)
        raise OperandError(f"the element type {name} is not supported. Use one of {supported}.")
    return _BY_NAME[name]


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
