"""Waits for memory, and barriers."""

from ck_mlir.emulator.chips import Queue
from ck_mlir.emulator.faults import Unsupported
from ck_mlir.emulator.isa.registry import Outcome, Run, Stop, instruction
from ck_mlir.emulator.syntax import Statement
from ck_mlir.emulator.waves import Waves

_WORKGROUP_BARRIER = 0xFFFF  # -1, in 16 bits.


def _wait(statement: Statement, counts: dict[str, int]) -> Run:
    """`counts` is keyed as `Queue.wait` is."""
    allowances: dict[Queue, int] = {q: counts[q.wait] for q in statement.chip.queues if q.wait in counts}

    def run(waves: Waves) -> None:
        for queue, allowed in allowances.items():
            waves.waits.wait(queue, allowed, waves.selected)

    return run


@instruction("s_waitcnt")
def _wait_for_named_counters(statement: Statement) -> Run:
    statement.ignore("expcnt")  # Counts exports, which only graphics has.
    named = [name for name in ("vmcnt", "lgkmcnt") if name in statement.modifiers]
    counts = {f"s_waitcnt {name}": statement.integer(name) for name in named}
    if named and not any(queue.wait in counts for queue in statement.chip.queues):
        raise Unsupported("counter, as this chip's are split")
    return _wait(statement, counts)


@instruction("s_waitcnt_vscnt|s_wait_(?:load|store|ds|km|exp|sample|bvh)cnt")
def _wait_for_one_counter(statement: Statement) -> Run:
    if any(operand.file for operand in statement.operands):
        raise Unsupported("count in a register")
    return _wait(statement, {statement.opcode: int(statement.operands[-1].value)})


@instruction("(s_wait_(?:load|store)cnt)_dscnt")
def _wait_for_two_counters(statement: Statement, first: str) -> Run:
    counts = int(statement.operands[0].value)
    return _wait(statement, {first: counts >> 8 & 63, "s_wait_dscnt": counts & 63})


@instruction("s_barrier")
def _barrier(statement: Statement) -> Run:
    return lambda waves: Stop.BARRIER


@instruction("s_barrier_(signal|wait)")
def _split_barrier(statement: Statement, half: str) -> Run:
    (barrier,) = statement.operands
    if int(barrier.value) & 0xFFFF != _WORKGROUP_BARRIER:
        raise Unsupported("barrier, as it is not the workgroup's")

    def wait(waves: Waves) -> Outcome:
        waves.waits.require_signal(waves.selected)
        return Stop.BARRIER

    return wait if half == "wait" else lambda waves: waves.waits.signal(waves.selected)
