"""What a graph or its GEMM views say, computed one element at a time. No kernel is built."""

import functools
import itertools
import operator
from contextlib import contextmanager

import numpy as np
from iree.compiler import passmanager

from ck_mlir import declarations, mlir
from ck_mlir.pipelines.tiled.graph import nodes
from ck_mlir.pipelines.tiled.graph.gemm import BATCH, K, M, N
from ck_mlir.pipelines.tiled.graph.reader import read

OPS = {
    "arith.addf": operator.add,
    "arith.mulf": operator.mul,
    "arith.divf": operator.truediv,
    "arith.maximumf": np.maximum,
    "arith.minnumf": np.fmin,
    "arith.sitofp": float,
    "arith.select": lambda condition, x, y: x if condition else y,
}


@contextmanager
def graph_of(text):
    with mlir.context():
        module = mlir.parse(text)
        passmanager.PassManager.parse("builtin.module(linalg-generalize-named-ops)").run(module.operation)
        function = mlir.only_function(module)
        yield read(function, declarations.read_signature(function), {})


class Machine:
    """Its outputs start as NaN, and an access outside a tensor fails the test."""

    def __init__(self, graph, inputs, **sizes):
        self._sizes = sizes
        self.outputs = [np.full(p.tensor.shape_at(sizes), np.nan) for p in graph.signature.outputs]
        self._tensors = {p.name: x for p, x in zip(graph.signature, [*inputs, *self.outputs], strict=True)}

    def run_graph(self, graph):
        for store in graph.stores:
            for at in self._points(store.loops):
                self._store(store, at, {})
        return self.outputs

    def run_gemms(self, views):
        for view in views:
            for row in self._points({axis: view.extents[axis] for axis in (BATCH, M)}):
                terms = {x: [] for x in view.reductions}
                for at in self._points({N: view.extents[N]}, row):
                    steps = self._points({K: view.extents[K]}, at) if view.operands else ()
                    known = {view.sum: sum(np.prod([self._value(x, k, {}) for x in view.operands]) for k in steps)}
                    for store in view.stores:
                        self._store(store, at, known)
                    for reduction, values in terms.items():
                        values.append(self._value(reduction.value, at, known))
                for store in view.row_stores:
                    self._store(store, row, {x.result: functools.reduce(OPS[x.combiner], y) for x, y in terms.items()})
        return self.outputs

    def _points(self, loops, outer=None):
        for values in itertools.product(*(range(x.evaluate(self._sizes)) for x in loops.values())):
            yield self._sizes | (outer or {}) | dict(zip(loops, values, strict=True))

    def _place(self, access, at):
        tensor, place = self._tensors[access.tensor], tuple(x.evaluate(at) for x in access.coordinates)
        assert access.offset.evaluate(at) == (np.ravel_multi_index(place, tensor.shape) if place else 0)
        return tensor, place

    def _store(self, store, at, known):
        if _holds(store.mask, at):
            tensor, place = self._place(store, at)
            tensor[place] = self._value(store.value, at, known)

    def _value(self, root, at, known):
        values = dict(known)
        for node in nodes.walk([root]):
            if node not in values:
                values[node] = self._compute(node, at, [values[x] for x in node.operands])
        return values[root]

    def _compute(self, node, at, operands):
        match node:
            case nodes.Load():
                return operator.getitem(*self._place(node, at)) if _holds(node.mask, at) else 0
            case nodes.Reduce():
                return self._reduce(node, at) if _holds(node.mask, at) else np.nan
            case nodes.Constant():
                return node.value
            case nodes.Position():
                return node.index.evaluate(at)
            case nodes.Test():
                return _holds(node.mask, at)
        return OPS[node.name](*operands)

    def _reduce(self, use, at):
        reduction, kept = use.reduction, self._sizes | {name: x.evaluate(at) for name, x in use.at.items()}
        terms = (self._value(reduction.term, point, {}) for point in self._points(reduction.over, kept))
        return functools.reduce(OPS[reduction.combiner], terms, self._value(reduction.start, kept, {}))


def _holds(mask, at):
    return all(0 <= position.evaluate(at) < extent.evaluate(at) for position, extent in mask.tests)
