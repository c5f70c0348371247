"""Instructions that move data between lanes, between registers, or between lanes and scalars."""

import numpy as np

from ck_mlir.emulator.faults import Fault, Unsupported, first_lane
from ck_mlir.emulator.isa.operands import reader, registers, write_bits
from ck_mlir.emulator.isa.registry import Outcome, Run, instruction
from ck_mlir.emulator.isa.valu import Op, build, define
from ck_mlir.emulator.syntax import M0, Operand, Statement
from ck_mlir.emulator.waits import Queue
from ck_mlir.emulator.waves import LANE, LANES, Waves

_BELOW = (np.uint64(1) << LANE.astype(np.uint64)) - np.uint64(1)  # For each lane, the lanes below it.
define("mbcnt_lo_u32_b32", "b32 u32 -> u32", lambda mask, n: np.bitwise_count(mask & _BELOW) + n)
define("mbcnt_hi_u32_b32", "b32 u32 -> u32", lambda mask, n: np.bitwise_count(mask & _BELOW >> 32) + n)

_MOVE = Op("b32 -> b32", lambda a: a)


@instruction("v_mov_b32")
def _move(statement: Statement) -> Run:
    """Under `s_set_gpr_idx_on`, this is how the compiler indexes a vector that lives in registers."""
    plain = build(statement, _MOVE)
    destination, source = statement.operands
    read = reader(source)

    def indexed(waves: Waves, operand: Operand) -> tuple[np.ndarray, np.ndarray]:
        index = operand.index + (registers(waves, M0)[0] & 0xFF) * waves.active
        if (beyond := index >= len(waves.files[operand.file])).any():
            raise Fault("its register index is out of range", first_lane(beyond)[0])
        return index[:, 0], np.arange(waves.count)

    def run(waves: Waves) -> Outcome:
        if not waves.indexed_operands:
            return plain(waves)
        value = waves.files["v"][indexed(waves, source)] if "SRC0" in waves.indexed_operands else read(waves)
        if "DST" in waves.indexed_operands:
            file, at = waves.files["v"], indexed(waves, destination)
            file[at] = np.where(waves.lanes, value, file[at])
        else:
            write_bits(waves, destination, value)
        return None

    return run


@instruction("v_swap_b32")
def _swap(statement: Statement) -> Run:
    a, b = statement.operands

    def run(waves: Waves) -> None:
        old = registers(waves, a)[0].copy()
        write_bits(waves, a, registers(waves, b)[0])
        write_bits(waves, b, old)

    return run


@instruction("v_read(first)?lane_b32")
def _read_lane(statement: Statement, first: str | None) -> Run:
    destination, source, *lane = statement.operands
    read = reader(source)
    read_lane = (lambda waves: waves.lanes.argmax(axis=1)[:, None]) if first else reader(lane[0])
    return lambda waves: write_bits(waves, destination, np.take_along_axis(read(waves), read_lane(waves) % LANES, 1))


@instruction("v_writelane_b32")
def _write_lane(statement: Statement) -> Run:
    """Writes its lane even if EXEC disables it."""
    destination, value, lane = statement.operands
    read, read_lane = reader(value), reader(lane)
    return lambda waves: write_bits(waves, destination, read(waves), waves.active & (read_lane(waves) % LANES == LANE))


@instruction("v_permlane(16|32)_swap_b32")
def _swap_rows(statement: Statement, row: str) -> Run:
    """Swaps the odd rows of the first register with the even rows of the second."""
    a, b = statement.operands
    statement.ignore("bound_ctrl", "fi")  # They matter only for disabled lanes, which the compiler avoids here.
    partner, odd = LANE ^ int(row), LANE & int(row) != 0

    def run(waves: Waves) -> None:
        from_a, from_b = registers(waves, a)[0][:, partner], registers(waves, b)[0][:, partner]
        write_bits(waves, a, from_b, waves.lanes & odd)
        write_bits(waves, b, from_a, waves.lanes & ~odd)

    return run


# The rest use the LDS crossbar and its counter, but no LDS memory. A disabled lane supplies zero.


@instruction("ds_(b?)permute_b32")
def _permute(statement: Statement, backward: str) -> Run:
    """Each lane names, in bytes, the lane that it reads from (backward) or sends to."""
    destination, address, data = statement.operands
    read_address, read, offset = reader(address), reader(data), statement.integer("offset")
    statement.loads = True

    def run(waves: Waves) -> None:
        other = (read_address(waves) + offset) // 4 % LANES
        if backward:
            value = np.take_along_axis(read(waves) * waves.lanes, other, axis=1)
        else:
            value = np.zeros(waves.lanes.shape, np.uint32)
            value[waves.lanes.nonzero()[0], other[waves.lanes]] = read(waves)[waves.lanes]
        write_bits(waves, destination, value)
        waves.issue(Queue.LDS, destination.registers)

    return run


@instruction("ds_swizzle_b32")
def _swizzle(statement: Statement) -> Run:
    destination, data = statement.operands
    read, source = reader(data), _swizzle_pattern(statement.take("offset") or 'swizzle(BITMASK_PERM,"00000")')
    statement.loads = True

    def run(waves: Waves) -> None:
        write_bits(waves, destination, (read(waves) * waves.lanes)[:, source])
        waves.issue(Queue.LDS, destination.registers)

    return run


def _swizzle_pattern(text: str) -> np.ndarray:
    """The lane that each lane reads."""
    lane = np.arange(LANES)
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
