"""Profile the convolution of an MIOpenDriver command line.

Give the words after MIOpenDriver, or a whole line of MIOpen's log in quotes:
  ck-mlir miopen convfp16 -n 16 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3 -F 1
"""

from __future__ import annotations

import argparse
import re
import warnings
from collections.abc import Sequence
from typing import Any

from ck_mlir.cli.commands import profile
from ck_mlir.cli.parsing import options
from ck_mlir.cli.parsing.options import UsageError
from ck_mlir.cli.parsing.positionals import Field, Values, choice, integer
from ck_mlir.cli.problems import convs
from ck_mlir.cli.problems.problem import Types
from ck_mlir.timing import MAX_REPEATS

PerAxis = tuple[int, ...]

DRIVERS = {
    "conv": Types.all("f32"),
    "convfp16": Types.all("f16"),
    "convbfp16": Types.all("bf16"),
    "convint8": Types("int8", "int8", "int32"),
}
_DIRECTIONS = {1: "grouped_conv_fwd", 2: "grouped_conv_bwd_data", 4: "grouped_conv_bwd_weight"}
_LAYOUTS = ("NCW", "NCHW", "NCDHW", "NWC", "NHWC", "NDHWC")
_CHANNELS_FIRST = convs.ConvLayout("NGCS", "GKCF", "NGKS")  # unlike CK's, in the weight too


def _per_axis(letters: str, stem: str, help: str, default: int, least: int = 1) -> list[tuple[str, Field, Any]]:
    pairs = zip(letters, "dhw", strict=True)
    return [
        (letter, integer(f"{stem}_{axis}", f"{help} along {axis.upper()}", least), default) for letter, axis in pairs
    ]


# Each flag's letter, its long name and meaning, and MIOpenDriver's default.
_FLAGS: list[tuple[str, Field, Any]] = [
    ("n", integer("batchsize", "images in the batch"), 100),
    ("c", integer("in_channels", "input channels, of all groups"), 3),
    ("k", integer("out_channels", "output channels, of all groups"), 32),
    ("g", integer("group_count", "groups; 0 is 1"), 1),
    ("_", integer("spatial_dim", "1, 2 or 3; by default that of --in_layout, or 2", 1, 3), None),
    *_per_axis("!HW", "in", "the image's size", 32),
    *_per_axis("@yx", "fil", "the filter's size", 3),
    *_per_axis("#uv", "conv_stride", "the stride", 1),
    *_per_axis("$pq", "pad", "zeros on each side", 0, least=0),
    *_per_axis("^lj", "dilation", "the dilation", 1),
    ("I", choice("in_layout", _LAYOUTS), "NCHW"),
    ("f", choice("fil_layout", _LAYOUTS), "NCHW"),
    ("O", choice("out_layout", _LAYOUTS), "NCHW"),
    ("F", integer("forw", "a sum of 1 forward, 2 backward data and 4 backward weight; 0 is all", most=7), 0),
    ("V", integer("verify", "1 compares the result with numpy", most=1), 1),
    ("t", integer("time", "1 times the kernels", most=1), 0),
    ("i", integer("iter", "launches to time", 1, MAX_REPEATS), 10),
    ("z", choice("pad_mode", ("default", "same", "valid")), "default"),
    # Any other mode states another problem, so it cannot be ignored as unknown flags are.
    ("m", choice("mode", ("conv",)), "conv"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"%(prog)s {'|'.join(DRIVERS)} [flags] [options]"
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options.add_run_options(parser)
    lines = [
        f"  -{letter}, --{flag.name:15}{flag.help}" + f" (default {default})" * (default is not None)
        for letter, flag, default in _FLAGS
    ]
    parser.epilog = "\n".join(["MIOpenDriver's flags; any other is listed and ignored:", *lines])


def run(arguments: argparse.Namespace) -> int:
    driver, words = _driver_and_flags(arguments.words)
    parser = options.Parser(prog="ck-mlir miopen")
    options.add_run_options(parser)
    for letter, flag, default in _FLAGS:
        parser.add_argument(f"-{letter}", f"--{flag.name}", type=flag.value, default=default)
    flags, unknown = parser.parse_known_args(words, namespace=arguments)
    if unknown:
        warnings.warn(f"ignoring {' '.join(unknown)}", stacklevel=1)

    values, folder = _values(vars(flags)) | {"dtype": DRIVERS[driver]}, flags.dump
    names = [name for bit, name in _DIRECTIONS.items() if bit & flags.forw or not flags.forw]
    statuses = []
    for name in names:
        flags.dump = folder and (folder / name if len(names) > 1 else folder)
        if not flags.json:
            print(f"operation: {name}")
        statuses.append(profile.sweep(name, values, flags))
    return max(statuses)


def _driver_and_flags(words: Sequence[str]) -> tuple[str, list[str]]:
    """Drop what a log line has before the driver's word."""
    pasted = words[0].split() if words else []
    words = [*pasted, *words[1:]]
    start = next((i + 1 for i, word in enumerate(words) if re.search(r"MIOpenDriver(\.exe)?$", word)), 0)
    driver, *flags = words[start:] or [""]
    if driver not in DRIVERS:
        raise UsageError(f"the first word is {driver!r}; it must be one of {', '.join(DRIVERS)}.")
    return driver, flags


def _values(flags: Values) -> Values:
    """The values that ckProfiler would be given."""
    ndim, groups = flags["spatial_dim"] or len(flags["in_layout"]) - 2, max(flags["group_count"], 1)
    for name in ("in_channels", "out_channels"):
        if flags[name] % groups:
            raise UsageError(
                f"{name} is {flags[name]}, which {groups} groups do not divide. Give the total of all groups."
            )

    def along_axes(stem: str) -> tuple[int, ...]:
        return tuple(flags[f"{stem}_{axis}"] for axis in "dhw"[-ndim:])

    padding = _padding(flags["pad_mode"], *map(along_axes, ("pad", "in", "fil", "conv_stride", "dilation")))
    names = (flags[f"{tensor}_layout"] for tensor in ("in", "fil", "out"))
    styles = (convs.CHANNELS_LAST if name.endswith("C") else _CHANNELS_FIRST for name in names)
    return {
        "G": groups,
        "N": flags["batchsize"],
        "K": flags["out_channels"] // groups,
        "C": flags["in_channels"] // groups,
        "input": along_axes("in"),
        "filter": along_axes("fil"),
        "stride": along_axes("conv_stride"),
        "dilation": along_axes("dilation"),
        "left_pad": padding,
        "right_pad": padding,
        "verify": flags["verify"],
        "init": 2,
        "time": flags["time"],
        "iters": flags["iter"],
        "SplitK": -1,
        "layout": convs.ConvLayout(*(style[tensor] for tensor, style in enumerate(styles))),
    }


def _padding(mode: str, given: PerAxis, image: PerAxis, taps: PerAxis, strides: PerAxis, dilations: PerAxis) -> PerAxis:
    """MIOpenDriver heeds the mode only where no filter is dilated, and drops the odd element of "same" padding."""
    if mode == "default" or (max(dilations) > 1 and max(taps) > 1):
        return given
    if mode == "valid":
        return (0,) * len(given)
    axes = zip(image, taps, strides, strict=True)
    return tuple(max(width - (size % stride or stride), 0) // 2 for size, width, stride in axes)
