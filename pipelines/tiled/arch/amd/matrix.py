"""MFMA and WMMA. Both are square, and their accumulator registers run along the first operand's rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from iree.compiler.dialects import amdgpu, rocdl

from ck_mlir import mlir
from ck_mlir.dtypes import DType, bf8_ocp, fp4, fp8_ocp
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.matrix import MatrixInstruction
from ck_mlir.pipelines.tiled.graph.gemm import K
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.layout import Layout

_F8F6F4_FORMATS = {fp8_ocp: "fp8_e4m3", bf8_ocp: "fp8_e5m2", fp4: "fp4_e2m1"}


class Exponent(NamedTuple):
    """An E8M0 scale, as one byte of a register."""

    word: Value
    byte: int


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

    def issue_f8f6f4(
        self, words: Sequence[Value], types: Sequence[DType], accumulator: Value, scales: Sequence[Exponent] | None
    ) -> Value:
        """Each sequence has the operand `along`, then the one `across`. LLVM takes scales that are 0 for none."""
        mma, none = self.mma, Exponent(mlir.constant(0, mlir.integer(32)), 0)
        formats = (mlir.attribute(f"#rocdl.matrix_format<{_F8F6F4_FORMATS[x]}>") for x in types)
        picks = (x for scale in scales or (none, none) for x in (scale.byte, scale.word))
        build = getattr(rocdl, f"mfma_scale_f32_{mma.m}x{mma.n}x{mma.k}_f8f6f4_")
        return build(accumulator.type, *words, accumulator, *formats, *picks)


class Wmma(_Square):
    def issue(self, along: Value, across: Value, accumulator: Value) -> Value:
        return amdgpu.wmma(*self.mma.shape, along, across, accumulator)
