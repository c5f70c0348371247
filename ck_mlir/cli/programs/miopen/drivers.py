"""The smaller drivers, and the list of all."""

from __future__ import annotations

from collections.abc import Iterator

from ck_mlir.cli.parsing.flags import Flag, fixed, moot, named, with_commas
from ck_mlir.cli.parsing.options import UsageError
from ck_mlir.cli.parsing.positionals import Values, choice, code, integer, real
from ck_mlir.cli.problems import inits, reductions
from ck_mlir.cli.problems.blas import Epilogue
from ck_mlir.cli.problems.miopen import pointwise, pools
from ck_mlir.cli.problems.miopen.activations import Activation
from ck_mlir.cli.problems.miopen.tensors import Descriptor
from ck_mlir.cli.problems.problem import Types
from ck_mlir.cli.programs import blas
from ck_mlir.cli.programs.job import Job, streaming
from ck_mlir.cli.programs.miopen import convs, driver, norms
from ck_mlir.cli.programs.miopen.driver import Driver, along_axes, descriptor, in_directions, per_axis


def _pool_jobs(flags: Values) -> list[Job]:
    x = flags["input"]
    if len(x.lengths) not in (4, 5):
        raise UsageError(f"--input has {len(x.lengths)} lengths; it takes N, C and an image of two or three axes.")
    image = x.lengths[2:]
    window, strides, pads = (along_axes(flags, stem, len(image)) for stem in ("win", "pool_stride", "pad"))
    if 0 in (*window, *strides):
        raise UsageError("the window or the stride is 0 along D, but the image has three axes. Make it 1 or more.")
    axes = list(zip(image, window, strides, pads, strict=True))
    made = (*x.lengths[:2], *(_outputs(flags["pad_mode"], *axis) for axis in axes))
    y = (flags["output"] or Descriptor()).filled_from(Descriptor(made, x.layout))
    tensors = {"input": x, "output": y}
    for name, like in (("input", x), ("output", y)):
        tensors[f"d{name}"] = gradient = (flags[f"d{name}"] or Descriptor()).filled_from(like)
        if gradient.lengths != like.lengths or len(like.lengths) != len(made):
            raise UsageError(f"the lengths of --{name} or --d{name} do not fit the other tensors. Leave them out.")
    # MIOpen pads on the left, and lets the last window reach as far as it must.
    ends = (
        (n - 1) * stride + taps - size - pad for n, (size, taps, stride, pad) in zip(y.lengths[2:], axes, strict=True)
    )
    values = driver.how_to_run(flags) | tensors | {"mode": flags["mode"], "window": window, "stride": strides}
    values |= {
        "padding": tuple((pad, max(end, 0)) for pad, end in zip(pads, ends, strict=True)),
        "image_indices": flags["index_position"] or len(image) == 3,
        "index_type": flags["index_type"],
    }
    for_backward = {"for_backward": flags["mode"] == "max" and not flags["forw"]}
    forward = Job("pool_fwd", values | for_backward, streaming(pools.forward, modes=inits.POOL))
    return in_directions(flags, forward, Job("pool_bwd", values, streaming(pools.backward, modes=inits.POOL)))


