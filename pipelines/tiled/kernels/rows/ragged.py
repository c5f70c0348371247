"""Rows that do not start at aligned addresses, such as those of 50,257 logits.

Each row is cut into a body of whole, aligned runs, and a few elements at its two ends, which are loaded singly.
Where a row's body starts differs from row to row. Its length does not.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ck_mlir.pipelines.tiled.graph.function import Store
from ck_mlir.pipelines.tiled.graph.loops import LONGEST, counter
from ck_mlir.pipelines.tiled.graph.nodes import Load, Node, loads, replaced, rewrite
from ck_mlir.pipelines.tiled.kernels.rows.stage import COLUMN, ROW, Stage, inside
from ck_mlir.pipelines.tiled.lang.view import Straddling
from ck_mlir.symbolic import Index, Mask, ceil_div, maximum, minimum, variable

_LEAST_RUNS = 16  # in a shorter row, the ends would cost more than the body saves


@dataclass(frozen=True)
class Span:
    """Some of each row's columns, numbered from 0. This class is all of them."""

    columns: Index

    def node(self, root: Node) -> Node:
        return root

    def store(self, store: Store) -> Store:
        return store

    def length(self, extent: Index) -> Index:
        """How many of a total's terms it has."""
        return extent

    @cached_property
    def period(self) -> int | None:
        """Rows that are this far apart have the same columns in it. None if that is not known of any."""
        return 1


@dataclass(frozen=True)
class _Cut(Span):
    whole: Index  # the row's length
    column: Index  # where in the row each of these columns lies

    def node(self, root: Node) -> Node:
        return replaced(rewrite([root], {COLUMN: self.column}, {})[root], self._loads(root))

    def _loads(self, root: Node) -> dict[Node, Node]:
        new = rewrite(loads(root), {COLUMN: self.column}, {})
        return {new[load]: self._load(load) for load in loads(root)}

    def _load(self, load: Load) -> Node:
        return replace(load, coordinates=(), offset=self._offset(load.offset), mask=self._mask(load.mask))

    def store(self, store: Store) -> Store:
        return replace(
            store, offset=self._offset(store.offset), mask=self._mask(store.mask), value=self.node(store.value)
        )

    def length(self, extent: Index) -> Index:
        return self.columns

    def _offset(self, offset: Index) -> Index:
        return offset.substitute({COLUMN: self.column})

    def _mask(self, mask: Mask) -> Mask:
        others = Mask(tuple(test for test in mask.tests if test not in inside({COLUMN: self.whole}).tests))
        moved = others.substitute({COLUMN: self.column})
        return moved & inside({COLUMN: self.columns}) if COLUMN in mask.variables else moved


@dataclass(frozen=True)
class _Body(_Cut):
    start: Index  # the offset of a row's first element
    width: int

    @cached_property
    def period(self) -> int | None:
        distances = (1 << bit for bit in range(self.width.bit_length()))
        moves = {rows: self.start.substitute({ROW: variable(ROW) + rows}) - self.start for rows in distances}
        return next((rows for rows, move in moves.items() if move.is_multiple_of(self.width)), None)

    def _offset(self, offset: Index) -> Index:
        if _starts_alike(offset, self.start, self.width):  # in this form it is plain to see that runs are aligned
            return offset - self.start + ceil_div(self.start, self.width) * self.width
        return super()._offset(offset)

    def _load(self, load: Load) -> Node:
        """A weight is aligned to the row's first column, so each run of the body straddles two of the weight's."""
        is_weight = _starts_alike(load.offset, 0, self.width) and load.mask == inside({COLUMN: self.whole})
        if not is_weight or _starts_alike(load.offset, self.start, self.width):
            return super()._load(load)
        runs = (Load(load.type, load.tensor, (), load.offset + i, self._mask(load.mask)) for i in (0, self.width))
        return Straddling(load.type, self.column - variable(COLUMN), operands=tuple(runs))


def _starts_alike(offset: Index, start: Index | int, width: int) -> bool:
    rest = offset - variable(COLUMN) - start
    return COLUMN not in rest.variables and rest.is_multiple_of(width)


def cut(stage: Stage, offsets: Sequence[Index], width: int) -> tuple[Span, Span] | None:
    """The body and the ends, if all of `offsets` walk along rows that are ragged in the same way."""
    start, whole = offsets[0] - variable(COLUMN), stage.columns
    extents = {*(total.extent for total in stage.totals), *(store.loops[COLUMN] for store in stage.element_stores)}
    is_far = stage.rows.is_constant and start.substitute({ROW: counter(ROW, stage.rows)}).high > LONGEST
    if is_far or extents != {whole} or not whole.is_constant or int(whole) < _LEAST_RUNS * width:
        return None
    if COLUMN in start.variables or not all(_starts_alike(offset, start, width) for offset in offsets):
        return None
    # One run less than would fit, so that the second of a weight's two runs lies inside it.
    head, length, column = start * (width - 1) % width, (whole // width - 1) * width, variable(COLUMN)
    is_tail = minimum(maximum(column - head + 1, 0), 1)
    return _Body(length, whole, column + head, start, width), _Cut(whole - length, whole, column + is_tail * length)
