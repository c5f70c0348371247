"""Loads, stores and atomic adds, in global memory and in LDS."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, memref

from ck_mlir import mlir
from ck_mlir.dtypes import DType
from ck_mlir.mlir import Type, Value
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.builder import Builder
from ck_mlir.signature import Signature
from ck_mlir.symbolic import Index, Mask, Varies, index

NEAR_BYTES = 2**31  # a tensor up to this size is addressed with 32-bit offsets
WIDEST = 16  # bytes in one access
_GLOBAL, _LDS = 1, 3  # LLVM's address spaces


@dataclass(frozen=True)
class Region:
    dtype: DType
    is_far: bool = False
    room: int = 0  # bytes that are known to lie between its end and NEAR_BYTES


def regions_of(signature: Signature) -> dict[str, Region]:
    regions = {}
    for p in signature.tensors:
        room = NEAR_BYTES - p.tensor.span_at({}) * p.dtype.size if p.tensor.is_static else 0
        regions[p.name] = Region(p.dtype, room < 0, room)
    return regions


def pointer_type(space: int) -> Type:
    return ir.Type.parse(f"!llvm.ptr<{space}>")


def _advance(pointer: Value, distance: Value) -> Value:
    return llvm.getelementptr(pointer.type, pointer, [distance], [-(2**31)], mlir.integer(8), None)


def address_of(buffer: Value) -> Value:
    return arith.index_castui(mlir.integer(64), memref.extract_aligned_pointer_as_index(buffer))


class GlobalMemory:
    """Through plain pointers. Offsets count elements, and `count` elements are contiguous and aligned."""

    def __init__(self, builder: Builder, regions: Mapping[str, Region], scope: str) -> None:
        self._builder, self.regions, self._scope = builder, dict(regions), scope

    def set_address(self, name: str, address: Value) -> None:
        self._builder.define(("address", name), llvm.inttoptr(pointer_type(_GLOBAL), address))

    def add_part(self, name: str, region: Region, whole: str, start: Index) -> None:
        """Let `name` stand for the part of a workspace that begins at the byte `start`."""
        self.regions[name] = region
        self.set_address(name, llvm.ptrtoint(mlir.integer(64), self.pointer(whole, start)))

    def pointer(self, name: str, offset: Index) -> Value:
        """Parts that vary differently are added one by one, so that each can be hoisted or folded."""
        region, pointer = self.regions[name], self._builder.once(("address", name))
        fixed = offset.constant_term
        stepping = offset.part(lambda varies: Varies.STEP in varies)
        # Padding makes the fixed part negative, and the others then reach that far beyond the tensor's end.
        bits = 64 if region.is_far or -fixed * region.dtype.size > region.room else 32
        for part in (offset - stepping - fixed, stepping, index(fixed)):
            if part != 0:
                pointer = _advance(pointer, self._builder.integer(part * region.dtype.size, bits))
        return pointer

    def fills_with_zeros(self, name: str) -> bool:
        """Whether a masked load gives zeros. If not, it gives the tensor's first bytes."""
        return False

    def load(self, name: str, offset: Index, mask: Mask, count: int) -> Value:
        size, pointer = count * self.regions[name].dtype.size, self.pointer(name, offset)
        if not mask.is_always:
            pointer = arith.select(self._builder.test(mask), pointer, self.pointer(name, index(0)))
        return llvm.load(vectors.words(size), pointer, alignment=size)

    def load_or_zeros(self, name: str, offset: Index, mask: Mask, count: int) -> Value:
        """From a tensor that this kernel does not write."""
        word = self.load(name, offset, mask, count)
        if mask.is_always or self.fills_with_zeros(name):
            return word
        return arith.select(self._builder.test(mask), word, mlir.constant(0, word.type))

    def store(self, name: str, offset: Index, mask: Mask, value: Value) -> None:
        size = vectors.length(value) * self.regions[name].dtype.size
        with self._builder.when(mask):
            llvm.store(vectors.bitcast(value, vectors.words(size)), self.pointer(name, offset), alignment=size)

    def add(self, name: str, offset: Index, mask: Mask, value: Value) -> None:
        """An atomic add. Where the chip has no such instruction, LLVM makes a compare-and-swap loop."""
        dtype, count = self.regions[name].dtype, vectors.length(value)
        with self._builder.when(mask):
            llvm.AtomicRMWOp(
                llvm.AtomicBinOp.fadd if dtype.is_float else llvm.AtomicBinOp.add,
                self.pointer(name, offset),
                value if count > 1 else vectors.item(value, 0),
                llvm.AtomicOrdering.monotonic,
                syncscope=self._scope,
                alignment=count * dtype.size,
            )


class Lds:
    """A workgroup's shared memory. Addresses count bytes."""

    def __init__(self, builder: Builder, size: int, alignment: int = WIDEST) -> None:
        """Beyond 16 bytes, `alignment` is made at run time and takes that much of `size`."""
        self._builder = builder
        space = mlir.attribute("#gpu.address_space<workgroup>")
        buffer = memref.alloc(ir.MemRefType.get([size], mlir.integer(8), memory_space=space), [], [], alignment=WIDEST)
        start = arith.trunci(mlir.integer(32), address_of(buffer))
        if alignment > WIDEST:
            start = arith.andi(arith.addi(start, builder.integer(alignment - 1)), builder.integer(-alignment))
        self.start = builder.bind(arith.shrui(start, builder.integer(4)), Varies.NEVER, 2**14) * WIDEST
        self._base = llvm.inttoptr(pointer_type(_LDS), start)

    def pointer(self, address: Index) -> Value:
        fixed = address.constant_term
        pointer = _advance(self._base, self._builder.integer(address - fixed))
        return _advance(pointer, self._builder.integer(fixed)) if fixed else pointer

    def read(self, address: Index, count: int, dtype: DType) -> Value:
        return vectors.bitcast(self.read_words(address, count * dtype.size), vectors.of(count, mlir.element(dtype)))

    def read_scalar(self, address: Index, scalar_type: Type) -> Value:
        """LLVM may widen the read of a short vector into bytes that another wave is writing."""
        return llvm.load(scalar_type, self.pointer(address), alignment=scalar_type.width // 8)

    def read_words(self, address: Index, size: int) -> Value:
        return llvm.load(vectors.words(size), self.pointer(address), alignment=size)

    def write(self, address: Index, value: Value) -> None:
        size = vectors.length(value) * value.type.element_type.width // 8
        llvm.store(vectors.bitcast(value, vectors.words(size)), self.pointer(address), alignment=size)
