"""Branches, barriers, waits, and instructions that only tune the hardware."""

from collections.abc import Callable

import numpy as np

from ck_mlir.emulator.faults import Fault, first_wave
from ck_mlir.emulator.isa.operands import reader, write_bits
from ck_mlir.emulator.isa.registry import Outcome, Run, Stop, instruction
from ck_mlir.emulator.syntax import EXEC, M0, VCC, Statement
from ck_mlir.emulator.waits import Queue
from ck_mlir.emulator.waves import Waves

_vcc, _exec = reader(VCC, "b64"), reader(EXEC, "b64")
_CONDITIONS: dict[str, Callable[[Waves], np.ndarray]] = {
    "branch": lambda waves: waves.active,
    "cbranch_scc0": lambda waves: ~waves.scc,
    "cbranch_scc1": lambda waves: waves.scc,
    "cbranch_vccz": lambda waves: _vcc(waves) == 0,
    "cbranch_vccnz": lambda waves: _vcc(waves) != 0,
    "cbranch_execz": lambda waves: _exec(waves) == 0,
    "cbranch_execnz": lambda waves: _exec(waves) != 0,
}


@instruction(rf"s_({'|'.join(_CONDITIONS)})")
def _branch(statement: Statement, condition: str) -> Run:
    def run(waves: Waves) -> Outcome:
        address, size, _, _, target = waves.instruction
        assert target is not None
        taken = waves.those(_CONDITIONS[condition](waves))
        return [(target, taken), (address + size, waves.selected ^ taken)]

    return run


@instruction("s_getpc_b64")
def _get_pc(statement: Statement) -> Run:
    def run(waves: Waves) -> None:
        following = waves.image_address + waves.instruction.address + waves.instruction.size
        write_bits(waves, statement.operands[0], np.array(following, np.uint64))

    return run


@instruction("s_setpc_b64")
def _set_pc(statement: Statement) -> Run:
    read = reader(statement.operands[0], "b64")

    def run(waves: Waves) -> Outcome:
        pcs = read(waves)
        return [(int(pc) - waves.image_address, waves.those(pcs == pc)) for pc in np.unique(pcs[waves.active])]

    return run


@instruction("s_barrier")
def _barrier(statement: Statement) -> Run:
    return lambda waves: Stop.BARRIER


@instruction("s_endpgm")
def _end(statement: Statement) -> Run:
    def run(waves: Waves) -> Outcome:
        for queue in Queue:
            waves.waits.wait(queue, 0, waves.selected)
        return Stop.END

    return run


@instruction("s_trap")
def _trap(statement: Statement) -> Run:
    def run(waves: Waves) -> None:
        raise Fault("the kernel trapped", first_wave(waves.selected))

    return run


@instruction("s_waitcnt")
def _wait(statement: Statement) -> Run:
    statement.ignore("expcnt")  # Counts exports, which only graphics has.
    counts = {name: statement.take(name) for name in ("vmcnt", "lgkmcnt")}
    allowances = [(queue, int(count)) for queue in Queue if (count := counts[queue.counter]) is not None]

    def run(waves: Waves) -> None:
        for queue, allowed in allowances:
            waves.waits.wait(queue, allowed, waves.selected)

    return run


@instruction(
    "s_(?:nop|setprio|sleep|wakeup|incperflevel|decperflevel|icache_inv|dcache_(?:inv|wb)(?:_vol)?)|v_nop|ds_nop"
)
def _no_effect(statement: Statement) -> Run:
    return lambda waves: None


@instruction("buffer_(?:wbinvl1|wbinvl1_vol|wbl2|invl2|inv)")
def _cache_control(statement: Statement) -> Run:
    """There are no caches here, but these still take a place in the queue that `vmcnt` counts."""
    statement.ignore("sc0", "sc1")
    return lambda waves: waves.issue(Queue.VECTOR)


@instruction("s_set_gpr_idx_(on|off)")
def _index_registers(statement: Statement, state: str) -> Run:
    """Until turned off, M0 is added to the register numbers of moves. See `cross_lane`."""
    operands = frozenset((statement.take("gpr_idx") or "").split(",")) if state == "on" else frozenset()
    read = reader(statement.operands[0]) if state == "on" else None

    def run(waves: Waves) -> None:
        waves.indexed_operands = operands
        if read:
            write_bits(waves, M0, read(waves) & 0xFF)

    return run
