"""Loads a code object: decodes every instruction of every kernel, and cuts the code into blocks."""

import functools
from collections import Counter
from dataclasses import dataclass

import numpy as np

from ck_mlir.code_object import KernelCode, read_code_object
from ck_mlir.emulator.chips import CHIP_TABLE, CHIPS, Chip
from ck_mlir.emulator.disassembler import Instruction, disassemble_kernel
from ck_mlir.emulator.faults import Unsupported
from ck_mlir.emulator.isa import Step, decode
from ck_mlir.emulator.isa.float_mode import FLUSHES_F32, KEEPS_SUBNORMALS
from ck_mlir.emulator.syntax import REGISTERS_PER_FILE, register_count
from ck_mlir.errors import EmulatorFault

_ENDS_BLOCK = ("s_barrier", "s_barrier_wait", "s_endpgm", "s_setpc_b64")


@dataclass(frozen=True, eq=False)
class Block:
    """Instructions that waves run from first to last without parting or meeting."""

    steps: list[tuple[Instruction, Step]]
    end: int
    opcodes: Counter[str]


class Program:
    """One decoded kernel."""

    def __init__(self, kernel: KernelCode, chip: Chip, image: np.ndarray) -> None:
        self.kernel = kernel
        self.chip = chip
        self.image = image
        self.parameters = [argument for argument in kernel.arguments if not argument.hidden]
        self.refusals: dict[str, str] = {}  # One example of each thing that cannot run.
        self._steps: dict[int, tuple[Instruction, Step]] = {}
        self._blocks: dict[int, Block] = {}

        instructions = disassemble_kernel(kernel, chip.name)
        self._branch_targets = {instruction.target for instruction in instructions}
        named = 0
        for instruction in instructions:
            try:
                step = decode(instruction.text, chip)
            except Unsupported as reason:
                self.refusals.setdefault(f"{instruction.mnemonic} {reason}", f"{instruction}: unknown {reason}")
            else:
                self._steps[instruction.address] = instruction, step
                named |= step.named
        self.register_counts = {file: register_count(named, file) for file in "va"}
        # Work-item ids need three registers, and indexing reaches some that no instruction names.
        indexes = any(instruction.mnemonic.startswith(("s_set_gpr_idx_on", "v_movrel")) for instruction in instructions)
        self.register_counts["v"] = REGISTERS_PER_FILE if indexes else max(self.register_counts["v"], 3)
        if kernel.wave_size != chip.wave_size:
            self.refusals = {"wave": f"waves of {kernel.wave_size} lanes: only wave{chip.wave_size} is modelled"}
        if (mode := kernel.descriptor.rsrc1 >> 12 & 0xFF) not in (KEEPS_SUBNORMALS, FLUSHES_F32):
            self.refusals["mode"] = f"float mode {mode:#x}: it must round to nearest, and may flush only f32"
        self.starts_flushing = mode == FLUSHES_F32

    def block(self, start: int) -> Block | None:
        """The block that starts at an address, or None if no instruction does."""
        if start not in self._blocks and start in self._steps:
            steps, address = [], start
            while address in self._steps:
                instruction, step = self._steps[address]
                steps.append((instruction, step))
                address += instruction.size
                leaves = instruction.target is not None or instruction.mnemonic in _ENDS_BLOCK
                if leaves or address in self._branch_targets:
                    break
            self._blocks[start] = Block(steps, address, Counter(i.mnemonic for i, _ in steps))
        return self._blocks.get(start)


@dataclass(frozen=True)
class Module:
    """A loaded code object."""

    chip: Chip
    programs: dict[str, Program]

    def program(self, name: str | None) -> Program:
        """The named kernel, or the only one."""
        if name is None and len(self.programs) == 1:
            (name,) = self.programs
        if name not in self.programs:
            raise EmulatorFault(f"No kernel is named {name!r}. Choose from {', '.join(self.programs)}.")
        return self.programs[name]


@functools.lru_cache(maxsize=16)
def load_module(hsaco: bytes) -> Module:
    """Raises one `EmulatorFault` that lists everything in the code object that the emulator lacks."""
    code_object = read_code_object(hsaco)
    if code_object.chip not in CHIP_TABLE:
        raise EmulatorFault(f"This code object is for {code_object.chip}; the emulator has {', '.join(CHIPS)}.")
    chip = CHIP_TABLE[code_object.chip]
    image = np.zeros(max(segment.address + len(segment.data) for segment in code_object.segments), np.uint8)
    for segment in code_object.segments:
        image[segment.address : segment.address + len(segment.data)] = np.frombuffer(segment.data, np.uint8)
    programs = {name: Program(kernel, chip, image) for name, kernel in code_object.kernels.items()}
    refusals = [f"\n  {name}: {why}" for name, program in programs.items() for why in program.refusals.values()]
    if refusals:
        raise EmulatorFault(f"The emulator cannot run this {chip.name} code:{''.join(refusals)}")
    return Module(chip, programs)
