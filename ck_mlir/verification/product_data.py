"""Inputs on which the faults of a GEMM or a convolution show. docs/numerics.md says what each kind is for."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ck_mlir.ops.base import Product
from ck_mlir.ops.gemm import row_reductions
from ck_mlir.ops.operands import element_type
from ck_mlir.verification import samples, scales
from ck_mlir.verification.intervals import Interval, convert, evaluate
from ck_mlir.verification.oracle import Data, Inputs, Recipe
from ck_mlir.verification.samples import refilled, small_integers
from ck_mlir.verification.scales import Probe, Scale
from ck_mlir.verification.sums import LONG_SUM

_Operands = Callable[[np.ndarray, np.ndarray, np.random.Generator], tuple[np.ndarray, np.ndarray]]

_TOTAL = 3  # of each sum that cancels
_RANDOM_BYTE = 74  # the root mean square of one


class ProductData:
    def __init__(self, op: Product) -> None:
        self._op = op

    def recipes(self, inputs: Inputs) -> Iterator[Recipe]:
        op, (a, _, extras) = self._op, self._op._split(inputs)
        terms, dtypes = op._terms(a[0].shape), [x.tensor.dtype for x in (op._a, op._b)]
        walk = math.sqrt(terms) * np.random.default_rng(0).standard_normal(scales.PROBES)

        room = [scales.exponents(x, 6 if x.is_float else 128) for x in dtypes]
        size = math.prod(1 if x.is_float else _RANDOM_BYTE for x in dtypes)
        probes = self._probes(size * walk, size * math.sqrt(terms) / 4, room, extras, must_show=True)
        chosen = scales.most_telling(self._results, probes)
        if any(x.exponent for x in chosen):
            yield self._recipe("data that keeps its epilogue out of saturation", Data.RANDOM, None, chosen, room)
        if exponent := scales.saturating(functools.partial(self._results, overflows=False), probes):
            chosen = [Scale(exponent), *[Scale()] * len(extras)]
            yield self._recipe("data that reaches the limits of its epilogue", Data.RANDOM, None, chosen, room)

        extras = list(map(small_integers, extras))
        room = [scales.exponents(x, peak) for x, peak in zip(dtypes, (1, samples.LONGEST_STEP), strict=True)]
        probes = self._probes(np.full(scales.PROBES, float(_TOTAL)), 1, room, extras, must_show=False)
        chosen = scales.most_telling(self._results, probes, signs=(0, 1, -1))
        yield self._recipe("small integers whose sums nearly cancel", Data.WHOLE, self._cancelling, chosen, room)
        if any(x.kind in ("max", "min") for x in row_reductions(op)):
            yield self._recipe("rows whose extremes are at their ends", Data.WHOLE, self._with_edges, chosen, room)
        if terms > LONG_SUM:
            room = [scales.exponents(x, 3) for x in dtypes]
            chosen = scales.most_telling(self._results, self._probes(4.7 * walk, 4, room, extras, must_show=False))
            yield self._recipe("small integers", Data.WHOLE, _independent, chosen, room)

    def _probes(
        self, sums: np.ndarray, nudge: float, room: Sequence[range], extras: Inputs, must_show: bool
    ) -> list[Probe]:
        exponents = range(sum(x[0] for x in room), sum(x[-1] for x in room) + 1)
        others = [Probe.of(x, element_type(kind), must_show) for x, kind in zip(extras, self._op._extras, strict=True)]
        return [Probe(sums, nudge, exponents, self._op._accumulator.is_float), *others]

    def _results(self, arguments: list[Interval], overflows: bool = True) -> list[Interval]:
        """An element of the result, and what it adds to each row reduction."""
        op = self._op
        value = evaluate(op._epilogue, arguments)
        dtype = op._out.dtype if overflows or op._out.dtype.is_fp8 else op._epilogue.dtype
        return [convert(value, op._epilogue.dtype, dtype), *(evaluate(x.function, [value]) for x in row_reductions(op))]

    def _recipe(
        self, name: str, data: Data, operands: _Operands | None, chosen: list[Scale], room: list[range]
    ) -> Recipe:
        """The scale of the sums is shared between A and B."""
        (exponent, sign), *extra_scales = chosen
        of_b = _nearest(room[1], exponent - _nearest(room[0], exponent // 2))

        def make(inputs: Inputs, random: np.random.Generator) -> Inputs:
            (a, *with_a), (b, *with_b), extras = self._op._split(inputs)
            if operands:
                a_values, b_values = operands(a, b, random)
                a, b = refilled(a, a_values), refilled(b, (sign or 1) * b_values)
                # Neither x - 2 nor 2 * x is zero at 1 or -1, whatever function an operand goes through.
                with_a, with_b = ([refilled(x, 2) for x in others] for others in (with_a, with_b))
                extras = list(map(small_integers, extras))
            a, b = Scale(exponent - of_b).applied(a), Scale(of_b).applied(b)
            return [a, *with_a, b, *with_b, *map(Scale.applied, extra_scales, extras)]

        return Recipe(name, data, make)

    def _cancelling(self, a: np.ndarray, b: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """B's terms add up to a small total. A is 1 or -1, and B has the same signs along the axes that they share."""
        op, (a_axes, b_axes, out_axes) = self._op, self._op._axes
        order = [*(axis for axis in range(b.ndim) if axis not in op._summed_axes), *op._summed_axes]
        shape = [b.shape[axis] for axis in order]
        kept = len(shape) - len(op._summed_axes)
        terms = samples.cancelling([*shape[:kept], math.prod(shape[kept:])], _TOTAL, random)
        a_values, b_values = np.ones([1] * a.ndim, np.int8), terms.reshape(shape).transpose(np.argsort(order))
        # A function such as relu would not keep the signs.
        for label in () if op._a.function else sorted(set(a_axes) - {"", *out_axes}):
            signs = _signs(a.shape[a_axes.index(label)], random)
            a_values, b_values = a_values * _along(signs, label, a_axes), b_values * _along(signs, label, b_axes)
        return a_values, b_values

    def _with_edges(self, a: np.ndarray, b: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Sums of 1 in the first column, 2 between and 3 in the last. Every other row has them negated."""
        a_axes, b_axes, _ = self._op._axes
        sums = np.full(b.shape[-1], 2, np.int8)
        sums[:1], sums[-1:] = 1, 3
        rows = np.resize(np.array([-1, 1], np.int8), a.shape[a_axes.index("m")] if "m" in a_axes else 1)
        is_first = np.arange(b.shape[-2]) == 0
        return _along(rows, "m", a_axes), _along(is_first, "k", b_axes) * sums


def _nearest(room: range, exponent: int) -> int:
    return min(max(exponent, room[0]), room[-1])


def _independent(a: np.ndarray, b: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    x, y = (_signs(x.shape, random) * random.integers(1, 4, x.shape, np.int8) for x in (a, b))
    return x, y


def _signs(shape: int | tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    return 1 - 2 * random.integers(0, 2, shape, np.int8)


def _along(values: np.ndarray, label: str, axes: Sequence[str]) -> np.ndarray:
    return values.reshape([len(values) if axis == label else 1 for axis in axes])
