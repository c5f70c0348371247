"""The valid linalg that this pipeline cannot lower, refused with the reason before IREE sees it."""

from __future__ import annotations

from iree.compiler import ir

from ck_mlir import dtypes, mlir
from ck_mlir.errors import CompileError
from ck_mlir.mlir import Operation
from ck_mlir.pipelines.iree import build

_TYPES = (*dict.fromkeys(dtype.mlir_name for dtype in dtypes.ALL), "i1", "index")
_DIALECTS = (
    "arith.",
    "math.",
    "affine.",
    "tensor.",
    "linalg.",
    "scf.",
    "iree_linalg_ext.",
    "func.return",
    "util.return",
)
_REMEDIES = {
    "scf.forall": "Use scf.for, or one linalg op for all of the tiles.",
    "scf.parallel": "Use scf.for.",
    "affine.for": "Use scf.for.",
    "affine.if": "Use scf.if.",
    "tensor.gather": "Use tensor.extract in a linalg.generic.",
    "tensor.scatter": "Use iree_linalg_ext.map_store.",
}


def check(function: Operation) -> None:
    if len(function.regions[0].blocks) > 1:
        raise CompileError("the function has several blocks, and may have one. Use scf.for and scf.if.")
    for op in build.nested(function):
        name = op.operation.name
        if name in _REMEDIES or not name.startswith(_DIALECTS):
            remedy = _REMEDIES.get(name, "Use the ops of linalg, tensor, scf, arith and math.")
            raise CompileError(f"the iree pipeline does not lower {name}. {remedy}")
        if not mlir.rounds_to_nearest(op):
            raise CompileError(f"{name} has a rounding mode, and IREE only rounds to nearest. Drop it.")
        for value in op.results:
            is_tensor = isinstance(value.type, ir.RankedTensorType)
            is_small_integer = isinstance(value.type, ir.IntegerType) and value.type.is_signless
            if str(value.type.element_type if is_tensor else value.type) not in _TYPES and not is_small_integer:
                raise CompileError(
                    f"{name} makes a {value.type}. Use scalars and ranked tensors of {', '.join(_TYPES)}; "
                    "ops such as arith.extui read an integer as unsigned."
                )
