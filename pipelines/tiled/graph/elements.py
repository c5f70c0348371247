"""Reading backwards: from a tensor and coordinates to the expression for that element.

A chain of ops may be thousands long, so nothing here recurses along it. A method that needs an element of another
tensor yields a request for it, and `Elements._run` keeps the methods that are waiting on a stack of its own.
"""

from __future__ import annotations

import collections
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from iree.compiler import ir

from ck_mlir import mlir
from ck_mlir.mlir import Operation, Value
from ck_mlir.pipelines.combiners import COMBINERS
from ck_mlir.pipelines.queries import body_of, yielded
from ck_mlir.pipelines.tiled.graph import scalars
from ck_mlir.pipelines.tiled.graph.expressions import choose, tied
from ck_mlir.pipelines.tiled.graph.function import Unsupported
from ck_mlir.pipelines.tiled.graph.loops import counters, inside
from ck_mlir.pipelines.tiled.graph.nodes import (
    Apply,
    Constant,
    Coordinates,
    Load,
    Node,
    Reduce,
    Reduction,
    Scalar,
    reduces,
)
from ck_mlir.pipelines.tiled.graph.operations import (
    after_reductions,
    destination,
    factors_of,
    is_arithmetic,
    is_undefined,
    maps,
    producer,
    reduction_loops,
)
from ck_mlir.pipelines.tiled.graph.scalars import Element, affine, as_index, as_node, node_type
from ck_mlir.pipelines.tiled.graph.shapes import RESHAPES, Shapes
from ck_mlir.signature import Role, Signature, TensorType
from ck_mlir.symbolic import ALWAYS, Index, Mask, all_of, index, lookup, within

# A computed tensor is computed anew for each place at which it is read, and each op of a chain can double those.
_MOST_PLACES = 256
_MOST_TESTS = 64  # in one mask


class _Request(NamedTuple):
    """For `tensor[at]`. Where `guard` fails, the coordinates may be out of range and nothing is read."""

    tensor: Value
    at: Coordinates
    guard: Mask


_T = TypeVar("_T")
_Reading = Generator[_Request, Element, _T]


