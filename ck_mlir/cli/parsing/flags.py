"""The named arguments of other people's programs, such as `-D 64,4,280` and `--length 8 4 256`.

A flag is honoured, or `moot` if it cannot change the problem, or `fixed` if only its default can be computed here.
"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ck_mlir.cli.parsing.options import UsageError
from ck_mlir.cli.parsing.positionals import Field, Values

REQUIRED: Any = object()


@dataclass(frozen=True)
class Flag:
    """It is spelled `--` and its field's name. Each character of `letter` serves too."""

    field: Field
    letter: str = ""
    default: Any = REQUIRED
    words: int | str | None = None  # as argparse's nargs: how many follow it, if not one. 0 is a switch.
    aliases: Sequence[str] = ()  # further long names
    repeats: bool = False  # its value is then a tuple of all that were given; otherwise the last counts
    is_moot: bool = False

    @property
    def spellings(self) -> list[str]:
        return [*(f"-{x}" for x in self.letter), *(f"--{x}" for x in (self.field.name, *self.aliases))]

    @property
    def help(self) -> str:
        is_shown = type(self.default) in (int, float, str) and self.words is None and self.default != ""
        return self.field.help + f" (default {self.default})" * (is_shown and "default" not in self.field.help)

    @property
    def destination(self) -> str:
        return f"flag_{self.field.name}"  # apart from our own options


def switch(name: str, help: str) -> Flag:
    return Flag(Field(name, help, bool), default=False, words=0)


def moot(why: str, words: int | str | None = None, **letters: str) -> list[Flag]:
    """Flags that leave the problem as it is, by name. One that is given draws a warning."""
    return [
        Flag(Field(name, f"has no effect: {why}", str), letter, None, words, is_moot=True)
        for name, letter in letters.items()
    ]


def fixed(name: str, letter: str, default: float | str, why: str, words: int | str | None = None) -> Flag:
    """A flag whose other values state a problem that does not run here."""

    def read(word: str) -> float | str:
        try:
            if word == default or float(word) == default:
                return default
        except ValueError:
            pass
        raise UsageError(f"{name} is {word!r}, but {why}. Leave --{name} out.")

    return Flag(
        Field(name, f"is refused{' with any other value' * (default != '')}: {why}", read), letter, default, words
    )


def named(name: str, meanings: Mapping[str, Any], help: str = "") -> Field:
    """A word that stands for one of `meanings`."""
    listed = ", ".join(meanings)

    def read(word: str) -> Any:
        if word not in meanings:
            raise ValueError(f"one of {listed}")
        return meanings[word]

    return Field(name, f"{help}: {listed}" if help else listed, read)


def with_commas(field: Field) -> Field:
    return Field(field.name, f"{field.help}, with commas between", lambda x: tuple(map(field.value, x.split(","))))


def add_flags(parser: argparse.ArgumentParser, flags: Sequence[Flag]) -> None:
    for flag in flags:
        settings: dict[str, Any] = {"type": flag.field.value, "nargs": flag.words, "metavar": "X"}
        if flag.words == 0:
            settings = {"action": "store_const", "const": True}
        elif flag.repeats:
            settings["action"] = "append"
        elif flag.words == "?":
            settings["const"] = "1"
        parser.add_argument(*flag.spellings, dest=flag.destination, help=flag.help, **settings)


def given(flags: Sequence[Flag], arguments: argparse.Namespace) -> Values:
    found = {flag.field.name: getattr(arguments, flag.destination) for flag in flags}
    return {name: tuple(x) if isinstance(x, list) else x for name, x in found.items() if x is not None}


def read(flags: Sequence[Flag], arguments: argparse.Namespace) -> Values:
    values = {flag.field.name: flag.default for flag in flags} | given(flags, arguments)
    for flag in flags:
        if values[flag.field.name] is REQUIRED:
            raise UsageError(f"{flag.spellings[0]} is missing. It gives {flag.field.help}.")
        if flag.is_moot and values.pop(flag.field.name) is not None:
            warnings.warn(f"--{flag.field.name} {flag.field.help}.", stacklevel=1)
    return values
