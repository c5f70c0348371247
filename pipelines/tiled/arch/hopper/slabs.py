"""How wgmma and TMA arrange a tile in shared memory."""

from __future__ import annotations

from dataclasses import dataclass

from ck_mlir.dtypes import DType
from ck_mlir.pipelines.tiled.lang.layout import Place
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.symbolic import Index

LINE_BYTES = 128  # the longest line
SWIZZLE_BYTES = 8 * LINE_BYTES  # after which the pattern repeats; a tile starts at a multiple of it


@dataclass(frozen=True)
class Slabs:
    """A tile cut into slabs that are one line wide. A line's 16-byte chunks are swizzled by the line's address."""

    along: str  # the axis of a line
    length: int  # the tile's extent along it; the last slab may be partly unused
    across: str
    lines: int  # in one slab
    dtype: DType
    line_bytes: int = LINE_BYTES

    @property
    def line(self) -> int:
        """In elements."""
        return self.line_bytes // self.dtype.size

    @property
    def count(self) -> int:
        return -(-self.length // self.line)

    @property
    def slab_bytes(self) -> int:
        return self.lines * self.line_bytes

    @property
    def bytes(self) -> int:
        return self.count * self.slab_bytes

    def address(self, place: Place) -> Index:
        along, across = place[self.along], place[self.across]
        line, byte = (along // self.line * self.lines + across).recombined(), along % self.line * self.dtype.size
        twist = across // (LINE_BYTES // self.line_bytes) % (self.line_bytes // WIDEST)
        return line * self.line_bytes + (byte // WIDEST ^ twist) * WIDEST + byte % WIDEST

    def unswizzled(self, place: Place) -> Index:
        """What the hardware is given for a part that starts at `place`. It applies the swizzle itself."""
        along = place[self.along]
        in_slab = place[self.across] * self.line_bytes + along % self.line * self.dtype.size
        return along // self.line * self.slab_bytes + in_slab
