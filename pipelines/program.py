"""What a pipeline hands to the compiler and the runtime."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.signature import Signature
from ck_mlir.symbolic import Index
from ck_mlir.targets import Mma, Target

# Beside the signature's symbols, the entry of a grouped kernel knows these two.
GROUPS, TILES = "_groups", "_tiles"


class Compiled(Protocol):
    """What a pipeline may look at to see that its schedule was applied."""

    @property
    def hsaco(self) -> bytes | None: ...
    @property
    def assembly(self) -> str | None: ...
    @property
    def configured(self) -> str: ...


@dataclass(frozen=True)
class Dispatch:
    """One launch of one kernel."""

    symbol: str
    grid: Index
    threads: int
    lds_bytes: int = 0
    mma: Mma | None = None  # the matrix instruction of its main loop, if it has one


@dataclass(frozen=True)
class Entry:
    """An exported function, `(!hal.buffer..., i64...)`, which returns its buffers.

    It takes a buffer for each tensor of the signature and each workspace, then the bits of each scalar,
    then the value of each symbol. A buffer starts at the tensor's aligned address.

    If `group_tiles` is set, one call serves all groups. It then takes a table in place of the tensors,
    and `GROUPS` and `TILES` in place of the numbers. The table has a row of int64 per group: the tiles
    of all earlier groups, then the address of each tensor, then the numbers as above.
    """

    function: str
    multiples: Mapping[str, int] = field(default_factory=dict)  # what must divide the symbols
    workspaces: tuple[Index, ...] = ()  # in bytes
    dispatches: tuple[Dispatch, ...] = ()  # empty where IREE decides them
    group_tiles: Index | None = None
    counters: tuple[Index, ...] = ()  # what the kernels count in 32 bits


@dataclass(frozen=True)
class Program:
    signature: Signature
    target: Target
    schedule: Schedule  # with every field that applies filled in
    stages: Mapping[str, str]  # the module after each stage; the last is the compiler's input
    flags: tuple[str, ...]
    entries: tuple[Entry, ...]  # a call takes the first whose `multiples` it meets
    note: str = ""  # what a user should know about how it was lowered
    max_dynamic_bytes: int | None = None  # the most that a tensor with run-time sizes may span

    @property
    def module(self) -> str:
        return list(self.stages.values())[-1]
