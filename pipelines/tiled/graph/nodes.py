"""One element of a tensor, as a function of its coordinates.

The reader folds each chain of linalg and tensor ops into these nodes. A `Load` is CK's tensor descriptor: an offset
and a mask. Equal expressions are the same object, so `is` compares them, and what is used twice is computed once.
"""

from __future__ import annotations

import weakref
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from iree.compiler import ir

from ck_mlir.mlir import Type
from ck_mlir.symbolic import ALWAYS, Index, Lookup, Mask

Coordinates = tuple[Index, ...]
Loops = Mapping[str, Index]  # each variable runs from 0 up to its extent


class _Interned(type):
    """Making a node that exists already gives that one."""

    _nodes: ClassVar[weakref.WeakValueDictionary[Hashable, Any]] = weakref.WeakValueDictionary()

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        node = super().__call__(*arguments, **keywords)
        key = (cls, *map(_identity, vars(node).values()))
        object.__setattr__(node, "variables", node._own_variables().union(*(x.variables for x in node.operands)))
        return cls._nodes.setdefault(key, node)


def _identity(part: Any) -> Hashable:
    if isinstance(part, Index):
        return part.text, part.ranges  # two problems may give one name different bounds
    if isinstance(part, Mask):
        return frozenset(map(_identity, part.tests))
    if isinstance(part, tuple):
        return tuple(map(_identity, part))
    if isinstance(part, dict):
        return frozenset(map(_identity, part.items()))
    return repr(part) if isinstance(part, float) else part  # NaN is itself, and -0.0 is not 0.0


@dataclass(frozen=True, eq=False)
class Node(metaclass=_Interned):
    type: Type
    operands: tuple[Node, ...] = field(default=(), kw_only=True, repr=False)
    variables: frozenset[str] = field(init=False, repr=False)  # the loops and run-time sizes that it depends on

    def _own_variables(self) -> frozenset[str]:
        return frozenset()

    @property
    def lookups(self) -> tuple[Lookup, ...]:
        """Those of its own positions and masks, and not its operands'."""
        parts = (x for x in vars(self).values() if isinstance(x, Index | Mask))
        return tuple(dict.fromkeys(lookup for part in parts for lookup in part.lookups))


@dataclass(frozen=True, eq=False)
class Load(Node):
    """An element of a tensor, or zero where the mask fails."""

    tensor: str
    coordinates: Coordinates
    offset: Index
    mask: Mask = ALWAYS

    def _own_variables(self) -> frozenset[str]:
        return self.mask.variables.union(self.offset.variables, *(x.variables for x in self.coordinates))


@dataclass(frozen=True, eq=False)
class Scalar(Node):
    name: str


@dataclass(frozen=True, eq=False)
class Constant(Node):
    value: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "value", (float if isinstance(self.type, ir.FloatType) else int)(self.value))

    @property
    def is_zero(self) -> bool:
        """Whether all its bits are."""
        return repr(self.value) in ("0", "0.0")


@dataclass(frozen=True, eq=False)
class Position(Node):
    """An index, used as a number."""

    index: Index

    def _own_variables(self) -> frozenset[str]:
        return self.index.variables


@dataclass(frozen=True, eq=False)
class Test(Node):
    """A mask, used as a truth value."""

    mask: Mask

    def _own_variables(self) -> frozenset[str]:
        return self.mask.variables


@dataclass(frozen=True, eq=False)
class Apply(Node):
    """An element-wise op of the arith or math dialect."""

    name: str
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Reduction:
    """A tensor over the loops `kept`: `start`, combined with `term` at every point of the loops `over`.

    `start` and `term` name no loops but these. Other reductions and stores may use the same names for theirs.
    """

    combiner: str  # a key of `COMBINERS`
    kept: Loops
    over: Loops
    term: Node
    start: Node
    # If the op itself multiplies two of its operands and sums, those two, before it extends them.
    factors: tuple[Node, ...] = ()

    @property
    def follows_a_gate(self) -> bool:
        """Whether its factors mix two products and no other reduction, as in an MLP."""
        uses = reduces(*self.factors)
        return len(uses) == 2 and all(use.reduction.is_contraction for use in uses)

    @property
    def is_contraction(self) -> bool:
        return bool(self.factors)


@dataclass(frozen=True, eq=False)
class Reduce(Node):
    """An element of a reduction. Where the mask fails, `at` may be out of range and the value is not used."""

    reduction: Reduction = field(repr=False)
    at: Mapping[str, Index]  # for each kept loop
    mask: Mask = ALWAYS

    def _own_variables(self) -> frozenset[str]:
        return self.mask.variables.union(*(x.variables for x in self.at.values()))


@dataclass(frozen=True, eq=False)
class Supplied(Node):
    """A value that the kernel computes in its own way, such as an accumulator. Matchers put it for a `Reduce`."""

    name: str
    axes: frozenset[str] = frozenset()  # of the kernel's tile, along which it varies; no substitution reaches these

    def _own_variables(self) -> frozenset[str]:
        return self.axes


def walk(roots: Iterable[Node], stop: Container[Node] = ()) -> Iterator[Node]:
    """Each node once, operands first. A `Reduce` is a leaf, and so are the nodes in `stop`."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            operands = () if node in stop else node.operands
            stack += [(node, True), *((operand, False) for operand in reversed(operands))]


def loads(*roots: Node) -> list[Load]:
    return [node for node in walk(roots) if isinstance(node, Load)]


def reduces(*roots: Node) -> list[Reduce]:
    return [node for node in walk(roots) if isinstance(node, Reduce)]


def rewrite(roots: Iterable[Node], values: Mapping[str, Index], guards: Mapping[str, Mask]) -> dict[Node, Node]:
    """Substitute `values`, and guard each `Load` and `Reduce` against the variables that its place depends on."""

    def moved(x: Index) -> Index:
        return x.substitute(values).recombined()

    def guarded(mask: Mask, *place: Index) -> Mask:
        mask = mask.substitute(values)
        for name in sorted(guards.keys() & {name for x in place for name in x.variables}):
            mask &= guards[name]
        return mask

    new: dict[Node, Node] = {}
    for node in walk(roots):
        if isinstance(node, Load):
            offset = moved(node.offset)
            coordinates = tuple(map(moved, node.coordinates)) if values else node.coordinates
            new[node] = replace(node, coordinates=coordinates, offset=offset, mask=guarded(node.mask, offset))
        elif isinstance(node, Reduce):
            at = {name: moved(x) for name, x in node.at.items()}
            new[node] = replace(node, at=at, mask=guarded(node.mask, *at.values()))
        elif isinstance(node, Position):
            new[node] = replace(node, index=moved(node.index))
        elif isinstance(node, Test):
            new[node] = replace(node, mask=node.mask.substitute(values))
        else:
            new[node] = _with_operands(node, new)
    return new


def substituted(root: Node, values: Mapping[str, Index]) -> Node:
    return rewrite([root], values, {})[root]


def replaced(root: Node, others: Mapping[Any, Node]) -> Node:
    """The expression with other nodes in place of some."""
    new: dict[Node, Node] = {}
    for node in walk([root], stop=others):
        new[node] = others.get(node) or _with_operands(node, new)
    return new[root]


def _with_operands(node: Node, new: Mapping[Node, Node]) -> Node:
    operands = tuple(new[x] for x in node.operands)
    return node if operands == node.operands else replace(node, operands=operands)
