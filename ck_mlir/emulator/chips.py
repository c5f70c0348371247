"""The chips that the emulator models, and how they differ."""

from dataclasses import dataclass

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

_FNUZ = {"fp8": ml_dtypes.float8_e4m3fnuz, "bf8": ml_dtypes.float8_e5m2fnuz}
_OCP = {"fp8": ml_dtypes.float8_e4m3fn, "bf8": ml_dtypes.float8_e5m2}


@dataclass(frozen=True, eq=False)
class Chip:
    """One chip. Which instructions it has is left to the disassembler."""

    name: str
    compute_units: int
    lds_bytes: int
    lds_reads: dict[int, Banking]
    lds_writes: dict[int, Banking]
    float8: dict[str, type]  # What its instructions mean by "fp8" and "bf8".
    wave_size: int = 64
    packs_workitem_ids: bool = True  # x, y and z share v0, ten bits each.
    mfma_flushes: tuple[str, ...] = ()  # Input types whose MFMAs turn subnormals into zero.


CHIP_TABLE = {
    chip.name: chip
    for chip in (
        Chip("gfx908", 120, 64 << 10, _READS_32_BANKS, _WRITES, {}, packs_workitem_ids=False),
        Chip("gfx90a", 110, 64 << 10, _READS_32_BANKS, _WRITES, {}, mfma_flushes=("f16", "bf16")),
        Chip("gfx942", 304, 64 << 10, _READS_32_BANKS, _WRITES, _FNUZ),
        Chip("gfx950", 256, 160 << 10, _READS_64_BANKS, _WRITES, _OCP),
    )
}

CHIPS = tuple(CHIP_TABLE)
"""The chips' names. A chip's position is its device ordinal in the stand-in HIP library."""
