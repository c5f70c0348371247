"""CK's positional arguments: a program accepts a few forms, which differ in their number of words."""

from __future__ import annotations

import argparse
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ck_mlir.cli.parsing.options import UsageError
from ck_mlir.signature import MAX_EXTENT

Values = dict[str, Any]  # by the names that CK gives its arguments
MOST_GROUPS = 2**16


@dataclass(frozen=True)
class Field:
    name: str
    help: str
    read: Callable[[str], Any]  # raises a ValueError that says what the word must be
    per_dim: int = 0  # if not 0, the value is a tuple of this many times `ndim` words
    sets_ndim: bool = False  # whether `ndim` follows from the number of words

    def __str__(self) -> str:
        return f"{self.name}.." if self.per_dim else self.name

    def value(self, word: str) -> Any:
        try:
            return self.read(word)
        except ValueError as expected:
            raise UsageError(f"{self.name} is {word!r}; it must be {expected}.") from None


Form = tuple[Field, ...]


def integer(name: str, help: str, least: int = 0, most: int = MAX_EXTENT) -> Field:
    def read(word: str) -> int:
        try:
            if least <= int(word) <= most:
                return int(word)
        except ValueError:
            pass
        raise ValueError(f"an integer from {least} to {most}")

    return Field(name, help, read)


def signed(name: str, help: str) -> Field:
    return integer(name, help, least=-MAX_EXTENT)


def real(name: str, help: str) -> Field:
    def read(word: str) -> float:
        try:
            if math.isfinite(float(word)):
                return float(word)
        except ValueError:
            pass
        raise ValueError("a finite number, such as 0.5")

    return Field(name, help, read)


def code(name: str, meanings: Mapping[int, Any]) -> Field:
    """A number that stands for one of `meanings`."""
    listed = ", ".join(f"{number} ({meaning})" for number, meaning in meanings.items())
    by_word = {str(number): meaning for number, meaning in meanings.items()}

    def read(word: str) -> Any:
        if word not in by_word:
            raise ValueError(f"one of {listed}")
        return by_word[word]

    return Field(name, listed, read)


def choice(name: str, words: Sequence[str]) -> Field:
    listed = " or ".join(words)

    def read(word: str) -> str:
        if word not in words:
            raise ValueError(listed)
        return word

    return Field(name, listed, read)


def per_dim(field: Field, times: int = 1) -> Field:
    return replace(field, per_dim=times)


def per_axis(field: Field) -> Field:
    """For a program that has no `ndim`, and takes as many axes as there are words for."""
    return replace(field, per_dim=1, sets_ndim=True)


def per_group(field: Field) -> Field:
    """One word that lists a value for each group."""
    help = f"{field.help}; one per group, with commas between"

    def read(word: str) -> list[Any]:
        if word.count(",") >= MOST_GROUPS:
            raise ValueError(f"a list of at most {MOST_GROUPS} values")
        return [field.value(item) for item in word.split(",")]

    return Field(field.name, help, read)


def forms(required: Form, *optional: Form) -> list[Form]:
    """Each optional part is all or nothing, and needs those before it."""
    return list(itertools.accumulate(optional, tuple.__add__, initial=required))


def read(accepted: Sequence[Form], words: Sequence[str]) -> Values:
    """The values of the form that has as many words."""
    lengths = [sum(_widths(form, words)) for form in accepted]
    if len(words) not in lengths:
        counts = " or ".join(map(str, sorted(lengths)))
        raise UsageError(f"got {len(words)} arguments, but this takes {counts}. In full:\n{_spelled(accepted)[-1]}")
    form, rest = accepted[lengths.index(len(words))], iter(words)
    values = {}
    for field, width in zip(form, _widths(form, words), strict=True):
        items = tuple(map(field.value, itertools.islice(rest, width)))
        values[field.name] = items if field.per_dim else items[0]
    return values


def _widths(form: Form, words: Sequence[str]) -> list[int]:
    widths: list[int] = []
    sharing = sum(field.sets_ndim for field in form)
    ndim = max((len(words) - len(form)) // sharing + 1, 1) if sharing else 2
    for field in form:
        if field.name == "ndim" and sum(widths) < len(words):
            ndim = field.value(words[sum(widths)])
        widths.append(field.per_dim * ndim or 1)
    return widths


def _spelled(accepted: Sequence[Form]) -> list[str]:
    return [" ".join(map(str, form)) for form in sorted(accepted, key=len)]


def _default(field: Field, defaults: Values) -> str:
    if field.name not in defaults:
        return ""
    return f" (default {' '.join(map(str, defaults[field.name])) if field.per_dim else defaults[field.name]})"


def add_program(
    programs: Any, name: str, summary: str, accepted: Sequence[Form], defaults: Values, aliases: Sequence[str] = ()
) -> argparse.ArgumentParser:
    """Add a subcommand whose help names each positional. It leaves them in `arguments.words`."""
    fields = max(accepted, key=len)
    lines = [f"  {field!s:13} {field.help}{_default(field, defaults)}" for field in fields]
    if any(field.per_dim for field in fields):
        lines.append("A name that ends in .. stands for a word per axis.")
    parser = programs.add_parser(
        name,
        aliases=aliases,
        help=summary,
        usage="\n       ".join(f"%(prog)s {form}".strip() + " [options]" for form in _spelled(accepted)),
        description="\n".join([summary, "", "positional arguments:", *lines]),
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    parser.gathering = "words"
    return parser
