"""The module that states an op."""

from __future__ import annotations

from iree.compiler import ir

from ck_mlir import declarations, mlir
from ck_mlir.dialects import attention, conv, experts, formula, gemm, permute
from ck_mlir.dialects.body import Body
from ck_mlir.ops.attention import Attention, AttentionBackward
from ck_mlir.ops.base import Op, Product
from ck_mlir.ops.conv import Conv, ConvBackwardData, ConvBackwardWeight
from ck_mlir.ops.experts import Moe, RaggedGemm
from ck_mlir.ops.formula import Formula
from ck_mlir.ops.gated_gemm import GatedGemm
from ck_mlir.ops.gemm import Contraction, Gemm, GemmReduce, GroupedGemm
from ck_mlir.ops.paged_attention import PagedAttention
from ck_mlir.ops.permute import Permute
from ck_mlir.ops.varlen_attention import VarlenAttention, VarlenAttentionBackward

_BUILDERS = {
    Gemm: ("gemm", gemm.contraction),
    Contraction: ("contraction", gemm.contraction),
    GroupedGemm: ("grouped_gemm", gemm.contraction),
    GemmReduce: ("gemm_reduce", gemm.gemm_reduce),
    GatedGemm: ("gated_gemm", gemm.contraction),
    RaggedGemm: ("ragged_gemm", experts.ragged_gemm),
    Moe: ("moe", experts.moe),
    Conv: ("conv", conv.forward),
    ConvBackwardData: ("conv_backward_data", conv.backward_data),
    ConvBackwardWeight: ("conv_backward_weight", conv.backward_weight),
    Attention: ("attention", attention.attention),
    VarlenAttention: ("varlen_attention", attention.attention),
    PagedAttention: ("paged_attention", attention.attention),
    AttentionBackward: ("attention_backward", attention.attention_backward),
    VarlenAttentionBackward: ("varlen_attention_backward", attention.attention_backward),
    Permute: ("permute", permute.permute),
}
_DIALECTS = ("arith", "func", "iree_linalg_ext", "linalg", "math", "tensor")


def build(op: Op) -> str:
    name, builder = (op._name, formula.formula) if isinstance(op, Formula) else _BUILDERS[type(op)]
    with mlir.context(builds=_DIALECTS):
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            function = declarations.declare(name, op._signature)
        with ir.InsertionPoint(function.entry_block):
            arguments = Body(op, function.arguments) if isinstance(op, Product) else function.arguments
            mlir.effect("func.return", *builder(op, arguments))  # type: ignore[operator]
        module.operation.verify()
        return str(module)
