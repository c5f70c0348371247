"""Dividing a graph into regions, and the nodes that stay with torch.

Products take their epilogues first. The rest is joined into fused functions. A region runs where its last node stood,
so it may only hold back values that nothing before then needs.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping

import torch
from torch.fx import Graph, Node

from ck_mlir.errors import OperandError
from ck_mlir.torch.backend import attention, elementwise, epilogues, formulas, nodes
from ck_mlir.torch.backend.nodes import aten, base_of, is_item, is_view, value_of
from ck_mlir.torch.backend.products import ProductForm, gated, product_of
from ck_mlir.torch.backend.regions import Region

_MOST_NODES = 96
_MOST_TENSORS = 13  # of the 16 that a kernel may have; its workspaces take the rest


class Division:
    def __init__(
        self, graph: Graph, device: torch.device, apart: Collection[Node], refused: Mapping[Node, str]
    ) -> None:
        """The nodes in `apart` are not fused with others, and those in `refused` stay with torch for these reasons."""
        self.regions: list[Region] = []
        self.reasons = dict(refused)  # why a node cannot be ours
        self._device, self._apart = device, apart
        self._last: dict[Node, Node] = {}  # for each node of a product's region, the last one
        self._can_fuse = functools.cache(self._is_traceable)
        self._add_products([x for x in graph.nodes if x.op == "call_function"])
        self._add_formulas([x for x in graph.nodes if x.op == "call_function" and x not in self._last])

    def _is_possible(self, node: Node) -> bool:
        tensors = [x for source in (node, *node.all_input_nodes) for x in nodes.tensors_of(source)]
        numbers = [value_of(x) for x in node.all_input_nodes if not nodes.tensors_of(x)]
        sizes = [n for x in tensors if x.layout == torch.strided for n in (*x.shape, *x.stride(), x.storage_offset())]
        if any(x.layout != torch.strided or x.is_conj() or x.is_neg() for x in tensors):
            self.reasons.setdefault(node, "a tensor is not plain strided memory")
        elif None in map(nodes.hint, [*sizes, *numbers]):
            self.reasons.setdefault(node, "a size or a number depends on a tensor's elements")
        elif strangers := {str(x.device) for x in tensors} - {str(self._device)}:
            self.reasons.setdefault(node, f"a tensor is on {min(strangers)}, and the kernels are for {self._device}")
        elif any(0 in map(nodes.hint, x.shape) for x in tensors):
            self.reasons.setdefault(node, "a tensor is empty")
        return node not in self.reasons

    def _is_traceable(self, node: Node) -> bool:
        if node.op != "call_function" or not nodes.tensors_of(node):
            return False
        if is_item(node):
            return self._can_fuse(node.args[0])
        if self._is_possible(node) and (reason := formulas.obstacle(node)):
            self.reasons[node] = reason
        return node not in self.reasons

    def _add(self, region: Region) -> None:
        self.regions.append(region)
        self._last |= dict.fromkeys(region.nodes, region.nodes[-1])

    def _add_products(self, candidates: list[Node]) -> None:
        products: dict[Node, ProductForm] = {}
        for node in candidates:
            try:
                if node.target in attention.OPERATORS and self._is_possible(node):
                    self._add(attention.AttentionRegion(node))
                elif (product := product_of(node)) and self._is_possible(node):
                    products[node] = product
            except OperandError as error:
                self.reasons[node] = str(error).rstrip(".")

        def is_free(node: Node) -> bool:
            return (
                node not in self._last
                and node not in self._apart
                and (node.target in nodes.RESHAPES or self._can_fuse(node))
            )

        for node, product in products.items():
            if node not in self._last:
                twins = (x for x in self._twins(node) if x in products and x not in self._last)
                gates = (epilogues.grown(gated(product, products[x]), [node, x], is_free) for x in twins)
                can_grow = product.takes_epilogue and node not in self._apart
                region = next(filter(None, gates), None) or (
                    epilogues.grown(product, [node], is_free) if can_grow else None
                )
                self._add(region or epilogues.ProductRegion(product, [node], {node: None}))
        for i, own in enumerate(self.regions):
            if isinstance(own, epilogues.ProductRegion):
                self.regions[i] = epilogues.with_side_nodes(own, is_free)
                self._last |= dict.fromkeys(self.regions[i].nodes, own.nodes[-1])

    def _twins(self, node: Node) -> Iterator[Node]:
        """The later products of the same A, by a B of the same form."""
        if node.target is aten.mm.default and node not in self._apart:
            a, b = node.args
            for other in sorted(x for x in nodes.readers(base_of(a)) if x.target is aten.mm.default and x > node):
                if _are_same(other.args[0], a) and nodes.shape_of(other.args[1]) == nodes.shape_of(b):
                    yield other

    def _add_formulas(self, candidates: list[Node]) -> None:
        groups: dict[Node, set[Node]] = {}
        for node in candidates:
            if is_view(node) or _is_constant(node):
                continue
            if is_item(node) and node.args[0] in groups:
                groups[node] = groups[node.args[0]]
                groups[node].add(node)
            elif not is_item(node) and self._can_fuse(node):
                group = {node}
                while joined := next(
                    (x | group for x in self._producers(group, groups) if self._may_join(x, group, node)), None
                ):
                    group = joined
                groups |= dict.fromkeys(group, group)
            elif _pools(node) and self._has_fixed_kernel(node):
                del self.reasons[node]
                self.regions.append(
                    formulas.FormulaRegion({node, *filter(is_item, node.users)}, _items(node), has_fixed_sizes=True)
                )
        for group in {id(x): x for x in groups.values()}.values():
            self.regions.append(self._formula(group))

    def _has_fixed_kernel(self, node: Node) -> bool:
        """Pooling cannot leave its image to run time."""
        return self.reasons.get(node) == formulas.obstacle(node) and not formulas.obstacle(node, is_general=False)

    def _producers(self, group: set[Node], groups: Mapping[Node, set[Node]]) -> list[set[Node]]:
        """The other groups that it reads, the latest first."""
        sources = {base_of(x) for node in group for x in formulas.operands_of(node)} - group
        return sorted({id(groups[x]): groups[x] for x in sources if x in groups}.values(), key=max, reverse=True)

    def _may_join(self, producer: set[Node], consumer: set[Node], now: Node) -> bool:
        both = producer | consumer
        others = [x for node in producer for x in nodes.readers(node) if x not in both]
        if any(x in self._apart for x in both) or any(self._last.get(x, x) < now for x in others):
            return False
        if _is_better_apart(producer, consumer):
            return False
        paths = [x for node in consumer for x in formulas.operands_of(node) if base_of(x) in producer]
        if not all(self._can_fuse(view) for x in paths for view in _views_to(x)):
            return False
        # What is computed for few elements and used for many would be computed again for each.
        if 2 * _volume(producer) < _volume(consumer) and (others or not all(map(elementwise.is_elementwise, producer))):
            return False
        region = self._formula(both)
        return (
            len(both) <= _MOST_NODES
            and sum(map(nodes.is_tensor, region.arguments)) + len(region.results) <= _MOST_TENSORS
        )

    def _formula(self, group: set[Node]) -> Region:
        """With the views between its nodes, and the constants that they use."""
        members, operands = set(group), {x for node in group for x in formulas.operands_of(node)} - group
        constants = {base_of(x) for x in operands if _is_constant(base_of(x)) and self._can_fuse(base_of(x))}
        if all(base_of(x) in group | constants for x in operands if nodes.is_tensor(x)):
            constants.clear()  # a kernel must be given some tensor
        for x in operands:
            if base_of(x) in group | constants and all(map(self._can_fuse, _views_to(x))):
                members |= {base_of(x), *_views_to(x)}
        results = [x for x in sorted(group) if nodes.is_tensor(x) and any(y not in group for y in nodes.readers(x))]
        return formulas.FormulaRegion(members, results)


def is_lazy(node: Node) -> bool:
    """Whether it is only computed if a node that stays with torch, or a kernel's argument, needs it."""
    return node.op == "call_function" and (is_view(node) or _is_constant(node))


