"""Which operands of a convolution to repack, and the graph that reads the copies.

A copy has its channels last, and a multiple of 8 bytes of them. That serves NCHW, whose windows start at any element,
and three input channels. It costs one pass over the tensor, of which the main loop makes many.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ck_mlir.pipelines.tiled.graph.function import Graph, Store
from ck_mlir.pipelines.tiled.graph.loops import counter, counters, inverse, nominal_stride
from ck_mlir.pipelines.tiled.graph.nodes import Load, Reduction, loads, reduces, replaced
from ck_mlir.pipelines.tiled.kernels.contraction.match import match
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.pipelines.tiled.lang.tiling import contiguous_in
from ck_mlir.pipelines.tiled.lang.view import access_length
from ck_mlir.symbolic import Index, delinearize, index, linearize, product, variable, within

PLACE, CHANNEL = "_place", "_channel"  # the two axes of a copy
_WIDE_ENOUGH = 8  # bytes in one access
LEAST_PRODUCTS = 2**27  # with fewer, a second launch takes longer than it saves
LEAST_USES = 200  # products for each element of the tensor


@dataclass(frozen=True)
class Repacking:
    """One tensor's copy. Its channels are those of `axis`, with zeros after each group's."""

    source: Load  # any that reads the tensor
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    axis: int
    channels: int  # in a group
    padded: int

    @property
    def name(self) -> str:
        return f"_repacked_{self.source.tensor}"

    @property
    def _others(self) -> list[int]:
        """The other axes, the slowest first."""
        others = (axis for axis in range(len(self.shape)) if axis != self.axis)
        return sorted(others, key=lambda axis: -nominal(self.strides[axis]))

    @property
    def extents(self) -> dict[str, Index]:
        places = product(self.shape[axis] for axis in self._others)
        return {PLACE: places, CHANNEL: self.shape[self.axis] // self.channels * self.padded}

    @property
    def value(self) -> Load:
        """The copy's element at `PLACE` and `CHANNEL`."""
        place, channel = variable(PLACE), variable(CHANNEL)
        at = dict(zip(self._others, delinearize(place, [self.shape[axis] for axis in self._others]), strict=True))
        at[self.axis] = (channel // self.padded * self.channels + channel % self.padded).recombined()
        coordinates, source = tuple(at[axis] for axis in sorted(at)), self.source
        start = source.offset - _dot(source.coordinates, self.strides)
        offset, mask = (
            (start + _dot(coordinates, self.strides)).recombined(),
            within(channel % self.padded, self.channels),
        )
        return replace(source, coordinates=coordinates, offset=offset, mask=mask)

    def load(self, old: Load, loop: str, count: Index) -> Load:
        """The same element of the copy. `loop` steps through a group's channels, and `count` is its new counter."""
        group = old.coordinates[self.axis].substitute({loop: 0}) // self.channels
        at = (*(old.coordinates[axis] for axis in self._others), group * self.padded + count)
        offset = linearize(at, (*(self.shape[axis] for axis in self._others), self.extents[CHANNEL]))
        return replace(old, tensor=self.name, coordinates=at, offset=offset)


def _dot(coordinates: Sequence[Index], strides: Sequence[Index]) -> Index:
    return sum((x * stride for x, stride in zip(coordinates, strides, strict=True)), index(0))


def repacked(graph: Graph) -> tuple[Graph, list[Repacking]]:
    """The graph as it is, and no copies, unless it is a convolution that gains by them."""
    copies: list[Repacking] = []
    if not _is_convolution(graph):
        return graph, copies
    # A copy changes the order of the sum, and may so make the other operand's loads narrow.
    while step := next(filter(None, (_with_copy(graph, tensor) for tensor in _narrow_tensors(graph))), None):
        graph, copies = step[0], copies + step[1]
    return graph, copies


def _is_convolution(graph: Graph) -> bool:
    def has_plain_factors(x: Reduction) -> bool:
        is_plain = len(x.factors) == 2 and all(isinstance(y, Load) and y.type.width in (8, 16) for y in x.factors)
        return is_plain and set(loads(x.term)) == set(x.factors) and not reduces(x.term, x.start)

    reductions = graph.reductions
    if graph.signature.grouped or not reductions or not all(map(has_plain_factors, reductions)):
        return False
    tensors = {tuple(load.tensor for load in loads(*x.factors)) for x in reductions}
    has_lookups = any(load.offset.lookups for x in reductions for load in loads(*x.factors))
    axes = ((x, y.variables) for x in reductions for load in loads(*x.factors) for y in load.coordinates)
    has_window = any(names & x.over.keys() and names & x.kept.keys() for x, names in axes)
    is_image = has_window or all(len(load.coordinates) > 3 for load in loads(*reductions[0].factors))
    return is_image and not has_lookups and [len(set(x)) for x in tensors] == [2] and products(graph) >= LEAST_PRODUCTS


def nominal(x: Index) -> int:
    """Run-time sizes count as large."""
    return nominal_stride(x * variable(PLACE), PLACE)


def products(graph: Graph) -> int:
    return sum(nominal(product((*x.kept.values(), *x.over.values()))) for x in graph.reductions)


def _narrow_tensors(graph: Graph) -> Iterator[str]:
    """Those of the signature that the main loop would load in small pieces, and often."""
    own = {p.name for p in graph.signature.tensors}
    for problem in (x for x in match(graph) or () if x.operands):
        for which, load in enumerate(problem.operands or ()):
            if isinstance(load, Load) and load.tensor in own:
                size = access_length(load, contiguous_in(problem, which)) * load.type.width // 8
                uses = products(graph) / max(nominal(product(graph.shape_of(load.tensor))), 1)
                if size < _WIDE_ENOUGH and uses >= LEAST_USES:
                    yield load.tensor


def _factor(reduction: Reduction, tensor: str, is_other: bool = False) -> Load:
    return next(load for load in loads(*reduction.factors) if (load.tensor == tensor) != is_other)


def _channel_loop(reduction: Reduction, load: Load, axis: int) -> str | None:
    """The loop through a group's channels, if the axis is just that, or that and the group."""
    extents, x = {**reduction.kept, **reduction.over}, load.coordinates[axis]
    own = counters(extents)
    if not x.variables <= own.keys() or x.variables & load.mask.variables:
        return None
    for loop in (loop for loop in x.variables if extents[loop].is_constant):
        if x in (own[loop] + group * extents[loop] for group in (index(0), *(own[y] for y in x.variables - {loop}))):
            return loop
    return None


def _best_axis(graph: Graph, tensor: str) -> int | None:
    """Of those that no window slides along, the one that needs the least padding."""
    first = graph.reductions[0]
    load, other = _factor(first, tensor), _factor(first, tensor, is_other=True)
    sliding = {
        name
        for factor in (load, other)
        for axis, x in enumerate(factor.coordinates)
        for name in (() if _channel_loop(first, factor, axis) else x.variables)
    }
    loops = {axis: loop for axis in range(len(load.coordinates)) if (loop := _channel_loop(first, load, axis))}
    slowest = max(range(len(load.coordinates)), key=lambda axis: nominal(graph.strides_of(tensor)[axis]))

    def is_channel(axis: int) -> bool:
        loop = loops[axis]
        if loop in sliding or (loop in first.kept and loop in other.variables):
            return False
        return axis != slowest or nominal_stride(other.offset, loop) == 1

    def waste(axis: int) -> tuple[float, int]:
        channels = int({**first.kept, **first.over}[loops[axis]])
        return _padded(channels, load) / channels, -channels

    return min(filter(is_channel, loops), key=waste, default=None)


def _padded(channels: int, load: Load) -> int:
    size = load.type.width // 8
    unit = (_WIDE_ENOUGH if channels * size <= _WIDE_ENOUGH else WIDEST) // size
    return channels + -channels % unit


def _with_copy(graph: Graph, tensor: str) -> tuple[Graph, list[Repacking]] | None:
    """The graph that reads a copy of the tensor. If it sums over padded channels, the other operand is copied too."""
    first = graph.reductions[0]
    if (axis := _best_axis(graph, tensor)) is None:
        return None
    load, other = _factor(first, tensor), _factor(first, tensor, is_other=True)
    loop, axes = _channel_loop(first, load, axis), {tensor: axis}
    channels = int({**first.kept, **first.over}[str(loop)])
    if (padded := _padded(channels, load)) > channels and loop in first.over:
        shared = [x for x in range(len(other.coordinates)) if _channel_loop(first, other, x) == loop]
        if len(shared) != 1 or all(p.name != other.tensor for p in graph.signature.tensors):
            return None
        axes[other.tensor] = shared[0]
    copies = [
        Repacking(_factor(first, name), graph.shape_of(name), graph.strides_of(name), axis, channels, padded)
        for name, axis in axes.items()
    ]
    stores = [_reading(copies, store) for store in graph.stores]
    is_whole = all(stores) and all(x.shape[x.axis].is_constant and int(x.shape[x.axis]) % channels == 0 for x in copies)
    return (replace(graph, stores=tuple(filter(None, stores))), copies) if is_whole else None


def _reading(copies: Sequence[Repacking], store: Store) -> Store | None:
    """The store, with its sum reading the copies. None where that cannot be stated."""
    if len(uses := reduces(store.value)) != 1:
        return None if uses else store
    old, channels, padded = uses[0].reduction, copies[0].channels, index(copies[0].padded)
    sources = [_factor(old, copy.source.tensor) for copy in copies]
    loop, *others = {_channel_loop(old, load, copy.axis) for load, copy in zip(sources, copies, strict=True)}
    if loop is None or others or {**old.kept, **old.over}[loop] != channels or loop in old.start.variables:
        return None
    count = counter(loop, padded)
    moved = {load: copy.load(load, loop, count) for load, copy in zip(sources, copies, strict=True)}
    kept, over = ({name: padded if name == loop else x for name, x in loops.items()} for loops in (old.kept, old.over))
    factors = tuple(moved.get(x, x) for x in loads(*old.factors))
    new = replace(old, kept=kept, over=over, term=replaced(old.term, moved), factors=factors)
    if kept == old.kept:
        return replace(store, value=replaced(store.value, {uses[0]: replace(uses[0], reduction=new)}))
    # The result has padding too, which is not stored.
    if loads(store.value) or (values := inverse(uses[0].at, old.kept, store.loops)) is None:
        return None
    store = store.over(old.kept, values)
    store = replace(store, mask=store.mask & within(variable(loop), channels)).over(kept, {loop: count})
    (use,) = reduces(store.value)
    return replace(store, value=replaced(store.value, {use: replace(use, reduction=new, at=counters(kept))}))
