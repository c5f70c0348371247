"""Branches, and instructions that only tune the hardware."""

from collections.abc import Callable

import numpy as np

from ck_mlir.emulator.faults import Fault, Unsupported, first_wave
from ck_mlir.emulator.isa.operands import bits_reader, reader, write_bits
from ck_mlir.emulator.isa.registry import Outcome, Run, Stop, instruction
from ck_mlir.emulator.syntax import M0, Operand, Statement
from ck_mlir.emulator.waves import Waves


def _is_zero(operand: Operand) -> Callable[[Waves], np.ndarray]:
    read = bits_reader(operand)
    return lambda waves: read(waves) == 0


@instruction("s_(?:branch|cbranch_(scc|vcc|exec)(0|1|z|nz))")
def _branch(statement: Statement, tested: str | None, sense: str | None) -> Run:
    is_clear = {
        None: lambda waves: waves.active,
        "scc": lambda waves: ~waves.scc,
        "vcc": _is_zero(statement.vcc),
        "exec": _is_zero(statement.exec),
    }[tested]

    def run(waves: Waves) -> Outcome:
        address, size, _, _, target = waves.instruction
        assert target is not None
        taken = waves.those(is_clear(waves) ^ (sense in ("1", "nz")))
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


@instruction("s_endpgm")
def _end(statement: Statement) -> Run:
    def run(waves: Waves) -> Outcome:
        for queue in statement.chip.queues:
            waves.waits.wait(queue, 0, waves.selected)
        return Stop.END

    return run


@instruction("s_trap")
def _trap(statement: Statement) -> Run:
    def run(waves: Waves) -> None:
        raise Fault("the kernel trapped", first_wave(waves.selected))

    return run


_HINTS = (
    "s_(?:nop|setprio|sleep|wakeup|incperflevel|decperflevel|icache_inv|dcache_(?:inv|wb)(?:_vol)?)|v_nop|ds_nop",
    "s_(?:clause|set_inst_prefetch_distance|prefetch_(?:data|inst)(?:_pc_rel)?|code_end)|buffer_gl[01]_inv",
    "s_(?:delay_alu|wait_alu|waitcnt_depctr)",  # These cover the ALU's latencies, as s_nop does.
)


@instruction("|".join(_HINTS))
def _no_effect(statement: Statement) -> Run:
    statement.ignore(*statement.modifiers)
    return lambda waves: None


@instruction("s_sendmsg")
def _send_message(statement: Statement) -> Run:
    """A wave that is about to end may give up its registers while its stores are still in flight."""
    if statement.take("sendmsg") != "MSG_DEALLOC_VGPRS":
        raise Unsupported("message")
    return lambda waves: None


@instruction("buffer_(?:wbinvl1|wbinvl1_vol|wbl2|invl2|inv)|global_(?:inv|(wb|wbinv))")
def _cache_control(statement: Statement, writes_back: str | None) -> Run:
    """There are no caches here, but these still take a place in a queue that waits count."""
    statement.ignore("sc0", "sc1", "scope")
    queues = statement.chip.queues
    return lambda waves: waves.issue(queues.store if writes_back else queues.load)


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
