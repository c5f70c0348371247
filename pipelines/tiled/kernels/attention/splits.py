"""Among how many workgroups a tile's keys are split, where the tiles alone would leave the chip idle."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.tiled.kernels.attention.results import FEW_SPLITS
from ck_mlir.pipelines.tiled.kernels.attention.tiles import Tiles
from ck_mlir.symbolic import Index, index, maximum, minimum

FEW_ROWS = 128
_MOST_SPLITS = 128
_FULL_ROUNDS = 3  # of the chip; so many tiles are not split
# Long sequences are split so finely that the shares fill the chip several times, and unequal lengths even out.
_MOST_ROUNDS, _ENOUGH_SPLITS = 8, 24


@dataclass(frozen=True)
class Splitter:
    tiles: Tiles  # not yet split
    units: int  # the workgroups that the chip holds at once
    is_amd: bool
    sizes: Mapping[str, int]  # typical ones

    def split(self, given: int | None, is_possible: bool) -> tuple[Tiles, int | None]:
        """The split tiles, and the schedule's `split_k`. Where lengths are not fixed, that is an upper limit."""
        if given and given > (_MOST_SPLITS if is_possible else 1):
            limit = _MOST_SPLITS if is_possible else "1 for gradients, which are summed in one order"
            raise ScheduleError(f"split_k={given} is too many for attention; the limit is {limit}. Leave it out.")
        if not (most := given or (is_possible and self._default())):
            return self.tiles, None
        chain, splits = self.tiles.chain, self._to_fill_the_chip(most)
        is_fixed = chain.keys.is_constant and not chain.visible.lookups
        least = 1 if is_fixed else max(self._least_keys // self.tiles.keys, 1)
        return replace(self.tiles, splits=index(most) if splits.is_constant else splits, least_blocks=least), most

    def _default(self) -> int | None:
        splits, count = self._to_fill_the_chip(_MOST_SPLITS), self.tiles.unsplit.evaluate(self.sizes)
        rows, keys = self.tiles.chain.typical_rows(self.sizes), self.tiles.chain.keys.evaluate(self.sizes)
        if rows <= FEW_ROWS:
            is_idle = count <= _FULL_ROUNDS * self.units
        else:  # the shares of many rows are costly to merge
            is_idle = 2 * count <= self.units and keys > 2 * rows
        if splits == 1 or not is_idle:
            return None
        if splits.is_constant:
            return int(splits)
        return FEW_SPLITS if _MOST_ROUNDS * self.units <= FEW_SPLITS * count else _MOST_SPLITS

    def _to_fill_the_chip(self, most: int) -> Index:
        count, keys = maximum(self.tiles.unsplit, 1), self.tiles.chain.keys
        fine = minimum(keys // max(16 * self._rows, 256), _ENOUGH_SPLITS)
        rounds = minimum(count, _MOST_ROUNDS * self.units) * fine // self.units
        shares = minimum(maximum(rounds, 1), _MOST_ROUNDS) * self.units
        return maximum(minimum(minimum(shares // count, keys // self._least_keys), most), 1)

    @property
    def _rows(self) -> int:
        return min(self.tiles.chain.rows.high, self.tiles.rows)

    @property
    def _least_keys(self) -> int:
        """The fewest keys in a split.

        On AMD, the queries and the partial results then add under a tenth to what it reads. Hopper's L2 hides those.
        """
        return min(max(96 * self._rows, 256), 768) if self.is_amd else 128
