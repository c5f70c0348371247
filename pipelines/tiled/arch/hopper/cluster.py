"""A cluster: consecutive workgroups that run at the same time, and can write to each other's shared memory."""

from __future__ import annotations

from collections.abc import Iterable

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.hopper import ptx
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.symbolic import Index, within


class HopperCluster:
    """Make one at the kernel's start, and call `wait_for_start` before the first `send`.

    Values travel by `st.async`. A cluster-wide barrier would wait for global stores, and empty the L1 cache.
    """

    def __init__(self, kernel: KernelBuilder, size: int, rank: Index, barriers: Iterable[Index]) -> None:
        self._builder, self.size, self.rank = kernel.builder, size, rank
        self._is_leader = within(kernel.thread, 1)
        with self._builder.when(self._is_leader):
            for barrier in barriers:
                ptx.instruction("mbarrier.init.shared::cta.b64 [$0], 1;", self._builder.integer(barrier))
            ptx.instruction("fence.mbarrier_init.release.cluster;")
        ptx.instruction("barrier.cluster.arrive.relaxed;")

    @staticmethod
    def attributes(size: int) -> dict[str, str]:
        """For LLVM. With its shape in the PTX, a kernel needs no special launch."""
        return {"nvvm.cluster_dim": f"{size},1,1"} if size > 1 else {}

    def wait_for_start(self) -> None:
        """Until every workgroup runs, and has set up its barriers."""
        ptx.instruction("barrier.cluster.wait;")

    def send(self, rank: Index, address: Index, value: Value, barrier: Index) -> None:
        """A scalar, or a vector of 32-bit elements."""
        parts = vectors.items(value) if hasattr(value.type, "shape") else [value]
        bits, listed = parts[0].type.width, ", ".join(f"${3 + i}" for i in range(len(parts)))
        kind, data = (f"v{len(parts)}.b{bits}", f"{{{listed}}}") if len(parts) > 1 else (f"b{bits}", listed)
        ptx.instruction(
            "{ .reg .b32 place, barrier; mapa.shared::cluster.u32 place, $1, $0; "
            "mapa.shared::cluster.u32 barrier, $2, $0; "
            f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.{kind} [place], {data}, [barrier]; }}",
            *map(self._builder.integer, (rank, address, barrier)),
            *(vectors.bitcast(x, mlir.integer(bits)) for x in parts),
        )

    def receive(self, size: Index | int, barrier: Index, turn: Index) -> None:
        place = self._builder.integer(barrier)
        with self._builder.when(self._is_leader):
            ptx.instruction(
                "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", place, self._builder.integer(size)
            )
        ptx.wait(place, self._builder.integer(turn % 2))
