"""Matching sums of products under a sliding window, and sorting their loops by the part that they play."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ck_mlir.pipelines.tiled.graph.expressions import is_op
from ck_mlir.pipelines.tiled.graph.function import Graph, Store
from ck_mlir.pipelines.tiled.graph.gemm import matrix_operands
from ck_mlir.pipelines.tiled.graph.loops import NOMINAL_SIZE, fastest_first, inverse
from ck_mlir.pipelines.tiled.graph.nodes import (
    Apply,
    Constant,
    Coordinates,
    Load,
    Loops,
    Node,
    Position,
    Reduction,
    Supplied,
    Test,
    loads,
    reduces,
    replaced,
    walk,
)
from ck_mlir.symbolic import Index, index


@dataclass(frozen=True, eq=False)
class Convolution:
    """`store` of `total`, which is the sum of the factors' product over the loops `over`.

    The gradient of a filter is one too: it sums over the positions, and keeps the taps.
    Every loop is in one of the four tuples. They and all other lists of loops start with the fastest in memory.
    """

    over: Loops
    factors: tuple[Node, ...]  # the image that the window slides over, then the other; none if nothing is summed
    total: Supplied
    store: Store
    shapes: Mapping[str, Coordinates]  # of the tensors that the factors load from
    positions: tuple[str, ...] = ()
    taps: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()  # the image's channels in a group
    outputs: tuple[str, ...] = ()  # the groups, and the channels of the other factor alone

    @property
    def kept(self) -> Loops:
        return self.store.loops

    @cached_property
    def extents(self) -> Loops:
        return {**self.kept, **self.over}

    @cached_property
    def sums_positions(self) -> bool:
        return any(loop in self.over for loop in self.positions)

    @property
    def has_filter(self) -> bool:
        """Whether the second factor is the same at all positions."""
        return len(self.factors) == 2 and not self.sums_positions

    @cached_property
    def walked(self) -> Index:
        """The offset in the tensor that has all positions and outputs. Lanes follow its order."""
        return loads(self.factors[-1])[0].offset if self.sums_positions else self.store.offset

    @cached_property
    def channel_loops(self) -> list[str]:
        """The kept loops other than positions."""
        return _fastest_first((x for x in self.kept if x not in self.positions), self.walked)

    @cached_property
    def sum_loops(self) -> list[str]:
        """The kept loops, in the order of the result's memory, which is that of a thread's registers."""
        return _fastest_first(self.kept, self.store.offset)

    @cached_property
    def stepped(self) -> list[str]:
        """The summed loops, in the order in which a thread steps through them."""
        return [x for x in (*self.inputs, *self.taps, *self.positions) if x in self.over]

    @cached_property
    def is_channels_last(self) -> bool:
        return any(x in self.outputs for x in _fastest_first((*self.outputs, *self.positions), self.walked)[:1])

    @cached_property
    def group_size(self) -> int:
        """A group's input channels times its output channels."""
        own = [loop for loop in self.outputs if self.factors and loop not in self.factors[0].variables]
        return _volume(self.extents, (*self.inputs, *own)) if self.factors else 1


def match(graph: Graph) -> list[Convolution] | None:
    """One for each store, in order."""
    reductions = graph.reductions
    if graph.signature.grouped or not reductions or not all(map(_is_plain_product, reductions)):
        return None
    found = [_of_store(graph, store) for store in graph.stores]
    matched = [x for x in found if x]
    sums = [x for x in matched if x.factors]
    fits = len(matched) == len(found) and len(sums) == len(reductions) and len({x.total.type for x in sums}) == 1
    if not fits:
        return None
    is_convolution = any(x.taps or _is_interleaved(x) for x in sums) or _is_grouped_image(reductions[0], sums[0])
    return matched if is_convolution else None


def _is_grouped_image(reduction: Reduction, found: Convolution) -> bool:
    """Whether it is a grouped convolution in which nothing slides, as it has one tap or one position.

    That differs from a batch of GEMMs only in that the groups are not the slowest axis in memory.
    """
    image, units = (
        loads(found.factors[0])[0].offset,
        [*reduction.kept.values(), *reduction.over.values()].count(index(1)),
    )
    slowest = _fastest_first(_loops_of(found), image)[-1:]
    groups = {loop for loop in found.outputs if loop in image.variables}
    return units >= 2 and bool(groups) and groups.isdisjoint(slowest)


def _is_interleaved(found: Convolution) -> bool:
    """Whether it is the gradient of an input whose windows do not overlap. It sums no taps, as each element has one."""
    own = set(found.outputs) - found.factors[0].variables
    return any(x.variables & own and x.variables & set(found.positions) for x in found.store.coordinates)


def _is_plain_product(reduction: Reduction) -> bool:
    if not reduction.is_contraction or reduces(reduction.term, reduction.start):
        return False
    term = reduction.term
    is_product = is_op(term, "arith.mulf", "arith.muli")
    return (
        is_product and all(map(loads, term.operands)) and 0 not in (*reduction.kept.values(), *reduction.over.values())
    )


