"""A traced formula as linalg.

Element-wise steps, broadcasts and transposes are not stored. Each tensor that must exist (a result, the terms of a
reduction, the operand of a slice) is one generic, whose body works back through them to the tensors that do.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from iree.compiler.dialects import arith, linalg, tensor

from ck_mlir import mlir
from ck_mlir.dialects import reshapes, scalar, tensors
from ck_mlir.dialects.body import multiply
from ck_mlir.dialects.tensors import Indexed
from ck_mlir.dtypes import DType
from ck_mlir.mlir import Value
from ck_mlir.ops.formula import Formula
from ck_mlir.ops.labels import broadcast_labels
from ck_mlir.tracing.steps import Length, Shape, Step, neutral

# Where an element lies: for each axis, a sum of loops times constants. It is empty for an axis of length 1.
Place = tuple[tuple[tuple[str, int], ...], ...]
Element = tuple[int, Place]  # of the step at that position

_STORED = ("argument", "reduce", "matmul", "slice", "pad", "concatenate")
_MOVES = ("reshape", "broadcast", "transpose", "windows")


def formula(op: Formula, arguments: Sequence[Value]) -> list[Value]:
    builder = _Builder(op, arguments)
    outputs = zip(op._function.results, arguments[len(op._inputs) :], op._outputs, strict=True)
    return [builder.result(position, out, kind.dtype) for position, out, kind in outputs]


class _Builder:
    def __init__(self, op: Formula, arguments: Sequence[Value]) -> None:
        self._steps = op._function.steps
        self._tensors: dict[int, Value] = dict(enumerate(arguments[: len(op._inputs)]))
        self._sizes: dict[str, Value] = {}
        for step, value in zip(self._steps, self._tensors.values(), strict=False):
            for axis, length in enumerate(step.shape):
                if not isinstance(length, int) and length.names[0] not in self._sizes:
                    self._sizes[length.names[0]] = tensor.dim(value, mlir.constant(axis, mlir.index_type()))
        # In order, so that a long chain of reductions does not recurse. A reshape that ends a result is never read.
        ends = [self._before_reshapes(position)[0] for position in op._function.results]
        for position in self._needed(ends):
            if self._is_stored(position):
                self._tensor(position)

    def result(self, position: int, out: Value, dtype: DType) -> Value:
        """It is computed over the axes that it had before any last reshape, which are those of its reductions."""
        shape = self._steps[position].shape
        if 0 in shape:
            return tensors.filled(out, 0)
        position, conversions = self._before_reshapes(position)
        inner = self._steps[position].shape
        stored = self._generic(position, reshapes.reshape(out, shape, inner, self._size), [*conversions, dtype])
        return reshapes.reshape(stored, inner, shape, self._size)

    def _before_reshapes(self, position: int) -> tuple[int, list[DType]]:
        """The step that this one only reshapes and converts, and those conversions in order."""
        conversions: list[DType] = []
        while (step := self._steps[position]).operation == "convert" or self._regroups(step):
            position, conversions = step.operands[0], [step.dtype, *conversions]
        return position, conversions

    def _needed(self, ends: Sequence[int]) -> list[int]:
        needed = set(ends)
        for position in reversed(range(len(self._steps))):
            if 0 in self._steps[position].shape:
                needed.discard(position)
            elif position in needed:
                needed.update(self._steps[position].operands)
        return sorted(needed)

    def _regroups(self, step: Step) -> bool:
        """Whether it splits or merges axes, and does not only add or drop some of length 1."""
        if step.operation != "reshape":
            return False
        return [n for n in step.shape if n != 1] != [n for n in self._steps[step.operands[0]].shape if n != 1]

    def _is_stored(self, position: int) -> bool:
        return self._steps[position].operation in _STORED or self._regroups(self._steps[position])

    def _size(self, length: Length) -> int | Value:
        if isinstance(length, int):
            return length
        total, *others = (self._sizes[name] for name in length.names)
        if length.factor > 1:
            others.append(mlir.constant(length.factor, mlir.index_type()))
        for factor in others:
            total = arith.muli(total, factor)
        return total

    def _empty(self, shape: Shape, dtype: DType) -> Value:
        return tensors.empty(list(map(self._size, shape)), dtype)

    def _tensor(self, position: int) -> Value:
        if position not in self._tensors:
            self._tensors[position] = self._store(position)
        return self._tensors[position]

    def _store(self, position: int) -> Value:
        step = self._steps[position]
        if not self._is_stored(position):
            return self._generic(position, self._empty(step.shape, step.dtype), [])
        source, sizes = self._tensor(step.operands[0]), list(map(self._size, step.shape))
        if step.operation == "reduce":
            return self._reduce(step, source)
        if step.operation == "matmul":
            return self._multiply(step, sizes)
        if step.operation == "reshape":
            return reshapes.reshape(source, self._steps[step.operands[0]].shape, step.shape, self._size)
        if step.operation == "slice":
            return tensors.part(source, [start for start, _ in step.detail], sizes, [by for _, by in step.detail])
        if step.operation == "pad":
            filler = self._steps[step.operands[1]]
            value = (
                self._tensors[step.operands[1]] if filler.operation == "argument" else scalar.of_step(filler, [], [])
            )
            return tensors.pad(source, step.detail, sizes, scalar.to_memory(value))
        parts = [self._tensor(operand) for operand in step.operands]
        return tensor.concat(tensors.type_of(sizes, source.type.element_type), step.detail, parts)

    def _reduce(self, step: Step, terms: Value) -> Value:
        """The body is the bare combiner, since a multiplication in it would make this a contraction."""
        (combiner, axes), loops = step.detail, _loops(terms.type.rank)
        start = scalar.constant(neutral(combiner, step.dtype), step.dtype)
        totals = linalg.fill(start, outs=[self._empty(step.shape, step.dtype)])
        return tensors.generic(
            [Indexed(terms, loops)],
            Indexed(totals, [loop for axis, loop in enumerate(loops) if axis not in axes]),
            lambda term, total: scalar.apply(combiner, total, term, unsigned=step.dtype.is_unsigned),
        )

    def _multiply(self, step: Step, sizes: Sequence[int | Value]) -> Value:
        *batch, m, n = loops = tuple(_loops(len(step.shape)))

        def factor(position: int, *own: str) -> Indexed:
            labels = broadcast_labels(self._steps[position].shape[:-2], step.shape[:-2], tuple(batch))
            return Indexed(self._tensor(position), [*labels, *own])

        return multiply(factor(step.operands[0], m, "k"), factor(step.operands[1], "k", n), sizes, loops, step.dtype)

    def _generic(self, position: int, into: Value, conversions: Sequence[DType]) -> Value:
        shape = self._steps[position].shape
        loops = _loops(len(shape))
        root = position, tuple(() if n == 1 else ((loop, 1),) for loop, n in zip(loops, shape, strict=True))
        operands = self._elements(root)
        loads = [x for x in operands if self._is_stored(x[0]) and hasattr(self._tensors[x[0]].type, "shape")]
        gathered = {
            x: self._tensor(step.operands[0]) for x in operands if (step := self._steps[x[0]]).operation == "gather"
        }

        def body(*loaded: Value) -> Value:
            values = {x: scalar.from_memory(y, self._steps[x[0]].dtype) for x, y in zip(loads, loaded, strict=False)}
            for element in sorted(operands):
                if element not in values:
                    given = [values[x] for x in operands[element]]
                    values[element] = self._compute(element, given, gathered.get(element), loops)
            value, source = values[root], self._steps[position].dtype
            for dtype in conversions:
                value, source = scalar.convert(value, dtype, source), dtype
            return scalar.to_memory(value)

        inputs = [Indexed(self._tensors[stored], [dict(terms) for terms in place]) for stored, place in loads]
        return tensors.generic(inputs, Indexed(into, loops), body)

    def _elements(self, root: Element) -> dict[Element, list[Element]]:
        """Every element that `root` is computed from, back to stored tensors, with its own operands."""
        operands: dict[Element, list[Element]] = {}
        waiting = [root]
        while waiting:
            if (element := waiting.pop()) not in operands:
                operands[element] = [] if self._is_stored(element[0]) else self._operands(*element)
                waiting += operands[element]
        return dict(sorted(operands.items()))

    def _operands(self, position: int, place: Place) -> list[Element]:
        step = self._steps[position]
        if step.operation == "reshape":
            long = (terms for terms, n in zip(place, step.shape, strict=True) if n != 1)
            place = tuple(() if n == 1 else next(long) for n in self._steps[step.operands[0]].shape)
        elif step.operation == "transpose":
            place = tuple(place[step.detail.index(axis)] for axis in range(len(place)))
        elif step.operation == "windows":
            axes = list(place[: -len(step.detail)])
            for (axis, stride, dilation), tap in zip(step.detail, place[len(axes) :], strict=True):
                axes[axis] = (*_times(axes[axis], stride), *_times(tap, dilation))
            place = tuple(axes)
        operands = step.operands[1:] if step.operation == "gather" else step.operands  # a gather reads its first whole
        return [(x, _broadcast(place, self._steps[x].shape)) for x in operands]

    def _compute(self, element: Element, operands: list[Value], gathered: Any, loops: list[str]) -> Value:
        position, place = element
        step = self._steps[position]
        if step.operation in _MOVES:
            return operands[0]
        if step.operation == "argument":
            return self._tensors[position]
        if step.operation == "size":
            return self._sizes[step.detail]
        if step.operation == "gather":
            return scalar.from_memory(tensor.extract(gathered, operands), step.dtype)
        if step.operation == "positions":
            indices = {loop: linalg.IndexOp(loops.index(loop)).result for loop, _ in place[0]}
            return tensors.Affine(dict(place[0])).emit(indices) if indices else mlir.constant(0, mlir.index_type())
        return scalar.of_step(step, operands, [self._steps[x].dtype for x in step.operands])


def _loops(rank: int) -> list[str]:
    return [f"i{axis}" for axis in range(rank)]


def _times(terms: Sequence[tuple[str, int]], factor: int) -> list[tuple[str, int]]:
    return [(loop, factor * own) for loop, own in terms]


def _broadcast(place: Place, shape: Shape) -> Place:
    return tuple(() if n == 1 else terms for terms, n in zip(place[len(place) - len(shape) :], shape, strict=True))
