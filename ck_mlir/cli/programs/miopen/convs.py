"""The drivers `conv` and `CBAInfer`."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterator
from dataclasses import replace

from ck_mlir.cli.parsing.flags import Flag, fixed, moot, named
from ck_mlir.cli.parsing.options import UsageError
from ck_mlir.cli.parsing.positionals import Values, choice, code, integer
from ck_mlir.cli.problems.convs import BIAS, BackwardDataBuilder, ConvLayout
from ck_mlir.cli.problems.miopen import convs, norms
from ck_mlir.cli.problems.miopen.activations import Activation
from ck_mlir.cli.problems.miopen.tensors import Descriptor, in_memory
from ck_mlir.cli.problems.problem import Types
from ck_mlir.cli.programs.job import Job, product, streaming
from ck_mlir.cli.programs.miopen import driver
from ck_mlir.cli.programs.miopen.driver import Driver, along_axes, layout, per_axis
from ck_mlir.cli.running import perf_lines

PerAxis = tuple[int, ...]

_FORWARD, _DATA, _WEIGHT = "grouped_conv_fwd", "grouped_conv_bwd_data", "grouped_conv_bwd_weight"
_CASTS = {"-1": None, "fp32": "f32", "fp16": "f16", "bf16": "bf16", "fp8": "f8", "bf8": "bf8"}
_FUSIONS = dict(enumerate(("cbna", "cna", "na", "cn", "cba", "ca", "cb")))  # convolution, bias, norm, activation
_FUSED = product(convs.fused, perf_lines.conv_best)
_TRANSPOSED_WITH_BIAS = product(BackwardDataBuilder(operator.add, [BIAS]), perf_lines.conv_best)


def _geometry(batch: int, depth: int) -> list[Flag]:
    return [
        Flag(integer("spatial_dim", "1, 2 or 3; by default that of --in_layout, or 2", 1, 3), "_", None),
        *driver.sizes(batch),
        Flag(integer("in_d", "the image's size along D"), "!", depth),
        Flag(integer("out_channels", "output channels, of all groups"), "k", 32),
        Flag(integer("group_count", "groups; 0 is 1"), "g", 1),
        *per_axis("@yx", "fil", "the filter's size", 3),
        *per_axis("#uv", "conv_stride", "the stride", 1),
        *per_axis("$pq", "pad", "zeros on each side", 0, least=0),
        *per_axis("^lj", "dilation", "the dilation", 1),
        Flag(choice("pad_mode", ("default", "same", "valid")), "z", "default"),
        fixed("pad_val", "r", 0, "a convolution pads with zeros"),
        layout("in_layout", "I"),
        layout("fil_layout", "f"),
        layout("out_layout", "O"),
    ]


def _conv_jobs(flags: Values) -> Iterator[Job]:
    is_transposed, wanted = flags["mode"] == "trans", flags["forw"] or 7
    values = _transposed(flags) if is_transposed else _values(flags)
    if flags["dtype"].a == "int8" and not flags["forw"]:
        warnings.warn("MIOpenDriver has no backward pass in int8, so -F 0 is forward only.", stacklevel=1)
        wanted = 1
    if flags["dtype"].a == "f32" and flags["math_type"] == 0:
        warnings.warn("--math_type 0 allows TF32, but f32 is multiplied in full here.", stacklevel=1)

    def cast(*operands: str) -> Values:
        types, casts = flags["dtype"], [flags[f"{x}_cast_type"] for x in operands]
        compute = casts[0] or types.a, casts[1] or types.b
        return values | {"dtype": replace(types, compute=compute) if any(casts) else types}

    if wanted & 1:
        if not flags["bias"]:
            yield Job(_DATA if is_transposed else _FORWARD, cast("in", "wei"))
        elif is_transposed:
            yield Job(f"{_DATA}_bias", cast("in", "wei"), _TRANSPOSED_WITH_BIAS)
        else:
            fusion = {"bias": True, "norm": None, "activation": Activation()}
            yield Job("conv_fwd_cb", cast("in", "wei") | fusion, _FUSED)
    if wanted & 2:
        yield Job(_FORWARD if is_transposed else _DATA, cast("out", "wei"))
    if wanted & 4:
        yield Job(_WEIGHT, (cast("out", "in") if is_transposed else cast("in", "out")) | {"SplitK": -1})
    if wanted & 6 and flags["bias"]:
        result = {"result": "input" if is_transposed else "output"}
        yield Job("conv_bwd_bias", values | result, streaming(convs.bias_gradient))


def _fused_jobs(flags: Values) -> Iterator[Job]:
    steps = flags["fusion_mode"]
    fusion = {
        "norm": flags["bnMode"] if "n" in steps else None,
        "activation": Activation(flags["activMode"], flags["alpha"], flags["beta"], flags["gamma"])
        if "a" in steps
        else Activation(),
    }
    if "c" in steps:
        yield Job(f"conv_fwd_{steps}", _values(flags) | fusion | {"bias": "b" in steps}, _FUSED)
        return
    lengths = (flags["batchsize"], flags["in_channels"], *along_axes(flags, "in", _ndim(flags)))
    tensors = {"x": Descriptor(lengths, flags["in_layout"]), "y": Descriptor(lengths, flags["out_layout"])}
    types = replace(flags["dtype"], b="f32")
    values = driver.how_to_run(flags) | fusion | tensors | {"dtype": types, "eps": norms.FUSED_EPS}
    yield Job("bnorm_infer", values | {"inverse_variance": 0}, streaming(norms.batch_inference))


def _ndim(flags: Values) -> int:
    return flags["spatial_dim"] or len(flags["in_layout"]) - 2


def _values(flags: Values) -> Values:
    """The values that ckProfiler would be given."""
    ndim, groups = _ndim(flags), max(flags["group_count"], 1)
    for name in ("in_channels", "out_channels"):
        if flags[name] % groups:
            raise UsageError(
                f"{name} is {flags[name]}, which {groups} groups do not divide. Give the total of all groups."
            )
    axes = (along_axes(flags, stem, ndim) for stem in ("pad", "in", "fil", "conv_stride", "dilation"))
    given, image, taps, strides, dilations = axes
    for name, sizes in (("fil_d", taps), ("conv_stride_d", strides), ("dilation_d", dilations)):
        if 0 in sizes:
            raise UsageError(f"{name} is 0, but the convolution has three axes. Make it 1 or more.")
    padding = _padding(flags["pad_mode"], given, image, taps, strides, dilations)
    weight = in_memory(flags["fil_layout"], "F").replace("N", "GK")
    x, y = (in_memory(flags[f"{side}_layout"], "S") for side in ("in", "out"))
    return driver.how_to_run(flags) | {
        "G": groups,
        "N": flags["batchsize"],
        "K": flags["out_channels"] // groups,
        "C": flags["in_channels"] // groups,
        "input": image,
        "filter": taps,
        "stride": strides,
        "dilation": dilations,
        "left_pad": padding,
        "right_pad": padding,
        "layout": ConvLayout(x.replace("C", "GC"), weight, y.replace("C", "GK")),
    }


def _padding(mode: str, given: PerAxis, image: PerAxis, taps: PerAxis, strides: PerAxis, dilations: PerAxis) -> PerAxis:
    """MIOpenDriver heeds the mode only where no filter is dilated, and drops the odd element of "same" padding."""
    if mode == "default" or (max(dilations) > 1 and max(taps) > 1):
        return given
    if mode == "valid":
        return (0,) * len(given)
    axes = zip(image, taps, strides, strict=True)
    return tuple(max(width - (size % stride or stride), 0) // 2 for size, width, stride in axes)


def _transposed(flags: Values) -> Values:
    """Those of the convolution whose backward data this is: input and output change places."""
    groups, channels = max(flags["group_count"], 1), flags["out_channels"]
    if channels % groups:
        channels *= groups
        warnings.warn("-k is read as the channels of one group, as MIOpen logs a transposed convolution.", stacklevel=1)
    elif groups > 1:
        warnings.warn(
            "-k is read as the channels of all groups, as MIOpenDriver does. "
            "For a transposed convolution from MIOpen's log, multiply it by -g.",
            stacklevel=1,
        )
    swapped = {"in_channels": channels, "out_channels": flags["in_channels"], "pad_mode": "default"}
    swapped |= {"in_layout": flags["out_layout"], "out_layout": flags["in_layout"], "spatial_dim": _ndim(flags)}
    values, image, right = _values(flags | swapped), [], []
    extras = along_axes(flags, "trans_output_pad", _ndim(flags))
    columns = (values[name] for name in ("input", "filter", "stride", "dilation", "left_pad"))
    for size, taps, stride, dilation, pad, extra in zip(*columns, extras, strict=True):
        image.append(stride * (size - 1) + dilation * (taps - 1) + 1 - 2 * pad + extra)
        right.append(pad - max(extra - stride + 1, 0))  # or one more window would fit
        if image[-1] < 1:
            raise UsageError(f"a padding of {pad} leaves {image[-1]} elements of the output. Use less.")
        if right[-1] < 0:
            raise UsageError(f"an output padding is {extra}; it must be less than stride plus padding, {stride + pad}.")
    return values | {"input": tuple(image), "right_pad": tuple(right)}


CONV = Driver(
    "a convolution, or a transposed one, and its gradients",
    [
        *_geometry(batch=100, depth=32),
        Flag(integer("forw", "a sum of 1 forward, 2 backward data and 4 backward weight; 0 is all", most=7), "F", 0),
        Flag(choice("mode", ("conv", "trans")), "m", "conv"),
        *per_axis("%YX", "trans_output_pad", "what a transposed convolution's output gains", 0, least=0),
        Flag(integer("bias", "1 adds a bias, and a backward pass takes its gradient too"), "b", 0),
        *(
            Flag(named(f"{tensor}_cast_type", _CASTS, "what it is rounded to as an operand"), letter, None)
            for tensor, letter in (("in", "U"), ("wei", "R"), ("out", "T"))
        ),
        Flag(integer("math_type", "0 allows TF32, which is not used here", -1, 1), "M", -1),
        *driver.running(),
        fixed("tensor_vect", "Z", 0, "layouts with vectors of channels do not run here"),
        fixed("vector_length", "L", 1, "layouts with vectors of channels do not run here"),
        *(
            fixed(name, letter, "", driver.NO_FILES)
            for name, letter in {"in_data": "d", "weights": "e", "in_bias": "a", "dout_data": "D"}.items()
        ),
        *moot(driver.OWN_SOLVERS, solution="S", search="s"),
        *moot(driver.OWN_OUTPUT, printconv="P", dump_output="o"),
        *moot("this command makes and checks its own data", verification_cache="C", gpualloc="G", init_output_nan="N"),
    ],
    _conv_jobs,
    driver.FLOATS | {"int8": Types("int8", "int8", "int32"), "fp8": Types.all("f8"), "bfp8": Types.all("bf8")},
)
FUSION = Driver(
    "a convolution, a bias, a batch norm and an activation in one kernel, or some of them",
    [
        *_geometry(batch=32, depth=1),
        Flag(code("fusion_mode", _FUSIONS), "JF", "cbna"),  # -F in older releases
        Flag(code("bnMode", driver.NORM_KINDS), "M", driver.NORM_KINDS[0]),
        *driver.activation("activMode", "m", beta=0.0),
        *driver.running(iterations=1),
        *moot(driver.OWN_SOLVERS, search="s"),
        *moot(driver.OWN_OUTPUT, dot_graph="D", printconv="P"),
    ],
    _fused_jobs,
)