def _outputs(pad_mode: str, size: int, taps: int, stride: int, pad: int) -> int:
    last_start = {"default": size + 2 * pad - taps, "same": size - 1, "valid": size - taps}[pad_mode]
    return max(last_start // stride + 1, 1)


def _of_four_axes(flags: Values) -> Values:
    lengths = tuple(flags[name] for name in ("batchsize", "in_channels", "in_h", "in_w"))
    return driver.how_to_run(flags) | {"lengths": lengths}


def _softmax_jobs(flags: Values) -> list[Job]:
    values = _of_four_axes(flags) | {"alpha": flags["alpha"], "beta": flags["beta"]}
    values |= {"axes": (1,) if flags["mode"] == "channel" else (1, 2, 3), "is_log": flags["algorithm"] == "log"}
    forward = Job("softmax_fwd", values, streaming(pointwise.softmax))
    return in_directions(flags, forward, Job("softmax_bwd", values, streaming(pointwise.softmax_backward)))


def _activation_jobs(flags: Values) -> list[Job]:
    values = _of_four_axes(flags) | {"activation": Activation(*(flags[x] for x in ("mode", "alpha", "beta", "gamma")))}
    forward = Job("activ_fwd", values, streaming(pointwise.activation, modes=inits.POOL))
    backward = Job("activ_bwd", values, streaming(pointwise.activation_backward, modes=inits.POOL))
    return in_directions(flags, forward, backward)


def _tensor_jobs(flags: Values) -> Iterator[Job]:
    own = {name: flags[name] for name in ("tensor_op", "tensor_val", "alpha1", "alpha2", "beta")}
    yield Job("tensorop", _of_four_axes(flags) | own, streaming(pointwise.tensor_op))


def _reduce_jobs(flags: Values) -> Iterator[Job]:
    values = {
        "type": flags["dtype"].a,
        "inLengths": flags["DimLengths"],
        "reduceDims": flags["DimsToReduce"],
        "reduceOp": flags["ReduceOp"],
        "compType": flags["CompType"],
        "nanOpt": flags["NanPropagation"],
        "indicesOpt": flags["IndicesUsed"] and flags["ReduceOp"] in reductions.EXTREMES,
        "scales": (flags["alpha"], flags["beta"]),
    }
    yield Job("reduce", driver.how_to_run(flags) | values, streaming(reductions.reduce))


def _gemm_jobs(flags: Values) -> Iterator[Job]:
    """BLAS is column-major, so a row-major product is the transpose of B's by A's."""
    sizes, transposes = [flags["a_h"], flags["b_w"]], [flags["transA"], flags["transB"]]
    (m, n), (a, b) = (x if flags["isColMajor"] else x[::-1] for x in (sizes, transposes))
    gemm = blas.gemm(m, n, flags["a_w"], flags["batch_count"], (bool(a), bool(b)))
    yield blas.job([gemm], Epilogue(flags["alpha"], flags["beta"]), driver.how_to_run(flags) | {"init": 1})


_ONLY_FORWARD = Flag(integer("forw", "there is only a forward pass", most=1), "F", 1)
_SCALES = (
    Flag(real("alpha", "scales the result"), "A", 1.0),
    Flag(real("beta", "scales what the output held"), "B", 0.0),
)

FAMILIES = {
    "conv": convs.CONV,
    "CBAInfer": convs.FUSION,
    "bnorm": norms.BATCH,
    "layernorm": norms.LAYER,
    "addlayernorm": norms.ADD_LAYER,
    "t5layernorm": norms.RMS,
    "groupnorm": norms.GROUP,
    "pool": Driver(
        "pooling, and its gradient",
        [
            descriptor("input", "W", "the input (default 100x3x32x32,NCHW)", Descriptor((100, 3, 32, 32), "NCHW")),
            descriptor("output", "O", "the output; by default packed, in the input's layout if that is named"),
            descriptor("dinput", "D", "the input's gradient; by default as the input"),
            descriptor("doutput", "H", "the output's gradient; by default as the output"),
            *per_axis("Zyx", "win", "the window's size", 3),
            *per_axis("svu", "pool_stride", "the stride", 1),
            *per_axis("opq", "pad", "the padding on each side", 0, least=0),
            Flag(choice("pad_mode", ("default", "same", "valid")), "z", "default"),
            Flag(named("mode", {x: x for x in ("max", "avg", "avg_in")}, "avg_in counts the padding"), "m", "max"),
            Flag(
                integer("index_position", "an index counts its window's positions, or with 1 its image's", 0, 1), "M", 0
            ),
            Flag(named("index_type", pools.INDEX_TYPES, "by default the narrowest that serves"), "I", None),
            driver.forward_or_backward(0),
            *driver.running(),
            fixed("pad_val", "r", 0, "padding has no value of its own"),
            fixed("in_data", "j", "", driver.NO_FILES),
            fixed("out_data", "k", "", driver.NO_FILES),
            *moot(driver.OWN_OUTPUT, print="P", dump_root="l"),
        ],
        _pool_jobs,
    ),
    "softmax": Driver(
        "a softmax or its logarithm, and its gradient",
        [
            *driver.sizes(100),
            Flag(code("algorithm", {0: "fast", 1: "accurate", 2: "log"}), "a", "accurate"),
            Flag(code("mode", {0: "instance", 1: "channel"}), "m", "channel"),
            *_SCALES,
            driver.forward_or_backward(0),
            *driver.running(),
        ],
        _softmax_jobs,
    ),
    "activ": Driver(
        "an activation, and its gradient",
        [*driver.sizes(100), *driver.activation("mode", "m"), driver.forward_or_backward(0), *driver.running()],
        _activation_jobs,
    ),
    "tensorop": Driver(
        "an element-wise operation",
        [
            *driver.sizes(64),
            Flag(code("tensor_op", dict(enumerate(("set", "scale", *pointwise.COMBINERS)))), "o", "set"),
            Flag(real("tensor_val", "what is set, or the scale"), "v", 1.0),
            Flag(real("alpha1", "scales a"), "A", 1.0),
            Flag(real("alpha2", "scales b"), "B", 1.0),
            Flag(real("beta", "scales what the output held"), "G", 0.0),
            _ONLY_FORWARD,
            *driver.running(),
        ],
        _tensor_jobs,
    ),
    "reduce": Driver(
        "a reduction along any axes",
        [
            Flag(with_commas(integer("DimLengths", "the input's lengths")), "D", (100, 60, 16, 240)),
            Flag(with_commas(integer("DimsToReduce", "the axes that are reduced")), "R", (0, 2)),
            Flag(code("ReduceOp", dict(sorted((reductions.KINDS | {1: "product", 6: "norm1"}).items()))), "O", "sum"),
            Flag(code("CompType", reductions.TYPE_CODES), "C", "f32"),
            Flag(integer("NanPropagation", "1 lets NaN win a minimum or maximum", most=1), "N", 0),
            Flag(integer("IndicesUsed", "1 also gives the position of a minimum or maximum", most=1), "I", 0),
            *_SCALES,
            _ONLY_FORWARD,
            *driver.running(iterations=1),
            fixed("in_data", "d", "", driver.NO_FILES),
            *moot(driver.OWN_OUTPUT, dump_output="o"),
        ],
        _reduce_jobs,
        driver.FLOATS | {"fp": Types.all("f32"), "fp64": Types.all("f64"), "int8": Types.all("int8")},
    ),
    "gemm": Driver(
        "a batch of GEMMs",
        [
            Flag(integer("a_h", "M"), "m", 256),
            Flag(integer("b_w", "N"), "n", 256),
            Flag(integer("a_w", "K"), "k", 256),
            Flag(integer("batch_count", "GEMMs in the batch"), "b", 1),
            Flag(integer("isColMajor", "1 for column-major matrices", most=1), "C", 0),
            Flag(integer("transA", "1 transposes A", most=1), "u", 0),
            Flag(integer("transB", "1 transposes B", most=1), "v", 0),
            *_SCALES,
            _ONLY_FORWARD,
            *driver.running(verify=0),
        ],
        _gemm_jobs,
    ),
}
DRIVERS = {name + suffix: (row, types) for name, row in FAMILIES.items() for suffix, types in row.types.items()}
