"""Reading backwards: from a tensor and coordinates to the expression for that element."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith

from ck_mlir import mlir, symbolic
from ck_mlir.mlir import Operation, Value
from ck_mlir.pipelines.tiled.graph.nodes import Apply, Constant, Load, Node, Position, Scalar, Test, choose
from ck_mlir.pipelines.tiled.graph.problem import Unsupported
from ck_mlir.signature import MAX_EXTENT, Extent, Parameter
from ck_mlir.symbolic import ALWAYS, Index, Mask, index, within

Coordinates = list[Index]


def _fits(x: Index, limit: int = MAX_EXTENT) -> bool:
    return -limit <= x.low and x.high <= limit


def _narrow(function: Callable[[Index, Index], Index], divides: bool = False) -> Callable[[Index, Index], Index]:
    """Sums and products may wrap on the way, but a kernel divides and compares in 32 bits, and divides unsigned."""

    def checked(x: Index, y: Index) -> Index:
        if not (_fits(x) and _fits(y)):
            raise Unsupported("an index that is divided or clamped may not fit in 32 bits")
        if divides and (y.low < 0 or (x.low < 0 and not y.is_constant)):
            raise Unsupported("an index is divided by a negative number, or may be negative and has no fixed divisor")
        return function(x, y)

    return checked


_QUOTIENT, _REMAINDER = _narrow(operator.floordiv, divides=True), _narrow(operator.mod, divides=True)
_MINIMUM, _MAXIMUM = _narrow(symbolic.minimum), _narrow(symbolic.maximum)
_INDEX_OPS: dict[str, Callable[[Index, Index], Index]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.floordivsi": _QUOTIENT,
    "arith.minsi": _MINIMUM,
    "arith.maxsi": _MAXIMUM,
}
# These agree with `Index` only where neither operand is negative.
_NATURAL_OPS: dict[str, Callable[[Index, Index], Index]] = {
    **dict.fromkeys(("arith.divui", "arith.divsi"), _QUOTIENT),
    **dict.fromkeys(("arith.remui", "arith.remsi"), _REMAINDER),
    "arith.minui": _MINIMUM,
    "arith.maxui": _MAXIMUM,
}
_AFFINE_OPS = {
    ir.AffineAddExpr: operator.add,
    ir.AffineMulExpr: operator.mul,
    ir.AffineFloorDivExpr: _QUOTIENT,
    ir.AffineCeilDivExpr: _narrow(symbolic.ceil_div, divides=True),
    ir.AffineModExpr: _REMAINDER,
}
_SIGNED_TESTS: dict[str, Callable[[Index, Index], Mask]] = {
    "eq": lambda x, y: within(x - y, 1),
    "slt": lambda x, y: within(y - x - 1, MAX_EXTENT),
    "sle": lambda x, y: within(y - x, MAX_EXTENT),
    "sgt": lambda x, y: within(x - y - 1, MAX_EXTENT),
    "sge": lambda x, y: within(x - y, MAX_EXTENT),
}
RESHAPES = ("tensor.collapse_shape", "tensor.expand_shape")


def producer(value: Value) -> Operation | None:
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def body(op: Operation) -> Any:
    return op.regions[0].blocks[0]


def yielded(op: Operation) -> list[Value]:
    operations = body(op).operations
    return list(operations[len(operations) - 1].operands)


def maps(generic: Operation) -> list[list[Any]]:
    return [list(x.value.results) for x in generic.attributes["indexing_maps"]]


def reduction_loops(generic: Operation) -> list[int]:
    return [i for i, kind in enumerate(generic.attributes["iterator_types"]) if "reduction" in str(kind)]


def check_result_map(generic: Operation) -> None:
    """Otherwise a reduction would leave some elements as they were, or sum over fewer loops than it names."""
    kept = [x.position if isinstance(x, ir.AffineDimExpr) else -1 for x in maps(generic)[-1]]
    if sorted(kept + reduction_loops(generic)) != list(range(len(generic.attributes["iterator_types"]))):
        raise Unsupported("a reduction's result is not indexed by its parallel loops, once each")


def affine(expression: Any, dims: Sequence[Index], symbols: Sequence[Index] = ()) -> Index:
    if isinstance(expression, ir.AffineDimExpr):
        return dims[expression.position]
    if isinstance(expression, ir.AffineSymbolExpr):
        return symbols[expression.position]
    if isinstance(expression, ir.AffineConstantExpr):
        return index(expression.value)
    return _AFFINE_OPS[type(expression)](*(affine(x, dims, symbols) for x in (expression.lhs, expression.rhs)))


def loops_at(generic: Operation, operand: int, at: Coordinates) -> Coordinates:
    """The loop values at which a generic touches `at` of an operand that each loop indexes once."""
    results = maps(generic)[operand]
    loops = {x.position: value for x, value in zip(results, at, strict=True) if isinstance(x, ir.AffineDimExpr)}
    if not len(loops) == len(results) == len(generic.attributes["iterator_types"]):
        raise Unsupported("a linalg.generic broadcasts or skews its result or the contraction's")
    return [loops[i] for i in range(len(loops))]


class Elements:
    """Evaluates the tensors and scalars of one function."""

    def __init__(self, arguments: Mapping[Value, Parameter], sizes: Mapping[str, Index]) -> None:
        self._arguments, self._sizes = arguments, sizes
        # Values that come from a contraction exist only at the coordinates where a thread holds them.
        self.held: dict[Value, tuple[Coordinates, Node]] = {}

    def extent(self, extent: Extent) -> Index:
        return self._sizes[extent] if isinstance(extent, str) else index(extent)

    def offset(self, parameter: Parameter, at: Coordinates) -> Index:
        steps = (x * self.extent(stride) for x, stride in zip(at, parameter.tensor.strides, strict=True))
        return sum(steps, self.extent(parameter.tensor.offset)).recombined()

    def shape(self, value: Value) -> Coordinates:
        op = producer(value)
        if value.type.has_static_shape:
            return list(map(index, value.type.shape))
        if op is None:
            return list(map(self.extent, self._arguments[value].tensor.shape))
        if op.name in ("linalg.generic", "linalg.fill"):
            return self.shape(op.operands[len(op.operands) - len(op.results) + value.result_number])
        if op.name == "tensor.collapse_shape":
            source = self.shape(op.operands[0])
            return [symbolic.product(source[i] for i in group) for group in _groups(op)]
        if op.name == "tensor.expand_shape":
            return self._mixed(op.attributes["static_output_shape"], op.opview.output_shape)
        if op.name == "tensor.extract_slice":
            sizes = self.slice(op)[1]
            return [sizes[axis] for axis in mlir.kept_axes(op, value.type)]
        if op.name == "tensor.empty":
            return self._mixed(value.type.shape, op.operands)
        raise Unsupported(f"the run-time shape of a {op.name} is not known")

    def slice(self, op: Operation) -> list[Coordinates]:
        """The offsets, sizes and strides of an extract_slice or insert_slice."""
        names = ("offsets", "sizes", "strides")
        return [self._mixed(op.attributes[f"static_{name}"], getattr(op.opview, name)) for name in names]

    def in_whole(self, op: Operation, part: Value, at: Coordinates) -> Coordinates:
        """Where `at` of a slice lies in the tensor that it is taken from or put into."""
        offsets, sizes, strides = self.slice(op)
        kept = dict(zip(mlir.kept_axes(op, part.type), at, strict=True))
        return [offsets[axis] + kept.get(axis, 0) * strides[axis] for axis in range(len(sizes))]

    def reshape(self, op: Operation, at: Coordinates, to_source: bool) -> Coordinates:
        """Map coordinates across a collapse_shape or expand_shape, in either direction."""
        expands = op.name == "tensor.expand_shape"
        fine = self.shape(op.results[0] if expands else op.operands[0])
        groups = [[fine[i] for i in group] for group in _groups(op)]
        if expands == to_source:
            return [symbolic.linearize([at[i] for i in axes], n) for axes, n in zip(_groups(op), groups, strict=True)]
        if any(x.high > MAX_EXTENT for x, extents in zip(at, groups, strict=True) if len(extents) > 1):
            raise Unsupported(f"a reshaped axis has more than {MAX_EXTENT} elements")
        split = [x for flat, extents in zip(at, groups, strict=True) for x in symbolic.delinearize(flat, extents)]
        return split or [index(0)] * len(fine)

    def element(self, value: Value, at: Coordinates, guard: Mask = ALWAYS) -> Node:
        """`value[at]`. Where `guard` fails, the coordinates may be out of range and nothing is read."""
        op = producer(value)
        if not isinstance(value.type, ir.RankedTensorType):
            return self.scalar(value, {})
        element_type = value.type.element_type
        if value in self.held:
            if self.held[value][0] != at:
                raise Unsupported("a contraction's result is read at another position, or by another contraction")
            return self.held[value][1]
        if op is None:
            parameter = self._arguments[value]
            return Load(element_type, parameter.name, self.offset(parameter, at), guard)
        if op.name in RESHAPES:
            return self.element(op.operands[0], self.reshape(op, at, to_source=True), guard)
        if op.name == "tensor.extract_slice":
            return self.element(op.operands[0], self.in_whole(op, value, at), guard)
        if op.name == "tensor.pad":
            return self._padded(op, at, guard)
        if op.name in ("linalg.fill", "tensor.splat"):
            return self.scalar(op.operands[0], {})
        if op.name == "arith.constant" and getattr(op.attributes["value"], "is_splat", False):
            return Constant(element_type, op.attributes["value"].get_splat_value().value)
        if op.name == "linalg.generic" and not reduction_loops(op):
            loops = loops_at(op, len(op.operands) - len(op.results) + value.result_number, at)
            return self.scalar(yielded(op)[value.result_number], self.scope(op, loops, guard), guard)
        raise Unsupported(f"the result of a {op.name} is read, which cannot be folded into a view")

    def scope(self, generic: Operation, loops: Coordinates, guard: Mask = ALWAYS) -> dict[Any, Any]:
        """What the body of a generic starts from. Arguments are read when they are first used."""
        scope: dict[Any, Any] = dict(enumerate(loops))
        for argument, operand, results in zip(body(generic).arguments, generic.operands, maps(generic), strict=True):
            at = [affine(x, loops) for x in results]
            scope[argument] = lambda operand=operand, at=at: self.element(operand, at, guard)
        return scope

    def scalar(self, value: Value, scope: dict[Any, Any], guard: Mask = ALWAYS) -> Any:
        """An `Index` for a value of type index, and otherwise a `Node`."""
        if callable(scope.get(value)):
            scope[value] = scope[value]()
        elif value not in scope:
            scope[value] = self._compute(value, scope, guard)
        return scope[value]

    def _compute(self, value: Value, scope: dict[Any, Any], guard: Mask) -> Node | Index:
        op = producer(value)
        if op is None:
            if value not in self._arguments:
                raise Unsupported("a region's argument is used where its value is not known")
            return Scalar(value.type, self._arguments[value].name)
        if op.name == "arith.constant":
            number = op.attributes["value"].value
            return index(number) if isinstance(value.type, ir.IndexType) else Constant(value.type, number)
        if op.name == "linalg.index":
            return scope[op.attributes["dim"].value]
        if op.name == "tensor.dim":
            return self.shape(op.operands[0])[int(self.scalar(op.operands[1], scope))]
        if op.name == "tensor.extract":
            return self.element(op.operands[0], [self.scalar(x, scope) for x in list(op.operands)[1:]], guard)
        operands = [self.scalar(x, scope, guard) for x in op.operands]
        if any(isinstance(x, Index) for x in operands) or isinstance(value.type, ir.IndexType):
            return _on_indices(op, operands)
        return _on_elements(op, operands)

    def _padded(self, op: Operation, at: Coordinates, guard: Mask) -> Node:
        low = self._mixed(op.attributes["static_low"], op.opview.low)
        inner = [x - before for x, before in zip(at, low, strict=True)]
        inside = ALWAYS
        for x, size in zip(inner, self.shape(op.operands[0]), strict=True):
            inside &= within(x, size)
        filler = self.scalar(yielded(op)[0], dict(zip(body(op).arguments, at, strict=True)), guard)
        return choose(inside, self.element(op.operands[0], inner, guard & inside), filler)

    def _mixed(self, static: Sequence[int], dynamic: Sequence[Value]) -> Coordinates:
        values = iter(dynamic)
        unknown = ir.ShapedType.get_dynamic_size()
        return [self.scalar(next(values), {}) if x == unknown else index(x) for x in static]


def _on_indices(op: Operation, operands: list[Any]) -> Node | Index:
    if all(isinstance(x, Index) for x in operands):
        natural = all(x.low >= 0 for x in operands)
        if op.name in _INDEX_OPS or (op.name in _NATURAL_OPS and natural):
            return (_INDEX_OPS | _NATURAL_OPS)[op.name](*operands)
        if op.name == "affine.apply":
            mapping = op.attributes["map"].value
            return affine(mapping.results[0], operands[: mapping.n_dims], operands[mapping.n_dims :])
        if op.name in ("arith.index_cast", "arith.index_castui") and operands[0].high <= MAX_EXTENT:
            return Position(op.result.type, operands[0])
        if op.name == "arith.cmpi":
            return _compared(op, *operands)
    raise Unsupported(f"an index is computed by {op.name}, from data or in a way that cannot be analysed")


def _compared(op: Operation, x: Index, y: Index) -> Node:
    """A mask where its 32 bits are enough, and otherwise a comparison of numbers."""
    predicate = arith.CmpIPredicate(op.attributes["predicate"].value).name
    if predicate == "ult" and y.low >= 0 and _fits(x) and _fits(y):
        return Test(op.result.type, within(x, y))
    test = _SIGNED_TESTS.get(predicate.replace("u", "s") if min(x.low, y.low) >= 0 else predicate)
    if test and _fits(x - y, MAX_EXTENT - 1):
        return Test(op.result.type, test(x, y))
    return _on_elements(op, [Position(mlir.integer(64), x), Position(mlir.integer(64), y)])


def _on_elements(op: Operation, operands: list[Node]) -> Node:
    if op.name.partition(".")[0] not in ("arith", "math") or len(op.results) != 1:
        raise Unsupported(f"{op.name} is not an element-wise op of the arith or math dialect")
    types = [str(x.type) for x in (*operands, op.result)]
    if any(name.startswith("f8") for name in types) and op.name not in (
        "arith.extf",
        "arith.truncf",
        "arith.select",
    ):
        raise Unsupported(f"{op.name} computes in fp8")
    if not mlir.rounds_to_nearest(op):
        raise Unsupported(f"{op.name} does not round to nearest even")
    if op.name == "arith.andi" and None not in (masks := list(map(as_mask, operands))):
        return Test(op.result.type, masks[0] & masks[1])  # type: ignore[operator]
    if op.name == "arith.select" and (mask := as_mask(operands[0])):
        return choose(mask, *operands[1:])
    attributes = {name: op.attributes[name] for name in op.attributes}
    return Apply(op.result.type, op.name, attributes, operands=tuple(operands))


def as_mask(node: Node) -> Mask | None:
    if isinstance(node, Constant) and node.type == mlir.integer(1) and node.value:
        return ALWAYS
    return node.mask if isinstance(node, Test) else None


def _groups(reshape: Operation) -> list[list[int]]:
    return [[axis.value for axis in group] for group in reshape.attributes["reassociation"]]
