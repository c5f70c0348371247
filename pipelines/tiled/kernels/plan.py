"""How every family answers: with plans, best first."""

from __future__ import annotations

import collections
import enum
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from ck_mlir.dtypes import DType
from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.program import GROUPS, Entry
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.graph.function import Unsupported
from ck_mlir.pipelines.tiled.kernels.launcher import Executable, Launcher
from ck_mlir.pipelines.tiled.lang.memory import NEAR_BYTES, Region, regions_of
from ck_mlir.signature import Signature
from ck_mlir.symbolic import Index, maximum, minimum
from ck_mlir.targets import Target

TYPICAL_SIZE, _TYPICAL_GROUPS = 4096, 8  # stand in for what is left to run time


@dataclass(frozen=True)
class Request:
    """What a family plans for, beside the graph."""

    signature: Signature
    target: Target
    schedule: Schedule  # the fields that the user gave
    typical: Mapping[str, int] = field(default_factory=dict)  # values of the run-time sizes, where any are known

    @functools.cached_property
    def sizes(self) -> Mapping[str, int]:
        """A value for any run-time size, to estimate costs with."""
        groups = _TYPICAL_GROUPS if self.signature.grouped else 1
        sizes = {GROUPS: groups, **self.typical}
        if self.signature.promises:
            sizes = self.signature.nearest(dict.fromkeys(self.signature.free_sizes, TYPICAL_SIZE) | sizes) | sizes
        return collections.defaultdict(lambda: TYPICAL_SIZE, sizes)

    def refuse_fields(self, what: str, *used: str) -> None:
        for name, value in vars(self.schedule).items():
            if value is not None and name not in ("pipeline", *used):
                raise ScheduleError(
                    f"{name}={value!r} has no meaning for {what}, which takes {', '.join(used)}. Leave it out."
                )


class Workspace(NamedTuple):
    dtype: DType
    elements: Index

    @property
    def bytes(self) -> Index:
        return self.elements * self.dtype.size

    @property
    def region(self) -> Region:
        return Region(self.dtype, self.bytes.high > NEAR_BYTES)

    @property
    def near(self) -> Workspace:
        """With run-time sizes it gets 32-bit addresses, as the tensors do. Its bytes must then be a counter."""
        if self.elements.is_constant:
            return self
        return self._replace(elements=minimum(self.elements, NEAR_BYTES // self.dtype.size))


def shared(needs: Iterable[Mapping[str, Workspace]]) -> dict[str, Workspace]:
    """For launches that run one after another. Those of one name are one, as large as the largest."""
    workspaces: dict[str, Workspace] = {}
    for name, own in (item for need in needs for item in need.items()):
        earlier = workspaces.get(name, own)
        if earlier.dtype.size != own.dtype.size:
            raise Unsupported("two contractions keep partial results in types of different sizes")
        workspaces[name] = Workspace(own.dtype, maximum(earlier.elements, own.elements))
    return workspaces


class Bound(enum.Enum):
    """What a model expects to limit a kernel."""

    MATRIX = "the matrix units"
    LDS = "LDS"
    MEMORY = "memory"
    INSTRUCTIONS = "instructions"
    LATENCY = "latency"
    IDLE = "an idle chip"


class Plan(ABC):
    """One way to run a graph. Making one raises a `ScheduleError` if its schedule does not fit, and builds no IR."""

    schedule: Schedule  # with every field that applies filled in
    cost: tuple[float, ...]  # orders the plans of one graph, lowest first; it is never a time
    # A block that the user gives serves all variants of run-time sizes. The schedule's other fields are then chosen for
    # the general variant, which needs the most registers. A family sets this to have them chosen for the aligned one.
    prefers_aligned = False

    @property
    def bound(self) -> Bound | None:
        """A family that gives one has a model of time, and the last entry of `cost` is in proportion to that time."""
        return None

    @property
    def notes(self) -> Sequence[str]:
        """The slow paths that it takes, each with its remedy."""
        return ()

    def cost_for(self, request: Request) -> tuple[float, ...] | None:
        """Its cost at other typical sizes, if that is quicker to find than by planning again."""
        return None

    @property
    def workspaces(self) -> Mapping[str, Workspace]:
        return {}

    @property
    def counters(self) -> Sequence[Index]:
        """What its kernels count in 32 bits, beside their grids."""
        return ()

    @property
    def group_tiles(self) -> Index | None:
        """In a grouped function, the tiles of one group."""
        return None

    @property
    def tile_sizes(self) -> Sequence[tuple[Index, int]]:
        """Extents with their tiles' sizes, where it pays to have a variant for whole tiles."""
        return ()

    @abstractmethod
    def emit(self, launcher: Launcher, name: str) -> None:
        """Add its kernels, in the order of their launches."""

    def generate(self, executable: Executable, name: str, request: Request, multiples: Mapping[str, int]) -> Entry:
        """Add its kernels, and an entry function called `name` for the sizes that `multiples` divide."""
        workspaces = self.workspaces
        scratch = {key: x.region for key, x in workspaces.items()}
        launcher = Launcher(executable, request.target, request.signature, regions_of(request.signature) | scratch)
        self.emit(launcher, name)
        sizes = {key: x.bytes for key, x in workspaces.items()}
        return launcher.finish(name, multiples, sizes, self.group_tiles, self.counters)


T = TypeVar("T")
P = TypeVar("P", bound=Plan)


def fitting(candidates: Iterable[Schedule], make: Callable[[Schedule], Iterable[T]]) -> list[T]:
    """What `make` gives for the candidates that it does not refuse. If it refuses all, its first reason is raised."""
    made: list[T] = []
    refusals = []
    for candidate in candidates:
        try:
            made += make(candidate)
        except ScheduleError as refusal:
            refusals.append(refusal)
    if not made:
        raise refusals[0]
    return made


def rank(candidates: Iterable[Schedule], plans_for: Callable[[Schedule], Iterable[P]]) -> list[P]:
    """The plans of all candidates that fit, cheapest first."""
    return sorted(fitting(candidates, plans_for), key=lambda plan: plan.cost)
