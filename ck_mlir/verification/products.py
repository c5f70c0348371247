"""What the results of a GEMM or a convolution may be, from numpy in float64."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ck_mlir.ops.base import Product
from ck_mlir.ops.gemm import TracedReduction, row_reductions
from ck_mlir.ops.operands import Operand, element_type
from ck_mlir.ops.quantized import Quantized
from ck_mlir.verification import pieces
from ck_mlir.verification.intervals import Interval, convert, evaluate, roundoff, summation_error
from ck_mlir.verification.oracle import Data, Inputs, Oracle, Piece, Recipe, Run
from ck_mlir.verification.product_data import ProductData
from ck_mlir.verification.quantized import QuantizedData, dequantized, scaling_error, shape_of, stored_type
from ck_mlir.verification.sums import Factor, SumOfProducts, fits, quantum


class ProductOracle(Oracle[Product]):
    @property
    def _is_plain(self) -> bool:
        return len(self.op._factors) == 2 and not any(isinstance(x, Quantized) for x in self.op._factors)

    def valid(self, inputs: Inputs, random: np.random.Generator) -> Inputs:
        terms = self.op._terms(shape_of(self.op._a, inputs))
        return inputs if self._is_plain else QuantizedData(self.op._factors).valid(inputs, random, terms)

    def recipes(self, inputs: Inputs) -> Iterator[Recipe]:
        return ProductData(self.op).recipes(inputs) if self._is_plain else QuantizedData(self.op._factors).recipes()

    def bounds(self, run: Run) -> Iterator[Piece]:
        op, (a, *bs, extras) = self.op, self.op._split(run.inputs)
        a_axes, b_axes, out_axes = op._axes
        a_shape = shape_of(op._a, a)
        tensors = list(zip(op._axes, (a_shape, shape_of(op._b, bs[0]), run.shapes[0]), strict=True))
        whole_rows = out_axes[-1:] if row_reductions(op) else ()
        cuts = pieces.cuts(tensors, {*a_axes, *b_axes} - {"", *whole_rows})
        settings = op._product, op._terms(a_shape), op._accumulator, run.data, run.target, run.sums_shortly
        for kept in pieces.spans({label: x for label, x in cuts.items() if label in out_axes}):
            products = [SumOfProducts(*settings) for _ in bs]
            for summed in pieces.spans({label: x for label, x in cuts.items() if label not in out_axes}):
                a_part, b_part = (pieces.region(axes, kept | summed) for axes in (a_axes, b_axes))
                for sums, operand, b in zip(products, op._factors[1:], bs, strict=True):
                    sums.add(factor_of(op._a, a, a_part, run), factor_of(operand, b, b_part, run))
            yield from self._results([x.bounds() for x in products], extras, pieces.region(out_axes, kept), run)

    def _results(self, sums: Sequence[Interval], extras: Inputs, where: pieces.Region, run: Run) -> Iterator[Piece]:
        op = self.op
        extras = [op._against_output(np.asarray(x)) for x in extras]
        value = evaluate(op._epilogue, [*sums, *_parts(extras, op._extras, where)])
        result = convert(value, op._epilogue.dtype, op._out.dtype)
        if op._accumulate and run.old is not None:
            old = run.old[where].astype(np.float64)
            result = convert(Interval(result.low + old, result.high + old), op._out.dtype, op._out.dtype)
        yield Piece(0, where, result)
        for number, reduction in enumerate(row_reductions(op), 1):
            yield Piece(number, where[:-1], _reduced(reduction, value, np.shape(sums[0].low), run.data))


def _parts(values: Inputs, kinds: Sequence[Any], where: pieces.Region) -> list[Interval]:
    """Scalars are rounded to the type in which the kernel gets them."""
    pairs = zip(values, kinds, strict=True)
    return [Interval.exactly(pieces.part(x, where).astype(element_type(kind).numpy)) for x, kind in pairs]


def factor_of(operand: Operand, inputs: Inputs, where: pieces.Region, run: Run) -> Factor:
    if isinstance(operand, Quantized):
        data, scales = dequantized(operand, inputs, where)
        unscaled = Factor.of(data, stored_type(operand), run.target)
        values, lost = unscaled.values * scales, 0 if unscaled.slack is None else unscaled.slack * np.abs(scales)
        slack = np.nan_to_num(lost) + scaling_error(values, scales)
        return Factor(values, slack if np.any(slack) else None, unscaled.least_normal * np.abs(scales))
    x, *_ = parts = _parts(inputs, operand.inputs, where)
    if operand.function:
        value = convert(evaluate(operand.function, parts), operand.function.dtype, operand.dtype)
        x = Interval(*(np.broadcast_to(end, x.low.shape) for end in value))
    return Factor.of(x, operand.dtype, run.target)


def _reduced(reduction: TracedReduction, c: Interval, shape: tuple[int, ...], data: Data) -> Interval:
    dtype, columns = reduction.dtype, shape[-1]
    terms = convert(evaluate(reduction.function, [c]), reduction.function.dtype, dtype)
    terms = Interval(*(np.broadcast_to(end, shape) for end in terms))
    if reduction.kind in ("max", "min"):
        limit = np.inf if dtype.is_float else 2**31 - (reduction.kind == "min")
        extreme, start = (np.max, -limit) if reduction.kind == "max" else (np.min, limit)
        return convert(Interval(*(extreme(end, axis=-1, initial=start) for end in terms)), dtype, reduction.out.dtype)
    size = terms.magnitude.sum(axis=-1)
    margin = size * ((columns + 4) * roundoff(dtype) if data is Data.GIVEN else summation_error(columns + 1, dtype))
    if data is Data.WHOLE and dtype.is_float and np.array_equal(terms.low, terms.high):
        margin = np.where(fits(size / 4, quantum(terms.low), dtype), 0, margin)
    total = Interval(*(end.sum(axis=-1) for end in terms)).widened(margin)
    if reduction.kind == "mean":
        total = Interval(*(end / np.float64(columns) for end in total))
        total = total.widened(5 * roundoff(dtype) * total.magnitude)
    return convert(total, dtype, reduction.out.dtype)
