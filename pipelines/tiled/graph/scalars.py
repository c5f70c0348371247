"""Reading one scalar op. Arithmetic on positions stays symbolic where it can, and all else becomes a node."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith

from ck_mlir import mlir, symbolic
from ck_mlir.dtypes import e8m0, fp4
from ck_mlir.errors import OperandError
from ck_mlir.mlir import Operation, Type
from ck_mlir.pipelines.tiled.graph.expressions import as_choice, choose
from ck_mlir.pipelines.tiled.graph.function import Unsupported
from ck_mlir.pipelines.tiled.graph.nodes import Apply, Constant, Node, Position, Test
from ck_mlir.pipelines.tiled.graph.rewrites import REFUSED, REWRITES, mended
from ck_mlir.signature import MAX_EXTENT
from ck_mlir.symbolic import ALWAYS, Index, Mask, index, within

# A value of type index is an `Index` if it can be analysed, and otherwise a node of type i64.
Element = Node | Index

# Each reshape after a transpose can double an index's length. Those of a 3-D convolution have about 200 characters.
_LONGEST_TEXT, _MOST_DIVISIONS = 2000, 64
_FP8_OPS = ("arith.extf", "arith.truncf", "arith.select", "arith.bitcast")
_INTEGER_DIVISIONS = [
    f"arith.{x}" for x in ["divsi", "divui", "remsi", "remui", "floordivsi", "ceildivsi", "ceildivui"]
]
_CASTS = {"arith.index_cast": "arith.extsi", "arith.index_castui": "arith.extui"}  # and how each one extends


def is_simple(x: Index) -> bool:
    return len(x.text) <= _LONGEST_TEXT and x.text.count("(") <= _MOST_DIVISIONS


def _fits(x: Index, limit: int | None = None) -> bool:
    """In an i32, or else within a limit on either side of zero."""
    low, high = (-MAX_EXTENT - 1, MAX_EXTENT) if limit is None else (-limit, limit)
    return low <= x.low and x.high <= high


def _narrow(function: Callable[[Index, Index], Index], divides: bool = False) -> Callable[[Index, Index], Index]:
    """Sums and products may wrap on the way, but a kernel divides and compares in 32 bits, and divides unsigned."""

    def checked(x: Index, y: Index) -> Index:
        if not (_fits(x) and _fits(y)):
            raise Unsupported("an index that is divided or clamped may not fit in 32 bits")
        if divides and (y.low < 0 or (x.low < 0 and not y.is_constant)):
            raise Unsupported("an index is divided by a negative number, or may be negative and has no fixed divisor")
        return function(x, y)

    return checked


quotient, remainder = _narrow(operator.floordiv, divides=True), _narrow(operator.mod, divides=True)
_ceiling = _narrow(symbolic.ceil_div, divides=True)
_minimum, _maximum = _narrow(symbolic.minimum), _narrow(symbolic.maximum)
_INDEX_OPS: dict[str, Callable[[Index, Index], Index]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.floordivsi": quotient,
    "arith.ceildivsi": _ceiling,
    "arith.minsi": _minimum,
    "arith.maxsi": _maximum,
}
# These agree with `Index` only where neither operand is negative.
_NATURAL_OPS: dict[str, Callable[[Index, Index], Index]] = {
    **dict.fromkeys(("arith.divui", "arith.divsi"), quotient),
    **dict.fromkeys(("arith.remui", "arith.remsi"), remainder),
    "arith.ceildivui": _ceiling,
    "arith.minui": _minimum,
    "arith.maxui": _maximum,
}
_AFFINE_OPS = {
    ir.AffineAddExpr: operator.add,
    ir.AffineMulExpr: operator.mul,
    ir.AffineFloorDivExpr: quotient,
    ir.AffineCeilDivExpr: _ceiling,
    ir.AffineModExpr: remainder,
}
_SIGNED_TESTS: dict[str, Callable[[Index, Index], Mask]] = {
    "eq": lambda x, y: within(x - y, 1),
    "slt": lambda x, y: within(y - x - 1, MAX_EXTENT),
    "sle": lambda x, y: within(y - x, MAX_EXTENT),
    "sgt": lambda x, y: within(x - y - 1, MAX_EXTENT),
    "sge": lambda x, y: within(x - y, MAX_EXTENT),
}


def affine(expression: Any, dims: Sequence[Index], symbols: Sequence[Index] = ()) -> Index:
    if isinstance(expression, ir.AffineDimExpr):
        return dims[expression.position]
    if isinstance(expression, ir.AffineSymbolExpr):
        return symbols[expression.position]
    if isinstance(expression, ir.AffineConstantExpr):
        return index(expression.value)
    return _AFFINE_OPS[type(expression)](*(affine(x, dims, symbols) for x in (expression.lhs, expression.rhs)))


def node_type(value_type: Type) -> Type:
    """The type of the node for a scalar, or for an element of a tensor."""
    scalar = value_type.element_type if isinstance(value_type, ir.RankedTensorType) else value_type
    if isinstance(scalar, ir.IndexType):
        return mlir.integer(64)
    if isinstance(scalar, ir.IntegerType) and 0 < scalar.width <= 64:
        return scalar
    with suppress(OperandError):
        if isinstance(scalar, ir.FloatType) and mlir.dtype_of(scalar):
            return scalar
    raise Unsupported(f"it computes in {scalar}, and not in integers of up to 64 bits or a float of a tensor")


def as_node(x: Element) -> Node:
    return Position(mlir.integer(64), x) if isinstance(x, Index) else x


def as_index(x: Element) -> Index:
    if not isinstance(x, Index):
        raise Unsupported(
            "a position or a size comes from data other than an i32 input as it stands, or from more than sums, "
            "products, and the quotients, remainders, minima and maxima of numbers that fit in 32 bits"
        )
    return x


def as_index_choice(x: Element) -> tuple[Mask, Index, Index] | None:
    """If it is one of two indices, by a test of positions: the test, and the index where it holds and where not."""
    match None if isinstance(x, Index) else as_choice(x):
        case mask, Position() as inside, Position() as outside:
            return mask, inside.index, outside.index
    return None


def as_mask(x: Element) -> Mask | None:
    if isinstance(x, Constant) and x.type == mlir.integer(1) and x.value:
        return ALWAYS
    return x.mask if isinstance(x, Test) else None


def compute(op: Operation, operands: Sequence[Element]) -> Element:
    """The result of a scalar op, or an element of the result of such an op on tensors."""
    if op.name == "affine.apply":
        mapping, positions = op.attributes["map"].value, list(map(as_index, operands))
        result = affine(mapping.results[0], positions[: mapping.n_dims], positions[mapping.n_dims :])
        return result if is_simple(result) else as_node(result)
    if op.name.partition(".")[0] not in ("arith", "math") or len(op.results) != 1:
        raise Unsupported(f"{op.name} is not an op of the arith or math dialect with one result")
    if op.name == "arith.constant":
        return _constant(op)
    if op.name in _CASTS:
        return _cast(op, operands[0])
    indices = [x for x in operands if isinstance(x, Index)]
    if len(indices) == len(operands) == 2 and (known := _on_indices(op, *indices)) is not None:
        return known
    return _on_sizes(op, operands) or _on_nodes(op, list(map(as_node, operands)))


def _on_sizes(op: Operation, operands: Sequence[Element]) -> Node | None:
    """PyTorch's exporters compute sizes in i64, outside of all regions."""
    sizes = [_as_size(x) for x in operands if isinstance(x, Position | Constant) and x.type == mlir.integer(64)]
    if len(sizes) != 2 or len(operands) != 2 or op.parent.name not in ("func.func", "util.func"):
        return None
    known = _on_indices(op, *sizes)
    return None if known is None else as_node(known)


