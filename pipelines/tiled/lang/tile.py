"""Tiles: values that a workgroup holds in its registers, with a layout that says where.

Operators work element by element, and broadcast by axis name. So a formula is written as it would be in numpy:

    weights = (scores - scores.reduce("arith.maximumf", "key")).each(kernel.exp2)
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from iree.compiler.dialects import arith

from ck_mlir import mlir
from ck_mlir.mlir import Type, Value
from ck_mlir.pipelines.tiled.lang import reduction, vectors
from ck_mlir.pipelines.tiled.lang.builder import Builder
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Digit, Layout, place_values
from ck_mlir.pipelines.tiled.lang.reduction import Mailbox
from ck_mlir.symbolic import Index, Varies, index, within


@dataclass(frozen=True, eq=False)
class Tile:
    kernel: KernelBuilder
    layout: Layout
    runs: Sequence[Value]  # this thread's registers in order, as vectors of one length

    @classmethod
    def full(cls, kernel: KernelBuilder, layout: Layout, number: float, element: Type, width: int = 1) -> Tile:
        run = mlir.constant(number, vectors.of(width, element))
        return cls(kernel, layout, [run] * (layout.register_count // width))

    @property
    def width(self) -> int:
        return vectors.length(self.runs[0])

    @property
    def element_type(self) -> Type:
        return self.runs[0].type.element_type

    def holding(self, runs: Sequence[Value]) -> Tile:
        """A tile of the same layout with other values, such as those that a loop carries."""
        return replace(self, runs=runs)

    def renamed(self, **names: str) -> Tile:
        return replace(self, layout=self.layout.renamed(names))

    def broadcast(self, layout: Layout, width: int) -> Tile:
        """In a layout that has further axes, or its registers in another order. No element changes thread."""
        if (layout, width) == (self.layout, self.width):
            return self
        sources, gather = self.layout.registers_for(layout), functools.cache(self._gather)
        return Tile(self.kernel, layout, [gather(sources[i : i + width]) for i in range(0, len(sources), width)])

    def to(self, layout: Layout) -> Tile:
        """In a layout that has its registers in another order, or in which pairs of lanes hold both their elements.

        Any other change of layout goes through a `SharedTile`.
        """
        tile = self
        if not self.layout.same_threads(layout):
            for number, (own, wanted) in enumerate(zip(self.layout.threads, layout.threads, strict=True)):
                tile = tile if own == wanted else tile._shared_in_pairs(number)
        return tile.broadcast(layout, self.width)

    def _shared_in_pairs(self, number: int) -> Tile:
        """The two lanes that differ in that thread digit each get the other's elements too."""
        kernel, threads = self.kernel, list(self.layout.threads)
        digit, distance = list(place_values(threads))[number]
        assert digit.size == 2 and distance < kernel.target.wave_size, f"{digit} is not a pair of lanes"
        is_first, pairs = kernel.builder.test(within(kernel.thread // distance % 2, 1)), []
        for run in self.runs:
            bits = vectors.bitcast(run, mlir.integer(self.width * self.element_type.width))
            other = vectors.bitcast(kernel.exchange(bits, distance), run.type)
            pairs.append((arith.select(is_first, run, other), arith.select(is_first, other, run)))
        threads[number] = Digit(None, 2)
        runs = [pair[i] for i in (0, 1) for pair in pairs]
        return Tile(kernel, Layout((*self.layout.registers, digit), tuple(threads)), runs)

    def with_longer_runs(self, axis: str, width: int) -> Tile:
        """Lanes that hold neighbouring runs trade some, until each has runs of up to `width` along `axis`."""
        tile = self
        while tile.width < width and tile.width * tile.element_type.width in (32, 64):
            traded = tile._traded(axis)
            if traded is None:
                break
            tile = traded
        return tile

    def _traded(self, axis: str) -> Tile | None:
        """Of each two runs, a lane keeps one, and gets its neighbour's part of the same place."""
        kernel, layout, width = self.kernel, self.layout, self.width
        lanes = [x for x in place_values(layout.threads) if (x[0].axis, x[0].stride) == (axis, width)]
        later = [x for x in layout.registers if x.axis == axis and x.stride > width and x.size % 2 == 0]
        if layout.vector_width(axis) != width or not (lanes and later) or lanes[0][1] >= kernel.target.wave_size:
            return None
        (lane, distance), pair, others = lanes[0], Digit(axis, 2, later[0].stride), list(layout.registers)
        others[others.index(later[0])] = Digit(axis, later[0].size // 2, 2 * pair.stride)
        run = Layout().in_registers(axis, width).registers
        others = [x for x in others if x.size > 1 and not (x.axis == axis and x.stride < width)]
        runs = self.broadcast(replace(layout, registers=(*run, pair, *others)), width).runs
        is_first, joined = kernel.builder.test(within(kernel.thread // distance % 2, 1)), []
        for first, second in zip(runs[::2], runs[1::2], strict=True):
            given = vectors.bitcast(
                arith.select(is_first, second, first), mlir.integer(width * self.element_type.width)
            )
            got = vectors.bitcast(kernel.exchange(given, distance), first.type)
            joined.append(vectors.join([arith.select(is_first, first, got), arith.select(is_first, got, second)]))
        halves = pair, Digit(axis, lane.size // 2, 2 * width)
        threads = [x for digit in layout.threads for x in (halves if digit == lane else [digit]) if x.size > 1]
        return Tile(kernel, Layout((Digit(axis, 2 * width, 1), *others), tuple(threads)), joined)

    def grouped(self, extents: Mapping[str, int]) -> Tile:
        """With one run for each part of these extents."""
        inner, outer = self.layout.split(extents)
        return self.broadcast(replace(self.layout, registers=inner.registers + outer.registers), inner.register_count)

    def parts(self, extents: Mapping[str, int]) -> list[Tile]:
        """This thread's parts of these extents, in the order of the corners that `Layout.split` gives."""
        inner = self.layout.split(extents)[0]
        return [Tile(self.kernel, inner, [run]) for run in self.grouped(extents).runs]

    def _gather(self, registers: Sequence[int]) -> Value:
        runs, positions = zip(*(divmod(register, self.width) for register in registers), strict=True)
        used = list(dict.fromkeys(runs))
        if self.width == 1 and len(used) > 1:
            return vectors.pack([vectors.item(self.runs[run], 0) for run in runs])
        joined = vectors.join([self.runs[run] for run in used])
        return vectors.take(joined, [used.index(run) * self.width + i for run, i in zip(runs, positions, strict=True)])

    def map(self, function: Callable[..., Value], *others: Tile | float) -> Tile:
        """`function` on each run of this tile and the others. The one with most axes gives the layout."""
        tiles = [self, *(x if isinstance(x, Tile) else self._like(x) for x in others)]
        widest = max(tiles, key=lambda tile: len(tile.layout.axes))
        operands = [tile.broadcast(widest.layout, widest.width).runs for tile in tiles]
        return widest.holding(list(map(function, *operands)))

    def each(self, function: Callable[[Value], Value]) -> Tile:
        """`function` on each element, as a scalar."""
        return self.map(lambda run: vectors.pack(list(map(function, vectors.items(run)))))

    def _like(self, number: float) -> Tile:
        return Tile.full(self.kernel, self.layout, number, self.element_type, self.width)

    def combine(self, name: str, other: Tile | float) -> Tile:
        """By the binary op of that name."""
        return self.map(functools.partial(vectors.combine, name), other)

    def __add__(self, other: Tile | float) -> Tile:
        return self.combine("arith.addf", other)

    def __sub__(self, other: Tile | float) -> Tile:
        return self.combine("arith.subf", other)

    def __mul__(self, other: Tile | float) -> Tile:
        return self.combine("arith.mulf", other)

    def scaled_plus(self, factor: Tile, term: Tile) -> Tile:
        """`self * factor + term`, rounded once."""
        return self.map(lambda *runs: mlir.create("llvm.intr.fma", runs[0].type, *runs), factor, term)

    def folded(self, combiner: str, axis: str, width: int) -> Tile:
        """As `reduce_registers`, but `width` neighbours along the axis stay apart, for vector instructions."""
        if width == 1:
            return self.reduce_registers(combiner, axis)
        apart, beyond = (
            tuple(x for x in part.registers if x.axis == axis) for part in self.layout.split({axis: width})
        )
        others = self.layout.without(axis).registers
        runs = self.broadcast(replace(self.layout, registers=apart + beyond + others), width).runs
        count = Layout(beyond).register_count
        totals = [reduction.pairwise(combiner, runs[i : i + count]) for i in range(0, len(runs), count)]
        return Tile(self.kernel, replace(self.layout, registers=apart + others), totals)

    def reduce_registers(self, combiner: str, axis: str) -> Tile:
        """Each thread's own part of a reduction. `reduce` finishes it, so a loop need not exchange anything."""
        kept = replace(self.layout, registers=self.layout.without(axis).registers)
        targets = Layout(kept.registers).registers_for(Layout(self.layout.registers))
        terms: list[list[Value]] = [[] for _ in range(kept.register_count)]
        for register, target in enumerate(targets):
            terms[target].append(vectors.item(self.runs[register // self.width], register % self.width))
        return Tile(self.kernel, kept, [vectors.pack([reduction.pairwise(combiner, x)]) for x in terms])

    def reduce(self, combiner: str, axis: str, mailbox: Mailbox | None = None) -> Tile:
        """Along `axis`, in a fixed order: registers, then lanes, then waves. Only waves need a mailbox."""
        own = [vectors.item(run, 0) for run in self.reduce_registers(combiner, axis).runs]
        totals = reduction.across_threads(self.kernel, self.layout, axis, combiner, own, mailbox)
        return Tile(self.kernel, self.layout.without(axis), [vectors.pack([total]) for total in totals])


@dataclass
class TileLoop:
    """Inside the loop, `tiles` and `values` are carried in and may be replaced. After it, they are its results."""

    index: Index
    tiles: list[Tile]
    values: list[Value]

    def _flat(self) -> list[Value]:
        return [*(run for tile in self.tiles for run in tile.runs), *self.values]

    def _hold(self, flat: Sequence[Value]) -> None:
        remaining = iter(flat)
        self.tiles = [tile.holding(list(itertools.islice(remaining, len(tile.runs)))) for tile in self.tiles]
        self.values = list(remaining)


@contextmanager
def carrying(
    builder: Builder,
    start: Index | int,
    stop: Index | int,
    tiles: Sequence[Tile],
    values: Sequence[Value] = (),
    varies: Varies = Varies.STEP,
) -> Iterator[TileLoop]:
    """A loop that carries tiles, and plain values such as loads in flight."""
    carried = TileLoop(index(start), list(tiles), list(values))
    with builder.loop(start, stop, carry=carried._flat(), varies=varies) as loop:
        carried.index = loop.index
        carried._hold(loop.values)
        yield carried
        loop.values = carried._flat()
    carried._hold(loop.values)
