"""What this family computes: products, weights that are functions of them, and sums of values by those weights.

In attention the product is a query's with a key. Its gradients have two products, and for the gradients of K and V
the queries and the keys change places. So "rows" are what a workgroup keeps, and "keys" are what passes through it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ck_mlir import mlir
from ck_mlir.dtypes import DType
from ck_mlir.pipelines.tiled.graph.function import Store
from ck_mlir.pipelines.tiled.graph.nodes import Apply, Loops, Node, Supplied, walk
from ck_mlir.symbolic import Index, Mask

REPEAT = "_repeat"  # a second loop that the sums run over: the heads that share a key


@dataclass(frozen=True)
class Product:
    rows: Node  # over M and K
    keys: Node  # over N and K
    depth: int
    result: Supplied  # over M and N


@dataclass(frozen=True)
class WeightedSum:
    weight: Node  # in f32, over M and N; under a softmax, the score
    values: Node  # over N for its columns, and K for the keys
    width: int
    result: Supplied  # over M and N, as are the stores


@dataclass(frozen=True)
class Softmax:
    floor: float  # where a row's maximum starts
    largest: Supplied
    total: Supplied  # of exp(score - largest)


@dataclass(frozen=True)
class Sequence:
    """The rows of sequences that lie one after another, each of which may be shorter than the loop over it."""

    loop: str  # the one of the batch that numbers them
    start: Index  # each begins where the one before it ends
    total: Index  # and the last ends no later than this


@dataclass(frozen=True)
class Chain:
    """Loads and stores are masked against their own tensors, but not yet against a tile's overhang."""

    batch: Loops
    queries: Index
    group: int  # row M is query M // group of head M % group, so that the heads of a group share each key
    keys: Index
    repeats: int
    products: tuple[Product, ...]
    sums: tuple[WeightedSum, ...]
    stores: tuple[Store, ...]
    visible: Mask  # over M and N; where it fails, the weights are zero
    softmax: Softmax | None
    live_queries: Index  # how many of them are stored, which may be looked up
    sequences: Sequence | None

    @property
    def rows(self) -> Index:
        return self.queries * self.group

    @property
    def dtype(self) -> DType:
        return mlir.dtype_of(self.products[0].rows.type)

    @property
    def is_approximate(self) -> bool:
        """Whether every weight comes from an exponential, so that its last bits in f32 mean nothing."""
        names = ({node.name for node in walk([x.weight]) if isinstance(node, Apply)} for x in self.sums)
        return bool(self.softmax) or all(x & {"math.exp", "math.exp2"} for x in names)

    def typical_rows(self, sizes: Mapping[str, int]) -> int:
        """Of one head in an average sequence."""
        sequences = max(self.batch[self.sequences.loop].evaluate(sizes) - 1, 1) if self.sequences else 1
        return -(-self.rows.evaluate(sizes) // sequences)

    def shares_products_with(self, other: Chain) -> bool:
        alike = replace(other, products=self.products, sums=self.sums, stores=self.stores) == self
        return alike and not self.softmax and not set(self.products).isdisjoint(other.products)

    def joined(self, other: Chain) -> Chain:
        products = tuple(dict.fromkeys(self.products + other.products))
        return replace(self, products=products, sums=self.sums + other.sums, stores=self.stores + other.stores)

    def separated(self) -> Iterator[Chain]:
        """A chain for each sum. They take fewer registers, and compute shared products again."""
        if len(self.sums) == 1:
            yield self
            return
        for own, store in zip(self.sums, self.stores, strict=True):
            used = set(walk([own.weight]))
            products = tuple(x for x in self.products if x.result in used)
            yield replace(self, products=products, sums=(own,), stores=(store,))
