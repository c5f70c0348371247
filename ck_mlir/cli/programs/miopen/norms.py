"""The drivers of batch, layer, RMS and group norms."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator

from ck_mlir.cli.parsing.flags import Flag, fixed, moot
from ck_mlir.cli.parsing.options import UsageError
from ck_mlir.cli.parsing.positionals import Values, code, integer, real
from ck_mlir.cli.problems.miopen import activations, norms
from ck_mlir.cli.problems.miopen.tensors import LAYOUTS, Descriptor
from ck_mlir.cli.problems.problem import Types
from ck_mlir.cli.programs.job import Job, streaming
from ck_mlir.cli.programs.miopen import driver
from ck_mlir.cli.programs.miopen.driver import Driver

_EPS = Flag(real("eps", "is added to the variance"), "e", 1e-5)
_DEFAULT_INPUT, _DEFAULT_AXIS, _DEFAULT_DEPTH = (100, 3, 32, 32), 3, 14
# Of the data, of the scale and shift, and of the data's gradients. Statistics are f32.
_BATCH_TYPES = {
    "": Types.all("f32"),
    "fp16": Types("f16", "f32", "f16"),
    "bfp16": Types("bf16", "f32", "bf16"),
    "fp16fp32": Types("f16", "f16", "f32"),
    "bfp16fp32": Types("bf16", "bf16", "f32"),
}


def _batch_jobs(flags: Values) -> Iterator[Job]:
    image = (*filter(None, [flags["in_d"]]), flags["in_h"], flags["in_w"])
    x = Descriptor((flags["batchsize"], flags["in_channels"], *image), flags["layout"])
    activation = activations.Activation(*(flags[f"activ_{name}"] for name in ("mode", "alpha", "beta", "gamma")))
    values = driver.how_to_run(flags) | {"x": x, "norm": flags["mode"], "activation": activation, "eps": norms.EPS}
    if flags["inverse_variance"] and (flags["forw"], flags["run"]) != (2, 1):
        raise UsageError("inverse_variance is 1, which is for inference from given statistics. Add -F 2 -r 1.")
    if flags["back"] and flags["forw"]:
        warnings.warn("as in MIOpenDriver, -b 1 counts only with -F 0.", stacklevel=1)
    if flags["back"] and not flags["forw"]:
        yield Job("bnorm_bwd", values | {"save": flags["save"]}, streaming(norms.batch_backward))
    elif flags["forw"] < 2:
        yield Job("bnorm_fwd", values | {"save": flags["save"], "run": flags["run"]}, streaming(norms.batch_training))
    elif flags["run"]:
        given = {"y": x, "inverse_variance": flags["inverse_variance"]}
        yield Job("bnorm_infer", values | given, streaming(norms.batch_inference))
    else:
        warnings.warn("as in MIOpenDriver, inference without -r 1 takes the batch's own statistics.", stacklevel=1)
        yield Job("bnorm_fwd", values | {"save": 0, "run": 0}, streaming(norms.batch_training))


def _row_jobs(name: str, flags: Values, own: Values) -> list[Job]:
    values = driver.how_to_run(flags) | {"eps": flags["eps"], "affine": flags["mode"] == "affine", "adds": False} | own
    forward = Job(f"{name}_fwd", values, streaming(norms.rows_forward))
    return driver.in_directions(flags, forward, Job(f"{name}_bwd", values, streaming(norms.rows_backward)))


def _layer_jobs(name: str, flags: Values) -> list[Job]:
    """The driver takes --input. MIOpen's log has -n, -c and the image in its place, and no --normalized_dim."""
    is_logged = any(flags[x] is not None for x in ("batchsize", "in_channels", "in_d", "in_h", "in_w"))
    if is_logged and (flags["input"] or None in (flags["batchsize"], flags["in_channels"])):
        raise UsageError("the input's lengths are unclear. Give either --input, or -n, -c and any of -D, -H and -W.")
    if flags["input"] and (flags["input"].layout or flags["input"].strides):
        raise UsageError("--input has a layout or strides, but this norm's tensors are packed. Give only the lengths.")
    lengths = driver.lengths(flags) if is_logged else flags["input"].lengths if flags["input"] else _DEFAULT_INPUT
    first = flags.get("normalized_dim", len(lengths) - 1)
    if first is None:
        first = min(_DEFAULT_AXIS, len(lengths) - 1)
        if is_logged:
            warnings.warn(
                f"the log omits --normalized_dim, so the norm is over the axes from {first} on.", stacklevel=1
            )
    if first >= len(lengths):
        raise UsageError(f"normalized_dim is {first}; it must be one of the input's axes, 0 to {len(lengths) - 1}.")
    kind = "rms" if name == "t5layernorm" else "layer"
    return _row_jobs(name, flags, {"norm": kind, "lengths": lengths, "first_axis": first, "adds": name[:3] == "add"})


