"""Making expressions of nodes, and telling what an expression is."""

from __future__ import annotations

from dataclasses import replace

from iree.compiler import ir
from iree.compiler.dialects import arith

from ck_mlir import mlir
from ck_mlir.dtypes import DType, f32
from ck_mlir.pipelines.tiled.graph.nodes import Apply, Constant, Load, Node, Test, loads, replaced
from ck_mlir.symbolic import Mask


def is_op(node: Node, *names: str) -> bool:
    return isinstance(node, Apply) and node.name in names


def apply(name: str, *operands: Node | float, to: mlir.Type | None = None) -> Node:
    """An op of the arith dialect, unless its name has another. Numbers take the first operand's type.

    So does the result, unless `to` gives it another.
    """
    first = operands[0]
    assert isinstance(first, Node)
    nodes = tuple(x if isinstance(x, Node) else Constant(first.type, x) for x in operands)
    return Apply(to or first.type, name if "." in name else f"arith.{name}", operands=nodes)


def unextended(node: Node) -> Node:
    while is_op(node, "arith.extf"):
        node = node.operands[0]
    return node


def operands_of(node: Node, name: str) -> tuple[Node, ...]:
    """None unless it is that op."""
    return node.operands if is_op(node, name) else ()


def choose(mask: Mask, inside: Node, outside: Node) -> Node:
    if mask.is_always:
        return inside
    if (choice := as_choice(inside)) and choice[0].without(mask).is_always:
        inside = choice[1]
    if isinstance(inside, Load) and isinstance(outside, Constant) and outside.is_zero:
        return replace(inside, mask=inside.mask & mask)
    return Apply(inside.type, "arith.select", operands=(Test(mlir.integer(1), mask), inside, outside))


def masked(root: Node, mask: Mask) -> Node:
    """The expression with nothing loaded where the mask fails."""
    return replaced(root, {load: replace(load, mask=load.mask & mask) for load in loads(root)})


def as_choice(node: Node) -> tuple[Mask, Node, Node] | None:
    """The arguments of the `choose` that made it, if one did."""
    if is_op(node, "arith.select") and isinstance(test := node.operands[0], Test):
        return test.mask, node.operands[1], node.operands[2]
    return None


def compared(predicate: arith.CmpFPredicate | arith.CmpIPredicate, x: Node, y: Node) -> Node:
    name = "arith.cmpf" if isinstance(x.type, ir.FloatType) else "arith.cmpi"
    attributes = {"predicate": ir.IntegerAttr.get(mlir.integer(64), int(predicate))}
    return Apply(mlir.integer(1), name, attributes, operands=(x, y))


def tied(value: Node, other: Node) -> Node:
    """`value`, in a form that depends on `other`. MLIR folds it back, as a choice between a value and itself."""
    equal = arith.CmpFPredicate.OEQ if isinstance(other.type, ir.FloatType) else arith.CmpIPredicate.eq
    return Apply(value.type, "arith.select", operands=(compared(equal, other, other), value, value))


def widened(node: Node, dtype: DType) -> Node:
    """A float converted to a type that holds it exactly."""
    if mlir.dtype_of(node.type) is dtype:
        return node
    if mlir.dtype_of(node.type) is not f32:
        node = Apply(mlir.element(f32), "arith.extf", operands=(node,))
    name = "arith.extf" if dtype.size > f32.size else "arith.truncf"
    return node if dtype is f32 else Apply(mlir.element(dtype), name, operands=(node,))
