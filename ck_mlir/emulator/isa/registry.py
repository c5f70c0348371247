"""Decodes an instruction's text, once, into a function that executes it."""

import functools
import re
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from ck_mlir.emulator.chips import Chip
from ck_mlir.emulator.faults import Unsupported
from ck_mlir.emulator.syntax import Statement
from ck_mlir.emulator.waves import Waves


class Stop(Enum):
    BARRIER = auto()
    END = auto()


# Where the selected waves go: to the next instruction, to a stop, or each set of waves to its pc.
Outcome = None | Stop | list[tuple[int, int]]
Run = Callable[[Waves], Outcome]
Builder = Callable[..., Run]  # Takes the statement, then the groups of the pattern that its opcode matched.


class Step(NamedTuple):
    """A decoded instruction. Registers are bit sets, as in `Operand.registers`."""

    run: Run
    named: int
    needs: int  # No load may still be on its way to these.


_OPCODES: dict[str, Builder] = {}
_PATTERNS: list[tuple[re.Pattern[str], Builder]] = []


def register(opcode: str, builder: Builder) -> None:
    _OPCODES[opcode] = builder


def instruction(pattern: str) -> Callable[[Builder], Builder]:
    """Register a builder for the opcodes that match a regular expression."""

    def add(builder: Builder) -> Builder:
        _PATTERNS.append((re.compile(pattern), builder))
        return builder

    return add


@functools.lru_cache(maxsize=1 << 14)
def decode(text: str, chip: Chip) -> Step:
    """Raises `Unsupported` unless every part of the instruction is understood."""
    statement = Statement(text, chip)
    builder, groups = _builder(statement.opcode)
    run = builder(statement, *groups)
    if statement.modifiers:
        raise Unsupported(f"modifier {', '.join(statement.modifiers)}")
    named = needs = 0
    for position, operand in enumerate(statement.operands):
        if operand.file:
            named |= operand.registers
            if position or not statement.loads:
                needs |= operand.registers
    return Step(run, named, needs)


@functools.cache
def _builder(opcode: str) -> tuple[Builder, tuple[str | None, ...]]:
    if opcode in _OPCODES:
        return _OPCODES[opcode], ()
    for pattern, builder in _PATTERNS:
        if match := pattern.fullmatch(opcode):
            return builder, match.groups()
    raise Unsupported("instruction")
