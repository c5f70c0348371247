"""ckProfiler's GEMMs and contractions, a row each."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import ck_mlir as ck
from ck_mlir.cli.parsing.positionals import Field, Values, code, forms, integer, per_group, signed
from ck_mlir.cli.problems import chains, contractions, gemms, inits
from ck_mlir.cli.problems.gemms import LAYOUT, SCALES, Extra, GemmBuilder, sizes
from ck_mlir.cli.problems.problem import Types
from ck_mlir.cli.programs.operation import LAUNCHES, PLAIN_TYPES, Operation, dtype_codes, splitting
from ck_mlir.cli.running import instances, perf_lines

_F16_F8 = Types("f16", "f8", "f16")
_F16_INT8, _BF16_INT8 = (Types(name, "int8", name, (name, name)) for name in ("f16", "bf16"))
_IN_F8 = Types("f16", "f16", "f16", ("f8", "f8"))
_MIXED = (*PLAIN_TYPES, Types("f8", "f16", "f16"), _F16_F8)
_UNIVERSAL = (*_MIXED, _IN_F8, Types("f8", "f8", "bf16"))
_SCALED = (
    *(replace(Types.all(x) if isinstance(x, str) else x, d="f32") for x in _UNIVERSAL),
    Types("int8", "int8", "bf16", d="f32"),
    Types("int8", "int8", "f16"),
    Types("f8", "f8", "f16", d="f32"),
)
_CONTRACTED = ("f32", "f64", "f16", "bf16")

_SIZE, _GROUPS = sizes("C"), tuple(map(per_group, sizes("C")))
_K_BATCH = signed("KBatch", "pieces that K is cut into; 0 or less sweeps")
_ROTATING = (*LAUNCHES, integer("rotatingMB", "has no effect: the inputs stay in the caches"))
_FEW_LAUNCHES = {"warmup": 1, "iters": 10}
_COUNT = integer("BatchCount", "the number of GEMMs")
_BLOCKS = integer(
    "NumSKBlocks", "workgroups that share K; 0 shares none, and -1 fills the chip", -1, instances.ANY_BLOCKS
)


def _fused(summary: str, epilogue: Callable[..., Any], ds: int, types: Sequence[Types | str], **own: Any) -> Operation:
    tail = sizes(*(f"D{i}" for i in range(ds)), "E")
    head = dtype_codes(types), LAYOUT
    return Operation(summary, gemms.with_ds(epilogue, ds), head, [tail], perf_lines.short_best, **own)


def _chain(summary: str, builder: chains.ChainBuilder, modes: inits.Modes) -> Operation:
    return Operation(
        summary,
        builder,
        (dtype_codes(("f32", "f16", "bf16")), chains.LAYOUT),
        forms((), chains.SIZES, builder.strides),
        perf_lines.short_best,
        modes,
        {"M": 1024, "N": 1024, "K": 64, "O": 128, "BatchCount": 4},
        perf=perf_lines.narrow_perf,
    )


def _zero_is_packed(values: Values) -> Values:
    return values | {name: -1 for name in ("StrideA", "StrideB", "StrideC") if values[name] == 0}


_UNIVERSAL_GEMM = Operation(
    "C = A B, in mixed types and with split-K",
    gemms.universal,
    (dtype_codes((*_UNIVERSAL, Types("f16", "int4", "f16"), Types("bf16", "int4", "bf16"))), LAYOUT),
    forms((*_SIZE, _K_BATCH), _ROTATING),
    perf_lines.long_best,
    inits.SMALL_INTEGERS,
    _FEW_LAUNCHES,
    splitting("KBatch", 1, 2, 4, 8, 16, 19, 32, 38),
    perf_lines.K_BATCH,
)
_SPLIT_K = replace(
    _UNIVERSAL_GEMM,
    summary="C = A B, with split-K",
    head=(dtype_codes((*_MIXED, _IN_F8)), LAYOUT),
    tails=forms((*_SIZE, _K_BATCH), LAUNCHES),
    partitions=splitting("KBatch", 1, 2, 4, 8, 12, 16, 19, 20, 32, 38),
)
_REDUCE = Operation(
    "C = A B, and the mean and mean square of its rows",
    gemms.reduce,
    (dtype_codes(("f32", "f16")), LAYOUT),
    forms(_SIZE, (Field("ignored", "has no effect, as in CK", str),)),
    perf_lines.short_best,
    perf=perf_lines.narrow_perf,
)
_BATCHED = Operation(
    "C = A B for each of a batch",
    gemms.batched,
    (dtype_codes(PLAIN_TYPES), LAYOUT),
    [(*_SIZE, *map(gemms.batch_stride, "ABC"), _COUNT)],
    perf_lines.short_best,
)
_GROUPED = Operation(
    "GEMMs of different sizes in one launch",
    gemms.grouped,
    (dtype_codes(_MIXED), LAYOUT),
    [*forms(_GROUPS, (_K_BATCH,), LAUNCHES), _GROUPS + LAUNCHES],
    perf_lines.short_best,
    defaults={"KBatch": 1},
    partitions=splitting("KBatch", 1, 2, 4, 8, 12, 16, 20, 24, 32, 48, 64),
    suffixes=perf_lines.GROUPED_K_BATCH,
    perf=perf_lines.grouped_perf,
)
_TILE_LOOP = Operation(
    "grouped GEMMs, whose sizes a launch reads from the device",
    gemms.grouped,
    (dtype_codes(["f16"]), LAYOUT),
    forms(_GROUPS, LAUNCHES),
    perf_lines.short_best,
    inits.TILE_LOOP,
    {"warmup": 10, "iters": 50},
    perf=perf_lines.grouped_perf,
)
_CONTRACTION = Operation(
    "E = alpha * A B + beta * D, with several axes each for M, N and K",
    contractions.BILINEAR,
    (
        dtype_codes(_CONTRACTED),
        code("compute", dict(enumerate(_CONTRACTED))),
        integer("ndim", "axes each for M, N and K", 1, 6),
        LAYOUT,
    ),
    forms(SCALES + contractions.SIZES, contractions.STRIDES),
    perf_lines.contraction_best,
    inits.CENTRED_D,
)

GEMM_OPERATIONS = {
    "gemm": Operation(
        "C = A B",
        GemmBuilder(),
        (dtype_codes((*PLAIN_TYPES, "f8")), LAYOUT),
        forms(_SIZE, LAUNCHES),
        perf_lines.long_best,
        inits.GEMM_PROFILER,
        _FEW_LAUNCHES,
    ),
    "gemm_universal": _UNIVERSAL_GEMM,
    "gemm_splitk": _SPLIT_K,
    "gemm_universal_reduce": replace(
        _SPLIT_K,
        summary="C = A B, with split-K and a launch that adds the pieces",
        head=(dtype_codes((*_MIXED[:5], _BF16_INT8, _IN_F8)), LAYOUT),
        tails=_UNIVERSAL_GEMM.tails,
    ),
    "gemm_universal_streamk": Operation(
        "C = A B, by Stream-K",
        GemmBuilder(),
        (dtype_codes(_UNIVERSAL), LAYOUT),
        forms(_SIZE + gemms.STREAM_K, _ROTATING),
        perf_lines.long_best,
        inits.SMALL_INTEGERS,
        {"warmup": 20, "iters": 50},
        lambda values: instances.stream_k(values, sweep=(1, 0, 2, 3, 4)),
        perf_lines.STREAM_K,
    ),
    "gemm_streamk": Operation(
        "C = A B, by Stream-K; a stride of 0 is packed too",
        GemmBuilder(),
        (dtype_codes(PLAIN_TYPES), LAYOUT),
        forms(_SIZE, (_BLOCKS,)),
        perf_lines.long_best,
        inits.STREAM_K,
        {"NumSKBlocks": -1},
        instances.stream_k_blocks,
        settled=_zero_is_packed,
    ),
    "gemm_bilinear": Operation(
        "E = alpha * A B + beta * D",
        gemms.BILINEAR,
        (dtype_codes(PLAIN_TYPES), LAYOUT),
        [sizes("D", "E") + SCALES],
        perf_lines.short_best,
    ),
    "gemm_add": _fused("E = A B + D0", operator.add, 1, (_F16_INT8, _BF16_INT8)),
    "gemm_add_relu": _fused("E = Relu(A B + D0)", gemms.bias_relu, 1, (_F16_INT8, _BF16_INT8)),
    "gemm_add_silu": _fused("E = Silu(A B + D0)", lambda c, d: ck.silu(c + d), 1, (_F16_INT8, _BF16_INT8)),
    "gemm_fastgelu": _fused("E = FastGelu(A B)", ck.fast_gelu, 0, PLAIN_TYPES),
    "gemm_add_fastgelu": _fused(
        "E = FastGelu(A B + D0)", lambda c, d: ck.fast_gelu(c + d), 1, (*PLAIN_TYPES, _F16_INT8, _BF16_INT8)
    ),
    "gemm_add_add_fastgelu": _fused("E = FastGelu(A B + D0 + D1)", gemms.add_add_fastgelu, 2, PLAIN_TYPES),
    "gemm_add_multiply": _fused("E = (A B + D0) * D1", gemms.add_multiply, 2, PLAIN_TYPES, modes=inits.ADD_MULTIPLY),
    "gemm_multiply_add": _fused(
        "E = A B * D0 + D1",
        lambda c, d0, d1: c * d0 + d1,
        2,
        ("f16", replace(_F16_F8, d="f32")),
        modes=inits.MULTIPLY_ADD,
    ),
    "gemm_multiply_multiply": replace(
        _UNIVERSAL_GEMM,
        summary="E = A B * D0 * D1; D1 is column-major, so strides of 0 scale the columns and the rows",
        build=GemmBuilder(
            gemms.multiply_multiply,
            [("d0_m_n", "StrideD0"), Extra("d1_m_n", "StrideD1", by_rows=False)],
            ("e_m_n", "StrideE"),
        ),
        head=(dtype_codes(_SCALED), LAYOUT),
        tails=forms(sizes("D0", "D1", "E"), (_K_BATCH, *_ROTATING)),
        modes=inits.MULTIPLY_MULTIPLY,
        defaults={"KBatch": 1, **_FEW_LAUNCHES},
    ),
    "gemm_ab_scale": replace(
        _UNIVERSAL_GEMM,
        summary="E = A B, where each block of A and of B has a scale",
        build=gemms.ab_scale,
        head=(dtype_codes({7: _UNIVERSAL[7]}), LAYOUT, code("tile", {0: (128, 128, 128), 1: (1, 128, 128)})),
        tails=[*forms(sizes("E"), _ROTATING), *forms((*sizes("E"), _K_BATCH), _ROTATING)],
        modes=inits.AB_SCALE,
        suffixes=replace(perf_lines.K_BATCH, argument="KBatch"),
    ),
    "gemm_add_relu_add_layernorm": Operation(
        "H = LayerNorm(Relu(A B + D0) + D1), in two launches",
        chains.add_relu_add_layernorm,
        (dtype_codes(("f32", "f16", "bf16")), LAYOUT),
        [sizes("D0", "D1", "H")],
        perf_lines.gemm_norm_best,
        inits.GEMM_NORM,
        perf=perf_lines.bandwidth,
    ),
    "gemm_reduce": _REDUCE,
    "gemm_bias_add_reduce": replace(
        _REDUCE,
        summary="C = A B + bias + D0, and the mean and mean square of its rows",
        build=gemms.bias_add_reduce,
        tails=[sizes("C", "C1")],
        modes=inits.CENTRED_D,
    ),
    "batched_gemm": _BATCHED,
    "batched_gemm_multi_d": replace(_BATCHED, head=(dtype_codes(("f16", "int8")), LAYOUT)),
    "batched_gemm_reduce": replace(
        _REDUCE, summary="gemm_reduce for each of a batch", build=gemms.batched_reduce, tails=[(*_SIZE, _COUNT)]
    ),
    "batched_gemm_gemm": _chain("C = (A B0) B1, in one kernel", chains.GEMM_GEMM, inits.GEMM_GEMM),
    "batched_gemm_add_relu_gemm_add": _chain(
        "E1 = Relu(A0 B0 + D0) B1 + D1, in one kernel", chains.ADD_RELU_GEMM_ADD, inits.RELU_CHAIN
    ),
    "grouped_gemm": _GROUPED,
    "grouped_gemm_fixed_nk": replace(
        _GROUPED,
        summary="grouped GEMMs, with quantised weights; N and K may differ too",
        head=(dtype_codes((_BF16_INT8, "f16", _F16_F8, _F16_INT8, "bf16")), LAYOUT),
        defaults={"KBatch": 1, **_FEW_LAUNCHES},
    ),
    "grouped_gemm_two_stage": replace(
        _GROUPED,
        summary="grouped GEMMs, with split-K and a launch that adds the pieces",
        head=(dtype_codes(("f16", _BF16_INT8, "bf16")), LAYOUT),
        defaults={"KBatch": 1, **_FEW_LAUNCHES},
    ),
    "grouped_gemm_fastgelu": Operation(
        "C = FastGelu(A B) for each group",
        GemmBuilder(ck.fast_gelu).grouped,
        (dtype_codes(PLAIN_TYPES), LAYOUT),
        [_GROUPS],
        perf_lines.short_best,
        inits.GROUPED_GELU,
    ),
    "grouped_gemm_tile_loop": _TILE_LOOP,
    "grouped_gemm_multiply_tile_loop": replace(
        _TILE_LOOP,
        summary="E = A B * D for each group; D has E's strides",
        build=GemmBuilder(operator.mul, [("d_m_n", "StrideC")], ("e_m_n", "StrideC"), counts_extras=True).grouped,
        head=(dtype_codes([_BF16_INT8]), LAYOUT),
    ),
    "contraction_bilinear": _CONTRACTION,
    "contraction_scale": replace(
        _CONTRACTION,
        summary="E = alpha * A B, with several axes each for M, N and K",
        build=contractions.SCALE,
        tails=forms(SCALES[:1] + contractions.SIZES, tuple(x for x in contractions.STRIDES if x.name != "StridesD")),
    ),
}
