"""An expression's values at the points of a thread's patch. Points where windows overlap share theirs."""

from __future__ import annotations

import collections
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from iree.compiler import ir

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.graph.nodes import Apply, Load, Node, loads, walk
from ck_mlir.pipelines.tiled.kernels.direct.match import indices_of
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.pipelines.tiled.lang.view import Point, View
from ck_mlir.symbolic import ALWAYS, Index, Mask, index, within

Step = Mapping[str, int]  # from the origin, along each loop
_NO_AXIS = "_alone"


class _Moves:
    """Tells which steps lead some affine indices to the same values."""

    def __init__(self, indices: Iterable[Index], loops: Iterable[str]) -> None:
        slopes: dict[Hashable, dict[str, int]] = collections.defaultdict(dict)
        for number, x in enumerate(indices):
            for loop in x.variables.intersection(loops):
                for monomial, factor in (x.substitute({loop: 1}) - x.substitute({loop: 0})).terms.items():
                    slopes[number, monomial][loop] = factor
        self._slopes = [list(row.items()) for row in slopes.values()]

    def __call__(self, step: Step) -> tuple[int, ...]:
        return tuple([sum([step[loop] * factor for loop, factor in row]) for row in self._slopes])


class Patch:
    """Making one starts its loads, each as wide as the elements that are needed allow. Its indices must be affine."""

    def __init__(self, kernel: KernelBuilder, root: Node, origin: Point, steps: Sequence[Step]) -> None:
        self._kernel, self._root, self._origin = kernel, root, origin
        self._view, self._moves = View(kernel, [], _NO_AXIS, 1), _Moves(indices_of(root), origin)
        self._values: dict[Hashable, Value] = {}
        self._tests: dict[Hashable, Mask] = {}
        distinct: dict[Hashable, Step] = {self._moves(step): step for step in steps}
        self._elements: dict[Node, Any] = {load: self._fetch(load, distinct) for load in loads(root)}

    def __getitem__(self, step: Step) -> Value:
        if (key := self._moves(step)) not in self._values:
            at, values = {**self._at(step), _NO_AXIS: index(0)}, dict[Node, Value]()
            for node in walk([self._root]):
                if isinstance(node, Load):
                    run, position = self._elements[node][key]
                    values[node] = vectors.take(run, [position])
                elif isinstance(node, Apply) and len(node.operands) == 1 and node.operands[0] in self._elements:
                    run, position = self._elements[node.operands[0]][key]
                    values[node] = vectors.take(self._converted(node, run), [position])
                else:
                    values[node] = self._view.compute(node, at, [values[x] for x in node.operands])
            self._values[key] = vectors.item(values[self._root], 0)
        return self._values[key]

    def _converted(self, node: Apply, run: Value) -> Value:
        """A whole run at once, which takes fewer instructions than its elements one by one."""
        view = View(self._kernel, [], _NO_AXIS, vectors.length(run))
        return self._kernel.builder.once((node, run), lambda: view.compute(node, {}, [run]))

    def _at(self, step: Step) -> Point:
        return {loop: start + step[loop] for loop, start in self._origin.items() if loop in self._root.variables}

    def _fetch(self, load: Load, steps: Mapping[Hashable, Step]) -> dict[Hashable, tuple[Value, int]]:
        """For each step, the run that has its element, and where."""
        tests = [(test, _Moves(test, self._origin)) for test in load.mask.tests]
        lines: dict[tuple[Index, Mask], dict[int, list[Hashable]]] = collections.defaultdict(dict)
        for key, step in steps.items():
            offset, mask = load.offset.substitute(self._at(step)), ALWAYS
            for test, moves in tests:
                if (own := (test, moves(step))) not in self._tests:
                    self._tests[own] = within(*(x.substitute(self._at(step)) for x in test))
                mask &= self._tests[own]
            lines[offset - offset.constant_term, mask].setdefault(offset.constant_term, []).append(key)
        found: dict[Hashable, tuple[Value, int]] = {}
        for (start, mask), users in lines.items():
            most = math.gcd(WIDEST * 8 // load.type.width, *start.terms.values())
            for first, count in _aligned_runs(sorted(users), most):
                run = self._load(load, start + first, mask, count)
                found |= {key: (run, i) for i in range(count) for key in users[first + i]}
        return found

    def _load(self, load: Load, offset: Index, mask: Mask, count: int) -> Value:
        memory, run = self._kernel.memory, vectors.of(count, load.type)
        is_padding = any(position.high < 0 or (position - extent).low >= 0 for position, extent in mask.tests)
        # An integer's product with a known zero folds away, and LLVM might then drop the LDS that a launch states.
        if is_padding and isinstance(load.type, ir.FloatType):
            return mlir.constant(0, run)
        return vectors.bitcast(memory.load_or_zeros(load.tensor, offset, mask, count), run)


def _aligned_runs(places: Sequence[int], most: int) -> Iterator[tuple[int, int]]:
    """The fewest runs that are just these places, each of a power of two that divides its start."""
    done = 0
    while done < len(places):
        first, count = places[done], math.gcd(places[done], most)
        while done + count > len(places) or places[done + count - 1] != first + count - 1:
            count //= 2
        yield first, count
        done += count
