"""Which tiles, and which steps along K, each workgroup takes.

Where workgroups share a tile and are no cluster, each writes its partial sums to a slot of a workspace, and a second
kernel adds them in the order of K. So no workgroup waits for another, and the bits do not depend on the order in which
they ran.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import ALWAYS, Index, Mask, Varies, ceil_div, index, maximum, minimum, within


@dataclass(frozen=True)
class Work:
    """Steps [first, stop) of one tile; never none."""

    origin: Point
    first: Index
    stop: Index
    is_whole: Mask | None = ALWAYS  # whether these are all of the tile's steps; None if they never are
    slot: Index | None = None  # where the sums go if they are not


@dataclass(frozen=True)
class Shares:
    """The slots that hold a tile's partial sums, in the order of K."""

    count: Index
    slot: Callable[[Index], Index]
    is_shared: Mask = ALWAYS  # if not, one workgroup has finished the tile


class Partition(ABC):
    grid: Index
    slots = index(0)
    shared_tiles = index(0)  # the first so many tiles may be shared
    repeats = False  # whether a workgroup may take more than one piece of work

    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling

    @abstractmethod
    def work(self, kernel: KernelBuilder) -> AbstractContextManager[Work]:
        """The body runs once for each piece of this workgroup's work."""

    @abstractmethod
    def busiest(self, units: int) -> Index:
        """The steps of the compute unit that has the most, of so many."""

    def shares(self, kernel: KernelBuilder, tile: Index) -> Shares:
        raise AssertionError("no tile is shared")

    def _worker(self, kernel: KernelBuilder) -> Index:
        """The workgroup, renumbered so that those which share an L2 cache are consecutive."""
        caches, number = kernel.target.l2_caches, kernel.workgroup
        cache = number % caches
        renumbered = cache * (self.grid // caches) + minimum(cache, self.grid % caches) + number // caches
        return kernel.builder.settle(renumbered, self.grid.high - 1)


class DataParallel(Partition):
    """One tile at a time. With `resident`, that many workgroups stay and take the items in turn."""

    def __init__(self, tiling: Tiling, resident: int | None, pieces: int = 1) -> None:
        super().__init__(tiling)
        self._pieces, self._items = pieces, tiling.tiles * pieces
        self.grid = self._items if resident is None else minimum(self._items, resident)
        self.repeats = self.grid != self._items

    def busiest(self, units: int) -> Index:
        return ceil_div(self._items, units) * ceil_div(self.tiling.steps, self._pieces)

    @contextmanager
    def _item(self, kernel: KernelBuilder) -> Iterator[Index]:
        if not self.repeats:
            yield self._worker(kernel)
            return
        with kernel.builder.loop(self._worker(kernel), self._items, self.grid, varies=Varies.TILE) as items:
            yield items.index

    @contextmanager
    def work(self, kernel: KernelBuilder) -> Iterator[Work]:
        with self._item(kernel) as tile:
            yield Work(self.tiling.locate(kernel, tile), index(0), self.tiling.steps)


class SplitK(DataParallel):
    """Each tile's steps are cut into the same number of pieces, which differ by at most one step."""

    def __init__(self, tiling: Tiling, resident: int | None, pieces: int) -> None:
        super().__init__(tiling, resident, pieces)
        self.slots, self.shared_tiles = self._items, tiling.tiles

    @contextmanager
    def work(self, kernel: KernelBuilder) -> Iterator[Work]:
        builder, tiles, steps = kernel.builder, self.tiling.tiles, self.tiling.steps
        with self._item(kernel) as item:
            origin = self.tiling.locate(kernel, item % tiles)
            piece = builder.settle(item // tiles, self._pieces - 1)
            with builder.when(within(piece, steps)):
                first, stop = (builder.settle(_share(steps, self._pieces, piece + i), steps.high) for i in (0, 1))
                yield Work(origin, first, stop, None, item)

    def shares(self, kernel: KernelBuilder, tile: Index) -> Shares:
        return Shares(minimum(self.tiling.steps, self._pieces), lambda piece: piece * self.tiling.tiles + tile)


class SplitInCluster(Partition):
    """As `SplitK`, but consecutive workgroups share a tile, and the main loop adds up their sums.

    Where there are more of them than steps, the last ones repeat a step, and their sums must be left out.
    """

    def __init__(self, tiling: Tiling, pieces: int) -> None:
        super().__init__(tiling)
        self._pieces, self.grid = pieces, tiling.tiles * pieces

    def busiest(self, units: int) -> Index:
        return ceil_div(self.grid, units) * ceil_div(self.tiling.steps, self._pieces)

    @contextmanager
    def work(self, kernel: KernelBuilder) -> Iterator[Work]:
        settle, steps, pieces = kernel.builder.settle, self.tiling.steps, self._pieces
        origin = self.tiling.locate(kernel, settle(kernel.workgroup // pieces, self.tiling.tiles.high - 1))
        piece = settle(minimum(kernel.workgroup % pieces, steps - 1))
        first, stop = (settle(_share(steps, pieces, piece + i), steps.high) for i in (0, 1))
        yield Work(origin, first, stop)


class StreamK(Partition):
    """The first tiles' steps form one line that is cut evenly, across tile borders. The other tiles stay whole."""

    repeats = True

    def __init__(self, tiling: Tiling, grid: int, select: int) -> None:
        super().__init__(tiling)
        self.grid = index(grid)
        if select:
            self.shared_tiles = minimum(tiling.tiles, (select - 1) * grid + tiling.tiles % grid)
        self._line = self.shared_tiles * tiling.steps
        # Only the first and the last piece of a workgroup's stretch can be part of a tile.
        self.slots = minimum(self._line, grid) * 2

    def busiest(self, units: int) -> Index:
        whole = ceil_div(self.tiling.tiles - self.shared_tiles, self.grid) * self.tiling.steps
        return (ceil_div(self._line, self.grid) + whole) * ceil_div(self.grid, units)

    @contextmanager
    def work(self, kernel: KernelBuilder) -> Iterator[Work]:
        builder, steps, worker = kernel.builder, self.tiling.steps, self._worker(kernel)
        start, end = (builder.settle(_share(self._line, self.grid, worker + i)) for i in (0, 1))
        first_tile = builder.settle(start // steps)
        streamed = builder.settle(ceil_div(end, steps) - first_tile)
        whole = builder.settle(self.tiling.tiles - self.shared_tiles + self.grid - 1 - worker) // self.grid
        with builder.loop(0, streamed + whole, varies=Varies.TILE) as pieces:
            piece, is_streamed = pieces.index, within(pieces.index, streamed)
            later_tile = self.shared_tiles + worker + (piece - streamed) * self.grid
            tile = builder.settle(
                builder.select(is_streamed, first_tile + piece, later_tile), self.tiling.tiles.high - 1
            )
            first = builder.settle(builder.select(is_streamed, maximum(start - tile * steps, 0), index(0)), steps.high)
            stop = builder.settle(builder.select(is_streamed, minimum(end - tile * steps, steps), steps), steps.high)
            origin = self.tiling.locate(kernel, tile)
            is_whole = ALWAYS if self.slots == 0 else within(steps - stop + first, 1)
            yield Work(origin, first, stop, is_whole, 2 * worker + minimum(piece, 1))

    def shares(self, kernel: KernelBuilder, tile: Index) -> Shares:
        builder, steps = kernel.builder, self.tiling.steps
        short, longer = self._line // self.grid, self._line % self.grid

        def owner(step: Index) -> Index:
            return builder.settle(maximum(step // (short + 1), maximum(step - longer, 0) // maximum(short, 1)))

        def slot(i: Index) -> Index:
            began_earlier = within(_share(self._line, self.grid, first + i), tile * steps)
            return 2 * (first + i) + builder.select(began_earlier, index(1), index(0))

        first, last = owner(tile * steps), owner(tile * steps + steps - 1)
        return Shares(last - first + 1, slot, within(first, last))


def _share(total: Index, parts: Index | int, part: Index) -> Index:
    """Where a part starts when `total` is cut evenly, longer parts first."""
    return part * (total // parts) + minimum(part, total % parts)


def pieces_in_cluster(tiling: Tiling, schedule: Schedule) -> int:
    return min(schedule.split_k or 1, tiling.steps.high) if schedule.add_up == "cluster" else 1


def choose_partition(tiling: Tiling, schedule: Schedule, resident: int | None) -> Partition:
    if (pieces := pieces_in_cluster(tiling, schedule)) > 1:
        return SplitInCluster(tiling, pieces)
    if schedule.stream_k:
        assert schedule.stream_k.grid
        return StreamK(tiling, schedule.stream_k.grid, schedule.stream_k.select)
    pieces = min(schedule.split_k or 1, tiling.steps.high)
    return SplitK(tiling, resident, pieces) if pieces > 1 else DataParallel(tiling, resident)
