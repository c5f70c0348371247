"""The plainest of a shell's conditions: `[ ... ]` on words, joined by && and ||."""

from __future__ import annotations

import re

_TEST = re.compile(r'\[((?: (?:"[\w.,:=+/ -]*"|[\w.,:=+/!-]+))*) \]')
_WORD = re.compile(r'"([^"]*)"|(\S+)')
_MOST_WORDS = 64


class Undecided(Exception):
    """Only a shell can tell."""


def holds(condition: str) -> bool:
    first, *rest = re.split(r" (&&|\|\|) ", condition)
    result = _bracketed(first)
    for operator, test in zip(rest[::2], map(_bracketed, rest[1::2]), strict=True):
        result = result and test if operator == "&&" else result or test
    return result


def _bracketed(text: str) -> bool:
    if not (found := _TEST.fullmatch(text)) or text.count(" ") > _MOST_WORDS:
        raise Undecided
    return _test([quoted or bare for quoted, bare in _WORD.findall(found[1])])


def _test(words: list[str]) -> bool:
    for operator, combine in (("-o", any), ("-a", all)):
        if operator in words[1:-1]:
            at = words.index(operator, 1)
            return combine([_test(words[:at]), _test(words[at + 1 :])])
    match words:
        case [] | [_]:
            return any(words)
        case [left, "=" | "==" | "!=" as operator, right]:
            return (left == right) == (operator != "!=")
        case ["!", *negated]:
            return not _test(negated)
        case ["-n" | "-z" as operator, word]:
            return bool(word) == (operator == "-n")
    raise Undecided
