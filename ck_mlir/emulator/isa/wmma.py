"""RDNA's matrix instructions: D = A B + C on 16x16x16, in wave32, with 32-bit sums.

The layouts are those of AMD's matrix instruction calculator. With h = 0 or 1 for the half-wave, lane
`16 * h + i` holds row i of A, column i of B, and part of column i of C and D:

|         | Element e of A and B                                   | Register r of C and D |
|---------|--------------------------------------------------------|-----------------------|
| gfx11   | k = e, the same in both halves                         | row 2 r + h           |
| gfx12   | k = 8 h + e; in 16 bits, k = 8 (e // 4) + 4 h + e % 4  | row 8 h + r           |

A and B order k alike, so that order does not show in D. The sum is taken in f64 and rounded once.
"""

import numpy as np

from ck_mlir.emulator.chips import Chip
from ck_mlir.emulator.faults import Fault, Unsupported, first_lane
from ck_mlir.emulator.isa.matrix import accumulator_reader, element_type, widener, write_accumulator
from ck_mlir.emulator.isa.numerics import Array, saturate
from ck_mlir.emulator.isa.operands import UNSIGNED, Reader, registers
from ck_mlir.emulator.isa.registry import Run, instruction
from ck_mlir.emulator.syntax import Operand, Statement
from ck_mlir.emulator.waves import Waves

_SIDE = 16
_REGISTER, _HALF = np.divmod(np.arange(_SIDE), 2)
# By `Chip.wmma_copies`: the rows of D in the order in which its registers hold them.
_RESULT_ROWS = {2: 2 * _REGISTER + _HALF, 1: 8 * _HALF + _REGISTER}


def _matrix_reader(operand: Operand, type_name: str, chip: Chip, name: str) -> Reader:
    """Reads A, or B transposed, as [waves, 16, k]."""
    unsigned, widen = UNSIGNED[element_type(type_name, chip).itemsize], widener(type_name, chip)

    def read(waves: Waves) -> Array:
        halves = registers(waves, operand).reshape(operand.count, waves.count, 2, _SIDE)
        if chip.wmma_copies == 2:
            if (differs := (halves[:, :, 0] != halves[:, :, 1]).any(axis=0) & waves.active).any():
                wave, lane = first_lane(differs)
                raise Fault(f"lanes {lane} and {lane + _SIDE} must hold the same elements of {name}", wave)
            halves = halves[:, :, :1]
        dwords = np.ascontiguousarray(halves.transpose(1, 3, 2, 0)).reshape(waves.count, _SIDE, -1)
        return widen(dwords.view(unsigned))

    return read


@instruction("v_wmma_(f32|i32)_16x16x16_(b?f16|iu8|fp8|bf8)(?:_(fp8|bf8))?")
def _wmma(statement: Statement, result: str, a_type: str, b_type: str | None) -> Run:
    d, a, b, c = statement.operands
    chip, clamps = statement.chip, False
    if a_type == "iu8":  # Here `neg_lo` says which operands are signed.
        *signed, negates_c = statement.per_operand("neg_lo")[:3]
        if negates_c:
            raise Unsupported("modifier neg_lo")
        a_type, b_type = ("i8" if sign else "u8" for sign in signed)
        clamps = statement.flag("clamp")
    read_a, read_b = _matrix_reader(a, a_type, chip, "A"), _matrix_reader(b, b_type or a_type, chip, "B")
    read_c, rows = accumulator_reader(c, result), _RESULT_ROWS[chip.wmma_copies]

    def run(waves: Waves) -> None:
        product = read_a(waves)[:, rows] @ read_b(waves).transpose(0, 2, 1)
        total = product.reshape(waves.count, -1, waves.size).transpose(1, 0, 2) + read_c(waves)
        write_accumulator(waves, d, saturate(total, np.int32) if clamps else total, result)

    return run
