"""Cheap keys for a call's arguments. Two calls with equal keys take the same kernel, and pass the same checks.

Whatever cannot be vouched for is `Opaque`, and its call is worked out afresh each time.
"""

from __future__ import annotations

import builtins
import dis
import functools
import inspect
import math
from collections.abc import Hashable
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from ck_mlir import dlpack, dtypes, epilogue, tracing
from ck_mlir.ops.gemm import RowReduction
from ck_mlir.ops.operands import Composite, Elementwise

T = TypeVar("T")

_DEEPEST = 8  # functions that call functions
_NAMING = (*dis.hasname, *dis.hasfree)
_PLAIN_SCALARS = frozenset({float, int, bool, type(None)})
_PURE = {
    id(function): function
    for function in (
        *(abs, round, min, max, sum, float, int, bool, len, range, slice, tuple, list, zip, enumerate, reversed),
        *(
            isinstance,
            np.zeros,
            np.ones,
            np.full,
            np.finfo,
            np.iinfo,
            *(x.numpy.type for x in dtypes.IN_TENSORS),
        ),
        *tracing.IMPLEMENTED,
        *(x for x in vars(epilogue).values() if isinstance(x, FunctionType) and x.__module__ == epilogue.__name__),
        *filter(callable, vars(math).values()),
    )
}
_PLAIN_LOOKUPS = tuple(x.__getattribute__ for x in (object, ModuleType, SimpleNamespace))
_FIXED_ATTRIBUTES = tracing.ATTRIBUTES | {"append", "eps", "tiny"}  # of a function's own values


class Opaque(Exception):
    """A value has no key."""


class Memo(dict[Hashable, T]):
    """What was worked out for earlier calls, by their keys. It starts afresh when full, so a hit costs one look-up."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity

    def remember(self, key: Hashable, value: T) -> T:
        if len(self) >= self._capacity:
            self.clear()
        self[key] = value
        return value


def of_argument(value: Any) -> Hashable:
    """A tensor's layout, or a scalar's type: the values of both are left to run time."""
    kind: type = type(value)
    if library := dlpack.library_of(kind):
        try:
            return kind, library.layout(value)
        except RuntimeError:  # it has no strided memory
            raise Opaque from None
    if kind in _PLAIN_SCALARS or isinstance(value, np.generic):
        return kind
    if kind is np.ndarray:
        return value.dtype, value.shape, value.strides
    if kind is tuple:
        return tuple(map(of_argument, value))
    if kind is Elementwise:
        return kind, _of_constant(value.function, 0), of_argument(value.arguments), value.dtype
    if isinstance(value, Composite):
        return kind, value.settings, of_argument(value.arguments)
    raise Opaque


def of_option(value: Any) -> Hashable:
    """Of a keyword argument, whose value is compiled in."""
    if value is None or isinstance(value, str) or type(value) is int:
        return value
    if type(value) in _PLAIN_SCALARS:
        return _of_constant(value, 0)
    if isinstance(value, list | tuple):
        return tuple(map(of_option, value))
    if isinstance(value, RowReduction):
        return RowReduction, value.kind, of_option(value.function)
    if isinstance(value, np.dtype) or type(value).__name__ == "dtype" or _is_numpy_type(value):
        return value.__class__.__module__, value
    return _of_constant(value, 0)


def _is_numpy_type(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, np.generic)


def _of_constant(value: Any, depth: int) -> Hashable:
    """Of something that a traced function may read, and cannot change."""
    kind: type = type(value)
    if kind in _PLAIN_SCALARS or kind is str:
        return kind, repr(value)  # which tells 1 from 1.0, and 0.0 from -0.0
    if id(value) in _PURE:
        return id(value)
    if kind is FunctionType and depth < _DEEPEST:
        return _of_function(value, depth + 1)
    if kind is functools.partial:
        return kind, _of_constant((value.func, value.args, *value.keywords.items()), depth + 1)
    if isinstance(value, np.dtype):
        return np.dtype, value
    if kind is tuple:
        return tuple(_of_constant(x, depth) for x in value)
    if isinstance(value, np.number | np.bool_):
        return kind, value.tobytes()
    raise Opaque


def _of_function(function: FunctionType, depth: int) -> Hashable:
    """Its code, and the present value of everything outside it that the code reads."""
    if function.__globals__.get("__name__") == "ck_mlir.api.formulas" and (
        formula := vars(function).get("__wrapped__")
    ):
        return _of_constant(formula, depth) if hasattr(function, "like") else function  # fused, or one of our own
    code, reads = function.__code__, _reads(function.__code__)
    if reads is None:
        raise Opaque
    defaults = function.__defaults__
    if function.__kwdefaults__:
        defaults = defaults, *function.__kwdefaults__.items()
    key = [code, _of_constant(defaults, depth)]
    for name, *attributes in reads:
        try:
            if name in code.co_freevars and function.__closure__:
                value = function.__closure__[code.co_freevars.index(name)].cell_contents
            else:
                value = (function.__globals__ if name in function.__globals__ else vars(builtins))[name]
            for attribute in attributes:
                value = _stored(value, attribute)
        except (KeyError, ValueError):  # it is not bound yet
            raise Opaque from None
        key.append(_of_constant(value, depth))
    return tuple(key)


def _stored(owner: Any, name: str) -> Any:
    """An attribute that is simply looked up in its owner's dictionary. Any other may be computed."""
    kind = type(owner)
    is_plain = kind.__getattribute__ in _PLAIN_LOOKUPS and kind.__dictoffset__ != 0
    if not is_plain or any(inspect.isdatadescriptor(vars(base).get(name)) for base in kind.__mro__):
        raise Opaque
    return vars(owner)[name]


@functools.lru_cache(1024)
def _reads(code: CodeType, own: frozenset[str] = frozenset()) -> list[list[str]] | None:
    """The outer names that the code loads, each with its chain of attributes. None if it names anything else.

    `own` are the variables that a function shares with the lambdas and comprehensions inside it.
    """
    own = own.intersection(code.co_freevars).union(code.co_cellvars)
    chains: list[list[str]] = []
    for inner in (x for x in code.co_consts if isinstance(x, CodeType)):
        if (found := _reads(inner, own)) is None:
            return None
        chains += found
    in_chain = False
    for instruction in dis.get_instructions(code):
        name, is_attribute = instruction.argval, instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
        is_own = instruction.opcode in dis.hasfree and (name in own or instruction.opname == "LOAD_CLOSURE")
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and not is_own:
            chains.append([name])
            in_chain = True
        elif is_attribute and in_chain and not instruction.is_jump_target:
            chains[-1].append(name)
        elif is_own or (is_attribute and name in _FIXED_ATTRIBUTES) or instruction.opcode not in _NAMING:
            in_chain = False
        else:
            return None
    return chains
