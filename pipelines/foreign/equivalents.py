"""Ops that other tools write, in terms of those that the `tiled` pipeline and the interpreter read."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence

from iree.compiler import ir
from iree.compiler.dialects import tensor

from ck_mlir import mlir
from ck_mlir.dtypes import f32
from ck_mlir.mlir import Operation, Value
from ck_mlir.pipelines import queries
from ck_mlir.pipelines.foreign import attention
from ck_mlir.pipelines.iree import build
from ck_mlir.pipelines.iree.scalar import Scalar, Size

_TUNING = ("compilation_info", "lowering_config", "translation_info", "root_op")


def substitute(function: Operation, kept: Container[str]) -> list[str]:
    """Returns what a user should know."""
    notes = []
    for op in [function, *queries.nested(function)]:
        for name in (name for name in _TUNING if name in op.attributes):
            del op.attributes[name]
    for op in list(queries.nested(function)):
        if op.operation.name == "cf.assert":
            op.erase()
            notes.append("Its cf.assert ops are left out.")
        elif op.operation.name in _EQUIVALENTS and op.operation.name not in kept:
            with ir.InsertionPoint(op):
                if value := _EQUIVALENTS[op.operation.name](op):
                    build.replace(op, [value])
    return notes


def _softmax(op: Operation) -> Value | None:
    """In f32 at least, and rounded once."""
    if not queries.is_tensor(op.input):
        return None
    given, axis, shape, rank = (
        op.input.type.element_type,
        op.dimension.value,
        build.shape_of(op.input),
        op.input.type.rank,
    )
    element = given if given.width >= f32.bits else mlir.element(f32)
    whole, row = (build.projection(rank, [i for i in range(rank) if i != skipped]) for skipped in (None, axis))

    def along(combiner: str, start: float, terms: Value) -> Value:
        first = build.filled([*shape[:axis], *shape[axis + 1 :]], start, element)
        return build.generic([terms], first, [whole, row], lambda x, total: total.apply(combiner, x))

    def by_rows(x: Value, totals: Value, body: Callable[[Scalar, Scalar], Scalar]) -> Value:
        return build.generic([x, totals], build.empty(shape, element), [whole, row, whole], lambda *e: body(*e[:2]))

    source = build.converted("arith.extf", op.input, element)
    weights = by_rows(source, along("arith.maximumf", -math.inf, source), lambda x, top: (x - top).apply("math.exp"))
    shares = by_rows(weights, along("arith.addf", 0, weights), lambda x, total: x / total)
    return build.converted("arith.truncf", shares, given)


def _reshaped(source: Value, result: mlir.Type, sizes: Sequence[Value]) -> Value | None:
    """By way of one long axis. `sizes` are those of the result that are left to run time."""
    if not (queries.is_tensor(source) and source.type.rank and result.rank):
        return None

    def flat(like: mlir.Type) -> mlir.Type:
        return mlir.tensor([math.prod(like.shape) if like.has_static_shape else "?"], like.element_type)

    if source.type.rank > 1:
        source = tensor.collapse_shape(flat(source.type), source, [list(range(source.type.rank))])
    if source.type != flat(result):
        source = tensor.cast(flat(result), source)
    return (
        source
        if result.rank == 1
        else tensor.expand_shape(result, source, [list(range(result.rank))], sizes, result.shape)
    )


def _reshape(op: Operation) -> Value | None:
    result, listed = op.result.type, queries.producer(op.shape, "tensor.from_elements")
    if not queries.is_tensor(op.result) or not (result.has_static_shape or listed):
        return None
    sizes = [Scalar(listed.elements[axis]) for axis in range(result.rank) if listed and result.is_dynamic_dim(axis)]
    return _reshaped(op.source, result, [x.cast("arith.index_cast", mlir.index_type()).value for x in sizes])


def _shape(op: Operation) -> list[Size]:
    return build.mixed(op.result.type.shape, op.result_dims)


_EQUIVALENTS: dict[str, Callable[[Operation], Value | None]] = {
    "iree_linalg_ext.attention": attention.spelled_out,
    "linalg.softmax": _softmax,
    "tensor.reshape": _reshape,
    "flow.tensor.reshape": lambda op: _reshaped(op.source, op.result.type, op.result_dims),
    "flow.tensor.empty": lambda op: build.empty(_shape(op), op.result.type.element_type),
    "flow.tensor.splat": lambda op: mlir.create("tensor.splat", op.result.type, op.value, *op.result_dims),
    "util.unfoldable_constant": lambda op: mlir.create(
        "arith.constant", op.results[0].type, value=op.attributes["value"]
    ),
}
