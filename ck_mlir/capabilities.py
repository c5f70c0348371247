"""Which op runs in which type on which chip. The library, the tests and docs/support.md all go by this."""

from __future__ import annotations

from ck_mlir import dtypes
from ck_mlir.dtypes import DType, bf16, f16, f32, f64
from ck_mlir.targets import Mma, Target

_FACTORS = tuple(dtype for dtype in dtypes.CK_TYPES if dtype is not dtypes.i32)
INPUT_TYPES = {"gemm": _FACTORS, "conv": _FACTORS, "attention": (f16, bf16), "permute": dtypes.CK_TYPES}

_WIDER = (bf16, f16, f32, f64)  # bf16 holds every fp8 value as a normal number, which no MFMA flushes

COPIES, THROUGH_IREE, REFUSED = "yes", "iree", "no"


def matrix_instructions(target: Target, a: DType, b: DType) -> list[Mma]:
    """Those for these very types or, if the chip has none, for the first type that holds both exactly."""
    accumulator = dtypes.accumulator_for(a, b)
    wider = [(t, t) for t in _WIDER if t.holds(a) and t.holds(b) and accumulator.holds(t)]
    for types in ((a, b), *wider):
        if found := [mma for mma in target.mmas if (mma.a, mma.b) == types]:
            return found
    return []


def how(op: str, dtype: DType, target: Target) -> DType | str:
    """The type in which `tiled` multiplies inputs of `dtype`, or else what becomes of the op."""
    if dtype not in INPUT_TYPES[op]:
        return REFUSED
    if target.family == "cpu":
        return THROUGH_IREE
    if op == "permute":
        return COPIES
    if dtype is dtypes.fp8_ocp and dtypes.fp8_fnuz in target.fp8:
        return dtypes.fp8_fnuz  # which holds half of each of its values
    if found := matrix_instructions(target, dtype, dtype):
        return found[0].a
    return THROUGH_IREE
