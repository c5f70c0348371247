"""How one step's K is cut into slices on AMD's chips, and which k of a slice each lane holds."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ck_mlir import mlir
from ck_mlir.dtypes import DType, fp4
from ck_mlir.pipelines.tiled.arch.matrix import MatrixInstruction
from ck_mlir.pipelines.tiled.graph.gemm import BlockScales, K, M, N
from ck_mlir.pipelines.tiled.graph.loops import counter
from ck_mlir.pipelines.tiled.graph.nodes import substituted
from ck_mlir.pipelines.tiled.kernels.contraction.factors import words_along_k
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.pipelines.tiled.lang.tiling import TileOperand, Tiling
from ck_mlir.targets import MX_BLOCK

# Where a slice's sums are scaled, the most bytes that it has of a row, and that a lane holds of those. A deeper slice
# would scale less often, but take too many registers.
_ROW_BYTES, _LANE_BYTES = 128, 64


def stored_operand(tiling: Tiling, which: int, dtype: DType) -> tuple[TileOperand, int]:
    """The operand as LDS holds it, and how many k one of its elements has. fp4 stays in its words."""
    problem = tiling.problem
    if dtype is not fp4:
        return tiling.operand(which, dtype), 1
    load = words_along_k(problem.operands[which]) if problem.operands else None
    assert load
    count = load.type.width // dtype.bits
    length = problem.extents[K] // count
    words = substituted(load, {K: counter(K, length) * count})
    in_words = replace(problem, operands=(words, words), extents={**problem.extents, K: length})
    block = tiling.block[M], tiling.block[N], max(tiling.block[K] // count, 1)
    return Tiling(in_words, block, grouped=False).operand(which, mlir.dtype_of(load.type)), count


@dataclass(frozen=True)
class Slices:
    """A fragment is what a lane holds of one slice. It feeds one instruction or, in parts, several."""

    instruction: MatrixInstruction
    step: int  # its k
    scales: BlockScales | None
    packing: tuple[int, ...]  # the k in each stored element of A and of B

    @property
    def are_scaled(self) -> bool:
        """Whether each is summed from zero, and then scaled and added to the accumulators."""
        return self.scales is not None and not self.scales.are_exponents

    @property
    def length(self) -> int:
        """The k in a fragment."""
        instruction, mma = self.instruction, self.instruction.mma
        if mma.takes_scales:
            return instruction.k_per_lane
        if not (self.scales and self.are_scaled):
            return instruction.fragment_length(self.step)
        depth = min(self.step, self.scales.depth, _ROW_BYTES // mma.a.size)
        return min(depth // instruction.k_groups, _LANE_BYTES // mma.a.size)

    @property
    def depth(self) -> int:
        return self.length * self.instruction.k_groups

    @property
    def count(self) -> int:
        return self.step // self.depth

    @property
    def parts(self) -> int:
        return self.length // self.instruction.k_per_lane

    @property
    def per_block(self) -> int:
        """How many consecutive ones share their scales."""
        return min(self.scales.depth // self.depth, self.count) if self.scales and self.are_scaled else self.count

    def registers(self, operand: int) -> int:
        """Of one fragment."""
        mma = self.instruction.mma
        return self.length * (mma.a, mma.b)[operand].bits // 32

    @property
    def _interleaved(self) -> int:
        """Scaled MFMAs take the step's blocks in turn, so that the scales which a lane needs are consecutive bytes."""
        return self.count if self.scales and self.scales.are_exponents else 1

    def fragment(self, operand: int) -> Layout:
        """Like `start`, it counts K in stored elements."""
        instruction, axis, packing = self.instruction, (M, N)[operand], self.packing[operand]
        if not instruction.mma.takes_scales:
            return instruction.fragment(axis, self.length)
        rows, stride = Layout().across_threads(axis, instruction.mma.n), MX_BLOCK * self._interleaved
        if packing > 1:
            return rows.in_registers(K, MX_BLOCK // packing).across_threads(K, instruction.k_groups, stride // packing)
        # In an 8-bit format two lanes share a block, and each lane has parts of two blocks.
        pairs = instruction.k_groups // 2
        layout = rows.in_registers(K, WIDEST).across_threads(K, 2).across_threads(K, pairs, stride)
        return layout.in_registers(K, 2, stride * pairs)

    def start(self, operand: int, k_slice: int) -> int:
        return k_slice * (MX_BLOCK if self._interleaved > 1 else self.depth) // self.packing[operand]

    def exponents(self, operand: int) -> Layout:
        """The scales of one fragment's rows, for all slices. It counts K in blocks."""
        layout = Layout().in_registers(K, self.count).across_threads((M, N)[operand], self.instruction.mma.n)
        return layout.across_threads(K, self.instruction.k_groups)
