"""What a caller tells the emulator, and what it hears back."""

from collections import Counter
from dataclasses import dataclass, field

Dim3 = tuple[int, int, int]


@dataclass(frozen=True)
class Options:
    """How to run a launch. Workgroups are numbered with x varying fastest."""

    checks: bool = True
    """Look for missing waits and LDS races. Bounds are checked in any case."""
    shuffle_seed: int | None = None
    """Run the workgroups in a random order, which reorders their atomics and stores."""
    workgroups: tuple[int, ...] | None = None
    """Run only these workgroups. Numbers beyond a launch's grid are skipped."""
    max_instructions: int = 10_000_000
    """Fault when any one wave has executed more than this."""


@dataclass(frozen=True)
class LaunchReport:
    """What one launch executed. An instruction counts once for each wave that executes it."""

    name: str
    grid: Dim3
    block: Dim3
    opcodes: Counter[str] = field(repr=False)
    mma_counts: tuple[int, ...] = field(repr=False)
    """Matrix instructions of each workgroup in the grid."""
    global_bytes_read: int
    global_bytes_written: int
    lds_bank_conflicts_by_pc: dict[int, int] = field(repr=False)
    """Extra LDS cycles of each LDS access that ran, keyed by its `Instruction.address`."""

    @property
    def instructions(self) -> int:
        return self.opcodes.total()

    @property
    def mma_count(self) -> int:
        return sum(self.mma_counts)

    @property
    def lds_bank_conflicts(self) -> int:
        return sum(self.lds_bank_conflicts_by_pc.values())


@dataclass
class Tally:
    """The counts of a launch that is still running."""

    opcodes: Counter[str] = field(default_factory=Counter)
    mma_counts: Counter[int] = field(default_factory=Counter)
    global_bytes_read: int = 0
    global_bytes_written: int = 0
    lds_bank_conflicts: Counter[int] = field(default_factory=Counter)
