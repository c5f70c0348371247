"""The code that fills Hopper's ring with tiles of A and B."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ck_mlir.pipelines.tiled.arch.copy import OperandBuffer, RegisterCopy
from ck_mlir.pipelines.tiled.arch.hopper import ptx
from ck_mlir.pipelines.tiled.arch.hopper.copies import AsyncCopy
from ck_mlir.pipelines.tiled.arch.hopper.matrix import WARP, WARPGROUP
from ck_mlir.pipelines.tiled.arch.hopper.ring import Ring
from ck_mlir.pipelines.tiled.arch.hopper.tensor_maps import TensorMaps
from ck_mlir.pipelines.tiled.graph.gemm import K
from ck_mlir.pipelines.tiled.graph.nodes import loads
from ck_mlir.pipelines.tiled.kernels.contraction.hopper_producers import Producers
from ck_mlir.pipelines.tiled.kernels.contraction.partition import Work
from ck_mlir.pipelines.tiled.lang.builder import Cell
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import Index, index, minimum, within


class Loading:
    """The producers' code in one kernel. `buffer_at` gives an operand's place in the stage of a position."""

    def __init__(
        self,
        producers: Producers,
        ring: Ring,
        maps: TensorMaps,
        buffer_at: Callable[[str, Index], OperandBuffer],
        head: Cell,
    ) -> None:
        """`head` holds the steps of the head start, and 0 once a thread's first piece of work is past."""
        self._producers, self._ring, self._maps, self._buffer_at, self._head = producers, ring, maps, buffer_at, head
        self._kernel, self._builder, self._shape = maps.kernel, maps.kernel.builder, producers.shape

    def start_ahead(self, work: Work) -> None:
        """The consumers call this before each piece of work. Their warpgroups take the steps in turn."""
        if not self._producers.has_head_start:
            return
        kernel, builder, shape = self._kernel, self._builder, self._shape
        head, group = self._head.get(), kernel.uniform_thread() // WARPGROUP
        with builder.when(within(0, head)):
            thread = builder.settle(kernel.fresh_thread() % WARPGROUP)
            with builder.loop(group, minimum(head, work.stop - work.first), shape.threads // WARPGROUP) as loop:
                for axis, copy in self._producers.copies.items():
                    buffer = self._buffer_at(axis, loop.index).as_thread(thread)
                    AsyncCopy(copy.operand, copy.depth, WARPGROUP).fill(buffer, work.origin, work.first + loop.index)
                self._ring.mark_full_for_one(loop.index, group)
            self._ring.wait_for_sharers()
        self._head.set(0)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Around all calls of `fill`. With TMA for both operands, they are one thread's work."""
        if self._producers.by_threads:
            yield
            self._ring.finish()
            ptx.instruction("cp.async.wait_all;")
            return
        if self._producers.has_head_start:
            self._maps.build()
            self._ring.wait_for_sharers()
        is_first_warp = within(self._kernel.uniform_thread() - self._shape.threads, WARP)
        with self._builder.when(is_first_warp), ptx.elected(self._builder):
            self._maps.wait()
            yield
            self._ring.finish()

    def fill(self, work: Work, rank: Index) -> None:
        """All steps of a piece of work."""
        ring, builder, producers = self._ring, self._builder, self._producers
        if not producers.by_threads:
            head = self._head.get()
            with ring.steps(work.stop - work.first) as (loop, position), builder.when(within(head, loop.index + 1)):
                ring.wait_until_free(position)
                self._by_tma(position, work.origin, work.first + loop.index, rank)
            self._head.set(0)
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
