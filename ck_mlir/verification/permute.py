"""What a permute's result may be."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from ck_mlir.ops.permute import Permute
from ck_mlir.verification import pieces, scales
from ck_mlir.verification.intervals import Interval, convert, evaluate
from ck_mlir.verification.oracle import Data, Inputs, Oracle, Piece, Recipe, Run
from ck_mlir.verification.scales import Probe, Scale


class PermuteOracle(Oracle[Permute]):
    def bounds(self, run: Run) -> Iterator[Piece]:
        moved = np.transpose(run.inputs[0], self.op._axes)
        for where in pieces.cut(moved.shape, range(moved.ndim)):
            yield Piece(0, where, self._results([Interval.exactly(moved[where])])[0])

    def recipes(self, inputs: Inputs) -> Iterator[Recipe]:
        probes = [Probe.of(inputs[0], self.op._x.dtype, must_show=True)]
        if exponent := scales.most_telling(self._results, probes)[0].exponent:
            yield _scaled("data that keeps its function out of saturation", exponent)
        if larger := scales.saturating(functools.partial(self._results, overflows=False), probes):
            yield _scaled("data that reaches the limits of its function", larger)

    def _results(self, arguments: list[Interval], overflows: bool = True) -> list[Interval]:
        function, dtype = self.op._function, self.op._out.dtype
        value = evaluate(function, arguments)
        is_converted = function.dtype is not dtype and (overflows or dtype.is_fp8)
        return [convert(value, function.dtype, dtype) if is_converted else value]


def _scaled(name: str, exponent: int) -> Recipe:
    return Recipe(name, Data.RANDOM, lambda inputs, _: [Scale(exponent).applied(inputs[0])])