def _is_constant(node: Node) -> bool:
    return node.target in elementwise.CONSTANTS


def _pools(node: Node) -> bool:
    return "pool" in str(node.target)


def _is_better_apart(producer: Collection[Node], consumer: Collection[Node]) -> bool:
    """Windows overlap, so what goes into them is computed many times. A norm or a pooling's gradient is too much."""

    def reduces(group: Collection[Node]) -> bool:
        return any(not is_item(x) and nodes.elements(x) < _volume([x]) for x in group)

    if poolings := list(filter(_pools, producer)):
        return reduces(consumer) or any("backward" in str(x.target) for x in poolings)
    return any(map(_pools, consumer)) and reduces(producer)


def _items(node: Node) -> list[Node]:
    return [node] if nodes.is_tensor(node) else sorted(node.users)


def _views_to(node: Node) -> Iterator[Node]:
    while is_view(node):
        yield node
        node = node.args[0]


def _volume(group: Collection[Node]) -> int:
    return max(nodes.elements(x) for node in group for x in (node, *node.all_input_nodes))


def _are_same(x: Node, y: Node) -> bool:
    if x is y or not (is_view(x) and x.target is y.target):
        return x is y
    return _are_same(x.args[0], y.args[0]) and (
        nodes.shape_of(x) == nodes.shape_of(y) if x.target in nodes.RESHAPES else x.args[1:] == y.args[1:]
    )
