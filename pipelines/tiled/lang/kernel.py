"""One kernel under construction: its arguments, its threads, and the primitives that each vendor supplies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from iree.compiler.dialects import arith, gpu, llvm

from ck_mlir import mlir
from ck_mlir.dtypes import DType
from ck_mlir.mlir import Type, Value
from ck_mlir.pipelines.tiled.lang import small_floats, vectors
from ck_mlir.pipelines.tiled.lang.builder import Builder
from ck_mlir.pipelines.tiled.lang.memory import GlobalMemory, Region
from ck_mlir.signature import Signature
from ck_mlir.symbolic import Index, Lookup, Varies
from ck_mlir.targets import Target


class KernelBuilder(ABC):
    _REGISTER: str  # the constraint by which inline assembly asks for a lane's own 32-bit register

    def __init__(self, target: Target, signature: Signature, regions: Mapping[str, Region], threads: int) -> None:
        self.target, self.signature, self.threads = target, signature, threads
        self.builder = Builder(self._look_up)
        self.memory = self._global_memory(regions)
        self.thread = self._bind(gpu.thread_id(gpu.Dimension.x, upper_bound=threads), Varies.THREAD, threads - 1)
        self.workgroup = self._bind(gpu.block_id(gpu.Dimension.x), Varies.TILE, 2**31 - 1)

    def _bind(self, value: Value, varies: Varies, high: int) -> Index:
        return self.builder.bind(arith.index_castui(mlir.integer(32), value), varies, high)

    def _look_up(self, lookup: Lookup) -> Value:
        mask = lookup.mask
        word = self.memory.load(lookup.tensor, lookup.offset, mask, 1)
        if mask.is_always or self.memory.fills_with_zeros(lookup.tensor):
            return word
        return arith.select(self.builder.test(mask), word, self.builder.integer(0))

    def look_up(self, indices: Iterable[Index], at: Mapping[str, Index]) -> None:
        """Start the loads that these indices need at a point. Later uses in this scope then find them done."""
        for found in (found for x in indices for found in x.lookups):
            self.builder.integer(found.alone.substitute(at))

    def uniform(self, x: Index) -> Index:
        """`Builder.settle` for what is the same in all lanes. It is then in a scalar register, however it was made."""
        if x.is_constant or not (x.lookups or self.target.is_amd):
            return self.builder.settle(x)
        return self.builder.bind(self._from_first_lane(self.builder.integer(x)), x.varies, x.high)

    def set_scalar(self, name: str, dtype: DType, bits: Value) -> None:
        """Give a scalar parameter its value, from the low bits of an i64."""
        if dtype.size < 8:
            bits = arith.trunci(mlir.integer(8 * dtype.size), bits)
        self.builder.define(("scalar", name), vectors.bitcast(bits, vectors.held_as(mlir.element(dtype))))

    def fresh_thread(self) -> Index:
        """The thread's number, hidden from LLVM, so that what follows is not hoisted over the K loop."""
        hidden = self._hidden(self.builder.integer(self.thread))
        llvm.intr_assume(arith.cmpi(arith.CmpIPredicate.ult, hidden, self.builder.integer(self.threads)), [], [])
        return self.builder.bind(hidden, Varies.THREAD, self.threads - 1)

    def opaque(self, value: Value) -> Value:
        """The same 32-bit words, hidden from LLVM, so that what was computed from them before is not reused."""
        words = vectors.bitcast(value, vectors.of(getattr(value.type, "shape", [1])[0], mlir.integer(32)))
        return vectors.bitcast(vectors.pack([self._hidden(x) for x in vectors.items(words)]), value.type)

    def _hidden(self, word: Value) -> Value:
        return llvm.inline_asm(word.type, [word], "", f"={self._REGISTER},0", has_side_effects=True)

    def uniform_thread(self) -> Index:
        """The wave's first thread, in a form that the compiler knows to be the same in all its lanes."""
        size = self.target.wave_size
        wave = self._from_first_lane(self.builder.integer(self.thread // size))
        return self.builder.bind(wave, Varies.THREAD, self.threads // size - 1) * size

    def exchange(self, value: Value, distance: int) -> Value:
        """The scalar of the lane whose number is this lane's xor `distance`. All lanes of the wave must take part."""
        if (bits := value.type.width) < 32:
            word = arith.extui(mlir.integer(32), vectors.bitcast(value, mlir.integer(bits)))
            return vectors.bitcast(arith.trunci(mlir.integer(bits), self._exchange_word(word, distance)), value.type)
        if bits == 32:
            return vectors.bitcast(self._exchange_word(vectors.bitcast(value, mlir.integer(32)), distance), value.type)
        words = vectors.bitcast(value, vectors.of(bits // 32, mlir.integer(32)))
        moved = [self._exchange_word(vectors.item(words, i), distance) for i in range(bits // 32)]
        return vectors.bitcast(vectors.pack(moved), value.type)

    def apply(self, name: str, result: Type, operands: Sequence[Value], attributes: Mapping[str, Any]) -> Value:
        """An element-wise op of the arith or math dialect, on vectors."""
        return vectors.apply(name, result, *operands, **attributes)

    def decode(self, run: Value, dtype: DType) -> Value:
        """Floats of 8 bits or fewer, as f32."""
        return small_floats.decode(run, dtype, dtype in self.target.fp8)

    def and_or(self, word: Value, mask: int, bits: int) -> Value:
        """`word & mask | bits` of an i32, in one instruction."""
        return arith.ori(arith.andi(word, self.builder.integer(mask)), self.builder.integer(bits))

    def _exchange_word(self, word: Value, distance: int) -> Value:
        settings = self.builder.integer(distance), self.builder.integer(self.target.wave_size)
        return gpu.ShuffleOp(word, *settings, gpu.ShuffleMode.XOR).shuffleResult

    @abstractmethod
    def barrier(self) -> None:
        """All threads have finished their LDS accesses. Global loads stay in flight."""

    @abstractmethod
    def wave_barrier(self) -> None:
        """The lanes of this wave see each other's LDS accesses."""

    @abstractmethod
    def issue_loads(self) -> None:
        """The loads before this point start here, however late they are used."""

    @abstractmethod
    def exp2(self, value: Value) -> Value:
        """Of an f32, in one instruction. Subnormal results are flushed."""

    @abstractmethod
    def pick_bytes(self, low: Value, high: Value, places: Sequence[int]) -> Value:
        """An i32 of four of the eight bytes in two others, in one instruction."""

    @abstractmethod
    def _from_first_lane(self, word: Value) -> Value: ...

    @abstractmethod
    def _global_memory(self, regions: Mapping[str, Region]) -> GlobalMemory: ...
