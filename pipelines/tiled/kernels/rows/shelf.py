"""The shelf: a part of LDS in which each thread keeps what its registers have no room for.

No thread reads another's part, so no barrier is needed.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.hopper import ptx
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import WIDEST, Lds
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.tile_view import Access
from ck_mlir.symbolic import Index

LEAST_BYTES = 4  # of a piece


class Shelf:
    """Goes through the pieces from `start` on. To read them back, make another that starts at the same place."""

    def __init__(self, kernel: KernelBuilder, lds: Lds, start: Index) -> None:
        # With a plain thread number, LLVM would move the reads out of a loop and into registers.
        self._kernel, self._lds, self._next, self._thread = kernel, lds, start, kernel.fresh_thread()

    def _place(self, size: int) -> Index:
        """Of this thread's next piece. Those of neighbouring lanes adjoin, so there is no bank conflict."""
        place, self._next = self._next + self._thread * size, self._next + self._kernel.threads * size
        return place

    def _size(self, access: Access) -> int:
        return access.elements * self._kernel.memory.regions[access.tensor].dtype.size

    def start_loads(self, accesses: Sequence[Access]) -> None:
        """They have arrived after `wait`."""
        builder, memory, sizes = self._kernel.builder, self._kernel.memory, list(map(self._size, accesses))
        if not _is_asynchronous(self._kernel):
            for size, word in zip(sizes, [memory.load(*access) for access in accesses], strict=True):
                self._lds.write(self._place(size), vectors.bitcast(word, vectors.of(size // 4, vectors.words(4))))
            return
        for size, (tensor, offset, mask, _) in zip(sizes, accesses, strict=True):
            place = builder.integer(self._lds.start + self._place(size))
            with builder.when(mask):
                ptx.copy(place, memory.pointer(tensor, offset), size, None)

    @staticmethod
    def wait(kernel: KernelBuilder) -> None:
        if _is_asynchronous(kernel):
            ptx.instruction("cp.async.wait_all;")

    def loaded(self, accesses: Iterable[Access]) -> list[Value]:
        """What `start_loads` brought. Where a mask failed, a word is no more certain than a plain load's."""
        return [self._lds.read_words(self._place(size), size) for size in map(self._size, accesses)]

    def put(self, tile: Tile) -> None:
        length, size = _pieces(tile)
        for piece in (piece for run in tile.runs for piece in vectors.split(run, length)):
            self._lds.write(self._place(size), piece)

    def take(self, like: Tile) -> Tile:
        length, size = _pieces(like)

        def piece() -> Value:
            return vectors.bitcast(self._lds.read_words(self._place(size), size), vectors.of(length, like.element_type))

        return like.holding([vectors.join([piece() for _ in range(like.width // length)]) for _ in like.runs])


def _is_asynchronous(kernel: KernelBuilder) -> bool:
    return kernel.target.family == "hopper"


def _pieces(tile: Tile) -> tuple[int, int]:
    """The elements and the bytes of each piece of a run."""
    size = tile.element_type.width // 8
    length = min(tile.width, WIDEST // size)
    return length, length * size
