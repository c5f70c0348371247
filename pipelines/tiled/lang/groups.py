"""A grouped kernel reads its arguments from the row of a table that its tile belongs to."""

from __future__ import annotations

from iree.compiler.dialects import arith, llvm, math

from ck_mlir import mlir
from ck_mlir.dtypes import f64
from ck_mlir.mlir import Value
from ck_mlir.pipelines.program import GROUPS
from ck_mlir.pipelines.tiled.lang.kernel import Kernel
from ck_mlir.pipelines.tiled.lang.memory import Region
from ck_mlir.symbolic import Index, Varies, index, minimum, within

TABLE = "_table"  # laid out as `Entry` describes
TABLE_REGION = Region(f64)  # for its element size


def enter_group(kernel: Kernel, tile: Index) -> Index:
    """Make the arguments those of the group that has `tile`, and return the tile's number within it."""
    builder, signature, groups = kernel.builder, kernel.signature, index(GROUPS)
    width = 1 + len(signature.parameters) + len(signature.symbols)

    def field(group: Index, column: int) -> Value:
        return llvm.load(mlir.integer(64), kernel.memory.pointer(TABLE, group * width + column), invariant=True)

    def first_tile(group: Index) -> Index:
        return builder.bind(arith.trunci(mlir.integer(32), field(group, 0)), Varies.TILE)

    # A binary search, from the highest bit of the group's number down.
    unused_bits = builder.bind(math.ctlz(builder.integer(groups)), Varies.NEVER, 32)
    with builder.loop(unused_bits, 32, carry=[builder.integer(0)], varies=Varies.TILE) as search:
        found = builder.bind(search.values[0], Varies.TILE)
        bit = builder.bind(arith.shli(builder.integer(1), builder.integer(31 - search.index)), Varies.TILE)
        probe = minimum(found + bit, groups - 1)
        search.values = [builder.integer(builder.select(within(first_tile(probe), tile + 1), probe, found))]
    group = builder.bind(search.values[0], Varies.TILE)

    columns = (field(group, column) for column in range(1, width))
    for tensor in signature.tensors:
        kernel.memory.set_address(tensor.name, next(columns))
    for scalar in signature.scalars:
        kernel.set_scalar(scalar.name, scalar.dtype, next(columns))
    for symbol in signature.symbols:
        builder.define(symbol, arith.trunci(mlir.integer(32), next(columns)))
    return builder.settle(tile - first_tile(group))
