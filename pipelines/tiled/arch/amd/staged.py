"""One operand's tile on its way from global memory, through registers and LDS, to the matrix instruction."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.amd import swizzle
from ck_mlir.pipelines.tiled.graph.gemm import K
from ck_mlir.pipelines.tiled.graph.nodes import loads
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import WIDEST, Lds
from ck_mlir.pipelines.tiled.lang.tiling import TileOperand
from ck_mlir.pipelines.tiled.lang.view import Point, View, access_length
from ck_mlir.symbolic import Index, index
from ck_mlir.targets import CACHE_LINE, Mma


@dataclass(frozen=True)
class TileLayout:
    """In LDS a tile is [rows, depth], K fastest. Each thread moves `rounds` blocks of `block_rows` x `block_depth`.

    An operand that is contiguous in K has blocks of one row. Any other is loaded along its rows and transposed
    in registers.
    """

    operand: TileOperand
    depth: int
    threads: int

    @property
    def per_load(self) -> int:
        return WIDEST // self.operand.dtype.size

    @property
    def is_transposed(self) -> bool:
        return self.operand.contiguous != K

    @property
    def block_rows(self) -> int:
        return self.per_load if self.is_transposed else 1

    @property
    def block_depth(self) -> int:
        if not self.is_transposed:
            return self.per_load
        share = self.operand.rows * self.depth // (self.threads * self.per_load)
        # Whole dwords suit LDS, but are not worth a register for each of 64 bytes that are loaded singly.
        least = 1 if self.operand.accesses >= WIDEST else 4 // self.operand.dtype.size
        return min(max(1 << max(share.bit_length() - 1, 0), least), self.per_load)

    @property
    def _abreast(self) -> int:
        """How many consecutive threads take blocks of the same k: enough to cover a cache line."""
        return math.gcd(self.operand.rows // self.per_load, CACHE_LINE // WIDEST) if self.is_transposed else 1

    @property
    def rounds(self) -> int:
        return -(-self.operand.rows * self.depth // (self.block_rows * self.block_depth * self.threads))

    @property
    def bytes(self) -> int:
        """Threads with no block of the tile fill rows after it, which keeps branches out of the loop."""
        stripe = self._abreast * self.depth // self.block_depth
        rows = -(-self.rounds * self.threads // stripe) * self._abreast * self.block_rows
        return rows * self.depth * self.operand.dtype.size

    @property
    def _loads(self) -> list[int]:
        """The size in bits of each of a thread's loads of one tile."""
        elements, found = self.rounds * self.block_rows * self.block_depth, []
        for load in loads(self.operand.node):
            length = access_length(load, self.operand.contiguous, self.per_load)
            found += [length * load.type.width] * (elements // length)
        return found

    @property
    def registers(self) -> int:
        """An estimate of what those loads occupy."""
        return sum(max(bits // 32, 1) for bits in self._loads)

    @property
    def offsets(self) -> int:
        """How many addresses they have, each of which LLVM may keep in a register."""
        return len(self._loads)

    def block(self, number: Index) -> tuple[Index, Index]:
        """The first row and k of a block."""
        abreast, deep = self._abreast, self.depth // self.block_depth
        row = number // (abreast * deep) * abreast + number % abreast
        return row * self.block_rows, number // abreast % deep * self.block_depth

    def address(self, row: Index, k: Index) -> Index:
        return (row * self.depth + k) * self.operand.dtype.size


@dataclass(frozen=True)
class FragmentLayout:
    """What a wave reads of a tile at a time: a lane takes `length` consecutive k of one of `mma.m` rows.

    Which k a lane holds does not matter as long as A and B agree, so one wide read can feed several instructions.
    """

    mma: Mma
    lanes: int
    tile_depth: int

    @property
    def groups(self) -> int:
        """How many lanes of a row hold different k."""
        return self.lanes // (self.mma.m * self.mma.copies)

    @property
    def per_mma(self) -> int:
        return self.mma.k // self.groups

    @property
    def length(self) -> int:
        return max(min(WIDEST // self.mma.a.size, self.tile_depth // self.groups), self.per_mma)

    @property
    def bytes(self) -> int:
        return self.length * self.mma.a.size

    @property
    def k_slices(self) -> int:
        return self.tile_depth // (self.groups * self.length)

    def start(self, lane: Index, k_slice: int) -> tuple[Index, Index]:
        """A lane's row and first k."""
        return lane % self.mma.m, (k_slice * self.groups + lane // self.mma.m % self.groups) * self.length

    def served_together(self, size: int, banks: int) -> Sequence[int]:
        """The lanes whose reads of `size` bytes LDS serves in one cycle."""
        return swizzle.read_lanes(size, banks)


class Tile:
    def __init__(
        self, kernel: KernelBuilder, layout: TileLayout, lds: Lds, start: int, fragment: FragmentLayout
    ) -> None:
        self._kernel, self._layout, self._lds, self._start = kernel, layout, lds, start
        self._fragment, self._operand, self._read_bytes = fragment, layout.operand, min(fragment.bytes, WIDEST)
        self._view = View(kernel, [self._operand.node], self._operand.contiguous, layout.per_load)
        size, banks = self._operand.dtype.size, kernel.target.lds_banks
        readers = fragment.served_together(self._read_bytes, banks)
        reads = [layout.address(*fragment.start(index(lane), 0)) for lane in readers]
        writes = [layout.address(*layout.block(index(lane))) for lane in range(fragment.lanes)]
        phases = [
            swizzle.Phase(list(map(int, reads)), banks),
            swizzle.write_phase(list(map(int, writes)), layout.block_depth * size),
        ]
        self._swizzle = swizzle.Swizzle.avoiding_conflicts(banks, phases)

    def _block(self, round_: int) -> tuple[Index, Index]:
        return self._layout.block(self._kernel.thread + round_ * self._layout.threads)

    def _points(self, origin: Point, step: Index, round_: int) -> list[Point]:
        """Where each load of a block starts."""
        layout, axis = self._layout, self._operand.axis
        row, k = self._block(round_)
        if row.high >= self._operand.rows:
            row = row % self._operand.rows
        ks = range(layout.block_depth if layout.is_transposed else 1)
        return [{**origin, axis: origin[axis] + row, K: step * layout.depth + k + i} for i in ks]

    def fetch(self, origin: Point, step: Index, round_: int, buffer: Index) -> list[Value]:
        """Start to load a block. LDS has one buffer, so `buffer` is of no account here."""
        return [word for at in self._points(origin, step, round_) for word in self._view.fetch(at)]

    def stage(self, origin: Point, step: Index, round_: int, fetched: Sequence[Value]) -> None:
        """Write a fetched block to LDS."""
        points, (row, k) = self._points(origin, step, round_), self._block(round_)
        each = len(fetched) // len(points)
        runs = [self._view.finish(at, fetched[i * each : (i + 1) * each])[0] for i, at in enumerate(points)]
        if self._layout.is_transposed:
            block, width = vectors.join(runs), self._layout.per_load
            runs = [vectors.take(block, range(i, len(runs) * width, width)) for i in range(width)]
        for i, run in enumerate(runs):
            self._lds.write(self._start + self._swizzle(self._layout.address(row + i, k)), run)

    def read(self, first_row: Index, k_slice: int, buffer: Index) -> Value:
        row, k = self._fragment.start(self._kernel.thread % self._fragment.lanes, k_slice)
        first, size = self._layout.address(first_row + row, k), self._read_bytes
        places = (self._start + self._swizzle(first + offset) for offset in range(0, self._fragment.bytes, size))
        return vectors.join([self._lds.read_words(place, size) for place in places])
