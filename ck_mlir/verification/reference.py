"""What an op's results may be, from numpy in float64. docs/numerics.md derives the bounds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ck_mlir.dtypes import as_dtype, f16, f32, f64
from ck_mlir.errors import OperandError
from ck_mlir.ops.attention import Attention
from ck_mlir.ops.base import Op, Product
from ck_mlir.ops.gemm import GemmReduce, TracedReduction
from ck_mlir.ops.operands import Operand, element_type, is_scalar
from ck_mlir.ops.permute import Permute
from ck_mlir.verification import attention
from ck_mlir.verification.intervals import Interval, convert, evaluate, summation_error, wrap


def expected(op: Op, arguments: Sequence[Any], old: np.ndarray | None) -> list[Interval]:
    """One interval per result. `old` is what an accumulating op adds to."""
    with np.errstate(all="ignore"):
        if isinstance(op, Attention):
            return [attention.expected(op, arguments)]
        if isinstance(op, Permute):
            moved = evaluate(op._function, [_exact(np.transpose(arguments[0], op._axes), op._x)])
            return [moved if op._function.dtype is op._out.dtype else convert(moved, op._function.dtype, op._out.dtype)]
        assert isinstance(op, Product)
        values = iter(arguments)
        a, b = (_operand(x, [_exact(next(values), kind) for kind in x.inputs]) for x in (op._a, op._b))
        extras = [_exact(op._against_output(np.asarray(x)), kind) for x, kind in zip(values, op._extras, strict=True)]
        sums = _sums(op, a, b)
        value = evaluate(op._epilogue, [sums, *extras])
        value = Interval(*np.broadcast_arrays(*value, sums.low)[:2]) if np.shape(value.low) != sums.low.shape else value
        result = convert(value, op._epilogue.dtype, op._out.dtype)
        if old is not None:
            total = Interval(*(end + old.astype(np.float64) for end in result))
            result = convert(total, op._out.dtype, op._out.dtype)
        return [result, *(_reduced(x, value) for x in (op._reductions if isinstance(op, GemmReduce) else ()))]


def from_function(
    reference: Callable[..., Any], inputs: Sequence[Any], results: Sequence[np.ndarray]
) -> list[Interval]:
    """The function is opaque, so the bound is a sum's, on the scale of the whole result and the longest axis."""
    values = reference(*(x if is_scalar(x) else x.astype(np.float64) for x in inputs))
    values = values if isinstance(values, tuple) else (values,)
    if [np.shape(x) for x in values] != [x.shape for x in results]:
        raise OperandError(
            f"the reference gives shapes {[np.shape(x) for x in values]}, but the kernel {[x.shape for x in results]}."
        )
    terms = max((size for x in inputs for size in np.shape(x)), default=1)
    bounds = []
    for value, result in zip(values, results, strict=True):
        dtype, exact = as_dtype(result.dtype), Interval.exactly(value)
        scale = np.sqrt(np.mean(np.square(exact.low[np.isfinite(exact.low)]))) if result.size else 0
        margin = summation_error(terms, f64 if dtype is f64 else f32) * (np.abs(exact.low) + 4 * scale)
        bounds.append(convert(exact.widened(margin), f64, dtype) if dtype.is_float else exact)
    return bounds


def _exact(value: Any, kind: Any) -> Interval:
    return Interval.exactly(np.asarray(value).astype(element_type(kind).numpy))


def _operand(operand: Operand, inputs: Sequence[Interval]) -> tuple[np.ndarray, np.ndarray | None]:
    """Its elements, and by how much each may differ from what the matrix instruction sees."""
    x = inputs[0]
    if operand.function:
        x = convert(evaluate(operand.function, inputs), operand.function.dtype, operand.dtype)
    middle = np.broadcast_to(x.low if x.low is x.high else (x.low + x.high) / 2, inputs[0].low.shape)
    slack = np.broadcast_to(np.nan_to_num((x.high - x.low) / 2), middle.shape) if x.low is not x.high else 0
    if not operand.dtype.is_float:
        middle = wrap(middle, operand.dtype)
    if operand.dtype is f16:  # gfx90a's MFMA flushes subnormals
        slack = slack + np.where(np.abs(middle) < float(ml_dtypes.finfo(f16.numpy).tiny), np.abs(middle), 0)
    return middle, slack if np.any(slack) else None  # type: ignore[return-value]


def _sums(op: Product, a: tuple[np.ndarray, np.ndarray | None], b: tuple[np.ndarray, np.ndarray | None]) -> Interval:
    (x, x_slack), (y, y_slack) = a, b
    sums, margin = op._product(x, y), np.zeros(())
    if op._accumulator.is_float:
        partial_sums = np.abs(sums) + 4 * np.sqrt(op._product(x * x, y * y))
        margin = summation_error(op._terms(x.shape), op._accumulator) * partial_sums
    else:
        sums = wrap(sums, op._accumulator)
    if x_slack is not None:
        margin = margin + op._product(x_slack, np.abs(y) + (0 if y_slack is None else y_slack))
    if y_slack is not None:
        margin = margin + op._product(np.abs(x), y_slack)
    return Interval.exactly(sums).widened(margin) if np.any(margin) else Interval.exactly(sums)


def _reduced(reduction: TracedReduction, c: Interval) -> Interval:
    terms = convert(evaluate(reduction.function, [c]), reduction.function.dtype, reduction.dtype)
    ends, columns = [np.broadcast_to(end, c.low.shape) for end in terms], c.low.shape[-1]
    if reduction.kind in ("max", "min"):
        limit = np.inf if reduction.dtype.is_float else 2**31 - (reduction.kind == "min")
        extreme, start = (np.max, -limit) if reduction.kind == "max" else (np.min, limit)
        total = Interval(*(extreme(end, axis=-1, initial=start) for end in ends))
    else:
        margin = summation_error(columns + 1, reduction.dtype) * Interval(*ends).magnitude.sum(axis=-1)
        total = Interval(*(end.sum(axis=-1) for end in ends)).widened(margin)
    if reduction.kind == "mean":
        total = Interval(*(end / np.float64(columns) for end in total))
    return convert(total, reduction.dtype, reduction.out.dtype)
