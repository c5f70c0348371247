"""Who holds which element of a tile.

A register's number and a thread's number are each read as mixed-radix digits, and each digit steps along one axis.
Take 8 threads with 4 registers each, and a tile of 2 rows and 16 columns:

    Layout().in_registers(COLUMN, 2).across_threads(COLUMN, 4).across_threads(ROW, 2).in_registers(COLUMN, 2)

Each call repeats all that came before it. Here is the thread, then the register, that holds each element:

    column   0    1    2    3    4    5    6    7    8    9    10   11   12   13   14   15
    row 0   0:0  0:1  1:0  1:1  2:0  2:1  3:0  3:1  0:2  0:3  1:2  1:3  2:2  2:3  3:2  3:3
    row 1   4:0  4:1  5:0  5:1  6:0  6:1  7:0  7:1  4:2  4:3  5:2  5:3  6:2  6:3  7:2  7:3

So `at(5, 2)` is row 1, column 10, and `vector_width(COLUMN)` is 2: a thread can load two columns at once. After a sum
along the columns the layout is `without(COLUMN)`, in which threads 0 to 3 all hold row 0 in their one register.

A thread's low digits are its lane, and its high digits are its wave. Sizes need not be powers of two.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ck_mlir.symbolic import Index, Mask, all_of, index, within


@dataclass(frozen=True)
class Digit:
    axis: str | None  # None where the threads that differ in this digit hold the same elements
    size: int
    stride: int = 0  # how far one step of it moves along the axis

    def split(self, extents: Mapping[str, int]) -> tuple[tuple[Digit, ...], tuple[Digit, ...]]:
        """The part of it that stays within `extents`, and the part that steps beyond them. Either may be empty."""
        if self.axis is None or self.axis not in extents:
            return (self,), ()
        steps = min(-(-extents[self.axis] // self.stride), self.size)
        assert self.size % steps == 0, f"{extents} cuts {self} unevenly"
        low, high = replace(self, size=steps), Digit(self.axis, self.size // steps, self.stride * steps)
        return (low,) * (low.size > 1), (high,) * (high.size > 1)


@dataclass(frozen=True)
class Layout:
    registers: tuple[Digit, ...] = ()  # the fastest digit first
    threads: tuple[Digit, ...] = ()

    @staticmethod
    def in_memory_order(extents: Mapping[str, int], width: int) -> Layout:
        """Each thread holds one run of `width`, and the next thread the next. The first axis is the fastest."""
        layout = Layout().in_registers(next(iter(extents)), width)
        for axis, extent in extents.items():
            layout = layout.across_threads(axis, extent // layout.extent(axis))
        return layout

    def in_registers(self, axis: str, count: int, stride: int | None = None) -> Layout:
        """This layout `count` times along `axis`, in further registers. By default the repeats adjoin."""
        return replace(self, registers=self.registers + self._digit(axis, count, stride))

    def across_threads(self, axis: str | None, count: int, stride: int | None = None) -> Layout:
        """Likewise, in further threads. With no axis, those hold copies."""
        return replace(self, threads=self.threads + self._digit(axis, count, stride))

    def _digit(self, axis: str | None, count: int, stride: int | None) -> tuple[Digit, ...]:
        if count == 1:
            return ()
        return (Digit(axis, count, 0 if axis is None else stride or self.extent(axis)),)

    def without(self, *axes: str) -> Layout:
        """The layout of what a reduction along `axes` leaves, or of a value that is the same all along them."""
        threads = (Digit(None, digit.size) if digit.axis in axes else digit for digit in self.threads)
        return Layout(tuple(digit for digit in self.registers if digit.axis not in axes), tuple(threads))

    def fastest(self, axis: str) -> Layout:
        """Each thread holds the same elements, but its registers run along `axis` first."""
        return replace(self, registers=tuple(sorted(self.registers, key=lambda digit: digit.axis != axis)))

    def split(self, extents: Mapping[str, int]) -> tuple[Layout, Layout]:
        """Cut the tile into parts of these extents: the layout within a part, and that of the parts' corners."""
        inner = outer = Layout()
        for digit in self.registers:
            low, high = digit.split(extents)
            inner = replace(inner, registers=inner.registers + low)
            outer = replace(outer, registers=outer.registers + high)
        for digit in self.threads:
            low, high = digit.split(extents)
            inner = replace(inner, threads=inner.threads + low + tuple(Digit(None, x.size) for x in high))
            outer = replace(outer, threads=outer.threads + tuple(Digit(None, x.size) for x in low) + high)
        return inner, outer

    def renamed(self, names: Mapping[str, str]) -> Layout:
        def rename(digits: Sequence[Digit]) -> tuple[Digit, ...]:
            return tuple(replace(x, axis=names[x.axis]) if x.axis and x.axis in names else x for x in digits)

        return Layout(rename(self.registers), rename(self.threads))

    @property
    def axes(self) -> frozenset[str]:
        return frozenset(digit.axis for digit in self.registers + self.threads if digit.axis)

    @property
    def register_count(self) -> int:
        return math.prod(digit.size for digit in self.registers)

    @property
    def thread_count(self) -> int:
        return math.prod(digit.size for digit in self.threads)

    def extent(self, axis: str) -> int:
        return 1 + sum((x.size - 1) * x.stride for x in self.registers + self.threads if x.axis == axis)

    def vector_width(self, axis: str) -> int:
        """How many consecutive registers hold consecutive positions along `axis`."""
        width = 1
        for digit in self.registers:
            if (digit.axis, digit.stride) != (axis, width):
                break
            width *= digit.size
        return width

    def at(self, thread: Index | int, register: Index | int = 0) -> Place:
        """Where in the tile the element lies that a thread has in a register."""
        found = Place()
        for number, digits in ((thread, self.threads), (register, self.registers)):
            for digit, place in place_values(digits):
                if digit.axis:
                    found[digit.axis] += number // place % digit.size * digit.stride
        return found

    @functools.cache  # noqa: B019 (layouts are few and small)
    def first_threads(self, count: int) -> list[dict[str, int]]:
        """`at` for each of so many threads, as plain numbers."""
        axes = sorted(self.axes)
        return [dict(zip(axes, offsets, strict=True)) for offsets in _offsets(self.threads, axes)[:count]]

    def is_first_copy(self, thread: Index) -> Mask:
        """Passes for exactly one of the threads that hold the same elements."""
        copying = ((digit, place) for digit, place in place_values(self.threads) if digit.axis is None)
        return all_of(within(thread // place % digit.size, 1) for digit, place in copying)

    @functools.cache  # noqa: B019
    def registers_for(self, other: Layout) -> tuple[int, ...]:
        """For each register of `other`, the one here that has its element. Axes that are missing here broadcast."""
        assert self.same_threads(other.without(*other.axes - self.axes)), f"{self} is not part of {other}"
        axes = sorted(self.axes)
        own = {offsets: number for number, offsets in enumerate(_offsets(self.registers, axes))}
        return tuple(own[offsets] for offsets in _offsets(other.registers, axes))

    def same_threads(self, other: Layout) -> bool:
        """Whether each thread's first element is the same in both."""
        axes = sorted(self.axes | other.axes)
        return self.threads == other.threads or _offsets(self.threads, axes) == _offsets(other.threads, axes)


class Place(dict[str, Index]):
    """Coordinates within a tile. They are 0 along any axis that the layout does not spread over."""

    def __missing__(self, axis: str) -> Index:
        return index(0)

    def shifted(self, distances: Mapping[str, Index | int]) -> Place:
        return Place({**self, **{axis: self[axis] + distance for axis, distance in distances.items()}})

    def from_origin(self, origin: Mapping[str, Index]) -> dict[str, Index]:
        """The coordinates in the whole problem, for a tile that starts at `origin`."""
        return dict(self.shifted(origin))


def place_values(digits: Sequence[Digit]) -> Iterator[tuple[Digit, int]]:
    """Each digit with its place value."""
    place = 1
    for digit in digits:
        yield digit, place
        place *= digit.size


def _offsets(digits: Sequence[Digit], axes: Sequence[str]) -> list[tuple[int, ...]]:
    """For each number that the digits can spell, how far it moves along each of `axes`."""
    table = [(0,) * len(axes)]
    for digit in digits:
        step = [digit.stride * (digit.axis == axis) for axis in axes]
        table = [tuple(x + i * dx for x, dx in zip(row, step, strict=True)) for i in range(digit.size) for row in table]
    return table
