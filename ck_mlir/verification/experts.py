"""What the results of products with experts may be, and routings that show their faults."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator

import numpy as np

from ck_mlir.dtypes import DType, f32
from ck_mlir.ops.base import by_operand
from ck_mlir.ops.experts import Moe, RaggedGemm
from ck_mlir.ops.operands import Operand
from ck_mlir.tracing import trace
from ck_mlir.verification import pieces
from ck_mlir.verification.intervals import Interval, convert, evaluate, roundoff
from ck_mlir.verification.oracle import Data, Inputs, Oracle, Piece, Recipe, Run
from ck_mlir.verification.products import ProductOracle, factor_of
from ck_mlir.verification.quantized import QuantizedData
from ck_mlir.verification.samples import refilled
from ck_mlir.verification.sums import Factor, SumOfProducts

_Product = Callable[[np.ndarray, np.ndarray], np.ndarray]
_ALL, _WEIGHTED = slice(None), trace(operator.mul, [f32, f32], f32, "weighting")


class RaggedOracle(ProductOracle):
    """Rows after the last group keep what they held."""

    op: RaggedGemm
    reads_outputs = True

    def valid(self, inputs: Inputs, random: np.random.Generator) -> Inputs:
        """Some groups are empty, and some rows are in none."""
        *others, ends = super().valid(inputs, random)
        rows = len(inputs[0])
        cuts = np.sort(random.integers(rows // 8, rows + 1, len(ends))) - rows // 8
        return [*others, refilled(ends, np.maximum.accumulate(cuts * (random.random(len(ends)) < 0.8)))]

    def recipes(self, inputs: Inputs) -> Iterator[Recipe]:
        yield from QuantizedData(self.op._factors).recipes()
        yield Recipe("all rows in one group", Data.RANDOM, _in_one_group)

    def bounds(self, run: Run) -> Iterator[Piece]:
        op, (a, b, (*extras, ends)) = self.op, self.op._split(run.inputs)
        (rows, columns), old = run.shapes[0], run.olds[0]
        for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            for own, n in pieces.cut((end - start, columns), (0, 1)) if end > start else ():
                m = slice(start + own.start, min(start + own.stop, end))
                weight = factor_of(op._b, b, (slice(expert, expert + 1), _ALL, n), run)
                sums = _sums(lambda a, b: a @ b[0], factor_of(op._a, a, (m, _ALL), run), weight, op._accumulator, run)
                yield from self._results([sums], extras, (m, n), run)
        rest = slice(int(ends[-1]), rows), _ALL
        yield Piece(0, rest, Interval(np.nan, 0) if old is None else Interval.exactly(old[rest]))


def _in_one_group(inputs: Inputs, random: np.random.Generator) -> Inputs:
    *others, ends = inputs
    return [*others, refilled(ends, (np.arange(len(ends)) >= random.integers(len(ends))) * len(inputs[0]))]


def _sums(product: _Product, a: Factor, b: Factor, accumulator: DType, run: Run) -> Interval:
    sums = SumOfProducts(product, a.values.shape[-1], accumulator, run.data, run.target, run.sums_shortly)
    sums.add(a, b)
    return sums.bounds()


class MoeOracle(Oracle[Moe]):
    def valid(self, inputs: Inputs, random: np.random.Generator) -> Inputs:
        """Some experts are much busier than others."""
        experts, hidden, _ = self.op._w2.shape
        *others, ids = QuantizedData(self.op._factors).valid(inputs, random, hidden)
        return [*others, refilled(ids, experts * random.random(ids.shape) ** 2)]

    def recipes(self, inputs: Inputs) -> Iterator[Recipe]:
        def one_expert(inputs: Inputs, random: np.random.Generator) -> Inputs:
            return [*inputs[:-1], refilled(inputs[-1], self.op._w2.shape[0] - 1)]

        yield Recipe("all tokens on the last expert", Data.RANDOM, one_expert)
        yield from QuantizedData(self.op._factors).special_scales()

    def bounds(self, run: Run) -> Iterator[Piece]:
        op, (x, w1, w2, (weights, ids)) = self.op, by_operand(self.op._factors, run.inputs)
        inner, dtype = op._w2.shape[2], op._x.dtype

        def times(a: Factor, weight: Operand, inputs: Inputs, expert: int, rows: slice) -> Interval:
            b = factor_of(weight, inputs, (slice(expert, expert + 1), rows, _ALL), run)
            return _sums(lambda a, b: a @ b[0].T, a, b, f32, run)

        low, high, sizes = np.zeros((3, *run.shapes[0]))
        for expert in np.unique(ids):
            tokens, slots = np.nonzero(ids == expert)
            a = factor_of(op._x, [y[tokens] if np.shape(y)[:-1] == (len(ids),) else y for y in x], (_ALL, _ALL), run)
            gate, up = (times(a, op._w1, w1, expert, slice(first, first + inner)) for first in (0, inner))
            h = convert(evaluate(op._activation, [gate, up]), op._activation.dtype, dtype)
            h = Interval(*(np.broadcast_to(end, (len(tokens), inner)) for end in h))
            y = times(Factor.of(h, dtype, run.target), op._w2, w2, expert, _ALL)
            part = convert(evaluate(_WEIGHTED, [y, Interval.exactly(weights[tokens, slots, None])]), f32, dtype)
            for total, values in ((low, part.low), (high, part.high), (sizes, part.magnitude)):
                np.add.at(total, tokens, values)
        sums = Interval(low, high).widened(ids.shape[1] * roundoff(f32) * sizes)
        yield Piece(0, (_ALL, _ALL), convert(sums, f32, op._out.dtype))
