"""mma.sync, which a warp issues on its registers, and wgmma, which a warpgroup issues on shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import llvm, nvvm

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.matrix import MatrixInstruction
from ck_mlir.pipelines.tiled.graph.gemm import K
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.targets import Mma

WARP, WARPGROUP = 32, 128
WARP_ROWS = 16  # of either instruction's result


def _accumulator(mma: Mma, columns: str, rows: str) -> Layout:
    """Of every 8 columns a lane has two, in one row and in the row 8 below it."""
    layout = Layout().in_registers(columns, 2).across_threads(columns, 4).across_threads(rows, 8).in_registers(rows, 2)
    return layout.in_registers(columns, mma.n // 8).across_threads(rows, mma.waves)


class MmaSync(MatrixInstruction):
    """`along` is its B, and `across` its A, of which a lane holds two rows."""

    def accumulator(self, along: str, across: str) -> Layout:
        return _accumulator(self.mma, along, across)

    def fragment(self, axis: str, length: int) -> Layout:
        return Layout().in_registers(K, length).across_threads(K, self.k_groups).across_threads(axis, self.mma.n)

    def issue(self, along: Value, across: Value, accumulator: Value) -> Value:
        a, b = vectors.bitcast(across, vectors.words(16)), vectors.bitcast(along, vectors.words(8))
        words = [vectors.item(a, i) for i in (0, 2, 1, 3)] + [vectors.item(b, i) for i in (0, 1)]  # A's rows alternate
        name, f32 = f"mma.sync.aligned.m16n8k16.row.col.f32.{self.mma.a}.{self.mma.b}.f32", ir.F32Type.get()
        results = llvm.inline_asm(
            llvm.StructType.get_literal([f32] * 4),
            [*words, *(vectors.item(accumulator, i) for i in range(4))],
            f"{name} {{$0, $1, $2, $3}}, {{$4, $5, $6, $7}}, {{$8, $9}}, {{$10, $11, $12, $13}};",
            "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
            has_side_effects=True,
            convergent=True,
        )
        return vectors.pack([llvm.extractvalue(f32, results, [i]) for i in range(4)])


@dataclass(frozen=True)
class Wgmma:
    """It runs on by itself, so its accumulator is an opaque struct until `finished` has waited for it."""

    mma: Mma

    def accumulator(self, columns: str, rows: str) -> Layout:
        return _accumulator(self.mma, columns, rows)

    def zeros(self) -> Value:
        return llvm.mlir_zero(llvm.StructType.get_literal([ir.F32Type.get()] * (self.mma.n // 2)))

    def issue(self, descriptors: Sequence[Value], k_major: Sequence[bool], accumulator: Value) -> Value:
        mma = self.mma
        settings = {
            "shape": f"#nvvm.shape<m = {mma.m}, n = {mma.n}, k = {mma.k}>",
            "typeA": f"#nvvm.wgmma_type<{mma.a}>",
            "typeB": f"#nvvm.wgmma_type<{mma.b}>",
            "typeD": "#nvvm.wgmma_type<f32>",
            "scaleA": "#nvvm.wgmma_scale_in<one>",
            "scaleB": "#nvvm.wgmma_scale_in<one>",
            "scaleD": "#nvvm.wgmma_scale_out<one>",
            "layoutA": f"#nvvm.mma_layout<{'row' if k_major[0] else 'col'}>",
            "layoutB": f"#nvvm.mma_layout<{'col' if k_major[1] else 'row'}>",
        }
        attributes = {name: mlir.attribute(text) for name, text in settings.items()}
        return mlir.create("nvvm.wgmma.mma_async", accumulator.type, accumulator, *descriptors, **attributes)

    def finished(self, accumulators: Sequence[Value]) -> list[Value]:
        """Wait for all wgmmas, and give the registers in pairs. Each is pinned, so no read moves above the wait."""
        nvvm.wgmma_wait_group_sync_aligned(0)
        f32 = ir.F32Type.get()
        registers = [
            llvm.inline_asm(f32, [llvm.extractvalue(f32, x, [i])], "", "=f,0", has_side_effects=True)
            for x in accumulators
            for i in range(self.mma.n // 2)
        ]
        return [vectors.pack(registers[i : i + 2]) for i in range(0, len(registers), 2)]
