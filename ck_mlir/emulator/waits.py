"""Finds a missing `s_waitcnt`.

The emulator completes every memory operation at once, so numbers alone would never show one.
This module remembers what real hardware might still have in flight.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ck_mlir.emulator.chips import Queue, Queues
from ck_mlir.emulator.disassembler import Instruction
from ck_mlir.emulator.faults import Fault, first_wave
from ck_mlir.emulator.syntax import register_name

if TYPE_CHECKING:
    from ck_mlir.emulator.lds import Access


@dataclass(slots=True)
class Pending:
    """An operation that some waves have issued and not yet waited for. Sets are bit sets."""

    instruction: Instruction
    waves: int
    registers: int
    lds: Sequence[tuple[int, "Access"]]  # By workgroup.


class Waits:
    """The operations in flight for a batch of waves, oldest first."""

    def __init__(self, queues: Queues) -> None:
        self.queues: dict[Queue, list[Pending]] = {queue: [] for queue in queues}
        self.registers = 0  # Those that any wave awaits; a quick filter for `check`.
        self._signalled = 0  # The waves between the two halves of a split barrier.
        self._after_signal: list[Pending] = []

    def __iter__(self) -> Iterator[Pending]:
        for entries in self.queues.values():
            yield from entries

    def issue(self, queue: Queue, operation: Pending) -> None:
        if operation.registers & self.registers:
            # A load may overwrite the result of an earlier one only if it cannot overtake it.
            self.check(operation.registers, operation.waves, exempt=None if queue.overtakes else queue)
        self._note_if_signalled(operation, self._signalled)
        entries = self.queues[queue]
        entries.append(operation)
        self.registers |= operation.registers
        if len(entries) % 256 == 0:  # Keeps the list short; `check` does this whenever it matters.
            self.wait(queue, queue.capacity, operation.waves)

    def check(self, registers: int, waves: int, exempt: Queue | None = None) -> None:
        """Fault if any of `waves` still awaits any of `registers`."""
        for queue, entries in self.queues.items():
            if len(entries) > queue.capacity:  # A wave stalls rather than overflow its counter, and LLVM relies on it.
                self.wait(queue, queue.capacity, waves)
            for entry in entries:
                if entry.registers & registers and entry.waves & waves and queue is not exempt:
                    raise Fault(
                        f"missing {queue.wait}: {register_name(entry.registers & registers)} "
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

    def signal(self, waves: int) -> None:
        """The first half of a split barrier. Other waves may now pass it, so it orders nothing that ends later."""
        if waves & self._signalled:
            raise Fault("it signals the barrier twice without waiting", first_wave(waves & self._signalled))
        self._signalled |= waves
        for entry in self:
            self._note_if_signalled(entry, waves)

    def require_signal(self, waves: int) -> None:
        if silent := waves & ~self._signalled:
            raise Fault("it waits for a barrier that it has not signalled", first_wave(silent))

    def pass_barrier(self, waves: int) -> list[Pending]:
        """The operations that a barrier, which `waves` now leave, has not ordered before what follows it."""
        unordered = [*self, *self._after_signal]
        self._signalled &= ~waves
        self._after_signal = [replace(x, waves=x.waves & ~waves) for x in self._after_signal if x.waves & ~waves]
        return unordered

    def _note_if_signalled(self, operation: Pending, signalled: int) -> None:
        if operation.lds and operation.waves & signalled:
            self._after_signal.append(replace(operation, waves=operation.waves & signalled))
