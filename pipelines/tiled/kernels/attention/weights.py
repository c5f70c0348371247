"""From a step's products to its weights: element by element, or by a softmax that is taken as the keys go by."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from iree.compiler.dialects import arith

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.graph.expressions import choose, compared, is_op
from ck_mlir.pipelines.tiled.graph.gemm import M, N
from ck_mlir.pipelines.tiled.graph.nodes import Apply, Constant, Node, Supplied, loads
from ck_mlir.pipelines.tiled.kernels.attention.chain import REPEAT
from ck_mlir.pipelines.tiled.kernels.attention.tiles import STOP, Tiles, Work
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.tile_view import TileView
from ck_mlir.symbolic import Index, Varies, index, variable, within

_KEYS = N
MAXIMUM, SUM = "arith.maxnumf", "arith.addf"  # a NaN score needs no NaN maximum to make its weight NaN
LOG2_E = math.log2(math.e)
_FAR_BELOW = -1e30  # a maximum that starts this low is never a real score's, so scaling it does no harm


class Weighed(NamedTuple):
    weights: list[Tile]  # for each sum, in f32
    state: list[Tile]
    shrink: Tile | None = None  # what was summed so far must be multiplied by this


class Weights:
    """Each weight is a function of its own products. `layout` is theirs, in runs of `width` keys."""

    def __init__(self, kernel: KernelBuilder, tiles: Tiles, work: Work, layout: Layout, width: int) -> None:
        self._kernel, self._chain, self._work, self._layout, self._width = kernel, tiles.chain, work, layout, width
        self._nodes = tiles.guarded([own.weight for own in self._chain.sums])
        self._type = self._nodes[0].type
        self._is_always_whole = self._chain.visible.is_always and self._chain.keys.is_multiple_of(tiles.keys)
        self._is_always_whole &= tiles.splits == 1 and self._chain.keys.is_constant

    def start(self) -> list[Tile]:
        """What a loop carries from step to step."""
        return []

    def fetch(self, step: Index) -> list[Value]:
        """Start to load what the weights need beside the products."""
        return self._view(step).fetch(loads(*self._nodes))

    def weigh(self, step: Index, products: Sequence[Tile], fetched: Iterator[Value], state: Sequence[Tile]) -> Weighed:
        return Weighed(self._hidden(step, self._evaluated(step, products, fetched), 0), [])

    def statistics(self, state: Sequence[Tile]) -> Mapping[Node, Tile]:
        """What the stores may use beside the sums."""
        return {}

    def _view(self, step: Index, known: Mapping[Node, Tile] = {}) -> TileView:
        return TileView(self._kernel, self._layout, _KEYS, self._width, self._work.at(step), known)

    def _evaluated(self, step: Index, products: Sequence[Tile], fetched: Iterator[Value]) -> list[Tile]:
        view = self._view(step, {x.result: tile for x, tile in zip(self._chain.products, products, strict=True)})
        view.receive(loads(*self._nodes), fetched)
        return [view.evaluate(node).broadcast(self._layout, self._width) for node in self._nodes]

    def _hidden(self, step: Index, tiles: Sequence[Tile], filler: float, factor: Tile | None = None) -> list[Tile]:
        """With `filler` for hidden keys, after a multiply by `factor`. Steps that are seen whole branch around this."""
        if self._is_always_whole and factor is None:
            return list(tiles)
        mask = self._chain.visible & within(variable(_KEYS), variable(STOP))
        given = [Supplied(self._type, f"unmasked{i}", frozenset((M, _KEYS))) for i in range(len(tiles))]

        def hidden() -> Sequence[Value]:
            view = self._view(step, {x: t * factor if factor else t for x, t in zip(given, tiles, strict=True)})
            return [run for x in given for run in view.evaluate(choose(mask, x, Constant(self._type, filler))).runs]

        plain = [run for tile in tiles for run in tile.runs]
        runs = iter(self._kernel.builder.unless(self._work.is_whole(step), plain, hidden))
        return [tile.holding([next(runs) for _ in tile.runs]) for tile in tiles]


class OnlineSoftmax(Weights):
    """Each row has a running maximum and a running total.

    Where the score is only the product times a scale, a scale from 0 to 1 waits until the maximum has been subtracted,
    and so shares a multiply with the exponential's own.
    """

    def __init__(self, kernel: KernelBuilder, tiles: Tiles, work: Work, layout: Layout, width: int) -> None:
        super().__init__(kernel, tiles, work, layout, width)
        assert self._chain.softmax
        self._softmax, (score,) = self._chain.softmax, self._nodes
        self._sums_abreast = 2 if kernel.target.family == "cdna" else 1  # CDNA adds two f32 in one instruction
        self._late: Tile | float = 1.0
        self._early: Tile | None = None
        if self._softmax.floor <= _FAR_BELOW and (scale := _scale_of(score)) is not None:
            self._put_off(scale, score.operands[0])

    def _put_off(self, scale: Node, product: Node) -> None:
        if isinstance(scale, Constant):
            if 0 < scale.value <= 1:
                self._nodes, self._late = [product], scale.value
            return
        # Any other scale is applied in the branch that masks, which each step then takes.
        view, zero, one = self._view(index(0)), Constant(self._type, 0), Constant(self._type, 1)
        tests = compared(arith.CmpFPredicate.OGT, scale, zero), compared(arith.CmpFPredicate.OLE, scale, one)
        waits = Apply(mlir.integer(1), "arith.andi", operands=tests)
        self._late = view.evaluate(Apply(self._type, "arith.select", operands=(waits, scale, one)))
        self._early = view.evaluate(Apply(self._type, "arith.select", operands=(waits, one, scale)))
        (flag,), (first, count), builder = (
            vectors.items(view.evaluate(waits).runs[0]),
            self._work.whole,
            self._kernel.builder,
        )
        count *= builder.bind(arith.extui(mlir.integer(32), flag), Varies.TILE, 1)
        self._nodes, self._work = [product], replace(self._work, whole=(first, builder.settle(count)))

    def start(self) -> list[Tile]:
        zeros = Tile.full(self._kernel, self._layout, 0, self._type, self._width)
        largest = Tile.full(self._kernel, self._layout.without(_KEYS), self._softmax.floor, self._type)
        return [largest, zeros.folded(SUM, _KEYS, self._sums_abreast)]

    def weigh(self, step: Index, products: Sequence[Tile], fetched: Iterator[Value], state: Sequence[Tile]) -> Weighed:
        before, total = state
        (scores,) = self._hidden(step, self._evaluated(step, products, fetched), -math.inf, self._early)

        largest = before.combine(MAXIMUM, scores.reduce(MAXIMUM, _KEYS))
        weights, shrink = self._exp(scores - largest), self._exp(before - largest)
        total = total.scaled_plus(shrink, weights.folded(SUM, _KEYS, self._sums_abreast))
        return Weighed([weights], [largest, total], shrink)

    def _exp(self, x: Tile) -> Tile:
        # Scaling before the maximum is subtracted would save an instruction. But under a bias such as -1e9, its
        # rounding would overflow the weights.
        return (x * (self._late * LOG2_E)).each(self._kernel.exp2)

    def statistics(self, state: Sequence[Tile]) -> Mapping[Node, Tile]:
        largest, total = state
        # A row that saw nothing keeps the floor.
        scaled = largest.map(_unless_floor, largest * self._late, self._softmax.floor)
        return {self._softmax.largest: scaled, self._softmax.total: total.reduce(SUM, _KEYS)}


def _unless_floor(raw: Value, scaled: Value, floor: Value) -> Value:
    return arith.select(arith.cmpf(arith.CmpFPredicate.OEQ, raw, floor), raw, scaled)


def _scale_of(score: Node) -> Node | None:
    if is_op(score, "arith.mulf") and isinstance(score.operands[0], Supplied):
        return score.operands[1] if score.operands[1].variables.isdisjoint((M, _KEYS, REPEAT)) else None
    return None


def weights_for(kernel: KernelBuilder, tiles: Tiles, work: Work, layout: Layout, width: int) -> Weights:
    return (OnlineSoftmax if tiles.chain.softmax else Weights)(kernel, tiles, work, layout, width)
