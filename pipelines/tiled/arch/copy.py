"""Ways to bring the tiles of a matrix operand from global memory to LDS."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.graph.gemm import K
from ck_mlir.pipelines.tiled.graph.nodes import loads
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout, Place
from ck_mlir.pipelines.tiled.lang.memory import WIDEST, Lds
from ck_mlir.pipelines.tiled.lang.shared import SharedTile
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.tiling import TileOperand
from ck_mlir.pipelines.tiled.lang.view import Point, View, access_of, shared_by
from ck_mlir.symbolic import Index, Lookup, index
from ck_mlir.targets import Target


@dataclass(frozen=True)
class OperandBuffer(SharedTile):
    """Where a copy puts its tiles."""

    source: View  # the operand in global memory, 16 bytes at a time


@dataclass(frozen=True)
class Copy(ABC):
    """`threads` threads move a tile of the operand's rows and `depth` along K, in rounds. Making one builds no IR.

    `fetch` starts a round and `stage` ends it, so that other work can go in between.
    """

    operand: TileOperand
    depth: int
    threads: int

    @staticmethod
    def obstacle(operand: TileOperand, target: Target) -> str | None:
        """Why this kind of copy cannot serve an operand, in words that follow the operand's name."""
        return None

    @property
    @abstractmethod
    def layout(self) -> Layout:
        """Who moves which element. In round r, thread t does the work of the layout's thread `t + r * threads`."""

    @abstractmethod
    def buffer(self, kernel: KernelBuilder, lds: Lds, start: int, fragment: Layout) -> OperandBuffer:
        """The tile's place in LDS, arranged so that waves can read `fragment` of it without bank conflicts."""

    @abstractmethod
    def fetch(self, buffer: OperandBuffer, origin: Point, step: Index, round_: Index | int) -> list[Value]:
        """Start to load a round of a step's tile. The result is what `stage` needs."""

    def stage(  # noqa: B027 (a copy that goes straight to LDS has nothing left to do)
        self, buffer: OperandBuffer, origin: Point, step: Index, round_: Index | int, fetched: Sequence[Value]
    ) -> None:
        """Put a fetched round into LDS."""

    @property
    def vector_width(self) -> int:
        return WIDEST // self.operand.dtype.size

    @property
    def rounds(self) -> int:
        return -(-self.operand.rows * self.depth // (self.layout.register_count * self.threads))

    @property
    def bytes(self) -> int:
        """Of LDS."""
        return self.rounds * self.threads * self.layout.register_count * self.operand.dtype.size

    @property
    def registers(self) -> int:
        """An estimate of what a thread's loads of one tile occupy while they are in flight."""
        return 0

    @cached_property
    def _load_bits(self) -> list[int]:
        """The size of each of a thread's loads of one tile."""
        elements, found = self.rounds * self.layout.register_count, []
        for load in loads(self.operand.node):
            access = access_of(load, self.operand.contiguous, self.vector_width)
            across = self.operand.axis if self.operand.contiguous == K else K
            runs = self.layout.register_count // self.vector_width  # of one round, which may share their loads
            sharing = shared_by(load, across, runs) if across in load.variables else 1
            found += [access.elements * load.type.width] * (elements // access.positions // sharing)
        return found

    @property
    def addresses(self) -> int:
        """How many a thread computes for one tile. LLVM may keep each in a register."""
        return len(self._load_bits)

    def _buffer(
        self, kernel: KernelBuilder, lds: Lds, start: int, address: Callable[[Place], Index], contiguous: str
    ) -> OperandBuffer:
        source = View(kernel, [self.operand.node], self.operand.contiguous, self.vector_width)
        return OperandBuffer(kernel, lds, index(start), self.operand.dtype, address, contiguous, kernel.thread, source)

    def _number(self, buffer: OperandBuffer, round_: Index | int) -> Index:
        return buffer.thread + round_ * self.threads

    def lookups(self, buffer: OperandBuffer, origin: Point, step: Index, axis: str) -> list[Lookup]:
        """What a thread looks up to fetch a step's tile, of all that changes along `axis`. Every step has as many."""
        changing = [x.alone for load in loads(self.operand.node) for x in load.lookups if axis in x.alone.variables]
        rounds = range(self.rounds if changing else 0)
        starts = [at for round_ in rounds for at in self._points(buffer, origin, step, round_)]
        return [x.substitute(at).lookups[-1] for at in starts for x in changing]

    def _points(self, buffer: OperandBuffer, origin: Point, step: Index, round_: Index | int) -> list[Point]:
        layout, number = self.layout, self._number(buffer, round_)
        starts = range(0, layout.register_count, self.vector_width)
        return [self._point(layout.at(number, register), origin, step) for register in starts]

    def _point(self, place: Place, origin: Point, step: Index) -> Point:
        """Where a place in the tile lies in the problem. Threads beyond the tile's rows load its first ones again."""
        axis, rows = self.operand.axis, self.operand.rows
        row = place[axis] % rows if place[axis].high >= rows else place[axis]
        return {**origin, axis: origin[axis] + row, K: step * self.depth + place[K]}


class RegisterCopy(Copy):
    """Through registers. It serves any operand, since it can compute or convert the elements on the way."""

    @property
    def registers(self) -> int:
        return sum(max(bits // 32, 1) for bits in self._load_bits)

    def fetch(self, buffer: OperandBuffer, origin: Point, step: Index, round_: Index | int) -> list[Value]:
        return [word for at in self._points(buffer, origin, step, round_) for word in buffer.source.fetch(at)]

    def stage(
        self, buffer: OperandBuffer, origin: Point, step: Index, round_: Index | int, fetched: Sequence[Value]
    ) -> None:
        points = self._points(buffer, origin, step, round_)
        each = len(fetched) // len(points)
        runs = [buffer.source.finish(at, fetched[i * each : (i + 1) * each])[0] for i, at in enumerate(points)]
        assert buffer.contiguous
        written = self.layout.fastest(buffer.contiguous)  # a transpose in registers, if LDS runs the other way
        tile = Tile(buffer.kernel, self.layout, runs).broadcast(written, written.vector_width(buffer.contiguous))
        buffer.as_thread(self._number(buffer, round_)).write(tile)
