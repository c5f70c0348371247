"""CK's example programs, a row each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import ck_mlir as ck
from ck_mlir.cli.parsing.positionals import Form, Values, forms, integer
from ck_mlir.cli.problems import contractions, convs, gemms, inits, permutes
from ck_mlir.cli.problems.gemms import SCALES, GemmBuilder, sizes
from ck_mlir.cli.problems.problem import Problem, Types
from ck_mlir.cli.running import instances
from ck_mlir.cli.running.harness import TIME, VERIFY, init_field
from ck_mlir.targets import Target


@dataclass(frozen=True)
class Example:
    summary: str
    build: Callable[[Values, Target], Problem]
    tails: Sequence[Form]  # what may follow `verify init time`
    own_defaults: Values
    binaries: Mapping[str, Values]  # CK's names for it, and the defaults that each changes
    modes: inits.Modes = field(default_factory=lambda: inits.USUAL)
    tile: ck.Schedule | None = None  # CK's, for CDNA chips
    partitions: Callable[[Values], list[ck.Schedule]] = instances.whole_k
    layouts: Sequence[gemms.GemmLayout] = ()  # it runs once for each, unless it is given strides
    verdict: str = ""  # how its last line starts, if scripts look for one

    @property
    def forms(self) -> list[Form]:
        head = (VERIFY, init_field(self.modes), TIME)
        return [(), head, *(head + tail for tail in self.tails)]

    @property
    def defaults(self) -> Values:
        return {"verify": 1, "init": 1, "time": 0, "dtype": Types.all("f16")} | self.own_defaults


def _named(*binaries: str) -> dict[str, Values]:
    return {name: {} for name in binaries}


def _typed(stem: str, *suffixes: str) -> dict[str, Values]:
    return {f"{stem}_{suffix}": {"dtype": Types.all(suffix.replace("fp", "f"))} for suffix in suffixes}


_PACKED = {f"Stride{name}": -1 for name in ("A", "B", "C", "C1", "D", "D1", "E")}
_GEMM = {"M": 3840, "N": 4096, "K": 4096, "layout": gemms.RCR, **_PACKED}
_UNSCALED = {"alpha": 1.0, "beta": 1.0}
_STRATEGY = integer("reduction", "0 or 1; either way partial tiles are summed unrounded, from a workspace", most=1)
_CONTRACTION = {"M": (30, 128), "N": (32, 64), "K": (32, 64), "layout": gemms.RCR, "dtype": Types.all("f32")}
_SPREAD_OUT = {f"Strides{name}": (524288, 4096, 128, 1) for name in "ABDE"}
_WINDOWS = {"filter": (3, 3), "stride": (2, 2), "dilation": (1, 1), "left_pad": (1, 1), "right_pad": (1, 1)}
_CONV = {"ndim": 2, "G": 1, "N": 128, "K": 256, "C": 192, "input": (71, 71), "layout": convs.CHANNELS_LAST, **_WINDOWS}
_CONV_2D = Example("2-D convolution, NHWC", convs.ForwardBuilder(), [convs.UNGROUPED], _CONV, _named("conv2d_fwd_xdl"))

EXAMPLES = {
    "gemm": Example(
        "C = A B",
        GemmBuilder(),
        [sizes("C")],
        _GEMM | {"init": 2, "layout": gemms.RRR},
        {"gemm_xdl": {"layout": gemms.RCR}, **_typed("example_gemm_xdl", "fp16", "bf16", "int8", "fp64")},
        inits.GEMM_EXAMPLE,
    ),
    "gemm_bias_relu": Example(
        "C = relu(A B + bias)",
        GemmBuilder(gemms.bias_relu, [("bias_n", None)], counts_extras=True),
        [sizes("C")],
        _GEMM,
        _named("gemm_xdl_bias_relu", "example_gemm_bias_relu_xdl_fp16"),
    ),
    "gemm_bias_relu_add": Example(
        "C = relu(A B + bias) + C1",
        GemmBuilder(gemms.bias_relu_add, [("bias_n", None), ("c1_m_n", "StrideC1")], counts_extras=True),
        [sizes("C", "C1")],
        _GEMM,
        _named("gemm_xdl_bias_relu_add"),
    ),
    "gemm_alpha_beta": Example(
        "C = alpha * A B + beta * C0",
        GemmBuilder(gemms.bilinear, [("c0_m_n", "StrideC")]),
        [SCALES, sizes("C") + SCALES],
        _GEMM | _UNSCALED,
        _named("gemm_xdl_alpha_beta"),
    ),
    "gemm_bilinear": Example(
        "E = alpha * A B + beta * D",
        gemms.BILINEAR,
        [SCALES, sizes("D", "E") + SCALES],
        _GEMM | _UNSCALED,
        _named("example_gemm_bilinear_xdl_fp16"),
        inits.CENTRED_D,
        ck.Schedule(block=(256, 128, 32), waves=(2, 2), mma=(32, 32, 8)),
    ),
    "gemm_add_add_fastgelu": Example(
        "E = FastGelu(A B + D0 + D1)",
        replace(gemms.ADD_ADD_FASTGELU, counts_extras=True),
        [sizes("D0", "D1", "E")],
        _GEMM | {"StrideD0": 0},
        _typed("example_gemm_add_add_fastgelu_xdl", "fp16", "bf16", "fp32"),
    ),
    "gemm_streamk": Example(
        "C = A B, by Stream-K",
        GemmBuilder(),
        forms(sizes("C"), gemms.STREAM_K, (_STRATEGY,)),
        _GEMM | {"init": 2, "layout": gemms.RRR, "Streamk_sel": 1, "Grid_size": -1},
        _named("example_gemm_xdl_fp16_streamk_v3"),
        inits.STREAM_K_EXAMPLE,
        ck.Schedule(block=(224, 256, 64), waves=(2, 2), mma=(16, 16, 16), scheduler="intrawave"),
        functools.partial(instances.stream_k, sweep=[4]),
    ),
    "gemm_reduce": Example(
        "C = A B, and the mean and mean square of its rows",
        gemms.reduce,
        [sizes("C")],
        _GEMM | {"M": 512, "N": 256, "K": 128},
        _named("test_gemm_reduce_fp16"),
        layouts=gemms.LAYOUTS,
        verdict="test GEMM+Reduce fp16",
    ),
    "batched_gemm_e_permute": Example(
        "a batched GEMM, stored as [G0, M, G1, N]",
        contractions.e_permute,
        [contractions.PERMUTE_SIZES],
        {"G0": 16, "G1": 8, "M": 256, "N": 128, "K": 64},
        _named("example_batched_gemm_e_permute_xdl_fp16"),
    ),
    "contraction_bilinear": Example(
        "E = alpha * A B + beta * D, with two axes each for M, N and K",
        functools.partial(contractions.contraction_bilinear, counts_d=True),
        [contractions.SIZES + contractions.STRIDES + SCALES],
        _CONTRACTION | _SPREAD_OUT | _UNSCALED,
        _typed("example_contraction_bilinear_xdl", "fp32", "fp64"),
        inits.CENTRED_D,
    ),
    "gemm_bias_softmax_gemm_permute": Example(
        "attention: C = softmax(alpha * A B0 + D) B1, stored as [G0, M, G1, O]",
        permutes.attention,
        [(*permutes.ATTENTION_SIZES, permutes.ALPHA)],
        {"M": 1024, "N": 1024, "K": 64, "O": 64, "G0": 3, "G1": 2, "alpha": 1.0},
        {},
        inits.ATTENTION,
    ),
    "conv2d_fwd": _CONV_2D,
    "conv2d_fwd_bias_relu": replace(
        _CONV_2D,
        summary="relu(convolution + bias)",
        build=convs.ForwardBuilder(gemms.bias_relu),
        binaries=_named("conv2d_fwd_xdl_bias_relu"),
    ),
    "conv2d_fwd_bias_relu_add": replace(
        _CONV_2D,
        summary="relu(convolution + bias) + residual",
        build=convs.ForwardBuilder(gemms.bias_relu_add, has_residual=True),
        binaries=_named("conv2d_fwd_xdl_bias_relu_add"),
    ),
    "conv2d_fwd_bias_relu_atomic_add": replace(
        _CONV_2D,
        summary="output += relu(convolution + bias), atomically",
        build=convs.ForwardBuilder(gemms.bias_relu, accumulate=True),
        binaries=_named("conv2d_fwd_xdl_bias_relu_atomic_add"),
    ),
    "conv2d_fwd_int8": replace(
        _CONV_2D,
        summary="2-D convolution in int8, summed in int32",
        own_defaults=_CONV | {"dtype": Types.all("int8")},
        binaries=_named("conv2d_fwd_xdl_int8"),
        modes=inits.INT8_CONV,
    ),
    "convnd_fwd": Example(
        "1-D to 3-D convolution, group first",
        convs.ForwardBuilder(),
        [convs.CONV],
        _CONV | {"layout": convs.GROUP_FIRST},
        _typed("example_convnd_fwd_xdl", "fp16", "bf16", "fp32", "fp64", "int8"),
    ),
    "grouped_conv_fwd": Example(
        "1-D to 3-D convolution, channels last",
        convs.ForwardBuilder(),
        [convs.CONV],
        _CONV | {"G": 32, "N": 2},
        _named("example_grouped_conv_fwd_xdl_fp16"),
    ),
}

# Each name that an example goes by: its own name, and the defaults that this one changes.
NAMES: dict[str, tuple[str, Values]] = {
    alias: (name, changes)
    for name, example in EXAMPLES.items()
    for alias, changes in {name: {}, **example.binaries}.items()
}
