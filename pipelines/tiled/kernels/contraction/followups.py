"""The kernels with no main loop: adding up shared tiles, filling an output, and finishing row reductions."""

from __future__ import annotations

from iree.compiler.dialects import arith

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.program import Dispatch
from ck_mlir.pipelines.tiled.graph.gemm import BATCH, GemmView, M, N
from ck_mlir.pipelines.tiled.kernels.contraction import epilogue
from ck_mlir.pipelines.tiled.kernels.contraction.epilogue import PARTIAL_ROWS, Epilogue, Slot
from ck_mlir.pipelines.tiled.kernels.contraction.partition import Partition, Shares
from ck_mlir.pipelines.tiled.kernels.launcher import Launcher
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.pipelines.tiled.lang.view import Point, View, write_run
from ck_mlir.symbolic import ALWAYS, Index, ceil_div, index, maximum, minimum, within

_THREADS = 256
_LANES_PER_ROW = 16


def finish_tiles(launcher: Launcher, symbol: str, tiling: Tiling, run: int, partition: Partition | None) -> None:
    """Run the epilogue on the sums of each shared tile's slots or, with no partition, on zeros."""
    axis, area = epilogue.output_axis(tiling.problem), tiling.block[M] * tiling.block[N]
    across, count = M if axis == N else N, epilogue.per_lane(tiling, run, run, launcher.target)
    slices = -(-area // (_THREADS * count))
    tiles = partition.shared_tiles if partition else tiling.tiles
    with launcher.kernel(Dispatch(symbol, maximum(tiles, 1) * slices, _THREADS)) as kernel:
        builder = kernel.builder
        tile = builder.settle(kernel.workgroup // slices, max(tiles.high - 1, 0))
        flat = (kernel.workgroup % slices * _THREADS + kernel.thread) * count
        with builder.when(within(tile, tiles)):
            origin = tiling.locate(kernel, tile)
            shares = partition.shares(kernel, tile) if partition else None
            at = {
                **origin,
                across: origin[across] + flat // tiling.block[axis],
                axis: origin[axis] + flat % tiling.block[axis],
            }
            with builder.when(within(flat, area) & (shares.is_shared if shares else ALWAYS)):
                sink = Epilogue(kernel, tiling, run, run)
                fetched = sink.fetch(at)
                sink.finish(at, _add_up(kernel, tiling, origin, at, count, shares), fetched)


def _add_up(
    kernel: KernelBuilder, tiling: Tiling, origin: Point, at: Point, count: int, shares: Shares | None
) -> Value:
    zeros = mlir.constant(0, vectors.of(count, tiling.problem.sum.type))
    if shares is None:
        return zeros
    add = arith.addf if tiling.problem.accumulator.is_float else arith.addi
    with kernel.builder.loop(0, shares.count, carry=[zeros], unroll=8) as loop:
        part = Slot(kernel, tiling, origin, shares.slot(loop.index), count).read(at, count)
        loop.values = [add(loop.values[0], part)]
    return loop.values[0]


def finish_rows(launcher: Launcher, symbol: str, problem: GemmView, run: int) -> None:
    """Combine the runs of each row, in a fixed order, and store the functions of the totals."""
    rows, runs = problem.extents[BATCH] * problem.extents[M], epilogue.runs_per_row(problem, run)
    with launcher.kernel(Dispatch(symbol, ceil_div(rows, _THREADS // _LANES_PER_ROW), _THREADS)) as kernel:
        builder, lane = kernel.builder, kernel.thread % _LANES_PER_ROW
        wanted = kernel.workgroup * (_THREADS // _LANES_PER_ROW) + kernel.thread // _LANES_PER_ROW
        row = builder.settle(minimum(wanted, rows - 1))  # spare lanes still take part in the exchange
        neutrals = [epilogue.neutral(reduction, reduction.result.type) for reduction in problem.reductions]
        with builder.loop(lane, runs, _LANES_PER_ROW, carry=neutrals, varies=lane.varies, unroll=4) as loop:
            loop.values = [
                epilogue.combine(reduction, total, _partial(kernel, number, row * runs + loop.index, total.type))
                for number, (reduction, total) in enumerate(zip(problem.reductions, loop.values, strict=True))
            ]
        totals = {
            reduction.result: vectors.pack([epilogue.across_lanes(kernel, reduction, total, _LANES_PER_ROW)])
            for reduction, total in zip(problem.reductions, loop.values, strict=True)
        }
        at = {BATCH: row // problem.extents[M], M: row % problem.extents[M], N: index(0)}
        view = View(kernel, [store.value for store in problem.row_stores], M, 1)
        with builder.when(within(wanted, rows) & within(lane, 1)):
            for store, value in zip(problem.row_stores, view.finish(at, view.fetch(at), totals), strict=True):
                write_run(kernel, store, at, M, ALWAYS, value)


def _partial(kernel: KernelBuilder, number: int, offset: Index, value_type: mlir.Type) -> Value:
    return vectors.bitcast(kernel.memory.load(f"{PARTIAL_ROWS}{number}", offset, ALWAYS, 1), value_type)
