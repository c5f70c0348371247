"""The lines of a log or a shell script. Continuations, plain variables and plain loops are read; nothing is run."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ck_mlir.cli.parsing.options import UsageError

LONGEST_LINE = 2**16  # characters
_MOST_UNROLLED, _DEEPEST = 2**22, 16  # characters that loops come to, and loops in one another
_COMMENT = re.compile(r"(^|\s)#.*")  # as in the shell, so that MIOpenDriver's flag -# is none
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}m")
_COUNT = re.compile(r"(?=[ 0-9]{7} ) +([0-9]+) ")  # as `uniq -c` writes it
_NAME = r"[A-Za-z_]\w*"
_ASSIGNMENT = re.compile(rf"""(?:export )?({_NAME})=(?:"([^"`]*)"|'([^']*)'|([^\s"'`;()]*));?""")
_CHANGE = re.compile(rf"(?:^|[\s;(])(?:for ({_NAME}) in\b|({_NAME})\+?=)")
_VARIABLE = re.compile(rf"\$(?:\{{(\w+)\}}|({_NAME}|\d))")
_OPENS, _CLOSES = re.compile(r"^(if|for|while|until|case) "), re.compile(r"(^|; ?)(fi|done|esac)\b")
_LOOP = re.compile(rf"for ({_NAME}) in ([^;]*?) ?(?:; ?do)?")
_PLAIN_WORDS = re.compile(r"[\w.,:=+/ -]*")
_JUMP = re.compile(r"\b(break|continue|exit)\b")


@dataclass(frozen=True)
class Line:
    number: int  # of the first, if it is continued
    count: int  # how many lines it stands for
    text: str
    unknown: str | None = None  # why one of its variables has no value
    turns: tuple[int, ...] = ()  # of the loops around it, from 1


def read(text: str, given: Sequence[str] = ()) -> Iterator[Line]:
    """`given` has the script's arguments, and any NAME=value that overrides what the script sets."""
    script = _Script(list(_joined(text)), _Variables(given))
    return script.read(0, len(script.lines), ())


class _Script:
    def __init__(self, lines: Sequence[Line], variables: _Variables) -> None:
        self.lines, self._variables, self._ends, self._unrolled = lines, variables, _block_ends(lines), 0

    def read(self, at: int, end: int, turns: tuple[int, ...]) -> Iterator[Line]:
        while at < end:
            line = self.lines[at]
            self._count(line, turns)
            if len(line.text) > LONGEST_LINE:
                yield line
            elif at in self._ends and len(turns) < _DEEPEST and (loop := self._variables.loop(line.text)):
                for turn, value in enumerate(loop[1], 1):
                    self._count(line, (*turns, turn))
                    self._variables.assign(loop[0], value)
                    yield from self.read(at + 1, self._ends[at], (*turns, turn))
                at = self._ends[at]
            elif not self._variables.learn(line.text) and line.text != "do":
                text, unknown = self._variables.expand(line.text)
                self._count(expanded := replace(line, text=text, unknown=unknown, turns=turns), turns)
                yield expanded
            at += 1

    def _count(self, line: Line, turns: tuple[int, ...]) -> None:
        self._unrolled += len(line.text) * bool(turns)
        if self._unrolled > _MOST_UNROLLED:
            raise UsageError(f"by line {line.number} the loops come to over {_MOST_UNROLLED} characters. Shorten them.")


def _block_ends(lines: Sequence[Line]) -> dict[int, int]:
    """For each block that always runs to a plain `done`, the positions of its first and last lines."""
    ends, starts, last_jump = {}, [], -1
    for at, line in enumerate(lines):
        starts += [at] * bool(_OPENS.match(line.text))
        last_jump = at if _JUMP.search(line.text) else last_jump
        if starts and _CLOSES.search(line.text) and (start := starts.pop()) > last_jump and line.text == "done":
            ends[start] = at
    return ends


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
    """Only a plain assignment that is sure to run gives a value. Nothing is guessed about the others."""

    def __init__(self, given: Sequence[str]) -> None:
        pairs = [re.fullmatch(rf"({_NAME})=(.*)", word) for word in given]
        positional = [word for word, pair in zip(given, pairs, strict=True) if not pair]
        self._given = {pair[1]: pair[2] for pair in pairs if pair} | {str(i): x for i, x in enumerate(positional, 1)}
        self._values: dict[str, str] = {}
        self._reasons: dict[str, str] = {}
        self._depth = 0

    def loop(self, line: str) -> tuple[str, list[str]] | None:
        """The variable and its values, if the line starts a loop over plain words that is sure to run."""
        if self._depth or not (found := _LOOP.fullmatch(line)):
            return None
        if found[1] in self._given:
            return found[1], [self._given[found[1]]]
        words = self.expand(found[2])[0]
        return (found[1], words.split()) if _PLAIN_WORDS.fullmatch(words) else None

    def assign(self, name: str, value: str) -> None:
        self._values[name] = value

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
