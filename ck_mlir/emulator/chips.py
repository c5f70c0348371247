"""The chips that the emulator models, and how they differ."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import ml_dtypes


@dataclass(frozen=True)
class Banking:
    """How LDS serves one kind of access. Only lanes of the same phase can conflict."""

    banks: int  # Each is 4 bytes wide.
    phases: tuple[tuple[int, ...], ...]


def _consecutive(banks: int, lanes: int) -> Banking:
    return Banking(banks, tuple(tuple(range(first, first + lanes)) for first in range(0, 64, lanes)))


def _by_quads(banks: int, *phases: tuple[int, ...]) -> Banking:
    """Phases given by the first lane of each of their quads. The upper half-wave repeats the lower."""
    return Banking(
        banks,
        tuple(tuple(half + quad + lane for quad in quads for lane in range(4)) for half in (0, 32) for quads in phases),
    )


# Keyed by dwords per lane.
_WRITES = {1: _consecutive(32, 32), 2: _consecutive(32, 16), 4: _consecutive(32, 8)}
_READS_32_BANKS = _WRITES | {4: _by_quads(32, (0, 20), (4, 16), (8, 28), (12, 24))}
_READS_64_BANKS = {
    1: _consecutive(64, 64),
    2: _consecutive(64, 32),
    4: _by_quads(64, (0, 12, 20, 24), (4, 8, 16, 28)),
}


def _wave32(bankings: dict[int, Banking]) -> dict[int, Banking]:
    return {size: Banking(x.banks, x.phases[: len(x.phases) // 2]) for size, x in bankings.items()}


_WAVE32_LDS = _wave32(_READS_32_BANKS), _wave32(_WRITES)


@dataclass(frozen=True, eq=False)
class Queue:
    """A stream of memory operations."""

    wait: str  # The instruction and counter that wait for it.
    capacity: int  # That counter's largest value.
    in_order: bool = True  # Whether a count above zero says which operations are done.
    overtakes: bool = False  # Whether a load's result can land before an earlier one's.


class Queues(NamedTuple):
    load: Queue  # Also atomics that return a value.
    store: Queue
    lds: Queue
    scalar: Queue


def _lgkm(capacity: int) -> tuple[Queue, Queue]:
    return Queue("s_waitcnt lgkmcnt", capacity), Queue("s_waitcnt lgkmcnt", capacity, in_order=False, overtakes=True)


_VMCNT = Queue("s_waitcnt vmcnt", 63)
_GFX9_QUEUES = Queues(_VMCNT, _VMCNT, *_lgkm(15))
_GFX11_QUEUES = Queues(_VMCNT, Queue("s_waitcnt_vscnt", 63), *_lgkm(63))
_GFX12_QUEUES = Queues(
    Queue("s_wait_loadcnt", 63, overtakes=True),
    Queue("s_wait_storecnt", 63),
    Queue("s_wait_dscnt", 63),
    Queue("s_wait_kmcnt", 31, in_order=False, overtakes=True),
)

_FNUZ = {"fp8": ml_dtypes.float8_e4m3fnuz, "bf8": ml_dtypes.float8_e5m2fnuz}
_OCP = {"fp8": ml_dtypes.float8_e4m3fn, "bf8": ml_dtypes.float8_e5m2}


@dataclass(frozen=True, eq=False)
class Chip:
    """One chip. Which instructions it has is left to the disassembler."""

    name: str
    compute_units: int  # As HIP counts them: on RDNA, pairs of them (WGPs).
    lds_bytes: int
    lds_reads: dict[int, Banking]
    lds_writes: dict[int, Banking]
    float8: dict[str, type]  # What its instructions mean by "fp8" and "bf8".
    queues: Queues = _GFX9_QUEUES
    wave_size: int = 64  # RDNA's wave64 mode is not modelled.
    registers: int = 512  # Per lane of a SIMD, which its waves share.
    packs_workitem_ids: bool = True  # x, y and z share v0, ten bits each.
    mfma_flushes: tuple[str, ...] = ()  # Input types whose MFMAs turn subnormals into zero.
    ids_in_ttmp: bool = False  # Workgroup and wave ids arrive in the trap handler's registers.
    wmma_copies: int = 0  # How many half-waves hold each element of a WMMA's A and B.

    @property
    def is_rdna(self) -> bool:
        return self.name.startswith("gfx1")


_GFX1100 = Chip("gfx1100", 48, 64 << 10, *_WAVE32_LDS, {}, _GFX11_QUEUES, 32, 1536, wmma_copies=2)
_GFX1201 = Chip("gfx1201", 32, 64 << 10, *_WAVE32_LDS, _OCP, _GFX12_QUEUES, 32, 1536, ids_in_ttmp=True, wmma_copies=1)

CHIP_TABLE = {
    chip.name: chip
    for chip in (
        Chip("gfx908", 120, 64 << 10, _READS_32_BANKS, _WRITES, {}, registers=256, packs_workitem_ids=False),
        Chip("gfx90a", 110, 64 << 10, _READS_32_BANKS, _WRITES, {}, mfma_flushes=("f16", "bf16")),
        Chip("gfx942", 304, 64 << 10, _READS_32_BANKS, _WRITES, _FNUZ),
        Chip("gfx950", 256, 160 << 10, _READS_64_BANKS, _WRITES, _OCP),
        _GFX1100,
        replace(_GFX1100, name="gfx1101", compute_units=30),
        replace(_GFX1100, name="gfx1102", compute_units=16, registers=1024),
        replace(_GFX1100, name="gfx1150", compute_units=8, registers=1024),
        replace(_GFX1100, name="gfx1151", compute_units=20),
        replace(_GFX1201, name="gfx1200", compute_units=16),
        _GFX1201,
    )
}
CHIP_TABLE["mi308x"] = replace(CHIP_TABLE["gfx942"], compute_units=80)

CHIPS = tuple(CHIP_TABLE)
"""The chips' names. A chip's position is its device ordinal in the stand-in HIP library."""
