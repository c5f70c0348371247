"""CK's examples of convolutions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import ck_mlir as ck
from ck_mlir.cli.problems import convs, gemms, inits
from ck_mlir.cli.problems.convs import BackwardDataBuilder, Extra, ForwardBuilder
from ck_mlir.cli.problems.inits import CENTRED, INTEGERS, ONES, POSITIVE, UNSET, Fill, Mode
from ck_mlir.cli.programs.examples.example import Example, named, typed, types
from ck_mlir.cli.running import example_lines

_WINDOWS = {"filter": (3, 3), "stride": (2, 2), "dilation": (1, 1), "left_pad": (1, 1), "right_pad": (1, 1)}
_CONV = {"ndim": 2, "G": 1, "N": 128, "K": 256, "C": 192, "input": (71, 71), "layout": convs.CHANNELS_LAST, **_WINDOWS}
_SHORT_NAMES = {"input": "in", "weight": "wei", "output": "out"}

_UNIT_STRIDE = {"stride": (1, 1)}
_VOLUME = {"ndim": 3, **{name: (x, x, x) for name, (x, _) in _WINDOWS.items()}}
_SMALL_VOLUME = _VOLUME | {"time": 0, "G": 2, "N": 16, "K": 128, "C": 8, "input": (17, 17, 17)}
_SMALL, _UNIT, _TINY = Fill(-2, 1), Fill(-1.0, 1.0), Fill(-0.05, 0.05)
_SCALES = {"scale_in": 0.75, "scale_wei": 0.5, "scale_out": 0.25}  # CK draws each from 0 to 1
_ACTIVATIONS = {  # with CK's default parameters
    "passthrough": None,
    "relu": ck.relu,
    "abs": abs,
    "tanh": ck.tanh,
    "sigmoid": ck.sigmoid,
    "logistic": ck.sigmoid,
    "swish": ck.silu,
    "pow": lambda c: c * c,
    "softrelu": lambda c: np.logaddexp(c, 0),
    "clippedrelu": lambda c: ck.clip(c, 0, 1),
    "leakyrelu": lambda c: ck.where(c < 0, 0.01 * c, c),
    "elu": lambda c: ck.where(c > 0, c, np.expm1(c)),
}


def _add_add_relu(*extras: Extra) -> ForwardBuilder:
    return ForwardBuilder(lambda c, d0, d1: ck.relu(c + d0 + d1), extras)


def _scaled(epilogue: Callable[..., Any], *extras: Extra) -> ForwardBuilder:
    return ForwardBuilder(epilogue, extras, scalars=list(_SCALES))


_CONV_2D = Example("2-D convolution, NHWC", ForwardBuilder(), [convs.UNGROUPED], _CONV, named("conv2d_fwd_xdl"))
_CONV_ND = Example(
    "1-D to 3-D convolution, group first",
    ForwardBuilder(),
    [convs.CONV],
    _CONV | {"layout": convs.GROUP_FIRST},
    {
        **typed("example_convnd_fwd_xdl_{}", "fp16 bf16 fp32 fp64 int8 fp8"),
        **named("example_convnd_fwd_xdl_bf8", dtype=types("bf8 bf8 fp8")),
        **named("example_convnd_fwd_xdl_fp8_bf8", dtype=types("fp8 bf8 fp8")),
        **named("example_convnd_fwd_xdl_bf8_fp8", dtype=types("bf8 fp8 fp8")),
        **named("example_convnd_fwd_xdl_fp16_comp_fp8", dtype=types("fp16", compute="fp8")),
    },
    names=_SHORT_NAMES,
)
_GROUPED = _CONV_ND.but(
    summary="1-D to 3-D convolution, channels last",
    own_defaults=_CONV | {"time": 1, "G": 32, "N": 2},
    binaries=named("example_grouped_conv_fwd_xdl_fp16"),
)
_BACKWARD_DATA = _CONV_ND.but(
    summary="the gradient of a convolution's input, group first",
    build=convs.backward_data,
    binaries={
        **named("example_convnd_bwd_data_xdl_fp16", "example_convnd_bwd_data_dl_fp16"),
        "example_convnd_bwd_data_xdl_bilinear_residual_fp16": {
            "build": BackwardDataBuilder(operator.add, [convs.RESIDUAL]),
            "modes": inits.USUAL,
            **_SMALL_VOLUME,
        },
    },
    modes={**inits.USUAL, 3: Mode(ONES, ONES)},
    C=256,
)
_GROUPED_BACKWARD_DATA = _BACKWARD_DATA.but(
    summary="the same, with 32 groups by default",
    binaries={
        **named("example_grouped_conv_bwd_data_xdl_fp16", "example_grouped_conv_bwd_data_wmma_fp16"),
        **named("example_grouped_conv_bwd_data_xdl_fp16_comp_bf8_fp8", dtype=types("fp16", compute="bf8 fp8")),
    },
    modes=inits.USUAL,
    **_UNIT_STRIDE | {"time": 1, "G": 32, "N": 4, "K": 192, "C": 192, "input": (28, 28)},
)
_IMAGE_TO_COLUMN = _CONV_ND.but(
    summary="im2col; K is not used",
    build=convs.rearrange,
    binaries=named("example_image_to_column_f32"),
    modes={0: UNSET, 1: Mode(INTEGERS, INTEGERS), 2: Mode(CENTRED, CENTRED)},
    perf=example_lines.bandwidth,
    dtype=types("fp32"),
    direction="im2col",
    **_UNIT_STRIDE | {"N": 32, "K": 1, "C": 1, "filter": (4, 4), "input": (64, 64)},
    **dict.fromkeys(("left_pad", "right_pad"), (0, 0)),
)

EXAMPLES = {
    "conv2d_fwd": _CONV_2D,
    "conv2d_fwd_bias_relu": _CONV_2D.but(
        summary="relu(convolution + bias)",
        build=ForwardBuilder(gemms.bias_relu, [convs.BIAS]),
        binaries=named("conv2d_fwd_xdl_bias_relu"),
    ),
    "conv2d_fwd_bias_relu_add": _CONV_2D.but(
        summary="relu(convolution + bias) + residual",
        build=ForwardBuilder(gemms.bias_relu_add, [convs.BIAS, convs.RESIDUAL]),
        binaries=named("conv2d_fwd_xdl_bias_relu_add"),
    ),
    "conv2d_fwd_bias_relu_atomic_add": _CONV_2D.but(
        summary="output += relu(convolution + bias), atomically",
        build=ForwardBuilder(gemms.bias_relu, [convs.BIAS], accumulate=True),
        binaries=named("conv2d_fwd_xdl_bias_relu_atomic_add"),
    ),
    "conv2d_fwd_int8": _CONV_2D.but(
        summary="2-D convolution in int8, summed in int32",
        dtype=types("int8"),
        binaries=named("conv2d_fwd_xdl_int8"),
        modes=inits.INT8_CONV,
    ),
    "convnd_fwd": _CONV_ND,
    "convnd_fwd_bias_relu": _CONV_ND.but(
        summary="relu(convolution + bias), with a bias of the result's size",
        build=ForwardBuilder(gemms.bias_relu, [Extra("bias", is_per_channel=False)]),
        binaries=typed("example_convnd_fwd_dl_{}", "fp16 fp32 int8"),
        modes={**inits.CENTRED_D, 1: Mode(Fill(-2, 2), Fill(-2, 2), Fill(-2, 2)), 3: Mode(ONES, Fill(-1, -1), ONES)},
        uncounted=["bias"],
    ),
    "convnd_fwd_activation": _CONV_ND.but(
        summary="an activation of a convolution; a binary's name says which, and here it is relu",
        build=ForwardBuilder(ck.relu),
        binaries={
            f"example_convnd_fwd_xdl_{name}_fp16": {"build": ForwardBuilder(x), "init": 2 if name == "softrelu" else 1}
            for name, x in _ACTIVATIONS.items()
        },
        modes={0: UNSET, 1: Mode(_SMALL, _SMALL), 2: Mode(_UNIT, _TINY)},
        **_SMALL_VOLUME,
    ),
    "convnd_fwd_residual": _CONV_ND.but(
        summary="convolution + residual; some binaries add a second tensor, and take the relu",
        build=ForwardBuilder(operator.add, [convs.RESIDUAL]),
        binaries={
            "example_convnd_fwd_xdl_bilinear_residual_fp16": {
                "modes": {0: UNSET, 1: Mode(_SMALL, _SMALL, _SMALL), 2: Mode(_UNIT, _SMALL, _TINY)}
            },
            "example_convnd_fwd_xdl_scaleadd_scaleadd_relu_fp16": {
                "build": _add_add_relu(Extra("d0", False), Extra("d1", False))
            },
            "example_convnd_fwd_xdl_scaleadd_scaleadd_relu_bcasted_bias_fp16": {
                "build": _add_add_relu(Extra("z_tensor", False), Extra("bias_tensor", True)),
                "layout": convs.CHANNELS_LAST,
            },
        },
        modes={0: UNSET, 1: Mode(_SMALL, _SMALL, _SMALL), 2: Mode(_UNIT, _TINY, _TINY)},
        **_SMALL_VOLUME,
    ),
    "conv_fwd_scaleadd_ab": _CONV_ND.but(
        summary="a convolution whose input and weights are each the sum of two tensors",
        build=convs.forward_of_sums,
        binaries=typed("example_conv_fwd_xdl_scaleadd_ab_{}", "fp16 bf16 fp32 int8"),
        modes={0: UNSET, 1: Mode(_SMALL, _SMALL, _SMALL), 2: Mode(_UNIT, _UNIT, _UNIT, between=(_TINY,))},
        **_SMALL_VOLUME,
    ),
    "convnd_fwd_convscale": _CONV_ND.but(
        summary="a convolution of 8-bit floats, times a scale each for input, weights and result",
        build=_scaled(lambda c, x, w, y: c * x * w * y),
        binaries={
            **named("example_convnd_fwd_xdl_convscale_fp8"),
            **named("example_convnd_fwd_xdl_convscale_bf8", dtype=types("bf8 bf8 fp8")),
            **named("example_convnd_fwd_xdl_convscale_fp8_bf8", dtype=types("fp8 bf8 fp8")),
            **named("example_convnd_fwd_xdl_convscale_bf8_fp8", dtype=types("bf8 fp8 fp8")),
            **named("example_convnd_fwd_xdl_convinvscale_fp8", build=_scaled(lambda c, x, w, y: c / x / w / y)),
            "example_convnd_fwd_xdl_convscale_relu_fp8": {
                "build": _scaled(lambda c, x, w, y: ck.relu(c * x * w) * y),
                "modes": {**inits.USUAL, 2: Mode(_UNIT, CENTRED)},
            },
            "example_convnd_fwd_xdl_convscale_add_fp8": {
                "build": _scaled(lambda c, d, x, w, y: (c * x * w + d) * y, Extra("bias", is_per_channel=False)),
                "dtype": types("fp8", d="fp32"),
                "modes": {
                    0: UNSET,
                    1: Mode(INTEGERS, Fill(-1, 0), Fill(-3, 2)),
                    2: Mode(Fill(-5.0, 5.0), _UNIT, Fill(-3.0, 3.0)),
                },
            },
        },
        dtype=types("fp8"),
        **_SCALES,
    ),
    "grouped_conv_fwd": _GROUPED,
    "grouped_conv_fwd_bias_relu_add": _GROUPED.but(
        summary="relu(convolution + bias) + residual, both per channel",
        build=ForwardBuilder(gemms.bias_relu_add, [convs.BIAS, Extra("residual", is_per_channel=True)]),
        binaries={
            **typed("example_grouped_conv_fwd_bias_relu_add_xdl_{}", "fp16 fp32 bf16 int8 int4"),
            **typed("example_grouped_conv_fwd_bias_relu_add_wmma_{}", "fp16 int8"),
        },
        modes=inits.CENTRED_D,
        uncounted=["bias", "residual"],
    ),
    "convnd_bwd_data": _BACKWARD_DATA,
    "grouped_conv_bwd_data": _GROUPED_BACKWARD_DATA,
    "grouped_conv_bwd_data_bias_relu": _GROUPED_BACKWARD_DATA.but(
        summary="relu(that gradient + bias)",
        build=BackwardDataBuilder(gemms.bias_relu, [convs.BIAS]),
        binaries=named("example_grouped_conv_bwd_data_bias_relu_xdl_fp16"),
        uncounted=["bias"],
    ),
    "grouped_conv_bwd_weight": _CONV_ND.but(
        summary="the gradient of a convolution's weights, group first",
        build=convs.backward_weight,
        binaries={
            **named(*(f"example_grouped_conv_bwd_weight_{kind}_fp16" for kind in ("xdl", "wmma", "dl"))),
            **named("example_grouped_conv_bwd_weight_xdl_bf16", dtype=types("bf16 bf16 fp32")),
            **named("example_grouped_conv_bwd_weight_xdl_fp16_comp_bf8_fp8", dtype=types("fp16", compute="fp8 bf8")),
            "example_convnd_bwd_weight_xdl_bilinear_residual_fp16": {
                "build": functools.partial(convs.backward_weight, accumulate=True),
                "modes": {**inits.USUAL, 2: Mode(POSITIVE, POSITIVE, CENTRED)},
                **_SMALL_VOLUME,
            },
        },
        modes={**inits.USUAL, 2: Mode(Fill(0.0, 0.2), Fill(-0.1, 0.1))},
        **_VOLUME | {"G": 4, "N": 1, "K": 128, "C": 256, "input": (14, 14, 14), "stride": (1, 1, 1)},
    ),
    "image_to_column": _IMAGE_TO_COLUMN,
    "column_to_image": _IMAGE_TO_COLUMN.but(
        summary="col2im, which adds what overlaps",
        binaries=named("example_column_to_image_f32"),
        modes={**_IMAGE_TO_COLUMN.modes, 1: Mode(ONES, ONES)},
        direction="col2im",
    ),
}
