"""A wave's product of rows in its registers with a tile in LDS. This is all of attention that knows the vendor.

A lane holds whole runs of 8 consecutive columns of a few rows, in the operand and in the sums alike. No instruction
has that layout, but each leaves us free to choose which column of the tile goes where. So the sums of one product are
the operand of the next as they stand, and the bias and the result move 16 bytes at a time, with no pass through LDS.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import amdgpu, arith, llvm

from ck_mlir import mlir
from ck_mlir.capabilities import INPUT_TYPES
from ck_mlir.dtypes import DType
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.amd.staged import FragmentLayout, Tile
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.symbolic import Index, index, within
from ck_mlir.targets import Mma, Target

RUN = 8
Rows = list[list[Value]]  # for each of a lane's rows, its runs

# The sums of wgmma are laid out alike, but it reads LDS by itself and leaves no choice of columns.
_TYPES = INPUT_TYPES["attention"]


def _mfma(mma: Mma, rows: Sequence[Value], columns: Value, sums: Value) -> Value:
    return amdgpu.mfma(*mma.shape, columns, *rows, sums)


def _wmma(mma: Mma, rows: Sequence[Value], columns: Value, sums: Value) -> Value:
    return amdgpu.wmma(*mma.shape, columns, *rows, sums)


def _mma_sync(mma: Mma, rows: Sequence[Value], columns: Value, sums: Value) -> Value:
    upper, lower, b = (vectors.bitcast(x, vectors.words(8)) for x in (*rows, columns))
    words = [vectors.item(x, i) for i in (0, 1) for x in (upper, lower)] + [vectors.item(b, i) for i in (0, 1)]
    name, f32 = f"mma.sync.aligned.m16n8k16.row.col.f32.{mma.a}.{mma.b}.f32", ir.F32Type.get()
    results = llvm.inline_asm(
        llvm.StructType.get_literal([f32] * 4),
        [*words, *(vectors.item(sums, i) for i in range(4))],
        f"{name} {{$0, $1, $2, $3}}, {{$4, $5, $6, $7}}, {{$8, $9}}, {{$10, $11, $12, $13}};",
        "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
        has_side_effects=True,
        convergent=True,
    )
    return vectors.pack([llvm.extractvalue(f32, results, [i]) for i in range(4)])


@dataclass(frozen=True)
class _Family:
    issue: Callable[[Mma, Sequence[Value], Value, Value], Value]
    rows_first: bool  # whether consecutive lanes hold consecutive rows, or parts of one


_FAMILIES = {"cdna": _Family(_mfma, True), "rdna": _Family(_wmma, True), "hopper": _Family(_mma_sync, False)}


def instructions(target: Target, dtype: DType) -> list[Mma]:
    """Those that attention can use on operands of this type."""
    return [x for x in target.mmas if x.waves == 1 and x.a is x.b is dtype and dtype in _TYPES]


@dataclass(frozen=True)
class Layout(FragmentLayout):
    """An instruction takes `mma.m` rows and `mma.n` columns. Its lanes are `mma.n` lines of `sharers` each."""

    family: str

    @property
    def sharers(self) -> int:
        return self.lanes // self.mma.n

    @property
    def groups(self) -> int:
        return self.sharers // self.mma.copies

    @property
    def span(self) -> int:
        """The columns in which each lane of a row has one run."""
        return RUN * self.sharers

    @property
    def sums_per_row(self) -> int:
        return self.mma.n // self.sharers

    def place(self, lane: Index) -> tuple[Index, Index]:
        """A lane's line, and which of its sharers it is."""
        if _FAMILIES[self.family].rows_first:
            return lane % self.mma.n, lane // self.mma.n
        return lane // self.sharers, lane % self.sharers

    def column(self, sharer: Index | int, position: Index | int) -> Index:
        """Of the sum at that position in a lane's row."""
        return index(position) // RUN * self.span + index(sharer) * RUN + index(position) % RUN

    def start(self, lane: Index, k_slice: int) -> tuple[Index, Index]:
        # The instruction deals its columns out to the sharers, `mma.run` at a time. Feed it the ones they should get.
        (line, sharer), dealt = self.place(lane), self.mma.run
        column = self.column(line // dealt % self.sharers, line // (dealt * self.sharers) * dealt + line % dealt)
        return column, k_slice * self.span + sharer % self.groups * RUN

    def served_together(self, size: int, banks: int) -> Sequence[int]:
        return super().served_together(size, banks) if _FAMILIES[self.family].rows_first else range(RUN)


class Wave:
    """One wave's `height` rows of the workgroup's."""

    def __init__(self, kernel: KernelBuilder, layout: Layout, height: int) -> None:
        self._kernel, self._layout, self._mma = kernel, layout, layout.mma
        line, self._sharer = layout.place(kernel.thread % layout.lanes)
        self.first_row = kernel.thread // layout.lanes * height
        self.rows = [self.first_row + first + line for first in range(0, height, layout.mma.n)]

    def columns(self, width: int) -> list[Index]:
        """Where this lane's runs start."""
        return [first + self._sharer * RUN for first in range(0, width, self._layout.span)]

    def zeros(self, width: int) -> Rows:
        return [[mlir.constant(0, vectors.of(RUN, ir.F32Type.get())) for _ in self.columns(width)] for _ in self.rows]

    def across_row(self, combine: Callable[[Value, Value], Value], value: Value) -> Value:
        """Each lane of a row gets the combination of their values."""
        apart = self._mma.n if _FAMILIES[self._layout.family].rows_first else 1
        for bit in range(self._layout.sharers.bit_length() - 1):
            value = combine(value, self._kernel.exchange(value, apart << bit))
        return value

    def operand(self, run: Value) -> Value:
        """A run as `multiply` takes it. On gfx11 both lanes of a row must hold both of their runs."""
        if self._mma.copies == 1:
            return run
        bits = vectors.bitcast(run, mlir.integer(RUN * run.type.element_type.width))
        other = vectors.bitcast(self._kernel.exchange(bits, self._mma.n), run.type)
        is_first = self._kernel.builder.test(within(self._sharer, 1))
        return vectors.join([arith.select(is_first, run, other), arith.select(is_first, other, run)])

    def multiply(self, rows: Rows, tile: Tile, sums: Rows) -> Rows:
        """`sums + rows @ tile.T`."""
        layout, mma, issue = self._layout, self._mma, _FAMILIES[self._layout.family].issue
        together = mma.m // mma.n  # of a lane's rows, in one instruction
        pieces = [vectors.split(vectors.join(row), layout.sums_per_row) for row in sums]
        blocks = [
            [vectors.join(parts) for parts in zip(*pieces[first : first + together], strict=True)]
            for first in range(0, len(rows), together)
        ]
        for k_slice in range(len(rows[0])):
            own = [vectors.split(row[k_slice], layout.per_mma) for row in rows]
            for j in range(len(blocks[0])):
                words = tile.read(layout.column(0, j * layout.sums_per_row), k_slice, index(0))
                shared = vectors.split(vectors.bitcast(words, rows[0][0].type), layout.per_mma)
                for part, columns in enumerate(shared):
                    for i, block in enumerate(blocks):
                        block[j] = issue(mma, [x[part] for x in own[i * together :][:together]], columns, block[j])
        by_row = (zip(*(vectors.split(x, layout.sums_per_row) for x in block), strict=True) for block in blocks)
        return [vectors.split(vectors.join(parts), RUN) for block in by_row for parts in block]
