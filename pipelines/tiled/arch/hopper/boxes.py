"""Which tensors TMA can serve, and in which boxes it moves their tiles. Nothing here builds IR.

All maps begin at one address. Two further dimensions step from there through all of memory, and a box's coordinates
along them lead to its matrix. So a map depends only on sizes, and where those are fixed it is a constant.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from ck_mlir.dtypes import DType
from ck_mlir.pipelines.tiled.arch.hopper.slabs import Slabs
from ck_mlir.pipelines.tiled.lang.layout import Place
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.signature import MAX_EXTENT
from ck_mlir.symbolic import ALWAYS, Index, Mask, ceil_div, index, maximum, minimum, variable, within

ADDRESS_BITS, ADDRESS_SHIFTS = 30, (4, 34)  # how many bits of an address each coordinate has, and from which on
_MOST_LINES = 256  # of a box
_MOST_HEIGHTS = 32  # of the fixed maps for an edge that is known only at run time
_MANY_ROWS = 2**30  # more than a tensor of run-time size has
_UNSIGNED = {1: 0, 2: 1, 4: 2, 8: 4}  # PTX's code for the type of each size
_SWIZZLE = {16: 0, 32: 1, 64: 2, 128: 3}  # and for the swizzle of each length of line


class Dimension(NamedTuple):
    extent: Index
    stride: Index  # in bytes
    box: Index


@dataclass(frozen=True)
class Matrices:
    """A tensor as matrices with contiguous rows. A matrix may start anywhere, as any function of other coordinates."""

    tensor: str
    dtype: DType
    offset: Index
    mask: Mask  # an axis that it does not test has no limit, and boxes must then stay inside the tensor
    along: str  # the contiguous axis
    across: str

    @functools.cached_property
    def start(self) -> Index:
        return self.offset.substitute({self.along: 0, self.across: 0})

    @functools.cached_property
    def stride(self) -> Index:
        return self.offset.substitute({self.along: 0, self.across: 1}) - self.start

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
        return None


def _moves(x: Index) -> bool:
    return any(name.startswith("_") for name in x.variables)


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
    spacing: int = 1  # between the sharers' ranks in their cluster
    usual_stride: int | None = None  # of the rows, for which it has fixed maps; see `for_rows_of`

    def for_rows_of(self, length: Index) -> TensorMap:
        """With fixed maps, if it can have them. A run-time stride is then expected to be this length."""
        view = self.matrices
        stride = view.stride if view.stride.is_constant else length
        is_fixed = stride.is_constant and stride != 0 and view.extent(view.along).is_constant
        is_fixed = is_fixed and (stride * view.dtype.size).is_multiple_of(WIDEST)
        return replace(self, usual_stride=int(stride)) if is_fixed else self

    @functools.cached_property
    def is_usual(self) -> Mask:
        """Whether the fixed maps serve this call."""
        assert self.usual_stride
        return within(self.matrices.stride - self.usual_stride, 1)

    @property
    def skipped_rows(self) -> Index:
        """Where the rows are counted at run time, a fixed map has very many, and the matrix is its last ones."""
        rows = self.matrices.extent(self.matrices.across)
        return index(0) if rows.is_constant else _MANY_ROWS - rows

    @property
    def element_code(self) -> int:
        return _UNSIGNED[self.matrices.dtype.size]

    @property
    def swizzle_code(self) -> int:
        return _SWIZZLE[self.slabs.line_bytes]

    @property
    def heights(self) -> range:
        """The lines that its box may have."""
        lines = self._edge_lines if self.is_edge else index(self.box_lines)
        if lines.is_constant:
            return range(int(lines), int(lines) + 1)
        return range(self._granule, self.box_lines + 1, self._granule)

    @property
    def height_number(self) -> Index:
        """Which of them it has in this call."""
        return index(0) if len(self.heights) == 1 else maximum(self._edge_lines // self._granule, 1) - 1

    @property
    def _granule(self) -> int:
        """An edge's lines are rounded up to a multiple of it."""
        is_known = self.matrices.extent(self.matrices.across).is_constant
        is_exact = is_known or not self.usual_stride or self.box_lines <= _MOST_HEIGHTS
        return 1 if is_exact else _MOST_LINES // _MOST_HEIGHTS

    def _rounded(self, lines: Index) -> Index:
        return ceil_div(lines, self._granule) * self._granule

    @property
    def _edge_lines(self) -> Index:
        return self._rounded(self.matrices.extent(self.matrices.across) % self.box_lines)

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
            return minimum(self._rounded(left), slabs.lines) * slabs.line_bytes * slabs.count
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

    def dimensions(self) -> list[Dimension]:
        """Of the map that a kernel builds."""
        view = self.matrices
        lines = maximum(self._edge_lines, 1) if self.is_edge else index(self.box_lines)
        return self._dimensions(Dimension(maximum(view.extent(view.across), 1), view.stride * view.dtype.size, lines))

    def usual_dimensions(self, lines: int) -> list[Dimension]:
        """Of a fixed map, whose boxes have one of the `heights`."""
        view = self.matrices
        assert self.usual_stride
        rows = maximum(view.extent(view.across) + self.skipped_rows, 1)
        return self._dimensions(Dimension(rows, index(self.usual_stride * view.dtype.size), index(lines)))

    def _dimensions(self, rows: Dimension) -> list[Dimension]:
        view = self.matrices
        along = Dimension(maximum(view.extent(view.along), 1), index(view.dtype.size), index(self.slabs.line))
        return [along, rows, *(Dimension(index(2**ADDRESS_BITS), index(2**x), index(1)) for x in ADDRESS_SHIFTS)]

    def coordinates(self, at: Point) -> list[Index]:
        """The first two. A dimension that should be empty has one element, which all boxes are moved past."""
        view = self.matrices
        return [at[axis] + (1 - minimum(view.extent(axis), 1)) * WIDEST for axis in (view.along, view.across)]
