"""Parses the text of one instruction into an opcode, operands and modifiers."""

import functools
import re
from dataclasses import dataclass, replace

from ck_mlir.emulator.chips import Chip
from ck_mlir.emulator.faults import Unsupported
from ck_mlir.emulator.renames import cdna_opcode

REGISTERS_PER_FILE = 256
FILES = "vas"  # Vector, accumulator and scalar registers.


@dataclass(frozen=True)
class Operand:
    """A run of registers, or a constant if `file` is empty."""

    file: str = ""
    index: int = 0
    count: int = 0
    value: int | float = 0
    neg: bool = False
    abs: bool = False
    sext: bool = False
    half: int | None = None  # RDNA names the 16-bit halves of a register, as v1.l and v1.h.

    @property
    def registers(self) -> int:
        """The operand's registers as a bit set over all files, with a bit for each half."""
        halves = (1 << 2 * self.count) - 1 if self.half is None else 1 << self.half
        return halves << 2 * (FILES.index(self.file) * REGISTERS_PER_FILE + self.index)

    def part(self, first: int, count: int = 1) -> "Operand":
        return Operand(self.file, self.index + first, count)


def register_name(registers: int) -> str:
    """The name of the lowest register in a bit set."""
    file, index = divmod(((registers & -registers).bit_length() - 1) // 2, REGISTERS_PER_FILE)
    return f"{FILES[file]}{index}"


def register_count(registers: int, file: str) -> int:
    """How many registers of a file it takes to hold those in a bit set."""
    halves = registers >> 2 * FILES.index(file) * REGISTERS_PER_FILE & (1 << 2 * REGISTERS_PER_FILE) - 1
    return (halves.bit_length() + 1) // 2


VCC = Operand("s", 106, 2)
TTMP = Operand("s", 108, 16)
M0 = Operand("s", 124, 1)
EXEC = Operand("s", 126, 2)
SCALAR_REGISTERS = 128

_PAIRS = {"flat_scratch": Operand("s", 102, 2), "xnack_mask": Operand("s", 104, 2), "vcc": VCC, "exec": EXEC}
_NAMED = {
    "off": Operand(),  # An address term that is left out.
    "null": Operand(),  # Reads as zero, and discards what is written.
    "m0": M0,
    **{f"ttmp{index}": TTMP.part(index) for index in (7, 8, 9)},  # The others hold nothing for a kernel.
    **_PAIRS,
    **{f"{name}_lo": pair.part(0) for name, pair in _PAIRS.items()},
    **{f"{name}_hi": pair.part(1) for name, pair in _PAIRS.items()},
}

_ENCODING = re.compile(r"(_e32|_e64)?(_sdwa|_dpp)?$")
_SEPARATOR = re.compile(r" :: \w+| \|(?= )")  # Between the halves of VOPD, and the fields of s_delay_alu.
_TOKEN = re.compile(r"((?:[^\s,(\[]|\(.*?\)|\[.*?\])+)(,?)")
_REGISTERS = re.compile(r"([vas])(?:(\d+)|\[(\d+):(\d+)\])(\.[lh])?")
_INTEGER = re.compile(r"-?(0x[0-9a-f]+|\d+)")
_FLOAT = re.compile(r"-?\d+\.\d+")
_MODIFIER = re.compile(r"(\w+)(?::(.*)|\((.*)\))?")


@functools.lru_cache(maxsize=1 << 14)
def _operand(token: str) -> Operand | None:
    if token in _NAMED:
        return _NAMED[token]
    if match := _REGISTERS.fullmatch(token):
        first = int(match[2] or match[3])
        return Operand(match[1], first, int(match[4] or first) - first + 1, half={".l": 0, ".h": 1}.get(match[5]))
    if _INTEGER.fullmatch(token):
        return Operand(value=int(token, 0))
    if _FLOAT.fullmatch(token):
        return Operand(value=float(token))
    if token.startswith(("-", "neg(")) and (inner := _operand(token[1:] if token[0] == "-" else token[4:-1])):
        return replace(inner, neg=True)
    if token.startswith("|") and (inner := _operand(token[1:-1])):
        return replace(inner, abs=True)
    if token.startswith("sext(") and (inner := _operand(token[5:-1])):
        return replace(inner, sext=True)
    return None


def _is_modifier(token: str, comma: str) -> bool:
    """Modifiers follow the operands, but for the hardware register that `s_setreg` names first."""
    return token.startswith("hwreg(") or not (comma or token.startswith(("src_", "ttmp")))


class Statement:
    """An instruction being decoded.

    Asking for a modifier consumes it. The decoder refuses an instruction with any left over,
    so that a modifier which nobody thought of can never be ignored.
    """

    def __init__(self, text: str, chip: Chip) -> None:
        mnemonic, _, rest = text.partition(" ")
        self.text, self.chip = text, chip
        self.vcc, self.exec = (pair.part(0, chip.wave_size // 32) for pair in (VCC, EXEC))
        self.opcode = _ENCODING.sub("", mnemonic)
        self.operands: list[Operand] = []
        self.modifiers: dict[str, str] = {}
        self.loads = False  # Whether the first operand is written later, when memory answers.
        for token, comma in _TOKEN.findall(_SEPARATOR.sub("", rest)):
            if (operand := _operand(token)) and (chip.ids_in_ttmp or not token.startswith("ttmp")):
                self.operands.append(operand)
            elif _is_modifier(token, comma) and (match := _MODIFIER.fullmatch(token)):
                self.modifiers[match[1]] = match[2] or match[3] or ""
            else:
                raise Unsupported(f"operand {token}")
        if chip.is_rdna:
            if self.opcode.startswith("v_cmpx_"):  # It writes only EXEC, and does not name it.
                self.operands.insert(0, self.exec)
            self.opcode = cdna_opcode(self.opcode)

    def use_half(self, position: int, half: int) -> None:
        """Note that only half of an operand counts. On RDNA, a load may be on its way to the other."""
        if self.chip.is_rdna:
            self.operands[position] = replace(self.operands[position], half=half)

    def take(self, name: str) -> str | None:
        return self.modifiers.pop(name, None)

    def flag(self, name: str) -> bool:
        return self.take(name) is not None

    def integer(self, name: str, default: int = 0) -> int:
        text = self.take(name)
        return default if text is None else int(text, 0)

    def per_operand(self, name: str, default: int = 0) -> list[int]:
        """A modifier such as `op_sel:[0,1,0]`."""
        text = self.take(name)
        return [default] * len(self.operands) if text is None else [int(bit) for bit in text[1:-1].split(",")]

    def ignore(self, *names: str) -> None:
        for name in names:
            self.take(name)
