"""The copy that any chip can do: through registers, into a tile that has K fastest in LDS."""

from __future__ import annotations

import math
from functools import cached_property

from ck_mlir.pipelines.tiled.arch import swizzle
from ck_mlir.pipelines.tiled.arch.copy import OperandBuffer, RegisterCopy
from ck_mlir.pipelines.tiled.graph.gemm import K
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout, Place
from ck_mlir.pipelines.tiled.lang.memory import WIDEST, Lds
from ck_mlir.symbolic import Index
from ck_mlir.targets import CACHE_LINE


class BlockCopy(RegisterCopy):
    """In each round a thread moves one block. That is one run along K, if the operand is contiguous in K.

    Any other operand is loaded in runs along its rows, at several k, and the block is transposed in registers.
    """

    @cached_property
    def layout(self) -> Layout:
        axis, width = self.operand.axis, self.vector_width
        if self.operand.contiguous == K:
            layout = Layout().in_registers(K, width)
        else:
            # Consecutive threads take blocks at the same k, until they cover a cache line.
            abreast = math.gcd(self.operand.rows // width, CACHE_LINE // WIDEST)
            layout = Layout().in_registers(axis, width).in_registers(K, self._block_depth).across_threads(axis, abreast)
        layout = layout.across_threads(K, self.depth // layout.extent(K))
        # Threads with no block of the tile fill rows after it, which keeps branches out of the loop.
        rounds = -(-self.operand.rows * self.depth // (layout.register_count * self.threads))
        return layout.across_threads(axis, -(-rounds * self.threads // layout.thread_count))

    @property
    def _block_depth(self) -> int:
        share = self.operand.rows * self.depth // (self.threads * self.vector_width)
        # Whole dwords suit LDS, but are not worth a register for each of 64 bytes that are loaded singly.
        least = 1 if self.operand.accesses >= WIDEST else 4 // self.operand.dtype.size
        return min(max(1 << max(share.bit_length() - 1, 0), least), self.vector_width)

    @property
    def bytes(self) -> int:
        return self.layout.extent(self.operand.axis) * self.depth * self.operand.dtype.size

    def _unswizzled(self, place: Place) -> Index:
        return (place[self.operand.axis] * self.depth + place[K]) * self.operand.dtype.size

    def buffer(self, kernel: KernelBuilder, lds: Lds, start: int, fragment: Layout) -> OperandBuffer:
        target, size = kernel.target, self.operand.dtype.size
        read_bytes, write_bytes = (min(x.vector_width(K) * size, WIDEST) for x in (fragment, self.layout.fastest(K)))
        reads = [int(self._unswizzled(fragment.at(lane))) for lane in swizzle.read_lanes(target, read_bytes)]
        writes = [int(self._unswizzled(self.layout.at(lane))) for lane in range(target.wave_size)]
        phases = [swizzle.Phase(reads, target.lds_banks), swizzle.write_phase(writes, write_bytes)]
        swizzled = swizzle.Swizzle.avoiding_conflicts(target.lds_banks, phases)
        return self._buffer(kernel, lds, start, lambda place: swizzled(self._unswizzled(place)), K)
