"""gfx950's way to LDS: loads that skip the registers, and reads that transpose."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from iree.compiler.dialects import rocdl

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.amd.memory import BufferMemory
from ck_mlir.pipelines.tiled.arch.copy import Copy, OperandBuffer
from ck_mlir.pipelines.tiled.arch.swizzle import Phase, Swizzle, read_lanes
from ck_mlir.pipelines.tiled.graph.gemm import K
from ck_mlir.pipelines.tiled.graph.nodes import Load
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout, Place
from ck_mlir.pipelines.tiled.lang.memory import NEAR_BYTES, WIDEST, Lds
from ck_mlir.pipelines.tiled.lang.tiling import TileOperand
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import Index
from ck_mlir.targets import Target

_SIDE = 4  # in a transposing read, 16 lanes each name 4 rows at one k, and each gets 4 k of one row
_NO_LOADS_PENDING = 0x0F70  # s_waitcnt vmcnt(0)


def _named_by_lanes(fragment: Layout, axis: str) -> Layout:
    """What the lanes must name in transposing reads, so that they get `fragment`."""
    _, beyond = fragment.split({axis: _SIDE * _SIDE, K: 1})
    square = Layout().in_registers(axis, _SIDE).across_threads(axis, _SIDE).across_threads(K, _SIDE)
    square = square.in_registers(K, fragment.vector_width(K) // _SIDE)
    return Layout(square.registers, square.threads + beyond.threads[1:])


@dataclass(frozen=True)
class _DirectBuffer(OperandBuffer):
    swizzle: Swizzle
    first_thread: Index  # of the wave

    def read_fragment(self, layout: Layout, corner: Mapping[str, Index | int]) -> Value:
        if self.contiguous == K:
            return super().read_fragment(layout, corner)
        assert self.contiguous
        places = self._places(_named_by_lanes(layout, self.contiguous), corner)
        run = vectors.of(_SIDE, mlir.integer(16))
        runs = [rocdl.ds_read_tr16_b64_(run, self.lds.pointer(self.start + self.address(x))) for x in places]
        return vectors.bitcast(vectors.join(runs), vectors.words(layout.register_count * self.dtype.size))


class DirectCopy(Copy):
    """In LDS a tile lies as it does in memory, and a wave's load fills 1024 consecutive bytes."""

    @staticmethod
    def obstacle(operand: TileOperand, target: Target) -> str | None:
        node = operand.node
        if not target.loads_into_lds:
            return f"must pass through registers, since {target} has no 16-byte load into LDS"
        if not isinstance(node, Load):
            return "is converted or computed on the way"
        if operand.accesses > 1 or operand.contiguous not in node.offset.variables:
            return "is not aligned to 16 bytes"
        if operand.contiguous != K and operand.dtype.size != 2:
            return "is neither contiguous in K nor of a 16-bit type"
        is_static = all(name[0] == "_" for name in node.offset.variables)
        return "spans over 2 GiB" if is_static and node.offset.high * operand.dtype.size >= NEAR_BYTES else None

    @property
    def _extents(self) -> dict[str, int]:
        """The contiguous axis first."""
        extents = {K: self.depth, self.operand.axis: self.operand.rows}
        return extents if self.operand.contiguous == K else dict(reversed(extents.items()))

    @cached_property
    def layout(self) -> Layout:
        return Layout.in_memory_order(self._extents, self.vector_width)

    def _unswizzled(self, place: Place) -> Index:
        (fast, line), (slow, _) = self._extents.items()
        return (place[slow] * line + place[fast]) * self.operand.dtype.size

    def buffer(self, kernel: KernelBuilder, lds: Lds, start: int, fragment: Layout) -> OperandBuffer:
        target, axis = kernel.target, self.operand.contiguous
        named = fragment if axis == K else _named_by_lanes(fragment, axis)
        lanes = read_lanes(target, named.vector_width(axis) * self.operand.dtype.size)
        reads = Phase([int(self._unswizzled(named.at(lane))) for lane in lanes], target.lds_banks)
        swizzle = Swizzle.avoiding_conflicts(target.lds_banks, [reads])
        plain = self._buffer(kernel, lds, start, lambda place: swizzle(self._unswizzled(place)), axis)
        return _DirectBuffer(**vars(plain), swizzle=swizzle, first_thread=kernel.uniform_thread())

    def fetch(self, buffer: OperandBuffer, origin: Point, step: Index, round_: Index | int) -> list[Value]:
        """The lanes' places in LDS are fixed, so the swizzle is applied to what they load."""
        load, memory = self.operand.node, buffer.kernel.memory
        assert isinstance(buffer, _DirectBuffer) and isinstance(load, Load) and isinstance(memory, BufferMemory)
        number = buffer.swizzle(self._number(buffer, round_) * WIDEST) // WIDEST
        at = self._point(self.layout.at(number), origin, step)
        destination = buffer.lds.pointer(buffer.start + (buffer.first_thread + round_ * self.threads) * WIDEST)
        memory.load_into(destination, load.tensor, load.offset.substitute(at), load.mask.substitute(at))
        return []


def wait_for_loads() -> None:
    rocdl.s_waitcnt(_NO_LOADS_PENDING)
