"""What a kernel's results may be, when all that is known is a Python function that computes them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ck_mlir.dtypes import DType, f32, f64
from ck_mlir.errors import OperandError
from ck_mlir.ops.operands import is_scalar
from ck_mlir.signature import Signature
from ck_mlir.verification import pieces
from ck_mlir.verification.intervals import Interval, convert, roundoff
from ck_mlir.verification.oracle import Data, Inputs, Oracle, Piece, Recipe, Run
from ck_mlir.verification.samples import longest_axis, small_integers
from ck_mlir.verification.sums import LONG_SUM, random_order_error, stray


class FunctionOracle(Oracle[Callable[..., Any]]):
    """The function is opaque, so the bound is a sum's, on the scale of the whole result and the longest axis."""

    def __init__(self, function: Callable[..., Any], signature: Signature) -> None:
        super().__init__(function)
        self._dtypes = [p.dtype for p in signature.outputs]

    def recipes(self, inputs: Inputs) -> Iterator[Recipe]:
        if longest_axis(inputs) > LONG_SUM and all(x.is_float for x in self._dtypes):
            yield Recipe("small integers", Data.WHOLE, lambda inputs, _: list(map(small_integers, inputs)))

    def bounds(self, run: Run) -> Iterator[Piece]:
        values = self.op(*(x if is_scalar(x) else x.astype(np.float64) for x in run.inputs))
        values = [np.asarray(x) for x in (values if isinstance(values, tuple) else (values,))]
        if (shapes := [x.shape for x in values]) != list(run.shapes):
            raise OperandError(f"the reference gives shapes {shapes}, but the kernel {list(run.shapes)}.")
        for number, (value, dtype, old) in enumerate(zip(values, self._dtypes, run.olds, strict=True)):
            regions = list(pieces.cut(value.shape, range(value.ndim)))
            margin = _margin([value[where] for where in regions], dtype, run)
            for where in regions:
                bounds = Interval.exactly(value[where])
                if dtype.is_float:
                    bounds = convert(bounds.widened(margin(bounds.low)), f64, dtype)
                if run.data is Data.WHOLE:  # a sum may be zero, of either sign, so what divides by it may be anything
                    is_known = np.isfinite(value[where])
                    bounds = Interval(np.where(is_known, bounds.low, np.nan), np.where(is_known, bounds.high, 0))
                if old is not None:
                    bounds = convert(Interval(*(end + old[where].astype(np.float64) for end in bounds)), dtype, dtype)
                yield Piece(number, where, bounds)


def _margin(parts: list[np.ndarray], dtype: DType, run: Run) -> Callable[[np.ndarray], np.ndarray]:
    squares, count, is_whole = 0.0, 0, run.data is Data.WHOLE
    for part in parts:
        finite = np.asarray(part, np.float64)[np.isfinite(part)]
        squares, count = squares + float(finite @ finite), count + finite.size
        is_whole = is_whole and bool((finite % 1 == 0).all() and (np.abs(finite) < 2**20).all())
    swing, terms = 4 * math.sqrt(squares / max(count, 1)), longest_axis(run.inputs)
    accumulator = f64 if dtype is f64 else f32
    if is_whole:  # its sums were exact, and only a few operations can have rounded
        return lambda value: 16 * roundoff(accumulator) * (np.abs(value) + swing) + stray(terms, 9, run.target)
    return lambda value: random_order_error(terms, np.abs(value), swing, accumulator, run.sums_shortly)
