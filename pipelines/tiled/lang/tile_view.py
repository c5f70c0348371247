"""The graph's expressions as tiles."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.graph.function import Store
from ck_mlir.pipelines.tiled.graph.nodes import Load, Node, walk
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.view import Point, View, write_run
from ck_mlir.symbolic import ALWAYS, Mask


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
    ) -> None:
        """Memory is accessed in runs of up to `width` along `axis`."""
        self._kernel, self._layout, self._axis, self._width, self._origin = kernel, layout, axis, width, origin
        self.known = dict(known)
        self._fetched: dict[Load, list[list[Value]]] = {}

    def layout_of(self, variables: Iterable[str]) -> Layout:
        return self._layout.without(*self._layout.axes.difference(variables))

    def _width_in(self, layout: Layout) -> int:
        return self._width if self._axis in layout.axes else 1

    def _view(self, layout: Layout, *loads: Load) -> View:
        return View(self._kernel, loads, self._axis, self._width_in(layout))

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

    def receive(self, loads: Iterable[Load], words: Iterator[Value]) -> None:
        """Take what `fetch` started for this very tile."""
        for load in loads:
            layout = self.layout_of(load.variables)
            view = self._view(layout, load)
            accesses = range(view.count // view.lengths[load])
            self._fetched[load] = [[next(words) for _ in accesses] for _ in range(layout.register_count // view.count)]

    def evaluate(self, root: Node) -> Tile:
        layout, whole = self.layout_of(root.variables), []
        for node in walk([root], stop=self.known):
            if node in self.known:
                continue
            if self.layout_of(node.variables) == layout:
                whole.append(node)
            else:
                self._compute([node], self.layout_of(node.variables))
        self._compute(whole, layout)
        return self.known[root]

    def _compute(self, nodes: Sequence[Node], layout: Layout) -> None:
        """Run by run, so that few values are live at a time."""
        loads = [node for node in nodes if isinstance(node, Load)]
        self.fetch(load for load in loads if load not in self._fetched)
        views, plain = {load: self._view(layout, load) for load in loads}, self._view(layout)
        given = dict.fromkeys(x for node in nodes for x in node.operands if x in self.known)
        runs = {node: list(self.known[node].broadcast(layout, plain.count).runs) for node in given}
        runs |= {node: [] for node in nodes}
        for i, at in enumerate(self._points(layout) if nodes else ()):
            for node in nodes:
                if isinstance(node, Load):
                    runs[node] += views[node].finish(at, self._fetched[node][i])
                else:
                    runs[node].append(plain.compute(node, at, [runs[operand][i] for operand in node.operands]))
        self.known |= {node: Tile(self._kernel, layout, runs[node]) for node in nodes}

    def store(self, store: Store, tile: Tile, mask: Mask = ALWAYS) -> None:
        """Where several threads hold an element, one of them writes it."""
        layout = self.layout_of(store.loops)
        mask &= layout.is_first_copy(self._kernel.thread)
        for at, run in zip(self._points(layout), tile.broadcast(layout, self._width_in(layout)).runs, strict=True):
            write_run(self._kernel, store, at, self._axis, mask, run)
