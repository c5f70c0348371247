"""The loops of a generic, and those reductions whose terms may be combined in any order."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir

from ck_mlir import mlir
from ck_mlir.mlir import Operation, Type
from ck_mlir.pipelines import queries
from ck_mlir.pipelines.combiners import COMBINERS
from ck_mlir.pipelines.iree import build, fusion, scalar
from ck_mlir.pipelines.iree.scalar import Range, Scalar, Size

Position = Sequence[Size]


class Nest:
    """A generic's loops. Along the parallel ones every result has distinct elements; the rest run in order."""

    def __init__(self, op: Operation) -> None:
        self.op, maps = op, queries.maps_of(op)
        plain = [[x.position if isinstance(x, ir.AffineDimExpr) else None for x in m.results] for m in maps]
        sizes: dict[int | None, Size] = {}
        for value, loops in zip(op.operands, plain, strict=True):
            for loop, size in zip(loops, build.shape_of(value) if loops else (), strict=True):
                sizes[loop] = sizes[loop] if isinstance(sizes.get(loop), int) else size
        self.written, written = maps[len(op.inputs) :], plain[len(op.inputs) :]
        self.parallel = [x for x in dict.fromkeys(written[0]) if x is not None and all(x in y for y in written)]
        self.serial = [loop for loop in range(maps[0].n_dims) if loop not in self.parallel]
        self.shape = [sizes[loop] for loop in self.parallel]
        self.ranges: list[Range] = [(0, sizes[loop], 1) for loop in self.serial]
        widest = max(plain, key=len)
        self.by_columns = bool(self.serial and self.parallel and widest[-1] == self.parallel[-1])

    def loops(self, position: Position, counters: Position) -> list[Size]:
        given = dict(zip((*self.parallel, *self.serial), (*position, *counters), strict=False))
        return [given.get(loop, 0) for loop in range(len(self.parallel) + len(self.serial))]

    def places(self, position: Position, counters: Position = ()) -> list[Position]:
        return [scalar.subscripts(x, self.loops(position, counters)) for x in self.written]


def combiners(op: Operation) -> list[Operation]:
    """For each result, the op that alone combines it with a term. Empty unless every result has one."""
    found = []
    for old, new in zip(list(queries.body_of(op).arguments)[len(op.inputs) :], queries.yielded(op), strict=True):
        combiner = queries.producer(new, *COMBINERS)
        if not combiner or old not in list(combiner.operands) or len(queries.users(old)) + len(queries.users(new)) > 2:
            return []
        if isinstance(new.type, ir.FloatType) and new.type.width < 16:  # most have no infinity to start from
            return []
        found.append(combiner)
    return found


def identity(combiner: Operation, element: Type) -> Scalar:
    bits = getattr(element, "width", 64)  # an index has none
    return Scalar(mlir.constant(COMBINERS[combiner.operation.name](bits), element))


def widen_sums(function: Operation, wide: Type) -> None:
    """Sum narrower floats in that type, and round once. A long chain of adds would lose their digits."""
    for op in list(queries.on_host(function)):
        if op.operation.name != "linalg.generic" or fusion.is_scattering(op) or queries.maps_of(op)[-1].is_permutation:
            continue
        for number, combiner in enumerate(combiners(op)):
            if combiner.operation.name == "arith.addf" and combiner.result.type.width < wide.width:
                widen(op, number, combiner, wide)


def widen(op: Operation, number: int, combiner: Operation, wide: Type) -> None:
    """Combine the floats of the result of that number in a wider type, and round it afterwards."""
    operand, result, narrow = len(op.inputs) + number, op.results[number], combiner.result.type
    with ir.InsertionPoint(op):
        op.operands[operand] = build.converted("arith.extf", op.operands[operand], wide)
    uses, total = queries.users(result), queries.body_of(op).arguments[operand]
    result.set_type(op.operands[operand].type)
    for value in (total, combiner.result):
        value.set_type(wide)
    with ir.InsertionPoint(combiner):
        for side, value in enumerate(combiner.operands):
            combiner.operands[side] = Scalar(value).cast("arith.extf", wide).value
    with ir.InsertionPoint.after(op):
        rounded = build.converted("arith.truncf", result, narrow)
    for user, position in uses:
        user.operands[position] = rounded
