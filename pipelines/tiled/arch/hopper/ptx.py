"""The Hopper instructions that have no op of their own, or whose op would add a branch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from iree.compiler.dialects import arith, llvm

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.builder import Builder
from ck_mlir.symbolic import Index, Varies, within

_CONSTRAINTS = {"i16": "h", "i32": "r", "i64": "l", "!llvm.ptr<1>": "l"}


def instruction(text: str, *operands: Value) -> None:
    constraints = ",".join([*(_CONSTRAINTS[str(x.type)] for x in operands), "~{memory}"])
    llvm.inline_asm(None, list(operands), text, constraints, has_side_effects=True)


@contextmanager
def elected(builder: Builder) -> Iterator[None]:
    """The body runs in one lane of the warp, the same each time. All its lanes must come here together."""
    is_chosen = mlir.create("nvvm.elect.sync", mlir.integer(1))
    with builder.when(within(1 - builder.bind(arith.extui(mlir.integer(32), is_chosen), Varies.THREAD, 1), 1)):
        yield


def copied(word: Value) -> Value:
    """In other registers, so that a loop's next load can go straight into the old ones.

    ptxas would drop a `mov`, and copy the new load instead, which waits for it. It cannot know that the grid is flat.
    """
    whole, text = mlir.integer(32), "{ .reg .b32 zero; mov.b32 zero, %ctaid.z; xor.b32 $0, $1, zero; }"
    if hasattr(word.type, "shape"):
        return vectors.pack([copied(x) for x in vectors.items(word)])
    if word.type != whole:
        return arith.trunci(word.type, copied(arith.extui(whole, word)))
    return llvm.inline_asm(whole, [word], text, "=r,r", has_side_effects=True)


def joined(low: Value, high: int) -> Value:
    """A wgmma's descriptor from its two words, hidden from LLVM.

    In a short loop LLVM would add a 64-bit constant instead, whose high word ptxas 13.0 then drops.
    """
    return llvm.inline_asm(mlir.integer(64), [low], f"mov.b64 $0, {{$1, {high}}};", "=l,r")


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


def arrive_in_cluster_if(barrier: Value, rank: Value, condition: Value) -> None:
    """At that workgroup's barrier."""
    text = (
        "{ .reg .pred p; .reg .b32 theirs; setp.ne.u32 p, $2, 0; @p mapa.shared::cluster.u32 theirs, $0, $1; "
        "@p mbarrier.arrive.shared::cluster.b64 _, [theirs]; }"
    )
    instruction(text, barrier, rank, condition)


def warpgroup_barrier(builder: Builder, warpgroup: Index) -> None:
    """Barrier 0 is the workgroup's, and the next ones are its first warpgroups'."""
    instruction("bar.sync $0, 128;", builder.integer(warpgroup + 1))


def consumers_barrier(threads: int) -> None:
    """Of the workgroup's first one or two warpgroups together."""
    instruction(f"bar.sync 3, {threads};")


def commit_stores() -> None:
    """Close a group of this thread's TMA stores."""
    instruction("cp.async.bulk.commit_group;")


def wait_for_stores(pending: int) -> None:
    """Until all but the latest so many groups have been read from shared memory."""
    instruction(f"cp.async.bulk.wait_group.read {pending};")


def copy(destination: Value, source: Value, size: int, valid: Value | None, through_l1: bool = False) -> None:
    """Start copying `size` bytes to shared memory. Those after the first `valid` become zero."""
    text = f"cp.async.{'cg' if size == 16 and not through_l1 else 'ca'}.shared.global.L2::128B [$0], [$1], {size}"
    instruction(*((f"{text};", destination, source) if valid is None else (f"{text}, $2;", destination, source, valid)))


def publish() -> None:
    """Order ordinary accesses to shared memory before the tensor cores' own."""
    instruction("fence.proxy.async.shared::cta;")
