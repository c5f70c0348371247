"""The problems of ck_tile's examples on rows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import ck_mlir as ck
from ck_mlir.cli.parsing.options import UsageError
from ck_mlir.cli.parsing.positionals import Values
from ck_mlir.cli.problems import inits
from ck_mlir.cli.problems.problem import NamedTensor, Problem, dense, fused_problem
from ck_mlir.dtypes import bf16, f16
from ck_mlir.signature import TensorType
from ck_mlir.targets import Target

PRECISIONS = {"fp16": f16, "bf16": bf16}
LAYER_NORM_DATA: inits.Modes = {2: inits.Mode(inits.CENTRED, inits.CENTRED, inits.CENTRED)}


def layer_norm(values: Values, target: Target) -> Problem:
    """The statistics have the type of the data."""
    m, n, stride, dtype = values["m"], values["n"], values["stride"], PRECISIONS[values["prec"]]
    if 0 <= stride < n:
        raise UsageError(f"-stride is {stride}, so rows of -n={n} would overlap. Use at least {n}, or -1.")
    x = NamedTensor("x", TensorType(dtype, (m, n), (max(stride, n), 1)))
    statistics = ("mean", "inv_std") * values["save_mv"]
    outputs = [replace(x, name="y"), *(dense(name, dtype, [m]) for name in statistics)]

    def function(*tensors: Any) -> Any:
        return ck.layer_norm(*tensors, eps=values["e"], return_stats=True)[: len(outputs)]

    return fused_problem(function, [x, dense("gamma", dtype, [n]), dense("beta", dtype, [n])], outputs, statistics)
