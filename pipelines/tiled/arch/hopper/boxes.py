"""Which tensors TMA can serve, and in which boxes it moves their tiles. Nothing here builds IR."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

from ck_mlir.dtypes import DType
from ck_mlir.pipelines.tiled.arch.hopper.slabs import Slabs
from ck_mlir.pipelines.tiled.lang.layout import Place
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.signature import MAX_EXTENT
from ck_mlir.symbolic import ALWAYS, Index, Mask, ceil_div, index, maximum, minimum, variable, within

_MOST_LINES = 256  # of a box


@dataclass(frozen=True)
class Matrices:
    """A tensor as matrices with contiguous rows. A matrix may start anywhere, as any function of other coordinates."""

    tensor: str
    dtype: DType
    offset: Index
    mask: Mask  # an axis that it does not test has no limit, and boxes must then stay inside the tensor
    along: str  # the contiguous axis
    across: str

    @property
    def start(self) -> Index:
        return self.offset.substitute({self.along: 0, self.across: 0})

    @property
    def stride(self) -> Index:
        return self.offset.substitute({self.along: 0, self.across: 1}) - self.start

    @property
    def unit(self) -> int:
        """Divides every start. If the starts vary, they are a third dimension with this stride."""
        return math.gcd(*self.start.terms.values())

    @property
    def is_single(self) -> bool:
        """Whether there is only one matrix."""
        return not _moves(self.start)

    def extent(self, axis: str) -> Index:
        found = [extent for position, extent in self.mask.tests if position == variable(axis)]
        return functools.reduce(minimum, found) if found else index(MAX_EXTENT)

    def obstacle(self) -> str | None:
        """Why TMA cannot serve it, in words that follow its name."""
        start, stride, axes = self.start, self.stride, [variable(self.along), variable(self.across)]
        if self.offset != start + axes[0] + stride * axes[1] or _moves(stride) or min(stride.low, start.low) < 0:
            return "is not a matrix with contiguous rows"
        if any(x not in axes or _moves(extent) for x, extent in self.mask.tests):
            return "is padded, or ends at a length that varies"
        if not all((x * self.dtype.size).is_multiple_of(WIDEST) for x in (start, stride)):
            return f"is not aligned to {WIDEST} bytes"
        # With run-time sizes the bound says nothing, but then the tensor is small enough.
        if _moves(start) and all(map(_is_coordinate, start.variables)) and start.high // self.unit >= MAX_EXTENT:
            return "has more starting places than 32 bits count"
        return None


def _is_coordinate(name: str) -> bool:
    return name.startswith("_")


def _moves(x: Index) -> bool:
    return any(map(_is_coordinate, x.variables))


@dataclass(frozen=True)
class TensorMap:
    """For tiles of `slabs`. Where `sharers` workgroups load the same tile, each loads a share of its lines for all."""

    matrices: Matrices
    slabs: Slabs
    sharers: int = 1
    # Beyond the end of this axis, a loaded tile may hold anything. TMA takes longer to write zeros than to load.
    # Tiles must then begin at multiples of their extent along it.
    spare: str | None = None
    is_edge: bool = False  # whether it serves only the box that the end of `spare` cuts short

    @property
    def edge(self) -> TensorMap | None:
        view = self.matrices
        is_cut = self.spare == view.across and not view.extent(view.across).is_multiple_of(self.box_lines)
        return replace(self, is_edge=True) if is_cut else None

    def loaded_bytes(self, at: Point) -> Index:
        """Of the tile that begins at `at`, from all sharers together."""
        slabs = self.slabs
        if self.spare is None:
            return index(slabs.bytes)
        left = maximum(self.matrices.extent(self.spare) - at[self.spare], 0)
        if self.spare == slabs.across:
            return minimum(left, slabs.lines) * slabs.line_bytes * slabs.count
        return minimum(ceil_div(left, slabs.line), slabs.count) * slabs.slab_bytes

    def is_wanted(self, at: Point) -> Mask:
        """Whether the box that begins at `at` is loaded."""
        return within(at[self.spare], self.matrices.extent(self.spare)) if self.spare else ALWAYS

    def is_whole(self, at: Point) -> Mask:
        """Or else it is the `edge`'s."""
        across = self.matrices.across
        return within(at[across] + self.box_lines - 1, self.matrices.extent(across)) if self.edge else ALWAYS

    @property
    def box_lines(self) -> int:
        share = self.slabs.lines // self.sharers
        return max(x for x in range(8, _MOST_LINES + 1, 8) if share % x == 0)

    def boxes(self, sharer: Index) -> list[Place]:
        """The corners of those that one workgroup moves."""
        slabs, share = self.slabs, self.slabs.lines // self.sharers
        return [
            Place({slabs.along: index(slab * slabs.line), slabs.across: sharer * share + line})
            for slab in range(slabs.count)
            for line in range(0, share, self.box_lines)
        ]

    def dimensions(self) -> list[tuple[Index, Index, Index]]:
        """Each one's extent, stride and box."""
        view = self.matrices
        lines = maximum(view.extent(view.across) % self.box_lines, 1) if self.is_edge else index(self.box_lines)
        found = [
            (maximum(view.extent(view.along), 1), index(1), index(self.slabs.line)),
            (maximum(view.extent(view.across), 1), view.stride, lines),
        ]
        if not view.is_single:
            found.append((index(min(view.start.high // view.unit + 1, MAX_EXTENT)), index(view.unit), index(1)))
        return found

    def coordinates(self, at: Point) -> list[Index]:
        """No dimension can be empty. One that should be has one element, which all boxes are moved past."""
        view = self.matrices
        found = [at[axis] + (1 - minimum(view.extent(axis), 1)) * WIDEST for axis in (view.along, view.across)]
        return found if view.is_single else [*found, (view.start // view.unit).substitute(at)]
