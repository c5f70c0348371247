"""The named arguments of CK's programs, such as `-D 64,4,280` and `--length 8 4 256`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ck_mlir.cli.parsing.options import UsageError
from ck_mlir.cli.parsing.positionals import Field, Values

REQUIRED: Any = object()


@dataclass(frozen=True)
class Flag:
    """It is spelled `--` and its field's name. With a `letter`, that serves too."""

    field: Field
    letter: str = ""
    default: Any = REQUIRED
    words: int | str | None = None  # as argparse's nargs: how many follow it, if not one. 0 is a switch.

    @property
    def spellings(self) -> list[str]:
        return [f"-{self.letter}"] * bool(self.letter) + [f"--{self.field.name}"]

    @property
    def destination(self) -> str:
        return f"flag_{self.field.name}"  # apart from our own options


def switch(name: str, help: str) -> Flag:
    return Flag(Field(name, help, bool), default=False, words=0)


def with_commas(field: Field) -> Field:
    return Field(field.name, f"{field.help}, with commas between", lambda x: tuple(map(field.value, x.split(","))))


def add_flags(parser: argparse.ArgumentParser, flags: Sequence[Flag]) -> None:
    for flag in flags:
        taking: dict[str, Any] = {"type": flag.field.value, "nargs": flag.words, "metavar": "X"}
        settings = {"action": "store_const", "const": True} if flag.words == 0 else taking
        parser.add_argument(*flag.spellings, dest=flag.destination, help=flag.field.help, **settings)


def given(flags: Sequence[Flag], arguments: argparse.Namespace) -> Values:
    found = {flag.field.name: getattr(arguments, flag.destination) for flag in flags}
    return {name: tuple(x) if isinstance(x, list) else x for name, x in found.items() if x is not None}


def read(flags: Sequence[Flag], arguments: argparse.Namespace) -> Values:
    values = {flag.field.name: flag.default for flag in flags} | given(flags, arguments)
    for flag in flags:
        if values[flag.field.name] is REQUIRED:
            raise UsageError(f"{flag.spellings[0]} is missing. It gives {flag.field.help}.")
    return values
