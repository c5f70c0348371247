"""What `ck.verify` asks about an op: the bounds of its results, and the data that shows its faults."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ck_mlir.targets import Target
from ck_mlir.verification.intervals import Interval
from ck_mlir.verification.pieces import Region

Inputs = Sequence[Any]  # a host array or a scalar for each input of the signature
Subject = TypeVar("Subject")


class Data(enum.Enum):
    """What a bound may take for granted."""

    GIVEN = enum.auto()  # nothing: it is the user's
    RANDOM = enum.auto()  # that it is in no particular order, so partial sums stay near the size of the result
    WHOLE = enum.auto()  # the same, and that it is likely to be small integers times a power of two


@dataclass(frozen=True)
class Run:
    """One call of a kernel, or one group of it."""

    inputs: Inputs
    olds: Sequence[np.ndarray | None]  # for each result, what its tensor held, where that matters
    shapes: Sequence[tuple[int, ...]]  # of the results
    data: Data
    target: Target
    sums_shortly: bool = False  # whether the kernel has a matrix instruction that does

    @property
    def old(self) -> np.ndarray | None:
        return self.olds[0]


class Piece(NamedTuple):
    """The values that a part of one result may have."""

    result: int
    where: Region
    bounds: Interval
    allows: Callable[..., np.ndarray] | None = None  # decides in their place, where it knows more than they can hold


class Recipe(NamedTuple):
    """How to turn random inputs into those of a further run. Groups share scalars, so those may not be drawn anew."""

    name: str  # completes "It was run on ..."
    data: Data
    make: Callable[[Inputs, np.random.Generator], Inputs]


class Oracle(Generic[Subject]):
    """Knows one kind of op. `registry.py` says which."""

    reads_outputs = False  # whether any result may depend on what its tensor held, and not just one that accumulates

    def __init__(self, op: Subject) -> None:
        self.op = op

    def bounds(self, run: Run) -> Iterator[Piece]:
        """Pieces that cover every result, each small enough to hold in float64 many times over."""
        raise NotImplementedError

    def valid(self, inputs: Inputs, random: np.random.Generator) -> Inputs:
        """Random inputs, changed where the op does not take just any numbers."""
        return inputs

    def recipes(self, inputs: Inputs) -> Iterator[Recipe]:
        """The further runs that show what a run on these random inputs would hide."""
        return iter(())
