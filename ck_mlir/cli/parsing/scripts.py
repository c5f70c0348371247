"""The lines of a log or a shell script. Plain variables, loops and conditions are read; nothing is run."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ck_mlir.cli.parsing import conditions
from ck_mlir.cli.parsing.options import UsageError

LONGEST_LINE = 2**16  # characters
_MOST_UNROLLED, _DEEPEST = 2**22, 16  # characters that loops come to, and blocks in one another
_COMMENT = re.compile(r"(^|\s)#.*")  # as in the shell, so that MIOpenDriver's flag -# is none
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}m")
_COUNT = re.compile(r"(?=[ 0-9]{7} ) +([0-9]+) ")  # as `uniq -c` writes it
_NAME = r"[A-Za-z_]\w*"
_ASSIGNMENT = re.compile(rf"""(?:export )?({_NAME})=(?:"([^"`]*)"|'([^']*)'|([^\s"'`;()]*));?""")
_CHANGE = re.compile(rf"(?:^|[\s;(])(?:for ({_NAME}) in\b|({_NAME})\+?=)")
_VARIABLE = re.compile(rf"\$(?:\{{(\w+)\}}|({_NAME}|\d))")
_OPENS, _CLOSES = re.compile(r"^(if|for|while|until|case) "), re.compile(r"(^|; ?)(fi|done|esac)\b")
_LOOP = re.compile(rf"for ({_NAME}) in ([^;]*?) ?(?:; ?do)?")
_BRANCH = re.compile(r"(?:el)?if (.*?) ?(?:; ?then)?|else")
_OTHER_BRANCH = re.compile(r"(^|; ?)(elif|else)\b")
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
    return script.read(0, len(script.lines))


class _Script:
    def __init__(self, lines: Sequence[Line], variables: _Variables) -> None:
        self.lines, self._variables, self._blocks, self._unrolled = lines, variables, _blocks(lines), 0

    def read(self, at: int, end: int, turns: tuple[int, ...] = (), depth: int = 0) -> Iterator[Line]:
        while at < end:
            line = self.lines[at]
            marks = self._blocks.get(at) if depth < _DEEPEST and self._variables.is_sure_to_run else None
            self._count(line, turns)
            if len(line.text) > LONGEST_LINE:
                yield line
            elif marks and (loop := self._variables.loop(line.text)):
                for turn, value in enumerate(loop[1], 1):
                    self._count(line, (*turns, turn))
                    self._variables.assign(loop[0], value)
                    yield from self.read(at + 1, marks[-1], (*turns, turn), depth + 1)
                at = marks[-1]
            elif marks and (branch := self._branch_taken(marks)):
                for other in self.lines[at : marks[-1]]:
                    self._count(other, turns)
                    self._variables.declare(other.text)
                yield from self.read(*branch, turns, depth + 1)
                at = marks[-1]
            elif not self._variables.learn(line.text) and line.text not in ("do", "then"):
                text, unknown = self._variables.expand(line.text)
                self._count(expanded := replace(line, text=text, unknown=unknown, turns=turns), turns)
                yield expanded
            at += 1

    def _branch_taken(self, marks: Sequence[int]) -> tuple[int, int] | None:
        """The start and the end of the lines that run, if the block is an `if` whose conditions are plain."""
        heads = [found for at in marks[:-1] if (found := _BRANCH.fullmatch(self.lines[at].text))]
        if len(heads) < len(marks) - 1:
            return None
        try:
            for head, (start, end) in zip(heads, itertools.pairwise(marks), strict=True):
                if head[1] is None or conditions.holds(self._variables.expand(head[1])[0]):
                    return start + 1, end
        except conditions.Undecided:
            return None
        return marks[-1], marks[-1]

    def _count(self, line: Line, turns: tuple[int, ...]) -> None:
        self._unrolled += len(line.text) * bool(turns)
        if self._unrolled > _MOST_UNROLLED:
            raise UsageError(f"by line {line.number} the loops come to over {_MOST_UNROLLED} characters. Shorten them.")


def _blocks(lines: Sequence[Line]) -> dict[int, list[int]]:
    """By its start, the positions of a block's first line, any `elif` and `else`, and its plain `done` or `fi`.

    A block that may be left early is not among them.
    """
    blocks: dict[int, list[int]] = {}
    unclosed: list[list[int]] = []
    last_jump = -1
    for at, line in enumerate(lines):
        if _OPENS.match(line.text):
            unclosed.append([at])
        elif unclosed and _OTHER_BRANCH.search(line.text):
            unclosed[-1].append(at)
        last_jump = at if _JUMP.search(line.text) else last_jump
        if unclosed and _CLOSES.search(line.text):
            marks = unclosed.pop()
            if marks[0] > last_jump and line.text in ("done", "fi"):
                blocks[marks[0]] = [*marks, at]
    return blocks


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
        self._values = dict.fromkeys("123456789", "") if positional else {}  # as in a shell, the last may be left out
        self._reasons: dict[str, str] = {}
        self._depth = 0

    @property
    def is_sure_to_run(self) -> bool:
        """Whether the next line is outside every block that was left to a shell."""
        return not self._depth

    def declare(self, line: str) -> None:
        """A variable that only one branch sets is empty in the others."""
        if (found := _ASSIGNMENT.fullmatch(line)) and found[1] not in self._reasons:
            self._values.setdefault(found[1], "")

    def loop(self, line: str) -> tuple[str, list[str]] | None:
        """The variable and its values, if the line starts a loop over plain words."""
        if not (found := _LOOP.fullmatch(line)):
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
