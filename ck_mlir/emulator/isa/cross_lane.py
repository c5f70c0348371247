"""Instructions that move data between lanes, between registers, or between lanes and scalars."""

from collections.abc import Collection

import numpy as np

from ck_mlir.emulator.faults import Fault, Unsupported, first_lane
from ck_mlir.emulator.isa.operands import bits_reader, reader, registers, write_bits
from ck_mlir.emulator.isa.registry import Outcome, Run, instruction
from ck_mlir.emulator.isa.valu import Op, build
from ck_mlir.emulator.syntax import M0, Operand, Statement
from ck_mlir.emulator.waves import Waves

_MOVE = Op("b32 -> b32", lambda a: a)


@instruction("v_mbcnt_(lo|hi)_u32_b32")
def _count_lanes_below(statement: Statement, word: str) -> Run:
    below = (np.uint64(1) << np.arange(statement.chip.wave_size, dtype=np.uint64)) - np.uint64(1)
    below >>= np.uint64(32 * (word == "hi"))
    return build(statement, Op("b32 u32 -> u32", lambda mask, n: np.bitwise_count(mask & below) + n))


def _indexed_move(waves: Waves, destination: Operand, source: Operand, indexed: Collection[str]) -> None:
    """This is how the compiler indexes a vector that lives in registers: M0 is added to their numbers."""
    file = waves.files["v"]

    def place(operand: Operand) -> tuple[np.ndarray, np.ndarray]:
        index = operand.index + (registers(waves, M0)[0] & 0xFF) * waves.active
        if (beyond := index >= len(file)).any():
            raise Fault("its register index is out of range", first_lane(beyond)[0])
        return index[:, 0], np.arange(waves.count)

    value = file[place(source)] if "SRC0" in indexed else reader(source)(waves)
    if "DST" in indexed:
        file[place(destination)] = np.where(waves.lanes, value, file[place(destination)])
    else:
        write_bits(waves, destination, value)


@instruction("v_mov_b32")
def _move(statement: Statement) -> Run:
    plain = build(statement, _MOVE)
    destination, source = statement.operands

    def run(waves: Waves) -> Outcome:
        if not waves.indexed_operands:
            return plain(waves)
        _indexed_move(waves, destination, source, waves.indexed_operands)
        return None

    return run


@instruction("v_movrel(s|d|sd)_b32")
def _move_relative(statement: Statement, which: str) -> Run:
    destination, source = statement.operands
    indexed = [{"s": "SRC0", "d": "DST"}[letter] for letter in which]
    return lambda waves: _indexed_move(waves, destination, source, indexed)


@instruction("v_swap_b(?:16|32)")
def _swap(statement: Statement) -> Run:
    a, b = statement.operands
    read_a, read_b = bits_reader(a), bits_reader(b)

    def run(waves: Waves) -> None:
        old = read_a(waves).copy()
        write_bits(waves, a, read_b(waves))
        write_bits(waves, b, old)

    return run


@instruction("v_read(first)?lane_b32")
def _read_lane(statement: Statement, first: str | None) -> Run:
    destination, source, *lane = statement.operands
    read = reader(source)
    read_lane = (lambda waves: waves.lanes.argmax(axis=1)[:, None]) if first else reader(lane[0])
    return lambda waves: write_bits(
        waves, destination, np.take_along_axis(read(waves), read_lane(waves) % waves.size, 1)
    )


@instruction("v_writelane_b32")
def _write_lane(statement: Statement) -> Run:
    """Writes its lane even if EXEC disables it."""
    destination, value, lane = statement.operands
    read, read_lane = reader(value), reader(lane)
    return lambda waves: write_bits(
        waves, destination, read(waves), waves.active & (read_lane(waves) % waves.size == waves.lane)
    )


