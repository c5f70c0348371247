"""What one launch of this family computes: stores over rows and columns, and the totals that they need."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce

from ck_mlir import mlir
from ck_mlir.pipelines.tiled.graph.function import Store
from ck_mlir.pipelines.tiled.graph.loops import edges
from ck_mlir.pipelines.tiled.graph.nodes import Apply, Load, Loops, Node, loads, walk
from ck_mlir.pipelines.tiled.kernels.plan import Workspace
from ck_mlir.symbolic import ALWAYS, Index, Mask, all_of, index, maximum

ROW, COLUMN = "_row", "_column"  # a row is all that one total combines, wherever its elements lie in memory
PART = "_part"  # which share of a total's terms this workgroup has, where the shares go to a workspace


@dataclass(frozen=True, eq=False)
class Total(Node):
    """`term`, combined along an axis. Totals that its term uses run along the columns."""

    combiner: str
    term: Node
    extent: Index
    axis: str = COLUMN

    def _own_variables(self) -> frozenset[str]:
        return frozenset({ROW, COLUMN} - {self.axis})


def totals_in(*roots: Node) -> list[Total]:
    return [node for node in walk(roots) if isinstance(node, Total)]


def inside(loops: Loops) -> Mask:
    return all_of(edges(loops).values())


@dataclass(frozen=True, eq=False)
class Stage:
    """Each store runs over ROW, COLUMN or both. Loads and stores are masked against a tile's overhang."""

    rows: Index
    stores: tuple[Store, ...]

    @cached_property
    def levels(self) -> list[list[Total]]:
        """The totals along the columns. Each level takes a pass over the row, and uses only earlier levels."""
        depths: dict[Total, int] = {}

        def depth(total: Total) -> int:
            if total not in depths:
                depths[total] = 1 + max(map(depth, totals_in(total.term)), default=-1)
            return depths[total]

        for total in totals_in(*(store.value for store in self.stores)):
            depth(total)
        levels = ([x for x in depths if depths[x] == level and x.axis == COLUMN] for level in range(len(depths)))
        return [level for level in levels if level]

    @property
    def totals(self) -> list[Total]:
        return [total for level in self.levels for total in level]

    @property
    def passes(self) -> int:
        return max(len(self.levels) + bool(self.element_stores), 1)

    @cached_property
    def column_totals(self) -> list[Total]:
        return [total for total in totals_in(*(store.value for store in self.stores)) if total.axis == ROW]

    @property
    def element_stores(self) -> list[Store]:
        return [store for store in self.stores if len(store.loops) == 2]

    @cached_property
    def columns(self) -> Index:
        extents = [*(total.extent for total in self.totals), *(x.loops[COLUMN] for x in self.element_stores)]
        return reduce(maximum, extents) if extents else index(1)

    @cached_property
    def roots(self) -> list[Node]:
        return [*(x.term for x in self.totals + self.column_totals), *(store.value for store in self.stores)]

    @cached_property
    def loads(self) -> list[Load]:
        return loads(*self.roots)

    @cached_property
    def element_loads(self) -> list[Load]:
        """Those that differ from each element to the next, and so make up the traffic."""
        axes = {name for load in self.loads for name in load.offset.variables} & {ROW, COLUMN}
        return [load for load in self.loads if axes and axes <= load.offset.variables]

    @cached_property
    def weights(self) -> list[Load]:
        """The loads that differ from column to column, and are the same in every row."""
        along = (x for x in self.loads if COLUMN in x.offset.variables and ROW not in x.variables)
        return [load for load in along if load not in self.element_loads]

    @cached_property
    def costly(self) -> int:
        """How many values of each element stay in registers from one pass to the next."""
        return sum(map(is_costly, walk(total.term for total in self.totals))) if self.passes > 1 else 0

    @cached_property
    def per_row(self) -> list[Node]:
        """The values of each row that its elements need, and its totals."""
        users = (node for node in walk(self.roots) if COLUMN in node.variables)
        used = (x for node in users for x in node.operands if x.variables & {ROW, COLUMN} == {ROW})
        return list(dict.fromkeys([*self.totals, *used]))

    def writes(self, tensors: Iterable[str]) -> bool:
        return not {store.tensor for store in self.stores}.isdisjoint(tensors)


class Scratch(dict[str, Workspace]):
    """The tensors that stages hand on to later ones."""

    def store(self, value: Node, loops: Loops, offset: Index, elements: Index, mask: Mask = ALWAYS) -> Store:
        """A store of `value` to a new one."""
        name = f"_scratch{len(self)}"
        self[name] = Workspace(mlir.dtype_of(value.type), elements)
        return Store(name, loops, (), offset, mask, value)


def read_back(store: Store, values: Mapping[str, Index], mask: Mask) -> Load:
    """What a store to scratch wrote, at these values of its loops."""
    return Load(store.value.type, store.tensor, (), store.offset.substitute(values).recombined(), mask)


def is_costly(node: Node) -> bool:
    """Whether an element's value is better kept in a register for a later pass than computed again."""
    if not (isinstance(node, Apply) and COLUMN in node.variables) or "afn" in str(node.attributes.get("fastmath")):
        return False
    return node.name == "arith.divf" or (node.name.startswith("math.") and node.name != "math.absf")
