"""The direct kernel: each thread multiplies and adds for a patch of the result."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from iree.compiler import ir
from iree.compiler.dialects import arith

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.graph.loops import overhung
from ck_mlir.pipelines.tiled.graph.nodes import Node, loads, replaced, rewrite
from ck_mlir.pipelines.tiled.kernels.direct.filter import StagedFilter
from ck_mlir.pipelines.tiled.kernels.direct.geometry import CHANNEL, POSITION, Geometry
from ck_mlir.pipelines.tiled.kernels.direct.patch import Patch, Step
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import WIDEST, Lds
from ck_mlir.pipelines.tiled.lang.reduction import Mailbox
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.tile_view import TileView
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import (
    Index,
    Mask,
    Varies,
    all_of,
    ceil_div,
    delinearize,
    index,
    minimum,
    variable,
    within,
)

PART = "_part"  # in a store of partial sums, which share of the positions they are of
Factor = Callable[[Step], Value]


class DirectKernel:
    def __init__(self, kernel: KernelBuilder, geometry: Geometry) -> None:
        self._kernel, self._geometry, self._problem = kernel, geometry, geometry.problem
        self._builder, self._held, extents = kernel.builder, geometry.held, geometry.problem.extents
        self._edges = overhung(extents, self._held.__getitem__)
        self._factors = list(map(self._within_tensors, self._problem.factors))
        self._place = geometry.thread_layout.at(kernel.thread)
        self._sums = self._steps(self._problem.sum_loops)
        # CDNA multiplies and adds two f32 in one instruction.
        self._width = 2 if self._problem.sum_loops and self._held[self._problem.sum_loops[0]] % 2 == 0 else 1

    def _within_tensors(self, factor: Node) -> Node:
        """Safe where a patch overhangs. Testing coordinates, and not loops, keeps overlapping windows' masks alike."""
        factor = rewrite([factor], {loop: variable(loop) for loop in self._edges}, {})[factor]
        guarded = {}
        for load in loads(factor):
            axes = zip(load.coordinates, self._problem.shapes[load.tensor], strict=True)
            masks = (within(x, size) for x, size in axes if x.variables & self._edges.keys())
            guarded[load] = replace(load, mask=load.mask & all_of(masks))
        return replaced(factor, guarded)

    def _steps(self, loops: Sequence[str]) -> list[Step]:
        """The points of the patch along these loops. The first runs fastest."""
        ranges = [range(self._held[loop]) for loop in reversed(loops)]
        return [dict(zip(reversed(loops), point, strict=True)) for point in itertools.product(*ranges)]

    def _origin(self, loops: Sequence[str], number: Index) -> dict[str, Index]:
        """Of a patch, by its number along these loops. One that is past the last is the last again."""
        settle, counts = self._builder.settle, [self._geometry.patches(loop) for loop in reversed(loops)]
        digits = delinearize(settle(minimum(number, self._geometry.count(loops) - 1) if loops else index(0)), counts)
        found = zip(reversed(loops), digits, counts, strict=True)
        return {loop: (index(0) if n == 1 else self._plain(x, n.high - 1)) * self._held[loop] for loop, x, n in found}

    def _plain(self, x: Index, high: int) -> Index:
        return self._builder.bind(self._builder.integer(x), x.varies, high)

    def emit(self) -> None:
        kernel, geometry, problem = self._kernel, self._geometry, self._problem
        block, self._channel_block = delinearize(kernel.workgroup, [index(0), index(geometry.channel_blocks)])
        origin = self._channel_origin(self._place[CHANNEL])
        is_busy = within(kernel.thread, geometry.thread_layout.thread_count)
        is_busy &= within(self._channel_number(self._place[CHANNEL]), geometry.count(problem.channel_loops))
        if problem.sums_positions:
            sums = self._sum_positions(origin, block)
            self._store({**origin, PART: block}, sums, is_busy & within(self._place[POSITION], 1))
            return
        number = block * geometry.across[POSITION] + self._place[POSITION]
        origin |= self._origin(problem.positions, number)
        sums = self._sum_taps(origin) if problem.factors else self._zeros()
        self._store(origin, sums, is_busy & within(number, geometry.count(problem.positions)))

    def _channel_number(self, place: Index) -> Index:
        return self._channel_block * self._geometry.across[CHANNEL] + place

    def _channel_origin(self, place: Index) -> dict[str, Index]:
        return self._origin(self._problem.channel_loops, self._channel_number(place))

    def _zeros(self) -> Tile:
        return Tile.full(self._kernel, self._geometry.sum_layout, 0, self._problem.total.type, self._width)

    def _sum_taps(self, origin: Point) -> Tile:
        geometry, staged, sums = self._geometry, StagedFilter(self._kernel, self._geometry), self._zeros()

        def image(step: Index) -> tuple[Point, Patch]:
            at = {**origin, **self._origin(self._problem.stepped, step)}
            return at, self._patch(self._factors[0], at)

        def multiply(step: Index, at: Point, patch: Patch, runs: Sequence[Value]) -> list[Value]:
            return self._multiply(
                at, [patch.__getitem__, functools.partial(staged.read, self._place[CHANNEL], step)], runs
            )

        # With one step, the image's loads are in flight while the filter's are.
        only = image(index(0)) if geometry.count(self._problem.stepped) == 1 else None
        staged.fill(self._factors[1], self._channel_origin)
        self._kernel.barrier()
        if only:
            return sums.holding(multiply(index(0), *only, sums.runs))
        with self._builder.loop(0, geometry.count(self._problem.stepped), carry=sums.runs) as loop:
            loop.values = multiply(loop.index, *image(loop.index), loop.values)
        return sums.holding(loop.values)

    def _sum_positions(self, origin: Point, part: Index) -> Tile:
        """A workgroup takes a stretch of the patches, so that those which overlap meet in its nearest cache."""
        geometry, sums = self._geometry, self._zeros()
        count, sharers = geometry.count(self._problem.stepped), geometry.across[POSITION]
        share = ceil_div(count, geometry.parts * sharers) * sharers
        first, stop = part * share + self._place[POSITION], minimum((part + 1) * share, count)
        with self._builder.loop(first, stop, sharers, sums.runs, Varies.STEP | Varies.THREAD) as loop:
            at = {**origin, **self._origin(self._problem.stepped, loop.index)}
            loop.values = self._multiply(at, [self._patch(x, at).__getitem__ for x in self._factors], loop.values)
        mailbox = Mailbox(Lds(self._builder, geometry.lds_bytes), index(0)) if geometry.lds_bytes else None
        combiner = "arith.addf" if isinstance(sums.element_type, ir.FloatType) else "arith.addi"
        totals = Tile(self._kernel, geometry.shared_layout, loop.values).reduce(combiner, POSITION, mailbox)
        return replace(totals, layout=geometry.sum_layout)

    def _patch(self, factor: Node, at: Point) -> Patch:
        loops = [loop for loop in self._held if loop in factor.variables]
        return Patch(self._kernel, factor, {loop: at[loop] for loop in loops}, self._steps(loops))

    def _multiply(self, at: Point, factors: Sequence[Factor], runs: Sequence[Value]) -> list[Value]:
        """One step. Terms past the end of a loop are skipped and not zeroed, as the other factor may be infinite."""
        problem, width = self._problem, self._width
        loops = [x for x in (*problem.taps, *problem.positions, *problem.inputs) if x in problem.over]

        for term in self._steps(loops):
            inside = self._inside({loop: at[loop] + term[loop] for loop in loops if term[loop]})
            elements = [[factor({**term, **own}) for own in self._sums] for factor in factors]
            operands = ([vectors.pack(x[i : i + width]) for x in elements] for i in range(0, len(self._sums), width))
            new = [_multiply_add(total, *own) for total, own in zip(runs, operands, strict=True)]
            # LLVM would sink loads into a branch, and wait for them one by one.
            runs = (
                new
                if inside.is_always
                else list(map(functools.partial(arith.select, self._builder.test(inside)), new, runs))
            )
        return list(runs)

    def _inside(self, at: Mapping[str, Index]) -> Mask:
        return all_of(self._edges[loop].substitute(at) for loop in at if loop in self._edges)

    def _store(self, origin: Point, sums: Tile, is_writer: Mask) -> None:
        store = self._problem.store
        axis = self._problem.sum_loops[0] if self._problem.sum_loops else CHANNEL
        width = min(self._held.get(axis, 1) & -self._held.get(axis, 1), WIDEST)
        edges = {loop: mask for loop, mask in self._edges.items() if loop in store.loops}
        known: dict[Node, Tile] = {self._problem.total: sums.broadcast(sums.layout, width)}
        view = TileView(self._kernel, sums.layout, axis, width, {axis: index(0), **origin}, known)
        with self._builder.when(is_writer):
            value = view.evaluate(rewrite([store.value], {}, edges)[store.value])
            view.store(store, value, all_of(edges.values()))


def _multiply_add(total: Value, first: Value, second: Value | None = None) -> Value:
    if not isinstance(total.type.element_type, ir.FloatType):
        return arith.addi(total, first if second is None else arith.muli(first, second))
    return (
        arith.addf(total, first) if second is None else mlir.create("llvm.intr.fma", total.type, first, second, total)
    )
