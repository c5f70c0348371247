"""Copies into shared memory as wgmma reads it, in its 128-byte swizzle."""

from __future__ import annotations

import math
from functools import cached_property

from iree.compiler.dialects import arith

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.copy import Copy, OperandBuffer, RegisterCopy
from ck_mlir.pipelines.tiled.arch.hopper import ptx
from ck_mlir.pipelines.tiled.graph.gemm import K
from ck_mlir.pipelines.tiled.graph.nodes import Load
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout, Place
from ck_mlir.pipelines.tiled.lang.memory import WIDEST, Lds
from ck_mlir.pipelines.tiled.lang.tiling import TileOperand
from ck_mlir.pipelines.tiled.lang.view import Point, access_length
from ck_mlir.symbolic import Index, Varies, index
from ck_mlir.targets import Target

LINE_BYTES, LINE = 128, 64  # a line of the swizzle, in bytes and in elements
SWIZZLE_BYTES = 8 * LINE_BYTES  # after which the pattern repeats
_SMALLEST_COPY = 4
_TOGETHER = 4  # rounds that a thread has in flight where each takes several instructions


class WgmmaCopy(Copy):
    """The tile is slabs of lines. A line runs along the operand's contiguous axis, so wgmma does any transposing."""

    @property
    def is_k_major(self) -> bool:
        return self.operand.contiguous == K

    @property
    def is_wide(self) -> bool:
        """Whether a round takes one instruction."""
        return False

    @property
    def is_regular(self) -> bool:
        """Whether a thread's rounds lie at constant distances, with no masks, and so share one address."""
        return False

    @property
    def _across(self) -> str:
        return self.operand.axis if self.is_k_major else K

    @property
    def _lines(self) -> int:
        """In one slab."""
        return self.operand.rows if self.is_k_major else self.depth

    @cached_property
    def layout(self) -> Layout:
        along, slabs = self.operand.contiguous, self.operand.rows * self.depth // (self._lines * LINE)
        slab = Layout.in_memory_order({along: LINE, self._across: self._lines}, self.vector_width)
        return slab.across_threads(along, slabs)

    def _address(self, place: Place) -> Index:
        along, across = place[self.operand.contiguous], place[self._across]
        line, chunk = (along // LINE * self._lines + across).recombined(), along % LINE // self.vector_width
        return line * LINE_BYTES + (chunk ^ across % 8) * WIDEST

    def buffer(self, kernel: KernelBuilder, lds: Lds, start: int, fragment: Layout | None = None) -> OperandBuffer:
        """wgmma reads it by itself, and fixes the swizzle."""
        return self._buffer(kernel, lds, start, self._address, self.operand.contiguous)

    def fill(self, buffer: OperandBuffer, origin: Point, step: Index) -> None:
        """All rounds of a step's tile."""

        def move(rounds: list[Index]) -> None:
            for round_, fetched in [(x, self.fetch(buffer, origin, step, x)) for x in rounds]:
                self.stage(buffer, origin, step, round_, fetched)

        if self.is_wide:
            move(list(map(index, range(self.rounds))))
            return
        together = math.gcd(self.rounds, _TOGETHER)
        with buffer.kernel.builder.loop(0, self.rounds // together, varies=Varies.STEP | Varies.THREAD) as loop:
            move([loop.index * together + i for i in range(together)])

    def descriptor(self, buffer: OperandBuffer, corner: Place) -> Value:
        """By which wgmma finds the part of the tile that starts at `corner`."""
        along, across, slab = corner[self.operand.contiguous], corner[self._across], self._lines * LINE_BYTES
        within = along // LINE * slab + across * LINE_BYTES + along % LINE * self.operand.dtype.size
        # Sizes count 16 bytes: between slabs at bit 16, between eights of lines at bit 32. Bit 62 is the swizzle.
        low = (buffer.lds.start + buffer.start + within) // WIDEST + (slab // WIDEST << 16)
        high = mlir.constant(1 << 62 | SWIZZLE_BYTES // WIDEST << 32, mlir.integer(64))
        return arith.ori(arith.extui(high.type, buffer.kernel.builder.integer(low)), high)


class AsyncCopy(WgmmaCopy):
    """By cp.async, which goes on by itself and needs no registers."""

    @staticmethod
    def obstacle(operand: TileOperand, target: Target) -> str | None:
        if not isinstance(operand.node, Load):
            return "is converted or computed on the way"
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
            ptx.copy(to, buffer.kernel.memory.pointer(load.tensor, offset), size, valid)
        return []


class WgmmaRegisterCopy(WgmmaCopy, RegisterCopy):
    """For the operands that cp.async cannot serve."""


def _copy_bytes(operand: TileOperand) -> int:
    assert isinstance(operand.node, Load)
    return access_length(operand.node, operand.contiguous) * operand.dtype.size
