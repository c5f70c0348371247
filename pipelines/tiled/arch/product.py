"""A product of a tile in registers with one in LDS, whose result can be the operand of the next.

A lane holds whole runs of 8 consecutive columns of a few rows, in the operand and in the accumulator alike. No
instruction has that layout. But an instruction does not care which column of B it is fed for which of its own, so we
feed it the ones that each lane should end up with. Then one product's accumulator is the next one's operand as it
stands, and whatever is added to it or stored from it moves 16 bytes at a time, with no pass through LDS.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from iree.compiler.dialects import arith

from ck_mlir import mlir
from ck_mlir.dtypes import DType, bf16
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.matrix import MatrixInstruction
from ck_mlir.pipelines.tiled.graph.gemm import K, M, N
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.layout import Digit, Layout
from ck_mlir.pipelines.tiled.lang.shared import SharedTile
from ck_mlir.pipelines.tiled.lang.tile import Tile

RUN = 8
_ROUND_BF16 = ("gfx950", "sm_90a")  # in one instruction


@dataclass(frozen=True)
class WaveProduct:
    """Each of `waves` waves has `rows` rows along M, and all the columns."""

    instruction: MatrixInstruction
    rows: int
    waves: int

    @property
    def _native(self) -> Layout:
        return self.instruction.accumulator(N, M)

    @property
    def lanes_per_row(self) -> int:
        return self.instruction.lanes // self.instruction.mma.n

    @property
    def span(self) -> int:
        """The columns in which each lane of a row has one run."""
        return RUN * self.lanes_per_row

    @property
    def _columns_per_lane(self) -> int:
        """In one instruction."""
        return self._native.extent(N) // self.lanes_per_row

    def _with_rows(self, layout: Layout) -> Layout:
        return layout.in_registers(M, self.rows // layout.extent(M)).across_threads(M, self.waves)

    def accumulator(self, columns: int) -> Layout:
        lanes = _spread(self._native, Layout().across_threads(N, self.lanes_per_row, stride=RUN))
        return self._with_rows(Layout(threads=lanes).in_registers(N, RUN, 1).in_registers(N, columns // self.span))

    def a_operand(self, depth: int) -> Layout:
        fragment = self.instruction.fragment(M, self.span // self.instruction.k_groups)
        return self._with_rows(fragment.in_registers(K, depth // self.span))

    @property
    def b_fragment(self) -> Layout:
        """The instruction gives `mma.run` of its columns to each lane of a row in turn, and then starts over."""
        run, own = self.instruction.mma.run, self._columns_per_lane
        columns = Layout().across_threads(N, run).across_threads(N, self.lanes_per_row, stride=RUN)
        columns = columns.across_threads(N, min(own, RUN) // run, stride=run).across_threads(N, -(-own // RUN))
        fragment = self.instruction.fragment(N, self.span // self.instruction.k_groups)
        return Layout(fragment.registers, _spread(fragment, columns))

    def mma(self, a: Tile, b: SharedTile, accumulator: Tile, first: int = 0) -> Tile:
        """`accumulator + a @ b.T`, where `a` is [M, K] and `b` is [N, K], from its k at `first` on."""
        instruction, native, own, fragment = self.instruction, self._native, self._columns_per_lane, self.b_fragment
        depth, rows = a.layout.extent(K), native.extent(M)
        # Each run of these two is one instruction's.
        operands = a.to(self.a_operand(depth)).grouped({K: instruction.k_per_lane, M: rows})
        one = {N: own if own < RUN else own * self.lanes_per_row, M: rows}
        blocks = accumulator.grouped(one)
        results, first_columns = list(blocks.runs), accumulator.layout.split(one)[1].without(M)
        repeats, columns, parts = self.rows // rows, first_columns.register_count, depth // instruction.mma.k
        for k, j in itertools.product(range(0, depth, self.span), range(columns)):
            words = b.read_fragment(fragment, {N: first_columns.at(0, j)[N], K: first + k})
            elements = vectors.bitcast(words, vectors.of(fragment.register_count, a.element_type))
            for part, along in enumerate(vectors.split(elements, instruction.k_per_lane), k // instruction.mma.k):
                for i in range(repeats):
                    across = operands.runs[i * parts + part]
                    results[i * columns + j] = instruction.issue(along, across, results[i * columns + j])
        return blocks.holding(results).broadcast(accumulator.layout, accumulator.width)


def rounded(tile: Tile, dtype: DType, any_ties: bool = False) -> Tile:
    """From f32 to a matrix instruction's 16 bits. With `any_ties`, a tie need not go to the even neighbour."""
    result = vectors.of(tile.width, mlir.element(dtype))
    if dtype is not bf16 or not any_ties or tile.kernel.target.name in _ROUND_BF16:
        return tile.map(lambda run: tile.kernel.apply("arith.truncf", result, [run], {}))

    def upper_halves(run: Value) -> Value:
        # Ties to even would take three more instructions. A NaN stays one unless all its bits are set, and arithmetic
        # makes no such NaN from 16-bit inputs.
        words = vectors.bitcast(run, vectors.of(tile.width, mlir.integer(32)))
        halves = vectors.bitcast(
            arith.addi(words, mlir.constant(0x8000, words.type)), vectors.of(2 * tile.width, result.element_type)
        )
        return vectors.take(halves, range(1, 2 * tile.width, 2))

    return tile.map(upper_halves)


def _spread(layout: Layout, columns: Layout) -> tuple[Digit, ...]:
    """The layout's thread digits, with those of `columns` in place of the one along N."""
    return tuple(x for digit in layout.threads for x in (columns.threads if digit.axis == N else [digit]))