def _as_size(x: Position | Constant) -> Index:
    return x.index if isinstance(x, Position) else index(int(x.value))


def _is_index(value_type: Type) -> bool:
    return isinstance(getattr(value_type, "element_type", value_type), ir.IndexType)


def _constant(op: Operation) -> Element:
    number, result = op.attributes["value"], node_type(op.result.type)
    if isinstance(op.result.type, ir.RankedTensorType):
        if not getattr(number, "is_splat", False):
            raise Unsupported("a constant tensor holds different values; pass it as an argument")
        number = number.get_splat_value()
    return index(number.value) if _is_index(op.result.type) else Constant(result, number.value)


def _cast(op: Operation, x: Element) -> Element:
    result = node_type(op.result.type)
    if isinstance(x, Index):
        return Position(result, x)
    if _is_index(op.result.type) and isinstance(x, Position | Constant):
        number = _as_size(x)
        if x.type.width == 64 or (number.low >= 0 and number.high < 2 ** (x.type.width - 1)):
            return number
    if x.type == result:
        return x
    return Apply(result, _CASTS[op.name] if result.width > x.type.width else "arith.trunci", operands=(x,))


def _on_indices(op: Operation, x: Index, y: Index) -> Element | None:
    """None where a kernel's 32-bit indices would not give the op's result."""
    if op.name == "arith.cmpi":
        mask = _compared(arith.CmpIPredicate(op.attributes["predicate"].value).name, x, y)
        return Test(mlir.integer(1), mask) if mask else None
    function = _INDEX_OPS.get(op.name) or (_NATURAL_OPS.get(op.name) if _is_natural(x) and _is_natural(y) else None)
    with suppress(Unsupported):
        if function and is_simple(result := function(x, y)):
            return result
    return None


