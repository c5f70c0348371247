"""Loads, stores and atomics on global memory and scratch, and the scalar loads."""

import numpy as np

from ck_mlir.emulator.isa import transfer
from ck_mlir.emulator.isa.addressing import locator
from ck_mlir.emulator.isa.ds import lds_locator
from ck_mlir.emulator.isa.operands import TYPES, bits_reader, registers
from ck_mlir.emulator.isa.registry import Run, instruction
from ck_mlir.emulator.isa.transfer import Format, Place, Update
from ck_mlir.emulator.lds import Use
from ck_mlir.emulator.syntax import M0, Operand, Statement
from ck_mlir.emulator.waves import Waves

_SPACE = "(buffer|global|flat|scratch)"
_SIZES = {"byte": 1, "short": 2, "dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}
_SIZE = f"({'|'.join(_SIZES)})"


def _split(space: str, operands: list[Operand]) -> tuple[Operand, list[Operand]]:
    """The data and the address of a store or atomic. Only buffer instructions print the data first."""
    position = 0 if space == "buffer" else 1
    return operands[position], operands[:position] + operands[position + 1 :]


@instruction(f"{_SPACE}_load(_lds)?_([us]?){_SIZE}(_d16|_d16_hi)?")
def _load(statement: Statement, space: str, to_lds: str | None, sign: str, size: str, d16: str | None) -> Run:
    form = Format.of(_SIZES[size], sign == "s", d16)
    if to_lds or statement.flag("lds"):
        return _load_into_lds(statement, space, form)
    return transfer.load(
        statement, [locator(statement, space, statement.operands[1:])], form, statement.chip.queues.load
    )


def _load_into_lds(statement: Statement, space: str, form: Format) -> Run:
    """Lanes fill consecutive slots from the address in M0. The immediate offset moves both ends."""
    slots = np.arange(statement.chip.wave_size, dtype=np.uint32) * np.uint32(4 if form.size <= 4 else 16)
    read_m0 = bits_reader(M0)
    locate_lds = lds_locator(lambda waves: read_m0(waves) + slots, int(statement.modifiers.get("offset", "0"), 0))
    locate = locator(statement, space, statement.operands)

    def run(waves: Waves) -> None:
        data = transfer.read(waves, locate(waves, Use.READ, form.size), form)
        place = locate_lds(waves, Use.WRITE, max(form.size, 4))
        transfer.write(waves, place, data)
        waves.issue(statement.chip.queues.load, lds=place.lds)

    return run


@instruction(f"{_SPACE}_store_{_SIZE}(_d16_hi)?")
def _store(statement: Statement, space: str, size: str, d16: str | None) -> Run:
    data, address = _split(space, statement.operands)
    form = Format.of(_SIZES[size], False, d16)
    if form.size < 4:
        statement.use_half(int(space != "buffer"), form.half or 0)
    return transfer.store([data], [locator(statement, space, address)], form, statement.chip.queues.store)


def _atomics() -> dict[str, tuple[Update, int]]:
    """The update and the size in bytes, by the end of the opcode."""
    table: dict[str, tuple[Update, int]] = {}
    for suffix, size in (("", 4), ("_x2", 8)):
        updates = transfer.UNSIGNED_UPDATES | {"cmpswap": transfer.compare_and_swap}
        for sign, kind in (("s", "i"), ("u", "u")):
            updates[f"{sign}min"] = transfer.typed(f"{kind}{8 * size}", np.minimum)
            updates[f"{sign}max"] = transfer.typed(f"{kind}{8 * size}", np.maximum)
        table |= {name + suffix: (update, size) for name, update in updates.items()}
    for name, type_name, function in (
        ("add", "f32", np.add),
        ("add", "f64", np.add),
        ("min", "f32", np.fmin),
        ("max", "f32", np.fmax),
        ("min", "f64", np.fmin),
        ("max", "f64", np.fmax),
        ("pk_add", "f16", np.add),
        ("pk_add", "bf16", np.add),
    ):
        table[f"{name}_{type_name}"] = transfer.typed(type_name, function), max(TYPES[type_name].itemsize, 4)
    return table


_ATOMICS = _atomics()


@instruction(f"(buffer|global|flat)_atomic_({'|'.join(_ATOMICS)})")
def _atomic(statement: Statement, space: str, name: str) -> Run:
    update, size = _ATOMICS[name]
    dwords = size // 4
    returns = statement.flag("glc") or statement.flag("sc0") or "RETURN" in (statement.take("th") or "")
    # A buffer atomic returns into its data; the others name a destination first.
    statement.loads = returns and space != "buffer"
    data, address = _split(space, statement.operands[statement.loads :])
    result = statement.operands[0].part(0, dwords) if returns else None
    readers = [bits_reader(data.part(first, dwords)) for first in range(0, data.count, dwords)]
    queue = statement.chip.queues.load if returns else statement.chip.queues.store
    return transfer.atomic(update, readers, result, locator(statement, space, address), size, queue)


@instruction(r"s_load_(?:dword(?:x\d+)?|([us])(byte|short))")
def _scalar_load(statement: Statement, sign: str | None, narrow: str | None) -> Run:
    destination, base, extra = statement.operands
    statement.ignore("glc", "dlc", "th", "scope")
    statement.loads = True
    read_base, form = bits_reader(base), Format(_SIZES[narrow] if narrow else 4 * destination.count, sign == "s")
    read_extra = bits_reader(extra if extra.file else Operand())
    offset = statement.integer("offset") + int(extra.value)

    def run(waves: Waves) -> None:
        address = read_base(waves).astype(np.int64) + read_extra(waves) + offset & -min(form.size, 4)
        # The compiler widens a scalar load up to its pointer's alignment, and then ignores the excess.
        index = waves.memory.locate(address, form.size, waves.active, granule=16)
        data = transfer.read(waves, Place(waves.memory, index, waves.active), form)
        np.copyto(registers(waves, destination), data.transpose(2, 0, 1), where=waves.active_mask)
        waves.issue(statement.chip.queues.scalar, destination.registers)

    return run
