"""The arguments of ck_tile's programs, such as `-prec=bf16`."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence

from ck_mlir.cli.parsing.options import UsageError
from ck_mlir.cli.parsing.positionals import Field, Values, integer
from ck_mlir.signature import MAX_EXTENT

Assignment = tuple[Field, str]  # and its default, as it would be typed

_ASSIGNMENT = re.compile(r"-(\w+)=(.*)", re.DOTALL)
_TRUTHS = {"0": 0, "f": 0, "false": 0, "1": 1, "t": 1, "true": 1}


def whole(name: str, help: str, least: int = 0, most: int = MAX_EXTENT) -> Field:
    """An integer, which CK's own scripts sometimes end with a comma."""
    return Field(name, help, lambda word: integer(name, help, least, most).read(word.removesuffix(",")))


def flag(name: str, help: str) -> Field:
    def read(word: str) -> int:
        if word not in _TRUTHS:
            raise ValueError("0 or 1")
        return _TRUTHS[word]

    return Field(name, help, read)


def is_assignment(word: str) -> bool:
    return bool(_ASSIGNMENT.fullmatch(word))


def read(accepted: Sequence[Assignment], words: Sequence[str]) -> Values:
    """As in CK, the last of a flag's values counts."""
    typed = {field.name: default for field, default in accepted}
    for word in words:
        if not (match := _ASSIGNMENT.fullmatch(word)):
            raise UsageError(f"{word!r} is not a flag. This program takes -name=value, with no spaces.")
        if match[1] not in typed:
            guess = "".join(f" Did you mean -{x}?" for x in difflib.get_close_matches(match[1], typed, n=1))
            raise UsageError(f"this program has no flag -{match[1]}.{guess} --help lists its flags.")
        typed[match[1]] = match[2]
    return {field.name: field.value(typed[field.name]) for field, _ in accepted}


def described(accepted: Sequence[Assignment]) -> str:
    lines = (f"  {f'-{field.name}={default}':24}{field.help}" for field, default in accepted)
    return "\n".join(["flags, with their defaults:", *lines])
