"""Limits on MLIR text. MLIR's parser and printer recurse, and would overflow the stack or expand aliases for ever."""

from __future__ import annotations

import collections
import functools
import re

import numpy as np

from ck_mlir.errors import CompileError

MAX_BYTES = 4 * 2**20  # with every alias written out
MAX_DEPTH = 100  # of brackets and aliases, and of the operators in one affine expression or shape
MAX_ALIASES = 10_000

STRING_OR_COMMENT = r'"(?:[^"\\\n]|\\.)*+"?|//[^\n\r]*+'
_ALIAS = re.compile(rb"[#!][\w$.-]++")
# Where an alias is defined, or where an op ends the definitions before it.
_PART = re.compile(rb"([#!][\w$.-]++)\s*+=|(?<![\w$.#!-])(?:builtin\.module|module|func\.func|util\.func)\b")


def check(text: str) -> None:
    if len(text) > MAX_BYTES:
        raise _too_long(len(text))
    try:
        code = re.sub(STRING_OR_COMMENT.encode(), b" ", text.encode())
    except UnicodeEncodeError as error:
        raise CompileError(f"the MLIR has a character at {error.start} that is not UTF-8. Remove it.") from None
    for pair in (b"->", b">=", b"<="):
        code = code.replace(pair, b"==")
    depths = functools.reduce(np.add, (_depths(code, *pair) for pair in (b"()", b"[]", b"{}", b"<>")))
    _check_depth(max(np.max(depths, initial=0), _longest_expression(code)))
    _check_aliases(code, depths)


def _depths(code: bytes, opening: int, closing: int) -> np.ndarray:
    """How many such brackets are open at each byte. One that closes nothing does not count."""
    characters = np.frombuffer(code, np.uint8)
    balance = np.cumsum((characters == opening).astype(np.int8) - (characters == closing), dtype=np.int32)
    return balance - np.minimum.accumulate(np.minimum(balance, 0))


def _longest_expression(code: bytes) -> int:
    """The most operators between two separators. The x of a shape is one, as MLIR reads those in quadratic time."""
    operators = code.replace(b"mod", b"+").replace(b"div", b"+")
    marks = operators.translate(
        bytes.maketrans(b"-*x[]{}<>=:", b"+++,,,,,,,,"), bytes(set(range(256)) - set(b"+-*x,[]{}<>=:"))
    )
    separators = np.flatnonzero(np.frombuffer(b"," + marks + b",", np.uint8) == ord(","))
    return int(np.diff(separators).max()) - 1


def _check_aliases(code: bytes, depths: np.ndarray) -> None:
    starts: list[tuple[int, bytes]] = [(0, b"")]
    for number, match in enumerate(_PART.finditer(code)):
        if number >= MAX_ALIASES:
            raise CompileError(f"the MLIR defines more than {MAX_ALIASES} aliases and functions. Split it.")
        if not depths[match.start()]:
            starts.append((match.end(), match[1] or b""))
    known: dict[bytes, tuple[int, int]] = {}  # the size and the depth of each alias, written out
    for (start, name), (stop, _) in zip(starts, [*starts[1:], (len(code), b"")], strict=True):
        uses = collections.Counter(_ALIAS.findall(code, start, stop))
        inner = [(count, *known[alias]) for alias, count in uses.items() if alias in known]
        size = stop - start + sum(count * size for count, size, _ in inner)
        depth = int(depths[start:stop].max(initial=0)) + max((depth for *_, depth in inner), default=0)
        known[name] = size, depth
        _check_depth(depth)
        if size > MAX_BYTES:
            raise _too_long(size)


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise CompileError(
            f"the MLIR nests brackets, aliases or operators {depth} deep; the limit is {MAX_DEPTH}. Flatten it."
        )


def _too_long(size: int) -> CompileError:
    return CompileError(
        f"the MLIR has {size} bytes, with its aliases written out; the limit is {MAX_BYTES}. "
        "Pass large constants as arguments, or split the function."
    )
