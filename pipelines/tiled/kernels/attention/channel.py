"""The rings through which a `WarpgroupLoop`'s copying warpgroup hands tiles to the multiplying ones."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from ck_mlir.pipelines.tiled.arch.copy import RegisterCopy
from ck_mlir.pipelines.tiled.arch.hopper.copies import WgmmaCopy
from ck_mlir.pipelines.tiled.arch.hopper.product import Staged
from ck_mlir.pipelines.tiled.arch.hopper.ring import Ring
from ck_mlir.pipelines.tiled.lang.builder import Cell
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import Lds
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import Index, index, within


class Channel:
    """A ring, whose stages each hold a tile from each of these copies. It counts the stages that have been taken."""

    def __init__(
        self, kernel: KernelBuilder, lds: Lds, start: int, copies: Sequence[WgmmaCopy], stages: int, barriers: int
    ) -> None:
        *starts, end = itertools.accumulate((x.bytes for x in copies), initial=start)
        self._copies, self._buffers = copies, [x.buffer(kernel, lds, at) for x, at in zip(copies, starts, strict=True)]
        self.ring, self.bytes = Ring(kernel, lds, stages, barriers), end - start
        self._builder, self.stages, self._position = kernel.builder, stages, Cell(kernel.builder, 0)

    def _next(self) -> Index:
        last = 2 * self.stages - 1  # a barrier's phase repeats after two rounds
        position = self._builder.settle(self._position.get(), last)
        self._position.set(self._builder.select(within(position, last), position + 1, index(0)))
        return position

    def staged(self, position: Index) -> list[Staged]:
        distance = self._builder.settle(self.ring.stage(position)) * self.bytes
        return [(copy, buffer.moved(distance)) for copy, buffer in zip(self._copies, self._buffers, strict=True)]

    def begin(self, thread: Index, origin: Point, step: Index, axis: str, loads_early: bool) -> Callable[[], None]:
        """Do what needs no free stage, and return the rest. Tiles follow each other along `axis`."""
        fetched = []
        for copy, buffer in zip(self._copies, (x.as_thread(thread) for x in self._buffers), strict=True):
            for lookup in copy.lookups(buffer, origin, step, axis) if copy.is_wide else ():
                self._builder.integer(lookup.alone)
            is_early = loads_early and isinstance(copy, RegisterCopy)
            fetched.append(copy.fetch_all(buffer, origin, step) if is_early else None)

        def fill() -> None:
            position = self._next()
            self.ring.wait_until_free(position)
            for (copy, buffer), words in zip(self.staged(position), fetched, strict=True):
                copy.fill(buffer.as_thread(thread), origin, step, words)
            self.ring.mark_full(position, has_stored=any(isinstance(copy, RegisterCopy) for copy in self._copies))

        return fill

    def take(self) -> Index:
        """Wait for the next stage, and give its position."""
        position = self._next()
        self.ring.wait_until_full(position)
        return position

    def release(self, position: Index) -> None:
        self.ring.release_before(position + 1, is_due=index(1))
