"""A GEMM's operands whose rows are not aligned to 16 bytes, and the graph that reads copies with aligned rows.

This is for TMA, which takes no other rows but does not mind where they end.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from ck_mlir.pipelines.tiled.graph.function import Graph
from ck_mlir.pipelines.tiled.graph.nodes import Load, Node, Reduction, reduces, replaced
from ck_mlir.pipelines.tiled.kernels.repacking import rewrite
from ck_mlir.pipelines.tiled.kernels.repacking.rewrite import Repacking, nominal, products
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.symbolic import product, variable
from ck_mlir.targets import CACHE_LINE


def with_aligned_rows(graph: Graph) -> tuple[Graph, list[Repacking]]:
    contractions = [x for x in graph.reductions if x.is_contraction]
    if graph.signature.grouped or len(contractions) != 1:
        return graph, []
    copies = {load: copy for load in contractions[0].factors if (copy := _copy_of(graph, load))}
    if not copies:
        return graph, []
    moved: dict[Node, Node] = {
        load: copy.load(copy.source, "", copy.source.coordinates[copy.axis]) for load, copy in copies.items()
    }

    @functools.cache
    def reading(old: Reduction) -> Reduction:
        return replace(old, term=redirected(old.term), factors=tuple(moved.get(x, x) for x in old.factors))

    def redirected(node: Node) -> Node:
        return replaced(node, moved | {use: replace(use, reduction=reading(use.reduction)) for use in reduces(node)})

    stores = tuple(replace(store, value=redirected(store.value)) for store in graph.stores)
    return replace(graph, stores=stores), list({copy.name: copy for copy in copies.values()}.values())


def _copy_of(graph: Graph, load: Node) -> Repacking | None:
    """If it is a plain matrix, or a batch of them, that is loaded often enough."""
    if not isinstance(load, Load) or load.type.width not in (8, 16) or not load.mask.is_always:
        return None
    if all(p.name != load.tensor for p in graph.signature.tensors):
        return None
    if not all(x == 0 or [x] == list(map(variable, x.variables)) for x in load.coordinates):
        return None
    shape, strides, size = graph.shape_of(load.tensor), graph.strides_of(load.tensor), load.type.width // 8
    axes = [axis for axis, stride in enumerate(strides) if stride == 1 and load.coordinates[axis] != 0]
    if len(axes) != 1 or not shape[axes[0]].is_constant or any(x == 0 for x in strides):
        return None
    start = load.offset - load.coordinates[axes[0]]
    aligned = next(x for x in (WIDEST, 8, 4, 2, 1) if (start * size).is_multiple_of(x))
    # The wider the loads that it would get, the larger the product must be to pay for a launch.
    is_large = products(graph) >= rewrite.LEAST_PRODUCTS * max(aligned // 2, 1) ** 2
    if aligned == WIDEST or not is_large or products(graph) < rewrite.LEAST_USES * nominal(product(shape)):
        return None
    length = int(shape[axes[0]])
    if length * size < CACHE_LINE:
        return None
    return Repacking(load, shape, strides, axes[0], length, length + -length % (CACHE_LINE // size))
