"""Reductions along the result's rows. The epilogue combines each run of a row, and a last kernel combines the runs."""

from __future__ import annotations

from iree.compiler.dialects import arith

from ck_mlir import mlir
from ck_mlir.mlir import Type, Value
from ck_mlir.pipelines.combiners import identity
from ck_mlir.pipelines.program import Dispatch
from ck_mlir.pipelines.tiled.graph.gemm import BATCH, GemmView, M, N
from ck_mlir.pipelines.tiled.kernels.launcher import Launcher
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.pipelines.tiled.lang.view import Point, View, run_length, runs, write_run
from ck_mlir.symbolic import ALWAYS, Index, Mask, ceil_div, index, minimum, within

_PIECE = "_piece"
_FINISHING = Layout().across_threads(N, 16).across_threads(M, 16)  # N counts runs here


def workspace(number: int) -> str:
    """The name of the one that holds a reduction's totals of runs."""
    return f"_rows{number}"


def runs_per_row(problem: GemmView, run: int) -> Index:
    return ceil_div(problem.extents[N], run)


def store_run(kernel: KernelBuilder, tiling: Tiling, number: int, run: int, at: Point, terms: Value) -> None:
    """Combine the `run` terms that consecutive lanes hold, for the reduction of that number."""
    problem, inside, count = tiling.problem, tiling.inside(N), vectors.length(terms)
    combiner, length = problem.reductions[number].combiner, run_length(None, inside, N, count)
    # A piece of `length` terms lies wholly inside the problem or outside it, so one test is enough for each.
    pieces = Layout.in_memory_order({N: run // length}, count // length)
    layout = Layout(Layout().in_registers(_PIECE, length).registers + pieces.registers, pieces.threads)
    parts = Tile(kernel, layout, [terms]).reduce_registers(combiner, _PIECE)
    nothing = mlir.constant(identity(combiner, parts.element_type), parts.runs[0].type)
    tests = (kernel.builder.test(inside.substitute(x)) for x in runs(at, N, count, length))
    parts = parts.holding([arith.select(test, part, nothing) for test, part in zip(tests, parts.runs, strict=True)])
    (total,) = parts.reduce(combiner, N).runs
    _store(kernel, tiling, number, run, at, within(at[N] % run, 1), total)


def store_tile(kernel: KernelBuilder, tiling: Tiling, number: int, run: int, origin: Point, parts: Tile) -> None:
    """Likewise for a tile that is one run wide, and has the terms in each thread's registers combined already."""
    totals = parts.reduce(tiling.problem.reductions[number].combiner, N)
    is_first = within(parts.layout.at(kernel.thread)[N], 1)
    for register, total in enumerate(totals.runs):
        at = totals.layout.at(kernel.thread, register).from_origin(origin)
        _store(kernel, tiling, number, run, at, is_first, total)


def _store(kernel: KernelBuilder, tiling: Tiling, number: int, run: int, at: Point, mask: Mask, total: Value) -> None:
    problem = tiling.problem
    offset = (at[BATCH] * problem.extents[M] + at[M]) * runs_per_row(problem, run) + at[N] // run
    kernel.memory.store(workspace(number), offset, tiling.inside(M, N).substitute(at) & mask, total)


def finish_rows(launcher: Launcher, symbol: str, problem: GemmView, run: int) -> None:
    """Combine the runs of each row, in a fixed order, and store the functions of the totals."""
    rows, count, layout = problem.extents[BATCH] * problem.extents[M], runs_per_row(problem, run), _FINISHING
    with launcher.kernel(Dispatch(symbol, ceil_div(rows, layout.extent(M)), layout.thread_count)) as kernel:
        builder, place, reductions = kernel.builder, layout.at(kernel.thread), problem.reductions
        wanted = kernel.workgroup * layout.extent(M) + place[M]
        row = builder.settle(minimum(wanted, rows - 1))  # spare lanes still take part in the exchange
        starts = [Tile.full(kernel, layout, identity(x.combiner, x.result.type), x.result.type) for x in reductions]
        carry = [x.runs[0] for x in starts]
        with builder.loop(place[N], count, layout.extent(N), carry=carry, varies=place[N].varies, unroll=4) as loop:
            loop.values = [
                vectors.combine(x.combiner, total, _load(kernel, number, row * count + loop.index, total.type))
                for number, (x, total) in enumerate(zip(reductions, loop.values, strict=True))
            ]
        totals = {
            x.result: Tile(kernel, layout, [part]).reduce(x.combiner, N).runs[0]
            for x, part in zip(reductions, loop.values, strict=True)
        }
        at = {BATCH: row // problem.extents[M], M: row % problem.extents[M], N: index(0)}
        view = View(kernel, [store.value for store in problem.row_stores], M, 1)
        with builder.when(within(wanted, rows) & layout.without(N).is_first_copy(kernel.thread)):
            for store, value in zip(problem.row_stores, view.finish(at, view.fetch(at), totals), strict=True):
                write_run(kernel, store, at, M, ALWAYS, value)


def _load(kernel: KernelBuilder, number: int, offset: Index, value_type: Type) -> Value:
    return vectors.bitcast(kernel.memory.load(workspace(number), offset, ALWAYS, 1), value_type)
