"""A contraction and all that is fused with it, in the coordinates of a batched GEMM."""

from __future__ import annotations

from dataclasses import dataclass

from ck_mlir import mlir
from ck_mlir.dtypes import DType
from ck_mlir.pipelines.tiled.graph.nodes import Node, Sum
from ck_mlir.symbolic import Index, Mask

BATCH, M, N, K = "_batch", "_m", "_n", "_k"  # the variables of every offset and mask


class Unsupported(Exception):
    """The IR is outside the form that `tiled` accepts. The message says how."""


@dataclass(frozen=True)
class Store:
    tensor: str
    offset: Index
    mask: Mask
    value: Node
    atomic: bool = False


@dataclass(frozen=True)
class Reduction:
    """`value` combined along N by the op `combiner`."""

    combiner: str
    value: Node
    result: Sum


@dataclass(frozen=True)
class Problem:
    """Loads and stores are masked against their own tensors, but not yet against a tile's overhang."""

    extents: dict[str, Index]
    operands: tuple[Node, Node] | None  # A and B; None where nothing is summed
    sum: Sum
    stores: tuple[Store, ...]
    reductions: tuple[Reduction, ...] = ()
    row_stores: tuple[Store, ...] = ()  # of functions of the reductions

    @property
    def accumulator(self) -> DType:
        return mlir.dtype_of(self.sum.type)

    @property
    def multiplies(self) -> bool:
        return self.operands is not None and self.extents[K] != 0 and not self.is_empty

    @property
    def is_empty(self) -> bool:
        return any(self.extents[axis] == 0 for axis in (BATCH, M, N))
