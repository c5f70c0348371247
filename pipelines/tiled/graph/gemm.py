"""A sum of products and all that is fused with it, seen as a batched GEMM."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from ck_mlir import mlir
from ck_mlir.dtypes import DType, accumulator_for
from ck_mlir.errors import OperandError
from ck_mlir.pipelines.tiled.graph.function import Store, Unsupported
from ck_mlir.pipelines.tiled.graph.nodes import Node, Reduction, Supplied
from ck_mlir.symbolic import Index

BATCH, M, N, K = "_batch", "_m", "_n", "_k"  # the variables of every offset and mask
EXPERT = "_expert"  # and in a routed product, the one whose B a tile takes


@dataclass(frozen=True)
class RowReduction:
    """`value` combined along N by the op `combiner`."""

    combiner: str
    value: Node
    result: Supplied


@dataclass(frozen=True)
class BlockScales:
    """A sum is that of its blocks of K, each times A's scale for its row and B's for its column."""

    depth: int  # so many aligned k share their scales, a power of two
    a: Node | None
    b: Node | None

    @property
    def are_exponents(self) -> bool:
        """Whether they are E8M0, for the matrix instruction to apply. Otherwise they are f32, for the partial sums."""
        return any(x and x.type.width == 8 for x in (self.a, self.b))


@dataclass(frozen=True)
class Routing:
    """Which expert each row has. Only the device knows, so both forms have lookups."""

    experts: int
    key: Index | None = None  # a row's expert, as a function of M
    run: tuple[Index, Index] | None = None  # or else an expert's first row and its end, as functions of EXPERT


@dataclass(frozen=True)
class GemmView:
    """Loads and stores are masked against their own tensors, but not yet against a tile's overhang."""

    extents: dict[str, Index]
    operands: tuple[Node, Node] | None  # A and B; None where nothing is summed
    sum: Supplied
    stores: tuple[Store, ...]
    reductions: tuple[RowReduction, ...] = ()
    row_stores: tuple[Store, ...] = ()  # of functions of the reductions
    scales: BlockScales | None = None
    notes: tuple[str, ...] = ()  # for the user, on what is slow about its operands
    twin: GemmView | None = None  # a second product of the same A, whose sums the stores use too; it has none itself
    routing: Routing | None = None
    # If groups are merged so that B is zero off its diagonal: each one's N and K. Those zeros must not be multiplied.
    diagonal: tuple[int, int] | None = None

    @property
    def products(self) -> list[GemmView]:
        return [self, self.twin] if self.twin else [self]

    @property
    def sums(self) -> list[Supplied]:
        return [product.sum for product in self.products]

    @property
    def accumulator(self) -> DType:
        return mlir.dtype_of(self.sum.type)

    @property
    def multiplies(self) -> bool:
        return self.operands is not None and self.extents[K] != 0 and not self.is_empty

    @property
    def is_empty(self) -> bool:
        return any(self.extents[axis] == 0 for axis in (BATCH, M, N))


def matrix_operands(contraction: Reduction) -> tuple[Node, Node]:
    """Its factors, if they are of types that matrix instructions sum in the contraction's type."""
    (a, b), total = contraction.factors, contraction.term.type
    with suppress(OperandError):
        if mlir.element(accumulator_for(mlir.dtype_of(a.type), mlir.dtype_of(b.type))) == total:
            return a, b
    raise Unsupported(f"no matrix instruction sums {a.type} times {b.type} in {total}")
