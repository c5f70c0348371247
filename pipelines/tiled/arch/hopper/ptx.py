"""The Hopper instructions that the main loop uses."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import llvm, nvvm

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.targets import Mma

_CONSTRAINTS = {"i32": "r", "i64": "l", "!llvm.ptr<1>": "l"}


def instruction(text: str, *operands: Value) -> None:
    constraints = ",".join([*(_CONSTRAINTS[str(x.type)] for x in operands), "~{memory}"])
    llvm.inline_asm(None, list(operands), text, constraints, has_side_effects=True)


def wait(barrier: Value, parity: Value) -> None:
    """Until the phase of that parity is over."""
    instruction(
        "{ .reg .pred p; retry: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra retry; }",
        barrier,
        parity,
    )


def arrive(barrier: Value) -> None:
    instruction("mbarrier.arrive.shared::cta.b64 _, [$0];", barrier)


def arrive_if(barrier: Value, condition: Value) -> None:
    """Without a branch, which would make ptxas serialize the wgmmas around it."""
    text = "{ .reg .pred p; setp.ne.u32 p, $1, 0; @p mbarrier.arrive.shared::cta.b64 _, [$0]; }"
    instruction(text, barrier, condition)


def copy(destination: Value, source: Value, size: int, valid: Value | None) -> None:
    """Start copying `size` bytes to shared memory. Those after the first `valid` become zero."""
    text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global.L2::128B [$0], [$1], {size}"
    instruction(*((f"{text};", destination, source) if valid is None else (f"{text}, $2;", destination, source, valid)))


def publish() -> None:
    """Order ordinary accesses to shared memory before the tensor cores' own."""
    instruction("fence.proxy.async.shared::cta;")


def zero_sums(mma: Mma) -> Value:
    return llvm.mlir_zero(llvm.StructType.get_literal([ir.F32Type.get()] * (mma.n // 2)))


def wgmma(mma: Mma, sums: Value, descriptors: Sequence[Value], k_major: Sequence[bool]) -> Value:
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
    return mlir.create("nvvm.wgmma.mma_async", sums.type, sums, *descriptors, **attributes)


def finished(sums: Sequence[Value], mma: Mma) -> list[list[Value]]:
    """Wait for all wgmmas. Each sum is tied to a point after the wait, so that no read of it moves above."""
    nvvm.wgmma_wait_group_sync_aligned(0)
    f32 = ir.F32Type.get()
    return [
        [
            llvm.inline_asm(f32, [llvm.extractvalue(f32, x, [i])], "", "=f,0", has_side_effects=True)
            for i in range(mma.n // 2)
        ]
        for x in sums
    ]
