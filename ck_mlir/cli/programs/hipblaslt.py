"""hipblaslt-bench's flags and defaults, and the problem that they state."""

from __future__ import annotations

import math
from dataclasses import replace

from ck_mlir.cli.parsing.flags import Flag, fixed, moot, named
from ck_mlir.cli.parsing.options import UsageError
from ck_mlir.cli.parsing.positionals import Field, Values, choice, integer
from ck_mlir.cli.problems.blas import ACTIVATIONS, Epilogue, Gemm
from ck_mlir.cli.problems.problem import Types
from ck_mlir.cli.programs import blas
from ck_mlir.cli.programs.job import Job

_SCALES = {"0": None, "1": "scalar", "s": "scalar", "2": "vector", "v": "vector", "3": "mx"}  # letters in older logs
# The type of the sums, and what the inputs are rounded to.
_COMPUTE_TYPES = {
    **dict.fromkeys(("f32_r", "s"), ("f32", None)),
    **dict.fromkeys(("xf32_r", "x"), ("xf32", None)),
    **dict.fromkeys(("f64_r", "d"), ("f64", None)),
    **dict.fromkeys(("i32_r", "i"), ("int32", None)),
    "f32_f16_r": ("f32", "f16"),
    "f32_bf16_r": ("f32", "bf16"),
}
_ADAPTIVE = (
    *("warmup_time", "sample_time", "measure_time", "max_measure_time", "min_iters", "max_iters", "noise_threshold"),
    *("stability_threshold", "stability_window", "stability_interval"),
)


def _switch(name: str, help: str, letter: str = "") -> Flag:
    return Flag(integer(name, help, most=1), letter, 0, words="?")


def _per_group(name: str, help: str, letter: str = "", default: int = 0, least: int = 0) -> Flag:
    return Flag(integer(name, help, least, most=2**63 - 1), letter, (default,), repeats=True)


def _limit(name: str, default: float) -> Flag:
    def read(word: str) -> float:
        try:
            if not math.isnan(float(word)):
                return float(word)
        except ValueError:
            pass
        raise ValueError("a number, or inf")

    return Flag(Field(name, "a limit of the clamp", read), default=default)


FLAGS = [
    *(_per_group(f"size{x}", f"{x.upper()} (default 128); once for each group", x, 128) for x in "mnk"),
    *(_per_group(f"ld{x}", f"the step between the columns of {x.upper()}", least=-1) for x in "abcd"),
    *(_per_group(f"stride_{x}", f"the step between the matrices of {x.upper()}", least=-1) for x in "abcd"),
    blas.transpose("transA"),
    blas.transpose("transB"),
    *blas.common_flags("f16"),
    Flag(choice("function", ("matmul",)), "f", "matmul"),
    Flag(named("compute_type", _COMPUTE_TYPES, "by default that of the inputs' sums"), default=(None, None)),
    *(Flag(blas.element(f"compute_input_type{x}", f"what {x} is rounded to"), default=None) for x in "AB"),
    *(Flag(named(f"scale{x}", _SCALES, "1 a scalar, 2 a vector, 3 MX blocks"), default=None, words="?") for x in "AB"),
    *(_switch(f"scale{x}", f"scales {x} by a scalar") for x in "CD"),
    _switch("scaleAlpha_vector", "scales each row of the product"),
    _switch("bias_vector", "adds a bias to each row"),
    Flag(named("bias_type", blas.TYPES | {"default": None}), default=None),
    Flag(choice("bias_source", ("a", "b", "d")), default="d"),
    Flag(integer("bias_stride", "the step between the biases of a batch; 0 shares one"), default=0),
    Flag(
        Field("activation_type", ", ".join(ACTIVATIONS), lambda x: choice("", list(ACTIVATIONS)).read(x.lower())),
        "",
        "none",
    ),
    _limit("activation_arg1", 0.0),
    _limit("activation_arg2", math.inf),
    _switch("c_equal_d", "D has C's layout"),
    _switch("grouped_gemm", "GEMMs of several sizes in one launch"),
    _switch("verify", "compares the result with numpy", "v"),
    _switch("ulp", "the same"),
    Flag(integer("splitk", "the pieces of K; 0 leaves that open", most=255), default=0),
    *(fixed(name, "", 0, "a GEMM has no second result here", "?") for name in ("use_e", "amaxD", "gradient")),
    *(fixed(f"amaxScale{x}", "", 0, "scales are inputs here", "?") for x in "AB"),
    *(fixed(f"swizzle{x}", "", 0, "hipBLASLt's own weight layout is not read here", "?") for x in "AB"),
    *(fixed(name, "", 0, "a kernel has the whole chip here") for name in ("sm_count_target", "cotenant-cus")),
    fixed("batch_mode", "", 0, "a batch has strides here, and no array of pointers"),
    fixed("int4_encoding", "", "signed", "hipBLASLt's int4 is not read here"),
    *moot("there is no matrix E", lde="", stride_e="", aux_type=""),
    *moot("scales have the type of the sums, or f32", scale_type=""),
    *moot(blas.OWN_KERNELS, api_method="", algo_method="", requested_solution="", skip_slow_solution_ratio="", wgm=""),
    *moot(blas.OWN_KERNELS, streamk_tile_scheduling="", hybrid_assignment_policy="", uniform_summation_order=""),
    *moot(blas.OWN_KERNELS, "?", use_user_args=""),
    *moot(blas.WARM_CACHES, "?", rotating="", flush=""),
    *moot(blas.OWN_OUTPUT, "?", print_kernel_info="", dump_matrix=""),
    *moot("-i and -j set the timing", "?", use_gpu_timer="", adaptive="", **{f"adaptive_{x}": "" for x in _ADAPTIVE}),
]


