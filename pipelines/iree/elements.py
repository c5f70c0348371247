"""Single elements of tensors, computed from the ops that define them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence, Set

from iree.compiler import ir

from ck_mlir import mlir
from ck_mlir.mlir import Operation, Value
from ck_mlir.pipelines import queries
from ck_mlir.pipelines.iree import build, scalar
from ck_mlir.pipelines.iree.scalar import Scalar, Size


class ElementReader:
    """Builds single elements of tensors at the insertion point. Those that are `fused` are computed there."""

    def __init__(self, fused: Set[Value] = frozenset()) -> None:
        self._fused = fused
        self._known: dict[Hashable, Scalar] = {}

    def read(self, value: Value, position: Sequence[Size]) -> Scalar:
        if not queries.is_tensor(value):
            return Scalar(value)
        if 0 in value.type.shape or queries.producer(value, "tensor.empty"):
            return Scalar(mlir.constant(0, value.type.element_type))
        if value not in self._fused:
            return build.extract(value, position)
        key = (ir.InsertionPoint.current.block, value, *(x if isinstance(x, int) else x.value for x in position))
        if key not in self._known:
            op = value.owner.opview
            loops = [position[axis] for axis in build.inverse(queries.loops_of(queries.maps_of(op)[-1]))]
            (self._known[key],) = self.iterate(op, loops)
        return self._known[key]

    def iterate(self, op: Operation, loops: Sequence[Size], olds: Sequence[Scalar] = ()) -> list[Scalar]:
        """One iteration of a generic. `olds` stand for the elements of its outputs, if given."""
        operands = zip(queries.body_of(op).arguments, op.operands, queries.maps_of(op), strict=True)
        arguments = [
            None if queries.is_unused(argument) else self.read(value, scalar.subscripts(subscripts, loops))
            for argument, value, subscripts in list(operands)[: len(op.operands) - len(olds)]
        ]
        return self.inline(op, [*arguments, *olds], loops)

    def inline(self, op: Operation, arguments: Sequence[Scalar | None], loops: Sequence[Size] = ()) -> list[Scalar]:
        """Copy the body of `op`, and return what it yields."""
        copies = {old: new.value for old, new in zip(queries.body_of(op).arguments, arguments, strict=True) if new}
        for inner in list(queries.body_of(op).operations)[:-1]:
            self._copy(inner, copies, loops)
        return [Scalar(copies.get(result, result)) for result in queries.yielded(op)]

    def copy(self, op: Operation) -> list[Scalar]:
        return list(map(Scalar, self._copy(op, {}, ())))

    def _copy(self, op: Operation, copies: dict[Value, Value], loops: Sequence[Size]) -> list[Value]:
        name, operands = op.operation.name, [copies.get(x, x) for x in op.operands]
        if name == "linalg.index":
            results = [scalar.index(loops[op.attributes["dim"].value]).value]
        elif name == "tensor.extract":
            results = [self.read(operands[0], list(map(Scalar, operands[1:]))).value]
        elif name == "tensor.dim" and (axis := queries.constant_of(op.index)) is not None:
            results = [scalar.index(build.shape_of(op.source)[int(axis)]).value]
        else:
            attributes, types = {x: op.attributes[x] for x in op.attributes}, [x.type for x in op.results]
            made = ir.Operation.create(name, types, operands, attributes, regions=len(op.regions))
            for old_region, new_region in zip(op.regions, made.regions, strict=True):
                for old in old_region.blocks:
                    new = new_region.blocks.append(*(x.type for x in old.arguments))
                    copies.update(zip(old.arguments, new.arguments, strict=True))
                    with ir.InsertionPoint(new):
                        for inner in old.operations:
                            self._copy(inner, copies, loops)
            results = list(made.results)
        copies.update(zip(op.results, results, strict=True))
        return results
