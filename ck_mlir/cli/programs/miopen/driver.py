"""What the drivers share."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ck_mlir.cli.parsing.flags import Flag, moot
from ck_mlir.cli.parsing.positionals import Field, Values, code, integer, real
from ck_mlir.cli.problems.miopen import activations
from ck_mlir.cli.problems.miopen.tensors import LAYOUTS, Descriptor
from ck_mlir.cli.problems.problem import Types
from ck_mlir.cli.programs.job import Job

# What follows a driver's name. MIOpen logs some of these that its own driver does not take.
FLOATS = {"": Types.all("f32"), "fp32": Types.all("f32"), "fp16": Types.all("f16"), "bfp16": Types.all("bf16")}
NORM_KINDS = {0: "per activation", 1: "spatial"}
OWN_SOLVERS, OWN_OUTPUT = "MIOpen's solvers do not run here", "this command has its own output"
NO_FILES = "the data here is random, and no file is read"


@dataclass(frozen=True)
class Driver:
    """`jobs` is given the values of the flags, and the types as "dtype"."""

    summary: str
    flags: Sequence[Flag]
    jobs: Callable[[Values], Iterable[Job]]
    types: Mapping[str, Types] = field(default_factory=lambda: FLOATS)


def running(iterations: int = 10, verify: int = 1) -> list[Flag]:
    return [
        Flag(integer("verify", "1 compares the result with numpy", most=1), "V", verify),
        Flag(integer("time", "1 times the kernels", most=1), "t", 0),
        Flag(integer("iter", "launches to time", least=1), "i", iterations),
        *moot("times here are the device's", wall="w", use_hip_graph=""),
        *moot("the emulator checks every access", gpubuffer_check="~"),
        *moot(OWN_SOLVERS, tuning_policy="&"),
    ]


def how_to_run(flags: Values) -> Values:
    return {
        "dtype": flags["dtype"],
        "verify": flags["verify"],
        "init": 2,
        "time": flags["time"],
        "iters": flags["iter"],
    }


def sizes(batch: int | None, channels: int | None = 3, side: int | None = 32) -> list[Flag]:
    return [
        Flag(integer("batchsize", "images in the batch"), "n", batch),
        Flag(integer("in_channels", "input channels, of all groups"), "c", channels),
        *per_axis("HW", "in", "the image's size", side, least=0),
    ]


def lengths(flags: Values) -> tuple[int, ...]:
    """N, C and the image, less the axes of that which are 0 or not given."""
    image = (flags.get(f"in_{axis}") for axis in "dhw")
    return flags["batchsize"], flags["in_channels"], *filter(None, image)


def per_axis(letters: str, stem: str, help: str, default: int | None, least: int = 1) -> list[Flag]:
    """Along D, H and W, or the last of them. Lines for 2-D problems give 0 along D."""
    return [
        Flag(integer(f"{stem}_{axis}", f"{help} along {axis.upper()}", least * (axis != "d")), letter, default)
        for letter, axis in zip(letters, "dhw"[-len(letters) :], strict=True)
    ]


def along_axes(flags: Values, stem: str, ndim: int) -> tuple[int, ...]:
    return tuple(flags[f"{stem}_{axis}"] for axis in "dhw"[-ndim:])


def layout(name: str, letter: str, known: Sequence[str] = LAYOUTS) -> Flag:
    def read(word: str) -> str:
        if word.upper() not in known:
            raise ValueError(" or ".join(known))
        return word.upper()

    return Flag(Field(name, " or ".join(known), read), letter, "NCHW")


def descriptor(name: str, letter: str, help: str, default: Descriptor | None = None) -> Flag:
    """Lengths, and perhaps a layout or strides."""

    def read(word: str) -> Descriptor:
        numbers = r"[0-9]{1,10}(?:x[0-9]{1,10}){0,7}"
        if found := re.fullmatch(rf"({numbers})(?:,(?:({numbers})|({'|'.join(LAYOUTS)})))?", word):
            shape, strides = (tuple(map(int, x.split("x"))) if x else () for x in found.group(1, 2))
            if len(strides or found[3] or shape) == len(shape):
                return Descriptor(shape, found[3] or "", strides)
        raise ValueError("lengths as in 8x3x32x32, and perhaps a comma and a layout or as many strides")

    return Flag(Field(name, help, read), letter, default)


def activation(mode: str, letter: str, beta: float = 1.0) -> list[Flag]:
    return [
        Flag(code(mode, activations.NAMES), letter, "relu"),
        Flag(real("alpha", "the activation's first parameter"), "A", 1.0),
        Flag(real("beta", "its second"), "B", beta),
        Flag(real("gamma", "its third"), "G", 1.0),
    ]


def forward_or_backward(default: int) -> Flag:
    return Flag(integer("forw", "1 forward, 2 backward; 0 or 3 is both", most=3), "F", default)


def in_directions(flags: Values, forward: Job, backward: Job) -> list[Job]:
    return [job for bit, job in ((1, forward), (2, backward)) if bit & flags["forw"] or not flags["forw"]]
