"""One element of a tensor, as a function of its coordinates.

The reader folds each chain of linalg and tensor ops into these nodes. A `Load` is CK's tensor
descriptor: an offset and a mask.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ck_mlir import mlir
from ck_mlir.dtypes import DType, f32
from ck_mlir.mlir import Type
from ck_mlir.symbolic import ALWAYS, Index, Mask


@dataclass(frozen=True, eq=False)
class Node:
    type: Type
    operands: tuple[Node, ...] = field(default=(), kw_only=True)


@dataclass(frozen=True, eq=False)
class Load(Node):
    """An element of a tensor, or zero where the mask fails."""

    tensor: str
    offset: Index
    mask: Mask = ALWAYS


@dataclass(frozen=True, eq=False)
class Scalar(Node):
    name: str


@dataclass(frozen=True, eq=False)
class Constant(Node):
    value: float

    @property
    def is_zero(self) -> bool:
        return repr(self.value) in ("0", "0.0")


@dataclass(frozen=True, eq=False)
class Position(Node):
    """An index, used as a number."""

    index: Index


@dataclass(frozen=True, eq=False)
class Test(Node):
    """A mask, used as a truth value."""

    mask: Mask


@dataclass(frozen=True, eq=False)
class Apply(Node):
    """An element-wise op of the arith or math dialect."""

    name: str
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Sum(Node):
    """The result of the contraction or of a row reduction, which the kernel supplies."""


def walk(roots: Iterable[Node]) -> Iterator[Node]:
    """Each node once, operands first."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((operand, False) for operand in reversed(node.operands))]


def loads(*roots: Node) -> list[Load]:
    return [node for node in walk(roots) if isinstance(node, Load)]


def rewrite(roots: Iterable[Node], values: Mapping[str, Index], guards: Mapping[str, Mask]) -> dict[Node, Node]:
    """Substitute `values`, and guard each load against the variables that its address depends on."""
    new: dict[Node, Node] = {}
    for node in walk(roots):
        if isinstance(node, Load):
            offset, mask = node.offset.substitute(values).recombined(), node.mask.substitute(values)
            for name in sorted(guards.keys() & offset.variables):
                mask &= guards[name]
            new[node] = replace(node, offset=offset, mask=mask)
        elif isinstance(node, Position):
            new[node] = replace(node, index=node.index.substitute(values).recombined())
        elif isinstance(node, Test):
            new[node] = replace(node, mask=node.mask.substitute(values))
        else:
            new[node] = replace(node, operands=tuple(new[x] for x in node.operands)) if node.operands else node
    return new


def choose(mask: Mask, inside: Node, outside: Node) -> Node:
    if mask.is_always:
        return inside
    if isinstance(inside, Load) and isinstance(outside, Constant) and outside.is_zero:
        return replace(inside, mask=inside.mask & mask)
    return Apply(inside.type, "arith.select", operands=(Test(mlir.integer(1), mask), inside, outside))


def widened(node: Node, dtype: DType) -> Node:
    """A float converted to a type that holds it exactly."""
    if mlir.dtype_of(node.type) is dtype:
        return node
    if mlir.dtype_of(node.type) is not f32:
        node = Apply(mlir.element(f32), "arith.extf", operands=(node,))
    name = "arith.extf" if dtype.size > f32.size else "arith.truncf"
    return node if dtype is f32 else Apply(mlir.element(dtype), name, operands=(node,))
