"""Finds a missing `s_waitcnt`.

The emulator completes every memory operation at once, so numbers alone would never show one.
This module remembers what real hardware might still have in flight.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

from ck_mlir.emulator.disassembler import Instruction
from ck_mlir.emulator.faults import Fault, first_wave
from ck_mlir.emulator.syntax import register_name

if TYPE_CHECKING:
    from ck_mlir.emulator.lds import Access


class Queue(Enum):
    """A stream of memory operations, the counter that covers it, and that counter's largest value."""

    VECTOR = "vmcnt", 63, True
    LDS = "lgkmcnt", 15, True
    SCALAR = "lgkmcnt", 15, False

    def __init__(self, counter: str, capacity: int, in_order: bool) -> None:
        self.counter = counter
        self.capacity = capacity
        self.in_order = in_order


@dataclass(slots=True)
class Pending:
    """An operation that some waves have issued and not yet waited for. Sets are bit sets."""

    instruction: Instruction
    waves: int
    registers: int
    lds: Sequence[tuple[int, "Access"]]  # By workgroup.


class Waits:
    """The operations in flight for a batch of waves, oldest first."""

    def __init__(self) -> None:
        self.queues: dict[Queue, list[Pending]] = {queue: [] for queue in Queue}
        self.registers = 0  # Those that any wave awaits; a quick filter for `check`.

    def __iter__(self) -> Iterator[Pending]:
        for entries in self.queues.values():
            yield from entries

    def issue(self, queue: Queue, operation: Pending) -> None:
        if operation.registers & self.registers:
            # A load may overwrite the result of an earlier one only if it cannot overtake it.
            self.check(operation.registers, operation.waves, exempt=queue if queue.in_order else None)
        entries = self.queues[queue]
        entries.append(operation)
        self.registers |= operation.registers
        if len(entries) % 256 == 0:  # A wave stalls rather than overflow its counter.
            self.wait(queue, queue.capacity, operation.waves)

    def check(self, registers: int, waves: int, exempt: Queue | None = None) -> None:
        """Fault if any of `waves` still awaits any of `registers`."""
        for queue, entries in self.queues.items():
            for entry in entries:
                if entry.registers & registers and entry.waves & waves and queue is not exempt:
                    raise Fault(
                        f"missing s_waitcnt {queue.counter}: {register_name(entry.registers & registers)} "
                        f"is still being loaded by {entry.instruction}",
                        first_wave(entry.waves & waves),
                    )

    def wait(self, queue: Queue, allowed: int, waves: int) -> None:
        """Retire all but the newest `allowed` operations of each of `waves`."""
        entries = self.queues[queue]
        if not entries or (allowed and not queue.in_order):
            return
        # Waves that took different paths have issued different operations, so each has its own allowance.
        waves_allowing = {allowed: waves}
        for entry in reversed(entries):
            issuers, entry.waves = entry.waves, entry.waves & ~waves_allowing.get(0, 0)
            for allowance in sorted(waves_allowing):
                if allowance and (spending := waves_allowing[allowance] & issuers):
                    waves_allowing[allowance - 1] = waves_allowing.get(allowance - 1, 0) | spending
                    waves_allowing[allowance] ^= spending
                    if not waves_allowing[allowance]:
                        del waves_allowing[allowance]
        entries[:] = [entry for entry in entries if entry.waves]
        self.registers = 0
        for entry in self:
            self.registers |= entry.registers
