"""mma.sync, which a warp issues on its registers, and wgmma, which a warpgroup issues on shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import llvm, nvvm

from ck_mlir import mlir
from ck_mlir.dtypes import accumulator_for, bf8_ocp, bf16, f16, fp8_ocp, i8
from ck_mlir.mlir import Type, Value
from ck_mlir.pipelines.tiled.arch.matrix import MatrixInstruction
from ck_mlir.pipelines.tiled.graph.gemm import K
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.targets import Mma

WARP, WARPGROUP = 32, 128
WARP_ROWS = 16  # of either instruction's result
_TYPES = {f16: "f16", bf16: "bf16", fp8_ocp: "e4m3", bf8_ocp: "e5m2", i8: "s8"}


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

    @property
    def _element(self) -> Type:
        return mlir.element(accumulator_for(self.mma.a, self.mma.b))

    def zeros(self) -> Value:
        return llvm.mlir_zero(self._struct)

    @property
    def _struct(self) -> Type:
        return llvm.StructType.get_literal([self._element] * (self.mma.n // 2))

    def issue(self, descriptors: Sequence[Value], k_major: Sequence[bool], accumulator: Value | None) -> Value:
        """With no accumulator it starts a new sum."""
        mma = self.mma
        settings = {
            "shape": f"#nvvm.shape<m = {mma.m}, n = {mma.n}, k = {mma.k}>",
            "typeA": f"#nvvm.wgmma_type<{_TYPES[mma.a]}>",
            "typeB": f"#nvvm.wgmma_type<{_TYPES[mma.b]}>",
            "typeD": f"#nvvm.wgmma_type<{'f32' if mma.a.is_float else 's32'}>",
            "scaleA": "#nvvm.wgmma_scale_in<one>",
            "scaleB": "#nvvm.wgmma_scale_in<one>",
            "scaleD": f"#nvvm.wgmma_scale_out<{'zero' if accumulator is None else 'one'}>",
            "layoutA": f"#nvvm.mma_layout<{'row' if k_major[0] else 'col'}>",
            "layoutB": f"#nvvm.mma_layout<{'col' if k_major[1] else 'row'}>",
        }
        attributes = {name: mlir.attribute(text) for name, text in settings.items()}
        before = llvm.mlir_undef(self._struct) if accumulator is None else accumulator
        return mlir.create("nvvm.wgmma.mma_async", self._struct, before, *descriptors, **attributes)

    def finished(self, accumulators: Sequence[Value]) -> list[Value]:
        """Wait for all wgmmas, and give the registers in pairs. Each is pinned, so no read moves above the wait."""
        nvvm.wgmma_wait_group_sync_aligned(0)
        element, constraints = self._element, "=f,0" if self.mma.a.is_float else "=r,0"
        registers = [
            llvm.inline_asm(element, [llvm.extractvalue(element, x, [i])], "", constraints, has_side_effects=True)
            for x in accumulators
            for i in range(self.mma.n // 2)
        ]
        return [vectors.pack(registers[i : i + 2]) for i in range(0, len(registers), 2)]