def _is_natural(x: Index) -> bool:
    return x.low >= 0 and x.high < 2**63


def _compared(predicate: str, x: Index, y: Index) -> Mask | None:
    if predicate == "ult" and y.low >= 0 and _fits(x) and _fits(y):
        return within(x, y)
    if not (_fits(x - y, MAX_EXTENT - 1) and _fits(x, 2**62)):
        return None
    test = _SIGNED_TESTS.get(predicate.replace("u", "s") if min(x.low, y.low) >= 0 else predicate)
    return test(x, y) if test else None


def _on_nodes(op: Operation, operands: list[Node]) -> Node:
    result = node_type(op.result.type)
    if str(result) in (e8m0.name, fp4.name) and op.name not in ("arith.bitcast", "arith.select"):
        raise Unsupported(f"{op.name} gives {result}; make that by arith.bitcast")
    if any(str(x).startswith(("f8", "f4")) for x in (result, *(x.type for x in operands))) and op.name not in _FP8_OPS:
        raise Unsupported(f"{op.name} computes in fp8; extend its operands to f32 first")
    if not mlir.rounds_to_nearest(op):
        raise Unsupported(f"{op.name} does not round to nearest even")
    if op.name in REFUSED:
        raise Unsupported(f"it has no code for {op.name}")
    if op.name in REWRITES:
        return REWRITES[op.name](*operands)
    if op.name == "arith.andi" and (left := as_mask(operands[0])) and (right := as_mask(operands[1])):
        return Test(result, left & right)
    if op.name == "arith.select" and (mask := as_mask(operands[0])):
        return choose(mask, *operands[1:])
    if op.name in _INTEGER_DIVISIONS and not isinstance(operands[1], Constant):
        operands = [operands[0], _never_zero(operands[1])]
    attributes = {name: op.attributes[name] for name in op.attributes}
    return mended(Apply(result, op.name, attributes, operands=tuple(operands)))


def _never_zero(divisor: Node) -> Node:
    """A masked load gives zero. If that could be a divisor, LLVM would be free to conclude that the mask holds."""
    return Apply(divisor.type, "arith.maxui", operands=(divisor, Constant(divisor.type, 1)))
