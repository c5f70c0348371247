"""As much C++ as it takes to read template arguments: aliases, constants, integers, sequences and tuples."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from ck_mlir.errors import ScheduleError

# Strings are matched so that // inside one starts no comment. Nothing needs its closing mark, so nothing backtracks.
_COMMENT = re.compile(r'(?P<string>"(?:\\.|[^"\\\n])*+"?)|//[^\n]*|/\*[\s\S]*?(?:\*/|\Z)')
_PLACEHOLDER = re.compile(r"\{\{\s*+([A-Za-z_]\w{1,99})\s*+\}\}")
# Stray | are skipped: copying from a web page's listing leaves one between lines.
_TOKEN = re.compile(r'#[ \t]*+define\b|#[^\n]*|"(?:\\.|[^"\\\n])*+"?|\w+|::|\n|[^\s|\\\ufeff]')
_INTEGER = re.compile(r"(0|[1-9][0-9]{0,17})[uUlL]{0,3}")
_DEEPEST = 4
_LONGEST_NAME = 100


class Token(NamedTuple):
    text: str
    line: int


@dataclass(frozen=True)
class Use:
    """A template with its arguments: integers, unqualified names, and tuples of those."""

    name: str
    arguments: list[Any]
    line: int


def without_comments(text: str) -> str:
    """Lines keep their numbers."""
    return _COMMENT.sub(lambda match: match["string"] or " " + "\n" * match[0].count("\n"), text)


def refuse_placeholders(text: str) -> None:
    if names := list(dict.fromkeys(_PLACEHOLDER.findall(text))):
        shown = ", ".join("{{" + name + "}}" for name in names[:40])
        raise ScheduleError(f"the instance is still a template. Fill in {shown}.")


def uses(text: str, templates: Container[str]) -> list[Use]:
    """Where these templates are given arguments, in text with no comments."""
    return list(_Reader(text).uses(templates))


def value(text: str) -> Any:
    """One argument, such as "ck::half_t" or "S<4, 64, 1>", or a tuple of several with commas between them."""
    refuse_placeholders(text)
    reader = _Reader(f"<{text}>")
    with suppress(ScheduleError):
        values = reader.arguments()
        if reader.is_done:
            return values[0] if len(values) == 1 else tuple(values)
    return text


class _Reader:
    def __init__(self, text: str) -> None:
        self._tokens, line = [], 1
        for word in _TOKEN.findall(text):
            if word == "\n":
                line += 1
            elif not word.startswith("#"):
                self._tokens.append(Token(word, line))
            elif word[1:].strip() == "define":
                self._tokens.append(Token("#define", line))
        self._end, self._position = Token("", line), 0
        self._aliases: dict[str, Any] = {"true": 1, "false": 0}
        self._unreadable: dict[str, str] = {}  # which only matters if the name is used

    @property
    def is_done(self) -> bool:
        return self._position >= len(self._tokens)

    def uses(self, templates: Container[str]) -> Iterator[Use]:
        while not self.is_done:
            token = self._take()
            if token.text in templates and self._peek().text == "<":
                yield Use(token.text, self.arguments(), token.line)
            elif token.text == "#define":
                self._define(self._take(), is_macro=True)
            elif token.text in ("using", "constexpr", "const"):
                name = self._peek()
                while self._peek().text.isidentifier() or self._peek().text == "::":
                    name = self._take()
                if self._accept("="):
                    self._define(name, is_macro=False)

    def arguments(self, depth: int = 0) -> list[Any]:
        self._expect("<")
        if self._accept(">"):
            return []
        values = [self._argument(depth)]
        while self._accept(","):
            values.append(self._argument(depth))
        self._expect(">", "a comma or >")
        return values

    def _argument(self, depth: int) -> Any:
        sign = -1 if self._accept("-") else 1
        if number := _INTEGER.fullmatch(self._peek().text):
            self._take()
            return sign * int(number[1])
        is_qualified = self._accept("::")
        name = self._name()
        while self._accept("::"):
            name, is_qualified = self._name(), True
        if sign < 0 or depth > _DEEPEST:
            raise self._refusal("an integer or a plain name")
        if self._peek().text == "<":
            inner = self.arguments(depth + 1)
            if name == "Tuple" or all(isinstance(x, int) for x in inner):
                return tuple(inner)
            return name  # a functor with arguments of its own
        if name == "make_default_loop_scheduler" and self._accept("("):
            self._expect(")")
            return "Default"
        if is_qualified:
            return name
        if name in self._unreadable:
            raise ScheduleError(f"{name} {self._unreadable[name]}. Write its value in the instance.")
        return self._aliases.get(name, name)

    def _define(self, name: Token, is_macro: bool) -> None:
        """Note the value, and go back to its start, as it may be an instance."""
        start = self._position
        try:
            found = self._argument(depth=1)
            if not (self._peek().line > name.line if is_macro else self._peek().text == ";"):
                raise self._refusal("the end of the definition")
        except ScheduleError:
            self._unreadable[name.text] = f"is defined on line {name.line} as something that has no plain value"
        else:
            if isinstance(found, tuple) and any(isinstance(x, tuple) for x in found):
                self._unreadable[name.text] = f"is a nested tuple, on line {name.line}"
            elif self._aliases.setdefault(name.text, found) != found:  # as in the branches of an #if
                self._unreadable[name.text] = f"gets a second value on line {name.line}"
        self._position = start

    def _name(self) -> str:
        if not self._peek().text.isidentifier() or len(self._peek().text) > _LONGEST_NAME:
            raise self._refusal("an integer or a name")
        return self._take().text

    def _peek(self) -> Token:
        return self._end if self.is_done else self._tokens[self._position]

    def _take(self) -> Token:
        token = self._peek()
        self._position += 1
        return token

    def _accept(self, text: str) -> bool:
        if found := self._peek().text == text:
            self._position += 1
        return found

    def _expect(self, text: str, wanted: str = "") -> None:
        if not self._accept(text):
            raise self._refusal(wanted or text)

    def _refusal(self, wanted: str) -> ScheduleError:
        token = self._peek()
        if self.is_done:
            return ScheduleError(f"the text ends on line {token.line}, inside the instance. Paste it up to its last >.")
        return ScheduleError(
            f"line {token.line}: expected {wanted}, not {token.text[:40]!r}. "
            "Arguments are integers, names and sequences; write out any arithmetic."
        )