class Elements:
    """Evaluates the tensors and scalars of one function."""

    def __init__(self, function: Operation, signature: Signature, sizes: Mapping[str, Index]) -> None:
        self.shapes = Shapes(sizes, self._known_to_host)
        self._arguments = dict(zip(body_of(function).arguments, signature, strict=False))
        self._after_products = after_reductions(function, lambda generic: len(generic.operands) == 3)
        self._scalars: dict[Value, Element | Unsupported] = {}  # those outside of all regions
        self._elements: dict[_Request, Element] = {}
        self._places: collections.Counter[Value] = collections.Counter()
        self._reductions: dict[Value, Reduction] = {}
        self._extent_numbers: dict[Index, int] = {}
        self._loops: dict[str, Index] = {}
        for argument, parameter in self._arguments.items():
            if isinstance(parameter.type, TensorType):
                self.shapes.declare(argument, tuple(map(self.shapes.extent, parameter.type.shape)))
            else:
                self._scalars[argument] = Scalar(argument.type, parameter.name)
        for op in body_of(function).operations:
            for result in op.results:
                self._define(op.operation, result)

    def _define(self, op: Operation, result: Value) -> None:
        if isinstance(result.type, ir.RankedTensorType):
            self.shapes.infer(op, result)
            return
        try:
            (self._scalars[result],) = self._run(self._evaluate([result], {}, ALWAYS))
        except Unsupported as reason:
            self._scalars[result] = reason  # an error only if an output depends on it

    def _scalar(self, value: Value) -> Element:
        if isinstance(known := self._scalars[value], Unsupported):
            raise known
        return known

    def _known_to_host(self, value: Value) -> Index:
        if (x := as_index(self._scalar(value))).lookups:
            raise Unsupported("a size, a slice or a padding comes from data")
        return x

    def loops(self, extents: Iterable[Index]) -> dict[str, Index]:
        """Loops are named by their place and their extent, so that ops over the same loops share what they read."""
        numbers = self._extent_numbers
        loops = {f"_i{i}_{numbers.setdefault(x, len(numbers))}": x for i, x in enumerate(extents)}
        self._loops |= loops
        return loops

    def element(self, tensor: Value, at: Coordinates) -> Node:
        return as_node(self._run(self._read(tensor, at, ALWAYS)))

    def region(self, op: Operation, at: Coordinates) -> list[Element]:
        """What an op's region yields, if its arguments are coordinates."""
        return self._run(self._region(op, at, ALWAYS))

    def _run(self, reading: _Reading[_T]) -> _T:
        waiting: list[tuple[Any, _Reading[Any]]] = [(None, reading)]
        answer: Any = None
        while waiting:
            try:
                request = waiting[-1][1].send(answer)
            except StopIteration as finished:
                answer = self._elements[waiting.pop()[0]] = finished.value
                continue
            if (answer := self._elements.get(request)) is None:
                self._check_size(request)
                waiting.append((request, self._read(*request)))
        return answer

    def _check_size(self, request: _Request) -> None:
        self._places[request.tensor] += request.tensor not in self._arguments
        if self._places[request.tensor] > _MOST_PLACES:
            raise Unsupported(f"a computed tensor is read at over {_MOST_PLACES} places; give it a kernel of its own")
        if len(request.guard.tests) > _MOST_TESTS or not all(map(scalars.is_simple, request.at)):
            raise Unsupported("too many reshapes, transposes or pads follow each other; split the function")

    def _read(self, tensor: Value, at: Coordinates, guard: Mask) -> _Reading[Element]:
        op, shapes = producer(tensor), self.shapes
        shapes.of(tensor)
        if op is None:
            parameter = self._arguments[tensor]
            return Load(node_type(tensor.type), parameter.name, at, shapes.offset(parameter, at), guard)
        if op.name == "linalg.generic":
            return (yield from (self._reduced if reduction_loops(op) else self._mapped)(op, tensor, at, guard))
        if op.name in RESHAPES:
            return (yield _Request(op.operands[0], shapes.reshape(op, at, to_source=True), guard))
        if op.name == "tensor.extract_slice":
            return (yield _Request(op.operands[0], shapes.in_whole(op, tensor, at), guard))
        if op.name == "tensor.cast":
            return (yield _Request(op.operands[0], at, guard))
        if op.name == "tensor.bitcast":
            source, result = as_node((yield _Request(op.operands[0], at, guard))), node_type(tensor.type)
            return source if source.type == result else Apply(result, "arith.bitcast", operands=(source,))
        if op.name == "tensor.splat" or (op.name == "tensor.from_elements" and len(op.operands) == 1):
            return self._scalar(op.operands[0])
        if op.name == "tensor.generate":
            return (yield from self._region(op, at, guard))[0]
        if op.name in ("tensor.pad", "tensor.concat", "tensor.insert_slice", "tensor.insert"):
            return (yield from self._pieced(op, at, guard))
        if is_arithmetic(op):
            operands = []
            for x in op.operands:
                operands.append((yield from self._operand(x, at, guard)))
            return scalars.compute(op, operands)
        if op.name == "tensor.empty":
            raise Unsupported("the contents of a tensor.empty are used; fill it first")
        raise Unsupported(f"the result of a {op.name} is read; write that op as a linalg.generic")

    def _operand(self, value: Value, at: Coordinates, guard: Mask) -> _Reading[Element]:
        return (yield _Request(value, at, guard)) if isinstance(value.type, ir.ShapedType) else self._scalar(value)

    def _mapped(self, generic: Operation, result: Value, at: Coordinates, guard: Mask) -> _Reading[Element]:
        loops = self.shapes.parallel_loops(generic, result, at)
        scope = self._scope(generic, [loops[i] for i in range(len(loops))], len(generic.operands))
        return (yield from self._in_body(generic, yielded(generic)[result.result_number], scope, guard))

    def _in_body(self, generic: Operation, value: Value, scope: dict[Any, Any], guard: Mask) -> _Reading[Element]:
        (element,) = yield from self._evaluate([value], scope, guard)
        # A GEMM whose epilogue ignores the product is still a GEMM: it takes a GEMM's schedule, and may be grouped.
        # So the element is made to depend on each product that is an unused operand.
        inputs = list(generic.operands)[: len(generic.operands) - len(generic.results)]
        for argument, operand in zip(body_of(generic).arguments, inputs, strict=False):
            if operand in self._after_products and not list(argument.uses):
                for use in reduces(*map(as_node, (yield from self._evaluate([argument], scope, guard)))):
                    element = tied(as_node(element), use) if use.reduction.is_contraction else element
        return element

    def _reduced(self, generic: Operation, result: Value, at: Coordinates, guard: Mask) -> _Reading[Element]:
        loops = self.shapes.parallel_loops(generic, result, at)
        if result not in self._reductions:
            self._reductions[result] = yield from self._reduction(generic, result)
        reduction = self._reductions[result]
        places = dict(zip(reduction.kept, (loops[i] for i in sorted(loops)), strict=True))
        return Reduce(node_type(result.type), reduction, places, guard)

    def _reduction(self, generic: Operation, result: Value) -> _Reading[Reduction]:
        own, arguments = destination(generic, result), list(body_of(generic).arguments)
        combiner = producer(yielded(generic)[result.result_number])
        if combiner is None or combiner.name not in COMBINERS or arguments[own] not in list(combiner.operands):
            names = ", ".join(name.removeprefix("arith.") for name in COMBINERS)
            raise Unsupported(f"a reduction does not combine its running value with a term by one of {names}")
        if str(arguments[own].type).startswith("f8"):
            raise Unsupported("a reduction computes in fp8; extend its terms to f32 first")
        loops, reduced = self.loops(self.shapes.loop_extents(generic)), reduction_loops(generic)
        point, inputs = list(counters(loops).values()), len(generic.operands) - len(generic.results)
        # The running values are not in scope, so a term that uses one is refused.
        scope = self._scope(generic, point, inputs)
        added = combiner.operands[combiner.operands[0] == arguments[own]]
        term = yield from self._in_body(generic, added, scope, ALWAYS)
        start = yield _Request(generic.operands[own], tuple(affine(x, point) for x in maps(generic)[own]), ALWAYS)
        over = {name: extent for i, (name, extent) in enumerate(loops.items()) if i in reduced}
        kept = {name: extent for name, extent in loops.items() if name not in over}
        factors = tuple(as_node(scope[x]) for x in factors_of(combiner, added, arguments[:inputs]))
        return Reduction(combiner.name, kept, over, as_node(term), as_node(start), factors)

    def _pieced(self, op: Operation, at: Coordinates, guard: Mask) -> _Reading[Node]:
        """An element of a tensor that is made of pieces: that of the piece which holds it, or else the background."""
        if op.name == "tensor.pad":
            (background,) = yield from self._region(op, at, guard)
        elif op.name == "tensor.concat" or is_undefined(op.operands[1]):
            background = Constant(node_type(op.result.type), 0)
        else:
            background = yield _Request(op.operands[1], at, guard)
        node = as_node(background)
        for piece, inner, holds in self._pieces(op, at):
            if not isinstance(piece.type, ir.ShapedType) or 0 not in self.shapes.of(piece):
                node = choose(holds, as_node((yield from self._operand(piece, inner, guard & holds))), node)
        return node

    def _pieces(self, op: Operation, at: Coordinates) -> Iterable[tuple[Value, Coordinates, Mask]]:
        """Each piece, where `at` lies in it, and whether it does."""
        shapes, first = self.shapes, op.operands[0]
        if op.name == "tensor.pad":
            inner = tuple(x - before for x, before in zip(at, shapes.padding(op, "low"), strict=True))
            yield first, inner, self._inside(inner, shapes.of(first))
        elif op.name == "tensor.concat":
            axis, start = op.attributes["dim"].value, index(0)
            for piece in op.operands:
                x, size = at[axis] - start, shapes.of(piece)[axis]
                yield piece, (*at[:axis], x, *at[axis + 1 :]), self._inside([x], [size])
                start += size
        elif op.name == "tensor.insert":
            distances = [x - as_index(self._scalar(y)) for x, y in zip(at, op.opview.indices, strict=True)]
            yield first, (), self._inside(distances, [index(1)] * len(at))
        else:
            steps, holds = [], ALWAYS
            for x, offset, size, stride in zip(at, *shapes.slice(op), strict=True):
                steps.append(x - offset)
                if size != 1 and stride != 1:
                    holds &= within(scalars.remainder(steps[-1], stride), 1)
                    steps[-1] = scalars.quotient(steps[-1], stride)
                holds &= inside(steps[-1], size, self._loops)
            yield first, tuple(steps[axis] for axis in mlir.kept_axes(op, first.type)), holds

    def _inside(self, at: Sequence[Index], shape: Sequence[Index]) -> Mask:
        return all_of(inside(x, size, self._loops) for x, size in zip(at, shape, strict=True))

    def _region(self, op: Operation, at: Coordinates, guard: Mask) -> _Reading[list[Element]]:
        return self._evaluate(yielded(op), dict(zip(body_of(op).arguments, at, strict=True)), guard)

    @staticmethod
    def _scope(generic: Operation, loops: Sequence[Index], operands: int) -> dict[Any, Any]:
        """What a generic's body starts from: each loop under its number, and where its first `operands` are read."""
        scope: dict[Any, Any] = dict(enumerate(loops))
        arguments = list(body_of(generic).arguments)[:operands]
        for argument, operand, results in zip(arguments, generic.operands, maps(generic), strict=False):
            scope[argument] = operand, tuple(affine(x, loops) for x in results)
        return scope

    def _evaluate(self, wanted: Sequence[Value], scope: dict[Any, Any], guard: Mask) -> _Reading[list[Element]]:
        """Scalars, and those that they need, which are added to `scope`. An operand is read only if it is needed."""
        stack = list(wanted)
        while stack:
            value = stack.pop()
            if isinstance(scope.get(value), tuple):
                operand, at = scope[value]
                scope[value] = yield from self._operand(operand, at, guard)
            elif value in scope:
                continue
            elif value in self._scalars:
                scope[value] = self._scalar(value)
            elif (op := producer(value)) is None:
                raise Unsupported("the term of a reduction depends on a running value; use one op for each reduction")
            else:
                operands = [x for x in op.operands if not isinstance(x.type, ir.RankedTensorType)]
                if missing := [x for x in operands if not isinstance(scope.get(x), Element)]:
                    stack += [value, *missing]
                else:
                    scope[value] = yield from self._compute(op, [scope[x] for x in operands], scope, guard)
        return [scope[x] for x in wanted]

    def _compute(self, op: Operation, operands: list[Element], scope: dict[Any, Any], guard: Mask) -> _Reading[Element]:
        if op.name == "linalg.index":
            return scope[op.attributes["dim"].value]
        if op.name == "tensor.dim":
            return self.shapes.size(op.operands[0], as_index(operands[0]))
        if op.name == "tensor.extract":
            return (yield from self._extracted(op.operands[0], operands, guard))
        if op.name == "arith.index_cast" and (found := self._looked_up(operands[0], guard)) is not None:
            return found
        return scalars.compute(op, operands)

    def _extracted(self, tensor: Value, position: Sequence[Element], guard: Mask) -> _Reading[Element]:
        choices = [scalars.as_index_choice(x) for x in position]
        if mask := next((choice[0] for choice in choices if choice), None):
            # A position that is chosen by a test reads as a choice between two elements.
            pairs = [y[1:] if y and y[0] == mask else (x, x) for x, y in zip(position, choices, strict=True)]
            inside, outside = zip(*pairs, strict=True)
            first = as_node((yield from self._extracted(tensor, inside, guard & mask)))
            return choose(mask, first, as_node((yield from self._extracted(tensor, outside, guard))))
        # A select often discards what lies outside the tensor, so that must not be read.
        at = tuple(map(as_index, position))
        return (yield _Request(tensor, at, guard & self._inside(at, self.shapes.of(tensor))))

    def _looked_up(self, x: Element, guard: Mask) -> Index | None:
        """An element of an i32 input, as an index."""
        if not isinstance(x, Load) or x.type != mlir.integer(32):
            return None
        argument, parameter = next(item for item in self._arguments.items() if item[1].name == x.tensor)
        shape = self.shapes.of(argument)
        is_plain = x.mask.without(guard & self._inside(x.coordinates, shape)).is_always
        return lookup(x.tensor, x.offset, x.coordinates, shape) if is_plain and parameter.role is Role.INPUT else None
