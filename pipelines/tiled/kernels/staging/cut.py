"""Cutting a graph after its first product, where the least has to pass through memory."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from iree.compiler import ir

from ck_mlir import mlir, symbolic
from ck_mlir.pipelines.tiled.graph.expressions import masked
from ck_mlir.pipelines.tiled.graph.function import Graph, Store
from ck_mlir.pipelines.tiled.graph.loops import counters, inverse
from ck_mlir.pipelines.tiled.graph.nodes import (
    Load,
    Loops,
    Node,
    Reduce,
    Reduction,
    reduces,
    replaced,
    substituted,
    walk,
)
from ck_mlir.pipelines.tiled.kernels.plan import Workspace
from ck_mlir.symbolic import ALWAYS


class Cut(NamedTuple):
    first: Graph  # writes the workspace
    rest: Graph  # and reads it
    name: str
    workspace: Workspace


def cut(graph: Graph) -> Cut | None:
    """None unless one product of plain tensors feeds another reduction."""
    products = [x for x in graph.reductions if x.is_contraction and not reduces(x.term, x.start)]
    if len(products) != 1 or graph.signature.grouped or any(x.lookups for x in graph.nodes):
        return None
    product, name = products[0], f"_handed_on{len(graph.reductions)}"
    users = [(x, use) for x in graph.reductions for use in reduces(x.term) if use.reduction is product]
    if not users or 0 in product.kept.values():
        return None
    at = counters(product.kept)
    coordinates = tuple(at.values())
    offset, (user, use) = symbolic.linearize(coordinates, product.kept.values()), users[0]
    sums = Reduce(use.type, product, at)
    for value in sorted([*_followers(use, user.term, {**user.kept, **user.over}), sums], key=lambda x: x.type.width):
        rest = _loading(graph, product, value, Load(value.type, name, coordinates, offset))
        if product not in rest.reductions:
            first = replace(graph, stores=(Store(name, product.kept, coordinates, offset, ALWAYS, value),))
            return Cut(first, rest, name, Workspace(mlir.dtype_of(value.type), symbolic.product(product.kept.values())))
    return None


def _followers(use: Reduce, root: Node, loops: Loops) -> Iterator[Node]:
    """What an epilogue could make of the sums on the way to `root`, over the product's loops. The last comes first."""
    own = {name: n for name, n in loops.items() if name in use.variables}
    if not use.mask.is_always or (values := inverse(use.at, use.reduction.kept, own)) is None:
        return
    for node in reversed(list(walk([root]))):
        is_number = isinstance(node.type, ir.FloatType | ir.IntegerType) and node.type.width >= 8
        if is_number and node.variables & loops.keys() <= own.keys() and reduces(node) == [use]:
            yield substituted(node, values)


def _loading(graph: Graph, product: Reduction, value: Node, load: Load) -> Graph:
    """The graph with `load` wherever it computes `value`, which follows from the product's sums."""

    @functools.cache
    def reduction(old: Reduction) -> Reduction:
        factors = tuple(map(rewritten, old.factors))
        return replace(old, term=rewritten(old.term), start=rewritten(old.start), factors=factors)

    def rewritten(node: Node) -> Node:
        new: dict[Node, Node] = {}
        for use in reduces(node):
            if use.reduction is not product:
                new[use] = replace(use, reduction=reduction(use.reduction))
            elif isinstance(value, Reduce):
                new[use] = masked(substituted(load, use.at), use.mask)
            else:
                new[substituted(value, use.at)] = substituted(load, use.at)
        return replaced(node, new)

    return replace(graph, stores=tuple(replace(x, value=rewritten(x.value)) for x in graph.stores))
