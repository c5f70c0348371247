"""`scf.forall` as a nest of `scf.for`. The ops inside it are parallel enough."""

from __future__ import annotations

from iree.compiler import ir

from ck_mlir import mlir
from ck_mlir.mlir import Operation
from ck_mlir.pipelines import queries
from ck_mlir.pipelines.iree import build, scalar
from ck_mlir.pipelines.iree.scalar import Scalar


def serialize(function: Operation) -> None:
    for op in reversed([op for op in queries.nested(function) if op.operation.name == "scf.forall"]):
        with ir.InsertionPoint(op):
            build.replace(op, [x.value for x in _as_loops(op)])


def _as_loops(op: Operation) -> list[Scalar]:
    operands, block = iter(op.operands), queries.body_of(op)
    limits = [build.mixed(op.attributes[f"static{name}"], operands) for name in ("LowerBound", "UpperBound", "Step")]
    initial, (*body, end) = list(map(Scalar, operands)), block.operations

    def step(counters: list[Scalar], carried: list[Scalar]) -> list[Scalar]:
        shared = dict(zip(list(block.arguments)[len(counters) :], (x.value for x in carried), strict=True))
        inserts = [(insert, insert.dest) for insert in queries.body_of(end).operations]
        for argument, new in zip(block.arguments, (*counters, *carried), strict=True):
            argument.replace_all_uses_with(new.value)
        for inner in body:
            ir.InsertionPoint.current.insert(inner.detach_from_parent())
        for insert, target in inserts:
            source, _, *window = insert.operands
            attributes = {name: insert.attributes[name] for name in insert.attributes}
            shared[target] = mlir.create(
                "tensor.insert_slice", target.type, source, shared[target], *window, **attributes
            )
        return list(map(Scalar, shared.values()))

    return scalar.fold(list(zip(*limits, strict=True)), initial, step)
