"""Matching a graph with no reduction: its result is one expression of the loops over its elements."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from ck_mlir.pipelines.tiled.graph.function import Graph, Store
from ck_mlir.pipelines.tiled.graph.loops import LONGEST, counter, fastest_first, nominal_stride
from ck_mlir.pipelines.tiled.graph.nodes import loads
from ck_mlir.symbolic import Index, index, variable


@dataclass(frozen=True)
class Elementwise:
    extents: dict[str, int]  # of each loop that runs more than once, from the output's fastest
    store: Store

    def at(self, values: dict[str, Index]) -> Store:
        return self.store.over({}, values)


def match(graph: Graph) -> Elementwise | None:
    if graph.reductions or (store := graph.only_store) is None:
        return None
    loops = {f"_loop{axis}": extent for axis, extent in enumerate(store.loops.values())}
    store = store.over(loops, {old: counter(new, loops[new]) for old, new in zip(store.loops, loops, strict=True)})
    found = Elementwise({loop: int(extent) for loop, extent in loops.items() if extent != 1}, store)
    return _merged(
        Elementwise({loop: found.extents[loop] for loop in fastest_first(found.extents, store.offset)}, store)
    )


def _merged(found: Elementwise) -> Elementwise:
    """Join the loops that follow each other in every tensor, as D, H and W do from NCDHW to NDHWC."""
    loops, offsets = list(found.extents), [found.store.offset, *(x.offset for x in loads(found.store.value))]
    for inner, outer in itertools.pairwise(loops):
        size, both = found.extents[inner], found.extents[inner] * found.extents[outer]
        if 0 < both <= LONGEST and all(nominal_stride(x, outer) == nominal_stride(x, inner) * size for x in offsets):
            joined = variable(f"{outer}{inner}", both - 1)
            extents = {joined.text if x == inner else x: both if x == inner else found.extents[x] for x in loops}
            del extents[outer]
            values = {inner: joined % size, outer: joined // size}
            return _merged(Elementwise(extents, found.store.over({x: index(n) for x, n in extents.items()}, values)))
    return found
