"""Global memory on AMD's chips."""

from __future__ import annotations

from collections.abc import Mapping

from iree.compiler.dialects import arith, rocdl

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.builder import Builder
from ck_mlir.pipelines.tiled.lang.memory import NEAR_BYTES, WIDEST, GlobalMemory, Region, pointer_type
from ck_mlir.symbolic import Index, Mask, Varies, index

_DESCRIPTOR = 8  # LLVM's address space for a buffer descriptor


class BufferMemory(GlobalMemory):
    """Through AMD's buffer instructions, where an offset past the limit reads zeros and writes nothing."""

    def __init__(self, builder: Builder, regions: Mapping[str, Region], flags: int) -> None:
        super().__init__(builder, regions, "agent")
        self._flags = flags

    def set_address(self, name: str, address: Value) -> None:
        super().set_address(name, address)
        settings = (mlir.constant(x, mlir.integer(bits)) for x, bits in ((0, 16), (NEAR_BYTES, 64), (self._flags, 32)))
        descriptor = rocdl.make_buffer_rsrc(pointer_type(_DESCRIPTOR), self.pointer(name, index(0)), *settings)
        self._builder.define(("descriptor", name), descriptor)

    def fills_with_zeros(self, name: str) -> bool:
        return not self.regions[name].is_far

    def load(self, name: str, offset: Index, mask: Mask, count: int) -> Value:
        if self.regions[name].is_far:
            return super().load(name, offset, mask, count)
        size = count * self.regions[name].dtype.size
        return rocdl.raw_ptr_buffer_load(vectors.words(size), *self._locate(name, offset, mask))

    def store(self, name: str, offset: Index, mask: Mask, value: Value) -> None:
        if self.regions[name].is_far:
            super().store(name, offset, mask, value)
            return
        size = vectors.length(value) * self.regions[name].dtype.size
        rocdl.raw_ptr_buffer_store(vectors.bitcast(value, vectors.words(size)), *self._locate(name, offset, mask))

    def load_into(self, lds: Value, name: str, offset: Index, mask: Mask) -> None:
        """Start a load of 16 bytes per lane to consecutive places in LDS. LLVM adds no wait for it."""
        descriptor, own, shared = self._locate(name, offset, mask)
        size, zero = self._builder.integer(WIDEST), self._builder.integer(0)
        rocdl.raw_ptr_buffer_load_async_lds(descriptor, lds, size, own, shared, zero)

    def _locate(self, name: str, offset: Index, mask: Mask) -> tuple[Value, Value, Value]:
        """The descriptor, the lane's offset and the wave's. Only the wave's should change in the K loop."""
        builder, offset = self._builder, offset * self.regions[name].dtype.size
        shared = offset.part(lambda varies: Varies.STEP in varies and Varies.THREAD not in varies)
        shared -= min(shared.low, 0) if shared.low > -NEAR_BYTES else 0
        if min(shared.low, (offset - shared).low) < 0:  # the hardware takes both as unsigned
            shared = index(0)
        own = builder.integer(offset - shared)
        if not mask.is_always:
            own = arith.select(builder.test(mask), own, builder.integer(NEAR_BYTES))
        return builder.once(("descriptor", name)), own, builder.integer(shared)
