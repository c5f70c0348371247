"""The matrix cores: every MFMA that computes one 16x16 or 32x32 block.

The layouts are those of AMD's CDNA instruction set guides. With S the block's side, the 64 lanes
form G = 64 / S groups of S:

- Lane `g * S + i` holds the g-th run of K / G elements of A's row i, and of B's column i.
- Element r of lane `g * S + j` holds D[4 * G * (r // 4) + 4 * g + r % 4][j]; in f64, D[G * r + g][j].

The sum is taken in f64 and rounded once. AMD does not document the hardware's order of summation.
"""

from collections.abc import Callable

import numpy as np

from ck_mlir.emulator.chips import Chip
from ck_mlir.emulator.faults import Unsupported
from ck_mlir.emulator.isa.matrix import accumulator_reader, element_type, widener, write_accumulator
from ck_mlir.emulator.isa.numerics import Array, flush_subnormals
from ck_mlir.emulator.isa.operands import UNSIGNED, registers
from ck_mlir.emulator.isa.registry import Run, instruction
from ck_mlir.emulator.syntax import Operand, Statement
from ck_mlir.emulator.waves import Waves

_LANES = 64
_F8F6F4_FORMATS = {0: "fp8", 1: "bf8"}  # The values of `cbsz` for A and `blgp` for B; the rest are narrower.


def _matrix_reader(
    operand: Operand, name: str, chip: Chip, side: int, depth: int, rows: Array
) -> Callable[[Waves], Array]:
    """Reads A, or B transposed, as [waves, side, depth] with its rows in the given order."""
    size, widen = element_type(name, chip).itemsize, widener(name, chip)
    if not operand.file or operand.count * 4 * _LANES != side * depth * size:
        raise Unsupported("shape, as it has several blocks")
    # Which dword of a wave's [registers, lanes] goes to each [row, k] of dwords.
    group, register = np.divmod(np.arange(operand.count * _LANES // side), operand.count)
    order = register * _LANES + group * side + rows[:, None]

    def read(waves: Waves) -> Array:
        dwords = registers(waves, operand).transpose(1, 0, 2).reshape(waves.count, -1)
        return widen(dwords.take(order, axis=1).view(UNSIGNED[size]))

    return read


def _result_rows(side: int, result: str) -> Array:
    """The rows of D in the order in which its registers hold them: by element, then lane group."""
    groups = _LANES // side
    element, group = np.divmod(np.arange(side), groups)
    return groups * element + group if result == "f64" else 4 * groups * (element // 4) + 4 * group + element % 4


@instruction(r"v_mfma_(f32|i32|f64)_(16|32)x\2x(\d+)_?(x?f32|b?f16|f64|i8|fp8|bf8|f8f6f4)(?:_1k|_(fp8|bf8))?")
def _mfma(statement: Statement, result: str, side_text: str, depth: str, a_type: str, b_type: str | None) -> Run:
    d, a, b, c = statement.operands
    side, chip = int(side_text), statement.chip
    if a_type == "f8f6f4":
        formats = statement.integer("cbsz"), statement.integer("blgp")
        if not set(formats) <= set(_F8F6F4_FORMATS):
            raise Unsupported("format, as it is narrower than 8 bits")
        a_type, b_type = (_F8F6F4_FORMATS[code] for code in formats)
    # Ordering A's rows as D's registers hold them makes the product come out in register order.
    read_a = _matrix_reader(a, a_type, chip, side, int(depth), _result_rows(side, result))
    read_b = _matrix_reader(b, b_type or a_type, chip, side, int(depth), np.arange(side))
    read_c = accumulator_reader(c, result)
    flushes = a_type in chip.mfma_flushes

    def run(waves: Waves) -> None:
        product = read_a(waves) @ read_b(waves).transpose(0, 2, 1)
        total = product.reshape(waves.count, -1, _LANES).transpose(1, 0, 2)
        addend = read_c(waves)
        total += flush_subnormals(addend) if flushes else addend
        write_accumulator(waves, d, flush_subnormals(total.astype(np.float32)) if flushes else total, result)

    return run
