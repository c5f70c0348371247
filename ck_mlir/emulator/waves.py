"""The state of a batch of waves, laid out so that one numpy operation runs an instruction for all."""

from typing import Literal

import numpy as np

from ck_mlir.emulator.chips import Chip, Queue
from ck_mlir.emulator.disassembler import Instruction
from ck_mlir.emulator.lds import Accesses, Lds
from ck_mlir.emulator.memory import POISON, GlobalMemory, Memory, poisoned
from ck_mlir.emulator.report import Tally
from ck_mlir.emulator.syntax import EXEC, SCALAR_REGISTERS
from ck_mlir.emulator.waits import Pending, Waits

Mask = np.ndarray | Literal[True]  # `True` means everything, which lets numpy take its fast path.


def unpack_lanes(registers: np.ndarray) -> np.ndarray:
    """[1 or 2, waves, 1] scalar registers as a [waves, lanes] mask."""
    return np.unpackbits(registers[..., 0].T.copy().view(np.uint8), axis=1, bitorder="little").view(bool)


def pack_lanes(mask: np.ndarray) -> np.ndarray:
    """A [waves, lanes] mask as [waves, 1] values with a bit for each lane."""
    return np.packbits(np.ascontiguousarray(mask), axis=1, bitorder="little").view(f"u{mask.shape[1] // 8}")


class Waves:
    """Whole workgroups' waves, of which the `selected` ones execute the current instruction.

    A vector register is a [waves, lanes] array and a scalar one [waves, 1], so they broadcast.
    A set of waves is a Python integer with a bit for each.
    """

    instruction: Instruction
    selected: int
    active: np.ndarray  # `selected` as a [waves, 1] mask.
    active_mask: Mask
    lanes: np.ndarray  # The lanes of selected waves that EXEC enables.
    lane_mask: Mask

    def __init__(
        self,
        chip: Chip,
        count: int,
        register_counts: dict[str, int],
        memory: GlobalMemory,
        lds: Lds,
        scratch_bytes: int,
        image_address: int,
        tally: Tally,
        checks: bool,
    ) -> None:
        self.chip = chip
        self.count = count
        self.size = chip.wave_size
        self.lane = np.arange(self.size, dtype=np.uint32)
        self.files = {file: np.full((n, count, self.size), POISON, np.uint32) for file, n in register_counts.items()}
        self.files["s"] = np.full((SCALAR_REGISTERS, count, 1), POISON, np.uint32)
        self.exec = self.files["s"][EXEC.index : EXEC.index + self.size // 32]
        self.scc = np.zeros((count, 1), bool)
        self.indexed_operands: frozenset[str] = frozenset()  # Set by s_set_gpr_idx_on.
        self.flushing = 0  # The waves whose float mode turns f32 subnormals into zero.
        self.memory = memory
        self.lds = lds
        self.scratch = Memory(poisoned(count * self.size * scratch_bytes))
        self.scratch_bytes = scratch_bytes
        self.image_address = image_address
        self.tally = tally
        self.checks = checks
        self.waits = Waits(chip.queues)
        self.selected = 0

    def select(self, waves: int) -> None:
        if waves != self.selected:
            self.selected = waves
            self.active = self.to_mask(waves)
            self.active_mask = True if waves.bit_count() == self.count else self.active
            self.exec_changed()

    def exec_changed(self) -> None:
        self.lanes = unpack_lanes(self.exec) & self.active
        self.lane_mask = True if self.lanes.all() else self.lanes

    def to_mask(self, waves: int) -> np.ndarray:
        packed = np.frombuffer(waves.to_bytes(-(-self.count // 8), "little"), np.uint8)
        return np.unpackbits(packed, count=self.count, bitorder="little").view(bool)[:, None]

    def those(self, condition: np.ndarray) -> int:
        """The selected waves for which a [waves, 1] condition holds."""
        return self.selected & int.from_bytes(np.packbits(condition, bitorder="little").tobytes(), "little")

    def set_scc(self, value: np.ndarray) -> None:
        np.copyto(self.scc, value, where=self.active_mask)

    def issue(self, queue: Queue, registers: int = 0, lds: Accesses = ()) -> None:
        """Note that the current instruction stays in flight until a wait covers it."""
        if self.checks:
            self.waits.issue(queue, Pending(self.instruction, self.selected, registers, lds))
