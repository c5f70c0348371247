"""The matrix cores: every MFMA that computes one 16x16 or 32x32 block.

The layouts are those of AMD's CDNA instruction set guides. With S the block's side, the 64 lanes
form G = 64 / S groups of S:

- Lane `g * S + i` holds the g-th run of K / G elements of A's row i, and of B's column i.
- Element r of lane `g * S + j` holds D[4 * G * (r // 4) + 4 * g + r % 4][j]; in f64, D[G * r + g][j].

gfx950's f8f6f4 instructions follow the first rule for fp4, lowest nibble first. Their 8-bit formats follow it for each
half of K in turn. A lane's scale is for the g-th 32 of K, so in those formats it is not that of the lane's elements.

The sum is taken in f64 and rounded once. AMD does not document the hardware's order of summation.
"""

import numpy as np

from ck_mlir.emulator.chips import Chip
from ck_mlir.emulator.faults import Unsupported
from ck_mlir.emulator.isa.matrix import accumulator_reader, element_type, widener, write_accumulator
from ck_mlir.emulator.isa.numerics import Array, flush_subnormals, from_e8m0, nibbles
from ck_mlir.emulator.isa.operands import UNSIGNED, Reader, registers
from ck_mlir.emulator.isa.registry import Run, instruction
from ck_mlir.emulator.syntax import Operand, Statement
from ck_mlir.emulator.waves import Waves

_LANES = 64
_F8F6F4_FORMATS = {0: "fp8", 1: "bf8", 4: "fp4"}  # The values of `cbsz` for A and `blgp` for B. The others have 6 bits.
_SCALED_RUN = 32


def _matrix_reader(operand: Operand, name: str, chip: Chip, depth: int, rows: Array, halves: int = 1) -> Reader:
    """Reads A, or B transposed, as [waves, side, depth] with its rows in the given order."""
    side, size, widen = len(rows), element_type(name, chip).itemsize, widener(name, chip)
    if not operand.file or operand.count * 32 * _LANES != side * depth * (4 if name == "fp4" else 8 * size):
        raise Unsupported("shape, as it has several blocks")
    # Which dword of a wave's [registers, lanes] goes to each [row, k] of dwords.
    run = operand.count // halves
    half, group, register = np.indices((halves, _LANES // side, run)).reshape(3, -1)
    order = (half * run + register) * _LANES + group * side + rows[:, None]

    def read(waves: Waves) -> Array:
        dwords = registers(waves, operand).transpose(1, 0, 2).reshape(waves.count, -1)
        codes = dwords.take(order, axis=1).view(UNSIGNED[size])
        return widen(nibbles(codes) if name == "fp4" else codes)

    return read


def _scaled(read: Reader, scales: Operand, byte: int, rows: Array) -> Reader:
    if scales.file != "v":
        raise Unsupported("scale that is not in a vector register")

    def read_scaled(waves: Waves) -> Array:
        by_group = from_e8m0(registers(waves, scales)[0] >> 8 * byte & 0xFF).reshape(waves.count, -1, len(rows))
        return read(waves) * by_group.transpose(0, 2, 1)[:, rows].repeat(_SCALED_RUN, axis=2)

    return read_scaled


def _result_rows(side: int, result: str) -> Array:
    """The rows of D in the order in which its registers hold them: by element, then lane group."""
    groups = _LANES // side
    element, group = np.divmod(np.arange(side), groups)
    return groups * element + group if result == "f64" else 4 * groups * (element // 4) + 4 * group + element % 4


def _product(statement: Statement, read_a: Reader, read_b: Reader, result: str, flushes: bool = False) -> Run:
    """Ordering A's rows as D's registers hold them makes the product come out in register order."""
    d, read_c = statement.operands[0], accumulator_reader(statement.operands[3], result)

    def run(waves: Waves) -> None:
        product = read_a(waves) @ read_b(waves).transpose(0, 2, 1)
        total = product.reshape(waves.count, -1, _LANES).transpose(1, 0, 2)
        addend = read_c(waves)
        total += flush_subnormals(addend) if flushes else addend
        write_accumulator(waves, d, flush_subnormals(total.astype(np.float32)) if flushes else total, result)

    return run


@instruction(r"v_mfma_(f32|i32|f64)_(16|32)x\2x(\d+)_?(x?f32|b?f16|f64|i8|fp8|bf8)(?:_1k|_(fp8|bf8))?")
def _mfma(statement: Statement, result: str, side: str, depth: str, a_type: str, b_type: str | None) -> Run:
    (_, a, b, _), chip = statement.operands, statement.chip
    read_a = _matrix_reader(a, a_type, chip, int(depth), _result_rows(int(side), result))
    read_b = _matrix_reader(b, b_type or a_type, chip, int(depth), np.arange(int(side)))
    return _product(statement, read_a, read_b, result, a_type in chip.mfma_flushes)


@instruction(r"v_mfma_(scale_)?f32_(16|32)x\2x(\d+)_f8f6f4")
def _f8f6f4(statement: Statement, scaled: str | None, side: str, depth: str) -> Run:
    """`op_sel` and `op_sel_hi` are the low and the high bit of the number of each scale's byte."""
    low, high = (statement.per_operand(name) if scaled else [] for name in ("op_sel", "op_sel_hi"))
    readers = []
    for i, (field, rows) in enumerate((("cbsz", _result_rows(int(side), "f32")), ("blgp", np.arange(int(side))))):
        if (name := _F8F6F4_FORMATS.get(statement.integer(field))) is None:
            raise Unsupported("format, as it has 6 bits")
        halves = 1 if name == "fp4" else 2
        read = _matrix_reader(statement.operands[1 + i], name, statement.chip, int(depth), rows, halves)
        readers.append(_scaled(read, statement.operands[4 + i], low[i] + 2 * high[i], rows) if scaled else read)
    return _product(statement, readers[0], readers[1], "f32")
