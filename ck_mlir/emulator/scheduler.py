"""Runs a batch of waves to its end."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from ck_mlir.emulator.faults import Fault, first_wave
from ck_mlir.emulator.isa import Outcome, Stop
from ck_mlir.emulator.program import Block, Program
from ck_mlir.emulator.waves import Waves


class Scheduler:
    """Waves at one pc run together. The lowest pc goes first, so that waves which parted meet again."""

    def __init__(self, program: Program, waves: Waves, workgroups: Sequence[int], entry: int) -> None:
        self._program = program
        self._waves = waves
        self._workgroups = workgroups
        size = waves.count // len(workgroups)
        self._members = [((1 << size) - 1) << (size * group) for group in range(len(workgroups))]
        self._live = (1 << waves.count) - 1
        # Both map the pc at which waves go on to those waves.
        self._ready = defaultdict(int, {entry: self._live})
        self._at_barrier: dict[int, int] = defaultdict(int)
        self._runs: Counter[tuple[Block, int]] = Counter()

    def run(self, max_instructions: int, poll: Callable[[], None]) -> None:
        waves = self._waves
        executed = np.zeros((waves.count, 1), np.int64)
        while self._ready:
            poll()
            pc = min(self._ready)
            waves.select(self._ready.pop(pc))
            block = self._program.block(pc)
            if block is None:
                raise Fault(f"control goes to {pc:#x}, outside the kernel's code", first_wave(waves.selected))
            self._advance(block, self._execute(block))
            self._runs[block, waves.selected] += 1
            executed += waves.active * len(block.steps)
            if executed.max() > max_instructions:
                raise Fault(
                    f"still running after {max_instructions} instructions; if that is no endless loop, "
                    "raise max_instructions",
                    int(executed.argmax()),
                )
        self._count()

    def _execute(self, block: Block) -> Outcome:
        waves, waits = self._waves, self._waves.waits
        outcome = None
        for waves.instruction, step in block.steps:
            if step.needs & waits.registers:
                waits.check(step.needs, waves.selected)
            outcome = step.run(waves)
        return outcome

    def _advance(self, block: Block, outcome: Outcome) -> None:
        selected = self._waves.selected
        if isinstance(outcome, Stop):
            if outcome is Stop.BARRIER:
                self._at_barrier[block.end] |= selected
            else:
                self._live &= ~selected
            self._open_barriers(selected)
            return
        for pc, waves in outcome or [(block.end, selected)]:
            if waves:
                self._ready[pc] |= waves

    def _open_barriers(self, arrived: int) -> None:
        """Release each workgroup whose waves have all reached a barrier or ended."""
        running = self._live & ~sum(self._at_barrier.values())
        groups = [g for g, members in enumerate(self._members) if members & arrived and not members & running]
        released = sum(self._members[group] for group in groups)
        unordered = self._waves.waits.pass_barrier(released)
        if self._waves.checks:
            self._waves.lds.close_interval(groups, unordered)
        for pc, waiting in list(self._at_barrier.items()):
            if waiting & released:
                self._ready[pc] |= waiting & released
                self._at_barrier[pc] &= ~released

    def _count(self) -> None:
        tally = self._waves.tally
        for (block, waves), runs in self._runs.items():
            for mnemonic, count in block.opcodes.items():
                tally.opcodes[mnemonic] += count * runs * waves.bit_count()
            if mmas := sum(n for mnemonic, n in block.opcodes.items() if mnemonic.startswith(("v_mfma", "v_wmma"))):
                for workgroup, members in zip(self._workgroups, self._members, strict=True):
                    tally.mma_counts[workgroup] += mmas * runs * (waves & members).bit_count()
