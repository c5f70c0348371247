"""Copies into shared memory as wgmma reads it, in its 128-byte swizzle."""

from __future__ import annotations

import math
from functools import cached_property

from iree.compiler.dialects import arith

from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.copy import Copy, OperandBuffer, RegisterCopy
from ck_mlir.pipelines.tiled.arch.hopper import ptx
from ck_mlir.pipelines.tiled.arch.hopper.boxes import Matrices, TensorMap
from ck_mlir.pipelines.tiled.arch.hopper.slabs import SWIZZLE_BYTES, Slabs
from ck_mlir.pipelines.tiled.graph.gemm import K
from ck_mlir.pipelines.tiled.graph.nodes import Load, loads
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout, Place
from ck_mlir.pipelines.tiled.lang.memory import WIDEST, Lds
from ck_mlir.pipelines.tiled.lang.tiling import TileOperand
from ck_mlir.pipelines.tiled.lang.view import Point, access_length, access_of
from ck_mlir.symbolic import Index, Varies, index, within
from ck_mlir.targets import Target

LINE = 64  # the 16-bit elements in a line
_SMALLEST_COPY = 4
_TOGETHER = 4  # runs that a thread has in flight where each takes several instructions
_TRANSPOSED_DEPTH = 8  # the k of a block that a thread transposes


def _must_transpose(operand: TileOperand) -> bool:
    """wgmma itself transposes only 16-bit types."""
    return operand.contiguous != K and operand.dtype.size != 2


