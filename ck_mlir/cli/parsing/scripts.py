"""The lines of a log or a shell script. Comments, continuations and plain variables are read; nothing is run."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ck_mlir.cli.parsing.options import UsageError

LONGEST_LINE = 2**16  # characters
_COMMENT = re.compile(r"(^|\s)#.*")  # as in the shell, so that MIOpenDriver's flag -# is none
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}m")
_COUNT = re.compile(r"(?=[ 0-9]{7} ) +([0-9]+) ")  # as `uniq -c` writes it
_NAME = r"[A-Za-z_]\w*"
_ASSIGNMENT = re.compile(rf"""(?:export )?({_NAME})=(?:"([^"`]*)"|'([^']*)'|([^\s"'`;()]*));?""")
_CHANGE = re.compile(rf"(?:^|[\s;(])(?:for ({_NAME}) in\b|({_NAME})\+?=)")
_VARIABLE = re.compile(rf"\$(?:\{{(\w+)\}}|({_NAME}|\d))")
_OPENS, _CLOSES = re.compile(r"^(if|for|while|until|case) "), re.compile(r"(^|; ?)(fi|done|esac)\b")


@dataclass(frozen=True)
class Line:
    number: int  # of the first, if it is continued
    count: int  # how many lines it stands for
    text: str
    unknown: str | None = None  # why one of its variables has no value


def read(text: str, given: Sequence[str] = ()) -> Iterator[Line]:
    """`given` has the script's arguments, and any NAME=value that overrides what the script sets."""
    variables = _Variables(given)
    for line in _joined(text):
        if len(line.text) > LONGEST_LINE:
            yield line
        elif not variables.learn(line.text):
            yield Line(line.number, line.count, *variables.expand(line.text))


def _joined(text: str) -> Iterator[Line]:
    parts: list[str] = []
    for number, line in enumerate([*text.splitlines(), ""], 1):
        if not parts:
            counted = _COUNT.match(line)
            count, line = (int(counted[1]), line[counted.end() :]) if counted else (1, line)
        parts.append(_COMMENT.sub("", _COLOUR.sub("", line)).strip())
        if not parts[-1].endswith("\\"):
            if joined := " ".join(word for part in parts for word in part.removesuffix("\\").split()):
                yield Line(number - len(parts) + 1, count, joined)
            parts = []


class _Variables:
    """Only a plain assignment outside any block gives a value. Nothing is guessed about the others."""

    def __init__(self, given: Sequence[str]) -> None:
        pairs = [re.fullmatch(rf"({_NAME})=(.*)", word) for word in given]
        positional = [word for word, pair in zip(given, pairs, strict=True) if not pair]
        self._given = {pair[1]: pair[2] for pair in pairs if pair} | {str(i): x for i, x in enumerate(positional, 1)}
        self._values: dict[str, str] = {}
        self._reasons: dict[str, str] = {}
        self._depth = 0

    def learn(self, line: str) -> bool:
        """Whether the line is just an assignment."""
        self._depth += bool(_OPENS.match(line))
        if (found := _ASSIGNMENT.fullmatch(line)) and not self._depth:
            value, unknown = (found[3], None) if found[3] else self.expand(found[2] or found[4] or "")
            self._values.pop(found[1], None)
            (self._reasons if unknown else self._values)[found[1]] = unknown or value
        else:
            for name in (loop or other for loop, other in _CHANGE.findall(line)):
                self._values.pop(name, None)
                self._reasons[name] = f"only a shell can tell what ${name} is. Give {name}=VALUE after the file."
        self._depth = max(self._depth - bool(_CLOSES.search(line)), 0)
        return bool(found)

    def expand(self, text: str) -> tuple[str, str | None]:
        reasons, length = [], len(text)

        def value(found: re.Match[str]) -> str:
            nonlocal length
            name = found[1] or found[2]
            known = self._given.get(name, self._values.get(name))
            if known is None:
                remedy = "the script's arguments" if name.isdigit() else f"{name}=VALUE"
                reasons.append(self._reasons.get(name, f"${name} has no value. Give {remedy} after the file."))
                return found[0]
            if (length := length + len(known)) > 2 * LONGEST_LINE:
                raise UsageError(f"${name} makes a line longer than the limit of {LONGEST_LINE} characters.")
            return known

        return " ".join(_VARIABLE.sub(value, text).split()), next(iter(reasons), None)
