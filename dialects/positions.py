"""Positions that a kernel computes or reads from memory, and stores to them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, tensor

from ck_mlir import mlir
from ck_mlir.mlir import Value

Size = int | Value
Place = tuple[Sequence[Value], Sequence[Value]]  # a position on each axis, and the tests that an element is there


def number(size: Size) -> Value:
    return mlir.constant(size, mlir.index_type()) if isinstance(size, int) else size


def plus(x: Size, amount: int) -> Size:
    if isinstance(x, int):
        return x + amount
    return arith.addi(x, number(amount)) if amount else x


def clamped(x: Value, most: Value) -> Value:
    return arith.minsi(arith.maxsi(x, number(0)), most)


def looked_up(table: Value, *position: Value) -> Value:
    return arith.index_cast(mlir.index_type(), tensor.extract(table, list(position)))


def is_below(x: Value, size: Size) -> Value:
    """False for a negative position too."""
    return arith.cmpi(arith.CmpIPredicate.ult, x, number(size))


def is_at_most(x: Value, y: Value) -> Value:
    return arith.cmpi(arith.CmpIPredicate.sle, x, y)


def all_of(tests: Sequence[Value]) -> Value:
    return functools.reduce(arith.andi, tests) if tests else mlir.constant(-1, mlir.integer(1))


def stored(source: Value, destination: Value, place: Callable[..., Place]) -> Value:
    """`destination` with each element of `source` where `place` of its position says, if the tests hold."""
    op = ir.Operation.create("iree_linalg_ext.map_store", [destination.type], [source, destination], regions=1)
    block = op.regions[0].blocks.append(*[mlir.index_type()] * source.type.rank)
    with ir.InsertionPoint(block):
        position, tests = place(*block.arguments)
        mlir.effect("iree_linalg_ext.yield", *position, all_of(tests))
    return op.result
