"""Finds the sums of products in a function, and sees each as a batched matrix product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir

from ck_mlir import dtypes, mlir
from ck_mlir.dtypes import DType
from ck_mlir.mlir import Operation, Value
from ck_mlir.pipelines import queries
from ck_mlir.pipelines.iree import build
from ck_mlir.pipelines.iree.scalar import Scalar, Size

_KNOWN = {dtype.name for dtype in dtypes.CK_TYPES}
# A loop's kind, by whether it indexes A, B and the result.
_KINDS = {(True, True, True): "b", (True, False, True): "m", (False, True, True): "n", (True, True, False): "k"}


@dataclass(frozen=True)
class Operand:
    value: Value
    map: Any

    @property
    def dtype(self) -> DType:
        return mlir.dtype_of(self.value.type)


@dataclass(frozen=True)
class Contraction:
    """`c[b, m, n] += a[b, m, k] * b[b, n, k]`, where each of b, m, n and k stands for any number of loops."""

    op: Operation
    a: Operand
    b: Operand
    c: Operand
    loops: dict[str, list[int]]  # by kind, slowest first
    axes: list[tuple[Value, int]]  # for each loop, a tensor and an axis of it that is as long

    @property
    def starts_at_zero(self) -> bool:
        return queries.constant_of(self.c.value) == 0

    @property
    def is_empty(self) -> bool:
        return any(value.type.shape[axis] == 0 for value, axis in self.axes)

    @property
    def slides(self) -> bool:
        """Whether it reads an operand through a window, as a convolution does."""
        return not (self.a.map.is_projected_permutation and self.b.map.is_projected_permutation)

    def static_size(self, kind: str) -> int | None:
        axes = [self.axes[loop] for loop in self.loops[kind]]
        if any(value.type.is_dynamic_dim(axis) for value, axis in axes):
            return None
        return math.prod(value.type.shape[axis] for value, axis in axes)

    def extents(self, kind: str) -> list[Size]:
        return [build.shape_of(value)[axis] for value, axis in (self.axes[loop] for loop in self.loops[kind])]

    def multiply_add(self, x: Scalar, y: Scalar, total: Scalar) -> Scalar:
        return total + widen(x, self.c.dtype) * widen(y, self.c.dtype)


def widen(x: Scalar, dtype: DType) -> Scalar:
    if mlir.dtype_of(x.value.type) is dtype:
        return x
    return x.cast("arith.extf" if dtype.is_float else "arith.extsi", mlir.element(dtype))


def find(function: Operation) -> list[Operation]:
    return [op for op in queries.on_host(function) if match(op)]


def match(op: Operation) -> Contraction | None:
    if op.operation.name != "linalg.generic" or (len(op.inputs), len(op.results)) != (2, 1):
        return None
    if not all(str(getattr(x.type, "element_type", None)) in _KNOWN for x in op.operands):
        return None
    operands = a, b, c = [Operand(*pair) for pair in zip(op.operands, queries.maps_of(op), strict=True)]
    if not c.map.is_projected_permutation or not _is_multiply_add(op):
        return None
    axes = {
        subscript.position: (x.value, axis)
        for x in operands
        for axis, subscript in enumerate(x.map.results)
        if isinstance(subscript, ir.AffineDimExpr)
    }
    used = [queries.loops_of(x.map) for x in operands]
    kinds = {loop: _KINDS.get((loop in used[0], loop in used[1], loop in used[2])) for loop in range(c.map.n_dims)}
    if None in kinds.values() or len(axes) < len(kinds):
        return None

    def of_kind(kind: str, order: Sequence[int]) -> list[int]:
        return [loop for loop in order if kinds[loop] == kind]

    loops = {kind: of_kind(kind, used[0 if kind == "k" else 2]) for kind in "bmnk"}
    return Contraction(op, a, b, c, loops, [axes[loop] for loop in sorted(axes)])


def _is_multiply_add(op: Operation) -> bool:
    def operands(value: Value, *names: str) -> list[Value]:
        return next((list(found.operands) for name in names if (found := queries.producer(value, name))), [])

    x, y, total = queries.body_of(op).arguments
    terms = operands(queries.yielded(op)[0], "arith.addf", "arith.addi")
    if total not in terms:
        return False
    terms.remove(total)
    factors = operands(terms[0], "arith.mulf", "arith.muli")
    sources = [(operands(factor, "arith.extf", "arith.extsi") or [factor])[0] for factor in factors]
    return sources in ([x, y], [y, x])
