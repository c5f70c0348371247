"""A grouped kernel reads its arguments from the row of a table that its tile belongs to."""

from __future__ import annotations

from iree.compiler.dialects import arith, llvm

from ck_mlir import mlir
from ck_mlir.dtypes import f64
from ck_mlir.mlir import Value
from ck_mlir.pipelines.program import FIRST_TILE, GROUPS, Argument, Kind, columns_of
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import Region
from ck_mlir.pipelines.tiled.lang.search import last_where
from ck_mlir.symbolic import Index, Varies, index, within

TABLE_NAME = "_table"
TABLE_REGION = Region(f64)  # for its element size


def enter_group(kernel: KernelBuilder, tile: Index) -> Index:
    """Make the arguments those of the group that has `tile`, and return the tile's number within it."""
    builder, columns, groups = kernel.builder, columns_of(kernel.signature), index(GROUPS)

    def field(group: Index, column: Argument) -> Value:
        pointer = kernel.memory.pointer(TABLE_NAME, group * len(columns) + columns.index(column))
        return llvm.load(mlir.integer(64), pointer, invariant=True)

    def first_tile(group: Index) -> Index:
        return builder.bind(arith.trunci(mlir.integer(32), field(group, FIRST_TILE)), Varies.TILE)

    group = last_where(builder, groups, lambda probe: within(first_tile(probe), tile + 1))
    for column in columns:
        if column != FIRST_TILE:
            receive(kernel, column, field(group, column))
    return builder.settle(tile - first_tile(group))


def receive(kernel: KernelBuilder, argument: Argument, bits: Value) -> None:
    """Give a tensor, a scalar or a size its value, from an i64."""
    if argument.kind is Kind.TENSOR:
        kernel.memory.set_address(argument.name, bits)
    elif argument.kind is Kind.SCALAR:
        (scalar,) = (p for p in kernel.signature.scalars if p.name == argument.name)
        kernel.set_scalar(scalar.name, scalar.dtype, bits)
    else:
        kernel.builder.define(argument.name, arith.trunci(mlir.integer(32), bits))
