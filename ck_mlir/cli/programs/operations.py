"""ckProfiler's operations, a row each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import ck_mlir as ck
from ck_mlir.cli.parsing.positionals import Field, Values, code, forms, integer, per_group, signed
from ck_mlir.cli.problems import contractions, convs, gemms, inits, permutes
from ck_mlir.cli.problems.gemms import LAYOUT, SCALES, GemmBuilder, sizes
from ck_mlir.cli.problems.problem import Problem, Types
from ck_mlir.cli.programs.operation import Operation
from ck_mlir.cli.programs.row_operations import ROW_OPERATIONS
from ck_mlir.cli.running import instances, perf_lines
from ck_mlir.targets import Target
from ck_mlir.timing import MAX_REPEATS


def _dtype(*types: Types | str) -> Field:
    return code("dtype", {number: Types.all(x) if isinstance(x, str) else x for number, x in enumerate(types)})


def _splitting(name: str, *sweep: int) -> Callable[[Values], list[ck.Schedule]]:
    return lambda values: instances.split_k(values[name], sweep)


def _contraction(values: Values, target: Target) -> Problem:
    types = replace(values["dtype"], compute=(values["compute"], values["compute"]))
    return contractions.contraction_bilinear(values | {"dtype": types}, target)


_PLAIN = ("f32", "f16", "bf16", "int8")
_MIXED = (*_PLAIN, Types("f8", "f16", "f16"), Types("f16", "f8", "f16"))
_SPLIT = (*_MIXED, Types("f16", "f16", "f16", ("f8", "f8")))
_UNIVERSAL = (*_SPLIT, Types("f8", "f8", "bf16"))
_FORWARD = (*_PLAIN, "f8", Types("bf8", "bf8", "f8"), Types("f8", "bf8", "f8"), Types("bf8", "f8", "f8"))
_BACKWARD_WEIGHT = (
    "f32",
    "f16",
    Types("bf16", "bf16", "f32"),
    Types("f16", "f16", "f16", ("f8", "bf8")),
    "int8",
    "bf16",
)
_CONTRACTED = ("f32", "f64", "f16", "bf16")
_CONV_LAYOUTS = (convs.GROUP_FIRST, convs.CHANNELS_LAST, convs.CHANNELS_FIRST)

_SIZE, _GROUPS = sizes("C"), tuple(map(per_group, sizes("C")))
_K_BATCH, _SPLIT_K = (signed(name, "pieces that K is cut into; 0 or less sweeps") for name in ("KBatch", "SplitK"))
_LAUNCHES = (integer("warmup", "launches before timing"), integer("iters", "launches to time", 1, MAX_REPEATS))
_ROTATING = integer("rotatingMB", "has no effect: the inputs stay in the caches")
_FEW_LAUNCHES = {"warmup": 1, "iters": 10}
_BATCH = (
    *(signed(f"BatchStride{name}", f"elements from one {name} to the next; -1 is packed") for name in "ABC"),
    integer("BatchCount", "the number of GEMMs"),
)

OPERATIONS = {
    "gemm": Operation(
        "C = A B",
        GemmBuilder(),
        (_dtype(*_PLAIN, "f8"), LAYOUT),
        forms(_SIZE, _LAUNCHES),
        perf_lines.long_best,
        inits.GEMM_PROFILER,
        _FEW_LAUNCHES,
    ),
    "gemm_universal": Operation(
        "C = A B, in mixed types and with split-K",
        GemmBuilder(),
        (_dtype(*_UNIVERSAL), LAYOUT),
        forms((*_SIZE, _K_BATCH), (*_LAUNCHES, _ROTATING)),
        perf_lines.long_best,
        inits.SMALL_INTEGERS,
        _FEW_LAUNCHES,
        _splitting("KBatch", 1, 2, 4, 8, 16, 19, 32, 38),
        perf_lines.K_BATCH,
    ),
    "gemm_universal_streamk": Operation(
        "C = A B, by Stream-K",
        GemmBuilder(),
        (_dtype(*_UNIVERSAL), LAYOUT),
        forms(_SIZE + gemms.STREAM_K, (*_LAUNCHES, _ROTATING)),
        perf_lines.long_best,
        inits.SMALL_INTEGERS,
        {"warmup": 20, "iters": 50},
        lambda values: instances.stream_k(values, sweep=(1, 0, 2, 3, 4)),
        perf_lines.STREAM_K,
    ),
    "gemm_splitk": Operation(
        "C = A B, with split-K",
        GemmBuilder(),
        (_dtype(*_SPLIT), LAYOUT),
        forms((*_SIZE, _K_BATCH), _LAUNCHES),
        perf_lines.long_best,
        inits.SMALL_INTEGERS,
        _FEW_LAUNCHES,
        _splitting("KBatch", 1, 2, 4, 8, 12, 16, 19, 20, 32, 38),
        perf_lines.K_BATCH,
    ),
    "gemm_bilinear": Operation(
        "E = alpha * A B + beta * D",
        gemms.BILINEAR,
        (_dtype(*_PLAIN), LAYOUT),
        [sizes("D", "E") + SCALES],
        perf_lines.short_best,
    ),
    "gemm_add_add_fastgelu": Operation(
        "E = FastGelu(A B + D0 + D1)",
        gemms.ADD_ADD_FASTGELU,
        (_dtype(*_PLAIN), LAYOUT),
        [sizes("D0", "D1", "E")],
        perf_lines.short_best,
    ),
    "gemm_reduce": Operation(
        "C = A B, and the mean and mean square of its rows",
        gemms.reduce,
        (_dtype("f32", "f16"), LAYOUT),
        forms(_SIZE, (Field("ignored", "has no effect, as in CK", str),)),
        perf_lines.short_best,
    ),
    "batched_gemm": Operation(
        "C = A B for each of a batch",
        gemms.batched,
        (_dtype(*_PLAIN), LAYOUT),
        [_SIZE + _BATCH],
        perf_lines.short_best,
    ),
    "grouped_gemm": Operation(
        "GEMMs of different sizes in one launch",
        gemms.grouped,
        (_dtype(*_MIXED), LAYOUT),
        [*forms(_GROUPS, (_K_BATCH,), _LAUNCHES), _GROUPS + _LAUNCHES],
        perf_lines.short_best,
        defaults={"KBatch": 1},
        partitions=_splitting("KBatch", 1, 2, 4, 8, 12, 16, 20, 24, 32, 48, 64),
        suffixes=perf_lines.GROUPED_K_BATCH,
    ),
    "grouped_conv_fwd": Operation(
        "convolution",
        convs.ForwardBuilder(),
        (
            _dtype(*_FORWARD),
            code("layout", dict(enumerate(_CONV_LAYOUTS))),
            integer("index", "0 or 1; either way, addresses are as wide as each tensor needs", most=1),
        ),
        [convs.CONV],
        perf_lines.conv_best,
    ),
    "grouped_conv_bwd_data": Operation(
        "the gradient of a convolution's input",
        convs.backward_data,
        (_dtype("f32", "f16", "bf16"), code("layout", dict(enumerate(_CONV_LAYOUTS)))),
        [convs.CONV],
        perf_lines.conv_best,
        inits.BACKWARD_DATA,
    ),
    "grouped_conv_bwd_weight": Operation(
        "the gradient of a convolution's weight",
        convs.backward_weight,
        (_dtype(*_BACKWARD_WEIGHT), code("layout", dict(enumerate((convs.DESCRIPTOR, *_CONV_LAYOUTS))))),
        [(*convs.CONV, _SPLIT_K)],
        perf_lines.conv_best,
        partitions=_splitting("SplitK", 1, 2, 4, 8, 16, 32, 64, 128),
        suffixes=perf_lines.SPLIT_K,
    ),
    "contraction_bilinear": Operation(
        "E = alpha * A B + beta * D, with several axes each for M, N and K",
        _contraction,
        (
            _dtype(*_CONTRACTED),
            code("compute", dict(enumerate(_CONTRACTED))),
            integer("ndim", "axes each for M, N and K", 1, 6),
            LAYOUT,
        ),
        forms(SCALES + contractions.SIZES, contractions.STRIDES),
        perf_lines.contraction_best,
        inits.CENTRED_D,
    ),
    "transpose": Operation(
        "a copy from NCDHW to NDHWC",
        permutes.transpose,
        (_dtype("f32", "f16"),),
        [permutes.TRANSPOSE_SIZES],
        perf_lines.short_best,
        inits.TRANSPOSE,
    ),
    **ROW_OPERATIONS,
}
