"""CK's CShuffle: accumulators leave the matrix instruction's layout through LDS, so that lanes store wide runs.

Each wave has a part of LDS to itself, and passes its accumulators through it one patch at a time. That needs no
barrier for the workgroup.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ck_mlir.dtypes import DType
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch import swizzle
from ck_mlir.pipelines.tiled.graph.gemm import M, N
from ck_mlir.pipelines.tiled.kernels.contraction.epilogue import Sink, registers_of
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout, Place
from ck_mlir.pipelines.tiled.lang.memory import WIDEST, Lds
from ck_mlir.pipelines.tiled.lang.shared import SharedTile
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import Index, Varies
from ck_mlir.targets import Target

_MOST_UNROLLED = 4  # passes over a patch; narrow stores need more, and get a loop


@dataclass(frozen=True)
class PatchShape:
    axis: str  # the output's
    run: int  # the extent along it
    lines: int  # the extent across it
    dtype: DType
    products: int = 1  # LDS holds a patch of each at once

    @property
    def across(self) -> str:
        return M if self.axis == N else N

    @property
    def extents(self) -> dict[str, int]:
        return {self.axis: self.run, self.across: self.lines}

    @property
    def bytes(self) -> int:
        return self.run * self.lines * self.dtype.size * self.products

    def per_lane(self, wave_size: int) -> int:
        return min(self.run * self.lines // wave_size, self.run)

    def address(self, place: Place) -> Index:
        """A fixed swizzle, under which neither a column of the patch nor a line of it falls into few banks."""
        line, line_bytes, byte = place[self.across], self.run * self.dtype.size, place[self.axis] * self.dtype.size
        chunk, twist = byte // WIDEST, line % 4 * 2 + line // 4 % 2
        chunk = chunk // 8 * 8 + (chunk % 8 ^ twist % (line_bytes // WIDEST) ^ chunk // 8 % 2)
        return line * line_bytes + chunk * WIDEST + byte % WIDEST

    def by_elements(self, place: Place) -> Index:
        """A swizzle of single elements, for 16 lanes that write a column of 8-byte ones. They are read singly too."""
        line, along, spans = place[self.across], place[self.axis], self.run // 16
        twist = line % 16 * spans % 16 + line % 16 * spans // 16  # a line's 16s, and then the next line's, in turn
        return (line * self.run + (along ^ twist ^ along // 16)) * self.dtype.size


def _solved(patch: PatchShape, written: Layout, read: Layout, target: Target) -> Callable[[Place], Index]:
    """AMD's instructions, chips and store widths each need another swizzle, so it is derived from the accesses."""

    def plain(place: Place) -> Index:
        return (place[patch.across] * patch.run + place[patch.axis]) * patch.dtype.size

    read_bytes = min(read.vector_width(patch.axis) * patch.dtype.size, WIDEST)
    writes = [int(plain(written.at(lane))) for lane in range(target.wave_size)]
    reads = [int(plain(read.at(lane))) for lane in swizzle.read_lanes(target, read_bytes)]
    phases = [swizzle.write_phase(writes, WIDEST), swizzle.Phase(reads, target.lds_banks)]
    swizzled = swizzle.Swizzle.avoiding_conflicts(target.lds_banks, phases)
    return lambda place: swizzled(plain(place))


class CShuffle:
    def __init__(
        self,
        kernel: KernelBuilder,
        lds: Lds,
        start: int,
        patch: PatchShape,
        layout: Layout,
        spare_registers: int,
        corner: Mapping[str, Index] = {},
    ) -> None:
        """`layout` is the accumulators', which begin at `corner` of a tile.

        The spare registers are for loads that start ahead of their patch.
        """
        self._kernel, self.patch, self._spare_registers = kernel, patch, spare_registers
        self._thread, self._lanes = kernel.fresh_thread(), kernel.target.wave_size
        self.per_lane = patch.per_lane(self._lanes)
        self._lds, self._start = lds, start + self._thread // self._lanes * patch.bytes
        self._written, patches = layout.split(patch.extents)
        self._corners = [patches.at(self._thread, number).shifted(corner) for number in range(patches.register_count)]

    def drain(self, origin: Point, multiply: Callable[[], Sequence[Tile]], sink: Sink) -> None:
        """`multiply` gives each product's accumulators. It is called once the sink's first loads are on their way."""
        kernel, layout = self._kernel, Layout.in_memory_order(self.patch.extents, sink.count)
        passes, first, products = layout.thread_count // self._lanes, self._in_lds(layout), self.patch.products
        shared = [first.moved(i * self.patch.bytes // products) for i in range(products)]

        def thread(number: Index | int) -> Index:
            return self._thread % self._lanes + number * self._lanes

        def point(corner: Place, number: Index | int) -> Point:
            return layout.at(thread(number)).shifted(corner).from_origin(origin)

        def read(number: Index | int) -> list[Value]:
            return [x.as_thread(thread(number)).read(layout, sink.count).runs[0] for x in shared]

        fetched: list[list[list[Value]]] = []

        def fetch_ahead(done: int) -> None:
            while passes <= _MOST_UNROLLED and len(fetched) < len(self._corners) and self._may_fetch(fetched[done:]):
                fetched.append([sink.fetch(point(self._corners[len(fetched)], number)) for number in range(passes)])

        fetch_ahead(0)
        patches = [tile.parts(self.patch.extents) for tile in multiply()]
        for done, corner in enumerate(self._corners):
            fetch_ahead(done)
            kernel.wave_barrier()
            for place, parts in zip(shared, patches, strict=True):
                place.write(parts[done])
            kernel.wave_barrier()
            if passes <= _MOST_UNROLLED:
                for number in range(passes):
                    sink.finish(point(corner, number), read(number), fetched[done][number])
            else:
                with kernel.builder.loop(0, passes, varies=Varies.THREAD) as loop:
                    at = point(corner, loop.index)
                    sink.finish(at, read(loop.index), sink.fetch(at))

    def _in_lds(self, read: Layout) -> SharedTile:
        patch, target = self.patch, self._kernel.target
        # The solver moves whole 16-byte chunks, which cannot part narrower writes to a column of the patch.
        is_solvable = target.is_amd and self._written.vector_width(patch.axis) * patch.dtype.size >= WIDEST
        if target.is_amd and patch.dtype.size == 8 and not is_solvable:
            return SharedTile(self._kernel, self._lds, self._start, patch.dtype, patch.by_elements, None, self._thread)
        address = _solved(patch, self._written, read, target) if is_solvable else patch.address
        return SharedTile(self._kernel, self._lds, self._start, patch.dtype, address, patch.axis, self._thread)

    def _may_fetch(self, waiting: Sequence[Sequence[Sequence[Value]]]) -> bool:
        if not waiting:
            return True
        per_patch = sum(registers_of([word]) for words in waiting[0] for word in words)
        return per_patch * (len(waiting) + 1) <= self._spare_registers
