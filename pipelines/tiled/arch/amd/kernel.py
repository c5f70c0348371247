"""A kernel's primitives on AMD's chips."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from iree.compiler.dialects import amdgpu, llvm, rocdl

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.amd.memory import BufferMemory
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import Region

# DPP lets an instruction read another lane of its row of 16, with no trip through the LDS unit.
# These controls, applied in turn, reach the lane at each xor distance.
_DPP: dict[str, dict[int, tuple[int, ...]]] = {
    "cdna": {
        1: (0xB1,),  # quad_perm:[1,0,3,2]
        2: (0x4E,),  # quad_perm:[2,3,0,1]
        4: (0x141, 0x1B),  # row_half_mirror is xor 7, and quad_perm:[3,2,1,0] is xor 3
        8: (0x128,),  # row_ror:8
    },
    "rdna": {distance: (0x160 + distance,) for distance in range(1, 16)},  # row_xmask
}
_ALL_ROWS = _ALL_BANKS = 0xF
_SWIZZLE_LANES = 32  # ds_swizzle works within so many, and needs no register for an address


class AmdKernelBuilder(KernelBuilder):
    _REGISTER = "v"

    def barrier(self) -> None:
        amdgpu.lds_barrier()
        if not self.target.barriers_back_off:
            # MLIR then makes it inline assembly, which LLVM may copy into both arms of a branch that splits a wave.
            # This emits nothing, but is convergent, so the block is never copied.
            rocdl.wave_barrier()

    def wave_barrier(self) -> None:
        rocdl.wave_barrier()

    def issue_loads(self) -> None:
        rocdl.sched_barrier(mlir.attribute("#rocdl.sched_group_mask<none>"))

    def exp2(self, value: Value) -> Value:
        return rocdl.exp2(value.type, value)

    def pick_bytes(self, low: Value, high: Value, places: Sequence[int]) -> Value:
        selector = self.builder.integer(int.from_bytes(places, "little"))
        return llvm.call_intrinsic(low.type, "llvm.amdgcn.perm", [high, low, selector], [], [])

    def _exchange_word(self, word: Value, distance: int) -> Value:
        if controls := _DPP[self.target.family].get(distance):
            for control in controls:
                word = rocdl.update_dpp(word.type, self.builder.integer(0), word, control, _ALL_ROWS, _ALL_BANKS, True)
            return word
        if (self.target.family, distance) == ("rdna", 16):
            # Each lane reads the other row of 16. Two words name the column for each, four bits apiece.
            same_columns = self.builder.integer(0x76543210), self.builder.integer(0xFEDCBA98)
            return rocdl.permlanex16(word.type, word, word, *same_columns, False, True)
        if distance < _SWIZZLE_LANES:
            # The pattern's fields are masks that it ands, ors and xors into the lane's number, five bits each.
            return rocdl.ds_swizzle(word.type, word, self.builder.integer(distance << 10 | _SWIZZLE_LANES - 1))
        return super()._exchange_word(word, distance)

    def _from_first_lane(self, word: Value) -> Value:
        return rocdl.readfirstlane(word.type, word)

    def _global_memory(self, regions: Mapping[str, Region]) -> BufferMemory:
        return BufferMemory(self.builder, regions, self.target.buffer_flags)
