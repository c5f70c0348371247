"""A binary search, as in a table of where each group or sequence begins."""

from __future__ import annotations

from collections.abc import Callable

from iree.compiler.dialects import arith, math

from ck_mlir.pipelines.tiled.lang.builder import Builder
from ck_mlir.symbolic import Index, Mask, Varies, minimum


def last_where(builder: Builder, count: Index, holds: Callable[[Index], Mask]) -> Index:
    """The last number below `count` to pass a test that all before it pass too, found from its highest bit down."""
    unused_bits = builder.bind(math.ctlz(builder.integer(count)), Varies.NEVER, 32)
    with builder.loop(unused_bits, 32, carry=[builder.integer(0)], varies=Varies.TILE) as search:
        found = builder.bind(search.values[0], Varies.TILE)
        bit = builder.bind(arith.shli(builder.integer(1), builder.integer(31 - search.index)), Varies.TILE)
        probe = builder.settle(minimum(found + bit, count - 1))
        search.values = [builder.integer(builder.select(holds(probe), probe, found))]
    return builder.bind(search.values[0], Varies.TILE, count.high - 1)
