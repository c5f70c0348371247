"""The LDS of a batch of workgroups, with its checks for bounds and races.

Waves run in lockstep here, so a missing barrier would never change a number. Instead, the accesses
between two barriers are logged, and must not depend on the order of the waves.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from ck_mlir.emulator.chips import Chip
from ck_mlir.emulator.disassembler import Instruction
from ck_mlir.emulator.faults import Fault, first_lane
from ck_mlir.emulator.footprint import IDLE, Footprint, footprint
from ck_mlir.emulator.memory import Memory, poisoned
from ck_mlir.emulator.waits import Pending


class Use(StrEnum):
    """What an instruction does to memory."""

    READ = "reads"
    WRITE = "writes"
    ATOMIC = "updates"


_CONFLICTS = [(a, b) for a in Use for b in Use if a is not b or a is Use.WRITE]


class Access(NamedTuple):
    """What one instruction did to one workgroup's LDS: a footprint that starts at `base`."""

    instruction: Instruction
    use: Use
    footprint: Footprint
    base: int
    late_waves: int = 0  # If not zero, the access is an earlier interval's that these waves left in flight.

    def bytes_of(self, wave: int) -> int:
        if self.late_waves and not self.late_waves >> wave & 1:
            return 0
        return self.footprint.bytes_by_wave[wave] << self.base


Accesses = Sequence[tuple[int, Access]]  # By workgroup.


class Lds(Memory):
    """One block of `size` bytes for each workgroup."""

    def __init__(self, chip: Chip, size: int, groups: int, waves_per_group: int) -> None:
        super().__init__(poisoned(size * groups))
        self._chip = chip
        self._size = size
        self._waves = waves_per_group
        self._starts = np.arange(groups).repeat(waves_per_group)[:, None] * size
        self._logs: list[dict[Access, None]] = [{} for _ in range(groups)]  # Ordered sets.

    def locate(
        self, instruction: Instruction, use: Use, address: np.ndarray, size: int, lanes: np.ndarray
    ) -> tuple[np.ndarray, Accesses]:
        """Check the [waves, lanes] addresses of `lanes`; return their indices and what they touch."""
        everyone = lanes.all()
        used = address if everyone else address[lanes]
        if not used.size:
            return np.zeros(lanes.shape, np.int64), ()
        if int(used.max()) + size > self._size:
            wave, lane = first_lane(lanes & (address.astype(np.int64) + size > self._size))
            raise Fault(
                f"lane {lane} {use} {size} bytes at LDS address {address[wave, lane]}, "
                f"outside the workgroup's {self._size} bytes",
                wave,
            )
        # Moving a pattern by whole dwords keeps its bank conflicts, so patterns are kept relative.
        base = int(used.min()) & ~3
        pattern = address.astype(np.int32) - base
        if not everyone:
            pattern, address = np.where(lanes, pattern, IDLE), np.where(lanes, address, 0)

        def access(row: np.ndarray) -> Access:
            return Access(instruction, use, footprint(row.tobytes(), size, use is not Use.READ, self._chip), base)

        rows = pattern.reshape(len(self._logs), -1)
        if (rows == rows[0]).all():
            return address + self._starts, list(enumerate([access(rows[0])] * len(rows)))
        busy = np.flatnonzero(lanes.reshape(rows.shape).any(axis=1)).tolist()
        return address + self._starts, [(group, access(rows[group])) for group in busy]

    def log(self, accesses: Accesses, loads_in_flight: Iterable[Pending]) -> None:
        """Note accesses for the next `close_interval`, and check them against loads into LDS."""
        for group, access in accesses:
            self._logs[group][access] = None
        for pending in loads_in_flight:
            loads = dict(pending.lds)
            for group, access in accesses if loads else ():
                if group in loads and (waves := self._waves_of(group, pending.waves)):
                    for wave in _overlapping_waves(loads[group], access):
                        if waves >> wave & 1:
                            raise Fault(
                                f"missing s_waitcnt vmcnt: it {access.use} LDS that is still being "
                                f"loaded by {pending.instruction}",
                                group * self._waves + wave,
                            )

    def close_interval(self, groups: Sequence[int], in_flight: Iterable[Pending]) -> None:
        """Check the workgroups that reached a barrier or ended, and start their next interval."""
        for group in groups:
            log, self._logs[group] = self._logs[group], {}
            if log and (race := _find_race(tuple(log), self._waves)):
                cause, wave = race
                raise Fault(cause, group * self._waves + wave)
        # A barrier does not wait for memory, so what is in flight can still race after it.
        for pending in in_flight:
            for group, access in pending.lds:
                if group in groups and (waves := self._waves_of(group, pending.waves)):
                    self._logs[group][access._replace(late_waves=waves)] = None

    def _waves_of(self, group: int, waves: int) -> int:
        return waves >> group * self._waves & (1 << self._waves) - 1


@functools.lru_cache(maxsize=4096)
def _overlapping_waves(a: Access, b: Access) -> list[int]:
    return [wave for wave in range(len(a.footprint.bytes_by_wave)) if a.bytes_of(wave) & b.bytes_of(wave)]


@functools.lru_cache(maxsize=256)
def _find_race(log: tuple[Access, ...], waves: int) -> tuple[str, int] | None:
    """Describe a conflict between two waves in one interval, and name one of them."""
    touched = {use: [0] * waves for use in Use}
    for access in log:
        for wave in range(waves):
            touched[access.use][wave] |= access.bytes_of(wave)
    for (use, other_use), (wave, other) in itertools.product(_CONFLICTS, itertools.combinations(range(waves), 2)):
        if not (shared := touched[use][wave] & touched[other_use][other]):
            continue
        ours = [access for access in log if access.use is use and access.bytes_of(wave) & shared]
        theirs = [access for access in log if access.use is other_use and access.bytes_of(other) & shared]
        for a, b in itertools.product(ours, theirs):
            # Waves may store the same value with the same instruction. The store itself checks that.
            if a is not b and (common := a.bytes_of(wave) & b.bytes_of(other)):
                return _describe_race(a, wave, b, other, (common & -common).bit_length() - 1), wave
    return None


def _describe_race(a: Access, wave: int, b: Access, other: int, byte: int) -> str:
    late = next((access for access in (a, b) if access.late_waves), None)
    reason = f"{late.instruction} lacks an s_waitcnt before the barrier" if late else "no barrier parts them"
    return (
        f"LDS race on byte {byte}: wave {wave} {a.use} it with {a.instruction}, "
        f"wave {other} {b.use} it with {b.instruction}, and {reason}"
    )