def _group_jobs(flags: Values) -> list[Job]:
    if flags["in_d"] is None:
        warnings.warn(f"as in MIOpenDriver, -D is {_DEFAULT_DEPTH}. For a 2-D image, add -D 0.", stacklevel=1)
        flags = flags | {"in_d": _DEFAULT_DEPTH}
    return _row_jobs(
        "groupnorm", flags, {"norm": "group", "lengths": driver.lengths(flags), "groups": flags["num_groups"]}
    )


def _mode(plain: int, default: str = "plain") -> Flag:
    """Whether there is a weight, and perhaps a bias."""
    return Flag(code("mode", {plain: "plain", plain + 1: "affine"}), "m", default)


_LAYER_FLAGS = (
    driver.descriptor("input", "X", f"the lengths (default {'x'.join(map(str, _DEFAULT_INPUT))})"),
    *driver.sizes(None, None, None),
    Flag(integer("in_d", "the image's size along D"), "D", None),
    _EPS,
    *driver.running(),
)
_FIRST_AXIS = Flag(integer("normalized_dim", f"the first axis of the norm (default {_DEFAULT_AXIS})"), "o", None)

BATCH = Driver(
    "batch norm, for training or inference, or its gradients",
    [
        *driver.sizes(32),
        Flag(integer("in_d", "the image's size along D; 0 is a 2-D image"), "D", 0),
        driver.layout("layout", "L", [name for name in LAYOUTS if name[0] == "N"]),
        Flag(integer("forw", "1 training, 2 inference; 0 is training unless -b is 1", most=2), "F", 0),
        Flag(integer("back", "1 takes the gradients", most=1), "b", 0),
        Flag(code("mode", driver.NORM_KINDS), "m", driver.NORM_KINDS[0]),
        Flag(integer("save", "1 saves the mean and the inverse deviation, or in -b 1 is given them", most=1), "s", 0),
        Flag(integer("run", "1 updates the running mean and variance, or in -F 2 is given them", most=1), "r", 0),
        Flag(integer("inverse_variance", "1 gives inference the inverse deviation", most=1), "I", 0),
        Flag(code("activ_mode", activations.NAMES), "f", "identity"),
        *(
            Flag(real(f"activ_{name}", "a parameter of the activation"), letter, 1.0)
            for name, letter in (("alpha", "x"), ("beta", "y"), ("gamma", "z"))
        ),
        *driver.running(),
        fixed("alpha", "A", 1, "MIOpen's batch norm scales nothing"),
        fixed("beta", "B", 0, "MIOpen's batch norm adds to nothing"),
        *moot(driver.OWN_OUTPUT, printconv="P"),
        *moot("running statistics always go to new tensors", ping_pong_buffers="Q"),
    ],
    _batch_jobs,
    _BATCH_TYPES,
)
LAYER = Driver(
    "layer norm, and its gradients",
    [*_LAYER_FLAGS, _FIRST_AXIS, _mode(0), driver.forward_or_backward(1)],
    functools.partial(_layer_jobs, "layernorm"),
)
ADD_LAYER = Driver(
    "layer norm of a sum",
    [*_LAYER_FLAGS, _FIRST_AXIS, _mode(2), Flag(integer("forw", "there is no backward pass", 1, 1), "F", 1)],
    functools.partial(_layer_jobs, "addlayernorm"),
)
RMS = Driver(
    "RMS norm over the last axis, and its gradients",
    [*_LAYER_FLAGS, _mode(4, "affine"), driver.forward_or_backward(0)],
    functools.partial(_layer_jobs, "t5layernorm"),
)
GROUP = Driver(
    "group norm, and its gradients",
    [
        *driver.sizes(32, 32, 14),
        Flag(integer("in_d", f"the image's size along D; 0 is a 2-D image (default {_DEFAULT_DEPTH})"), "D", None),
        Flag(integer("num_groups", "groups", least=1), "g", 4),
        _EPS,
        _mode(0),
        driver.forward_or_backward(1),
        *driver.running(),
    ],
    _group_jobs,
)
