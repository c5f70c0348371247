"""A key for an op that stays the same from release to release: it says what the user asked for, not how we state it.

The key is made of the op's class name and the values of its fields. So that classes can grow, a field's name counts
only if it has a default, and a field that is at its default does not count at all.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import json
from typing import Any

from ck_mlir.dtypes import DType
from ck_mlir.ops.base import Op
from ck_mlir.tracing import Function


def key_of(op: Op) -> str:
    return digest(json.dumps([type(op).__name__, _plain(op)]))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _plain(value: Any) -> Any:
    if isinstance(value, DType | enum.Enum):
        return value.name
    if isinstance(value, Function):
        return _of_function(value)
    if dataclasses.is_dataclass(value):
        fields = [(x, getattr(value, x.name)) for x in dataclasses.fields(value) if x.compare]
        required = [_plain(item) for x, item in fields if x.default is dataclasses.MISSING]
        optional = {x.name: _plain(item) for x, item in fields if x.default not in (dataclasses.MISSING, item)}
        return [required, sorted(optional.items())]
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return value if isinstance(value, str | float | None) else int(value)


def _of_function(function: Function) -> list[str]:
    """A digest of each result's expression, whatever the order in which its steps were traced."""
    digests: list[str] = []
    for position, step in enumerate(function.steps):
        # The arguments are the first steps, and only their positions tell them apart.
        inputs = position if step.operation == "argument" else [digests[i] for i in step.operands]
        digests.append(digest(json.dumps([step.operation, inputs, _plain((step.dtype, step.detail, step.shape))])))
    return [digests[i] for i in function.results]
