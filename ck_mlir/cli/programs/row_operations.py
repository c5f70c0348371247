"""ckProfiler's reductions, norms and pooling, a row each."""

from __future__ import annotations

from typing import Any

from ck_mlir.cli.parsing.flags import Flag
from ck_mlir.cli.parsing.positionals import Field, Form
from ck_mlir.cli.problems import inits, norms, pools, reductions
from ck_mlir.cli.problems.problem import Builder, Types
from ck_mlir.cli.programs.operation import Operation, dtype_codes
from ck_mlir.cli.running import perf_lines
from ck_mlir.cli.running.harness import VERIFY

_VERIFY = Flag(VERIFY, "v", 0)


_HALF_FIRST = dtype_codes({0: "f16", 1: "f32"})
_OF_BATCHES = dtype_codes({0: "f16", 1: "f32", 5: "bf16", 6: "f64"})
_OF_POOLS = dtype_codes({0: "f16", 1: "f32", 3: "int8", 5: "bf16", 7: "f8"})
_OF_MAX_POOL2D = dtype_codes({0: "f32", 1: "bf16", 2: "f16", 3: "int8", 4: "f8"})  # as its code has them, not its help


def _norm(summary: str, build: Builder, modes: inits.Modes, best: perf_lines.BestAfterSizes) -> Operation:
    own: dict[str, Any] = {"perf": perf_lines.bandwidth_and_pass, "flags": [reductions.LENGTH]}
    return Operation(summary, build, (_HALF_FIRST,), [()], best, modes, **own)


def _batch_norm(summary: str, build: Builder, modes: inits.Modes, *head: Field) -> Operation:
    own: dict[str, Any] = {"perf": perf_lines.narrow_bandwidth, "flags": [*norms.BATCH_FLAGS, _VERIFY]}
    return Operation(summary, build, (_OF_BATCHES, *head), [()], perf_lines.bandwidth_best, modes, **own)


def _pool(
    summary: str, build: Builder, ndim: int, dtype: Field, tail: Form, kind: str, bare: tuple[str, int]
) -> Operation:
    """`bare` is the type and the init of a run with no arguments."""
    run = {"dtype": Types.all(bare[0]), "verify": 1, "init": bare[1], "time": 1, "op": kind, "index": 0}
    own: dict[str, Any] = {
        "perf": perf_lines.bandwidth_and_pass,
        "flags": pools.flags(ndim),
        "bare": run | pools.default_sizes(ndim),
    }
    return Operation(
        summary,
        build,
        (dtype,),
        [tail],
        perf_lines.BestAfterSizes(),
        inits.POOL,
        {} if tail[1:] else {"op": kind},
        **own,
    )


def _all_but_first(rank: int) -> range:
    return range(1, rank)


ROW_OPERATIONS = {
    "reduce": Operation(
        "a sum, mean, norm, minimum or maximum along any axes",
        reductions.reduce,
        (),
        [()],
        perf_lines.reduce_best,
        inits.REDUCE,
        perf=perf_lines.narrow_bandwidth,
        flags=[*reductions.REDUCE_FLAGS, _VERIFY],
    ),
    "softmax": Operation(
        "a softmax along any axes",
        reductions.softmax,
        (dtype_codes({0: "f32", 1: "f16", 2: "bf16"}),),
        [()],
        perf_lines.softmax_best,
        inits.SOFTMAX,
        perf=perf_lines.bandwidth,
        flags=reductions.SOFTMAX_FLAGS,
    ),
    "layernorm_fwd": _norm(
        "layer norm over all axes but the first",
        norms.LAYER.forward,
        inits.NORM,
        perf_lines.BestAfterSizes(_all_but_first, has_strides=True),
    ),
    "layernorm_bwd_data": _norm(
        "the gradient of a layer norm's input",
        norms.LAYER.backward_data,
        inits.NORM_DATA,
        perf_lines.BestAfterSizes(_all_but_first, gap=""),
    ),
    "layernorm_bwd_gamma_beta": _norm(
        "the gradients of a layer norm's gamma and beta",
        norms.LAYER.backward_gamma_beta,
        inits.NORM_GAMMA_BETA,
        perf_lines.BestAfterSizes(lambda rank: [0], gap=""),
    ),
    "groupnorm": _norm("group norm of [N, H, W, G, C]", norms.GROUP.forward, inits.NORM, perf_lines.BestAfterSizes()),
    "groupnorm_bwd_data": _norm(
        "the gradient of a group norm's input",
        norms.GROUP.backward_data,
        inits.NORM_DATA,
        perf_lines.BestAfterSizes(lambda rank: [1, 2, 4], gap=""),
    ),
    "groupnorm_bwd_gamma_beta": _norm(
        "the gradients of a group norm's gamma and beta",
        norms.GROUP.backward_gamma_beta,
        inits.NORM_GAMMA_BETA,
        perf_lines.BestAfterSizes(lambda rank: [0, 1, 2], gap=""),
    ),
    "bnorm_fwd": _batch_norm("batch norm in training", norms.batch_forward, inits.BATCH, norms.UPDATE, norms.SAVE),
    "bnorm_bwd": _batch_norm("a batch norm's gradients", norms.batch_backward, inits.BATCH_BACKWARD, norms.USE_SAVED),
    "bnorm_infer": _batch_norm("batch norm with a given mean and variance", norms.batch_inference, inits.BATCH),
    "max_pool2d_fwd": _pool("2-D max pooling", pools.forward, 2, _OF_MAX_POOL2D, (pools.INDEX,), "max", ("f32", 0)),
    "pool3d_fwd": _pool("3-D pooling", pools.forward, 3, _OF_POOLS, (pools.INDEX, pools.KIND), "max", ("f16", 0)),
    "max_pool2d_bwd": _pool("the gradient of 2-D max pooling", pools.backward, 2, _OF_POOLS, (), "max", ("f16", 2)),
    "max_pool3d_bwd": _pool("the gradient of 3-D max pooling", pools.backward, 3, _OF_POOLS, (), "max", ("f16", 0)),
    "avg_pool2d_bwd": _pool("the gradient of 2-D averages", pools.backward, 2, _OF_POOLS, (), "avg", ("f8", 2)),
    "avg_pool3d_bwd": _pool("the gradient of 3-D averages", pools.backward, 3, _OF_POOLS, (), "avg", ("f16", 0)),
}
