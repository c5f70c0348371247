"""The valid linalg that this pipeline cannot lower, refused with the reason before IREE sees it."""

from __future__ import annotations

from iree.compiler import ir

from ck_mlir import mlir
from ck_mlir.errors import CompileError
from ck_mlir.mlir import Operation
from ck_mlir.pipelines import queries

_REMEDIES = {
    "scf.parallel": "Use scf.for or scf.forall.",
    "tensor.gather": "Use tensor.extract in a linalg.generic.",
    "tensor.scatter": "Use iree_linalg_ext.map_store.",
}


def check(function: Operation) -> None:
    if len(function.regions[0].blocks) > 1:
        raise CompileError("the function has several blocks, and may have one. Use scf.for and scf.if.")
    on_host = set(queries.on_host(function))
    for op in queries.nested(function):
        name = op.operation.name
        if name in _REMEDIES:
            raise CompileError(f"the iree pipeline does not lower {name}. {_REMEDIES[name]}")
        if not mlir.rounds_to_nearest(op):
            raise CompileError(f"{name} has a rounding mode, and IREE only rounds to nearest. Drop it.")
        for kind in (value.type for value in op.results):
            element = getattr(kind, "element_type", kind)
            if isinstance(element, ir.IntegerType) and not element.is_signless:
                raise CompileError(f"{name} makes a {kind}. Use i{element.width}, and ops such as arith.extui.")
            if isinstance(kind, ir.UnrankedTensorType):
                raise CompileError(f"{name} makes a {kind}, which has no rank. Give it one.")
            if isinstance(kind, ir.RankedTensorType) and op not in on_host:
                raise CompileError(f"{name} makes a tensor for each element of another op. Move it out of that op.")
