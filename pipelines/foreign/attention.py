"""`iree_linalg_ext.attention`, in the generics that the fused attention kernel is matched by."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ck_mlir import mlir
from ck_mlir.dtypes import f32
from ck_mlir.mlir import Operation, Type, Value
from ck_mlir.pipelines import queries
from ck_mlir.pipelines.iree import build
from ck_mlir.pipelines.iree.scalar import Scalar, Size

_LOWEST = float(np.finfo(np.float32).min)


class _Indexed(NamedTuple):
    tensor: Value
    loops: Sequence[int]  # the op's, one for each axis


def spelled_out(op: Operation) -> Value | None:
    """None for what only IREE's own kernel takes: types other than f16 and bf16, and a function of the scores."""
    operands = [_Indexed(x, queries.loops_of(own)) for x, own in zip(op.operands, queries.maps_of(op), strict=True)]
    q, k, v, (scale, _), *masks, out = operands
    half, wide = q.tensor.type.element_type, mlir.element(f32)
    is_plain = all(x.is_projected_permutation for x in queries.maps_of(op)) and len(op.results) == 1
    is_plain &= queries.yielded(op) == list(queries.body_of(op).arguments)
    if not is_plain or {str(x.tensor.type.element_type) for x in (q, k, v)} not in ({"f16"}, {"bf16"}):
        return None
    tensors = _Tensors({i: n for x in (out, v, k, q) for i, n in zip(x.loops, build.shape_of(x.tensor), strict=True)})
    rows = [loop for loop in out.loops if loop in (*q.loops, *k.loops)]
    square = [*rows, *(loop for loop in v.loops if loop not in out.loops)]

    def score(product: Scalar, *mask: Scalar) -> Scalar:
        scaled = product * _as_float(Scalar(scale), wide)
        if mask and not mask[0].is_float:
            return mask[0].cast("arith.trunci", mlir.integer(1)).select(scaled, -math.inf)
        return scaled + _as_float(mask[0], wide) if mask else scaled

    def share(total: Scalar, divisor: Scalar) -> Scalar:
        # The largest weight is 1, so the maximum changes only a row that is all masked, from 0 / 0 to 0.
        return _as_float(total / divisor.apply("arith.maximumf", 1), out.tensor.type.element_type)

    scores = tensors.mapped([tensors.product(q, k, square), *masks], square, wide, score)
    largest = tensors.reduced([scores], rows, _LOWEST, lambda x, top: top.apply("arith.maximumf", x))
    weights = tensors.mapped([scores, largest], square, wide, lambda x, top: (x - top).apply("math.exp"))
    total = tensors.reduced([weights], rows, 0, lambda x, running: running + x)
    rounded = weights._replace(tensor=build.converted("arith.truncf", weights.tensor, half))
    sums = tensors.product(rounded, v, out.loops)
    result = tensors.mapped([sums, total], out.loops, out.tensor.type.element_type, share).tensor
    return result if result.type == out.tensor.type else mlir.create("tensor.cast", out.tensor.type, result)


def _as_float(x: Scalar, wanted: Type) -> Scalar:
    return x.cast("arith.extf" if wanted.width > x.type.width else "arith.truncf", wanted)


class _Tensors(NamedTuple):
    """Builds generics over some of the op's loops."""

    sizes: Mapping[int, Size]

    def mapped(
        self, inputs: Sequence[_Indexed], loops: Sequence[int], element: Type, body: Callable[..., Scalar]
    ) -> _Indexed:
        blank = _Indexed(build.empty([self.sizes[loop] for loop in loops], element), loops)
        return _generic(inputs, blank, lambda *elements: body(*elements[:-1]))

    def reduced(
        self, inputs: Sequence[_Indexed], loops: Sequence[int], start: float, body: Callable[..., Scalar]
    ) -> _Indexed:
        first = build.filled([self.sizes[loop] for loop in loops], start, mlir.element(f32))
        return _generic(inputs, _Indexed(first, loops), body)

    def product(self, a: _Indexed, b: _Indexed, loops: Sequence[int]) -> _Indexed:
        return self.reduced(
            [a, b], loops, 0, lambda x, y, total: total + _as_float(x, total.type) * _as_float(y, total.type)
        )


def _generic(inputs: Sequence[_Indexed], start: _Indexed, body: Callable[..., Scalar]) -> _Indexed:
    order = list(dict.fromkeys(loop for x in (start, *inputs) for loop in x.loops))
    maps = [build.projection(len(order), list(map(order.index, x.loops))) for x in (*inputs, start)]
    return start._replace(tensor=build.generic([x.tensor for x in inputs], start.tensor, maps, body))
