"""gfx950's way to LDS: loads that skip the registers, and reads that transpose."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler.dialects import rocdl

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.amd import swizzle
from ck_mlir.pipelines.tiled.arch.amd.memory import BufferMemory
from ck_mlir.pipelines.tiled.arch.amd.staged import FragmentLayout, TileLayout
from ck_mlir.pipelines.tiled.graph.gemm import K
from ck_mlir.pipelines.tiled.graph.nodes import Load
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import NEAR_BYTES, WIDEST, Lds
from ck_mlir.pipelines.tiled.lang.tiling import TileOperand
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import Index, index

_SQUARE, _RUN = 16, 4  # in a transposing read, 16 lanes each name 4 rows at one k, and get 4 k of one row
_NO_LOADS_PENDING = 0x0F70  # s_waitcnt vmcnt(0)


def obstacle(operand: TileOperand) -> str | None:
    """Why an operand cannot be loaded straight into LDS."""
    node = operand.node
    if not isinstance(node, Load):
        return "is converted or computed on the way"
    if operand.accesses > 1 or operand.contiguous not in node.offset.variables:
        return "is not aligned to 16 bytes"
    if operand.contiguous != K and operand.dtype.size != 2:
        return "is neither contiguous in K nor of a 16-bit type"
    is_static = all(name[0] == "_" for name in node.offset.variables)
    return "spans over 2 GiB" if is_static and node.offset.high * operand.dtype.size >= NEAR_BYTES else None


class DirectLayout(TileLayout):
    """In LDS a tile lies as it does in memory, and a wave's load fills 1024 consecutive bytes."""

    @property
    def rounds(self) -> int:
        return -(-self.operand.rows * self.depth // (self.per_load * self.threads))

    @property
    def bytes(self) -> int:
        return self.rounds * self.threads * WIDEST

    @property
    def registers(self) -> int:
        return 0

    def address(self, row: Index, k: Index) -> Index:
        return (
            (k * self.operand.rows + row) * self.operand.dtype.size if self.is_transposed else super().address(row, k)
        )


class DirectTile:
    """Has `Tile`'s methods. Even steps use one buffer, and odd steps another that lies `distance` after it."""

    def __init__(
        self, kernel: KernelBuilder, layout: TileLayout, lds: Lds, start: int, distance: int, fragment: FragmentLayout
    ) -> None:
        self._kernel, self._layout, self._lds, self._start, self._distance = kernel, layout, lds, start, distance
        self._fragment, self._operand = fragment, layout.operand
        size = _RUN * layout.operand.dtype.size if layout.is_transposed else fragment.bytes
        banks = kernel.target.lds_banks
        reads = [int(self._addresses(index(lane), index(0), 0)[0]) for lane in swizzle.read_lanes(size, banks)]
        self._swizzle = swizzle.Swizzle.avoiding_conflicts(banks, [swizzle.Phase(reads, banks)])
        self._first_thread = kernel.uniform_thread()

    def fetch(self, origin: Point, step: Index, round_: int, buffer: Index) -> list[Value]:
        """The lanes' places in LDS are fixed, so the swizzle is applied to what they load."""
        layout, operand, memory = self._layout, self._operand, self._kernel.memory
        assert isinstance(operand.node, Load) and isinstance(memory, BufferMemory)
        element = self._swizzle((self._kernel.thread + round_ * layout.threads) * WIDEST) // operand.dtype.size
        element %= operand.rows * layout.depth
        if layout.is_transposed:
            k, row = element // operand.rows, element % operand.rows
        else:
            row, k = element // layout.depth, element % layout.depth
        at = {**origin, operand.axis: origin[operand.axis] + row, K: step * layout.depth + k}
        place = self._start + buffer * self._distance + (self._first_thread + round_ * layout.threads) * WIDEST
        offset, mask = operand.node.offset.substitute(at), operand.node.mask.substitute(at)
        memory.load_into(self._lds.pointer(place), operand.node.tensor, offset, mask)
        return []

    def stage(self, origin: Point, step: Index, round_: int, fetched: Sequence[Value]) -> None:
        """The load has done it."""

    def _addresses(self, lane: Index, first_row: Index, k_slice: int) -> list[Index]:
        (row, k), address = self._fragment.start(lane, k_slice), self._layout.address
        if not self._layout.is_transposed:
            return [address(first_row + row, k)]
        row = first_row + row // _SQUARE * _SQUARE + lane % _RUN * _RUN
        return [address(row, k + i + lane % _SQUARE // _RUN) for i in range(0, self._fragment.length, _RUN)]

    def read(self, first_row: Index, k_slice: int, buffer: Index) -> Value:
        start, size = self._start + buffer * self._distance, self._fragment.bytes
        lane = self._kernel.thread % self._fragment.lanes
        places = [start + self._swizzle(x) for x in self._addresses(lane, first_row, k_slice)]
        if not self._layout.is_transposed:
            return self._lds.read_words(places[0], size)
        runs = [rocdl.ds_read_tr16_b64_(vectors.of(_RUN, mlir.integer(16)), self._lds.pointer(x)) for x in places]
        return vectors.bitcast(vectors.join(runs), vectors.words(size))


def wait_for_loads() -> None:
    rocdl.s_waitcnt(_NO_LOADS_PENDING)
