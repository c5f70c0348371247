"""Scalars with Python's operators, arithmetic on positions, and loops and branches as Python functions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import affine, arith, scf

from ck_mlir import mlir
from ck_mlir.mlir import Type, Value


class Scalar:
    """A float, an integer or an index. Integers divide and shift as unsigned, and compare as signed."""

    def __init__(self, value: Value) -> None:
        self.value = value

    @property
    def is_float(self) -> bool:
        return isinstance(self.value.type, ir.FloatType)

    @property
    def type(self) -> Type:
        return self.value.type

    def constant(self, number: float) -> Scalar:
        """A constant of the same type."""
        return Scalar(mlir.constant(number, self.value.type))

    def _operand(self, other: Scalar | float) -> Value:
        return (other if isinstance(other, Scalar) else self.constant(other)).value

    def apply(self, name: str, *others: Scalar | float) -> Scalar:
        return Scalar(mlir.create(name, self.value.type, self.value, *map(self._operand, others)))

    def cast(self, name: str, result: Type) -> Scalar:
        return self if result == self.type else Scalar(mlir.create(name, result, self.value))

    def compare(self, predicate: str, other: Scalar | float) -> Scalar:
        if self.is_float:
            return Scalar(arith.cmpf(arith.CmpFPredicate[predicate], self.value, self._operand(other)))
        return Scalar(arith.cmpi(arith.CmpIPredicate[predicate], self.value, self._operand(other)))

    def equals(self, other: Scalar | float) -> Scalar:
        return self.compare("OEQ" if self.is_float else "eq", other)

    def select(self, then: Scalar | float, otherwise: Scalar | float) -> Scalar:
        typed = then if isinstance(then, Scalar) else otherwise
        assert isinstance(typed, Scalar)
        return Scalar(arith.select(self.value, typed._operand(then), typed._operand(otherwise)))

    def __add__(self, other: Scalar | float) -> Scalar:
        return self.apply("arith.addf" if self.is_float else "arith.addi", other)

    def __sub__(self, other: Scalar | float) -> Scalar:
        return self.apply("arith.subf" if self.is_float else "arith.subi", other)

    def __mul__(self, other: Scalar | float) -> Scalar:
        return self.apply("arith.mulf" if self.is_float else "arith.muli", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Scalar:
        return self.constant(other) - self

    def __rtruediv__(self, other: float) -> Scalar:
        return self.constant(other) / self

    def __neg__(self) -> Scalar:
        return self.apply("arith.negf") if self.is_float else 0 - self

    def __abs__(self) -> Scalar:
        return self.apply("math.absf" if self.is_float else "math.absi")

    def __xor__(self, other: Scalar | int) -> Scalar:
        return self.apply("arith.xori", other)

    def __truediv__(self, other: Scalar | float) -> Scalar:
        return self.apply("arith.divf", other)

    def __floordiv__(self, other: Scalar | int) -> Scalar:
        return self.apply("arith.divui", other)

    def __mod__(self, other: Scalar | int) -> Scalar:
        return self.apply("arith.remui", other)

    def __and__(self, other: Scalar | int) -> Scalar:
        return self.apply("arith.andi", other)

    def __or__(self, other: Scalar | int) -> Scalar:
        return self.apply("arith.ori", other)

    def __lshift__(self, other: Scalar | int) -> Scalar:
        return self.apply("arith.shli", other)

    def __rshift__(self, other: Scalar | int) -> Scalar:
        return self.apply("arith.shrui", other)

    def __lt__(self, other: Scalar | float) -> Scalar:
        return self.compare("OLT" if self.is_float else "slt", other)

    def __gt__(self, other: Scalar | float) -> Scalar:
        return self.compare("OGT" if self.is_float else "sgt", other)


Size = int | Scalar  # known now, or at run time
Range = tuple[Size, Size, Size]  # start, stop and step


def index(size: Size) -> Scalar:
    return size if isinstance(size, Scalar) else Scalar(mlir.constant(size, mlir.index_type()))


def at_least_one(size: Size) -> Size:
    return max(size, 1) if isinstance(size, int) else size.apply("arith.maxsi", 1)


def ceil_div(size: Size, divisor: int) -> Size:
    return (size + divisor - 1) // divisor


def minimum(x: Size, y: Size) -> Size:
    return min(x, y) if isinstance(x, int) and isinstance(y, int) else index(x).apply("arith.minsi", y)


def all_of(tests: Sequence[Scalar]) -> Scalar | None:
    return functools.reduce(operator.and_, tests) if tests else None


def masked(inside: Scalar | None, x: Scalar) -> Scalar:
    return x if inside is None else inside.select(x, 0)


def linearize(coordinates: Sequence[Size], extents: Sequence[Size]) -> Size:
    flat: Size = coordinates[0] if coordinates else 0
    for coordinate, extent in zip(coordinates[1:], extents[1:], strict=True):
        flat = flat * extent + coordinate
    return flat


def delinearize(flat: Scalar, extents: Sequence[Size]) -> list[Scalar]:
    coordinates = []
    for extent in map(at_least_one, reversed(extents[1:])):
        coordinates.append(flat % extent)
        flat //= extent
    return [flat, *reversed(coordinates)] if extents else []


def subscripts(indexing_map: Any, loops: Sequence[Size]) -> list[Size]:
    def subscript(axis: int, expression: Any) -> Size:
        if isinstance(expression, ir.AffineDimExpr):
            return loops[expression.position]
        return Scalar(affine.apply(indexing_map.get_submap([axis]), [index(x).value for x in loops]))

    return [subscript(*pair) for pair in enumerate(indexing_map.results)]


@contextmanager
def loops(ranges: Sequence[Range]) -> Iterator[list[Scalar]]:
    """A nest of loops that carry nothing."""
    with ExitStack() as nest:
        counters = []
        for limits in ranges:
            loop = scf.ForOp(*(index(x).value for x in limits))
            with ir.InsertionPoint(loop.body):
                end = scf.YieldOp([])
            nest.enter_context(ir.InsertionPoint(end))
            counters.append(Scalar(loop.induction_variable))
        yield counters


Step = Callable[[list[Scalar], list[Scalar]], Sequence[Scalar]]  # from the counters and the carried, the next carried


def fold(ranges: Sequence[Range], start: Sequence[Scalar], step: Step) -> list[Scalar]:
    """A nest of loops that carry values."""
    if not ranges:
        return list(step([], list(start)))
    loop = scf.ForOp(*(index(x).value for x in ranges[0]), [x.value for x in start])
    with ir.InsertionPoint(loop.body):
        counter, *carried = map(Scalar, loop.body.arguments)
        results = fold(ranges[1:], carried, lambda inner, values: step([counter, *inner], values))
        scf.YieldOp([x.value for x in results])
    return list(map(Scalar, loop.results))


@contextmanager
def only_if(condition: Scalar | None) -> Iterator[None]:
    if condition is None:
        yield
        return
    with ir.InsertionPoint(scf.IfOp(condition.value).then_block):
        yield
        scf.YieldOp([])


def branch(condition: Scalar, result: Type, then: Callable[[], Scalar], otherwise: Callable[[], Scalar]) -> Scalar:
    op = scf.IfOp(condition.value, [result], has_else=True)
    for block, compute in ((op.then_block, then), (op.else_block, otherwise)):
        with ir.InsertionPoint(block):
            scf.YieldOp([compute().value])
    return Scalar(op.results[0])
