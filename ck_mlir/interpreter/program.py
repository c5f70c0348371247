"""A function of MLIR as plain Python objects, with its named linalg ops as generics."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from iree.compiler import ir

from ck_mlir import mlir
from ck_mlir.interpreter.elements import Array, Element, Float, element, unknown

DYNAMIC = -(2**63)  # how MLIR writes a size or an offset that is an operand
IS_WEIGHT = "is a softmax's weight"

_AFFINE = {
    ir.AffineAddExpr: operator.add,
    ir.AffineMulExpr: operator.mul,
    ir.AffineModExpr: operator.mod,
    ir.AffineFloorDivExpr: operator.floordiv,
    ir.AffineCeilDivExpr: lambda x, y: -(-x // y),
}


@dataclass(frozen=True, eq=False)
class Variable:
    element: Any  # an Integer or a Float
    shape: tuple[int, ...] | None  # None for a scalar


@dataclass(frozen=True)
class Subscript:
    """An affine expression: an input by its number, a constant, or an operator on two expressions."""

    input: int | None = None
    constant: int = 0
    operator: Any = None
    operands: tuple[Subscript, ...] = ()

    def at(self, inputs: Sequence[Array]) -> Array:
        if self.operator:
            return self.operator(*(x.at(inputs) for x in self.operands))
        return np.int64(self.constant) if self.input is None else inputs[self.input]

    @property
    def inputs(self) -> set[int]:
        return {i for x in self.operands for i in x.inputs} if self.input is None else {self.input}


@dataclass(frozen=True, eq=False)
class Instruction:
    name: str
    operands: list[Variable]
    results: list[Variable]
    attributes: dict[str, Any]
    regions: list[Block]

    def flagged(self, attribute: str, *flags: str) -> bool:
        """Whether an attribute such as `#arith.fastmath<afn,arcp>` has one of those flags."""
        present = self.attributes.get(attribute, "").partition("<")[2].rstrip(">").replace(" ", "").split(",")
        return not set(flags).isdisjoint(present)


@dataclass(frozen=True)
class Block:
    arguments: list[Variable]
    body: list[Instruction]
    end: Instruction

    def walk(self) -> Iterator[Instruction]:
        for op in (*self.body, self.end):
            yield op
            for region in op.regions:
                yield from region.walk()


@functools.lru_cache(16)
def read(text: str) -> Block:
    with mlir.context(builds=()):
        module = mlir.parse(text)
        mlir.run_passes(module, "linalg-generalize-named-ops")
        function = _block(mlir.only_function(module).regions[0], {})
    _mark_weights(function)
    return function


def _mark_weights(function: Block) -> None:
    """Give the attribute `IS_WEIGHT` to each op that rounds `exp(x - y)` for a later reduction to take."""
    generics = [op for op in function.body if op.name == "linalg.generic"]
    reduced = {x for op in generics if "reduction" in str(op.attributes["iterator_types"]) for x in op.operands}
    makers: dict[Variable, Instruction] = {}  # of scalars, and of the elements of tensors
    for generic in generics:
        (block,) = generic.regions
        makers |= {x: makers[y] for x, y in zip(block.arguments, generic.operands, strict=True) if y in makers}
        makers |= {x: op for op in block.body for x in op.results}
        makers |= {x: makers[y] for x, y in zip(generic.results, block.end.operands, strict=True) if y in makers}
    for rounding in (makers[x] for x in reduced if x in makers and makers[x].name == "arith.truncf"):
        power = makers.get(rounding.operands[0])
        if power and power.name == "math.exp" and getattr(makers.get(power.operands[0]), "name", "") == "arith.subf":
            rounding.attributes[IS_WEIGHT] = True


def _block(region: Any, variables: dict[Any, Variable]) -> Block:
    def define(values: Any) -> list[Variable]:
        variables.update((value, _variable(value.type)) for value in values)
        return [variables[value] for value in values]

    if len(region.blocks) > 1:
        raise unknown("branches between blocks")
    arguments, instructions = define(region.blocks[0].arguments), []
    for op in (x.operation for x in region.blocks[0].operations):
        attributes = {name: _attribute(op.attributes[name]) for name in op.attributes}
        regions = [_block(inner, variables) for inner in op.regions if len(inner.blocks)]
        operands = [variables[x] for x in op.operands]
        instructions.append(Instruction(op.name, operands, define(op.results), attributes, regions))
    return Block(arguments, instructions[:-1], instructions[-1])


def _variable(value_type: Any) -> Variable:
    if isinstance(value_type, ir.RankedTensorType):
        return Variable(element(str(value_type.element_type)), tuple(value_type.shape))
    return Variable(element(str(value_type)), None)


def _attribute(attribute: Any) -> Any:
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr):
        return attribute.value
    if isinstance(attribute, ir.ArrayAttr):
        return list(map(_attribute, attribute))
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseI32ArrayAttr):
        return list(attribute)
    if isinstance(attribute, ir.AffineMapAttr):
        return [_subscript(x, attribute.value.n_dims) for x in attribute.value.results]
    if isinstance(attribute, ir.DenseElementsAttr):
        return _dense(attribute, element(str(attribute.type.element_type)))
    return str(attribute)


def _dense(attribute: Any, kind: Element) -> Array:
    if attribute.is_splat:
        return np.broadcast_to(_attribute(attribute.get_splat_value()), attribute.type.shape)
    # The bindings cannot read every type, but MLIR prints them all: a long list as its bytes.
    literal, shape = str(attribute).partition("dense<")[2].partition(">")[0], attribute.type.shape
    if literal.startswith('"'):
        data = bytes.fromhex(literal.strip('"')[2:])
        stored = kind.numpy if isinstance(kind, Float) else f"i{len(data) // math.prod(shape)}"
        return np.frombuffer(data, stored).reshape(shape)
    name = attribute.type.element_type
    words = re.findall(r"[^][, ]+", literal)
    numbers = [ir.Attribute.parse(x if x in ("true", "false") else f"{x} : {name}").value for x in words]
    return np.array(numbers).reshape(shape)


def _subscript(expression: Any, dimensions: int) -> Subscript:
    if isinstance(expression, ir.AffineConstantExpr):
        return Subscript(constant=expression.value)
    if isinstance(expression, ir.AffineDimExpr):
        return Subscript(expression.position)
    if isinstance(expression, ir.AffineSymbolExpr):
        return Subscript(dimensions + expression.position)
    operands = tuple(_subscript(x, dimensions) for x in (expression.lhs, expression.rhs))
    return Subscript(operator=_AFFINE[type(expression)], operands=operands)
