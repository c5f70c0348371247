"""Products in which each row goes to one expert's B, as GEMMs whose tiles each have the rows of one expert.

Two forms are known by their lookups. In one, a row's B is chosen by an integer of that row, so the rows are sorted by
it first. In the other, each matrix of a batch has a run of one tensor's rows, which are then in order already.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from ck_mlir import symbolic
from ck_mlir.pipelines.tiled.graph.function import Store
from ck_mlir.pipelines.tiled.graph.gemm import BATCH, EXPERT, GemmView, M, Routing
from ck_mlir.pipelines.tiled.graph.loops import counter
from ck_mlir.pipelines.tiled.graph.nodes import Load, Loops, Node, Position, Test, replaced, walk
from ck_mlir.pipelines.tiled.lang.view import access_of
from ck_mlir.symbolic import ALWAYS, Atom, Index, Mask, all_of, index, lookup, maximum, minimum, variable, within

MOST_EXPERTS = 4096
ORDER = "_order"  # the workspace that has the rows' numbers, sorted by expert
END = "_end"  # of a tile's rows: the first that is another expert's
# A variable that is always 0. A tile may begin at any row, so runs along M are not aligned. Adding this to M keeps
# `run_length` from proving that they are.
SKEW = "_skew"

_Change = Callable[[Index], Index]


def by_expert(b: Node, a: Node, kept: Loops) -> tuple[Node, Index] | None:
    """B with `EXPERT` in place of the integer from memory that chooses it, and that integer.

    None unless that is small, and is the only way in which B depends on A's rows.
    """
    offsets = [node.offset for node in walk([b]) if isinstance(node, Load)]
    keys = {atom for x in offsets for term in x.terms for atom in term if atom.alone.lookups}
    if len(keys) != 1:
        return None
    (key,) = keys
    loops = {name for name in key.alone.variables if name.startswith("_")}
    if not (loops and loops <= kept.keys() and key.low >= 0 and key.high < MOST_EXPERTS):
        return None
    b = _changed(b, lambda x: _with_atoms(x, {key: variable(EXPERT, key.high)}))
    columns = b.variables & kept.keys()
    return (b, key.alone) if columns and columns.isdisjoint(loops | a.variables) else None


def in_sorted_order(problem: GemmView, staged: Collection[str]) -> GemmView:
    """M runs through the sorted rows. The `staged` workspaces are kept in that order, so they need no gathering."""
    assert problem.routing
    rows = problem.extents[M]
    place = counter(M, rows)
    row = minimum(maximum(lookup(ORDER, place, [place], [rows]), 0), place.high)

    def change(tensor: str) -> _Change:
        return lambda x: x if tensor in staged else x.substitute({M: row}).recombined()

    return _routed(problem, problem.routing, change)


def in_runs(problem: GemmView) -> GemmView | None:
    """The routed form of a batch whose matrices each take the rows from `start` to `end` of one tensor, or None."""
    experts = problem.extents[BATCH]
    if not (len(problem.stores) == 1 and experts.is_constant and 1 < int(experts) <= MOST_EXPERTS):
        return None
    store, (batch, place) = problem.stores[0], (counter(x, problem.extents[x]) for x in (BATCH, M))
    if (
        not problem.multiplies
        or problem.reductions
        or len(store.mask.tests) != 1
        or store.mask.tests[0][0] != place
        or not store.coordinates
    ):
        return None
    count, start = store.mask.tests[0][1], store.coordinates[0] - place
    maxima = [atom for term in count.terms for atom in term if atom.function == "max" and atom.arguments[1] == 0]
    if len(maxima) != 1 or maxima[0].alone != count or not start.lookups or start.low < 0:
        return None
    end, rows, expert = maxima[0].arguments[0] + start, problem.extents[M], {BATCH: variable(EXPERT, batch.high)}
    if {x for x in (start + end).variables if x[0] == "_"} != {BATCH} or not _is_at_most(end, rows):
        return None
    # The rows that are stored lie inside the tensors, so a clamp to their last does nothing.
    clamps = {atom: place + start for term in minimum(place + start, rows - 1).terms for atom in term}

    def change(x: Index) -> Index:
        return _with_atoms(x, clamps).substitute({M: place - start}).substitute(expert)

    whole = replace(problem, extents={**problem.extents, BATCH: index(1)}, stores=(replace(store, mask=ALWAYS),))
    return _routed(
        whole, Routing(int(experts), run=(start.substitute(expert), end.substitute(expert))), lambda _: change
    )


def _is_at_most(x: Index, limit: Index) -> bool:
    atoms = [atom for term in x.terms for atom in term if atom.alone == x and atom.function == "min"]
    return any(limit in atom.arguments for atom in atoms)


def _routed(problem: GemmView, routing: Routing, change: Callable[[str], _Change]) -> GemmView:
    """`change` gives, for a tensor's name, what becomes of the indices into it."""
    place = counter(M, problem.extents[M])
    skewed = {M: place + variable(SKEW, 1)}

    def moved(root: Node) -> Node:
        new: dict[Node, Node] = {}
        for node in (x for x in walk([root]) if not x.operands):
            leaf = _changed(node, change(getattr(node, "tensor", "")))
            is_by_rows = isinstance(leaf, Load) and access_of(leaf, M, 2).positions == 1
            new[node] = leaf if is_by_rows else _changed(leaf, lambda x: x.substitute(skewed))
        return replaced(root, new)

    def stored(store: Store) -> Store:
        def own(x: Index) -> Index:
            return change(store.tensor)(x).substitute(skewed)

        mask = _changed_mask(store.mask, own) & within(skewed[M], variable(END))
        coordinates = tuple(map(own, store.coordinates))
        return replace(store, coordinates=coordinates, offset=own(store.offset), mask=mask, value=moved(store.value))

    def product(view: GemmView) -> GemmView:
        assert view.operands
        return replace(view, extents=problem.extents, operands=(moved(view.operands[0]), moved(view.operands[1])))

    twin = problem.twin and product(problem.twin)
    return replace(product(problem), stores=tuple(map(stored, problem.stores)), twin=twin, routing=routing)


def _with_atoms(x: Index, values: Mapping[Atom, Index]) -> Index:
    terms = (symbolic.product(values.get(atom, atom.alone) for atom in term) * c for term, c in x.terms.items())
    return sum(terms, index(0))


def _changed_mask(mask: Mask, change: _Change) -> Mask:
    return all_of(within(change(position), change(extent)) for position, extent in mask.tests)


def _changed(root: Node, change: _Change) -> Node:
    new: dict[Node, Node] = {}
    for node in walk([root]):
        if isinstance(node, Load):
            coordinates, mask = tuple(map(change, node.coordinates)), _changed_mask(node.mask, change)
            new[node] = replace(node, coordinates=coordinates, offset=change(node.offset), mask=mask)
        elif isinstance(node, Position):
            new[node] = replace(node, index=change(node.index))
        elif isinstance(node, Test):
            new[node] = replace(node, mask=_changed_mask(node.mask, change))
    return replaced(root, new)
