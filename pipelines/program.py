"""What a pipeline hands to the compiler and the runtime, and the one statement of the kernels' ABI."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Protocol

from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.signature import Signature
from ck_mlir.symbolic import Index, ceil_div, index, minimum
from ck_mlir.targets import Mma, Target

# Beside the signature's symbols, the entry of a grouped kernel knows these two.
GROUPS, TILES = "_groups", "_tiles"
POINTER_BYTES, WORD_BYTES = 8, 4


class Kind(enum.StrEnum):
    TENSOR = "tensor"  # its address, rounded down to `ALIGNMENT`
    WORKSPACE = "workspace"
    TABLE = "table"  # the address of the groups' table
    SCALAR = "scalar"  # its bits
    SIZE = "size"  # a run-time size, stride or offset


class Argument(NamedTuple):
    """One value that an entry is given.

    The entry's function takes a pointer as a `!hal.buffer` and a number as an i64. Its kernels take a pointer as it
    is, and a number as 32-bit words, the low one first.
    """

    kind: Kind
    name: str
    words: int = 0  # a pointer has none

    @property
    def is_pointer(self) -> bool:
        return not self.words


TABLE = Argument(Kind.TABLE, "table")
FIRST_TILE = Argument(Kind.SIZE, "_first_tile", 1)  # of a group: how many tiles all earlier groups have


def arguments_of(signature: Signature, workspaces: int = 0, by_table: bool = False) -> tuple[Argument, ...]:
    """What an entry takes, in order. Pointers come first, as IREE passes them.

    With `by_table` one call serves all groups, and each group finds its own values in a row of `TABLE`.
    """
    scratch = [Argument(Kind.WORKSPACE, f"workspace{number}") for number in range(workspaces)]
    if by_table:
        return (TABLE, *scratch, Argument(Kind.SIZE, GROUPS, 1), Argument(Kind.SIZE, TILES, 1))
    return (
        *(Argument(Kind.TENSOR, p.name) for p in signature.tensors),
        *scratch,
        *(Argument(Kind.SCALAR, p.name, -(-p.dtype.size // WORD_BYTES)) for p in signature.scalars),
        *(Argument(Kind.SIZE, name, 1) for name in signature.symbols),
    )


def columns_of(signature: Signature) -> tuple[Argument, ...]:
    """A group's row of `TABLE`. Each value is an int64."""
    return (FIRST_TILE, *arguments_of(signature))


def as_words(arguments: Sequence[Argument], values: Sequence[int]) -> list[int]:
    """The values of `arguments` as a kernel takes them."""
    return [
        value >> 8 * WORD_BYTES * word
        for argument, value in zip(arguments, values, strict=True)
        for word in range(argument.words or 1)
    ]


class Compiled(Protocol):
    """What a pipeline may look at to see that its schedule was applied."""

    @property
    def hsaco(self) -> bytes | None: ...
    @property
    def assembly(self) -> str | None: ...
    @property
    def configured(self) -> str: ...


class Workload(NamedTuple):
    """How a launch's work falls on the chip's compute units."""

    tiles: Index
    steps: Index  # of each tile
    busiest: Index  # the steps of the compute unit that has the most


@dataclass(frozen=True)
class Dispatch:
    """One launch of one kernel."""

    symbol: str
    grid: Index  # how many workgroups have work
    threads: int
    lds_bytes: int = 0
    mma: Mma | None = None  # the matrix instruction of its main loop, if it has one
    workload: Workload | None = None
    grid_width: int | None = None  # set by the launcher where the grid may be too long for one axis

    @property
    def grid_xy(self) -> tuple[Index, Index]:
        """The grid as it is launched. Workgroup (x, y) has the number `y * grid_width + x`."""
        if self.grid_width is None:
            return self.grid, index(1)
        return minimum(self.grid, self.grid_width), ceil_div(self.grid, self.grid_width)

    def dynamic_lds_bytes(self, target: Target) -> int:
        """What a launch must ask for. An HSACO states its kernels' LDS itself, and PTX does not."""
        return 0 if target.is_amd else self.lds_bytes


def widest_grid(target: Target, threads: int) -> int:
    """The most workgroups that a launch may have along x. HIP counts its threads in 32 bits."""
    return (2**32 - 1) // threads if target.is_amd else 2**31 - 1


class Limit(NamedTuple):
    """Bounds on an expression of the run-time sizes. Both are included."""

    measure: Index
    least: int
    most: int | None

    def holds(self, sizes: Mapping[str, int]) -> bool:
        value = self.measure.evaluate(sizes)
        return self.least <= value and (self.most is None or value <= self.most)


Region = tuple[Limit, ...]  # the sizes for which all of these hold


@dataclass(frozen=True)
class Expected:
    """What is known of the calls that a kernel with run-time sizes will get."""

    ranges: tuple[tuple[str, int, int], ...] = ()  # the least and the most of some sizes; others are served too
    is_aligned: bool | None = None  # if this is said, only the one variant is made

    @staticmethod
    def at(sizes: Mapping[str, int], is_aligned: bool | None = None) -> Expected:
        return Expected(tuple((name, size, size) for name, size in sizes.items()), is_aligned)


ANY_SIZES = Expected()


@dataclass(frozen=True)
class Entry:
    """An exported function, which launches its kernels in order and returns its buffers."""

    function: str
    arguments: tuple[Argument, ...]  # of the function, and of each of its kernels
    multiples: Mapping[str, int] = field(default_factory=dict)  # what must divide the symbols
    workspaces: tuple[Index, ...] = ()  # the bytes of each workspace among the arguments
    dispatches: tuple[Dispatch, ...] = ()  # empty where IREE decides them
    counters: tuple[Index, ...] = ()  # what the kernels count in 32 bits
    group_tiles: Index | None = None  # the tiles of one group, if it takes a table
    columns: tuple[Argument, ...] = ()  # of that table
    schedule: Schedule | None = None  # if it is not the program's
    regions: tuple[Region, ...] = ()  # its class of sizes, if it has one; it would be right for all others too

    def takes(self, sizes: Mapping[str, int]) -> bool:
        is_in_class = not self.regions or any(all(x.holds(sizes) for x in region) for region in self.regions)
        return is_in_class and all(sizes[name] % unit == 0 for name, unit in self.multiples.items())

    @cached_property
    def workspace_bytes(self) -> dict[str, Index]:
        names = [x.name for x in self.arguments if x.kind is Kind.WORKSPACE]
        return dict(zip(names, self.workspaces, strict=True))


@dataclass(frozen=True)
class Program:
    signature: Signature
    target: Target
    schedule: Schedule  # with every field that applies filled in; of several, that for the largest sizes
    stages: Mapping[str, str]  # the module after each stage; the last is the compiler's input
    flags: tuple[str, ...]
    entries: tuple[Entry, ...]  # a call goes to the first that takes its sizes
    note: str = ""  # what a user should know about how it was lowered
    max_dynamic_bytes: int | None = None  # the most that a tensor with run-time sizes may span

    @property
    def module(self) -> str:
        return list(self.stages.values())[-1]

    def with_notes(self, notes: Sequence[str]) -> Program:
        return replace(self, note=" ".join([self.note, *notes]).strip())
