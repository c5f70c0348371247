"""One kernel under construction: its arguments, its threads, and the few primitives that know the vendor."""

from __future__ import annotations

from collections.abc import Mapping

from iree.compiler.dialects import amdgpu, arith, gpu, llvm, nvvm, rocdl

from ck_mlir import mlir
from ck_mlir.dtypes import DType
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.builder import Builder
from ck_mlir.pipelines.tiled.lang.memory import BufferMemory, PredicatedMemory, Region
from ck_mlir.signature import Signature
from ck_mlir.symbolic import Index, Varies
from ck_mlir.targets import Target


class Kernel:
    def __init__(self, target: Target, signature: Signature, regions: Mapping[str, Region], threads: int) -> None:
        self.target, self.signature, self.threads = target, signature, threads
        self.builder = Builder()
        self.memory = (
            BufferMemory(self.builder, regions, target.buffer_flags)
            if target.is_amd
            else PredicatedMemory(self.builder, regions, "device")
        )
        self.thread = self._bind(gpu.thread_id(gpu.Dimension.x, upper_bound=threads), Varies.THREAD, threads - 1)
        self.workgroup = self._bind(gpu.block_id(gpu.Dimension.x), Varies.TILE, 2**31 - 1)

    def _bind(self, value: Value, varies: Varies, high: int) -> Index:
        return self.builder.bind(arith.index_castui(mlir.integer(32), value), varies, high)

    def set_scalar(self, name: str, dtype: DType, bits: Value) -> None:
        """Give a scalar parameter its value, from the low bits of an i64."""
        if dtype.size < 8:
            bits = arith.trunci(mlir.integer(8 * dtype.size), bits)
        self.builder.define(("scalar", name), vectors.bitcast(bits, vectors.held_as(mlir.element(dtype))))

    def fresh_thread(self) -> Index:
        """The thread's number, hidden from LLVM, so that what follows is not hoisted over the K loop."""
        constraints = "=v,0" if self.target.is_amd else "=r,0"
        hidden = llvm.inline_asm(
            mlir.integer(32), [self.builder.integer(self.thread)], "", constraints, has_side_effects=True
        )
        llvm.intr_assume(arith.cmpi(arith.CmpIPredicate.ult, hidden, self.builder.integer(self.threads)), [], [])
        return self.builder.bind(hidden, Varies.THREAD, self.threads - 1)

    def uniform_thread(self) -> Index:
        """The wave's first thread, in a form that the compiler knows to be the same in all its lanes."""
        builder, size = self.builder, self.target.wave_size
        own = builder.integer(self.thread // size)
        if self.target.is_amd:
            wave = rocdl.readfirstlane(own.type, own)
        else:
            wave = gpu.ShuffleOp(own, builder.integer(0), builder.integer(size), gpu.ShuffleMode.IDX).shuffleResult
        return builder.bind(wave, Varies.THREAD, self.threads // size - 1) * size

    def barrier(self) -> None:
        """All threads have finished their LDS accesses. Global loads stay in flight."""
        if self.target.is_amd:
            amdgpu.lds_barrier()
            if not self.target.barriers_back_off:
                # MLIR then makes it inline assembly, which LLVM may copy into both arms of a branch that splits a wave.
                # This emits nothing, but is convergent, so the block is never copied.
                rocdl.wave_barrier()
        else:
            gpu.barrier()

    def wave_barrier(self) -> None:
        """The lanes of this wave see each other's LDS accesses."""
        if self.target.is_amd:
            rocdl.wave_barrier()
        else:
            nvvm.bar_warp_sync(self.builder.integer(-1))

    def exp2(self, value: Value) -> Value:
        """Of an f32, in one instruction. Subnormal results are flushed."""
        if self.target.is_amd:
            return rocdl.exp2(value.type, value)
        return nvvm.ex2(value, ftz=True)

    def exchange(self, value: Value, distance: int) -> Value:
        """The value of the lane whose number is this lane's xor `distance`."""
        words = vectors.bitcast(value, vectors.of(value.type.width // 32, mlir.integer(32)))
        settings = self.builder.integer(distance), self.builder.integer(self.target.wave_size)
        moved = [
            gpu.ShuffleOp(vectors.item(words, i), *settings, gpu.ShuffleMode.XOR).shuffleResult
            for i in range(vectors.length(words))
        ]
        return vectors.bitcast(vectors.pack(moved), value.type)
