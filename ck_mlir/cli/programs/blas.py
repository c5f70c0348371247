"""What hipblaslt-bench, rocblas-bench and MIOpenDriver's gemm share."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from ck_mlir.cli.parsing.flags import Flag, fixed, moot, named
from ck_mlir.cli.parsing.options import UsageError
from ck_mlir.cli.parsing.positionals import Field, Values, integer, real
from ck_mlir.cli.problems import blas, inits
from ck_mlir.cli.problems.blas import Gemm, Matrix
from ck_mlir.cli.programs.job import Job, product
from ck_mlir.cli.running import instances

TYPES = {f"{name}_r": name for name in ("f16", "bf16", "f32", "f64", "f8", "bf8", "f8_fnuz", "bf8_fnuz", "f4")}
TYPES |= {"i8_r": "int8", "i32_r": "int32", "h": "f16", "s": "f32", "d": "f64", "i8": "int8", "i": "int32"}
OWN_KERNELS, OWN_OUTPUT = "the library's own kernels do not run here", "this command has its own output"
WARM_CACHES = "the inputs stay in the caches between launches"
_FILLS = {
    "zero": inits.ZEROS,
    "hpl": inits.CENTRED,
    "rand_int": inits.INTEGERS,
    "rand_int_zero_one": inits.Fill(0, 1),
    "trig_float": inits.Fill(-1.0, 1.0),
    "uniform_01": inits.POSITIVE,
    "norm_dist": inits.Fill(-2.0, 2.0),
}
_INITS = {name: number for number, name in enumerate(_FILLS)}
_MODES = {number: inits.Mode(fill, fill, fill) for number, fill in enumerate(_FILLS.values())}
_OPERATION = product(blas.build, modes=_MODES, partitions=lambda values: instances.split_k(values["split_k"], sweep=()))


def gemm(m: int, n: int, k: int, count: int, transposed: Sequence[bool], leading: Sequence[int] = (0,) * 4) -> Gemm:
    """With no gap between matrices. As in the programs, a leading dimension that is too small is raised."""
    shapes = [(k, m) if transposed[0] else (m, k), (n, k) if transposed[1] else (k, n), (m, n), (m, n)]
    matrices = (
        Matrix(rows, columns, max(given, rows), max(given, rows) * columns, flag)
        for (rows, columns), given, flag in zip(shapes, leading, (*transposed, False, False), strict=True)
    )
    return Gemm(m, n, k, count, *matrices)


def job(gemms: Sequence[Gemm], epilogue: blas.Epilogue, values: Values) -> Job:
    """`values` has the types, and says how to run."""
    usual = {"is_grouped": False, "bf16_on_gfx90a": False, "split_k": 0}
    whole = usual | values | {"gemms": tuple(gemms), "epilogue": epilogue}
    name = "grouped_gemm" if whole["is_grouped"] else "gemm" if gemms[0].count == 1 else "batched_gemm"
    return Job(name, whole, _OPERATION)


def how_to_run(flags: Values) -> Values:
    launches = {"time": int(flags["iters"] > 0), "iters": flags["iters"], "warmup": flags["cold_iters"]}
    return launches | {"verify": flags["verify"], "init": _INITS[flags["initialization"]]}


def check_sums(inputs: Sequence[str], asked: str | None) -> None:
    """The inputs decide the type of the sums here."""
    actual = "int32" if "int8" in inputs else "f64" if "f64" in inputs else "f32"
    if asked == "f16" and actual == "f32":
        warnings.warn("the line asks for sums in f16, but they are in f32 here.", stacklevel=1)
    elif asked == "xf32" and actual == "f32":
        warnings.warn("the line allows TF32, but f32 is multiplied in full here.", stacklevel=1)
    elif asked not in (None, actual):
        given = " and ".join(dict.fromkeys(inputs))
        raise UsageError(f"compute_type is {asked}, but products of {given} are summed in {actual}. Ask for that.")


def element(name: str, help: str) -> Field:
    field = named(name, TYPES, help)
    return Field(name, field.help, lambda word: field.read(word.lower()))


def transpose(name: str) -> Flag:
    meanings = {letter: letter in "TCtc" for letter in "NTCntc"}
    return Flag(Field(name, "T or C transposes it; N does not", named(name, meanings).read), default=False)


def common_flags(precision: str) -> list[Flag]:
    return [
        Flag(element("precision", "the type of all matrices"), "r", precision),
        *(Flag(element(f"{x}_type", f"that of {x.upper()}"), default=None) for x in "abcd"),
        Flag(real("alpha", "scales the product"), default=1.0),
        Flag(real("beta", "scales C"), default=0.0),
        Flag(integer("batch_count", "GEMMs in the batch"), default=1, aliases=["batch"]),
        Flag(integer("any_stride", "keeps batch strides that are too small", most=1), default=0, words="?"),
        Flag(named("initialization", {x: x for x in _FILLS}, "the data"), default="hpl", aliases=["init"]),
        Flag(integer("iters", "launches to time"), "i", 10),
        Flag(integer("cold_iters", "launches before those"), "j", 2),
        *(fixed(name, "", 0, "complex numbers do not run here") for name in ("alphai", "betai")),
        *(fixed(name, "", "", "files of tests are not read") for name in ("yaml", "data", "function_filter")),
        *moot(OWN_KERNELS, solution_index="", workspace=""),
        *moot("the tensors are in the device's own memory", "?", HMM=""),
        *moot(OWN_OUTPUT, 0, log_function_name=""),
    ]