@instruction("v_permlane(16|32)_swap_b32")
def _swap_rows(statement: Statement, row: str) -> Run:
    """Swaps the odd rows of the first register with the even rows of the second."""
    a, b = statement.operands
    statement.ignore("bound_ctrl", "fi")  # They matter only for disabled lanes, which the compiler avoids here.
    lane = np.arange(statement.chip.wave_size)
    partner, odd = lane ^ int(row), lane & int(row) != 0

    def run(waves: Waves) -> None:
        from_a, from_b = registers(waves, a)[0][:, partner], registers(waves, b)[0][:, partner]
        write_bits(waves, a, from_b, waves.lanes & odd)
        write_bits(waves, b, from_a, waves.lanes & ~odd)

    return run


@instruction("v_permlane(x?)16(_var)?_b32")
def _permute_row(statement: Statement, across: str, per_lane: str | None) -> Run:
    """Each lane reads a column of its own row of 16, or of the other. Two scalars hold four bits for each column."""
    destination, source, *selectors = statement.operands
    read, readers = reader(source), [reader(selector) for selector in selectors]
    fetches_inactive, zero_fills = statement.per_operand("op_sel")[:2]

    def run(waves: Waves) -> None:
        words, lane = [read_selector(waves) for read_selector in readers], waves.lane
        column = words[0] if per_lane else np.where(lane & 8, words[1], words[0]) >> 4 * (lane & 7)
        other = np.broadcast_to((lane & 16 ^ 16 * bool(across)) + (column & 15), waves.lanes.shape)
        present = np.take_along_axis(waves.lanes, other, 1) | bool(fetches_inactive)
        value = np.take_along_axis(read(waves), other, 1) * present
        write_bits(waves, destination, value, waves.lanes & (present | bool(zero_fills)))

    return run


# The instructions below go through the LDS's crossbar and count in its queue, but touch no LDS memory.
# A disabled lane supplies zero.


@instruction("ds_(b?)permute_b32")
def _permute(statement: Statement, backward: str) -> Run:
    """Each lane names, in bytes, the lane that it reads from (backward) or sends to."""
    destination, address, data = statement.operands
    read_address, read, offset = reader(address), reader(data), statement.integer("offset")
    statement.loads = True

    def run(waves: Waves) -> None:
        other = (read_address(waves) + offset) // 4 % waves.size
        if backward:
            value = np.take_along_axis(read(waves) * waves.lanes, other, axis=1)
        else:
            value = np.zeros(waves.lanes.shape, np.uint32)
            value[waves.lanes.nonzero()[0], other[waves.lanes]] = read(waves)[waves.lanes]
        write_bits(waves, destination, value)
        waves.issue(statement.chip.queues.lds, destination.registers)

    return run


@instruction("ds_swizzle_b32")
def _swizzle(statement: Statement) -> Run:
    destination, data = statement.operands
    pattern = statement.take("offset") or 'swizzle(BITMASK_PERM,"00000")'
    read, source = reader(data), _swizzle_pattern(pattern, np.arange(statement.chip.wave_size))
    statement.loads = True

    def run(waves: Waves) -> None:
        write_bits(waves, destination, (read(waves) * waves.lanes)[:, source])
        waves.issue(statement.chip.queues.lds, destination.registers)

    return run


def _swizzle_pattern(text: str, lane: np.ndarray) -> np.ndarray:
    """The lane that each lane reads."""
    match text.removeprefix("swizzle(").removesuffix(")").split(","):
        case ["QUAD_PERM", *order]:
            return (lane & ~3) + np.array(order, int)[lane & 3]
        case ["SWAP", size]:
            return lane ^ int(size)
        case ["REVERSE", size]:
            return lane ^ int(size) - 1
        case ["BROADCAST", size, source]:
            return lane & -int(size) | int(source)
        case ["BITMASK_PERM", letters]:  # For each of five bits: 0, 1, preserve or invert.
            keep, flip = (sum(16 >> i for i, c in enumerate(letters.strip('"')) if c in cs) for cs in ("pi", "1i"))
            return lane & (32 | keep) ^ flip
    raise Unsupported(f"pattern {text}")
