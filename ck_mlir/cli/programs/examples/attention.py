"""CK's examples of two products with a softmax between them, from before ck_tile."""

from __future__ import annotations

from ck_mlir.cli.parsing.positionals import Form, forms, integer
from ck_mlir.cli.problems import chains, inits
from ck_mlir.cli.problems.softmax_gemms import ALPHA, PERMUTES, SIZES, attention, batched, of_sequences
from ck_mlir.cli.programs.examples.example import Example, named, typed

_PERMUTED = {"alpha": 1.0, "input_permute": 0, "output_permute": 1}
_SQUARE = {"M": 1024, "N": 1024, "K": 64, "O": 64}
_STEM = "scale_softmax_gemm_permute"
_HEADS = _PERMUTED | {"input_permute": 1, "head_dim": 80, "batch_size": 2, "head_num": 8}


def _lengths(*names: str) -> Form:
    return *(integer(name, "a length") for name in (*names, "head_dim", "batch_size", "head_num")), ALPHA


EXAMPLES = {
    "batched_gemm_softmax_gemm": Example(
        "attention: C = softmax(alpha * A B0) B1, for each of a batch",
        batched,
        forms(chains.SIZES, (*chains.GEMM_GEMM.strides, ALPHA)),
        {"init": 2, "M": 1020, "N": 1020, "K": 64, "O": 128, "BatchCount": 4, "alpha": 1.0, "layout": "MK_NK_NO_MO"},
        typed("example_batched_gemm_scale_softmax_gemm_xdl_{}", "fp16 bf16"),
        {**inits.GEMM_GEMM, 1: inits.USUAL[1]},
    ),
    "self_attention": Example(
        "attention of a sequence to itself",
        of_sequences,
        [_lengths("sequence_length")],
        _HEADS | {"sequence_length": 256},
        named("example_self_attention_forward_wmma_fp16"),
        inits.ATTENTION,
    ),
    "cross_attention": Example(
        "attention of one sequence to another",
        of_sequences,
        [_lengths("q_sequence_length", "kv_sequence_length")],
        _HEADS | {"q_sequence_length": 256, "kv_sequence_length": 64},
        named("example_cross_attention_forward_wmma_fp16"),
        inits.ATTENTION,
    ),
    "gemm_bias_softmax_gemm_permute": Example(
        "attention: C = softmax(alpha * A B0 + D) B1, stored as [G0, M, G1, O]",
        attention,
        [(*SIZES, ALPHA)],
        _PERMUTED | _SQUARE | {"G0": 3, "G1": 2, "input_permute": 1, "has_bias": True},
        named("example_gemm_bias_softmax_gemm_permute"),
        inits.ATTENTION,
    ),
    "gemm_softmax_gemm_permute": Example(
        "attention: C = softmax(alpha * A B0) B1",
        attention,
        [(*SIZES, ALPHA, *PERMUTES)],
        _PERMUTED | {"M": 120, "N": 1000, "K": 64, "O": 128, "G0": 7, "G1": 13},
        {
            **typed(f"example_batched_gemm_{_STEM}_xdl_{{}}", "fp16 bf16"),
            **named(f"example_batched_gemm_{_STEM}_wmma_fp16"),
            **named(f"example_batched_gemm_lower_triangle_{_STEM}_xdl_fp16", causal=True),
            **named(f"example_batched_gemm_lower_triangle_{_STEM}_wmma_fp16", causal=True),
            **named("example_multi_query_attention_forward_wmma_fp16", KV_head=1),
            **named("example_grouped_query_attention_forward_wmma_fp16", KV_head=4, G0=4, G1=16, **_SQUARE),
        },
        inits.ATTENTION,
    ),
}
