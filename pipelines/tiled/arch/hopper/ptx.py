"""The Hopper instructions that have no op of their own, or whose op would add a branch."""

from __future__ import annotations

from iree.compiler.dialects import llvm

from ck_mlir.mlir import Value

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
