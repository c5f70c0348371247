"""Dividing a graph into stages, as few as can be.

A store's rows are the loops that its reductions keep, and its other loops are its columns. A reduction whose place
depends only on the row becomes a total of that stage. Any other is stored by an earlier stage, and loaded.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

from ck_mlir import dtypes, symbolic
from ck_mlir.pipelines.combiners import identity
from ck_mlir.pipelines.tiled.graph import loops as bounds
from ck_mlir.pipelines.tiled.graph.function import Graph, Store, Unsupported
from ck_mlir.pipelines.tiled.graph.loops import LONGEST, NOMINAL_SIZE, counters, edges, slowest_first
from ck_mlir.pipelines.tiled.graph.nodes import (
    Apply,
    Constant,
    Loops,
    Node,
    Reduce,
    Reduction,
    loads,
    reduces,
    replaced,
    rewrite,
    walk,
)
from ck_mlir.pipelines.tiled.kernels.rows.stage import COLUMN, ROW, Scratch, Stage, Total, inside, read_back
from ck_mlir.symbolic import ALWAYS, Index, variable

_MOST_REDUCTIONS = 64
_LEAST_REPEATS = 32
_SLIGHT = 2**16  # elements, which take less time than a launch does
_TOTAL_TYPES = ("f32", "f64", "i32", "i64")
_STORABLE = {dtype.mlir_name for dtype in dtypes.ALL}


def match(graph: Graph, scratch: Scratch, split_rows: Container[Index] = ()) -> list[Stage]:
    """The stages in order. For the row counts in `split_rows`, one stage finds totals and another applies them."""
    if graph.signature.grouped:
        raise Unsupported("only a contraction may have groups")
    if len(graph.reductions) > _MOST_REDUCTIONS:
        raise Unsupported(f"it has {len(graph.reductions)} reductions, and the limit is {_MOST_REDUCTIONS}")
    for reduction in graph.reductions:
        if str(reduction.term.type) not in _TOTAL_TYPES:
            raise Unsupported(f"a reduction is in {reduction.term.type}, and not in {', '.join(_TOTAL_TYPES)}")
        if _is_matrix_product(reduction):
            raise Unsupported(
                "a reduction reuses two tensors as a GEMM does, but is not a sum of products of the two; compute each "
                "factor in an op of its own, as a float or a signed byte, and take zero points off the sums afterwards"
            )
    stages, stores = _Stages(scratch, split_rows), list(graph.stores)
    if len({store.tensor for store in stores}) == len(stores):  # otherwise their order matters
        stores.sort(key=lambda store: not reduces(store.value))
    for store in stores:
        stages.add(store)
    return stages.found


class _Stages:
    def __init__(self, scratch: Scratch, split_rows: Container[Index]) -> None:
        self.found: list[Stage] = []
        self._scratch, self._split_rows = scratch, split_rows
        self._stored: dict[Reduction, Store] = {}
        self._totals: dict[tuple[object, ...], Node] = {}

    def add(self, store: Store) -> None:
        store = _with_split_loops(store)
        if (use := _leading_use(store)) is None:
            self._add_elementwise(store)
            return
        rows = {name: extent for name, extent in store.loops.items() if name in _place_variables(use)}
        columns = _volume(store.loops, but=rows)
        if columns != 1 and (columns != _volume(use.reduction.over) or _volume(rows) in self._split_rows):
            self._add_elementwise(self._with_stored_rows(store, rows))
            return
        if columns != 1:
            guide = _main_offset(store.value, store.loops)
        elif (guide := _main_offset(use.reduction.term, use.reduction.kept)) is not None:
            guide = guide.substitute({**dict.fromkeys(use.reduction.over, 0), **use.at})
        stage = self._flat_store(store, list(rows), store.offset if guide is None else guide)
        if not self._join(stage):
            self.found.append(stage)

    def _add_elementwise(self, store: Store) -> None:
        """It joins a stage that loads the same elements, if there is one. Otherwise each element is a row."""
        names, guide = list(store.loops), _main_offset(store.value, store.loops)
        if guide is not None and not reduces(store.value):
            wanted = {stage.rows for stage in self.found if stage.columns != 1}
            for rows in _subsets(names):
                fits = symbolic.product(store.loops[name] for name in rows) in wanted
                if fits and self._join(self._flat_store(store, rows, guide)):
                    return
        rows = _slowest_first(store.loops, store.offset)
        if columns := _repeating_loops(store):
            rows = [name for name in rows if name not in columns]
        while (count := symbolic.product(store.loops[name] for name in rows)).is_constant and int(count) > LONGEST:
            rows.pop()
        stage = self._flat_store(store, rows, store.offset)
        if not self._join(stage):
            self.found.append(stage)

    def _join(self, new: Stage) -> bool:
        """Add its store to a stage that has the same rows, runs late enough, and shares some work or has little."""
        needed = {load.tensor for load in new.loads} | {store.tensor for store in new.stores}
        first = max((i + 1 for i, stage in enumerate(self.found) if stage.writes(needed)), default=0)
        for i, stage in list(enumerate(self.found))[first:]:
            shares = not {*new.totals, *new.element_loads}.isdisjoint([*stage.totals, *stage.element_loads])
            both = Stage(stage.rows, stage.stores + new.stores)
            is_apart = both.rows in self._split_rows and both.totals and both.element_stores
            is_slight = stage.columns == new.columns and (new.columns == 1 or (new.rows * new.columns).high <= _SLIGHT)
            if stage.rows == new.rows and (shares or is_slight) and not is_apart:
                self.found[i] = both
                return True
        return False

    def _flat_store(self, store: Store, rows: Sequence[str], guide: Index) -> Stage:
        """A stage with this one store. Both axes walk through their loops as `guide` walks through memory."""
        axes = {
            ROW: {name: store.loops[name] for name in rows},
            COLUMN: {name: x for name, x in store.loops.items() if name not in rows and x != 1},
        }
        extents = {axis: _extent(loops) for axis, loops in axes.items() if loops or axis == ROW}
        values = _digits(ROW, axes[ROW], guide) | _digits(COLUMN, axes[COLUMN], guide)
        flat = replace(store, value=Constant(store.value.type, 0)).over(extents, values)
        value = self._flat_value(store.value, store.loops, values, extents)
        return Stage(extents[ROW], (replace(flat, mask=flat.mask & inside(extents), value=value),))

    def _flat_value(self, value: Node, loops: Loops, values: Mapping[str, Index], extents: Loops) -> Node:
        new, results = rewrite([value], values, edges(extents)), {}
        for use in reduces(value):
            moved, reduction = new[use], use.reduction
            assert isinstance(moved, Reduce)
            in_range = use.mask.is_always or all(
                bounds.inside(x, reduction.kept[name], loops).is_always for name, x in use.at.items()
            )
            # With more rows than results, several rows would compute the same one.
            is_own = COLUMN not in _place_variables(moved) and (_volume(reduction.kept) - extents[ROW]).low >= 0
            results[moved] = self._total(moved, extents[ROW]) if in_range and is_own else self._loaded(moved)
        return replaced(new[value], results)

    def _total(self, use: Reduce, rows: Index) -> Node:
        reduction = use.reduction
        if (key := (reduction, rows, *use.at.values())) not in self._totals:
            loops, columns = {**reduction.kept, **reduction.over}, _extent(reduction.over)
            values = {**use.at, **_digits(COLUMN, reduction.over, _main_offset(reduction.term, loops))}
            term = self._flat_value(reduction.term, loops, values, {ROW: rows, COLUMN: columns})
            start = self._flat_value(reduction.start, reduction.kept, use.at, {ROW: rows})
            total: Node = Total(term.type, reduction.combiner, term, columns)
            if start is not Constant(term.type, identity(reduction.combiner, term.type)):
                total = Apply(term.type, reduction.combiner, operands=(start, total))
            self._totals[key] = total
        return self._totals[key]

    def _loaded(self, use: Reduce) -> Node:
        reduction = use.reduction
        if reduction not in self._stored:
            whole = Reduce(use.type, reduction, counters(reduction.kept))
            self._stored[reduction] = self._store_early(whole, reduction.kept)
        return read_back(self._stored[reduction], use.at, use.mask)

    def _store_early(self, value: Node, loops: Loops) -> Store:
        offset = symbolic.linearize(counters(loops).values(), loops.values())
        store = self._scratch.store(value, loops, offset, _volume(loops))
        self.add(store)
        return store

    def _with_stored_rows(self, store: Store, rows: Loops) -> Store:
        """The store, loading all that is the same along a row, such as a reciprocal deviation, from scratch."""
        columns = store.loops.keys() - rows.keys()
        has_reduce: set[Node] = set()
        for node in walk([store.value]):
            if isinstance(node, Reduce) or not has_reduce.isdisjoint(node.operands):
                has_reduce.add(node)
        per_row = {x for x in has_reduce if x.variables.isdisjoint(columns) and str(x.type) in _STORABLE}
        outermost = [node for node in walk([store.value], stop=per_row) if node in per_row]
        loaded = {node: read_back(self._store_early(node, rows), {}, ALWAYS) for node in outermost}
        return replace(store, value=replaced(store.value, loaded))


def _is_matrix_product(reduction: Reduction) -> bool:
    """Whether it reads two tensors that each lack a loop which the other has. This family would load both anew."""
    terms = [*loads(reduction.term), *reduces(reduction.term)]
    kept = {x.variables.intersection(reduction.kept) for x in terms if x.variables & reduction.over.keys()}
    return any(a - b and b - a for a, b in itertools.combinations(kept, 2))


def _leading_use(store: Store) -> Reduce | None:
    """The reduction that gives a store its rows: the one with most results, if it has one for each row."""
    sizes = collections.defaultdict[str, int](lambda: NOMINAL_SIZE)
    use = max(reduces(store.value), key=lambda x: _volume(x.reduction.kept).evaluate(sizes), default=None)
    if use is None:
        return None
    rows = symbolic.product(extent for name, extent in store.loops.items() if name in _place_variables(use))
    return use if (_volume(use.reduction.kept) - rows).low >= 0 else None


def _with_split_loops(store: Store) -> Store:
    """Split each loop that a reduction's place divides, as group norm's channel is by the size of a group."""
    for place in (x for use in reduces(store.value) for x in use.at.values()):
        for atom in (atom for monomial in place.terms for atom in monomial if atom.function in ("//", "%")):
            name, size = atom.arguments[0].text, atom.arguments[1]
            if name in store.loops and size.is_constant and store.loops[name].is_multiple_of(int(size)):
                parts = {f"{name}_outer": store.loops[name] // size, f"{name}_inner": size}
                loops = {key: x for key, x in store.loops.items() if key != name} | parts
                outer, inner = counters(parts).values()
                return _with_split_loops(store.over(loops, {name: outer * size + inner}))
    return store


def _repeating_loops(store: Store) -> set[str]:
    """Where most of what a store loads is broadcast, as batch norm's statistics are, the loops that it repeats along.

    With those as the columns, a thread loads it once for many elements.
    """
    loops = {name for name, extent in store.loops.items() if extent != 1}
    small = [load for load in loads(store.value) if loops > load.variables & loops != set()]
    columns = loops.difference(*(load.variables for load in small))
    is_long = _volume(store.loops, but=store.loops.keys() - columns).high >= _LEAST_REPEATS
    return columns if is_long and 2 * len(small) > len(loads(store.value)) else set()


def _place_variables(use: Reduce) -> set[str]:
    return {name for x in use.at.values() for name in x.variables}


def _main_offset(value: Node, loops: Loops) -> Index | None:
    """That of the first load which depends on most of the loops."""
    return max((load.offset for load in loads(value)), key=lambda x: len(x.variables & loops.keys()), default=None)


def _slowest_first(loops: Loops, guide: Index | None) -> list[str]:
    return list(loops) if guide is None else slowest_first(loops, guide)


def _digits(axis: str, loops: Loops, guide: Index | None) -> dict[str, Index]:
    """Each loop's value at a position along the axis that they make up."""
    names = [name for name in _slowest_first(loops, guide) if loops[name] != 1]
    digits = symbolic.delinearize(variable(axis), [loops[name] for name in names])
    return dict.fromkeys(loops, symbolic.index(0)) | dict(zip(names, digits, strict=True))


def _volume(loops: Loops, but: Container[str] = ()) -> Index:
    return symbolic.product(extent for name, extent in loops.items() if name not in but)


def _extent(loops: Loops) -> Index:
    if (volume := _volume(loops)).is_constant and int(volume) > LONGEST:
        raise OverflowError(f"a reduction has {volume} results or terms")
    return volume


def _subsets(names: Sequence[str]) -> Iterator[Sequence[str]]:
    return itertools.chain.from_iterable(itertools.combinations(names, count) for count in range(len(names)))
