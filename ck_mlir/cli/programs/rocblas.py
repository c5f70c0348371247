"""rocblas-bench's flags and defaults for its GEMMs, and the problem that they state."""

from __future__ import annotations

import warnings
from dataclasses import replace

from ck_mlir.cli.parsing.flags import Flag, moot, named, switch
from ck_mlir.cli.parsing.options import UsageError
from ck_mlir.cli.parsing.positionals import Values, choice, integer
from ck_mlir.cli.problems.blas import Epilogue
from ck_mlir.cli.problems.problem import Types
from ck_mlir.cli.programs import blas
from ck_mlir.cli.programs.job import Job

_FUNCTIONS = [f"gemm{batch}{ex}" for ex in ("", "_ex", "_ex3") for batch in ("", "_batched", "_strided_batched")]
_ROUNDED = {"f32": None} | {f"{a}_{b}_f32": (a, b) for a in ("f8", "bf8") for b in ("f8", "bf8")}
_AS_BF16, _STOCHASTIC = 0x4, 0x20  # bits of --flags; the others choose among rocBLAS's kernels
_SIDE = 128

FLAGS = [
    Flag(choice("function", _FUNCTIONS), "f"),
    *(Flag(integer(f"size{x}", x.upper()), x, _SIDE) for x in "mnk"),
    *(Flag(integer(f"ld{x}", f"the step between the columns of {x.upper()}"), default=_SIDE) for x in "abcd"),
    *(
        Flag(integer(f"stride_{x}", f"the step between the matrices of {x.upper()}", most=2**63 - 1), default=_SIDE**2)
        for x in "abcd"
    ),
    blas.transpose("transposeA"),
    blas.transpose("transposeB"),
    *blas.common_flags("f32"),
    Flag(blas.element("compute_type", "the type of the sums"), default=None),
    Flag(named("composite_compute_type", _ROUNDED, "what an _ex3 rounds A and B to"), default=None),
    switch("outofplace", "an _ex heeds D's own type and layout"),
    Flag(integer("flags", "4 multiplies f16 as bf16 on gfx90a"), default=0),
    Flag(integer("math_mode", "1 allows TF32, which is not used here", most=1), default=0),
    Flag(integer("verify", "1 compares the result with numpy", most=1), "v", 0),
    Flag(integer("test", "the same", most=1), "t", 0),
    *moot(blas.OWN_KERNELS, algo="", api="", workspace_size=""),
    *moot(blas.OWN_KERNELS, 0, fortran="", atomics_allowed="", atomics_not_allowed=""),
    *moot(blas.WARM_CACHES, flush_batch_count="", flush_memory_size=""),
    *moot("one device runs it", parallel_devices=""),
    *moot(blas.OWN_OUTPUT, 0, log_datatype="z"),
    *moot("it is not for a GEMM", kl="", ku="", incx="", incy="", stride_x="", stride_y="", side="", uplo="", diag=""),
]


def jobs(flags: Values) -> list[Job]:
    function, is_ex = flags["function"], "_ex" in flags["function"]
    if flags["flags"] & _STOCHASTIC:
        raise UsageError(f"flags is {flags['flags']}, but results are rounded to nearest here. Subtract {_STOCHASTIC}.")
    a, b, c, d = (flags[f"{x}_type"] or flags["precision"] for x in "abcd")
    if not is_ex:
        b = c = d = a
    elif flags["d_type"] not in (None, c) and not flags["outofplace"]:
        raise UsageError(f"d_type is {d} and c_type {c}, but D takes C's place. Add --outofplace.")
    unstated = "f16" if (flags["precision"] if is_ex else a) == "f16" else None
    sums = None if function.endswith("3") else (is_ex and flags["compute_type"]) or unstated
    blas.check_sums((a, b), "xf32" if flags["math_mode"] and a == "f32" else sums)

    count = flags["batch_count"] if "batched" in function else 1
    if count != flags["batch_count"]:
        warnings.warn(f"as in rocblas-bench, {function} has a batch_count of 1.", stacklevel=1)
    if function.startswith("gemm_batched"):
        warnings.warn("a batch has strides here, and no array of pointers.", stacklevel=1)
    (m, n, k), leading = (flags[f"size{x}"] for x in "mnk"), [flags[f"ld{x}"] for x in "abcd"]
    gemm = blas.gemm(m, n, k, count, (flags["transposeA"], flags["transposeB"]), leading)
    for name in "abcd" if "strided" in function else "":
        matrix = getattr(gemm, name)
        least = 0 if name in "ab" or flags["any_stride"] else matrix.stride
        gemm = replace(gemm, **{name: replace(matrix, stride=max(flags[f"stride_{name}"], least))})
    if not (is_ex and flags["outofplace"]):
        if is_ex and flags["ldd"] not in (_SIDE, flags["ldc"], gemm.c.leading):
            warnings.warn("as in rocblas-bench, --ldd counts only with --outofplace.", stacklevel=1)
        gemm, d = replace(gemm, d=gemm.c), c
    values = blas.how_to_run(flags) | {
        "dtype": Types(a, b, d, flags["composite_compute_type"] if function.endswith("3") else None),
        "verify": flags["verify"] or flags["test"],
        "bf16_on_gfx90a": is_ex and bool(flags["flags"] & _AS_BF16),
    }
    return [blas.job([gemm], Epilogue(flags["alpha"], flags["beta"], c_type=c), values)]
