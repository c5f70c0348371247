"""A stage's expressions over one tile of a span."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from iree.compiler.dialects import arith

from ck_mlir import mlir
from ck_mlir.pipelines.combiners import identity
from ck_mlir.pipelines.tiled.graph.function import Store
from ck_mlir.pipelines.tiled.graph.nodes import Apply, Constant, Load, Node, Test, loads
from ck_mlir.pipelines.tiled.kernels.rows.ragged import Span
from ck_mlir.pipelines.tiled.kernels.rows.stage import COLUMN, PART, Total, inside
from ck_mlir.pipelines.tiled.lang import reduction, vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.tile_view import Access, TileView
from ck_mlir.pipelines.tiled.lang.view import Point, run_length
from ck_mlir.symbolic import ALWAYS, Mask

_EXTREMES = ("arith.maximumf", "arith.minimumf")


class Block:
    def __init__(self, kernel: KernelBuilder, view: TileView, origin: Point, span: Span, early: Sequence[Load]) -> None:
        """`early` are the stage's loads that start before any work does."""
        self._kernel, self.view, self._origin, self.span = kernel, view, origin, span
        self.loads = loads(*map(span.node, early))

    @property
    def accesses(self) -> list[Access]:
        return list(self.view.accesses(self.loads))

    @property
    def has_elements(self) -> Mask:
        """Whether any of this thread's columns is inside the span."""
        return inside({COLUMN: self.span.columns}).substitute(self._place(0))

    def _place(self, register: int) -> Point:
        return self.view.layout.at(self._kernel.thread, register).from_origin(self._origin)

    def share_rows_with(self, other: Block) -> None:
        """Take over all that it has of what is the same along a row."""
        self.view.known.update((x, tile) for x, tile in other.view.known.items() if COLUMN not in x.variables)

    def empty_part(self, total: Total) -> Tile:
        return self.own_part(replace(total, term=_identity(total.combiner, total)))

    def own_part(self, total: Total) -> Tile:
        """This thread's terms of a total, combined."""
        term, counts = self.span.node(total.term), inside({total.axis: self.span.length(total.extent)})
        width, is_hopper = self.view.width, self._kernel.target.family == "hopper"
        is_along_runs = self.view.layout.vector_width(total.axis) >= width
        # Hopper compares two 16-bit floats at once. So whole runs are combined first, and only the winners widened.
        if is_hopper and width > 1 and total.combiner in _EXTREMES and (narrow := _narrowed(term)):
            terms = _across_runs(total, self._masked(narrow, counts, total.combiner))
            terms = terms.map(lambda run: self._kernel.apply("arith.extf", vectors.of(width, total.type), [run], {}))
        elif not is_along_runs:
            terms = _across_runs(total, self._masked(term, counts, total.combiner))
        elif width == run_length(None, counts, total.axis, width) > 1:
            terms = self._totals_of_runs(total, self._whole(term), counts)
        else:
            terms = self._masked(term, counts, total.combiner)
        return terms.reduce_registers(total.combiner, total.axis) if is_along_runs else terms

    def _whole(self, node: Node) -> Tile:
        return self.view.evaluate(node).broadcast(self.view.layout, self.view.width)

    def _masked(self, term: Node, counts: Mask, combiner: str) -> Tile:
        choices = Test(mlir.integer(1), counts), term, _identity(combiner, term)
        return self._whole(Apply(term.type, "arith.select", operands=choices))

    def _totals_of_runs(self, total: Total, terms: Tile, counts: Mask) -> Tile:
        """Where runs count or not as a whole, one choice serves for each."""
        nothing, totals = mlir.constant(identity(total.combiner, total.type), total.type), []
        for number, run in enumerate(terms.runs):
            counted = self._kernel.builder.test(counts.substitute(self._place(number * terms.width)))
            own = reduction.pairwise(total.combiner, vectors.items(run))
            totals.append(vectors.pack([arith.select(counted, own, nothing)]))
        return Tile(self._kernel, replace(terms.layout, registers=terms.layout.registers[1:]), totals)

    def added_to(self, parts: Sequence[Tile], totals: Sequence[Total]) -> list[Tile]:
        return [
            part.combine(total.combiner, part.holding(self.own_part(total).runs))
            for part, total in zip(parts, totals, strict=True)
        ]

    def store(self, stores: Sequence[Store], is_first_part: Mask = ALWAYS) -> None:
        """All loads come first, as none can be moved above a store."""
        stores = [self.span.store(store) for store in stores]
        for store, tile in zip(stores, [self.view.evaluate(store.value) for store in stores], strict=True):
            is_shared = COLUMN not in store.loops and PART not in store.offset.variables
            self.view.store(store, tile, is_first_part if is_shared else ALWAYS)


def _across_runs(total: Total, terms: Tile) -> Tile:
    """Combines the runs that lie along the total's axis, element by element."""
    run, *others = terms.layout.registers
    along, apart = ([x for x in others if (x.axis == total.axis) == wanted] for wanted in (True, False))
    runs = terms.broadcast(replace(terms.layout, registers=(run, *along, *apart)), terms.width).runs
    count = math.prod(x.size for x in along)
    combined = [reduction.pairwise(total.combiner, runs[i : i + count]) for i in range(0, len(runs), count)]
    return Tile(terms.kernel, replace(terms.layout, registers=(run, *apart)), combined)


def _identity(combiner: str, like: Node) -> Node:
    return Constant(like.type, identity(combiner, like.type))


def _narrowed(term: Node) -> Node | None:
    """The 16-bit float that a term widens, perhaps with an infinity for padding."""
    match term:
        case Apply(name="arith.extf", operands=(narrow,)) if narrow.type.width == 16:
            return narrow
        case Apply(name="arith.select", operands=(test, wide, Constant() as padding)) if math.isinf(padding.value):
            if inner := _narrowed(wide):
                return replace(term, type=inner.type, operands=(test, inner, replace(padding, type=inner.type)))
    return None
