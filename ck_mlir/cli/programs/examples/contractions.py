"""CK's examples of products whose M, N, K or batch has several axes."""

from __future__ import annotations

from dataclasses import replace

from ck_mlir.cli.problems import contractions, inits
from ck_mlir.cli.problems.gemms import RCR, SCALES
from ck_mlir.cli.programs.examples.example import Binaries, Example, named, typed, types
from ck_mlir.cli.programs.examples.gemms import UNSCALED

_CONTRACTION = {"M": (30, 128), "N": (32, 64), "K": (32, 64), "layout": RCR, "dtype": types("fp32")}
_SPREAD_OUT = {f"Strides{name}": (524288, 4096, 128, 1) for name in "ABDE"}
_COMPUTED_IN = ("fp32", "bf16"), ("fp32", "fp16"), ("fp64", "fp32"), ("fp16", "fp32"), ("bf16", "fp32")


def _in_each_type(stem: str) -> Binaries:
    mixed = {f"{stem}_{stored}_compute_{to}": {"dtype": types(stored, to)} for stored, to in _COMPUTED_IN}
    return typed(stem + "_{}", "fp32 fp64") | mixed


EXAMPLES = {
    "batched_gemm_e_permute": Example(
        "a batched GEMM, stored as [G0, M, G1, N]",
        contractions.e_permute,
        [contractions.PERMUTE_SIZES],
        {"G0": 16, "G1": 8, "M": 256, "N": 128, "K": 64},
        named("example_batched_gemm_e_permute_xdl_fp16"),
    ),
    "contraction_bilinear": Example(
        "E = alpha * A B + beta * D, with two axes each for M, N and K",
        replace(contractions.BILINEAR, counts_d=True),
        [contractions.SIZES + contractions.STRIDES + SCALES],
        _CONTRACTION | _SPREAD_OUT | UNSCALED,
        _in_each_type("example_contraction_bilinear_xdl"),
        inits.CENTRED_D,
    ),
    "contraction_scale": Example(
        "E = alpha * A B, with two axes each for M, N and K",
        contractions.SCALE,
        [(*contractions.SIZES, *(x for x in contractions.STRIDES if x.name != "StridesD"), SCALES[0])],
        _CONTRACTION | _SPREAD_OUT | {"alpha": 1.0},
        _in_each_type("example_contraction_scale_xdl"),
    ),
}
