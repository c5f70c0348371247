"""A ring of stages in shared memory, which some threads fill and others use. It knows nothing of what they hold."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.hopper import ptx
from ck_mlir.pipelines.tiled.lang.builder import Cell, Loop
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import Lds
from ck_mlir.symbolic import Index, index, maximum, within

BARRIER_BYTES = 16  # per stage: one that says it is full, and one that says it is free


class Ring:
    """Producers and consumers each count the stages that they have been through. That count is their position.

    A producer calls `wait_until_free`, fills the stage, and calls `mark_full`. A consumer calls `wait_until_full`,
    uses the stage, and calls `release_before`. The ring keeps its place from one `steps` to the next, so producers run
    ahead.
    """

    def __init__(self, kernel: KernelBuilder, lds: Lds, stages: int, barriers: int, sharers: int = 1) -> None:
        """The barriers begin at that byte of `lds`. `sharers` is the cluster's size, if producers fill all its rings.

        Make it before the kernel's first branch, or its position stays in local memory.
        """
        self._sharers = sharers
        self._kernel, self._builder, self._stages = kernel, kernel.builder, stages
        self._barriers = lds.start + barriers
        self._position = Cell(kernel.builder, 0)

    def start(self, producer_threads: int, consumer_warps: int) -> None:
        """All threads call this once, before they part ways. A thread that calls `expect` counts as one more."""
        releases = consumer_warps * self._sharers
        with self._builder.when(within(self._kernel.uniform_thread(), 1)), ptx.elected(self._builder):
            for stage in map(index, range(self._stages)):
                ptx.instruction(f"mbarrier.init.shared::cta.b64 [$0], {producer_threads};", self._full(stage))
                ptx.instruction(f"mbarrier.init.shared::cta.b64 [$0], {releases};", self._free(stage))
            ptx.instruction("fence.mbarrier_init.release.cluster;")
        if self._sharers > 1:
            ptx.instruction("barrier.cluster.arrive.relaxed.aligned;")
        self._kernel.barrier()
        if self._sharers > 1:
            ptx.instruction("barrier.cluster.wait.aligned;")

    def finish(self) -> None:
        """A producer calls this last. A workgroup must not end while others may still signal its barriers."""
        if self._sharers > 1:
            with self.steps(index(self._stages)) as (_, position):
                self.wait_until_free(position)

    @contextmanager
    def steps(self, count: Index, carry: Sequence[Value] = ()) -> Iterator[tuple[Loop, Index]]:
        """A loop over the next `count` positions, of which there must be at least one."""
        before = self._position.get()
        # A loop that might be skipped merges its accumulators with zeros, and then ptxas serializes the wgmmas.
        with self._builder.loop(0, maximum(count, 1), carry=carry) as loop:
            yield loop, self._builder.settle(before + loop.index)
        self._position.set((before + count) % (2 * self._stages))

    @property
    def position(self) -> Index:
        """Where the next `steps` begins."""
        return self._position.get()

    def stage(self, position: Index) -> Index:
        return position % self._stages

    def wait_until_free(self, position: Index) -> None:
        ptx.wait(self._free(position), self._builder.integer((position // self._stages + 1) % 2))

    def expect(self, position: Index, size: Index | int) -> Value:
        """In place of `mark_full`, for the one thread that starts TMA loads of so many bytes. Gives their barrier."""
        text = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"
        ptx.instruction(text, self._full(position), self._builder.integer(size))
        return self._full(position)

    def mark_full(self, position: Index, has_stored: bool) -> None:
        """It counts once this thread's asynchronous copies have landed. `has_stored`: it also wrote from registers."""
        # As in CUTLASS, the barrier alone orders asynchronous copies before a wgmma. Stores need a fence.
        if has_stored:
            ptx.instruction("cp.async.mbarrier.arrive.shared::cta.b64 [$0];", self._full(position))
            ptx.publish()
            ptx.arrive(self._full(position))
        else:
            ptx.instruction("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", self._full(position))

    def wait_until_full(self, position: Index) -> None:
        ptx.wait(self._full(position), self._builder.integer(position // self._stages % 2))

    def release_before(self, position: Index, is_due: Index) -> None:
        """Free the stage before `position`, unless `is_due` is 0. One lane speaks for its warp to each sharer."""
        builder, lane = self._builder, self._kernel.thread % self._kernel.target.wave_size
        barrier = self._free(position + self._stages - 1)
        speaks = builder.integer(builder.select(within(lane, self._sharers), is_due, index(0)))
        if self._sharers > 1:
            ptx.arrive_in_cluster_if(barrier, builder.integer(lane), speaks)
        else:
            ptx.arrive_if(barrier, speaks)

    def _full(self, position: Index) -> Value:
        return self._builder.integer(self._barriers + self.stage(position) * BARRIER_BYTES)

    def _free(self, position: Index) -> Value:
        return self._builder.integer(self._barriers + self.stage(position) * BARRIER_BYTES + BARRIER_BYTES // 2)
