"""CK's examples of several GEMMs in one launch: batches, groups and chains."""

from __future__ import annotations

from collections.abc import Sequence

import ck_mlir as ck
from ck_mlir.cli.parsing.positionals import Values, forms, integer, per_group
from ck_mlir.cli.problems import chains, gemms, inits
from ck_mlir.cli.problems.gemms import RCR, RRR, GemmBuilder, sizes
from ck_mlir.cli.problems.inits import CENTRED, POSITIVE, Mode
from ck_mlir.cli.programs.examples.example import Example, named, typed, types
from ck_mlir.cli.programs.examples.gemms import GEMM, K_BATCH, by_k_batch

_GROUPS = tuple(map(per_group, sizes("C")))
_CHAIN = {"M": 1024, "N": 1024, "K": 64, "O": 128, "BatchCount": 4, "layout": "MK_NK_NO_MO"}
_ADD_ADD_RELU_GEMM_ADD = chains.ChainBuilder(
    lambda a, b0, d00, d01, b1, d1: ck.relu(a @ b0 + (d00 + d01)) @ b1 + d1,
    {x: x for x in ("A0", "B0", "D00", "D01", "B1", "D1", "E1")},
)
# What CK's programs draw from their fixed seeds.
_DRAWN_BATCH = {"M": 1280, "N": 1536, "K": 832}
_DRAWN_ROWS = 231, 198, 233, 243, 209, 255, 202, 236, 169, 205, 186, 171, 242, 251, 227, 198


def _groups(m: Sequence[int], n: Sequence[int] | int, k: Sequence[int] | int) -> Values:
    """Packed. A single number is that of every group."""
    lists = {"M": m, "N": n, "K": k, "StrideA": -1, "StrideB": -1, "StrideC": -1}
    return {name: [x] * len(m) if isinstance(x, int) else list(x) for name, x in lists.items()}


_GROWING = range(256, 4097, 256)

EXAMPLES = {
    "batched_gemm": Example(
        "C = A B for each of a batch",
        gemms.batched,
        [(*sizes("C"), integer("BatchCount", "the number of GEMMs"))],
        GEMM | _DRAWN_BATCH | {"BatchCount": 16} | {f"BatchStride{x}": -1 for x in "ABC"},
        typed("example_batched_gemm_xdl_{}", "fp16 fp32 bf16 int8 int4"),
        names={"c_g_m_n": "e_g_m_n"},
    ),
    "grouped_gemm": Example(
        "GEMMs of different sizes in one launch",
        gemms.grouped,
        [_GROUPS],
        {"layout": RCR, **_groups(_GROWING, range(128, 2049, 128), range(128, 1089, 64))},
        {
            **typed("example_grouped_gemm_xdl_{}", "fp16 fp32 bf16 int8 int4"),
            **named("example_grouped_gemm_xdl_splitk_fp16"),
            **named("example_grouped_gemm_multiple_d_dl_fp16", layout=RRR),
            **named(
                "example_grouped_gemm_multiple_d_xdl_fp16",
                build=GemmBuilder(
                    lambda c, d0, d1: c + d0 + d1, [("d0_m_n", "StrideC"), ("d1_m_n", "StrideC")], counts_extras=True
                ).grouped,
                time=1,
                **_groups((64, 127, 255, 129, 260, 190, 77), 252, 4608),
            ),
        },
    ),
    "grouped_gemm_fixed_nk": Example(
        "the same, with split-K",
        gemms.grouped,
        forms((K_BATCH,), _GROUPS),
        {"layout": RCR, "KBatch": 1, **_groups(_DRAWN_ROWS, 1024, 1024)},
        {
            **named("example_grouped_gemm_xdl_fixed_nk_fp16"),
            **named(
                "example_grouped_gemm_xdl_fixed_nk_fp16_fp8",
                dtype=types("fp16 fp8 fp16"),
                **_groups(_GROWING, 256, 128),
            ),
            **named(
                "example_grouped_gemm_xdl_fixed_nk_bias_fp16",
                build=GemmBuilder(lambda c, d: c + d, [("d_m_n", None)], counts_extras=True).grouped,
                dtype=types("fp16 fp16 fp32"),
                layout=RRR,
                **_groups([int(i in (1, 14)) for i in range(16)], 768, 4608),
            ),
        },
        partitions=by_k_batch,
    ),
    "batched_gemm_gemm": Example(
        "C = A B0 B1",
        chains.GEMM_GEMM,
        forms(chains.SIZES, chains.GEMM_GEMM.strides),
        _CHAIN,
        typed("example_batched_gemm_gemm_xdl_{}", "fp16 bf16 fp32 int8 int4"),
        {**inits.GEMM_GEMM, 1: inits.USUAL[1]},
    ),
    "batched_gemm_add_add_relu_gemm_add": Example(
        "E1 = relu(A0 B0 + D00 + D01) B1 + D1",
        _ADD_ADD_RELU_GEMM_ADD,
        forms(chains.SIZES, _ADD_ADD_RELU_GEMM_ADD.strides),
        _CHAIN | {"time": 1},
        named("example_batched_gemm_add_add_relu_gemm_add_xdl_fp16"),
        {**inits.GEMM_GEMM, 2: Mode(POSITIVE, POSITIVE, between=(POSITIVE, POSITIVE, CENTRED))},
    ),
}
