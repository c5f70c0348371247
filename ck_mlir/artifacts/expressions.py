"""The manifest's integer expressions. They are written in Python's syntax, and are read without being run."""

from __future__ import annotations

import ast
import keyword
import operator
import re
from collections.abc import Callable, Collection

from ck_mlir import symbolic
from ck_mlir.symbolic import Index

LONGEST = 20_000  # characters
_OPERATORS: dict[type[ast.operator], Callable[[Index, Index], Index]] = {
    ast.Add: operator.add,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.BitXor: operator.xor,
}
_FUNCTIONS = {"min": symbolic.minimum, "max": symbolic.maximum}
_NAME = re.compile(r"\b[A-Za-z_]\w*\b(?!\()", re.ASCII)  # of a size, and not of a function
_MOST_TERMS = 1000  # multiplying sums out could otherwise take for ever


def plain_names(names: Collection[str]) -> dict[str, str]:
    """What to call each size. A name that means something else in an expression, such as `True`, gets underscores."""
    renamed: dict[str, str] = {}
    for name in names:
        plain = name
        while keyword.iskeyword(plain) or plain in _FUNCTIONS or (plain != name and plain in names):
            plain += "_"
        renamed[name] = plain
    return renamed


def write(value: Index, names: dict[str, str]) -> int | str:
    if value.is_constant:
        return int(value)
    return _NAME.sub(lambda found: names.get(found[0], found[0]), value.text)


def read(text: int | str, names: Collection[str]) -> Index:
    """Raises ValueError or SyntaxError unless it is an expression of these names."""

    def evaluate(node: ast.expr) -> Index:
        match node:
            case ast.Constant(value=int(value)):
                return symbolic.index(value)
            case ast.Name(id=name) if name[1:] in names:
                return symbolic.index(name[1:])
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return evaluate(operand) * -1
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                x, y = evaluate(left), evaluate(right)
                if len(x.terms) * len(y.terms) <= _MOST_TERMS:
                    return _OPERATORS[type(op)](x, y)
            case ast.Call(func=ast.Name(id=name), args=[left, right], keywords=[]) if name in _FUNCTIONS:
                return _FUNCTIONS[name](evaluate(left), evaluate(right))
        raise ValueError(f"{text!r:.80} is not an integer expression of the sizes")

    if len(str(text)) > LONGEST:
        raise ValueError(f"an expression has {len(str(text))} characters; the limit is {LONGEST}")
    try:
        # The prefix keeps Python from taking a name for one of its keywords.
        return evaluate(ast.parse(_NAME.sub(r"_\g<0>", str(text)), mode="eval").body)
    except (RecursionError, MemoryError):
        raise ValueError("an expression is nested too deeply") from None
