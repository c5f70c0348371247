"""From one of numpy's functions to what traces it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

_Implementation = TypeVar("_Implementation", bound=Callable[..., Any])

# For each of numpy's functions that can be traced, what does it.
IMPLEMENTED: dict[Any, Callable[..., Any]] = {}

# Those whose results may share memory with their first argument in numpy.
VIEWS = frozenset(
    (
        *(np.ndarray.__getitem__, np.ndarray.view, np.split, np.array_split, np.flip, np.broadcast_to),
        *(np.reshape, np.ravel, np.squeeze, np.expand_dims, np.lib.stride_tricks.sliding_window_view),
        *(np.transpose, np.matrix_transpose, np.swapaxes, np.moveaxis),
    )
)

REDUCTIONS = {np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min}


def implements(*functions: Any) -> Callable[[_Implementation], _Implementation]:
    def register(implementation: _Implementation) -> _Implementation:
        IMPLEMENTED.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def dispatch(function: Any, *arguments: Any, **options: Any) -> Any:
    name = f"{getattr(function, '__module__', None) or 'numpy'}.{function.__name__}"
    if function not in IMPLEMENTED:
        raise TypeError(f"{name} cannot be traced")
    try:
        return IMPLEMENTED[function](*arguments, **options)
    except TypeError:
        try:
            inspect.signature(IMPLEMENTED[function]).bind(*arguments, **options)
        except TypeError as misfit:  # whose own message would name a function of ours
            raise TypeError(f"{name} cannot be traced with these arguments ({misfit})") from None
        raise
