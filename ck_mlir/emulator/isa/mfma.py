"""The matrix cores: every MFMA that computes one 16x16 or 32x32 block.

The layouts are those of AMD's CDNA instruction set guides. With S the block's side, the 64 lanes
form G = 64 / S groups of S:

- Lane `g * S + i` holds the g-th run of K / G elements of A's row i, and of B's column i.
- Element r of lane `g * S + j` holds D[4 * G * (r // 4) + 4 * g + r % 4][j]; in f64, D[G * r + g][j].

The sum is taken in f64 and rounded once. AMD does not document the hardware's order of summation.
"""

import functools
from collections.abc import Callable

import numpy as np

from ck_mlir.emulator.chips import Chip
from ck_mlir.emulator.faults import Unsupported
from ck_mlir.emulator.isa.numerics import Array, flush_subnormals
from ck_mlir.emulator.isa.operands import TYPES, UNSIGNED, reader, registers
from ck_mlir.emulator.isa.registry import Run, instruction
from ck_mlir.emulator.syntax import Operand, Statement
from ck_mlir.emulator.waves import LANES, Waves

_SMALLEST_NORMAL = {"f16": 2.0**-14, "bf16": 2.0**-126}
_F8F6F4_FORMATS = {0: "fp8", 1: "bf8"}  # The values of `cbsz` for A and `blgp` for B; the rest are narrower.


def _element_type(name: str, chip: Chip) -> np.dtype:
    if name in chip.float8:
        return np.dtype(chip.float8[name])
    return np.dtype(np.int8) if name == "i8" else TYPES[name.removeprefix("x")]


@functools.cache
def _widener(name: str, chip: Chip) -> Callable[[Array], Array]:
    """Turns elements, given as unsigned integers, into f64."""
    dtype = _element_type(name, chip)
    if name == "xf32":  # Only the top ten bits of the mantissa count.
        return lambda bits: (bits & 0xFFFFE000).view(dtype).astype(np.float64)
    if dtype.itemsize > 2:
        return lambda bits: bits.view(dtype).astype(np.float64)
    # A table is several times faster than numpy's conversion of narrow floats.
    with np.errstate(invalid="ignore"):
        table = np.arange(256**dtype.itemsize, dtype=UNSIGNED[dtype.itemsize]).view(dtype).astype(np.float64)
    if name in chip.mfma_flushes:
        table = flush_subnormals(table, _SMALLEST_NORMAL[name])
    return lambda bits: table.take(bits, mode="clip")


def _matrix_reader(
    operand: Operand, name: str, chip: Chip, side: int, depth: int, rows: Array
) -> Callable[[Waves], Array]:
    """Reads A, or B transposed, as [waves, side, depth] with its rows in the given order."""
    size, widen = _element_type(name, chip).itemsize, _widener(name, chip)
    if not operand.file or operand.count * 4 * LANES != side * depth * size:
        raise Unsupported("shape, as it has several blocks")
    # Which dword of a wave's [registers, lanes] goes to each [row, k] of dwords.
    group, register = np.divmod(np.arange(operand.count * LANES // side), operand.count)
    order = register * LANES + group * side + rows[:, None]

    def read(waves: Waves) -> Array:
        dwords = registers(waves, operand).transpose(1, 0, 2).reshape(waves.count, -1)
        return widen(dwords.take(order, axis=1).view(UNSIGNED[size]))

    return read


def _result_rows(side: int, result: str) -> Array:
    """The rows of D in the order in which its registers hold them: by element, then lane group."""
    groups = LANES // side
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
    read_c = functools.partial(_accumulator, operand=c, type_name=result) if c.file else reader(c, result)
    flushes = a_type in chip.mfma_flushes

    def run(waves: Waves) -> None:
        product = read_a(waves) @ read_b(waves).transpose(0, 2, 1)
        total = product.reshape(waves.count, -1, LANES).transpose(1, 0, 2)
        addend = read_c(waves)
        total += flush_subnormals(addend) if flushes else addend
        _write_accumulator(waves, d, flush_subnormals(total.astype(np.float32)) if flushes else total, result)

    return run


def _accumulator(waves: Waves, operand: Operand, type_name: str) -> Array:
    """[elements, waves, lanes]."""
    dwords = registers(waves, operand)
    if type_name == "f64":
        return (dwords[1::2].astype(np.uint64) << 32 | dwords[::2]).view(np.float64)
    return dwords.view(TYPES[type_name])


def _write_accumulator(waves: Waves, operand: Operand, total: Array, type_name: str) -> None:
    """An MFMA writes every lane, whatever EXEC says."""
    dwords, where = registers(waves, operand), waves.active_mask
    if type_name == "f64":
        np.copyto(dwords[::2], total.view(np.uint64), "unsafe", where)
        np.copyto(dwords[1::2], total.view(np.uint64) >> 32, "unsafe", where)
    elif type_name == "i32":
        np.copyto(dwords, total.astype(np.int64), "unsafe", where)
    else:
        np.copyto(dwords.view(np.float32), total, "unsafe", where)
