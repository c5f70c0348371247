"""LDS reads, writes and atomics."""

import functools

import numpy as np

from ck_mlir.emulator.faults import Unsupported
from ck_mlir.emulator.isa import transfer
from ck_mlir.emulator.isa.numerics import Array
from ck_mlir.emulator.isa.operands import TYPES, UNSIGNED, Reader, bits_reader
from ck_mlir.emulator.isa.registry import Run, instruction
from ck_mlir.emulator.isa.transfer import Format, Locate, Place, Update
from ck_mlir.emulator.lds import Use
from ck_mlir.emulator.syntax import Operand, Statement
from ck_mlir.emulator.waves import Waves


def lds_locator(read_address: Reader, offset: int) -> Locate:
    def locate(waves: Waves, use: Use, size: int) -> Place:
        address = read_address(waves) + np.uint32(offset % 2**32)
        if use is Use.ATOMIC:
            transfer.check_atomic_alignment(address, size, waves.lanes)
        index, accesses = waves.lds.locate(waves.instruction, use, address, size, waves.lanes)
        waves.tally.lds_bank_conflicts[waves.instruction.address] += sum(
            access.footprint.bank_conflicts for _, access in accesses
        )
        if waves.checks:
            waves.lds.log(accesses, waves.waits.queues[waves.chip.queues.load])
        return Place(waves.lds, index, waves.lanes, accesses)

    return locate


def _locators(statement: Statement, address: Operand, size: int, two: str | None) -> list[Locate]:
    """The two-address forms count their offsets in elements, or in rows of 64."""
    if two:
        unit = size * (64 if two == "2st64" else 1)
        offsets = [unit * statement.integer(name) for name in ("offset0", "offset1")]
    else:
        offsets = [statement.integer("offset")]
    return [lds_locator(bits_reader(address), offset) for offset in offsets]


@instruction(r"ds_read(2|2st64)?_([bui])(\d+)(_d16|_d16_hi)?")
def _read(statement: Statement, two: str | None, kind: str, bits: str, d16: str | None) -> Run:
    form = Format.of(int(bits) // 8, kind == "i", d16)
    return transfer.load(
        statement, _locators(statement, statement.operands[1], form.size, two), form, statement.chip.queues.lds
    )


@instruction(r"ds_write(2|2st64)?_b(\d+)(_d16_hi)?")
def _write(statement: Statement, two: str | None, bits: str, d16: str | None) -> Run:
    address, *sources = statement.operands
    form = Format.of(int(bits) // 8, False, d16)
    if form.size < 4:
        statement.use_half(1, form.half or 0)
    return transfer.store(sources, _locators(statement, address, form.size, two), form, statement.chip.queues.lds)


@instruction("ds_read_b64_tr_b(8|16)")
def _read_transposed(statement: Statement, bits: str) -> Run:
    shuffle = functools.partial(_transpose, dtype=UNSIGNED[int(bits) // 8])
    locates = _locators(statement, statement.operands[1], 8, None)
    return transfer.load(statement, locates, Format(8), statement.chip.queues.lds, shuffle)


def _transpose(data: Array, dtype: np.dtype) -> Array:
    """What 16 lanes read, end to end, is a matrix 16 elements wide. Each lane receives a column."""
    matrices = data.view(dtype).reshape(len(data), data.shape[1] // 16, -1, 16)
    return np.ascontiguousarray(matrices.swapaxes(2, 3)).view(np.uint32).reshape(data.shape)


def _update(name: str, type_name: str) -> Update:
    if name in ("min", "max"):
        return transfer.typed(type_name, np.fmin if name == "min" else np.fmax)
    if name in ("add", "pk_add"):
        return transfer.typed(type_name, np.add)
    if name == "cmpst" and type_name[0] == "b":
        return lambda old, expected, new: transfer.compare_and_swap(old, new, expected)
    if name == "cmpstore" and type_name[0] == "b":  # RDNA's, which takes its two values the other way round.
        return transfer.compare_and_swap
    if update := transfer.UNSIGNED_UPDATES.get("swap" if name == "wrxchg" else name):
        return update
    raise Unsupported("instruction")


@instruction(r"ds_(add|pk_add|sub|inc|dec|min|max|and|or|xor|wrxchg|cmpst|cmpstore)(_rtn)?_([buif](?:32|64)|b?f16)")
def _atomic(statement: Statement, name: str, returns: str | None, type_name: str) -> Run:
    statement.loads = bool(returns)
    address, *data = statement.operands[statement.loads :]
    result = statement.operands[0] if returns else None
    size = max(TYPES[type_name].itemsize, 4)
    (locate,) = _locators(statement, address, size, None)
    return transfer.atomic(
        _update(name, type_name), [bits_reader(d) for d in data], result, locate, size, statement.chip.queues.lds
    )