def _of_store(graph: Graph, store: Store) -> Convolution | None:
    if 0 in store.loops.values() or len(uses := reduces(store.value)) > 1:
        return None
    if not uses:
        store = replace(store, loops=_running(store.loops))
        loops, total = tuple(_fastest_first(store.loops, store.offset)), Supplied(store.value.type, "sum")
        return Convolution({}, (), total, store, {}, loops[1:], outputs=loops[:1]) if loops else None
    reduction = uses[0].reduction
    if not uses[0].mask.is_always or (values := inverse(uses[0].at, reduction.kept, store.loops)) is None:
        return None
    kept, over, factors = _running(reduction.kept), _running(reduction.over), reduction.term.operands
    if not all(_is_affine(x, {**kept, **over}) for x in indices_of(*factors)):
        return None
    if not {load.tensor for load in loads(*factors)} <= {p.name for p in graph.signature.tensors}:
        return None
    matrix_operands(reduction)
    total, start = Supplied(reduction.term.type, "sum", frozenset(kept)), reduction.start
    is_zero = isinstance(start, Constant) and start.is_zero
    result = total if is_zero else Apply(total.type, reduction.combiner, operands=(start, total))
    hole = Supplied(total.type, "hole")
    moved = replace(store, value=replaced(store.value, {uses[0]: hole})).over(kept, values)
    shapes = {load.tensor: graph.shape_of(load.tensor) for load in loads(*factors)}
    found = Convolution(over, factors, total, replace(moved, value=replaced(moved.value, {hole: result})), shapes)
    swapped = replace(found, factors=factors[::-1])
    return _sorted(max(found, swapped, key=lambda x: (bool(_windows(x)), _volume(x.extents, _loops_of(x)))))


def _loops_of(found: Convolution) -> list[str]:
    """Those that the image depends on."""
    return [loop for loop in found.extents if loop in found.factors[0].variables]


def _windows(found: Convolution) -> list[tuple[str, str]]:
    """Each kept loop and summed loop that add up to one coordinate of the image."""
    image, other = found.factors
    coordinates = [x.variables for load in loads(image) for x in load.coordinates]
    own = [loop for loop in found.kept if loop not in other.variables]
    return [(x, y) for x in own for y in found.over if any({x, y} <= names for names in coordinates)]


def _sorted(found: Convolution) -> Convolution | None:
    (image, other), windows, extents = found.factors, _windows(found), found.extents
    own = [loop for loop in found.kept if loop not in other.variables]
    if _keeps_positions(found, own, windows):
        positions, taps = own, {tap for _, tap in windows}
    else:
        positions, taps = list(found.over), {tap for tap, _ in windows}
    outputs = [loop for loop in found.kept if loop in other.variables]
    inputs = [loop for loop in extents if loop not in (*positions, *taps, *outputs)]
    if not all(extents[loop].is_constant for loop in extents if loop not in positions):
        return None
    source, found = loads(image)[0].offset, replace(found, positions=tuple(positions))
    lists = map(_fastest_first, (positions, taps, inputs, outputs), (found.walked, source, source, found.walked))
    return Convolution(found.over, found.factors, found.total, found.store, found.shapes, *map(tuple, lists))


def _keeps_positions(found: Convolution, own: Sequence[str], windows: Sequence[tuple[str, str]]) -> bool:
    """A convolution and its filter's gradient are the same sum. Only the sizes tell positions from taps.

    The window's longer loop is usually the position. But a depthwise filter may be larger than its image.
    """
    kept, summed = (_volume(found.extents, {pair[side] for pair in windows}) for side in (0, 1))
    image = found.factors[0].variables
    is_depthwise = _volume(found.kept, found.kept.keys() - image) <= 2 and image & found.kept.keys() != set(own)
    if is_depthwise or kept == summed:
        kept, summed = _volume(found.kept, own), _volume(found.over, found.over)
    return kept >= summed and all(extent.is_constant for extent in found.over.values())


def _running(loops: Loops) -> dict[str, Index]:
    return {name: extent for name, extent in loops.items() if extent != 1}


def _volume(extents: Loops, loops: Iterable[str]) -> int:
    return math.prod(int(extents[x]) if extents[x].is_constant else NOMINAL_SIZE for x in loops)


def _fastest_first(loops: Iterable[str], offset: Index) -> list[str]:
    """Ties go by name, so that the order does not depend on that of a set."""
    return fastest_first(sorted(loops), offset)


def indices_of(*roots: Node) -> Iterator[Index]:
    """All that the expressions' values depend on, beside memory."""
    for node in walk(roots):
        if isinstance(node, Load | Test):
            yield from (x for test in node.mask.tests for x in test)
        if isinstance(node, Load | Position):
            yield node.offset if isinstance(node, Load) else node.index


def _is_affine(x: Index, loops: Loops) -> bool:
    moving = ([atom for atom in monomial if atom.alone.variables & loops.keys()] for monomial in x.terms)
    return not x.lookups and all(len(atoms) <= 1 and not any(atom.function for atom in atoms) for atoms in moving)
