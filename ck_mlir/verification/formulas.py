"""What a formula's results may be: its linalg, run by the interpreter, on data that shows a reduction's faults."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ck_mlir import dialects
from ck_mlir.ops.formula import Formula
from ck_mlir.signature import Parameter
from ck_mlir.tracing.steps import Function, RunTimeLength, Step
from ck_mlir.verification import pieces
from ck_mlir.verification.intervals import roundoff
from ck_mlir.verification.linalg import LinalgOracle
from ck_mlir.verification.oracle import Data, Inputs, Piece, Recipe, Run
from ck_mlir.verification.samples import refilled, small_integers

_POSITIVE = ("rstd", "running_var")
_FAR = 1000
_ROWS = RunTimeLength(("size0",))


class FormulaOracle(LinalgOracle):
    reads_outputs = False

    def __init__(self, op: Formula) -> None:
        super().__init__(dialects.build(op), op._signature)
        self._formula = op

    def valid(self, inputs: Inputs, random: np.random.Generator) -> Inputs:
        named = {p.name: x for p, x in zip(self._formula._inputs, inputs, strict=True)}
        mended = {name: abs(x) for name, x in named.items() if name in _POSITIVE}
        mended |= self._formula._random_indices({name: np.shape(x) for name, x in named.items()}, random)
        return [refilled(x, mended[name]) if name in mended else x for name, x in named.items()]

    def recipes(self, inputs: Inputs) -> Iterator[Recipe]:
        if summing := {step.operation for step in self._formula._function.steps} & {"reduce", "matmul"}:
            yield from super().recipes(inputs)
            if self._data().dtype.is_float and "matmul" not in summing:
                yield Recipe("integers far below zero", Data.WHOLE, self._far)
        if self._data().dtype.is_float:
            yield Recipe("data with NaN and infinities", Data.WHOLE, self._special)

    def _data(self) -> Parameter:
        """The input that the op is about, and not a gradient or a weight."""
        tensors = [p for p in self._formula._signature.tensors if p in self._formula._inputs]
        return next((p for p in tensors if p.name == "x"), tensors[0])

    def _far(self, inputs: Inputs, random: np.random.Generator) -> Inputs:
        """They show a variance from the mean of squares, an exp with no maximum, and zeros past the end of a row."""
        inputs, at = list(self._whole(inputs, random)), self._formula._inputs.index(data := self._data())
        distance = min(_FAR, 0.75 / roundoff(data.dtype))  # its type still holds every integer there
        inputs[at] = refilled(inputs[at], small_integers(inputs[at]).astype(np.float32) - distance)
        return inputs

    def _special(self, inputs: Inputs, random: np.random.Generator) -> Inputs:
        inputs, at = list(inputs), self._formula._inputs.index(self._data())
        values = inputs[at].astype(np.float64)
        values.flat[random.integers(values.size, size=3) if values.size else []] = np.nan, np.inf, -np.inf
        inputs[at] = refilled(inputs[at], values)
        return inputs

    def bounds(self, run: Run) -> Iterator[Piece]:
        """A few rows at a time where they are independent, since a bound takes many times its tensor's memory."""
        largest = max(math.prod(shape) for shape in (*map(np.shape, run.inputs), *run.shapes))
        if largest <= pieces.PIECE_ELEMENTS or (by_rows := _by_rows(self._formula)) is None:
            yield from super().bounds(_with_results(run))
            return
        oracle, rows = LinalgOracle(dialects.build(by_rows), by_rows._signature), run.shapes[0][0]
        has_rows = [step.shape[:1] == (_ROWS,) for step in by_rows._function.steps[: len(run.inputs)]]
        height = max(rows * pieces.PIECE_ELEMENTS // largest, 1)
        for start in range(0, rows, height):
            inputs = [x[start : start + height] if cut else x for x, cut in zip(run.inputs, has_rows, strict=True)]
            shapes = [(min(height, rows - start), *shape[1:]) for shape in run.shapes]
            for piece in oracle.bounds(_with_results(replace(run, inputs=inputs, shapes=shapes))):
                own = range(start, start + shapes[0][0])[piece.where[0]]
                yield piece._replace(where=(slice(own.start, own.stop), *piece.where[1:]))


def _with_results(run: Run) -> Run:
    """The interpreter takes the results' run-time sizes from what they held before. Nothing reads that."""
    return replace(run, olds=[np.broadcast_to(np.int8(0), shape) for shape in run.shapes])


def _by_rows(op: Formula) -> Formula | None:
    """The op for any number of rows, if each row of its results depends only on that row of its inputs."""
    with contextlib.suppress(Exception):  # the function may need the number of rows
        general = op._left_to_run_time((0, *op._run_time_axes))
        function = general._function
        has_rows = all(function.steps[i].shape[:1] == (_ROWS,) for i in function.results)
        if has_rows and op._traces_as_before() and all(_keeps_rows(step, function) for step in function.steps):
            return general
    return None


def _keeps_rows(step: Step, function: Function) -> bool:
    """Whether rows are only ever its first axis, and it moves none."""
    shapes = [step.shape, *(function.steps[i].shape for i in step.operands)]
    with_rows = [shape for shape in shapes if any("size0" in getattr(n, "names", ()) for n in shape)]
    if step.detail == "size0" or step.operation in ("positions", "gather"):
        return step.detail != "size0" and not with_rows
    return not with_rows or all(shape[:1] == (_ROWS,) and _ROWS not in shape[1:] for shape in (step.shape, *with_rows))
