"""CK's examples of convolutions."""

from __future__ import annotations

from ck_mlir.cli.problems import convs, gemms, inits
from ck_mlir.cli.programs.examples.example import Example, named, typed, types

_WINDOWS = {"filter": (3, 3), "stride": (2, 2), "dilation": (1, 1), "left_pad": (1, 1), "right_pad": (1, 1)}
_CONV = {"ndim": 2, "G": 1, "N": 128, "K": 256, "C": 192, "input": (71, 71), "layout": convs.CHANNELS_LAST, **_WINDOWS}
_SHORT_NAMES = {"input": "in", "weight": "wei", "output": "out"}

_CONV_2D = Example("2-D convolution, NHWC", convs.ForwardBuilder(), [convs.UNGROUPED], _CONV, named("conv2d_fwd_xdl"))
_CONV_ND = Example(
    "1-D to 3-D convolution, group first",
    convs.ForwardBuilder(),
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

EXAMPLES = {
    "conv2d_fwd": _CONV_2D,
    "conv2d_fwd_bias_relu": _CONV_2D.but(
        summary="relu(convolution + bias)",
        build=convs.ForwardBuilder(gemms.bias_relu, [convs.BIAS]),
        binaries=named("conv2d_fwd_xdl_bias_relu"),
    ),
    "conv2d_fwd_bias_relu_add": _CONV_2D.but(
        summary="relu(convolution + bias) + residual",
        build=convs.ForwardBuilder(gemms.bias_relu_add, [convs.BIAS, convs.RESIDUAL]),
        binaries=named("conv2d_fwd_xdl_bias_relu_add"),
    ),
    "conv2d_fwd_bias_relu_atomic_add": _CONV_2D.but(
        summary="output += relu(convolution + bias), atomically",
        build=convs.ForwardBuilder(gemms.bias_relu, [convs.BIAS], accumulate=True),
        binaries=named("conv2d_fwd_xdl_bias_relu_atomic_add"),
    ),
    "conv2d_fwd_int8": _CONV_2D.but(
        summary="2-D convolution in int8, summed in int32",
        dtype=types("int8"),
        binaries=named("conv2d_fwd_xdl_int8"),
        modes=inits.INT8_CONV,
    ),
    "convnd_fwd": _CONV_ND,
    "grouped_conv_fwd": _GROUPED,
}
