"""Single elements of tensors, computed from the ops that define them, and arithmetic on positions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import affine

from ck_mlir import mlir
from ck_mlir.mlir import Operation, Value
from ck_mlir.pipelines.iree import build
from ck_mlir.pipelines.iree.build import Scalar, Size

_DEEPEST = 6  # element-wise ops behind one read. A chain that branches and rejoins doubles with each.


def read(value: Value, position: Sequence[Size], depth: int = _DEEPEST) -> Scalar:
    """One element of `value`. It is computed on the spot where that spares storing the tensor."""
    if not isinstance(value.type, ir.ShapedType):
        return Scalar(value)
    if (fill := build.producer(value, "linalg.fill")) and fill.inputs[0].type == value.type.element_type:
        return Scalar(fill.inputs[0])
    if 0 in value.type.shape:
        return Scalar(mlir.constant(0, value.type.element_type))
    if depth and (op := _formula(value)):
        return _evaluate(op, position, depth - 1)
    if (op := build.producer(value, "tensor.pad")) and not list(op.low) and len(build.body_of(op).operations) == 1:
        (padding,) = build.yielded(op)
        if not isinstance(padding, ir.BlockArgument):
            return _read_padded(op, position, Scalar(padding), depth)
    return build.extract(value, position)


def is_gathered(value: Value, depth: int = _DEEPEST) -> bool:
    """Whether `value` is element-wise, and it or one of its sources is a function of the position alone.

    That includes a constant panel, which IREE would fold into its product, and then crash on the spec.
    """
    if not depth or (op := _formula(value)) is None:
        return False
    extracts = any(inner.operation.name == "tensor.extract" for inner in build.nested(op))
    return extracts or not len(op.inputs) or any(is_gathered(x, depth - 1) for x in op.operands)


def _formula(value: Value) -> Operation | None:
    op = build.producer(value, "linalg.generic")
    is_formula = op and build.is_elementwise(op) and not any(len(inner.regions) for inner in build.nested(op))
    return op if is_formula else None


def _evaluate(op: Operation, position: Sequence[Size], depth: int) -> Scalar:
    maps = build.maps_of(op)
    loops = [position[axis] for axis in build.inverse(build.loops_of(maps[-1]))]
    arguments = {
        argument: read(operand, subscripts(indexing_map, loops), depth).value
        for argument, operand, indexing_map in zip(build.body_of(op).arguments, op.operands, maps, strict=True)
        if not build.is_unused(argument)
    }
    return inline(op, arguments, loops, depth)[0]


def inline(
    op: Operation, arguments: Mapping[Value, Value], loops: Sequence[Size] = (), depth: int = _DEEPEST
) -> list[Scalar]:
    """Copy the body of `op` to the insertion point, and return what it yields."""
    copies = dict(arguments)
    for inner in list(build.body_of(op).operations)[:-1]:
        operands = [copies.get(operand, operand) for operand in inner.operands]
        if inner.operation.name == "linalg.index":
            results = [build.index(loops[inner.attributes["dim"].value]).value]
        elif inner.operation.name == "tensor.extract":
            results = [read(operands[0], list(map(Scalar, operands[1:])), depth).value]
        else:
            copy = inner.clone()
            for number, operand in enumerate(operands):
                copy.operands[number] = operand
            results = list(copy.results)
        copies.update(zip(inner.results, results, strict=True))
    return [Scalar(copies.get(result, result)) for result in build.yielded(op)]


def _read_padded(pad: Operation, position: Sequence[Size], padding: Scalar, depth: int) -> Scalar:
    inner, tests = list(position), []
    for axis, (low, high) in enumerate(zip(pad.static_low, pad.static_high, strict=True)):
        if low or high:
            shifted = build.index(position[axis]) - low
            tests.append(shifted.compare("ult", build.shape_of(pad.source)[axis]))
            inner[axis] = masked(tests[-1], shifted)
    inside, element = all_of(tests), read(pad.source, inner, depth)
    return element if inside is None else inside.select(element, padding)


def subscripts(indexing_map: Any, loops: Sequence[Size]) -> list[Size]:
    def subscript(axis: int, expression: Any) -> Size:
        if isinstance(expression, ir.AffineDimExpr):
            return loops[expression.position]
        return Scalar(affine.apply(indexing_map.get_submap([axis]), [build.index(x).value for x in loops]))

    return [subscript(*pair) for pair in enumerate(indexing_map.results)]


def all_of(tests: Sequence[Scalar]) -> Scalar | None:
    return functools.reduce(operator.and_, tests) if tests else None


def masked(inside: Scalar | None, x: Scalar) -> Scalar:
    return x if inside is None else inside.select(x, 0)


def linearize(coordinates: Sequence[Scalar], extents: Sequence[Size]) -> Size:
    flat: Size = 0
    for coordinate, extent in zip(coordinates, extents, strict=True):
        flat = flat * extent + coordinate
    return flat


def delinearize(flat: Scalar, extents: Sequence[Size]) -> list[Scalar]:
    coordinates = []
    for extent in map(build.at_least_one, reversed(extents[1:])):
        coordinates.append(flat % extent)
        flat //= extent
    return [flat, *reversed(coordinates)] if extents else []
