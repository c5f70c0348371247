"""One operand's tile on its way from global memory, through registers and LDS, to the MFMA."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled import vectors
from ck_mlir.pipelines.tiled.cdna import swizzle
from ck_mlir.pipelines.tiled.expression import loads
from ck_mlir.pipelines.tiled.kernel import Kernel
from ck_mlir.pipelines.tiled.memory import WIDEST, Lds
from ck_mlir.pipelines.tiled.problem import K
from ck_mlir.pipelines.tiled.tiling import TileOperand
from ck_mlir.pipelines.tiled.view import Point, View, access_length
from ck_mlir.symbolic import Index, index

_LANES = 64
_CACHE_LINE = 128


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
        return min(max(1 << max(share.bit_length() - 1, 0), 4 // self.operand.dtype.size), self.per_load)

    @property
    def _abreast(self) -> int:
        """How many consecutive threads take blocks of the same k: enough to cover a cache line."""
        return math.gcd(self.operand.rows // self.per_load, _CACHE_LINE // WIDEST) if self.is_transposed else 1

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
    def registers(self) -> int:
        """An estimate of what a thread's loads of one tile occupy."""
        elements = self.rounds * self.block_rows * self.block_depth
        lengths = {
            load: access_length(load, self.operand.contiguous, self.per_load) for load in loads(self.operand.node)
        }
        return sum(elements // n * max(n * load.type.width // 32, 1) for load, n in lengths.items())

    def block(self, number: Index) -> tuple[Index, Index]:
        """The first row and k of a block."""
        abreast, deep = self._abreast, self.depth // self.block_depth
        row = number // (abreast * deep) * abreast + number % abreast
        return row * self.block_rows, number // abreast % deep * self.block_depth

    def address(self, row: Index, k: Index) -> Index:
        return (row * self.depth + k) * self.operand.dtype.size


class Tile:
    def __init__(self, kernel: Kernel, layout: TileLayout, lds: Lds, start: int, mma_rows: int, per_read: int) -> None:
        self._kernel, self._layout, self._lds, self._start = kernel, layout, lds, start
        self._mma_rows, self._per_read, self._operand = mma_rows, per_read, layout.operand
        self._view = View(kernel, [self._operand.node], self._operand.contiguous, layout.per_load)
        size, banks = self._operand.dtype.size, kernel.target.lds_banks
        reads = [self._fragment(index(lane), index(0), 0) for lane in swizzle.read_lanes(per_read * size, banks)]
        writes = [layout.address(*layout.block(index(lane))) for lane in range(_LANES)]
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

    def _fragment(self, lane: Index, first_row: Index, k_slice: int) -> Index:
        # Which k a lane holds does not matter as long as A and B agree, so one wide read feeds several MFMAs.
        k = (k_slice * (_LANES // self._mma_rows) + lane // self._mma_rows) * self._per_read
        return self._layout.address(first_row + lane % self._mma_rows, k)

    def read(self, first_row: Index, k_slice: int, buffer: Index) -> Value:
        address = self._start + self._swizzle(self._fragment(self._kernel.thread % _LANES, first_row, k_slice))
        return self._lds.read_words(address, self._per_read * self._operand.dtype.size)
