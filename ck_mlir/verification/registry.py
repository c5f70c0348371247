"""The oracle for each kind of op."""

from __future__ import annotations

from typing import Any

from ck_mlir.ops.attention import AttentionBackward
from ck_mlir.ops.attention_base import AttentionOp
from ck_mlir.ops.base import Op, Product
from ck_mlir.ops.experts import Moe, RaggedGemm
from ck_mlir.ops.formula import Formula
from ck_mlir.ops.permute import Permute
from ck_mlir.ops.varlen_attention import VarlenAttentionBackward
from ck_mlir.verification.attention import AttentionOracle
from ck_mlir.verification.attention_gradients import AttentionGradientOracle
from ck_mlir.verification.experts import MoeOracle, RaggedOracle
from ck_mlir.verification.formulas import FormulaOracle
from ck_mlir.verification.oracle import Oracle
from ck_mlir.verification.permute import PermuteOracle
from ck_mlir.verification.products import ProductOracle

ORACLES: dict[type[Op], type[Oracle[Any]]] = {
    Product: ProductOracle,
    AttentionOp: AttentionOracle,
    AttentionBackward: AttentionGradientOracle,
    VarlenAttentionBackward: AttentionGradientOracle,
    RaggedGemm: RaggedOracle,
    Moe: MoeOracle,
    Permute: PermuteOracle,
    Formula: FormulaOracle,
}


def oracle_for(op: Op) -> Oracle[Any]:
    return next(ORACLES[kind](op) for kind in type(op).__mro__ if kind in ORACLES)
