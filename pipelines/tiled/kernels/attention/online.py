"""The online softmax: a workgroup keeps its queries in registers, and passes the keys and values through LDS."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields

from iree.compiler import ir
from iree.compiler.dialects import arith

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.amd.staged import Tile, TileLayout
from ck_mlir.pipelines.tiled.graph.gemm import K, M, N
from ck_mlir.pipelines.tiled.kernels.attention.match import Attention
from ck_mlir.pipelines.tiled.kernels.attention.wave import RUN, Layout, Rows, Wave
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import Lds
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.pipelines.tiled.lang.view import Point, View, write_run
from ck_mlir.signature import MAX_EXTENT
from ck_mlir.symbolic import Index, ceil_div, index, maximum, minimum, variable


@dataclass
class _State:
    """What one step hands to the next."""

    largest: Rows  # each row's maximum score so far
    totals: Rows  # this lane's part of each row's sum of weights
    sums: Rows  # of weights times values
    keys: Rows  # the loads that are in flight for the next step
    values: Rows
    biases: Rows

    def flat(self) -> list[Value]:
        return [x for field in fields(self) for row in getattr(self, field.name) for x in row]

    def holding(self, values: Sequence[Value]) -> _State:
        remaining = iter(values)
        return _State(*(_each(lambda _: next(remaining), getattr(self, field.name)) for field in fields(self)))


class OnlineSoftmax:
    def __init__(
        self,
        kernel: KernelBuilder,
        problem: Attention,
        tilings: tuple[Tiling, Tiling],
        tiles: tuple[TileLayout, TileLayout],
        layout: Layout,
    ) -> None:
        self._kernel, self._problem, self._tile_layouts, self._dtype = kernel, problem, tiles, layout.mma.a
        self._scoring, self._averaging = tilings
        self._width = self._scoring.block[N]
        self._wave = Wave(kernel, layout, self._scoring.block[M] * layout.lanes // kernel.threads)
        lds = Lds(kernel.builder, tiles[0].bytes + tiles[1].bytes)
        self._keys, self._values = (Tile(kernel, x, lds, i * tiles[0].bytes, layout) for i, x in enumerate(tiles))
        self._score = View(kernel, self._scoring.guarded([problem.score]), N, RUN)
        # Under a causal mask the last queries have the most to do, so they start first.
        self._origin = self._averaging.locate(kernel, self._averaging.tiles - 1 - kernel.workgroup)

    def emit(self) -> None:
        kernel, wave, steps = self._kernel, self._wave, self._steps()
        queries = self._queries()
        state = _State(
            [[_number(self._problem.floor)] for _ in wave.rows],
            [[_number(0)] for _ in wave.rows],
            wave.zeros(self._averaging.block[N]),
            self._fetch_keys(index(0)),
            self._fetch_values(index(0)),
            self._fetch_biases(index(0)),
        )
        with kernel.builder.loop(0, steps, carry=state.flat()) as loop:
            state, step = state.holding(loop.values), loop.index
            following = kernel.builder.settle(minimum(step + 1, steps - 1))  # the last loads again, to spare a branch
            # Each barrier also ends the reads of the other tile, so that one buffer is enough for each.
            self._stage(self._keys, self._at_keys(step), index(0), state.keys)
            state.keys = self._fetch_keys(following)
            kernel.barrier()
            products = wave.multiply(queries, self._keys, wave.zeros(self._width))
            self._stage(self._values, self._origin, step, state.values)
            state.values = self._fetch_values(following)
            scores = self._scores(step, products, state.biases)
            state.biases = self._fetch_biases(following)
            weights = self._weigh(self._masked(step, scores), state)
            kernel.barrier()
            state.sums = wave.multiply(weights, self._values, state.sums)
            loop.values = state.flat()
        self._store(state.holding(loop.values))

    def _steps(self) -> Index:
        """Up to the last tile of keys that any of the workgroup's queries sees."""
        keys = self._problem.scoring.extents[N]
        if (ahead := self._horizon()) is not None:
            keys = maximum(minimum(keys, self._origin[M] + self._scoring.block[M] + ahead), 1)
        return self._kernel.builder.settle(ceil_div(keys, self._width))

    def _horizon(self) -> int | None:
        """If the mask is just n <= m + c, that constant."""
        match self._problem.visible.tests:
            case [(position, extent)] if extent == MAX_EXTENT:
                ahead = position - variable(M) + variable(N)
                return int(ahead) if ahead.is_constant else None
        return None

    def _points(self, origin: Point, axis: str, width: int) -> list[list[Point]]:
        """Where each of this lane's runs starts."""
        columns = self._wave.columns(width)
        return [[{**origin, M: origin[M] + row, axis: origin[axis] + x} for x in columns] for row in self._wave.rows]

    def _at_keys(self, step: Index) -> Point:
        return {**self._origin, N: step * self._width}

    def _queries(self) -> Rows:
        view = View(self._kernel, [self._scoring.operand(0, self._dtype).node], K, RUN)
        points = self._points({**self._origin, K: index(0)}, K, int(self._problem.scoring.extents[K]))
        return _each(lambda at: self._wave.operand(*view.finish(at, view.fetch(at))), points)

    def _fetch_keys(self, step: Index) -> Rows:
        rounds = range(self._tile_layouts[0].rounds)
        return [self._keys.fetch(self._at_keys(step), index(0), round_, index(0)) for round_ in rounds]

    def _fetch_values(self, step: Index) -> Rows:
        rounds = range(self._tile_layouts[1].rounds)
        return [self._values.fetch(self._origin, step, round_, index(0)) for round_ in rounds]

    def _fetch_biases(self, step: Index) -> Rows:
        return [self._score.fetch(at) for at in _flat(self._points(self._at_keys(step), N, self._width))]

    @staticmethod
    def _stage(tile: Tile, origin: Point, step: Index, fetched: Rows) -> None:
        for round_, words in enumerate(fetched):
            tile.stage(origin, step, round_, words)

    def _scores(self, step: Index, products: Rows, biases: Rows) -> Rows:
        fetched, product = iter(biases), self._problem.scoring.sum
        points = self._points(self._at_keys(step), N, self._width)
        return _each(lambda at, run: self._score.finish(at, next(fetched), {product: run})[0], points, products)

    def _masked(self, step: Index, scores: Rows) -> Rows:
        """Minus infinity for hidden keys and past the last one. Tiles that have neither branch around this."""
        mask = self._problem.visible & self._scoring.inside(N)
        if mask.is_always:
            return scores

        def hide(at: Point, run: Value) -> Value:
            return arith.select(self._score.passes(mask, at), run, mlir.constant(-math.inf, run.type))

        def hidden() -> list[Value]:
            return list(_flat(_each(hide, self._points(self._at_keys(step), N, self._width), scores)))

        if not self._problem.visible.is_always and self._horizon() is None:
            runs = iter(hidden())
        else:  # the first query and the last key fail if any pair does
            corner = {M: self._origin[M], N: step * self._width + self._width - 1}
            runs = iter(self._kernel.builder.unless(mask.substitute(corner), list(_flat(scores)), hidden))
        return _each(lambda _: next(runs), scores)

    def _weigh(self, scores: Rows, state: _State) -> Rows:
        """exp(score - maximum). Where that maximum has grown, what was summed so far shrinks to match."""
        weights = []
        for row, runs in enumerate(scores):
            (before,), (total,) = state.largest[row], state.totals[row]
            largest = self._wave.across_row(arith.maxnumf, _fold(arith.maxnumf, runs, before))
            shrink = self._exp(before, largest)
            runs = [vectors.pack([self._exp(x, largest) for x in _items(run)]) for run in runs]
            state.largest[row], state.totals[row] = [largest], [_fold(arith.addf, runs, arith.mulf(total, shrink))]
            state.sums[row] = [arith.mulf(run, vectors.repeat(shrink, RUN)) for run in state.sums[row]]
            rounded = vectors.of(RUN, mlir.element(self._dtype))
            weights.append([self._wave.operand(arith.truncf(rounded, run)) for run in runs])
        return weights

    def _exp(self, x: Value, largest: Value) -> Value:
        # Scaling first would save an instruction, but under a bias such as -1e9 its rounding overflows the weights.
        return self._kernel.exp2(arith.mulf(arith.subf(x, largest), _number(math.log2(math.e))))

    def _store(self, state: _State) -> None:
        problem, tiling = self._problem, self._averaging
        (store,) = problem.averaging.stores
        view = View(self._kernel, tiling.guarded([store.value]), N, RUN)
        rows = zip(self._points(self._origin, N, tiling.block[N]), state.sums, state.totals, strict=True)
        for points, runs, (part,) in rows:
            total = vectors.repeat(self._wave.across_row(arith.addf, part), RUN)
            for at, run in zip(points, runs, strict=True):
                (value,) = view.finish(at, view.fetch(at), {problem.averaging.sum: run, problem.total: total})
                write_run(self._kernel, store, at, N, tiling.inside(M, N), value)


def _number(value: float) -> Value:
    return mlir.constant(value, ir.F32Type.get())


def _each(function: Callable[..., Value], *tables: Sequence[Sequence[object]]) -> Rows:
    return [list(map(function, *rows)) for rows in zip(*tables, strict=True)]


def _flat(rows: Sequence[Sequence[Value]]) -> Iterator[Value]:
    return itertools.chain.from_iterable(rows)


def _items(run: Value) -> list[Value]:
    return [vectors.item(run, i) for i in range(RUN)]


def _fold(combine: Callable[[Value, Value], Value], runs: Sequence[Value], start: Value) -> Value:
    """One short chain per run, so that they overlap."""
    return functools.reduce(combine, (functools.reduce(combine, _items(run)) for run in runs), start)
