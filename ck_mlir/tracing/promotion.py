"""The type of an operation's value, and the type in which it is computed."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ck_mlir.dtypes import DType, boolean, f32, f64, i16, i32, i64
from ck_mlir.errors import OperandError
from ck_mlir.tracing.steps import INDEX


def common(dtypes: Sequence[DType]) -> DType:
    """The narrowest type that holds them all. As in torch, an integer never makes a float wider."""
    return functools.reduce(_both, [dtype for dtype in dtypes if dtype.is_float] or dtypes)


def _both(a: DType, b: DType) -> DType:
    if INDEX in (a, b) and a is not b:
        a, b = (i32 if dtype is INDEX else dtype for dtype in (a, b))
    for dtype in (a, b, i16, i32, i64, f32):
        if dtype.holds(a) and dtype.holds(b):
            return dtype
    raise OperandError(f"no integer type holds both {a} and {b}. Convert one of them with astype.")


def with_weak(strong: Sequence[DType], weak: Sequence[DType], real: DType) -> DType:
    """Python's numbers count only if they are of a higher kind, as a float is to an integer."""
    if not strong:
        return common(weak)
    dtype = common(strong)
    if any(x.is_float for x in weak) and not dtype.is_float:
        return real
    return common([dtype, *weak]) if dtype is boolean else dtype


def working(dtype: DType) -> DType:
    """Narrow floats are computed in f32. Integers keep their width, and so wrap where numpy's do."""
    return f32 if dtype.is_float and dtype is not f64 else dtype
