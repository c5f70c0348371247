"""MFMA and WMMA. Both are square, and their accumulator registers run along the first operand's rows."""

from __future__ import annotations

from iree.compiler.dialects import amdgpu

from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.matrix import MatrixInstruction
from ck_mlir.pipelines.tiled.graph.gemm import K
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.layout import Layout


class _Square(MatrixInstruction):
    def accumulator(self, along: str, across: str) -> Layout:
        layout = Layout().across_threads(across, self.mma.n).in_registers(along, self.mma.run)
        layout = layout.across_threads(along, self.lanes // self.mma.n)
        return layout.in_registers(along, self.mma.m // layout.extent(along))

    def fragment(self, axis: str, length: int) -> Layout:
        layout = Layout().across_threads(axis, self.mma.n).in_registers(K, length)
        return layout.across_threads(K, self.k_groups).across_threads(None, self.mma.copies)


class Mfma(_Square):
    def issue(self, along: Value, across: Value, accumulator: Value) -> Value:
        operands = (x if self.k_per_lane > 1 else vectors.item(x, 0) for x in (along, across))
        return amdgpu.mfma(*self.mma.shape, *operands, accumulator)


class Wmma(_Square):
    def issue(self, along: Value, across: Value, accumulator: Value) -> Value:
        return amdgpu.wmma(*self.mma.shape, along, across, accumulator)
