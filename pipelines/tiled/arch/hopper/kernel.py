"""A kernel's primitives on Hopper."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from iree.compiler.dialects import arith, gpu, llvm, nvvm

from ck_mlir import mlir
from ck_mlir.dtypes import DType, bf8_ocp, bf16, f16, f32, fp8_ocp
from ck_mlir.mlir import Type, Value
from ck_mlir.pipelines.tiled.arch.hopper import libdevice, ptx
from ck_mlir.pipelines.tiled.arch.hopper.memory import PredicatedMemory
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import Region

_FP8_PAIRS = {fp8_ocp: "e4m3x2", bf8_ocp: "e5m2x2"}  # as `cvt` names them
_ON_PAIRS = {"arith.subf": llvm.fsub, "arith.mulf": llvm.fmul}


class HopperKernelBuilder(KernelBuilder):
    _REGISTER = "r"

    def barrier(self) -> None:
        gpu.barrier()

    def wave_barrier(self) -> None:
        nvvm.bar_warp_sync(self.builder.integer(-1))

    def issue_loads(self) -> None:
        """ptxas moves loads down to spare registers, but not past a branch. It cannot know that the grid is flat."""
        ptx.instruction(
            "{ .reg .b32 z; .reg .pred p; mov.b32 z, %ctaid.z; setp.ne.u32 p, z, 0; "
            "again: @p fence.acq_rel.cta; @p bra again; }"
        )

    def exp2(self, value: Value) -> Value:
        return nvvm.ex2(value, ftz=True)

    def pick_bytes(self, low: Value, high: Value, places: Sequence[int]) -> Value:
        selector = self.builder.integer(sum(place << 4 * i for i, place in enumerate(places)))
        return llvm.call_intrinsic(low.type, "llvm.nvvm.prmt", [low, high, selector], [], [])

    def and_or(self, word: Value, mask: int, bits: int) -> Value:
        """With two constants ptxas would take two instructions."""
        return llvm.inline_asm(word.type, [word], f"lop3.b32 $0, $1, {mask:#x}, {bits:#x}, 0xEA;", "=r,r")

    def apply(self, name: str, result: Type, operands: Sequence[Value], attributes: Mapping[str, Any]) -> Value:
        if name == "arith.extf" and _are_bf16_pairs(operands[0], result):
            return _widened(operands[0], result)
        if name in ("arith.sitofp", "arith.uitofp") and _are_packed_bytes(operands[0], result):
            floats = _bytes_as_floats(operands[0], is_signed=name == "arith.sitofp")
            return floats if floats.type == result else llvm.fptrunc(result, floats)
        if name in ("arith.extf", "arith.truncf"):  # IREE would spell out bf16's rounding, for which we have `cvt`
            return mlir.create("llvm.fpext" if name == "arith.extf" else "llvm.fptrunc", result, *operands)
        if name in _ON_PAIRS and result.element_type == mlir.element(bf16):  # and it would take pairs apart
            return _ON_PAIRS[name](*operands)
        if name not in libdevice.FUNCTIONS:
            return super().apply(name, result, operands, attributes)
        if result.element_type.width >= 32:
            return libdevice.call(name, operands)
        wide = vectors.of(vectors.length(operands[0]), mlir.element(f32))
        return llvm.fptrunc(result, libdevice.call(name, [llvm.fpext(wide, x) for x in operands]))

    def decode(self, run: Value, dtype: DType) -> Value:
        if dtype not in _FP8_PAIRS or (count := vectors.length(run)) % 4:
            return super().decode(run, dtype)
        word, convert = mlir.integer(32), f"cvt.rn.f16x2.{_FP8_PAIRS[dtype]}"
        pairs = [
            llvm.inline_asm(
                word, [x], f"{{ .reg .b16 low, high; mov.b32 {{low, high}}, $1; {convert} $0, {half}; }}", "=r,r"
            )
            for x in vectors.items(vectors.bitcast(run, vectors.of(count // 4, word)))
            for half in ("low", "high")
        ]
        halves = vectors.bitcast(vectors.pack(pairs), vectors.of(count, mlir.element(f16)))
        return llvm.fpext(vectors.of(count, mlir.element(f32)), halves)

    def _from_first_lane(self, word: Value) -> Value:
        settings = self.builder.integer(0), self.builder.integer(self.target.wave_size)
        return gpu.ShuffleOp(word, *settings, gpu.ShuffleMode.IDX).shuffleResult

    def _global_memory(self, regions: Mapping[str, Region]) -> PredicatedMemory:
        return PredicatedMemory(self.builder, regions, "device")


def _are_packed_bytes(run: Value, result: Type) -> bool:
    is_held = result.element_type in map(mlir.element, (f16, bf16, f32))
    return is_held and run.type.element_type == mlir.integer(8) and vectors.length(run) % 4 == 0


def _bytes_as_floats(run: Value, is_signed: bool) -> Value:
    """Each byte becomes the lowest of 2^23, which is then subtracted. `cvt` from a byte is much slower."""
    count, word = vectors.length(run), mlir.integer(32)
    words = vectors.bitcast(run, vectors.of(count // 4, word))
    words = arith.xori(words, mlir.constant(0x80808080 - 2**32, words.type)) if is_signed else words
    placed = [
        llvm.inline_asm(word, [x], f"prmt.b32 $0, $1, 0x4B000000, {0x7440 + byte:#x};", "=r,r")
        for x in vectors.items(words)
        for byte in range(4)
    ]
    floats = vectors.bitcast(vectors.pack(placed), vectors.of(count, mlir.element(f32)))
    return arith.subf(floats, mlir.constant(2.0**23 + 128 * is_signed, floats.type))


def _are_bf16_pairs(run: Value, result: Type) -> bool:
    types = [run.type.element_type, result.element_type]
    return types == [mlir.element(bf16), mlir.element(f32)] and vectors.length(run) % 2 == 0


def _widened(run: Value, result: Type) -> Value:
    """Pairs of bf16 as f32, by one shift or mask each. LLVM would first take the pairs apart."""
    pairs = vectors.length(run) // 2
    words = vectors.bitcast(run, vectors.of(pairs, mlir.integer(32)))
    low = arith.shli(words, mlir.constant(16, words.type))
    high = arith.andi(words, mlir.constant(-(2**16), words.type))
    order = [pair + half * pairs for pair in range(pairs) for half in (0, 1)]
    return vectors.bitcast(vectors.take(vectors.join([low, high]), order), result)
