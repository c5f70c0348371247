"""The online softmax: a workgroup keeps its queries in registers, and passes the keys and values through LDS."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from iree.compiler.dialects import arith

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.copy import Copy
from ck_mlir.pipelines.tiled.arch.product import RUN, WaveProduct
from ck_mlir.pipelines.tiled.graph.gemm import K, M, N
from ck_mlir.pipelines.tiled.graph.nodes import Constant, choose, loads
from ck_mlir.pipelines.tiled.kernels.attention.match import Attention
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.pipelines.tiled.lang.memory import Lds
from ck_mlir.pipelines.tiled.lang.tile import Tile, carrying
from ck_mlir.pipelines.tiled.lang.tile_view import TileView
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.signature import MAX_EXTENT
from ck_mlir.symbolic import Index, ceil_div, index, maximum, minimum, variable

_KEYS = N  # in the scores; the second product sums over them, and so calls them K
_MAXIMUM, _SUM = "arith.maxnumf", "arith.addf"  # a NaN score needs no NaN maximum to make its weight NaN


class OnlineSoftmax:
    def __init__(
        self,
        kernel: KernelBuilder,
        problem: Attention,
        tilings: tuple[Tiling, Tiling],
        copies: tuple[Copy, Copy],
        product: WaveProduct,
    ) -> None:
        self._kernel, self._problem, self._product, self._dtype = kernel, problem, product, product.instruction.mma.a
        self._scoring, self._averaging = tilings
        self._score_layout = product.accumulator(self._scoring.block[N])
        (self._score,) = self._scoring.guarded([problem.score])
        lds = Lds(kernel.builder, copies[0].bytes + copies[1].bytes)
        self._keys, self._values = (_Stream(x, kernel, lds, i * copies[0].bytes, product) for i, x in enumerate(copies))
        # Under a causal mask the last queries have the most to do, so they start first.
        self._origin = self._averaging.locate(kernel, self._averaging.tiles - 1 - kernel.workgroup)

    def emit(self) -> None:
        kernel, mma, steps, first = self._kernel, self._product.mma, self._steps(), index(0)
        queries, keys, values = self._queries(), self._keys, self._values
        start = (
            self._full(self._score_layout.without(_KEYS), self._problem.floor),
            self._full(self._score_layout, 0).reduce_registers(_SUM, _KEYS),
            self._full(self._product.accumulator(self._averaging.block[N]), 0),
        )
        in_flight = [*keys.fetch(self._at(first), first), *values.fetch(self._origin, first), *self._fetch_bias(first)]
        with carrying(kernel.builder, 0, steps, start, in_flight) as loop:
            (largest, total, accumulator), arrived, step = loop.tiles, iter(loop.values), loop.index
            following = kernel.builder.settle(minimum(step + 1, steps - 1))  # the last loads again, to spare a branch
            # Each barrier also ends the reads of the other tile, so that one buffer is enough for each.
            keys.stage(self._at(step), first, arrived)
            in_flight = keys.fetch(self._at(following), first)
            kernel.barrier()
            products = mma(queries, keys.buffer, self._full(self._score_layout, 0))
            values.stage(self._origin, step, arrived)
            in_flight += values.fetch(self._origin, following)
            scores = self._scores(step, products, arrived)
            in_flight += self._fetch_bias(following)
            scores = self._masked(step, scores)

            # Where a row's maximum grows, what was summed so far shrinks to match.
            before, largest = largest, largest.combine(_MAXIMUM, scores.reduce(_MAXIMUM, _KEYS))
            weights, shrink = self._exp(scores - largest), self._exp(before - largest)
            total = shrink * total + weights.reduce_registers(_SUM, _KEYS)
            accumulator, weights = accumulator * shrink, self._rounded(weights).renamed(**{_KEYS: K})
            kernel.barrier()
            accumulator = mma(weights, values.buffer, accumulator)

            loop.tiles, loop.values = [largest, total, accumulator], in_flight
        _, total, accumulator = loop.tiles
        self._store(accumulator, total.reduce(_SUM, _KEYS))

    def _steps(self) -> Index:
        """Up to the last tile of keys that any of the workgroup's queries sees."""
        keys = self._problem.scoring.extents[N]
        if (ahead := self._horizon()) is not None:
            keys = maximum(minimum(keys, self._origin[M] + self._scoring.block[M] + ahead), 1)
        return self._kernel.builder.settle(ceil_div(keys, self._scoring.block[N]))

    def _horizon(self) -> int | None:
        """If the mask is just n <= m + c, that constant."""
        match self._problem.visible.tests:
            case [(position, extent)] if extent == MAX_EXTENT:
                ahead = position - variable(M) + variable(N)
                return int(ahead) if ahead.is_constant else None
        return None

    def _at(self, step: Index) -> Point:
        """The origin of a step's scores."""
        return {**self._origin, N: step * self._scoring.block[N]}

    def _full(self, layout: Layout, number: float) -> Tile:
        width = RUN if N in layout.axes else 1
        return Tile.full(self._kernel, layout, number, self._problem.scoring.sum.type, width)

    def _queries(self) -> Tile:
        span, size = self._product.span, int(self._problem.scoring.extents[K])
        layout, node = self._product.a_operand(-(-size // span) * span), self._scoring.operand(0, self._dtype).node
        view = TileView(self._kernel, layout, K, RUN, {**self._origin, K: index(0)})
        return view.evaluate(node).broadcast(layout, RUN)

    def _score_view(self, step: Index) -> TileView:
        return TileView(self._kernel, self._score_layout, N, RUN, self._at(step))

    def _fetch_bias(self, step: Index) -> list[Value]:
        return self._score_view(step).fetch(loads(self._score))

    def _scores(self, step: Index, products: Tile, bias: Iterator[Value]) -> Tile:
        view = self._score_view(step)
        view.known[self._problem.scoring.sum] = products
        view.receive(loads(self._score), bias)
        return view.evaluate(self._score).broadcast(products.layout, RUN)

    def _masked(self, step: Index, scores: Tile) -> Tile:
        """Minus infinity for hidden keys and past the last one. Tiles that have neither branch around this."""
        mask, given = self._problem.visible & self._scoring.inside(N), self._problem.scoring.sum
        if mask.is_always:
            return scores

        def hidden() -> Sequence[Value]:
            view = self._score_view(step)
            view.known[given] = scores
            return view.evaluate(choose(mask, given, Constant(given.type, -math.inf))).runs

        if not self._problem.visible.is_always and self._horizon() is None:
            return scores.holding(hidden())
        # The first query and the last key fail if any pair does.
        corner = {M: self._origin[M], N: (step + 1) * self._scoring.block[N] - 1}
        return scores.holding(self._kernel.builder.unless(mask.substitute(corner), scores.runs, hidden))

    def _exp(self, x: Tile) -> Tile:
        # Scaling before the maximum is subtracted would save an instruction. But under a bias such as -1e9, its
        # rounding would overflow the weights.
        return (x * math.log2(math.e)).each(self._kernel.exp2)

    def _rounded(self, weights: Tile) -> Tile:
        return weights.map(lambda run: arith.truncf(vectors.of(RUN, mlir.element(self._dtype)), run))

    def _store(self, accumulator: Tile, total: Tile) -> None:
        problem, tiling = self._problem, self._averaging
        (store,) = problem.averaging.stores
        known = {problem.averaging.sum: accumulator, problem.total: total}
        view = TileView(self._kernel, accumulator.layout, N, RUN, self._origin, known)  # type: ignore[arg-type]
        view.store(store, view.evaluate(*tiling.guarded([store.value])), tiling.inside(M, N))


class _Stream:
    """The tiles of K or of V, on their way through one buffer in LDS."""

    def __init__(self, copy: Copy, kernel: KernelBuilder, lds: Lds, start: int, product: WaveProduct) -> None:
        self._copy, self.buffer = copy, copy.buffer(kernel, lds, start, product.b_fragment)

    def fetch(self, origin: Point, step: Index) -> list[Value]:
        return [x for round_ in range(self._copy.rounds) for x in self._copy.fetch(self.buffer, origin, step, round_)]

    def stage(self, origin: Point, step: Index, arrived: Iterator[Value]) -> None:
        """Takes as many words from `arrived` as `fetch` gave."""
        for round_ in range(self._copy.rounds):
            words = list(itertools.islice(arrived, self._copy.addresses // self._copy.rounds))
            self._copy.stage(self.buffer, origin, step, round_, words)
