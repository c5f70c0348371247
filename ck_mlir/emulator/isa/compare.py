"""Vector comparisons. Each has a `v_cmpx` twin that also writes EXEC."""

import operator
from collections.abc import Callable

import numpy as np

from ck_mlir.emulator.isa.numerics import Array
from ck_mlir.emulator.isa.operands import bits_of
from ck_mlir.emulator.isa.valu import define

Relation = Callable[[Array, Array], Array]

_ORDER: dict[str, Relation] = {name: getattr(operator, name) for name in ("lt", "eq", "le", "gt", "ge")}
_NEVER: Relation = lambda a, b: np.zeros((1, 1), bool)  # noqa: E731


def _negated(relation: Relation) -> Relation:
    return lambda a, b: ~relation(a, b)


def _unordered(a: Array, b: Array) -> Array:
    return np.isnan(a) | np.isnan(b)


_INTEGER = _ORDER | {"ne": operator.ne, "f": _NEVER, "t": _negated(_NEVER)}
_ORDERED = _ORDER | {"lg": lambda a, b: (a < b) | (a > b)}
FLOAT_RELATIONS = {
    **_ORDERED,
    **{f"n{name}": _negated(relation) for name, relation in _ORDERED.items()},
    "u": _unordered,
    "o": _negated(_unordered),
    "f": _NEVER,
    "tru": _negated(_NEVER),
}


def _in_class(x: Array, classes: Array) -> Array:
    """The bits are signalling and quiet NaN, then -inf, -normal, -subnormal, -0 and their mirror images."""
    info, magnitude = np.finfo(x.dtype), np.abs(x)
    rank = (magnitude > 0).astype(int) + (magnitude >= info.smallest_normal) + np.isinf(x)
    quiet = (bits_of(x) >> info.nmant - 1 & 1).astype(int)
    bit = np.where(np.isnan(x), quiet, np.where(np.signbit(x), 5 - rank, 6 + rank))
    return classes >> bit & 1 == 1


def _define(name: str, sources: str, relation: Relation, over: str) -> None:
    define(f"cmp_{name}_T", f"{sources} -> mask", relation, over)
    define(f"cmpx_{name}_T", f"{sources} -> mask exec", lambda a, b: (relation(a, b),) * 2, over)


for _name, _relation in _INTEGER.items():
    _define(_name, "T T", _relation, "i16 u16 i32 u32 i64 u64")
for _name, _relation in FLOAT_RELATIONS.items():
    _define(_name, "T T", _relation, "f16 f32 f64")
_define("class", "T u32", _in_class, "f16 f32 f64")
