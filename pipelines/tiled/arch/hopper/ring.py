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

    def __init__(self, kernel: KernelBuilder, lds: Lds, stages: int, barriers: int) -> None:
        """The barriers begin at that byte of `lds`."""
        self._kernel, self._builder, self._stages = kernel, kernel.builder, stages
        self._barriers = lds.start + barriers
        self._position = Cell(kernel.builder, 0)

    def start(self, producer_threads: int, consumer_warps: int) -> None:
        """All threads call this once, before they part ways."""
        stage = self._kernel.thread
        with self._builder.when(within(stage, self._stages)):
            ptx.instruction(f"mbarrier.init.shared::cta.b64 [$0], {producer_threads};", self._full(stage))
            ptx.instruction(f"mbarrier.init.shared::cta.b64 [$0], {consumer_warps};", self._free(stage))
        self._kernel.barrier()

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
        """Free the stage before `position`, unless `is_due` is 0. One lane speaks for its warp."""
        is_first_lane = within(self._kernel.thread % self._kernel.target.wave_size, 1)
        barrier = self._free(position + self._stages - 1)
        ptx.arrive_if(barrier, self._builder.integer(self._builder.select(is_first_lane, is_due, index(0))))

    def _full(self, position: Index) -> Value:
        return self._builder.integer(self._barriers + self.stage(position) * BARRIER_BYTES)

    def _free(self, position: Index) -> Value:
        return self._builder.integer(self._barriers + self.stage(position) * BARRIER_BYTES + BARRIER_BYTES // 2)
