"""What MFMA and WMMA share: element types, and accumulators."""

import functools
from collections.abc import Callable

import ml_dtypes
import numpy as np

from ck_mlir.emulator.chips import Chip
from ck_mlir.emulator.isa.numerics import Array, flush_subnormals
from ck_mlir.emulator.isa.operands import TYPES, UNSIGNED, Reader, reader, registers
from ck_mlir.emulator.syntax import Operand
from ck_mlir.emulator.waves import Waves

_SMALLEST_NORMAL = {"f16": 2.0**-14, "bf16": 2.0**-126}
_BYTES = {"i8": np.dtype(np.int8), "u8": np.dtype(np.uint8), "fp4": np.dtype(ml_dtypes.float4_e2m1fn)}


def element_type(name: str, chip: Chip) -> np.dtype:
    if name in chip.float8:
        return np.dtype(chip.float8[name])
    return _BYTES[name] if name in _BYTES else TYPES[name.removeprefix("x")]


@functools.cache
def widener(name: str, chip: Chip) -> Callable[[Array], Array]:
    """Turns elements, given as unsigned integers, into f64."""
    dtype = element_type(name, chip)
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


def accumulator_reader(operand: Operand, type_name: str) -> Reader:
    """Reads [elements, waves, lanes], or a constant."""

    def read(waves: Waves) -> Array:
        dwords = registers(waves, operand)
        if type_name == "f64":
            return (dwords[1::2].astype(np.uint64) << 32 | dwords[::2]).view(np.float64)
        return dwords.view(TYPES[type_name])

    return read if operand.file else reader(operand, type_name)


def write_accumulator(waves: Waves, operand: Operand, total: Array, type_name: str) -> None:
    """A matrix instruction writes every lane, whatever EXEC says."""
    dwords, where = registers(waves, operand), waves.active_mask
    if type_name == "f64":
        np.copyto(dwords[::2], total.view(np.uint64), "unsafe", where)
        np.copyto(dwords[1::2], total.view(np.uint64) >> 32, "unsafe", where)
    elif type_name == "i32":
        np.copyto(dwords, total.astype(np.int64), "unsafe", where)
    else:
        np.copyto(dwords.view(np.float32), total, "unsafe", where)
