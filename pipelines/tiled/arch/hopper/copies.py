"""One operand's tile in shared memory, in wgmma's 128-byte swizzle."""

from __future__ import annotations

import math
from dataclasses import dataclass

from iree.compiler.dialects import arith

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.hopper import ptx
from ck_mlir.pipelines.tiled.graph.gemm import K
from ck_mlir.pipelines.tiled.graph.nodes import Load
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import WIDEST, Lds
from ck_mlir.pipelines.tiled.lang.tiling import TileOperand
from ck_mlir.pipelines.tiled.lang.view import Point, View, access_length
from ck_mlir.symbolic import Index, Varies, index

WARPGROUP = 128
LINE_BYTES, LINE = 128, 64  # a line of the swizzle, in bytes and in elements
SWIZZLE_BYTES = 8 * LINE_BYTES  # after which the pattern repeats
_CHUNK = 8  # elements in 16 bytes
_SMALLEST_COPY = 4
_TOGETHER = 4  # chunks that a thread has in flight where they pass through registers


@dataclass(frozen=True)
class Tile:
    """Slabs of lines. A line runs along the operand's contiguous axis, so wgmma does any transposing."""

    operand: TileOperand
    depth: int
    start: int  # within a stage

    @property
    def is_k_major(self) -> bool:
        return self.operand.contiguous == K

    @property
    def lines(self) -> int:
        return self.operand.rows if self.is_k_major else self.depth

    @property
    def bytes(self) -> int:
        return self.operand.rows * self.depth * self.operand.dtype.size

    @property
    def copy_bytes(self) -> int:
        """The size of an asynchronous copy, or 0 if the elements must pass through registers."""
        node = self.operand.node
        if not isinstance(node, Load) or self.operand.contiguous not in node.offset.variables:
            return 0
        size = access_length(node, self.operand.contiguous) * self.operand.dtype.size
        return size if size >= _SMALLEST_COPY else 0

    @property
    def is_regular(self) -> bool:
        """Whether a thread's chunks lie at constant distances, with no masks, and so share one address."""
        node = self.operand.node
        if not (isinstance(node, Load) and node.mask.is_always and self.copy_bytes == WIDEST):
            return False
        return all(len(term) < 2 and not any(atom.function for atom in term) for term in node.offset.terms)

    def _chunk(self, thread: Index, round_: Index, origin: Point, step: Index) -> tuple[Point, Index]:
        """Where a thread's chunk lies in the problem, and in the stage."""
        line, chunk = thread // 8 + round_ * ((thread.high + 1) // 8), thread % 8
        along, across = line // self.lines * LINE + chunk * _CHUNK, line % self.lines
        row, k = (across, along) if self.is_k_major else (along, across)
        at = {**origin, self.operand.axis: origin[self.operand.axis] + row, K: step * self.depth + k}
        return at, self.start + line * LINE_BYTES + (chunk ^ thread // 8 % 8) * WIDEST

    def fill(self, kernel: KernelBuilder, lds: Lds, thread: Index, stage: Index, origin: Point, step: Index) -> None:
        """Load a step's tile with all the threads that `thread` may stand for."""
        builder, rounds = kernel.builder, self.bytes // (WIDEST * (thread.high + 1))
        view = View(kernel, [self.operand.node], self.operand.contiguous, _CHUNK)

        def load(numbers: list[Index]) -> None:
            chunks = [self._chunk(thread, number, origin, step) for number in numbers]
            if self.copy_bytes:
                for at, address in chunks:
                    self._copy(kernel, view, at, lds.start + stage + address)
                return
            for (at, address), fetched in zip(chunks, [view.fetch(at) for at, _ in chunks], strict=True):
                lds.write(stage + address, *view.finish(at, fetched))

        if self.copy_bytes == WIDEST:
            load(list(map(index, range(rounds))))
            return
        together = math.gcd(rounds, _TOGETHER)
        with builder.loop(0, rounds // together, varies=Varies.STEP | Varies.THREAD) as loop:
            load([loop.index * together + i for i in range(together)])

    def _copy(self, kernel: KernelBuilder, view: View, at: Point, destination: Index) -> None:
        builder, node, size = kernel.builder, self.operand.node, self.copy_bytes
        assert isinstance(node, Load)
        for i, (offset, mask) in enumerate(view.accesses(node, at)):
            valid = None if mask.is_always else builder.integer(builder.select(mask, index(size), index(0)))
            ptx.copy(
                builder.integer(destination + i * size),
                kernel.memory.pointer(node.tensor, offset),
                size,
                valid,
            )

    def descriptor(self, kernel: KernelBuilder, stage: Index, row: Index, k: int) -> Value:
        """For the part of the tile that starts at `row` and `k`. `stage` is a shared-memory address."""
        slab = self.lines * LINE_BYTES
        along, across = (index(k), row) if self.is_k_major else (row, index(k))
        within = self.start + along // LINE * slab + across * LINE_BYTES + along % LINE * self.operand.dtype.size
        # Sizes count 16 bytes: between slabs at bit 16, between eights of lines at bit 32. Bit 62 is the swizzle.
        low = kernel.builder.integer(stage // WIDEST + within // WIDEST + (slab // WIDEST << 16))
        high = mlir.constant(1 << 62 | SWIZZLE_BYTES // WIDEST << 32, mlir.integer(64))
        return arith.ori(arith.extui(high.type, low), high)
