"""CK's examples of GEMMs, with their epilogues and their ways to divide K."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np

import ck_mlir as ck
from ck_mlir.cli.parsing.positionals import Values, forms, integer, signed
from ck_mlir.cli.problems import gemms, inits
from ck_mlir.cli.problems.gemms import CRR, RCR, RRR, SCALES, Extra, GemmBuilder, sizes
from ck_mlir.cli.problems.inits import CENTRED, ONES, POSITIVE, UNSET, Fill, Mode
from ck_mlir.cli.programs.examples.example import Example, named, typed, types
from ck_mlir.cli.running import instances

_PACKED = {f"Stride{name}": -1 for name in ("A", "B", "C", "C1", "D", "D1", "E")}
GEMM = {"M": 3840, "N": 4096, "K": 4096, "layout": RCR, **_PACKED}
UNSCALED = {"alpha": 1.0, "beta": 1.0}
K_BATCH = integer("KBatch", "pieces that K is cut into", least=1)
_STRATEGY = integer("reduction", "0 or 1; either way partial tiles are summed unrounded, from a workspace", most=1)
_BLOCKS = signed("NumSKBlocks", "the workgroups that share tiles; -1 fills the chip, and with 0 none is shared")


def by_k_batch(values: Values) -> list[ck.Schedule]:
    return [ck.Schedule(split_k=values["KBatch"])]


def _whole_bilinear(c: Any, d: Any, alpha: Any, beta: Any) -> Any:
    """The int8 example cuts alpha and beta to integers."""
    return gemms.bilinear(c, d, alpha.astype(np.int32), beta.astype(np.int32))


def _requantized(c: Any) -> Any:
    return ck.clip(0.03 * c, -128, 127)


_E = "e_m_n", "StrideE"
_SMALL, _BYTES = Fill(-2, 1), Fill(-128, 126)
_WITH_D0 = GemmBuilder(lambda c, d: c + d, [("d0_m_n", "StrideC")])
_F32_DS = {0: UNSET, 1: Mode(_SMALL, Fill(0, 1), Fill(0, 1)), 2: Mode(POSITIVE, CENTRED, CENTRED)}

EXAMPLES = {
    "gemm": Example(
        "C = A B",
        GemmBuilder(),
        [sizes("C")],
        GEMM | {"init": 2, "layout": RRR},
        {
            **named("example_gemm_xdl_fp16", "example_gemm_xdl_fp16_v2"),
            **named("gemm_xdl", layout=RCR),
            **typed("example_gemm_xdl_{}", "bf16 int8 int4 fp64 fp8", layout=RCR),
            **typed("example_gemm_xdl_{}_rtn", "bf16", layout=RCR),
            **typed("example_gemm_xdl_lds_direct_load_{}", "fp16 fp32", layout=RCR),
            **typed("example_gemm_dl_{}", "fp16 fp32 int8 int4", layout=CRR),
            **named("example_gemm_dpp_fp16", "example_gemm_wmma_fp16", "example_gemm_xdl_wavelet_fp16", layout=RCR),
            **named("example_gemm_xdl_fp8_bf8", dtype=types("fp8 bf8 fp16"), layout=RCR),
            **named("example_gemm_xdl_fp16_fp8", dtype=types("fp8 fp16 fp16"), layout=RCR),
            "example_gemm_xdl_skip_b_lds_fp16": {
                "dtype": types("fp32"),  # whatever its name says
                "own_defaults": GEMM | {"verify": 0, "init": 0, "M": 16, "N": 7680},
                "modes": {**inits.USUAL, 3: Mode(inits.INTEGERS, ONES)},
            },
        },
        inits.GEMM_EXAMPLE,
    ),
    "gemm_universal": Example(
        "C = A B, with split-K",
        GemmBuilder(),
        forms(sizes("C"), (K_BATCH,)),
        GEMM | {"init": 2, "KBatch": 1},
        {
            **named("example_gemm_xdl_fp16_v3", layout=RRR),
            **typed("example_gemm_xdl_{}_v3", "bf16"),
            **named("example_gemm_xdl_fp8_v3", dtype=types("fp8 fp8 fp16")),
            **named("example_gemm_xdl_fp16_fp8_v3", dtype=types("fp8 fp16 fp16")),
        },
        inits.STREAM_K_EXAMPLE,
        partitions=by_k_batch,
    ),
    "splitK_gemm": Example(
        "C = A B, with split-K, whose KBatch comes first",
        GemmBuilder(),
        forms((K_BATCH,), sizes("C")),
        GEMM | {"KBatch": 4},
        {
            **typed("example_splitK_gemm_xdl_{}", "fp16 fp32"),
            **named("example_splitK_gemm_xdl_lds_direct_load_fp16"),
            **named("example_splitK_gemm_xdl_fp16_fp8", dtype=types("fp16 fp8 fp16")),
            **named("example_splitK_gemm_xdl_bf16", dtype=types("bf16 bf16 fp32")),
            **named("example_splitK_gemm_xdl_int8", "example_splitK_gemm_xdl_int4", dtype=types("int8 int8 int32")),
        },
        partitions=by_k_batch,
    ),
    "gemm_splitk_reduce": Example(
        "C = A B, or A B + D0, with split-K and a launch that adds the pieces",
        GemmBuilder(),
        forms(sizes("C"), (K_BATCH,)),
        GEMM | {"init": 2, "time": 1, "M": 256, "N": 1024, "K": 512, "KBatch": 2, "layout": RRR},
        {
            **named("example_gemm_xdl_splitk_reduce_bfp16", dtype=types("bf16")),
            **named("example_gemm_xdl_splitk_reduce_bf16A_i8B", dtype=types("bf16 int8 bf16", compute="bf16")),
            **typed("example_gemm_xdl_splitk_reduce_multi_d_{}", "fp16 bf16", build=_WITH_D0),
        },
        {
            0: Mode(ONES, ONES, ONES),
            1: Mode(CENTRED, CENTRED, CENTRED),
            2: Mode(_SMALL, _SMALL, _SMALL),
            3: Mode(_SMALL, ONES, ONES),
            4: Mode(POSITIVE, CENTRED, CENTRED),
        },
        partitions=by_k_batch,
    ),
    "gemm_streamk": Example(
        "C = A B, by Stream-K",
        GemmBuilder(),
        forms(sizes("C"), gemms.STREAM_K, (_STRATEGY,)),
        GEMM | {"init": 2, "layout": RRR, "Streamk_sel": 1, "Grid_size": -1},
        named("example_gemm_xdl_fp16_streamk_v3"),
        inits.STREAM_K_EXAMPLE,
        ck.Schedule(block=(224, 256, 64), waves=(2, 2), mma=(16, 16, 16), scheduler="intrawave"),
        functools.partial(instances.stream_k, sweep=[4]),
    ),
    "gemm_streamk_blocks": Example(
        "C = A B, by the older Stream-K, which takes a number of workgroups",
        GemmBuilder(),
        forms(sizes("C"), (_BLOCKS,)),
        GEMM | {"init": 2, "layout": RRR, "NumSKBlocks": -1},
        named("example_gemm_xdl_streamk"),
        inits.GEMM_EXAMPLE,
        partitions=instances.stream_k_blocks,
    ),
    "gemm_bias_relu": Example(
        "C = relu(A B + bias)",
        GemmBuilder(gemms.bias_relu, [("bias_n", None)], counts_extras=True),
        [sizes("C")],
        GEMM,
        {
            **named("gemm_xdl_bias_relu"),
            "example_gemm_bias_relu_xdl_fp16": {
                "build": GemmBuilder(gemms.bias_relu, [("d_m_n", "StrideD")], ("e_m_n", "StrideC"), counts_extras=True),
                "StrideD": 0,
            },
        },
    ),
    "gemm_bias_relu_add": Example(
        "C = relu(A B + bias) + C1",
        GemmBuilder(gemms.bias_relu_add, [("bias_n", None), ("c1_m_n", "StrideC1")], counts_extras=True),
        [sizes("C", "C1")],
        GEMM,
        named("gemm_xdl_bias_relu_add"),
    ),
    "gemm_alpha_beta": Example(
        "C = alpha * A B + beta * C0",
        GemmBuilder(gemms.bilinear, [("c0_m_n", "StrideC")]),
        [SCALES, sizes("C") + SCALES],
        GEMM | UNSCALED,
        named("gemm_xdl_alpha_beta"),
    ),
    "gemm_bilinear": Example(
        "E = alpha * A B + beta * D",
        gemms.BILINEAR,
        [SCALES, sizes("D", "E") + SCALES],
        GEMM | UNSCALED,
        {
            **named("example_gemm_bilinear_xdl_fp16"),
            **named("example_gemm_bilinear_wmma_fp16", time=1, tile=None),
            **typed(
                "example_gemm_bilinear_wmma_{}",
                "int8",
                time=1,
                tile=None,
                build=replace(gemms.BILINEAR, epilogue=_whole_bilinear),
            ),
        },
        inits.CENTRED_D,
        ck.Schedule(block=(256, 128, 32), waves=(2, 2), mma=(32, 32, 8)),
    ),
    "gemm_add_add_fastgelu": Example(
        "E = FastGelu(A B + D0 + D1)",
        replace(gemms.with_ds(gemms.add_add_fastgelu, 2), counts_extras=True),
        [sizes("D0", "D1", "E")],
        GEMM | {"StrideD0": 0},
        {
            **typed("example_gemm_add_add_fastgelu_xdl_{}", "fp16 bf16 fp32 int8 int4"),
            **typed("example_gemm_add_add_fastgelu_xdl_lds_direct_load_{}", "fp32"),
        },
    ),
    "gemm_add_multiply": Example(
        "E = (A B + D0) * D1",
        replace(gemms.with_ds(gemms.add_multiply, 2), counts_extras=True),
        [sizes("D0", "D1", "E")],
        GEMM | {"layout": RRR, "StrideD0": 0},
        named("example_gemm_add_multiply_xdl_fp16", "example_gemm_add_multiply_dl_fp16"),
        inits.ADD_MULTIPLY,
    ),
    "gemm_add_add": Example(
        "E = A B + D0 + D1, with Ds of f32",
        GemmBuilder(lambda c, d0, d1: c + d0 + d1, [("d0_m_n", "StrideD"), ("d1_m_n", "StrideD")], _E),
        [sizes("D", "E")],
        GEMM | {"dtype": types("fp16", d="fp32")},
        named("example_gemm_add_add_xdl_fp16"),
        _F32_DS,
    ),
    "gemm_multiply_multiply": Example(
        "E = A B * D0 * D1 in fp8; a StrideD of 0 makes those a scale for each column and for each row",
        GemmBuilder(gemms.multiply_multiply, [("d0_m_n", "StrideD"), Extra("d1_m_n", "StrideD", False)], _E),
        [(*sizes("D", "E"), K_BATCH)],
        GEMM | {"dtype": types("fp8 fp8 fp16", d="fp32"), "StrideD": 0, "KBatch": 1},
        named("example_gemm_multiply_multiply_xdl_fp8"),
        _F32_DS,
        partitions=by_k_batch,
    ),
    "gemm_ab_scale": Example(
        "E = A B in fp8, with a scale for each block of 128 x 128",
        gemms.ab_scale,
        [sizes("E")],
        GEMM | {"dtype": types("fp8 fp8 bf16"), "tile": (128, 128, 128)},
        named("example_gemm_multiply_multiply_xdl_fp8_ab_scale"),
        {**inits.AB_SCALE, 2: Mode(ONES, ONES), 3: Mode(_SMALL, _SMALL), 4: Mode(ONES, ONES), 5: inits.AB_SCALE[2]},
    ),
    "gemm_quantization": Example(
        "E = 0.03 * A B, or 0.03 * relu(A B + bias), clamped to int8",
        GemmBuilder(_requantized, out=_E),
        [sizes("E")],
        GEMM | {"M": 1024, "N": 1024, "K": 1024, "dtype": types("int8", d="int32")},
        {
            **named("example_gemm_xdl_quantization_int8"),
            **named("example_gemm_dl_quantization_int8", modes=inits.USUAL),
            "example_gemm_xdl_bias_relu_quantization_int8": {
                "build": GemmBuilder(lambda c, bias: _requantized(gemms.bias_relu(c, bias)), [("bias_n", None)], _E)
            },
        },
        {0: UNSET, 1: Mode(_BYTES, _BYTES, _BYTES)},
    ),
    "gemm_reduce": Example(
        "C = A B, and the mean and mean square of its rows",
        gemms.reduce,
        [sizes("C")],
        GEMM | {"M": 512, "N": 256, "K": 128},
        named("test_gemm_reduce_fp16"),
        layouts=gemms.LAYOUTS,
        verdict="test GEMM+Reduce fp16",
    ),
}
