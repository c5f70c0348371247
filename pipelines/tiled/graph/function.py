"""A whole function, as the stores that make its outputs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from ck_mlir.pipelines.tiled.graph.nodes import Coordinates, Loops, Node, Reduce, Reduction, substituted
from ck_mlir.signature import Extent, Signature, TensorType
from ck_mlir.symbolic import Index, Mask, index

T = TypeVar("T")


class Unsupported(Exception):
    """The IR is outside the form that `tiled`, or one of its families, accepts. The message says how."""


@dataclass(frozen=True)
class Store:
    """At each point of the loops where the mask holds, `value` replaces an element or, if atomic, is added to it."""

    tensor: str
    loops: Loops
    coordinates: Coordinates
    offset: Index
    mask: Mask
    value: Node
    atomic: bool = False

    def over(self, loops: Loops, values: Mapping[str, Index]) -> Store:
        """The same store over other loops, of which `values` gives the present ones."""
        return replace(
            self,
            loops=loops,
            coordinates=tuple(x.substitute(values).recombined() for x in self.coordinates),
            offset=self.offset.substitute(values).recombined(),
            mask=self.mask.substitute(values),
            value=substituted(self.value, values),
        )


@dataclass(frozen=True)
class Graph:
    """No expression loads from an output. Stores to the same output may overlap, and then the later one must win."""

    signature: Signature
    stores: tuple[Store, ...]
    sizes: Mapping[str, Index] = field(default_factory=dict)  # run-time sizes, in a form that shows what is known

    def derived(self, work: Callable[..., T], *settings: Hashable) -> T:
        """`work(self, *settings)`, which is done once. A graph with run-time sizes is planned at dozens of them."""
        if (work, settings) not in self._derived:
            self._derived[work, settings] = work(self, *settings)
        return self._derived[work, settings]

    @cached_property
    def _derived(self) -> dict[Hashable, Any]:
        return {}

    @cached_property
    def nodes(self) -> list[Node]:
        """Each node that an output depends on, after its operands. A `Reduce` follows its term and its start."""
        order: list[Node] = []
        seen: set[Node] = set()
        stack = [(store.value, False) for store in reversed(self.stores)]
        while stack:
            node, expanded = stack.pop()
            if expanded:
                order.append(node)
            elif node not in seen:
                seen.add(node)
                parts = (node.reduction.term, node.reduction.start) if isinstance(node, Reduce) else node.operands
                stack += [(node, True), *((part, False) for part in reversed(parts))]
        return order

    @cached_property
    def reductions(self) -> list[Reduction]:
        """Each one after those that it uses."""
        return list(dict.fromkeys(node.reduction for node in self.nodes if isinstance(node, Reduce)))

    def shape_of(self, tensor: str) -> Coordinates:
        return self._known(self._type_of(tensor).shape)

    def strides_of(self, tensor: str) -> Coordinates:
        return self._known(self._type_of(tensor).strides)

    def _type_of(self, tensor: str) -> TensorType:
        return next(p.tensor for p in self.signature.tensors if p.name == tensor)

    def _known(self, extents: Sequence[Extent]) -> Coordinates:
        return tuple(self.sizes.get(x, index(x)) if isinstance(x, str) else index(x) for x in extents)

    @property
    def only_store(self) -> Store | None:
        """The store, if the function writes one output of fixed size in one piece, and does not add to it."""
        if self.signature.symbols or self.signature.grouped or len(self.stores) != 1:
            return None
        (store,) = self.stores
        return None if store.atomic or not store.mask.is_always else store
