"""Each op as linalg on tensors. Nothing here knows a target."""

from __future__ import annotations

from iree.compiler import ir

from ck_mlir import mlir
from ck_mlir.dialects import conv, gemm
from ck_mlir.dialects.body import Body
from ck_mlir.ops.base import Op
from ck_mlir.ops.conv import Conv, ConvBackwardData, ConvBackwardWeight
from ck_mlir.ops.gemm import Contraction, Gemm, GemmReduce, GroupedGemm

_BUILDERS = {
    Gemm: ("gemm", gemm.contraction),
    Contraction: ("contraction", gemm.contraction),
    GroupedGemm: ("grouped_gemm", gemm.contraction),
    GemmReduce: ("gemm_reduce", gemm.gemm_reduce),
    Conv: ("conv", conv.forward),
    ConvBackwardData: ("conv_backward_data", conv.backward_data),
    ConvBackwardWeight: ("conv_backward_weight", conv.backward_weight),
}


def build(op: Op) -> str:
    """The module that states `op`."""
    name, builder = _BUILDERS[type(op)]
    with mlir.context():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            function = mlir.declare(name, op._signature)
        with ir.InsertionPoint(function.entry_block):
            mlir.effect("func.return", *builder(op, Body(op, function.arguments)))  # type: ignore[operator]
        module.operation.verify()
        return str(module)
