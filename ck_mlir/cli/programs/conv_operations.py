"""ckProfiler's convolutions, and the copies that rearrange their tensors, a row each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ck_mlir.cli.parsing.positionals import Field, Values, code, forms, integer, signed
from ck_mlir.cli.problems import convs, gemms, inits, permutes
from ck_mlir.cli.problems.convs import ConvLayout, Extra, ForwardBuilder
from ck_mlir.cli.problems.problem import Problem, Types
from ck_mlir.cli.programs.operation import PLAIN_TYPES, Operation, dtype_codes, splitting
from ck_mlir.cli.running import perf_lines
from ck_mlir.targets import Target


class _Tf32(Types):
    def __str__(self) -> str:
        return "f32, for tf32"


_TF32 = _Tf32.all("f32")
_IN_8_BITS = ("f8", Types("bf8", "bf8", "f8"), Types("f8", "bf8", "f8"), Types("bf8", "f8", "f8"))
_OF_WEIGHTS = ("f32", "f16", Types("bf16", "bf16", "f32"), Types("f16", "f16", "f16", ("f8", "bf8")), "int8", "bf16")
_LAYOUTS = (convs.GROUP_FIRST, convs.CHANNELS_LAST, convs.CHANNELS_FIRST, convs.ALL_CHANNELS_FIRST)
_PIECES = signed("SplitK", "pieces that K is cut into; all, or 0 or less, sweeps")
_SPLIT_K = replace(_PIECES, read=lambda word: -1 if word == "all" else _PIECES.read(word))
_SCALES = {"scale_in": 0.75, "scale_wei": -0.5, "scale_out": 0.25}  # CK draws each from -1 to 1
_SCALINGS = {
    "ConvScale": lambda c, x, w, y: c * x * w * y,
    "ConvInvScale": lambda c, x, w, y: c / x / w / y,
    "Scale": lambda c, x, w, y: c * y,
}


def _layout(*layouts: ConvLayout) -> Field:
    return code("layout", dict(enumerate(layouts)))


def _precision(values: Values) -> list[str]:
    return ["There is no tf32 here, so the products keep all of f32's bits."] * isinstance(values["dtype"], _Tf32)


def _scaled(values: Values, target: Target) -> Problem:
    return ForwardBuilder(_SCALINGS[values["op"]], scalars=list(_SCALES))(values, target)


def _with_bias(summary: str, epilogue: Callable[..., Any], *more: Extra) -> Operation:
    """These name the layout of each tensor, and have no groups."""
    choices = {"in_layout": ("NCHW", "NHWC"), "wei_layout": ("KCYX", "KYXC"), "out_layout": ("NKHW", "NHWK")}
    names = "in_n_c_hi_wi", "wei_k_c_y_x", "out_n_k_ho_wo"
    return Operation(
        summary,
        ForwardBuilder(epilogue, [Extra("bias_k", True), *more], names=names),
        (dtype_codes(("f32", "f16")), *(code(name, dict(enumerate(x))) for name, x in choices.items())),
        [convs.UNGROUPED],
        perf_lines.short_best,
        perf=perf_lines.narrow_perf,
        settled=lambda values: values | {"G": 1, "layout": ConvLayout(*(values[name] for name in choices))},
    )


_FORWARD = Operation(
    "convolution",
    ForwardBuilder(),
    (
        dtype_codes((*PLAIN_TYPES, *_IN_8_BITS, _TF32)),
        _layout(*_LAYOUTS),
        integer("index", "0 or 1; either way, addresses are as wide as each tensor needs", most=1),
    ),
    [convs.CONV],
    perf_lines.conv_best,
    notes=_precision,
)
_BACKWARD_WEIGHT = Operation(
    "the gradient of a convolution's weight",
    convs.backward_weight,
    (dtype_codes((*_OF_WEIGHTS, _TF32)), _layout(convs.DESCRIPTOR, *_LAYOUTS)),
    [(*convs.CONV, _SPLIT_K)],
    perf_lines.conv_best,
    partitions=splitting("SplitK", 1, 2, 4, 8, 16, 32, 64, 128),
    suffixes=perf_lines.SPLIT_K,
    notes=_precision,
)
_BACKWARD_DATA = replace(
    _BACKWARD_WEIGHT,
    summary="the gradient of a convolution's input",
    build=convs.backward_data,
    head=(dtype_codes(("f32", "f16", "bf16", _TF32)), _layout(*_LAYOUTS)),
    tails=forms(convs.CONV, (_SPLIT_K,)),
    modes=inits.BACKWARD_DATA,
)
_GROUPED = {
    "grouped_conv_fwd": _FORWARD,
    "grouped_conv_bwd_data": _BACKWARD_DATA,
    "grouped_conv_bwd_weight": _BACKWARD_WEIGHT,
}
_OLDER = Operation(
    "convolution, with the older codes",
    ForwardBuilder(),
    (dtype_codes(PLAIN_TYPES), _layout(convs.ALL_CHANNELS_FIRST, convs.CHANNELS_LAST)),
    [convs.CONV],
    perf_lines.conv_best,
)

CONV_OPERATIONS = {
    **_GROUPED,
    **{
        f"{name}_tile": replace(row, summary=f"{name}, with CK Tile's last lines", best=perf_lines.tile_best)
        for name, row in _GROUPED.items()
    },
    "grouped_conv_fwd_outelementop": Operation(
        "a convolution, times or over three scales, or times the last",
        _scaled,
        (dtype_codes((*_IN_8_BITS, *PLAIN_TYPES[1:])), code("op", dict(enumerate(_SCALINGS))), _layout(*_LAYOUTS[:2])),
        [convs.CONV],
        perf_lines.conv_best,
        inits.SCALED_CONV,
        _SCALES,
        notes=lambda values: [f"{name}: {values[name]}" for name in _SCALES],
    ),
    "conv_fwd": _OLDER,
    "conv_bwd_data": replace(
        _OLDER,
        summary="the gradient of a convolution's input, with the older codes",
        build=convs.backward_data,
        perf=perf_lines.narrow_perf,
    ),
    "conv_fwd_bias_relu": _with_bias("Relu(2-D convolution + bias)", gemms.bias_relu),
    "conv_fwd_bias_relu_add": _with_bias(
        "Relu(2-D convolution + bias) + residual", gemms.bias_relu_add, Extra("resi_n_k_ho_wo", False)
    ),
    "conv_tensor_rearrange": Operation(
        "im2col or col2im; K has no effect",
        convs.rearrange,
        (dtype_codes(PLAIN_TYPES), _layout(*_LAYOUTS[:2])),
        [(code("direction", {0: "im2col", 1: "col2im"}), *convs.CONV)],
        perf_lines.rearrange_best,
        inits.REARRANGE,
        perf=perf_lines.bandwidth,
    ),
    "transpose": Operation(
        "a copy from NCDHW to NDHWC",
        permutes.transpose,
        (dtype_codes(("f32", "f16")),),
        [permutes.TRANSPOSE_SIZES],
        perf_lines.short_best,
        inits.TRANSPOSE,
    ),
    "permute_scale": Operation(
        "B = 2 A, with the axes in another order in memory",
        permutes.permute_scale,
        (dtype_codes(("f32", "f16")),),
        [permutes.ORDERS],
        perf_lines.permute_best,
        inits.TRANSPOSE,
    ),
}
