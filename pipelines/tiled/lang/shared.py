"""A tile in LDS. Written in one layout and read in another, it moves elements between any threads."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from ck_mlir.dtypes import DType
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout, Place
from ck_mlir.pipelines.tiled.lang.memory import WIDEST, Lds
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.symbolic import ALWAYS, Index, Mask


@dataclass(frozen=True)
class SharedTile:
    kernel: KernelBuilder
    lds: Lds
    start: Index  # in bytes
    dtype: DType
    address: Callable[[Place], Index]  # of an element, in bytes from the start
    contiguous: str | None  # the axis along which aligned runs of up to 16 bytes lie together
    thread: Index  # this thread's number in the layouts

    def moved(self, distance: Index | int) -> Self:
        """The same arrangement, so many bytes further on."""
        return replace(self, start=self.start + distance)

    def as_thread(self, thread: Index) -> Self:
        return replace(self, thread=thread)

    def _width(self, layout: Layout) -> int:
        return math.gcd(layout.vector_width(self.contiguous), WIDEST // self.dtype.size) if self.contiguous else 1

    def _places(self, layout: Layout, corner: Mapping[str, Index | int] = {}) -> list[Place]:
        """Where each of this thread's accesses starts."""
        registers = range(0, layout.register_count, self._width(layout))
        return [layout.at(self.thread, register).shifted(corner) for register in registers]

    def write(self, tile: Tile, mask: Mask = ALWAYS) -> None:
        """The mask's variables are the tile's axes."""
        runs = tile.broadcast(tile.layout, self._width(tile.layout)).runs
        for place, run in zip(self._places(tile.layout), runs, strict=True):
            with self.kernel.builder.when(mask.substitute(place)):
                self.lds.write(self.start + self.address(place), run)

    def read(self, layout: Layout, width: int) -> Tile:
        count = self._width(layout)
        runs = [self.lds.read(self.start + self.address(place), count, self.dtype) for place in self._places(layout)]
        return Tile(self.kernel, layout, runs).broadcast(layout, width)

    def read_fragment(self, layout: Layout, corner: Mapping[str, Index | int]) -> Value:
        """One run of the part that begins at `corner`, as plain words, which a loop carries without repacking them."""
        size, places = self._width(layout) * self.dtype.size, self._places(layout, corner)
        return vectors.join([self.lds.read_words(self.start + self.address(place), size) for place in places])
