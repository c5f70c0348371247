"""What gpu.py needs to know of a problem."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class Problem:
    op: Any
    arguments: tuple[Any, ...]
    out: Any
    expected: Callable[[], Any]  # in f32
    peers: dict[str, Callable[[], Any]]  # the speed is relative to the fastest of these
    flop: int = 0
    others: dict[str, Callable[[], Any]] | None = None  # only reported
    schedules: dict[str, str] = field(default_factory=dict)  # of ours, reported beside the default
    tolerance: float = 3e-3  # beyond the result's rounding, as a share of its root mean square
    default: Callable[[], Any] | None = None  # gives our kernel, where that is not what `ck.compile(op)` gives


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    make: Callable[..., Problem]
    settings: tuple[Any, ...]

    def problem(self) -> Problem:
        torch.manual_seed(0)
        return self.make(*self.settings)


def normal(*shape: int, dtype: torch.dtype = torch.half) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def eager_and_compiled(function: Callable[..., Any], *arguments: Any) -> dict[str, Callable[[], Any]]:
    torch.compiler.reset()  # or it would stop compiling a function after a few shapes
    compiled = torch.compile(function, dynamic=False)
    return {"torch eager": lambda: function(*arguments), "torch.compile": lambda: compiled(*arguments)}
