"""The order in which a graph's steps run. It is torch's, except that a kernel which frees memory runs early."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Collection, Sequence
from typing import TypeAlias

from torch.fx import Graph, Node

from ck_mlir.torch.backend import nodes
from ck_mlir.torch.backend.division import is_lazy
from ck_mlir.torch.backend.regions import Region

Step: TypeAlias = Region | Node  # a node is one that torch computes


def in_order(graph: Graph, regions: Sequence[Region], owns_inputs: bool) -> list[Step]:
    """With `owns_inputs`, an input's last use frees it, as it does what was saved for a backward pass."""
    by_last = {max(x for x in region.nodes if not is_lazy(x)): region for region in regions}
    ours = {x for region in regions for x in region.nodes}
    steps = [by_last.get(x, x) for x in graph.nodes if x in by_last or not (x in ours or is_lazy(x))]
    place = {step: i for i, step in enumerate(steps)}
    # No step passes one that has an effect, such as an update of an input.
    effects = itertools.accumulate(isinstance(x, Node) and x.is_impure() for x in steps)
    stretch = dict(zip(steps, effects, strict=True))
    needs = {x: _sources(x.arguments if isinstance(x, Region) else x.all_input_nodes) for x in steps}
    waiting = collections.defaultdict[Node, set[Step]](set)
    for step in steps:
        for source in needs[step]:
            waiting[source].add(step)
    done: dict[Step, None] = {}
    made: set[Node] = set()

    def frees_memory(region: Region) -> bool:
        freed = [x for x in needs[region] if waiting[x] == {region} and (owns_inputs or x.op != "placeholder")]
        return needs[region] <= made and _bytes(freed) >= _bytes(region.results)

    for first in steps:
        pending = [first]
        while pending:
            step = pending.pop()
            may_be_early = isinstance(step, Region) and stretch[step] == stretch[first]
            if step not in done and (step is first or (may_be_early and frees_memory(step))):
                results = step.results if isinstance(step, Region) else [step]
                done[step] = None
                made.update(results)
                for source in needs[step]:
                    waiting[source].discard(step)
                affected = {other for x in (*needs[step], *results) for other in waiting[x]}
                pending += sorted(affected, key=place.__getitem__, reverse=True)
    return list(done)


def _sources(values: Collection[Node]) -> set[Node]:
    """What must have been computed to have those values. Views and constants are made on demand."""
    return {source for x in values for source in (_sources(x.all_input_nodes) if is_lazy(x) else [x])}


def _bytes(values: Collection[Node]) -> int:
    tensors = (x for value in values for x in nodes.tensors_of(value))
    return sum(math.prod(nodes.hint(n) or 0 for n in x.shape) * x.itemsize for x in tensors)
