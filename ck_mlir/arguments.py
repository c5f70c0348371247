"""Checks of the plain arguments of public calls. Each returns the value in its plain Python type, or refuses it.

Python takes anything for true or false, so `accumulate="no"` would accumulate. Nothing here does.
"""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ck_mlir.errors import OperandError


def as_flag(value: Any, name: str) -> bool:
    """True or False. 1, 0 and numpy's bools count as those."""
    if not is_flag(value):
        refuse(value, name, "True or False")
    return bool(value)


def is_flag(value: Any) -> bool:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    return isinstance(value, int | np.integer | np.bool_) and value in (0, 1)


def is_real(value: Any) -> bool:
    """Whether it is a number, of Python's or numpy's, that is not complex."""
    return isinstance(value, int | float | np.generic) and not isinstance(value, np.complexfloating | np.flexible)


def as_integer(value: Any, name: str, least: int = 0, most: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least or (most is not None and number > most):
        refuse(value, name, f"an integer of at least {least}" if most is None else f"an integer from {least} to {most}")
    return number


def as_sizes(value: Any, name: str = "sizes") -> dict[str, int]:
    """Sizes by name. None stands for none."""
    if value is not None and not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        refuse(value, name, 'a mapping from names to sizes, such as {"m": 512}')
    return {key: as_integer(size, f"{name}[{key!r}]") for key, size in (value or {}).items()}


def as_path(value: Any, name: str) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in os.fsdecode(value):
        refuse(value, name, "a path")
    return Path(os.fsdecode(value))


def refuse(value: Any, name: str, wanted: str) -> NoReturn:
    shown = repr(value)
    shown = shown if len(shown) <= 60 and "\n" not in shown else f"a {type(value).__name__}"
    raise OperandError(f"{name} is {shown}; it must be {wanted}.")
