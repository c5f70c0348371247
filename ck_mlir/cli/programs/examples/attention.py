"""CK's examples of two products with a softmax between them, from before ck_tile."""

from __future__ import annotations

from ck_mlir.cli.problems import inits, permutes
from ck_mlir.cli.programs.examples.example import Example, named

EXAMPLES = {
    "gemm_bias_softmax_gemm_permute": Example(
        "attention: C = softmax(alpha * A B0 + D) B1, stored as [G0, M, G1, O]",
        permutes.attention,
        [(*permutes.ATTENTION_SIZES, permutes.ALPHA)],
        {"M": 1024, "N": 1024, "K": 64, "O": 64, "G0": 3, "G1": 2, "alpha": 1.0},
        named("example_gemm_bias_softmax_gemm_permute"),
        inits.ATTENTION,
    ),
}
