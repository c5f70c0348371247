"""What the first release (commit 2ef26d0) promised its users, and the ops with which tests hold us to that.

The files in formats/first_release were written by that release, and are never written again:

    python.json     what `python_interface` returned
    commands.json   what `command_interface` returned, for each command, example and operation
    schedules.json  the schedules that it printed for some of `OPS`, on each GPU
    stored.tar.xz   `KERNELS` as it saved them, and a tuning result on gfx942 for each of `OPS`, whose made-up winner
                    has a split_k of 2 plus the op's position
"""

import contextlib
import dataclasses
import inspect
import io
import json
import re
import tarfile
from pathlib import Path

import ml_dtypes
import numpy as np

import ck_mlir as ck
from ck_mlir.cli import main

FOLDER = Path(__file__).parent / "formats" / "first_release"


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


def scaled(c, alpha):
    return alpha * c


def arithmetic(c, d):
    return ck.where(c > d, ck.maximum(c, 0.5) / ck.sqrt(abs(d)), ck.clip(-c, -1, 1)) - ck.rint(ck.log(ck.exp(d)))


A, B, D = zeros(32, 128), zeros(32, 128).T, zeros(32, 32)
X, W, DY = zeros(1, 7, 7, 8), zeros(8, 3, 3, 8), zeros(1, 4, 4, 8)
Q = zeros(1, 2, 32, 32)
WINDOW = {"layout": "NHWC", "stride": 2, "padding": 1}
OPS = {
    "gemm": ck.Gemm.like(A, B),
    "row-major b": ck.Gemm.like(A, zeros(128, 32)),
    "bilinear": ck.Gemm.like(A, B, D, 0.5, 0.5, epilogue=lambda c, d, alpha, beta: alpha * c + beta * d),
    "bias and relu": ck.Gemm.like(A, B, D[0], epilogue=lambda c, bias: ck.relu(c + bias)),
    **{x.__name__: ck.Gemm.like(A, B, epilogue=x) for x in (ck.gelu, ck.fast_gelu, ck.silu, ck.sigmoid, ck.tanh)},
    "arithmetic": ck.Gemm.like(A, B, D, epilogue=arithmetic),
    "function of a": ck.Gemm.like(ck.elementwise(scaled, A, 0.5), B),
    "accumulate": ck.Gemm.like(A, B, out=zeros(32, 32, dtype="f4"), accumulate=True),
    "int8": ck.Gemm.like(A.astype("i1"), B.astype("i1"), 0.5, epilogue=scaled),
    "fp8": ck.Gemm.like(*(x.astype(ml_dtypes.float8_e4m3fnuz) for x in (A, B)), out_dtype=ml_dtypes.bfloat16),
    "f64": ck.Gemm.like(A.astype("f8"), B.astype("f8"), 0.5, epilogue=scaled),
    "batched": ck.Gemm.like(zeros(3, 32, 128), B),
    "run-time sizes": ck.Gemm.like(A, B, 0.5, epilogue=scaled, dynamic="mk"),
    "grouped": ck.GroupedGemm.like([A], [B], 0.5, epilogue=scaled),
    "contraction": ck.Contraction.like("gmk,gnk->mgn", zeros(2, 32, 64), zeros(2, 32, 64)),
    "row reductions": ck.GemmReduce.like(A, B),
    "conv": ck.Conv.like(X, W, W[:, 0, 0, 0], epilogue=lambda c, bias: ck.relu(c + bias), **WINDOW),
    "plain conv": ck.Conv.like(X, W, **WINDOW),
    "backward data": ck.ConvBackwardData.like(DY, W, input_shape=X.shape, **WINDOW),
    "backward weight": ck.ConvBackwardWeight.like(X, DY, weight_shape=W.shape, **WINDOW),
    "attention": ck.Attention.like(Q, Q, Q),
    "causal attention": ck.Attention.like(Q, Q, Q, D, 0.5, causal=True),
    "permute": ck.Permute.like(zeros(3, 40, 24), (0, 2, 1), ck.relu),
}
KERNELS = [  # that were saved: the op, the target and the schedule
    ("run-time sizes", "gfx942", "block=32x32x32,split_k=2"),
    ("grouped", "gfx942", "block=32x32x32"),
    ("f64", "gfx90a", "block=32x32x16,stream_k=3"),
    ("row reductions", "gfx1201", "block=32x32x32"),
    ("accumulate", "gfx908", "block=32x32x32"),
    ("causal attention", "gfx942", None),
    ("permute", "gfx950", None),
    ("conv", "gfx942", "block=32x32x32"),
    ("bilinear", "gfx942", "pipeline=iree"),
    ("bilinear", "sm_90a", "block=64x64x64,split_k=2"),
]


def parameters_of(function):
    """The name, kind and printed default of each."""
    if isinstance(function, np.ufunc):  # whose other parameters are numpy's, and change with it
        return [[f"x{i}", "POSITIONAL_ONLY", None] for i in range(function.nin)]
    return [
        [p.name, p.kind.name, None if p.default is p.empty else re.sub(r"<function .*?>(?=\))", "f", repr(p.default))]
        for p in inspect.signature(function).parameters.values()
    ]


def python_interface():
    """Each public name, with its parameters if it has any, and each public base of a class."""
    import ck_mlir.torch
    from ck_mlir.emulator import Options

    found = {f"torch.{name}": parameters_of(getattr(ck_mlir.torch, name)) for name in ck_mlir.torch.__all__}
    found["emulator_options(**)"] = [[name, "KEYWORD_ONLY", default] for name, _, default in parameters_of(Options)]
    for name in ck.__all__:
        value = getattr(ck, name)
        is_made_by_users = dataclasses.is_dataclass(value) and not hasattr(value, "like")
        found[name] = parameters_of(value) if is_made_by_users or not isinstance(value, type) else []
        if isinstance(value, type):
            bases = (x.__name__ for x in value.__mro__[1:-1] if x.__name__ in ck.__all__ or x.__module__ == "builtins")
            found |= {f"{name} is a {base}": [] for base in bases}
            for member in (x for x in dir(value) if (x[0] != "_" or x == "__call__") and x not in dir(Exception)):
                attribute = getattr(value, member)
                found[f"{name}.{member}"] = parameters_of(attribute) if callable(attribute) else []
    return found


def recorded(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def unpack_stored(folder):
    with tarfile.open(FOLDER / "stored.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def help_of(command):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*command.split(), "--help"]) == 0
    return printed.getvalue()


def command_interface(command):
    """The flags of a command, and each list of positional arguments that it takes."""
    text = help_of(command)
    flags = re.findall(r"(?m)^  ((?:-\S, )?--\w[\w-]*)", text)
    return [*flags, *re.findall(r"(?m)^(?:usage:| {6}) ck-mlir (?:example|profile) \w+ (.*)\[options\]", text)]
