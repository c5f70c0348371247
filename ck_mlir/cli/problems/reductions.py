"""CK's reduce and softmax. Both give `alpha * result + beta * what the output held`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import ck_mlir as ck
from ck_mlir.cli.parsing.flags import Flag, switch, with_commas
from ck_mlir.cli.parsing.options import UsageError
from ck_mlir.cli.parsing.positionals import Field, Values, code, integer, real
from ck_mlir.cli.problems.problem import NamedTensor, Problem, dense, element_type, fused_problem
from ck_mlir.dtypes import i32
from ck_mlir.signature import TensorType
from ck_mlir.targets import Target

KINDS = {0: "sum", 2: "min", 3: "max", 4: "amax", 5: "mean", 7: "norm2"}
_OF_MIOPEN = {"product": lambda x, axes: x.prod(axes), "norm1": lambda x, axes: abs(x).sum(axes)}  # CK lacks them
EXTREMES = ("min", "max", "amax")
_SWITCHES = {"half": "f16", "double": "f64", "int8": "int8", "bf16": "bf16"}  # the first that is given counts
TYPE_CODES = {0: "f16", 1: "f32", 2: "int32", 3: "int8", 5: "bf16", 6: "f64"}

LENGTH = Flag(integer("length", "the input's lengths"), words="+")
AXES = Flag(with_commas(integer("reduceDims", "the axes that are reduced")), "R")
DUMP_OUT = Flag(integer("dumpout", "has no effect", most=1), "o", 0)
REDUCE_FLAGS = (
    Flag(with_commas(integer("inLengths", "the input's lengths")), "D"),
    AXES,
    Flag(code("reduceOp", KINDS), "O", "sum"),
    Flag(code("compType", TYPE_CODES), "C", None),
    Flag(Field("outType", "has no effect, as in CK", code("outType", TYPE_CODES).read), "W", None),
    Flag(integer("nanOpt", "1 lets NaN win a minimum or maximum", most=1), "N", 0),
    Flag(integer("indicesOpt", "1 also gives the position of a minimum or maximum", most=1), "I", 0),
    Flag(with_commas(real("scales", "alpha and beta")), "S", (1.0, 0.0)),
    *(switch(name, f"{dtype} in place of f32") for name, dtype in _SWITCHES.items()),
    DUMP_OUT,
)
SOFTMAX_FLAGS = (
    LENGTH,
    Flag(integer("stride", "those of the input and the output; by default they are packed"), default=(), words="+"),
    Flag(integer("reduce", "the axes that are reduced"), words="+"),
    Flag(real("alpha", "scales the result (default 1)"), default=1.0),
    Flag(real("beta", "scales what the output held (default 0)"), default=0.0),
)


def check_axes(axes: Sequence[int], lengths: Sequence[int], flag: str) -> None:
    if len(set(axes)) < len(axes) or max(axes) >= len(lengths):
        listed = ",".join(map(str, axes))
        raise UsageError(f"{flag} is {listed}; it must name different axes from 0 to {len(lengths) - 1}.")


def blended(result: Any, old: Sequence[Any], alpha: float, beta: float) -> Any:
    """`old` holds what the output held, or nothing if beta is 0."""
    scaled = result if alpha == 1 else alpha * result
    return scaled + beta * old[0] if old else scaled


def reduce(values: Values, target: Target) -> Problem:
    lengths, axes, kind = values["inLengths"], values["reduceDims"], values["reduceOp"]
    check_axes(axes, lengths, "-R")
    if len(values["scales"]) != 2:
        raise UsageError(f"-S has {len(values['scales'])} values; it takes two, as in -S 1,0.")
    if values["indicesOpt"] and kind not in EXTREMES:
        raise UsageError(f"-I is 1, but a {kind} has no indices. Use -I 0, or -O 2, 3 or 4.")
    name = values.get("type") or next((x for switch, x in _SWITCHES.items() if values[switch]), "f32")
    dtype = element_type(name, target)
    alpha, beta = values["scales"] if dtype.is_float else map(int, values["scales"])
    kept = [n for axis, n in enumerate(lengths) if axis not in axes] or [1]
    x, out = dense("in", dtype, lengths), dense("out", dtype, kept)
    options = {
        "return_indices": bool(values["indicesOpt"]),
        "propagate_nan": bool(values["nanOpt"]) or kind not in EXTREMES,
    }

    def function(x: Any, *old: Any) -> Any:
        x = x.astype(np.float64) if values["compType"] == "f64" else x
        found = _OF_MIOPEN[kind](x, axes) if kind in _OF_MIOPEN else ck.reduce(x, kind, axes=axes, **options)
        total, *indices = (y.reshape(kept) for y in (found if options["return_indices"] else [found]))
        return blended(total, old, alpha, beta), *indices

    inputs = [x, *[replace(out, name="prior_out")] * bool(beta)]
    outputs = [out, *[dense("out_indices", i32, kept)] * options["return_indices"]]
    return fused_problem(function, inputs, outputs, uncounted=("prior_out", "out_indices"))


def softmax(values: Values, target: Target) -> Problem:
    lengths, strides, axes, alpha, beta = (values[x] for x in ("length", "stride", "reduce", "alpha", "beta"))
    check_axes(axes, lengths, "--reduce")
    if strides and len(strides) != len(lengths):
        raise UsageError(
            f"--stride has {len(strides)} values, and --length has {len(lengths)}. Give one for each axis."
        )
    dtype = values["dtype"].on(target)[0]
    x = NamedTensor("in", TensorType(dtype, lengths, strides)) if strides else dense("in", dtype, lengths)

    def function(x: Any, *old: Any) -> Any:
        return (blended(ck.softmax(x, axes=axes), old, alpha, beta),)

    return fused_problem(function, [x, *[replace(x, name="prior_out")] * bool(beta)], [replace(x, name="out")])
