"""Loads, stores and atomics, whatever the memory. `vmem` and `ds` supply the addressing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ck_mlir.emulator.chips import Queue
from ck_mlir.emulator.faults import Fault, first_lane
from ck_mlir.emulator.isa.numerics import Array, elements
from ck_mlir.emulator.isa.operands import TYPES, UNSIGNED, Reader, bits_of, registers, write_bits
from ck_mlir.emulator.isa.registry import Run
from ck_mlir.emulator.lds import Access, Accesses, Use
from ck_mlir.emulator.memory import Memory
from ck_mlir.emulator.syntax import Operand, Statement
from ck_mlir.emulator.waves import Waves


@dataclass(slots=True)
class Place:
    """Where each lane's access lands, once it has been checked."""

    memory: Memory
    index: Array
    lanes: Array  # The enabled lanes, less any that a buffer's range turned away.
    lds: Accesses = ()


@dataclass(slots=True)
class Split:
    """An access whose dwords fare differently, with a place for each."""

    dwords: list[Place]
    lds: Accesses = ()


Locate = Callable[[Waves, Use, int], Place | Split]  # Given the size of the access.


@dataclass(frozen=True)
class Format:
    """How the bytes in memory correspond to registers."""

    size: int
    signed: bool = False
    half: int | None = None  # The d16 forms use one half of a register and keep the other.

    @staticmethod
    def of(size: int, signed: bool, d16: str | None) -> "Format":
        return Format(size, signed, {None: None, "_d16": 0, "_d16_hi": 1}[d16])


def read(waves: Waves, place: Place | Split, form: Format) -> Array:
    """[waves, lanes, dwords], extended to whole dwords. A lane that was turned away reads zero."""
    if isinstance(place, Split):
        return np.concatenate([read(waves, dword, Format(4)) for dword in place.dwords], axis=-1)
    data = place.memory.read(place.index, form.size)
    if form.size < 4:
        data = data.view(f"{'i' if form.signed else 'u'}{form.size}").astype(np.uint32)
    data = data.view(np.uint32)
    return data if place.lanes is waves.lanes else data * place.lanes[..., None]


def write(waves: Waves, place: Place | Split, data: Array) -> None:
    """Store [waves, lanes, elements]."""
    if isinstance(place, Split):
        for position, dword in enumerate(place.dwords):
            write(waves, dword, data[..., position : position + 1])
        return
    if place.lanes is waves.lanes and waves.lane_mask is True:
        place.memory.write(place.index, data)
    else:
        place.memory.write(place.index[place.lanes], data[place.lanes])
    if waves.checks and any(access.footprint.waves_overlap for _, access in place.lds):
        stored = place.memory.read(place.index, data.shape[-1] * data.itemsize).view(data.dtype)
        if (lost := place.lanes & (stored != data).any(axis=-1)).any():
            wave, lane = first_lane(lost)
            raise Fault(f"LDS race: another wave writes a different value to the bytes of lane {lane}", wave)


def load(
    statement: Statement,
    locates: Sequence[Locate],
    form: Format,
    queue: Queue,
    shuffle: Callable[[Array], Array] = lambda data: data,
) -> Run:
    """Fills the first operand from one place, or from two."""
    destination = statement.operands[0]
    if form.half is not None:
        statement.use_half(0, form.half)
    awaited = statement.operands[0].registers
    statement.loads = True

    def run(waves: Waves) -> None:
        places = [locate(waves, Use.READ, form.size) for locate in locates]
        parts = [shuffle(read(waves, place, form)) for place in places]
        target = registers(waves, destination)
        if form.half is not None:
            shift = 16 * form.half
            parts = [(parts[0] & 0xFFFF) << shift | target[0][..., None] & 0xFFFF0000 >> shift]
        for dwords, part in zip(target.reshape(len(parts), -1, *target.shape[1:]), parts, strict=True):
            np.copyto(dwords, part.transpose(2, 0, 1), where=waves.lane_mask)
        waves.issue(queue, awaited, [access for place in places for access in place.lds])

    return run


def store(sources: Sequence[Operand], locates: Sequence[Locate], form: Format, queue: Queue) -> Run:
    """Stores each source at its place."""

    def run(waves: Waves) -> None:
        accesses: list[tuple[int, Access]] = []
        for source, locate in zip(sources, locates, strict=True):
            place = locate(waves, Use.WRITE, form.size)
            data = registers(waves, source).transpose(1, 2, 0)
            if form.size < 4:
                data = (data >> 16 if form.half else data).astype(UNSIGNED[form.size])
            write(waves, place, data)
            accesses += place.lds
        waves.issue(queue, lds=accesses)

    return run


# An update takes the bits in memory and those of the instruction's data, and gives the new bits.
Update = Callable[..., Array]


def typed(type_name: str, function: Callable[[Array, Array], Array]) -> Update:
    """Apply a function to the elements, of a type, that the bits hold."""
    dtype = TYPES[type_name]

    def update(old: Array, data: Array) -> Array:
        return bits_of(function(elements(old, dtype), elements(data, dtype))).view(old.dtype)[..., 0]

    return update


def compare_and_swap(old: Array, new: Array, expected: Array) -> Array:
    return np.where(old == expected, new, old)


UNSIGNED_UPDATES: dict[str, Update] = {
    "add": np.add,
    "sub": np.subtract,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "swap": lambda old, data: data,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


def atomic(
    update: Update, data: Sequence[Reader], result: Operand | None, locate: Locate, size: int, queue: Queue
) -> Run:
    """Lanes that collide take turns, by wave and then by lane. Each gets back the value that it found."""
    dtype = UNSIGNED[size]

    def run(waves: Waves) -> None:
        place = locate(waves, Use.ATOMIC, size)
        assert isinstance(place, Place)
        index = place.index[place.lanes]
        values = [read_data(waves)[place.lanes] for read_data in data]
        found = np.zeros(len(index), dtype)
        for turn in _turns(index):
            found[turn] = old = place.memory.read(index[turn], size).view(dtype)[:, 0]
            place.memory.write(index[turn], update(old, *(value[turn] for value in values))[:, None])
        if result:
            returned = np.zeros(place.lanes.shape, dtype)
            returned[place.lanes] = found
            write_bits(waves, result, returned)
        waves.issue(queue, result.registers if result else 0, place.lds)

    return run


def check_atomic_alignment(address: Array, size: int, lanes: Array) -> None:
    if (misaligned := lanes & (address % size != 0)).any():
        wave, lane = first_lane(misaligned)
        raise Fault(f"lane {lane}'s atomic is not aligned to its {size} bytes", wave)


def _turns(index: Array) -> list[Array]:
    """Split positions into the fewest turns in which no index repeats, keeping their order."""
    order = np.argsort(index, kind="stable")
    ordered = index[order]
    rank = np.arange(len(index)) - np.searchsorted(ordered, ordered)
    return np.split(order[np.argsort(rank, kind="stable")], np.cumsum(np.bincount(rank))[:-1])
