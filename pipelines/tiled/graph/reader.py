"""From a function to its graph: which loops write each output, and what they write."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ck_mlir.mlir import Operation, Value
from ck_mlir.pipelines.combiners import SUMS
from ck_mlir.pipelines.queries import body_of, yielded
from ck_mlir.pipelines.tiled.graph.elements import Elements
from ck_mlir.pipelines.tiled.graph.expressions import is_op
from ck_mlir.pipelines.tiled.graph.function import Graph, Store, Unsupported
from ck_mlir.pipelines.tiled.graph.loops import counters
from ck_mlir.pipelines.tiled.graph.nodes import Constant, Coordinates, Load, Node, Reduce, replaced, substituted
from ck_mlir.pipelines.tiled.graph.operations import after_reductions, is_undefined, producer
from ck_mlir.pipelines.tiled.graph.scalars import as_index, as_mask, is_simple
from ck_mlir.pipelines.tiled.graph.shapes import RESHAPES
from ck_mlir.signature import Parameter, Role, Signature
from ck_mlir.symbolic import ALWAYS, Index, Mask

_SCATTER = "iree_linalg_ext.map_store"
_PLACING = ("tensor.insert_slice", _SCATTER)  # each puts its first operand into its second


def read(function: Operation, signature: Signature, sizes: Mapping[str, Index]) -> Graph:
    """The function's linalg ops must be generics. `sizes` says what is known of run-time sizes, by their names."""
    reader = _Reader(function, signature, sizes)
    results = zip(signature.outputs, yielded(function), strict=True)
    stores = tuple(store for output, result in results for store in reader.stores(output, result))
    graph = Graph(signature, stores, sizes)
    outputs = {output.name for output in signature.outputs}
    for node in graph.nodes:
        if isinstance(node, Load) and node.tensor in outputs:
            raise Unsupported(f"the output {node.tensor} is read, other than to add to it; pass it as an input too")
    return graph


class _Reader:
    """A store's loops are its output's axes, but for two cases in which an op's own axes say more.

    A result that comes from a reduction is written over its axes before any last reshapes. And an output into which
    such results are inserted or scattered, or which keeps some of its old contents, is written part by part.
    """

    def __init__(self, function: Operation, signature: Signature, sizes: Mapping[str, Index]) -> None:
        self._elements = Elements(function, signature, sizes)
        self._shapes = self._elements.shapes
        self._memory = {p.name: argument for p, argument in zip(signature, body_of(function).arguments, strict=False)}
        self._from_reductions = after_reductions(function)

    def stores(self, output: Parameter, result: Value) -> list[Store]:
        stores = list(self._parts(output, result))
        if output.role is not Role.ACCUMULATE:
            return stores
        if len(stores) > 1:
            # Where parts overlap, the later one replaces the earlier, but atomic adds would keep both.
            raise Unsupported(f"{output.name} is accumulated into in several parts")
        return [_as_addition(store, output) for store in stores]

    def _parts(self, output: Parameter, result: Value) -> Iterator[Store]:
        ops, base = _last_ops(result, (*RESHAPES, *_PLACING))
        placing = [op for op in ops if op.name in _PLACING]
        keeps_old = output.name in self._memory and base == self._memory[output.name]
        if not (keeps_old or any(op.name == _SCATTER or op.operands[0] in self._from_reductions for op in placing)):
            (ops, base), placing = _last_ops(result, RESHAPES), []
        reshapes = [op for op in ops if op.name in RESHAPES]
        if base in self._from_reductions:
            yield self._forwards(output, base, None, reshapes)
        elif not (placing and is_undefined(base)):
            background = self._backwards(output, result, base, reshapes)
            if not (placing and _is_old(background.value, background)):
                yield background
        for op in reversed(ops):
            if op.name in RESHAPES:
                reshapes.pop()
            else:
                yield self._forwards(output, op.operands[0], op, reshapes)

    def _backwards(self, output: Parameter, result: Value, source: Value, reshapes: Sequence[Operation]) -> Store:
        """`source`, which is `result` before the reshapes, written over the output's axes."""
        loops = self._elements.loops(self._shapes.of(result))
        at = tuple(counters(loops).values())
        value = self._elements.element(source, self._across(reshapes, at, to_source=True))
        return Store(output.name, loops, at, self._shapes.offset(output, at), ALWAYS, value)

    def _forwards(self, output: Parameter, source: Value, op: Operation | None, reshapes: Sequence[Operation]) -> Store:
        """`source`, written over its own axes to where `op` and then the reshapes put it."""
        loops = self._elements.loops(self._shapes.of(source))
        own = tuple(counters(loops).values())
        at, mask = self._placed(op, own) if op else (own, ALWAYS)
        at = self._across(reshapes[::-1], at, to_source=False)
        return Store(output.name, loops, at, self._shapes.offset(output, at), mask, self._elements.element(source, own))

    def _placed(self, op: Operation, at: Coordinates) -> tuple[Coordinates, Mask]:
        if op.name != _SCATTER:
            return self._shapes.in_whole(op, op.operands[0], at), ALWAYS
        *positions, condition = self._elements.region(op, at)
        if (mask := as_mask(condition)) is None:
            raise Unsupported("a scatter's mask is not a conjunction of comparisons of positions")
        return tuple(map(as_index, positions)), mask

    def _across(self, reshapes: Sequence[Operation], at: Coordinates, to_source: bool) -> Coordinates:
        for op in reshapes:
            at = self._shapes.reshape(op, at, to_source)
            if not all(map(is_simple, at)):
                raise Unsupported("too many reshapes follow each other; merge them")
        return at


def _last_ops(value: Value, names: Sequence[str]) -> tuple[list[Operation], Value]:
    """The run of such ops that ends in `value`, the last first, and the tensor that it starts from."""
    ops = []
    while (op := producer(value)) and op.name in names:
        ops.append(op)
        value = op.operands[op.name in _PLACING]
    return ops, value


def _is_old(node: Node, store: Store) -> bool:
    """Whether it is the element that the store replaces."""
    return isinstance(node, Load) and (node.tensor, node.offset, node.mask) == (store.tensor, store.offset, ALWAYS)


def _added_to_old(value: Node, store: Store) -> Node | None:
    if is_op(value, *SUMS):
        terms = [x for x in value.operands if not _is_old(x, store)]
        return terms[0] if len(terms) == 1 else None
    if not (isinstance(value, Reduce) and value.reduction.combiner in SUMS and value.mask.is_always):
        return None
    from_zero = replace(value, reduction=replace(value.reduction, start=Constant(value.type, 0)))
    return from_zero if _is_old(substituted(value.reduction.start, value.at), store) else None


def _as_addition(store: Store, output: Parameter) -> Store:
    value = store.value
    while is_op(value, "arith.select") and value.operands[1] is value.operands[2]:
        value = value.operands[1]  # a choice between equals, which `tied` has made
    if (term := _added_to_old(value, store)) is None:
        raise Unsupported(f"{output.name} is accumulated into, but its new value is not its old one plus a term")
    if output.dtype.size == 1:
        raise Unsupported(f"{output.name} is accumulated into, but there is no atomic add of {output.dtype}")
    return replace(store, value=replaced(store.value, {value: term}), atomic=True)
