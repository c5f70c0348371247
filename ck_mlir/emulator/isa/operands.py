"""Builds the functions that read and write an instruction's operands."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from ck_mlir.emulator.syntax import EXEC, Operand
from ck_mlir.emulator.waves import Mask, Waves, pack_lanes, unpack_lanes

Reader = Callable[[Waves], np.ndarray]
Writer = Callable[[Waves, np.ndarray], None]

# Keyed by the suffixes of AMD's opcodes.
TYPES: dict[str, np.dtype] = {
    **{f"{kind}{bits}": np.dtype(f"{kind}{bits // 8}") for kind in "iuf" for bits in (16, 32, 64)},
    **{f"b{bits}": np.dtype(f"u{bits // 8}") for bits in (16, 32, 64)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "pk_f16": np.dtype(np.uint32),
    "pk_bf16": np.dtype(np.uint32),
}
UNSIGNED: dict[int, np.dtype] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def bits_of(value: np.ndarray) -> np.ndarray:
    return value.view(UNSIGNED[value.itemsize])


def registers(waves: Waves, operand: Operand) -> np.ndarray:
    """A [count, waves, lanes] view of an operand's registers."""
    return waves.files[operand.file][operand.index : operand.index + operand.count]


def bits_reader(operand: Operand, type_name: str = "b32") -> Reader:
    """An operand's 32 or 64 bits. The type matters only to how a constant is encoded."""
    file, index = operand.file, operand.index
    if not file:
        constant = _constant_bits(operand.value, type_name)
        return lambda waves: constant
    if (half := operand.half) is not None:
        return lambda waves: waves.files[file][index] >> 16 * half & 0xFFFF
    if operand.count == 1:
        return lambda waves: waves.files[file][index]
    return lambda waves: waves.files[file][index + 1].astype(np.uint64) << 32 | waves.files[file][index]


def _constant_bits(value: int | float, type_name: str) -> np.ndarray:
    wide = TYPES[type_name].itemsize == 8
    if isinstance(value, float):
        if wide and value == 0.15915494309189532:  # LLVM prints 1/(2 pi) with its last digit off.
            value = 0.5 / np.pi
        narrow = type_name.removeprefix("pk_")
        encoding = TYPES["f64" if wide else narrow if narrow in ("f16", "bf16") else "f32"]
        value = int(bits_of(np.array(value, encoding)))
    elif type_name == "f64" and 64 < value < 2**32:  # A literal is the upper half of a double.
        value <<= 32
    elif type_name == "i64" and 2**31 <= value < 2**32:
        value -= 2**32
    return np.full((1, 1), value % (2**64 if wide else 2**32), np.uint64 if wide else np.uint32)


def reader(operand: Operand, type_name: str = "b32") -> Reader:
    """An operand's value, after its `neg` and `abs`. A "mask" has a bit per lane."""
    if type_name != "mask":
        return as_type(bits_reader(operand, type_name), operand, type_name)
    if operand.file:
        return lambda waves: unpack_lanes(registers(waves, operand))
    mask = np.unpackbits(_constant_bits(operand.value, "b64").view(np.uint8), axis=1, bitorder="little")
    return lambda waves: mask.view(bool)[:, : waves.size]


def as_type(read: Reader, operand: Operand, type_name: str) -> Reader:
    """Interpret the low bits that `read` gives, and apply the operand's `neg` and `abs`."""
    dtype = TYPES[type_name]
    unsigned, sign = UNSIGNED[dtype.itemsize], 1 << 8 * dtype.itemsize - 1
    if operand.neg or operand.abs:
        keep, flip = sign - 1 if operand.abs else 2 * sign - 1, sign if operand.neg else 0
        return lambda waves: (read(waves).astype(unsigned, copy=False) & keep ^ flip).view(dtype)
    if dtype.itemsize == 2:
        return lambda waves: read(waves).astype(unsigned).view(dtype)
    return read if dtype == unsigned else lambda waves: read(waves).view(dtype)


def write_bits(waves: Waves, operand: Operand, bits: np.ndarray, where: Mask | None = None) -> None:
    """Write half a register, one or two, by default in the enabled lanes or the selected waves."""
    if not operand.file:
        return
    file, scalar = waves.files[operand.file], operand.file == "s"
    if where is None:
        where = waves.active_mask if scalar else waves.lane_mask
    if operand.half is not None:
        shift = 16 * operand.half
        bits = (bits.astype(np.uint32) & 0xFFFF) << shift | file[operand.index] & 0xFFFF0000 >> shift
    elif operand.count == 2:
        np.copyto(file[operand.index + 1], bits >> 32, "unsafe", where)
    np.copyto(file[operand.index], bits, "unsafe", where)
    if scalar and operand.index >= EXEC.index:
        waves.exec_changed()


def to_bits(value: np.ndarray, type_name: str) -> np.ndarray:
    """Convert, by rounding or wrapping, and take the bits."""
    return bits_of(value.astype(TYPES[type_name], copy=False))


def writer(operand: Operand, type_name: str = "b32") -> Writer:
    """Converts a value to the type and writes it. A "mask" is zero in the lanes that are disabled."""
    if type_name == "mask":
        return lambda waves, mask: write_bits(waves, operand, pack_lanes(mask & waves.lanes))
    return lambda waves, value: write_bits(waves, operand, to_bits(value, type_name))