class WgmmaCopy(Copy):
    """The tile is slabs of lines. A line runs along the operand's contiguous axis, if wgmma can transpose it."""

    @property
    def is_k_major(self) -> bool:
        return self.slabs.along == K

    @property
    def is_wide(self) -> bool:
        """Whether a round takes one instruction."""
        return False

    @property
    def is_regular(self) -> bool:
        """Whether a thread's rounds lie at constant distances, with no masks, and so share one address."""
        return False

    @cached_property
    def slabs(self) -> Slabs:
        operand = self.operand
        if operand.contiguous == K or _must_transpose(operand):
            return Slabs(K, self.depth, operand.axis, operand.rows, operand.dtype)
        return Slabs(operand.axis, operand.rows, K, self.depth, operand.dtype)

    @property
    def bytes(self) -> int:
        return self.slabs.bytes

    @property
    def rounds(self) -> int:
        return -(-self.layout.thread_count // self.threads)

    @cached_property
    def layout(self) -> Layout:
        slabs, width = self.slabs, self.vector_width
        if _must_transpose(self.operand):
            axis, blocks = self.operand.axis, self.operand.rows // width
            layout = Layout().in_registers(axis, width).in_registers(K, _TRANSPOSED_DEPTH)
            # More lanes abreast would load longer runs, but write to the same banks.
            layout = layout.across_threads(axis, abreast := math.gcd(blocks, 4))
            return layout.across_threads(K, self.depth // _TRANSPOSED_DEPTH).across_threads(axis, blocks // abreast)
        slab = Layout.in_memory_order({slabs.along: slabs.line, slabs.across: slabs.lines}, width)
        return slab.across_threads(slabs.along, slabs.count)

    def buffer(self, kernel: KernelBuilder, lds: Lds, start: int, fragment: Layout | None = None) -> OperandBuffer:
        """wgmma reads it by itself, and fixes the swizzle."""
        return self._buffer(kernel, lds, start, self.slabs.address, self.slabs.along)

    def fetch_all(self, buffer: OperandBuffer, origin: Point, step: Index) -> list[list[Value]]:
        """Start all rounds of a step's tile, for `fill`. A copy through registers need not have its stage yet."""
        return [self.fetch(buffer, origin, step, round_) for round_ in range(self.rounds)]

    def fill(self, buffer: OperandBuffer, origin: Point, step: Index, fetched: list[list[Value]] | None = None) -> None:
        """All rounds of a step's tile."""
        builder = buffer.kernel.builder

        def stage(round_: Index | int, words: list[Value]) -> None:
            with builder.when(within(self._number(buffer, round_), self.layout.thread_count)):
                self.stage(buffer, origin, step, round_, words)

        if fetched or self.is_wide:
            for number, words in enumerate(fetched or self.fetch_all(buffer, origin, step)):
                stage(number, words)
            return
        together = math.gcd(self.rounds, max(_TOGETHER * self.vector_width // self.layout.register_count, 1))
        with builder.loop(0, self.rounds // together, varies=Varies.STEP | Varies.THREAD) as loop:
            rounds = [loop.index * together + i for i in range(together)]
            for round_, words in [(x, self.fetch(buffer, origin, step, x)) for x in rounds]:
                stage(round_, words)

    def descriptor(self, buffer: OperandBuffer, corner: Place) -> Value:
        """By which wgmma finds the part of the tile that starts at `corner`."""
        builder = buffer.kernel.builder
        # In a cluster, the high bits of an address are the workgroup's rank.
        base = arith.andi(builder.integer(buffer.lds.start // WIDEST), builder.integer(0x3FFF))
        within_lds = (buffer.start + self.slabs.unswizzled(corner)) // WIDEST
        # Sizes count 16 bytes: between slabs at bit 16, between eights of lines at bit 32. Bit 62 is the swizzle.
        low = builder.bind(base, Varies.NEVER, 0x3FFF) + within_lds + (self.slabs.slab_bytes // WIDEST << 16)
        return ptx.joined(builder.integer(low), 1 << 30 | SWIZZLE_BYTES // WIDEST)


class TmaCopy(WgmmaCopy):
    """By TMA. One thread hands the whole tile to `TensorMaps.load`, so it has no rounds.

    The kernel must build `tensor_map` first. That is why `best_copy` never answers with this kind.
    """

    @staticmethod
    def obstacle(operand: TileOperand, target: Target) -> str | None:
        return _plain_obstacle(operand) or _matrices(operand).obstacle()

    @property
    def rounds(self) -> int:
        return 0

    def tensor_map(self, sharers: int = 1, spare: str | None = None, spacing: int = 1) -> TensorMap:
        return TensorMap(_matrices(self.operand), self.slabs, sharers, spare, spacing=spacing)

    def fetch(self, buffer: OperandBuffer, origin: Point, step: Index, round_: Index | int) -> list[Value]:
        raise AssertionError("TMA moves whole tiles")


class AsyncCopy(WgmmaCopy):
    """By cp.async, which goes on by itself and needs no registers."""

    through_l1 = False

    @staticmethod
    def obstacle(operand: TileOperand, target: Target) -> str | None:
        if reason := _plain_obstacle(operand):
            return reason
        assert isinstance(operand.node, Load)
        if operand.contiguous not in operand.node.offset.variables or _copy_bytes(operand) < _SMALLEST_COPY:
            return f"is not aligned to {_SMALLEST_COPY} bytes"
        return None

    @cached_property
    def is_wide(self) -> bool:
        return _copy_bytes(self.operand) == WIDEST

    @property
    def is_regular(self) -> bool:
        load = self.operand.node
        assert isinstance(load, Load)
        is_linear = all(len(term) < 2 and not any(atom.function for atom in term) for term in load.offset.terms)
        return self.is_wide and load.mask.is_always and is_linear

    def fetch(self, buffer: OperandBuffer, origin: Point, step: Index, round_: Index | int) -> list[Value]:
        load, builder, place = self.operand.node, buffer.kernel.builder, self.layout.at(self._number(buffer, round_))
        assert isinstance(load, Load)
        destination = buffer.lds.start + buffer.start + buffer.address(place)
        size = buffer.source.lengths[load] * self.operand.dtype.size
        for i, (offset, mask) in enumerate(buffer.source.accesses(load, self._point(place, origin, step))):
            valid = None if mask.is_always else builder.integer(builder.select(mask, index(size), index(0)))
            to = builder.integer(destination + i * size)
            ptx.copy(to, buffer.kernel.memory.pointer(load.tensor, offset), size, valid, self.through_l1)
        return []


class CachedCopy(AsyncCopy):
    """Through L1, for short rows. Those share their cache lines, and every tile may ask for the same few."""

    through_l1 = True


class WgmmaRegisterCopy(WgmmaCopy, RegisterCopy):
    """For the operands that cp.async cannot serve."""

    @cached_property
    def vector_width(self) -> int:
        """Runs are longer than 16 bytes where that is what it takes to load 16 bytes of a narrower source."""
        operand, least = self.operand, WIDEST // self.operand.dtype.size
        sources = [x for x in loads(operand.node) if {K, operand.axis} <= x.offset.variables]
        for width in () if _must_transpose(operand) else (least, 2 * least, 4 * least):
            if any(access_of(x, operand.contiguous, width).elements * x.type.width == 8 * WIDEST for x in sources):
                return width
        return least


def _plain_obstacle(operand: TileOperand) -> str | None:
    if not isinstance(operand.node, Load):
        return "is converted or computed on the way"
    return "must be transposed on the way" if _must_transpose(operand) else None


def _matrices(operand: TileOperand) -> Matrices:
    load, across = operand.node, operand.axis if operand.contiguous == K else K
    assert isinstance(load, Load)
    return Matrices(load.tensor, operand.dtype, load.offset, load.mask, operand.contiguous, across)


def _copy_bytes(operand: TileOperand) -> int:
    assert isinstance(operand.node, Load)
    return access_length(operand.node, operand.contiguous) * operand.dtype.size
