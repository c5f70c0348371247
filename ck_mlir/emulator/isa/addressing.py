"""How buffer, global, flat and scratch instructions turn their operands into checked places."""

import numpy as np

from ck_mlir.emulator.faults import Fault, first_lane
from ck_mlir.emulator.isa.numerics import Array
from ck_mlir.emulator.isa.operands import bits_reader, registers
from ck_mlir.emulator.isa.transfer import Locate, Place, Split, check_atomic_alignment
from ck_mlir.emulator.lds import Use
from ck_mlir.emulator.syntax import Operand, Statement
from ck_mlir.emulator.waves import Waves

_CACHE_POLICIES = ("glc", "slc", "scc", "sc0", "sc1", "nt", "dlc", "th", "scope")
_RAW_RANGE_CHECK = 3  # Of the four that bits 28 and 29 of an RDNA descriptor's last word choose from.


def locator(statement: Statement, space: str, operands: list[Operand]) -> Locate:
    """`operands` are those that make the address, in the order printed."""
    statement.ignore(*_CACHE_POLICIES)
    offset = statement.integer("offset")
    if space == "buffer":
        statement.ignore("offen")  # Without it, the vector operand is `off`.
        return _buffer(*operands, offset=offset)
    readers = [bits_reader(operand) for operand in operands]

    def locate(waves: Waves, use: Use, size: int) -> Place:
        address = np.broadcast_to(sum(read(waves).astype(np.int64) for read in readers) + offset, waves.lanes.shape)
        if space == "scratch":
            return _scratch(waves, address, size)
        # A flat address is always global: the operands that give the other apertures are refused.
        return _global(waves, use, address, size, waves.lanes)

    return locate


def _global(waves: Waves, use: Use, address: Array, size: int, lanes: Array) -> Place:
    if use is Use.ATOMIC:
        check_atomic_alignment(address, size, lanes)
    moved = size * int(np.count_nonzero(lanes))
    waves.tally.global_bytes_read += moved * (use is not Use.WRITE)
    waves.tally.global_bytes_written += moved * (use is not Use.READ)
    return Place(waves.memory, waves.memory.locate(address, size, lanes), lanes)


def _scratch(waves: Waves, offset: Array, size: int) -> Place:
    offset = offset & 0xFFFFFFFF
    if (outside := waves.lanes & (offset + size > waves.scratch_bytes)).any():
        wave, lane = first_lane(outside)
        raise Fault(
            f"lane {lane} accesses {size} bytes at scratch offset {offset[wave, lane]}, "
            f"outside its {waves.scratch_bytes} bytes",
            wave,
        )
    start = (np.arange(waves.count)[:, None] * waves.size + waves.lane) * waves.scratch_bytes
    return Place(waves.scratch, (start + offset) * waves.lanes, waves.lanes)


def _buffer(vector: Operand, resource: Operand, scalar: Operand, *, offset: int) -> Locate:
    read_vector, read_scalar = bits_reader(vector), bits_reader(scalar)

    def locate(waves: Waves, use: Use, size: int) -> Place | Split:
        low, high, records, flags = registers(waves, resource).astype(np.int64)
        base = (high & 0xFFFF) << 32 | low
        scalar_offset = read_scalar(waves).astype(np.int64)
        # These two add in 32 bits, so a negative register and a positive immediate make sense.
        lane_offset = np.broadcast_to((read_vector(waves) + np.uint32(offset)).astype(np.int64), waves.lanes.shape)
        busy = waves.lanes.any(axis=1, keepdims=True)
        layout = (high >> 16) * busy
        if waves.chip.is_rdna:
            if (other := busy & (flags >> 28 & 3 != _RAW_RANGE_CHECK)).any():
                raise Fault("its buffer does not ask for the raw range check (OOB_SELECT 3)", first_lane(other)[0])
        elif (layout >> 15).any():  # Swizzled, so scratch. The scalar terms count bytes of a whole wave.
            return _scratch(waves, lane_offset + (base + scalar_offset) // waves.size, size)
        if layout.any():
            raise Fault("its buffer has a stride, and only raw buffers are modelled", first_lane(layout != 0)[0])

        def place(start: Array, size: int) -> Place:
            lanes = _in_range(waves, start, scalar_offset, size, records)
            return _global(waves, use, start + (base + scalar_offset), size, lanes)

        room = records - lane_offset
        if size > 4 and use is not Use.ATOMIC and (waves.lanes & (room > 0) & (room < size)).any():
            # The hardware checks each dword of a load or store on its own, and IREE relies on that.
            return Split([place(lane_offset + first, 4) for first in range(0, size, 4)])
        return place(lane_offset, size)

    return locate


def _in_range(waves: Waves, lane_offset: Array, scalar_offset: Array, size: int, records: Array) -> Array:
    """The lanes that a buffer serves. Faults wherever AMD's documents leave the answer in doubt."""
    beyond = waves.lanes & (lane_offset > records - scalar_offset - size)
    if not beyond.any():
        return waves.lanes
    wrapped = lane_offset + scalar_offset & 0xFFFFFFFF
    if (doubtful := beyond & ((lane_offset < records) | (wrapped < records))).any():
        wave, lane = first_lane(doubtful)
        start, total, limit = lane_offset[wave, lane], wrapped[wave, lane], records[wave, 0]
        access = f"lane {lane}'s {size} bytes at offset {start} + soffset {(total - start) % 2**32}"
        if any(first < limit < first + size for first in (start, total)):
            raise Fault(f"{access} straddle the buffer's end at {limit}", wave)
        raise Fault(f"whether {access} are within the buffer's {limit} bytes depends on soffset", wave)
    return waves.lanes & ~beyond