def jobs(flags: Values) -> list[Job]:
    a, b, c, d = (flags[f"{x}_type"] or flags["precision"] for x in "abcd")
    sums, rounded = flags["compute_type"]
    compute = flags["compute_input_typeA"] or rounded or a, flags["compute_input_typeB"] or rounded or b
    blas.check_sums(compute, sums)
    if flags["bias_vector"] and flags["bias_source"] != "d":
        raise UsageError(f"bias_source is {flags['bias_source']}, which is for a gradient. Use d, or no bias.")
    epilogue = Epilogue(
        flags["alpha"],
        flags["beta"],
        scale_a=flags["scaleA"],
        scale_b=flags["scaleB"],
        scale_c="scalar" if flags["scaleC"] else None,
        scale_d="scalar" if flags["scaleD"] else None,
        has_alpha_vector=bool(flags["scaleAlpha_vector"]),
        c_type=c if flags["beta"] else None,
        bias_type=(flags["bias_type"] or _usual_bias(a, b, d)) if flags["bias_vector"] else None,
        bias_stride=flags["bias_stride"],
        activation=flags["activation_type"],
        limits=(flags["activation_arg1"], flags["activation_arg2"]),
    )
    count = max(len(flags[x.field.name]) for x in FLAGS if x.repeats) if flags["grouped_gemm"] else 1
    values = blas.how_to_run(flags) | {
        "dtype": Types(a, b, d, None if compute == (a, b) else compute),
        "verify": flags["verify"] or flags["ulp"],
        "is_grouped": bool(flags["grouped_gemm"]),
        "split_k": flags["splitk"],
    }
    return [blas.job([_gemm(flags, group, count) for group in range(count)], epilogue, values)]


def _usual_bias(a: str, b: str, d: str) -> str:
    if a == "int8":
        return "int32"
    if "f8" in a and "f8" in b:
        return "bf16" if d in ("f32", "bf16") else "f16"
    return d


def _gemm(flags: Values, group: int, groups: int) -> Gemm:
    def own(name: str) -> int:
        """A flag that is given too few times for the groups has its last value in all."""
        return flags[name][group if len(flags[name]) >= groups else -1]

    sizes, leading = [own(f"size{x}") for x in "mnk"], [own(f"ld{x}") for x in "abcd"]
    m, n, k = sizes
    gemm = blas.gemm(m, n, k, flags["batch_count"], (flags["transA"], flags["transB"]), leading)
    strided = {}
    for name in "abcd" if gemm.count > 1 else "":
        matrix = getattr(gemm, name)
        strided[name] = replace(matrix, stride=max(own(f"stride_{name}"), 0 if flags["any_stride"] else matrix.stride))
    gemm = replace(gemm, **strided)
    return replace(gemm, d=gemm.c) if flags["c_equal_d"] else gemm
