"""A cluster: consecutive workgroups that run at the same time, and can write to each other's shared memory."""

from __future__ import annotations

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.hopper import ptx
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.symbolic import Index


class HopperCluster:
    """Make one at the kernel's start, and call `wait_for_start` before the first `write`."""

    def __init__(self, kernel: KernelBuilder, size: int, rank: Index) -> None:
        self._builder, self.size, self.rank = kernel.builder, size, rank
        ptx.instruction("barrier.cluster.arrive.relaxed;")

    @staticmethod
    def attributes(size: int) -> dict[str, str]:
        """For LLVM. With its shape in the PTX, a kernel needs no special launch."""
        return {"nvvm.cluster_dim": f"{size},1,1"} if size > 1 else {}

    def wait_for_start(self) -> None:
        """A workgroup has no shared memory until it runs."""
        ptx.instruction("barrier.cluster.wait;")

    def write(self, rank: Index, address: Index, value: Value) -> None:
        bits = value.type.width
        ptx.instruction(
            f"{{ .reg .b32 there; mapa.shared::cluster.u32 there, $0, $1; st.shared::cluster.b{bits} [there], $2; }}",
            self._builder.integer(address),
            self._builder.integer(rank),
            vectors.bitcast(value, mlir.integer(bits)),
        )

    def barrier(self) -> None:
        """All threads of the cluster have finished their writes."""
        ptx.instruction("barrier.cluster.arrive; barrier.cluster.wait;")
