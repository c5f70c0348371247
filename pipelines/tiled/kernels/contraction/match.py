"""Reading forwards: from each contraction of a function to the stores that depend on it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from iree.compiler import ir

from ck_mlir import mlir
from ck_mlir.dtypes import accumulator_for, f32, f64, i32
from ck_mlir.errors import OperandError
from ck_mlir.mlir import Operation, Value
from ck_mlir.pipelines.tiled.graph.elements import (
    RESHAPES,
    Coordinates,
    Elements,
    affine,
    as_mask,
    body,
    check_result_map,
    loops_at,
    maps,
    producer,
    reduction_loops,
    yielded,
)
from ck_mlir.pipelines.tiled.graph.nodes import Apply, Constant, Load, Node, Sum, loads, walk
from ck_mlir.pipelines.tiled.graph.problem import BATCH, K, M, N, Problem, Reduction, Store, Unsupported
from ck_mlir.pipelines.tiled.kernels.contraction.nest import Nest
from ck_mlir.signature import Parameter, Role, Signature
from ck_mlir.symbolic import ALWAYS, Index, Mask

_COMBINERS = ("addf", "addi", "maximumf", "minimumf", "maxnumf", "minnumf", "maxsi", "minsi")


@dataclass(frozen=True)
class _Write:
    nest: Nest
    at: Coordinates
    mask: Mask
    value: Node


@dataclass(frozen=True)
class _Patchwork:
    """A tensor that contractions have written parts of."""

    background: Callable[[Coordinates], Node]
    writes: tuple[_Write, ...] = ()


def read(function: Operation, signature: Signature, sizes: Mapping[str, Index]) -> list[Problem]:
    """The function as problems to run in order. Its linalg ops must be generics."""
    return _Reader(function, signature, sizes).problems()


def reductions(function: Operation) -> list[Operation]:
    """Its generics that reduce, contractions included."""
    operations = (op.operation for op in body(function).operations)
    return [op for op in operations if op.name == "linalg.generic" and reduction_loops(op)]


class _Reader:
    def __init__(self, function: Operation, signature: Signature, sizes: Mapping[str, Index]) -> None:
        self._function, self._signature = function, signature
        self._elements = Elements(dict(zip(body(function).arguments, signature, strict=False)), sizes)
        self._nests: list[Nest] = []
        self._nest_of: dict[Value, Nest] = {}
        self._patchworks: dict[Value, _Patchwork] = {}

    def problems(self) -> list[Problem]:
        for op in list(body(self._function).operations)[:-1]:
            self._visit(op.operation)
        if not self._nests:
            raise Unsupported("it has no contraction")
        backgrounds: list[Nest] = []
        for value, output in zip(yielded(self._function), self._signature.outputs, strict=True):
            if value in self._nest_of:
                at, node = self._elements.held[value]
                self._store(output, _Write(self._nest_of[value], at, ALWAYS, node))
                continue
            patchwork = self._patchwork(value)
            background = self._background(output, patchwork, self._elements.shape(value))
            if output.role is Role.ACCUMULATE and len(background) + len(patchwork.writes) > 1:
                # Where parts overlap, the later one replaces the earlier, but atomic adds would keep both.
                raise Unsupported(f"{output.name} is accumulated into in several parts")
            backgrounds += background
            for write in patchwork.writes:
                self._store(output, write)
        nests = [nest for nest in (*backgrounds, *self._nests) if nest.stores]
        outputs = {output.name for output in self._signature.outputs}
        if any(load.tensor in outputs for nest in nests for load in loads(*nest.roots)):
            raise Unsupported("an output is read, other than to add to it")
        return [nest.flattened() for nest in nests]

    def _visit(self, op: Operation) -> None:
        held = [i for i, x in enumerate(op.operands) if x in self._nest_of]
        if op.name == "linalg.generic" and reduction_loops(op):
            check_result_map(op)
            (self._reduction if held else self._contraction)(op)
        elif op.name == "linalg.generic" and held:
            self._elementwise(op, held[0])
        elif op.name in RESHAPES and held:
            at, node = self._elements.held[op.operands[0]]
            self._hold(op.result, self._nest_of[op.operands[0]], self._elements.reshape(op, at, False), node)
        elif op.name in RESHAPES and op.operands[0] in self._patchworks:
            self._reshape_patchwork(op)
        elif op.name in ("tensor.insert_slice", "iree_linalg_ext.map_store") and held == [0]:
            self._place(op)
        elif held and op.name != "tensor.dim":
            raise Unsupported(f"a contraction's result feeds a {op.name}")

    def _hold(self, value: Value, nest: Nest, at: Coordinates, node: Node) -> None:
        self._nest_of[value], self._elements.held[value] = nest, (at, node)

    def _contraction(self, op: Operation) -> None:
        if not is_multiply_add(op):
            raise Unsupported("a reduction is not a sum of products of two tensors")
        extents = {
            x.position: size
            for operand, results in zip(op.operands, maps(op), strict=True)
            for x, size in zip(results, self._elements.shape(operand) if results else (), strict=True)
            if isinstance(x, ir.AffineDimExpr)
        }
        if len(extents) < len(op.attributes["iterator_types"]):
            raise Unsupported("a loop of the contraction does not index any axis alone")
        nest = Nest([extents[i] for i in range(len(extents))], Sum(op.result.type.element_type))
        for loop in range(len(extents)):
            used = [any(_uses(x, loop) for x in results) for results in maps(op)[:2]]
            nest.axes[loop] = K if loop in reduction_loops(op) else BATCH if used[0] == used[1] else M if used[0] else N
        scope = self._elements.scope(op, nest.loops)
        a, b, start = (self._elements.scalar(x, scope) for x in body(op).arguments)
        self._check_types(a, b, nest.sum)
        if any(isinstance(node, Sum) for node in walk([a, b, start])):
            raise Unsupported("one contraction feeds another")
        nest.operands = a, b
        self._nests.append(nest)
        adder = "arith.addf" if mlir.dtype_of(nest.sum.type).is_float else "arith.addi"
        self._hold(op.result, nest, [affine(x, nest.loops) for x in maps(op)[2]], _started(nest.sum, start, adder))

    @staticmethod
    def _check_types(a: Node, b: Node, total: Node) -> None:
        try:
            usual = accumulator_for(mlir.dtype_of(a.type), mlir.dtype_of(b.type))
        except OperandError:
            usual = None
        if usual is None or mlir.element(usual) != total.type:
            raise Unsupported(f"no matrix instruction sums {a.type} times {b.type} in {total.type}")

    def _elementwise(self, op: Operation, operand: int) -> None:
        nest = self._nest_of[op.operands[operand]]
        loops = loops_at(op, operand, self._elements.held[op.operands[operand]][0])
        scope = self._elements.scope(op, loops)
        for i, (result, value) in enumerate(zip(op.results, yielded(op), strict=True)):
            at = [affine(x, loops) for x in maps(op)[i - len(op.results)]]
            loops_at(op, i - len(op.results), at)
            self._hold(result, nest, at, self._elements.scalar(value, scope))

    def _reduction(self, op: Operation) -> None:
        combiner, total = producer(yielded(op)[0]), body(op).arguments[len(op.operands) - 1]
        if op.operands[0] not in self._nest_of or is_multiply_add(op):
            raise Unsupported("one contraction feeds another")
        if (
            len(op.results) != 1
            or combiner is None
            or combiner.name.removeprefix("arith.") not in _COMBINERS
            or total not in list(combiner.operands)
            or len(list(total.uses)) != 1
        ):
            raise Unsupported("a reduction of the contraction's result is not one sum, maximum or minimum")
        if total.type not in map(mlir.element, (f32, f64, i32)):
            raise Unsupported(f"a row is reduced in {total.type}, and not in f32, f64 or i32")
        nest = self._nest_of[op.operands[0]]
        loops = loops_at(op, 0, self._elements.held[op.operands[0]][0])
        scope = self._elements.scope(op, loops)
        term = self._elements.scalar(next(x for x in combiner.operands if x != total), scope)
        reduction = Reduction(combiner.name, term, Sum(total.type))
        nest.reduce(reduction, [loops[i] for i in reduction_loops(op)])
        result = _started(reduction.result, self._elements.scalar(total, scope), combiner.name)
        self._hold(op.result, nest, [affine(x, loops) for x in maps(op)[-1]], result)

    def _patchwork(self, value: Value) -> _Patchwork:
        return self._patchworks.get(value) or _Patchwork(lambda at: self._elements.element(value, at))

    def _place(self, op: Operation) -> None:
        source, whole = op.operands[0], self._patchwork(op.operands[1])
        nest, (at, node) = self._nest_of[source], self._elements.held[source]
        mask: Mask | None = ALWAYS
        if op.name == "tensor.insert_slice":
            at = self._elements.in_whole(op, source, at)
        else:
            scope = dict(zip(body(op).arguments, at, strict=True))
            *at, condition = (self._elements.scalar(x, scope) for x in yielded(op))
            mask = as_mask(condition)
        if mask is None or any(self._nests.index(w.nest) >= self._nests.index(nest) for w in whole.writes):
            raise Unsupported("parts of a result are stored under a mask from data, or out of order")
        self._patchworks[op.result] = _Patchwork(whole.background, (*whole.writes, _Write(nest, at, mask, node)))

    def _reshape_patchwork(self, op: Operation) -> None:
        source, reshape = self._patchworks[op.operands[0]], self._elements.reshape
        writes = tuple(_Write(w.nest, reshape(op, w.at, False), w.mask, w.value) for w in source.writes)
        self._patchworks[op.result] = _Patchwork(lambda at: source.background(reshape(op, at, True)), writes)

    def _background(self, output: Parameter, patchwork: _Patchwork, shape: Coordinates) -> list[Nest]:
        """What fills an output before the contractions write their parts, unless it is the output itself."""
        nest = Nest(shape, Sum(mlir.element(output.dtype)))
        node = patchwork.background(nest.loops)
        if self._is_old_value(node, output, nest.loops):
            return []
        nest.axes = [N if stride == 1 else M for stride in output.tensor.strides]
        self._store(output, _Write(nest, nest.loops, ALWAYS, node))
        return [nest]

    def _is_old_value(self, node: Node, output: Parameter, at: Coordinates) -> bool:
        offset = self._elements.offset(output, at)
        return isinstance(node, Load) and (node.tensor, node.offset, node.mask) == (output.name, offset, ALWAYS)

    def _store(self, output: Parameter, write: _Write) -> None:
        value, atomic = write.value, output.role is Role.ACCUMULATE
        if atomic:
            is_sum = isinstance(value, Apply) and value.name in ("arith.addf", "arith.addi")
            new = [x for x in value.operands if is_sum and not self._is_old_value(x, output, write.at)]
            if len(new) != 1 or output.dtype.size == 1:
                raise Unsupported(
                    f"{output.name} is accumulated into, but its new value is not its old one plus a term"
                )
            value = new[0]
        write.nest.stores.append(Store(output.name, self._elements.offset(output, write.at), write.mask, value, atomic))


def _uses(expression: ir.AffineExpr, loop: int) -> bool:
    if isinstance(expression, ir.AffineBinaryExpr):
        return _uses(expression.lhs, loop) or _uses(expression.rhs, loop)
    return isinstance(expression, ir.AffineDimExpr) and expression.position == loop


def is_multiply_add(op: Operation) -> bool:
    """Whether the body is `total + extend(a) * extend(b)`."""
    arguments, add = list(body(op).arguments), producer(yielded(op)[0])
    if len(arguments) != 3 or len(op.results) != 1 or add is None or add.name not in ("arith.addf", "arith.addi"):
        return False
    terms = [producer(x) for x in add.operands if x != arguments[2]]
    if len(terms) != 1 or terms[0] is None or terms[0].name not in ("arith.mulf", "arith.muli"):
        return False
    factors = []
    for factor in terms[0].operands:
        while (extension := producer(factor)) and extension.name in ("arith.extf", "arith.extsi"):
            factor = extension.operands[0]
        factors.append(factor)
    return set(factors) == set(arguments[:2])


def _started(total: Sum, start: Node, combiner: str) -> Node:
    if isinstance(start, Constant) and start.is_zero and combiner in ("arith.addf", "arith.addi"):
        return total
    return Apply(total.type, combiner, operands=(start, total))
