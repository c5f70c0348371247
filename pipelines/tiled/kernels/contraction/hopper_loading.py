"""The code that fills Hopper's ring with tiles of A and B."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ck_mlir.pipelines.tiled.arch.copy import OperandBuffer, RegisterCopy
from ck_mlir.pipelines.tiled.arch.hopper import ptx
from ck_mlir.pipelines.tiled.arch.hopper.matrix import WARP
from ck_mlir.pipelines.tiled.arch.hopper.ring import Ring
from ck_mlir.pipelines.tiled.arch.hopper.tensor_maps import TensorMaps
from ck_mlir.pipelines.tiled.graph.gemm import K
from ck_mlir.pipelines.tiled.graph.nodes import loads
from ck_mlir.pipelines.tiled.kernels.contraction.hopper_producers import Producers
from ck_mlir.pipelines.tiled.kernels.contraction.partition import Work
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import Index, index, within


class Loading:
    """The producers' code in one kernel. `buffer_at` gives an operand's place in the stage of a position."""

    def __init__(
        self,
        producers: Producers,
        ring: Ring,
        maps: TensorMaps,
        buffer_at: Callable[[str, Index], OperandBuffer],
    ) -> None:
        self._producers, self._ring, self._maps, self._buffer_at = producers, ring, maps, buffer_at
        self._kernel, self._builder, self._shape = maps.kernel, maps.kernel.builder, producers.shape

    @contextmanager
    def working(self) -> Iterator[None]:
        """Around all calls of `fill`. With TMA for both operands, they are one thread's work."""
        if self._producers.by_threads:
            yield
            self._ring.finish()
            ptx.instruction("cp.async.wait_all;")
            return
        is_first_warp = within(self._kernel.uniform_thread() - self._shape.threads, WARP)
        with self._builder.when(is_first_warp), ptx.elected(self._builder):
            yield
            self._ring.finish()

    def fill(self, work: Work, rank: Index) -> None:
        """All steps of a piece of work."""
        ring, builder, producers = self._ring, self._builder, self._producers
        if not producers.by_threads:
            with ring.steps(work.stop - work.first) as (loop, position):
                ring.wait_until_free(position)
                self._by_tma(position, work.origin, work.first + loop.index, rank)
            return
        thread = self._kernel.uniform_thread() - self._shape.threads
        warp = builder.settle(thread // WARP, producers.threads // WARP - 1)
        own = builder.settle((self._kernel.thread - self._shape.threads) % producers.team)
        self._look_up_rows(work.origin, own)
        with (
            ring.steps(work.stop - work.first) as (loop, position),
            builder.when(within(ring.stage(position) % producers.teams - warp // (producers.team // WARP), 1)),
        ):
            self._by_team(position, work.origin, work.first + loop.index, rank, warp, own)

    def _look_up_rows(self, origin: Point, thread: Index) -> None:
        """Where a thread's rows are gathered, load their positions once, so that no step waits for them."""
        for copy in self._producers.by_threads.values():
            found = (x.alone for load in loads(copy.operand.node) for x in load.offset.lookups)
            indices = [x for x in found if K not in x.variables]
            for round_ in range(copy.rounds if indices else 0):
                self._kernel.look_up(indices, copy.layout.at(thread + round_ * copy.threads).from_origin(origin))

    def _by_tma(self, position: Index, origin: Point, step: Index, rank: Index) -> None:
        at, by_tma = {**origin, K: step * self._shape.block[K]}, self._producers.by_tma
        barrier = self._ring.expect(position, sum((x.loaded_bytes(at) for x in by_tma.values()), index(0)))
        for axis, tensor_map in by_tma.items():
            buffer = self._buffer_at(axis, position)
            self._maps.load(tensor_map, buffer.lds.start + buffer.start, at, barrier, rank)

    def _by_team(self, position: Index, origin: Point, step: Index, rank: Index, warp: Index, thread: Index) -> None:
        builder, producers, copies = self._builder, self._producers, self._producers.by_threads
        buffers = {axis: self._buffer_at(axis, position).as_thread(thread) for axis in copies}
        held = {
            axis: copy.fetch_all(buffers[axis], origin, step)
            for axis, copy in copies.items()
            if producers.holds_tiles and copy.registers
        }
        self._ring.wait_until_free(position)
        if producers.by_tma:
            with builder.when(within(warp % (producers.team // WARP), 1)), ptx.elected(builder):
                self._by_tma(position, origin, step, rank)
        for axis in sorted(copies, key=held.__contains__):
            copies[axis].fill(buffers[axis], origin, step, held.get(axis))
        self._ring.mark_full(position, has_stored=any(isinstance(x, RegisterCopy) for x in copies.values()))
