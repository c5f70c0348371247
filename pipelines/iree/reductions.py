"""The loops of a generic, and those reductions whose terms may be combined in any order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from iree.compiler import ir

from ck_mlir import mlir
from ck_mlir.mlir import Operation, Type, Value
from ck_mlir.pipelines.iree import build, fusion, scalar
from ck_mlir.pipelines.iree.scalar import Range, Scalar, Size

# The combiners whose terms may come in any order, and the term that changes nothing.
_IDENTITIES: dict[str, Callable[[int], float]] = {
    **dict.fromkeys(("addf", "addi", "ori", "xori", "maxui"), lambda _: 0),
    **dict.fromkeys(("mulf", "muli"), lambda _: 1),
    **dict.fromkeys(("andi", "minui"), lambda _: -1),
    **dict.fromkeys(("maxnumf", "minnumf"), lambda _: math.nan),
    "maximumf": lambda _: -math.inf,
    "minimumf": lambda _: math.inf,
    "maxsi": lambda bits: -(2 ** (bits - 1)),
    "minsi": lambda bits: 2 ** (bits - 1) - 1,
}

Position = Sequence[Size]


class Nest:
    """A generic's loops. Along the parallel ones every result has distinct elements; the rest run in order."""

    def __init__(self, op: Operation) -> None:
        self.op, maps = op, build.maps_of(op)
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
    for old, new in zip(list(build.body_of(op).arguments)[len(op.inputs) :], build.yielded(op), strict=True):
        combiner = build.producer(new, *(f"arith.{name}" for name in _IDENTITIES))
        if not combiner or old not in list(combiner.operands) or len(build.users(old)) + len(build.users(new)) > 2:
            return []
        if isinstance(new.type, ir.FloatType) and new.type.width < 16:  # most have no infinity to start from
            return []
        found.append(combiner)
    return found


def identity(combiner: Operation, element: Type) -> Scalar:
    of_width = _IDENTITIES[combiner.operation.name.removeprefix("arith.")]
    return Scalar(mlir.constant(of_width(getattr(element, "width", 64)), element))


def widen_sums(function: Operation, wide: Type) -> None:
    """Sum narrower floats in that type, and round once. A long chain of adds would lose their digits."""
    for op in list(build.on_host(function)):
        if op.operation.name != "linalg.generic" or fusion.is_scattering(op) or build.maps_of(op)[-1].is_permutation:
            continue
        for number, combiner in enumerate(combiners(op)):
            if combiner.operation.name == "arith.addf" and combiner.result.type.width < wide.width:
                _widen(op, number, combiner, wide)


def _widen(op: Operation, number: int, combiner: Operation, wide: Type) -> None:
    operand, result, narrow = len(op.inputs) + number, op.results[number], combiner.result.type
    with ir.InsertionPoint(op):
        op.operands[operand] = _converted(op.operands[operand], "arith.extf", wide)
    uses, total = build.users(result), build.body_of(op).arguments[operand]
    result.set_type(op.operands[operand].type)
    for value in (total, combiner.result):
        value.set_type(wide)
    with ir.InsertionPoint(combiner):
        for side, value in enumerate(combiner.operands):
            combiner.operands[side] = Scalar(value).cast("arith.extf", wide).value
    with ir.InsertionPoint.after(op):
        rounded = _converted(result, "arith.truncf", narrow)
    for user, position in uses:
        user.operands[position] = rounded


def _converted(source: Value, cast: str, element: Type) -> Value:
    maps = [build.projection(source.type.rank, range(source.type.rank))] * 2
    return build.generic(
        [source], build.empty(build.shape_of(source), element), maps, lambda x, _: x.cast(cast, element)
    )
