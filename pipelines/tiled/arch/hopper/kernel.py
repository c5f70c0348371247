"""A kernel's primitives on Hopper."""

from __future__ import annotations

from collections.abc import Mapping

from iree.compiler.dialects import gpu, nvvm

from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.hopper.memory import PredicatedMemory
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import Region


class HopperKernelBuilder(KernelBuilder):
    _REGISTER = "r"

    def barrier(self) -> None:
        gpu.barrier()

    def wave_barrier(self) -> None:
        nvvm.bar_warp_sync(self.builder.integer(-1))

    def exp2(self, value: Value) -> Value:
        return nvvm.ex2(value, ftz=True)

    def _from_first_lane(self, word: Value) -> Value:
        settings = self.builder.integer(0), self.builder.integer(self.target.wave_size)
        return gpu.ShuffleOp(word, *settings, gpu.ShuffleMode.IDX).shuffleResult

    def _global_memory(self, regions: Mapping[str, Region]) -> PredicatedMemory:
        return PredicatedMemory(self.builder, regions, "device")
