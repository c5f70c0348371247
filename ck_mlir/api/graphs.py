"""What our calls do inside a function that `torch.compile` is tracing. Outside one, torch is never loaded."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])

# While this is set, an eager call hands its op's `like`, its arguments and its options to it, and does no more.
interceptor: ContextVar[Callable[..., Any] | None] = ContextVar("interceptor", default=None)

_modules = sys.modules


class Whole:
    """A call that torch keeps as it is. It would take a function's closure apart."""

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        self.function, self.name = function, name or function.__name__


def is_traced() -> bool:
    return "torch._dynamo" in _modules and _modules["torch"].compiler.is_dynamo_compiling()


def record(call: Whole, arguments: Sequence[Any], options: Mapping[str, Any], formula: Any = None) -> Any:
    """Put the call into the graph. `formula` is the function that it fuses."""
    from ck_mlir.torch import calls

    return calls.record(call, arguments, options, formula)


def in_graphs(function: _Function) -> _Function:
    """An eager call that becomes one node of a graph."""
    whole = Whole(function)

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        return record(whole, arguments, options) if is_traced() else function(*arguments, **options)

    return cast("_Function", call)
