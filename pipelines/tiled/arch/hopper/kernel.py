"""A kernel's primitives on Hopper."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from iree.compiler.dialects import arith, gpu, llvm, nvvm

from ck_mlir import mlir
from ck_mlir.dtypes import bf16, f32
from ck_mlir.mlir import Type, Value
from ck_mlir.pipelines.tiled.arch.hopper import libdevice
from ck_mlir.pipelines.tiled.arch.hopper.memory import PredicatedMemory
from ck_mlir.pipelines.tiled.lang import vectors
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

    def pick_bytes(self, low: Value, high: Value, places: Sequence[int]) -> Value:
        selector = self.builder.integer(sum(place << 4 * i for i, place in enumerate(places)))
        return llvm.call_intrinsic(low.type, "llvm.nvvm.prmt", [low, high, selector], [], [])

    def apply(self, name: str, result: Type, operands: Sequence[Value], attributes: Mapping[str, Any]) -> Value:
        if name == "arith.extf" and [operands[0].type, result] == [vectors.of(8, mlir.element(x)) for x in (bf16, f32)]:
            return _widened(operands[0], result)
        if name in ("arith.extf", "arith.truncf"):  # IREE would spell out bf16's rounding, for which we have `cvt`
            return mlir.create("llvm.fpext" if name == "arith.extf" else "llvm.fptrunc", result, *operands)
        if name == "arith.subf" and result.element_type == mlir.element(bf16):  # and it would take pairs apart
            return llvm.fsub(*operands)
        if name not in libdevice.FUNCTIONS:
            return super().apply(name, result, operands, attributes)
        if result.element_type.width >= 32:
            return libdevice.call(name, operands)
        wide = vectors.of(vectors.length(operands[0]), mlir.element(f32))
        return llvm.fptrunc(result, libdevice.call(name, [llvm.fpext(wide, x) for x in operands]))

    def _from_first_lane(self, word: Value) -> Value:
        settings = self.builder.integer(0), self.builder.integer(self.target.wave_size)
        return gpu.ShuffleOp(word, *settings, gpu.ShuffleMode.IDX).shuffleResult

    def _global_memory(self, regions: Mapping[str, Region]) -> PredicatedMemory:
        return PredicatedMemory(self.builder, regions, "device")


def _widened(run: Value, result: Type) -> Value:
    """Eight bf16 as f32, by one shift or mask each. LLVM would first take the pairs apart."""
    words = vectors.bitcast(run, vectors.words(16))
    low = arith.shli(words, mlir.constant(16, words.type))
    high = arith.andi(words, mlir.constant(-(2**16), words.type))
    return vectors.bitcast(vectors.take(vectors.join([low, high]), [0, 4, 1, 5, 2, 6, 3, 7]), result)
