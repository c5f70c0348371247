"""A layer of experts as several launches. What one product gives to the next sum goes through a workspace."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace

from ck_mlir import mlir, symbolic
from ck_mlir.pipelines.tiled.graph.expressions import unextended
from ck_mlir.pipelines.tiled.graph.function import Graph, Store, Unsupported
from ck_mlir.pipelines.tiled.graph.gemm import GemmView, K, N
from ck_mlir.pipelines.tiled.graph.loops import counters
from ck_mlir.pipelines.tiled.graph.nodes import (
    Apply,
    Load,
    Loops,
    Node,
    Reduce,
    loads,
    reduces,
    replaced,
    substituted,
)
from ck_mlir.pipelines.tiled.kernels.contraction import routing
from ck_mlir.pipelines.tiled.kernels.contraction.match import match
from ck_mlir.pipelines.tiled.kernels.contraction.nest import Nest
from ck_mlir.pipelines.tiled.kernels.plan import Workspace
from ck_mlir.symbolic import ALWAYS, Index, index, variable

_MOST_TERMS = 64  # of a sum that is spelled out


def match_stages(graph: Graph) -> tuple[list[GemmView], dict[str, Workspace]] | None:
    """The problems in order, and the workspaces between them. None if the graph has no contraction."""
    if graph.signature.grouped or not any(x.follows_a_gate for x in graph.reductions):
        is_simple = not graph.signature.grouped and len(graph.stores) == 1 and len(graph.reductions) <= 2
        problems = match(graph, may_sort=is_simple and all(x.is_contraction for x in graph.reductions))
        return None if problems is None else ([_routed(x, ()) if is_simple else x for x in problems], {})
    stager, problems = _Stager(), []
    last = [replace(store, value=stager.rewritten(store.value)) for store in graph.stores]
    for store in (*stager.stores, *last):
        stage = replace(graph, stores=(store,))
        problems += match(stage, all(x.is_contraction for x in stage.reductions)) or [Nest.filling(store).flattened()]
    if len({x.routing for x in problems if x.operands}) > 1:
        raise Unsupported("products that feed each other have their rows routed differently")
    sorted_ones = [name for name in stager.workspaces if _stays_in_its_rows(name, problems)]
    return [_routed(x, sorted_ones) if x.routing else x for x in problems], stager.workspaces


def _routed(problem: GemmView, sorted_ones: Collection[str]) -> GemmView:
    return routing.in_sorted_order(problem, sorted_ones) if problem.routing else routing.in_runs(problem) or problem


def _stays_in_its_rows(workspace: str, problems: Sequence[GemmView]) -> bool:
    """Whether only routed products use it, each as a matrix with one row for each of theirs."""
    forms: set[Index | None] = set()
    for problem in problems:
        (a, _), values = problem.operands or (None, None), [x.value for x in problem.stores]
        elsewhere = loads(*values, *(x.operands[1] for x in problem.products if x.operands))
        offsets = [x.offset for x in problem.stores if x.tensor == workspace]
        offsets += [x.offset.substitute({K: variable(N)}) for x in (loads(a) if a else ()) if x.tensor == workspace]
        forms |= {x if problem.routing else None for x in offsets} | {None for x in elsewhere if x.tensor == workspace}
    return len(forms) == 1 and None not in forms


class _Stager:
    def __init__(self) -> None:
        self.stores: list[Store] = []
        self.workspaces: dict[str, Workspace] = {}

    def rewritten(self, value: Node) -> Node:
        """With no reduction inside another."""
        return replaced(value, {use: self._flat(use) for use in reduces(value) if reduces(use.reduction.term)})

    def _flat(self, use: Reduce) -> Node:
        old = use.reduction
        if old.is_contraction:
            loops = {**old.kept, **old.over}
            fed = {x: {name: n for name, n in loops.items() if name in x.variables} for x in old.factors if reduces(x)}
            new = {x: self._staged(x, own) for x, own in fed.items()}
            factors = tuple(new.get(x, x) for x in old.factors)
            return replace(use, reduction=replace(old, term=replaced(old.term, new), factors=factors))
        count = symbolic.product(old.over.values())
        if not (count.is_constant and int(count) <= _MOST_TERMS and use.mask.is_always and not reduces(old.start)):
            raise Unsupported(f"a sum of what experts give has over {_MOST_TERMS} terms, or is sliced")
        kept, narrow = list(old.kept.items()), unextended(old.term)
        term = replaced(old.term, {narrow: self._staged(narrow, dict([*kept[:-1], *old.over.items(), *kept[-1:]]))})
        total = old.start
        for point in itertools.product(*(map(index, range(int(n))) for n in old.over.values())):
            total = Apply(
                use.type, old.combiner, operands=(total, substituted(term, dict(zip(old.over, point, strict=True))))
            )
        return substituted(total, use.at)

    def _staged(self, node: Node, loops: Loops) -> Load:
        value, at = self.rewritten(node), tuple(counters(loops).values())
        name, offset = f"_stage{len(self.stores)}", symbolic.linearize(at, loops.values())
        self.stores.append(Store(name, loops, at, offset, ALWAYS, value))
        self.workspaces[name] = Workspace(mlir.dtype_of(node.type), symbolic.product(loops.values()))
        return Load(node.type, name, at, offset)
