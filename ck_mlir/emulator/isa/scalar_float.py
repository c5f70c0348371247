"""Floating point in the scalar ALU of gfx1150 and later, which computes what the vector ALU does."""

import numpy as np

from ck_mlir.emulator.isa import convert, floating, scalar  # noqa: F401 (the first two fill OPS)
from ck_mlir.emulator.isa.compare import FLOAT_RELATIONS
from ck_mlir.emulator.isa.float_mode import evaluator
from ck_mlir.emulator.isa.numerics import elements
from ck_mlir.emulator.isa.operands import reader
from ck_mlir.emulator.isa.registry import Run, instruction
from ck_mlir.emulator.isa.valu import OPS
from ck_mlir.emulator.syntax import Statement

_ARITHMETIC = ("add", "sub", "mul", "fmac", "min", "max", "minimum", "maximum", "ceil", "floor", "trunc", "rndne")
_CONVERSIONS = ("f32_i32", "f32_u32", "i32_f32", "u32_f32", "f16_f32", "f32_f16", "pkrtz_f16_f32")

for _name in (
    *(f"{name}_{type_name}" for name in _ARITHMETIC for type_name in ("f16", "f32")),
    *(f"cvt_{types}" for types in _CONVERSIONS),
    "fmaak_f32",
    "fmamk_f32",
):
    scalar.define(_name, OPS[_name].signature, OPS[_name].function)  # type: ignore[arg-type]
scalar.define("cvt_hi_f32_f16", "b32 -> f32", lambda x: elements(x, np.float16)[..., 1])


@instruction(f"s_cmp_({'|'.join(FLOAT_RELATIONS)})_(f16|f32)")
def _compare(statement: Statement, relation: str, type_name: str) -> Run:
    holds = evaluator(statement, FLOAT_RELATIONS[relation], [reader(x, type_name) for x in statement.operands], "mask")
    return lambda waves: waves.set_scc(holds(waves))
