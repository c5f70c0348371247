"""VOPD: two vector instructions in one, of which neither sees the other's result."""

from ck_mlir.emulator.isa.operands import registers
from ck_mlir.emulator.isa.registry import Run, decode, instruction
from ck_mlir.emulator.syntax import Statement
from ck_mlir.emulator.waves import Waves


@instruction(r"v_dual_\w+")
def _dual(statement: Statement) -> Run:
    texts = statement.text.replace("v_dual_", "v_").split(" :: ")
    x, y = (decode(f"{text}, vcc_lo" if "cndmask" in text else text, statement.chip) for text in texts)
    destination = statement.operands[0]

    def in_turn(waves: Waves) -> None:
        x.run(waves)
        y.run(waves)

    def hiding_the_first(waves: Waves) -> None:
        register = registers(waves, destination)
        before = register.copy()
        x.run(waves)
        after, register[:] = register.copy(), before
        y.run(waves)
        register[:] = after

    return hiding_the_first if y.named & destination.registers else in_turn
