"""Which arguments of a formula its kernel takes, and which are compiled in."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import numpy as np

from ck_mlir.dlpack import TensorView
from ck_mlir.errors import OperandError
from ck_mlir.signature import TensorType
from ck_mlir.tracing import Traced

Slot = int | str  # an argument's position, or its keyword
Constants = Mapping[Slot, Any]

_NUMBERS = (int, float, np.generic, list)  # numpy reads a list as a tensor
_TRUTHS = (bool, np.bool_, np.flexible)
_TAKEN = re.compile(r"(out|arg|size|workspace)\d*|.*_(stride\d+|offset)")  # the names of a kernel's other arguments


def split_call(
    function: Callable[..., Any], arguments: Sequence[Any], options: Mapping[str, Any]
) -> tuple[tuple[Any, ...], tuple[Slot, ...], Constants]:
    """The operands, where they go, and the constants. Operands are the tensors, and the numbers given by position."""
    operands: dict[Slot, Any] = {}
    constants: dict[Slot, Any] = {}
    for position, value in enumerate(arguments):
        (operands if _is_operand(type(value), True) else constants)[position] = value
    named = []
    for name, value in options.items():
        if _is_operand(type(value), False):
            named.append(name)
        else:
            constants[name] = value
    if len(named) > 1:  # a kernel takes them in the function's order, whatever the call's
        order = _variables(getattr(function, "__code__", None))
        named.sort(key=lambda name: order.get(name, len(order)))
    for name in named:
        operands[name] = options[name]
    return tuple(operands.values()), tuple(operands), constants


def _takes(kind: type, is_positional: bool) -> bool:
    if hasattr(kind, "__dlpack__") or issubclass(kind, TensorType | TensorView | Traced):
        return True
    return is_positional and issubclass(kind, _NUMBERS) and not issubclass(kind, _TRUTHS)


_is_operand: Callable[[type, bool], bool] = functools.lru_cache(256)(_takes)


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    signature = _signature(function)
    return signature.parameters if signature else {}


@functools.lru_cache(256)
def _variables(code: CodeType | None) -> dict[str, int]:
    return {name: position for position, name in enumerate(code.co_varnames if code else ())}


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:  # some that are written in C have none
        return None


@dataclass(frozen=True, eq=False)
class Call:
    """A call that lacks only its operands."""

    function: Callable[..., Any]
    slots: tuple[Slot, ...]
    constants: Constants

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "the function")

    def __call__(self, operands: Sequence[Any]) -> Any:
        given = {**dict(zip(self.slots, operands, strict=True)), **self.constants}
        arguments = [given[position] for position in range(sum(isinstance(slot, int) for slot in given))]
        options = {slot: value for slot, value in given.items() if isinstance(slot, str)}
        if signature := _signature(self.function):
            try:
                signature.bind(*arguments, **options)
            except TypeError as error:
                raise OperandError(f"{self.name}: {error}. It takes {', '.join(signature.parameters)}.") from None
        return self.function(*arguments, **options)

    def options(self) -> dict[Slot, Any]:
        """The constants by keyword, with the function's defaults for those that were left out."""
        return {name: p.default for name, p in _parameters(self.function).items()} | dict(self.constants)

    def operand_names(self) -> list[str]:
        """The function's own, where a kernel can use them."""
        by_position = [name for name, p in _parameters(self.function).items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names = [dict(enumerate(by_position)).get(x, "") if isinstance(x, int) else x for x in self.slots]
        return [
            name if re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) and not _TAKEN.fullmatch(name) else f"arg{i}"
            for i, name in enumerate(name if names.count(name) == 1 else "" for name in names)
        ]
