"""The graph's expressions as tiles."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.graph.function import Store
from ck_mlir.pipelines.tiled.graph.nodes import Load, Node, walk
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.view import Point, View, write_run
from ck_mlir.symbolic import ALWAYS, Index, Mask


class Access(NamedTuple):
    """The arguments of `GlobalMemory.load`."""

    tensor: str
    offset: Index
    mask: Mask
    elements: int


class TileView:
    """Evaluates expressions for the tile at `origin`. What does not vary along an axis is computed once for it.

    `known` holds the tiles of the nodes that have been evaluated, and of those that the kernel computes itself.
    """

    def __init__(
        self,
        kernel: KernelBuilder,
        layout: Layout,
        axis: str,
        width: int,
        origin: Point,
        known: Mapping[Node, Tile] = {},
        used: Mask = ALWAYS,
    ) -> None:
        """Memory is accessed in runs of up to `width` along `axis`. Where `used` fails, values may be anything."""
        self._kernel, self.layout, self._axis, self.width, self._origin = kernel, layout, axis, width, origin
        self.known, self._used = dict(known), used
        self._fetched: dict[Load, list[list[Value]]] = {}
        self._view = functools.cache(self._new_view)

    def layout_of(self, variables: Iterable[str]) -> Layout:
        return self.layout.without(*self.layout.axes.difference(variables))

    def _width_in(self, layout: Layout) -> int:
        return self.width if self._axis in layout.axes else 1

    def _new_view(self, layout: Layout, *loads: Load) -> View:
        return View(self._kernel, loads, self._axis, self._width_in(layout), self._used)

    def _points(self, layout: Layout) -> list[Point]:
        """Where each of this thread's runs starts."""
        starts = range(0, layout.register_count, self._width_in(layout))
        return [layout.at(self._kernel.thread, register).from_origin(self._origin) for register in starts]

    def fetch(self, loads: Iterable[Load]) -> list[Value]:
        """Start these loads now. The result is for a loop to carry to `receive`."""
        words = []
        for load in loads:
            layout = self.layout_of(load.variables)
            self._fetched[load] = list(map(self._view(layout, load).fetch, self._points(layout)))
            words += [word for run in self._fetched[load] for word in run]
        return words

    def accesses(self, loads: Iterable[Load]) -> Iterator[Access]:
        """Those that `fetch` would make, in its order, for loads that advance along the axis."""
        for load in loads:
            layout = self.layout_of(load.variables)
            view = self._view(layout, load)
            for at in self._points(layout):
                yield from (Access(load.tensor, *access, view.lengths[load]) for access in view.accesses(load, at))

    def receive(self, loads: Iterable[Load], words: Iterator[Value]) -> None:
        """Take what `fetch` started for this very tile."""
        for load in loads:
            layout = self.layout_of(load.variables)
            view = self._view(layout, load)
            accesses = range(view.count // view.lengths[load])
            self._fetched[load] = [[next(words) for _ in accesses] for _ in range(layout.register_count // view.count)]

    def start_over(self, keep: Callable[[Node], bool]) -> None:
        """Compute all else again from the loaded words, which take fewer registers than their f32 values."""
        self.known = {node: tile for node, tile in self.known.items() if keep(node)}
        for runs in self._fetched.values():
            runs[:] = [[x if _is_narrow(x) else self._kernel.opaque(x) for x in run] for run in runs]

    def evaluate(self, root: Node) -> Tile:
        layout, vector_nodes = self.layout_of(root.variables), []
        for node in [node for node in walk([root], stop=self.known) if node not in self.known]:
            if self._width_in(own := self.layout_of(node.variables)) == self._width_in(layout) > 1 or own == layout:
                vector_nodes.append(node)
            else:
                self._compute([node], own)
        self._compute(vector_nodes, layout)
        return self.known[root]

    def _compute(self, nodes: Sequence[Node], layout: Layout) -> None:
        """Run by run, so that few values are live at a time. Runs that share a broadcast one follow each other."""
        plain, points = self._view(layout), self._points(layout)
        given = dict.fromkeys(x for node in nodes for x in node.operands if x in self.known)
        runs = {node: self.known[node].broadcast(layout, plain.count).runs for node in given}
        layouts = {node: self.layout_of(node.variables) for node in nodes}
        computed: dict[Node, dict[int, Value]] = {node: {} for node in nodes}

        def own_run(node: Node, run: int) -> int:
            return layouts[node].registers_for(layout)[run * plain.count] // plain.count

        for run in sorted(range(len(points)), key=lambda run: int(layout.at(0, run * plain.count)[self._axis])):
            values = {node: runs[node][run] for node in given}
            for node in nodes:
                if (own := own_run(node, run)) not in computed[node]:
                    operands = [values[operand] for operand in node.operands]
                    computed[node][own] = (
                        self._loaded(node, own, points[run])
                        if isinstance(node, Load)
                        else plain.compute(node, points[run], operands)
                    )
                values[node] = computed[node][own]
        for node, found in computed.items():
            self.known[node] = Tile(self._kernel, layouts[node], [found[run] for run in sorted(found)])

    def _loaded(self, load: Load, run: int, at: Point) -> Value:
        view = self._view(self.layout_of(load.variables), load)
        return view.finish(at, self._fetched[load][run] if load in self._fetched else view.fetch(at))[0]

    def store(self, store: Store, tile: Tile, mask: Mask = ALWAYS) -> None:
        """Where several threads hold an element, one of them writes it."""
        layout = self.layout_of(store.loops)
        mask &= layout.is_first_copy(self._kernel.thread)
        for at, run in zip(self._points(layout), tile.broadcast(layout, self._width_in(layout)).runs, strict=True):
            write_run(self._kernel, store, at, self._axis, mask, run)


def _is_narrow(word: Value) -> bool:
    return bool(getattr(word.type, "width", 32) < 32)
