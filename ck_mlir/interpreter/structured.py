"""`linalg.generic`. Each loop is an axis of numpy's, and a value has size 1 along the loops that it ignores."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ck_mlir.errors import OperandError
from ck_mlir.interpreter import reductions
from ck_mlir.interpreter.bounds import Bounds, rearrange
from ck_mlir.interpreter.elements import Array, Leeway
from ck_mlir.interpreter.program import Instruction, Subscript, Variable

_PIECE = 2**20  # elements of the largest value that is computed at once

Values = dict[Variable, Bounds]
# Runs those ops of a body, given its arguments and the position of each loop. Returns all values in scope.
Run = Callable[[Sequence[Instruction], Values, Sequence[Array]], Values]


@dataclass(frozen=True)
class _Reduction:
    """A result that is `combiner(old, term)`, where the term does not depend on any result."""

    combiner: Instruction
    term: Variable
    product: Instruction | None  # the multiplication that makes the term of a sum, if nothing else uses it


class Generic:
    def __init__(self, op: Instruction, operands: Sequence[Bounds], run: Run, leeway: Leeway) -> None:
        self.block, self.run, self.leeway, self.operands = op.regions[0], run, leeway, operands
        self.maps: list[list[Subscript]] = op.attributes["indexing_maps"]
        self.inputs = len(operands) - len(op.results)
        self.sizes = self._loop_sizes(len(op.attributes["iterator_types"]))
        self.outputs = [_Output(x) for x in operands[self.inputs :]]
        # The loops along which every result has distinct elements. The others run in order, or are reduced.
        distinct = [{x.input for x in subscripts} for subscripts in self.maps[self.inputs :]]
        self.used = {x for op in self.block.walk() for x in op.operands}
        self.serial = [loop for loop in range(len(self.sizes)) if not all(loop in loops for loops in distinct)]

    def results(self) -> list[Bounds]:
        if 0 not in self.sizes:
            whole = [range(size) for size in self.sizes]
            if found := self._reductions():
                self._reduce(whole, found, by_matrices=True)
            else:
                self._run_in_order(whole)
        return [x.bounds for x in self.outputs]

    def _loop_sizes(self, count: int) -> list[int]:
        sizes: dict[int, int] = {}
        for operand, subscripts in zip(self.operands, self.maps, strict=True):
            for size, subscript in zip(operand.shape, subscripts, strict=True):
                if subscript.input is not None and sizes.setdefault(subscript.input, size) != size:
                    raise OperandError(f"a linalg op has a loop of size {size} and {sizes[subscript.input]} at once.")
        return [sizes[loop] for loop in range(count)]

    def _run_in_order(self, ranges: Sequence[range]) -> None:
        for piece in self._pieces(ranges, [set(range(len(ranges))) - set(self.serial)]):
            for step in itertools.product(*(piece[loop] for loop in self.serial)):
                now = dict(zip(self.serial, step, strict=True))
                at = [range(now[i], now[i] + 1) if i in now else x for i, x in enumerate(piece)]
                values = self.run(self.block.body, self._arguments(at), _positions(at))
                self._write(at, [values[x] for x in self.block.end.operands])

    def _reduce(self, ranges: Sequence[range], found: Sequence[_Reduction], by_matrices: bool) -> None:
        skipped = {x.combiner for x in found} | {x.product for x in found if by_matrices}
        body = [op for op in self.block.body if op not in skipped]
        everything = [] if by_matrices and all(x.product for x in found) else [set(range(len(ranges)))]
        for piece in self._pieces(ranges, [*self._spans(body), *everything]):
            values = self.run(body, self._arguments(piece), _positions(piece))
            olds = self.block.arguments[self.inputs :]
            totals = [
                self._total(x, values[old], values, piece, by_matrices) for x, old in zip(found, olds, strict=True)
            ]
            if None in totals:
                self._reduce(piece, found, by_matrices=False)
            else:
                self._write(piece, [x for x in totals if x])

    def _total(
        self, reduction: _Reduction, start: Bounds, values: Values, piece: Sequence[range], by_matrices: bool
    ) -> Bounds | None:
        shape, kind = list(map(len, piece)), reduction.term.element
        start = start.broadcast([1 if loop in self.serial else size for loop, size in enumerate(shape)])
        if not (by_matrices and reduction.product):
            terms = values[reduction.term].broadcast(shape)
            return reductions.reduce(reduction.combiner.name, start, terms, self.serial, kind, self.leeway)
        along = [size if loop in self.serial else 1 for loop, size in enumerate(shape)]
        x, y = (values[z].broadcast(np.broadcast_shapes(values[z].shape, along)) for z in reduction.product.operands)
        return reductions.sum_of_products(start, x, y, self.serial, kind, self.leeway)

    def _reductions(self) -> list[_Reduction] | None:
        written = {loop for subscripts in self.maps[self.inputs :] for x in subscripts for loop in x.inputs}
        if not self.serial or written.intersection(self.serial):
            return None
        uses = [x for op in self.block.walk() for x in op.operands]
        makers = {result: op for op in self.block.body for result in op.results}
        found = []
        for old, new in zip(self.block.arguments[self.inputs :], self.block.end.operands, strict=True):
            combiner = makers.get(new)
            if not combiner or combiner.name not in reductions.COMBINERS or old not in combiner.operands:
                return None
            if uses.count(old) > 1 or uses.count(new) > 1:
                return None
            (term,) = (x for x in combiner.operands if x is not old)
            maker = makers.get(term)
            is_product = maker and (combiner.name, maker.name) in [(f"arith.add{x}", f"arith.mul{x}") for x in "fi"]
            found.append(_Reduction(combiner, term, maker if is_product and uses.count(term) == 1 else None))
        return found

    def _spans(self, body: Sequence[Instruction]) -> list[set[int]]:
        """The loops along which each value of the body may vary."""
        spans = {
            argument: set(self.serial if number < self.inputs else ()).union(*(x.inputs for x in subscripts))
            for number, (argument, subscripts) in enumerate(zip(self.block.arguments, self.maps, strict=True))
        }
        for op in body:
            varies = range(len(self.sizes)) if op.regions or op.name == "linalg.index" else ()
            spans |= dict.fromkeys(op.results, set(varies).union(*(spans.get(x, ()) for x in op.operands)))
        return list(spans.values())

    def _pieces(self, ranges: Sequence[range], spans: Sequence[set[int]]) -> Iterator[Sequence[range]]:
        """Halve the loops that are not reduced, until no value is large."""
        largest = max(spans, key=lambda loops: math.prod(len(ranges[loop]) for loop in loops))
        cut = max(largest - set(self.serial), key=lambda loop: len(ranges[loop]), default=None)
        if cut is None or len(ranges[cut]) == 1 or math.prod(len(ranges[loop]) for loop in largest) <= _PIECE:
            yield ranges
            return
        half = len(ranges[cut]) // 2
        for part in (ranges[cut][:half], ranges[cut][half:]):
            yield from self._pieces([*ranges[:cut], part, *ranges[cut + 1 :]], spans)

    def _arguments(self, at: Sequence[range]) -> Values:
        tensors = [*self.operands[: self.inputs], *(x.bounds for x in self.outputs)]
        operands = zip(self.block.arguments, tensors, self.maps, strict=True)
        try:
            return {name: _read(x, subscripts, at) for name, x, subscripts in operands if name in self.used}
        except IndexError:
            raise OperandError("a linalg op reads past the end of a tensor at these sizes.") from None

    def _write(self, at: Sequence[range], elements: Sequence[Bounds]) -> None:
        for output, subscripts, element in zip(self.outputs, self.maps[self.inputs :], elements, strict=True):
            output.write(subscripts, at, element)


class _Output:
    """A tensor that is updated in place."""

    def __init__(self, initial: Bounds) -> None:
        fields = initial.low, initial.high, initial.nan, initial.undefined
        self.fields = [np.broadcast_to(x, initial.shape).copy() for x in fields]
        self.is_exact = initial.low is initial.high

    @property
    def bounds(self) -> Bounds:
        low, high, nan, undefined = self.fields
        return Bounds(low, low if self.is_exact else high, nan, undefined)

    def write(self, subscripts: Sequence[Subscript], at: Sequence[range], value: Bounds) -> None:
        index = None if _are_loops(subscripts) else _index(subscripts, at)
        self.is_exact &= value.low is value.high
        for field, new in zip(self.fields, (value.low, value.high, value.nan, value.undefined), strict=True):
            if index is None:
                _view(field, subscripts, at)[...] = new
            else:
                field[index] = new


def _positions(ranges: Sequence[range]) -> Sequence[Array]:
    return np.ix_(*(np.arange(x.start, x.stop) for x in ranges))


def _read(tensor: Bounds, subscripts: Sequence[Subscript], at: Sequence[range]) -> Bounds:
    if _are_loops(subscripts):
        return rearrange(lambda x: _view(x, subscripts, at).copy(), tensor)
    return tensor[_index(subscripts, at)]


def _are_loops(subscripts: Sequence[Subscript]) -> bool:
    """Whether each is a loop of its own. Slices then serve, which are many times faster than arrays of indices."""
    return len({x.input for x in subscripts} - {None}) == len(subscripts)


def _view(tensor: Array, subscripts: Sequence[Subscript], at: Sequence[range]) -> Array:
    """With an axis for each loop."""
    loops = [x.input or 0 for x in subscripts]
    part = tensor[(*(slice(at[loop].start, at[loop].stop) for loop in loops), ...)].transpose(np.argsort(loops))
    return part[(*(slice(None) if loop in loops else None for loop in range(len(at))), ...)]


def _index(subscripts: Sequence[Subscript], at: Sequence[range]) -> tuple[Array, ...]:
    positions = _positions(at)
    return tuple(np.array(x.at(positions), ndmin=len(at), copy=None) for x in subscripts)
