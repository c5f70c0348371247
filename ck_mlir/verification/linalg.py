"""What the results of a kernel from text, or of a loaded one, may be: its linalg, run by the interpreter."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ck_mlir.errors import OperandError
from ck_mlir.interpreter import Bounds, Leeway, interpret, program
from ck_mlir.signature import Role, Signature
from ck_mlir.targets import SHORT_SUM, SHORT_SUM_BITS
from ck_mlir.verification import pieces
from ck_mlir.verification.intervals import Interval
from ck_mlir.verification.oracle import Data, Inputs, Oracle, Piece, Recipe, Run
from ck_mlir.verification.samples import longest_axis, refilled, small_integers

_CPU_FLUSHES = frozenset({"bf16", "f32", "f64"})
_SPARSE_TERMS = 4  # that are not zero, along the longest axis


class LinalgOracle(Oracle[str]):
    reads_outputs = True

    def __init__(self, text: str, signature: Signature) -> None:
        super().__init__(text)
        function = program.read(text)
        self._parameters = signature.parameters[: len(function.arguments)]  # the other results are allocated
        names = {op.name.removesuffix("ui") for op in function.walk()}
        self._looks_up = "arith.index_cast" in names and bool(names & {"tensor.extract", "tensor.insert"})

    def valid(self, inputs: Inputs, random: np.random.Generator) -> Inputs:
        """Where integers may be positions in a tensor, they are kept inside every axis of the float inputs."""
        if not self._looks_up:
            return inputs
        is_position = [np.asarray(x).dtype.kind in "iu" for x in inputs]
        tables = [x for x, skip in zip(inputs, is_position, strict=True) if not skip] or inputs
        limit = min((size for x in tables for size in np.shape(x) if size), default=1)
        pairs = zip(inputs, is_position, strict=True)
        return [refilled(x, np.asarray(x, np.int64) % min(limit, 128)) if change else x for x, change in pairs]

    def recipes(self, inputs: Inputs) -> Iterator[Recipe]:
        yield Recipe("small integers", Data.WHOLE, self._whole)
        if longest_axis(inputs) > 4 * _SPARSE_TERMS:
            yield Recipe("sparse small integers, whose sums saturate nothing", Data.WHOLE, self._sparse)

    def _whole(self, inputs: Inputs, random: np.random.Generator) -> Inputs:
        return self.valid(list(map(small_integers, inputs)), random)

    def _sparse(self, inputs: Inputs, random: np.random.Generator) -> Inputs:
        inputs, length = list(self._whole(inputs, random)), longest_axis(inputs)
        first = next(i for i, x in enumerate(inputs) if length in np.shape(x))
        is_kept = random.random(inputs[first].shape, np.float32) < _SPARSE_TERMS / length
        inputs[first] = refilled(inputs[first], np.where(is_kept, inputs[first], inputs[first].dtype.type(0)))
        return inputs

    def bounds(self, run: Run) -> Iterator[Piece]:
        inputs, olds = iter(run.inputs), iter(run.olds)
        arguments = [next(inputs) if p.role is Role.INPUT else next(olds) for p in self._parameters]
        flushed = _CPU_FLUSHES if run.target.family == "cpu" else frozenset(x.name for x in run.target.mma_flushes)
        short_sums = (SHORT_SUM, SHORT_SUM_BITS) if run.sums_shortly else None
        results = interpret(self.op, arguments, Leeway(flushed, run.target.sums_exactly, short_sums))
        if run.data is not Data.WHOLE and any(map(np.prod, run.shapes)) and all(map(_says_nothing, results)):
            raise OperandError(
                "on these inputs the linalg leaves every element of its results undefined or unbounded, so a check "
                "would show nothing. Pass arguments that it is meant for."
            )
        for number, result in enumerate(results):
            for where in pieces.cut(result.shape, range(len(result.shape))):
                part = result[(*where, ...)]
                bounds = Interval(part.low.astype(np.float64), part.high.astype(np.float64))
                yield Piece(number, where, bounds, lambda x, part=part: part.allows(_signed(x)))


def _signed(x: np.ndarray) -> np.ndarray:
    """MLIR's integers have no sign, and the interpreter extends them as if they had."""
    return x.view(f"i{x.itemsize}") if x.dtype.kind in "ub" else x


def _says_nothing(x: Bounds) -> bool:
    return bool(np.all(x.undefined | (np.isneginf(x.low) & np.isposinf(x.high))))
