"""Which LDS bytes an instruction touches, and what that costs in bank conflicts.

Workgroups and loop iterations repeat a few address patterns, so each is analysed only once.
"""

import functools
import operator

import numpy as np

from ck_mlir.emulator.chips import Banking, Chip

IDLE = -1  # The address of a lane that takes no part.


class Footprint:
    """The access of one workgroup: `size` bytes at each of [waves, lanes] addresses."""

    def __init__(self, address: np.ndarray, size: int, banking: Banking) -> None:
        self._address = address
        self._size = size
        self.bank_conflicts = _bank_conflicts(address, size, banking)

    @functools.cached_property
    def bytes_by_wave(self) -> list[int]:
        """For each wave, a bit set of the bytes that it touches."""
        waves, lanes = np.nonzero(self._address != IDLE)
        touched = np.zeros((len(self._address), self._address.max() + self._size), bool)
        touched[waves[:, None], self._address[waves, lanes][:, None] + np.arange(self._size)] = True
        return [int.from_bytes(row.tobytes(), "little") for row in np.packbits(touched, 1, "little")]

    @functools.cached_property
    def waves_overlap(self) -> bool:
        union = functools.reduce(operator.or_, self.bytes_by_wave)
        return union.bit_count() != sum(touched.bit_count() for touched in self.bytes_by_wave)


@functools.lru_cache(maxsize=2048)
def footprint(addresses: bytes, size: int, writes: bool, chip: Chip) -> Footprint:
    """The footprint of int32 `addresses`. The same pattern gives the same object."""
    bankings = chip.lds_writes if writes else chip.lds_reads
    banking = bankings[min(dwords for dwords in bankings if 4 * dwords >= size)]
    return Footprint(np.frombuffer(addresses, np.int32).reshape(-1, chip.wave_size), size, banking)


def _bank_conflicts(address: np.ndarray, size: int, banking: Banking) -> int:
    """A phase takes as many cycles as its busiest bank has distinct dwords. Count all but the first."""
    by_phase = address[:, np.array(banking.phases)].reshape(-1, len(banking.phases[0])).astype(np.int64)
    phase, lane = np.nonzero(by_phase != IDLE)
    dwords = by_phase[phase, lane][:, None] // 4 + np.arange(-(-size // 4))
    distinct = np.unique(phase[:, None] << 32 | dwords)
    slots = (distinct >> 32) * banking.banks + (distinct & 0xFFFFFFFF) % banking.banks
    load = np.bincount(slots, minlength=len(by_phase) * banking.banks).reshape(-1, banking.banks)
    return int(np.maximum(load.max(axis=1) - 1, 0).sum())
