"""The order in which workgroups that stay take the tiles of rows."""

from __future__ import annotations

from ck_mlir.pipelines.tiled.kernels.rows.geometry import Geometry
from ck_mlir.pipelines.tiled.lang.builder import Builder
from ck_mlir.symbolic import Index, Mask, ceil_div, maximum, minimum, within


class Turns:
    """Of one worker. As a rule the tiles are dealt out in order.

    Ragged rows need their weights shifted, by the same amount in every `period`-th tile. So there the tiles are lined
    up in steps of `period`, which wrap around, and each worker takes a stretch of that line. With 7 tiles and a period
    of 2 it is 0 2 4 6 1 3 5. The period is a power of two, so the line has every tile if their number is odd. If it is
    even, the last tile stays out of that, and comes at the end.
    """

    def __init__(self, builder: Builder, geometry: Geometry, worker: Index) -> None:
        tiles, workers = geometry.row_tiles, geometry.workers
        self._builder, self._period, self._last = builder, geometry.period, tiles - 1
        self._odd = self._last // 2 * 2 + 1
        if self._period == 1:
            self._first, self._step = worker, workers
            self.count = builder.settle(ceil_div(tiles - minimum(worker, tiles), workers))
        else:
            each, more = tiles // workers, tiles % workers
            self._first, end = (builder.settle(x * each + minimum(x, more)) for x in (worker, worker + 1))
            self._step, self.count = 1, builder.settle(end - self._first)

    def tile(self, turn: Index) -> Index:
        """Past the end it is the last tile. Loading that for nothing is cheaper than a mask on every load."""
        place = self._first + turn * self._step
        if self._period == 1:
            return self._builder.settle(minimum(place, self._last))
        tile = self._builder.select(within(place, self._odd), place * self._period % self._odd, self._last)
        return self._builder.settle(tile, self._last.high)

    def starts_anew(self, turn: Index, tile: Index) -> Mask:
        """Whether this tile does not follow the one before by a period."""
        return within(minimum(minimum(turn, tile // self._period), maximum(self._odd - tile, 0)), 1)
