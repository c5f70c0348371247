"""CK's CShuffle: sums leave the matrix instruction's layout through LDS, so that lanes store wide, adjacent runs.

Each wave has a part of LDS to itself and passes its sums through one patch at a time, with no workgroup barrier.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ck_mlir.dtypes import DType
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.graph.gemm import M, N
from ck_mlir.pipelines.tiled.kernels.contraction.epilogue import Sink
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import WIDEST, Lds
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import Index, Varies, index

_MOST_UNROLLED = 4  # passes over a patch; narrow stores need more, and get a loop


@dataclass(frozen=True)
class PatchShape:
    axis: str  # the output's
    run: int  # the extent along it
    lines: int  # the extent across it
    dtype: DType

    @property
    def across(self) -> str:
        return M if self.axis == N else N

    @property
    def bytes(self) -> int:
        return self.run * self.lines * self.dtype.size

    def per_lane(self, wave_size: int) -> int:
        return min(self.run * self.lines // wave_size, self.run)


@dataclass(frozen=True)
class Patch:
    corner: Point  # within the tile
    pieces: Callable[[], Sequence[tuple[Point, Value]]]  # this lane's runs along the output's axis, within the patch


@dataclass(frozen=True)
class Sums:
    """A wave's share of a tile, and its part of LDS."""

    shape: PatchShape
    patches: Sequence[Patch]
    lds: Lds
    start: Index
    lane: Index
    spare_registers: int  # for loads that are started ahead of their patch
    multiply: Callable[[], object] = lambda: None  # the K loop, if it is to run after the first of those loads

    def _address(self, line: Index, position: Index) -> Index:
        """Swizzled so that neither a column of the patch nor a line of it falls into few banks."""
        line_bytes, byte = self.shape.run * self.shape.dtype.size, position * self.shape.dtype.size
        chunk, twist = byte // WIDEST, line % 4 * 2 + line // 4 % 2
        chunk = chunk // 8 * 8 + (chunk % 8 ^ twist % (line_bytes // WIDEST) ^ chunk // 8 % 2)
        return self.start + line * line_bytes + chunk * WIDEST + byte % WIDEST

    def drain(self, kernel: KernelBuilder, origin: Point, sink: Sink) -> None:
        shape, lanes = self.shape, kernel.target.wave_size
        passes = shape.run * shape.lines // (lanes * sink.count)
        width = min(sink.count, WIDEST // shape.dtype.size)

        def place(number: Index | int) -> tuple[Index, Index]:
            flat = (index(number) * lanes + self.lane) * sink.count
            return flat // shape.run, flat % shape.run

        def point(patch: Patch, number: Index | int) -> Point:
            local = dict(zip((shape.across, shape.axis), place(number), strict=True))
            return {**origin, **{axis: origin[axis] + patch.corner[axis] + local[axis] for axis in (M, N)}}

        def read(number: Index | int) -> Value:
            line, position = place(number)
            addresses = (self._address(line, position + i) for i in range(0, sink.count, width))
            return vectors.join([self.lds.read(address, width, shape.dtype) for address in addresses])

        fetched: list[list[list[Value]]] = []
        for done, patch in enumerate(self.patches):
            while passes <= _MOST_UNROLLED and len(fetched) < len(self.patches) and self._may_fetch(fetched[done:]):
                fetched.append([sink.fetch(point(self.patches[len(fetched)], number)) for number in range(passes)])
            if not done:
                self.multiply()
            kernel.wave_barrier()
            for at, piece in patch.pieces():
                self.lds.write(self._address(at[shape.across], at[shape.axis]), piece)
            kernel.wave_barrier()
            if passes <= _MOST_UNROLLED:
                for number in range(passes):
                    sink.finish(point(patch, number), read(number), fetched[done][number])
            else:
                with kernel.builder.loop(0, passes, varies=Varies.THREAD) as loop:
                    at = point(patch, loop.index)
                    sink.finish(at, read(loop.index), sink.fetch(at))

    def _may_fetch(self, waiting: Sequence[Sequence[Sequence[Value]]]) -> bool:
        if not waiting:
            return True
        per_patch = sum(getattr(word.type, "shape", [1])[0] for words in waiting[0] for word in words)
        return per_patch * (len(waiting) + 1) <= self.spare_registers
