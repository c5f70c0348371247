"""Any contraction as a product of whole tiles.

Each operand is gathered into panels: tiles that are contiguous, and filled up with zeros. The gather
absorbs strides, windows, padding and element-wise producers, so that IREE is left with one product to
tile, `[B, M, K, m, k] x [B, N, K, n, k] -> [B, M, N, m, n]`, whose tiles are neither partial nor dynamic.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ck_mlir import mlir
from ck_mlir.dtypes import DType
from ck_mlir.mlir import Value
from ck_mlir.pipelines import queries
from ck_mlir.pipelines.iree import build, scalar
from ck_mlir.pipelines.iree.contraction import Contraction, Operand, widen
from ck_mlir.pipelines.iree.scalar import Scalar, Size

# Capitals count tiles. Reductions must be last: IREE moves them there, and does not permute a spec to match.
LOOPS = "BMNmnKk"
_PRODUCT = "BMNmn"


class Panels:
    """A contraction, cut into tiles of `block` = (m, n, k) elements. Its methods build IR."""

    def __init__(self, contraction: Contraction, block: Sequence[int], k_fastest: bool = True) -> None:
        self.contraction = contraction
        self.layouts = ("BMKmk", "BNKnk") if k_fastest else ("BMKkm", "BNKkn")
        self.tile = dict(zip("bmnk", (1, *block), strict=True))
        self.extents = {kind: contraction.extents(kind) for kind in "bmnk"}
        self.sizes: dict[str, Size] = {kind: math.prod(self.extents[kind]) for kind in "bmnk"}
        # A GPU refuses an empty grid, so an empty axis gets one tile of zeros.
        self.counts = {kind: scalar.at_least_one(scalar.ceil_div(self.sizes[kind], n)) for kind, n in self.tile.items()}

    def multiply(self, types: Sequence[DType], compilation_info: Any) -> Value:
        """Pack A and B as those types, and multiply them in a kernel of their own."""
        operands = zip((self.contraction.a, self.contraction.b), self.layouts, types, strict=True)
        panels = [self._pack(*operand) for operand in operands]
        zeros = build.zeros(self._shape(_PRODUCT), mlir.element(self.contraction.c.dtype))
        maps = [build.projection(len(LOOPS), list(map(LOOPS.index, axes))) for axes in (*self.layouts, _PRODUCT)]
        product = build.generic(panels, zeros, maps, self.contraction.multiply_add)
        product.owner.attributes["compilation_info"] = compilation_info
        return build.dispatch([zeros.owner, product.owner], build.dynamic(self._shape(_PRODUCT)))

    def unpack(self, product: Value) -> Value:
        """The contraction's result. The epilogue's kernel absorbs this gather."""
        loops, c = self.contraction.loops, self.contraction.c

        def element(position: list[Scalar]) -> Scalar:
            at = dict(zip(queries.loops_of(c.map), position, strict=True))
            b, m, n = (scalar.linearize([at[loop] for loop in loops[kind]], self.extents[kind]) for kind in "bmn")
            rows, columns = self.tile["m"], self.tile["n"]
            total = build.extract(product, [b, m // rows, n // columns, m % rows, n % columns])
            return total if self.contraction.starts_at_zero else total + build.extract(c.value, position)

        return build.tabulate(build.shape_of(c.value), mlir.element(c.dtype), element)

    def _shape(self, axes: str) -> list[Size]:
        return [self.counts[axis.lower()] if axis.isupper() else self.tile[axis] for axis in axes]

    def _pack(self, operand: Operand, axes: str, dtype: DType) -> Value:
        def element(position: list[Scalar]) -> Scalar:
            at = dict(zip(axes, position, strict=True))
            flat = {kind: at[kind.upper()] * self.tile[kind] + at[kind] for kind in axes if kind.islower()}
            return widen(self._element(operand, {"b": at["B"], **flat}), dtype)

        return build.tabulate(self._shape(axes), mlir.element(dtype), element)

    def _element(self, operand: Operand, flat: dict[str, Scalar]) -> Scalar:
        """The operand's element at a batch, row and k, or zero past its end."""
        ragged = [kind for kind in flat if self.sizes[kind] != self.counts[kind] * self.tile[kind]]
        inside = scalar.all_of([flat[kind] < self.sizes[kind] for kind in ragged])
        loops: list[Size] = [0] * operand.map.n_dims
        for kind, position in flat.items():
            coordinates = scalar.delinearize(scalar.masked(inside, position), self.extents[kind])
            for loop, coordinate in zip(self.contraction.loops[kind], coordinates, strict=True):
                loops[loop] = coordinate
        return scalar.masked(inside, build.extract(operand.value, scalar.subscripts(operand.map, loops)))
