"""An XOR swizzle of a tile in LDS, derived from the accesses that must not conflict."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.symbolic import Index
from ck_mlir.targets import BANK_BYTES, Target

_WRITE_BANKS = 32  # also where reads have 64
_LINE = _WRITE_BANKS * BANK_BYTES
# For AMD's 16-byte reads, by the number of banks: the lanes that are served in the same cycle as lane 0.
_WIDE_READ_LANES = {32: (*range(4), *range(20, 24)), 64: (*range(4), *range(12, 16), *range(20, 28))}


@dataclass(frozen=True)
class Phase:
    """The byte addresses that one cycle serves, before the swizzle."""

    addresses: Sequence[int]
    banks: int


def read_lanes(target: Target, size: int) -> Sequence[int]:
    """The lanes whose reads of `size` bytes LDS serves in the same cycle as lane 0's."""
    if size == WIDEST and target.is_amd:
        return _WIDE_READ_LANES[target.lds_banks]
    return range(min(target.lds_banks * BANK_BYTES // max(size, 4), target.wave_size))


def write_phase(addresses: Sequence[int], size: int) -> Phase:
    return Phase(addresses[: _WRITE_BANKS * BANK_BYTES // max(size, 4)], _WRITE_BANKS)


@dataclass(frozen=True)
class Swizzle:
    """Bit i of a 128-byte line's number xors `keys[i]` into each 16-byte chunk's number within the banks.

    With 64 banks, bit 0 is itself part of that number. Its key then leaves it alone, and only serves writes.
    """

    banks: int
    keys: tuple[int, ...]

    @classmethod
    def avoiding_conflicts(cls, banks: int, phases: Sequence[Phase]) -> Swizzle:
        """The one with the fewest keys that serves all phases, or as many of the first ones as can be."""
        span = banks * BANK_BYTES
        # The swizzle is linear in the address bits, so differences from one lane speak for all pairs.
        clashes = {
            (difference // _LINE, difference % span // WIDEST, phase.banks * BANK_BYTES // WIDEST)
            for phase in phases
            for address in phase.addresses
            if (difference := address ^ phase.addresses[0]) >= _LINE and difference % WIDEST == 0
        }
        keys = _fewest_keys(span // WIDEST, frozenset(clashes))
        return cls.avoiding_conflicts(banks, phases[:-1]) if keys is None else cls(banks, keys)

    def __call__(self, address: Index) -> Index:
        span = self.banks * BANK_BYTES
        line, chunk = address // _LINE, address % span // WIDEST
        for bit, key in enumerate(self.keys):
            chunk ^= line // 2**bit % 2 * key
        return address // span * span + chunk * WIDEST + address % WIDEST


@functools.lru_cache(256)
def _fewest_keys(chunks: int, clashes: frozenset[tuple[int, int, int]]) -> tuple[int, ...] | None:
    bits = max((line.bit_length() for line, _, _ in clashes), default=0)
    solutions = (_solve((), used, bits, chunks, clashes) for used in range(bits + 1))
    return next((keys for keys in solutions if keys is not None), None)


def _solve(
    keys: tuple[int, ...], used: int, bits: int, chunks: int, clashes: Iterable[tuple[int, int, int]]
) -> tuple[int, ...] | None:
    for line, chunk, served in clashes:
        if line.bit_length() == len(keys):
            for bit, key in enumerate(keys):
                chunk ^= key * (line >> bit & 1)
            if chunk % served == 0:
                return None
    if len(keys) == bits:
        return keys
    matters = len(keys) < used and any(line >> len(keys) & 1 for line, _, _ in clashes)
    for key in range((chunks if keys else _LINE // WIDEST) if matters else 1):
        if (solution := _solve((*keys, key), used, bits, chunks, clashes)) is not None:
            return solution
    return None
