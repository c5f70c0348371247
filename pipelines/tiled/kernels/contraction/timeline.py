"""The order of one step of the K loop.

LDS holds one tile, registers hold the next, and the one after is in flight. While a step's multiplies run, the rest
of its tile is read, the next tile replaces it between two barriers, and that one's first fragments are read.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

_LDS_LATENCY = 128  # cycles that a barrier should keep from the accesses which it waits for


Block = tuple[str, int, int]  # "block", the operand and the round


class Fragment(NamedTuple):
    operand: int  # 0 is A, 1 is B
    repeat: int
    k_slice: int


class Multiply(NamedTuple):
    a: Fragment
    b: Fragment
    part: int  # of the fragments, which may feed several multiplies


class Read(NamedTuple):
    fragment: Fragment
    is_ahead: bool  # of the next step's tile


class Scale(NamedTuple):
    """Add the sum of two fragments' products, times their scales, to its accumulator."""

    a: Fragment
    b: Fragment


class Refill(NamedTuple):
    """Write one block of the next tile to LDS, and start to load that block of the tile after it."""

    block: Block


BARRIER, URGENT, RELAXED = "barrier", "urgent", "relaxed"  # the last two set the wave's priority
AWAIT_READS = "await reads"
_RESULT_LATENCY = 2  # multiplies that should come between one and a use of its result


@dataclass(frozen=True)
class Timeline:
    repeats: tuple[int, int]
    k_slices: int
    parts: int
    mma_cycles: int
    blocks: Sequence[Block]
    is_direct: bool  # loads go straight to a second buffer in LDS, and one barrier per step is enough
    is_lean: bool  # registers are short, so a fragment of A is only read once the one that it replaces is used up
    is_halved: bool = False  # the one slice goes over half of B at a time, so that only that half is needed at once
    scales_sums: bool = False

    def fragments(self, k_slice: int) -> list[Fragment]:
        """In the order of first use."""
        a, b = ([Fragment(side, i, k_slice) for i in range(self.repeats[side])] for side in (0, 1))
        return [a[0], *b, *a[1:]]

    def first_fragments(self) -> list[Fragment]:
        """Those that are read during the step before."""
        return [x for x in self.fragments(0) if x.operand == 0 or x.repeat in self._columns()[0]]

    def _columns(self) -> list[range]:
        count = self.repeats[1]
        return [range(count // 2), range(count // 2, count)] if self.is_halved else [range(count)]

    def _multiplies(self) -> list[Multiply]:
        return [
            Multiply(Fragment(0, i, k_slice), Fragment(1, j, k_slice), part)
            for k_slice in range(self.k_slices)
            for columns in self._columns()
            for i in range(self.repeats[0])
            for part in range(self.parts)
            for j in columns
        ]

    def _scalings(self, multiplies: Sequence[Multiply]) -> list[tuple[float, Any]]:
        """A row's sums are scaled one by one while the next row is multiplied."""
        ends = [(time, x) for time, x in enumerate(multiplies) if self.scales_sums and x.part == self.parts - 1]
        width = len(self._columns()[0])
        return [
            (time + 1 + _RESULT_LATENCY + x.b.repeat % width * (self.parts - 1), Scale(x.a, x.b)) for time, x in ends
        ]

    def _own_reads(self, per_slice: int) -> list[tuple[float, Any]]:
        """Each slice of K is read while the one before it is multiplied."""
        gap = min(per_slice / (2 * sum(self.repeats)), 2)

        def time(position: int, fragment: Fragment) -> float:
            waits = self.is_lean and fragment.operand == 0
            return (fragment.repeat + 1) * per_slice / self.repeats[0] if waits else position * gap

        late = [x for x in self.fragments(0) if x not in self.first_fragments()]
        return [(i * gap, Read(fragment, is_ahead=False)) for i, fragment in enumerate(late)] + [
            ((k_slice - 1) * per_slice + time(i, fragment), Read(fragment, is_ahead=False))
            for k_slice in range(1, self.k_slices)
            for i, fragment in enumerate(self.fragments(k_slice))
        ]

    def intrawave(self) -> list[Any]:
        """Memory accesses are spread between one wave's multiplies."""
        multiplies = self._multiplies()
        total, slack = len(multiplies), min(_LDS_LATENCY / self.mma_cycles, len(multiplies) / 8)
        own_reads = self._own_reads(total // self.k_slices)
        emptied = max((time for time, _ in own_reads), default=0) + slack
        filled = max(total - min(sum(self.repeats), total / 4) - slack, emptied)
        gap = max(filled - slack - emptied, 0) / len(self.blocks)
        events = [
            *own_reads,
            (emptied, BARRIER),
            *((emptied + i * gap, Refill(x)) for i, x in enumerate(self.blocks)),
            (filled, BARRIER),
        ]
        if self.is_direct:
            events = [*own_reads, (filled, BARRIER), *((filled + i / 2, Refill(x)) for i, x in enumerate(self.blocks))]
        if self.is_lean:
            # With reads in flight throughout, each row of multiplies would otherwise need a wait of its own.
            events.append((0, AWAIT_READS))
        for i, fragment in enumerate(self.first_fragments()):
            last_use = max(time for time, multiply in enumerate(multiplies) if fragment in multiply)
            events.append((max(filled + i, last_use + 1), Read(fragment, is_ahead=True)))
        return _merged([*events, *self._scalings(multiplies)], multiplies)

    def interwave(self) -> list[Any]:
        """Multiplies run in one burst at high priority, and another wave's burst hides this one's accesses."""
        ahead = [Read(fragment, is_ahead=True) for fragment in self.first_fragments()]
        refills = [BARRIER, *map(Refill, self.blocks), *[BARRIER] * (not self.is_direct)]
        return [URGENT, *self.last_step(), RELAXED, *refills, *ahead]

    def last_step(self) -> list[Any]:
        multiplies = self._multiplies()
        return _merged([*self._own_reads(len(multiplies) // self.k_slices), *self._scalings(multiplies)], multiplies)


def _merged(events: Sequence[tuple[float, Any]], multiplies: Sequence[Multiply]) -> list[Any]:
    """An event at time t comes before multiply number t."""
    return [event for _, event in sorted([*events, *enumerate(multiplies)], key=lambda timed: timed[0])]
