"""Quantised operands in a check: their values in float64, and data that shows a wrong scale or a wrong nibble."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ck_mlir.dtypes import DType, e8m0, f32
from ck_mlir.ops.base import by_operand
from ck_mlir.ops.operands import Operand, element_type, is_scalar
from ck_mlir.ops.quantized import Quantized, Spread
from ck_mlir.verification.intervals import Interval, roundoff
from ck_mlir.verification.oracle import Data, Inputs, Recipe
from ck_mlir.verification.pieces import Region
from ck_mlir.verification.samples import refilled, small_integers
from ck_mlir.verification.scales import Scale

_CODES = np.arange(16, dtype=np.uint8)
_NIBBLES = {"uint4": _CODES, "int4": _CODES.view(ml_dtypes.int4), "fp4": _CODES.view(ml_dtypes.float4_e2m1fn)}
_TYPICAL_NIBBLE, _TYPICAL_BYTE = 4, 64

_Change = Callable[[Any, list[Any], np.random.Generator], list[Any]]


def shape_of(operand: Operand, inputs: Inputs) -> tuple[int, ...]:
    shape = np.shape(inputs[0])
    return operand.spreads[0].unpacked(shape, operand.tensor.dtype) if isinstance(operand, Quantized) else shape


def stored_type(operand: Operand) -> DType:
    """The float in which a matrix instruction may be given it, for what that instruction does to such floats."""
    return operand.tensor.dtype if isinstance(operand, Quantized) and operand.tensor.dtype.is_float else operand.dtype


def dequantized(operand: Quantized, inputs: Inputs, where: Region) -> tuple[Interval, Any]:
    """A region's data less its zero points, and its scales."""
    at = np.ix_(*(np.arange(n)[own] for n, own in zip(shape_of(operand, inputs), where, strict=True)))
    data, *others = (_numbers(x, spread, at) for x, spread in zip(inputs, operand.spreads, strict=True))
    data = (data - (others[1] if len(others) == 2 else operand.zero)).astype(np.float32)
    if len(others) == 2 and (kind := element_type(operand.inputs[2])).is_float and not operand.tensor.dtype.is_float:
        data = data.astype(kind.numpy)
    return Interval.exactly(data), others[0] if others else 1.0


def scaling_error(values: np.ndarray, scales: Any) -> Any:
    """A scale's product is rounded, and so is that with the other operand's. Powers of two lose nothing."""
    sizes = np.nan_to_num(np.abs(values), posinf=0)
    may_flush = np.where(np.abs(scales) < 2.0**-100, sizes, 0)  # its products are at the end of f32's range
    return np.where(np.abs(np.frexp(scales)[0]) == 0.5, 0, 2 * roundoff(f32) * sizes) + may_flush


def _numbers(stored: Any, spread: Spread, at: Sequence[np.ndarray]) -> np.ndarray:
    own = zip(at[len(at) - len(spread.blocks) :], spread.blocks, strict=True)
    places = [x // block if block else 0 for x, block in own]
    if (packing := spread.packing) is None:
        return np.asarray(np.float32(stored) if is_scalar(stored) else stored[tuple(places)]).astype(np.float64)
    count = 2 * stored.itemsize
    places[packing.axis], place = np.divmod(places[packing.axis], count)
    nibble = place // 2 + place % 2 * (count // 2) if packing.interleaved else place
    words = stored[tuple(places)].astype(np.uint64)
    return _NIBBLES[packing.format].astype(np.float64)[words >> np.asarray(4 * nibble, np.uint64) & np.uint64(15)]


class QuantizedData:
    """For inputs that begin with those of these factors. It also serves plain ones whose sums are activated."""

    def __init__(self, factors: Sequence[Operand]) -> None:
        self._factors = factors

    def valid(self, inputs: Inputs, random: np.random.Generator, terms: int) -> Inputs:
        """All bits of a word are random, and sums of so many terms are near 1."""
        size = max(terms, 1) ** -0.25

        def smaller(operand: Operand, own: list[Any], _: object) -> list[Any]:
            is_wide = operand.tensor.dtype.is_float and operand.tensor.dtype.bits > 8
            return [Scale(round(math.log2(size))).applied(own[0]), *own[1:]] if is_wide else own

        return self._changed(functools.partial(_in_range, size), inputs, random, smaller)

    def recipes(self) -> Iterator[Recipe]:
        whole = functools.partial(self._changed, _exact, for_plain=_small)
        yield Recipe("small integers, scaled by powers of two", Data.WHOLE, whole)
        yield from self.special_scales()

    def special_scales(self) -> Iterator[Recipe]:
        if any(isinstance(x, Quantized) for x in self._factors):
            yield Recipe("scales that are zero or NaN", Data.RANDOM, functools.partial(self._changed, _special))

    def _changed(
        self, change: _Change, inputs: Inputs, random: np.random.Generator, for_plain: _Change | None = None
    ) -> list[Any]:
        *parts, rest = map(list, by_operand(self._factors, inputs))
        changed = []
        for operand, own in zip(self._factors, parts, strict=True):
            function = change if isinstance(operand, Quantized) else for_plain
            changed += function(operand, own, random) if function else own
        return changed + rest


def _small(operand: Operand, inputs: list[Any], random: np.random.Generator) -> list[Any]:
    if not operand.tensor.dtype.is_float:
        return inputs
    values = random.choice(np.array([-3, -2, -1, 1, 2, 3], np.float32), inputs[0].shape)
    return [refilled(inputs[0], values if operand.tensor.dtype.bits == 8 else values / 16), *inputs[1:]]


def _in_range(size: float, operand: Quantized, inputs: list[Any], random: np.random.Generator) -> list[Any]:
    for i, spread in enumerate(operand.spreads):
        if spread.packing:
            bits = np.frombuffer(random.bytes(inputs[i].size * inputs[i].itemsize), inputs[i].dtype)
            inputs[i] = refilled(inputs[i], bits.reshape(inputs[i].shape))
    if len(inputs) > 1:
        size /= _TYPICAL_NIBBLE if operand.spreads[0].packing else 1 if operand.tensor.dtype.is_float else _TYPICAL_BYTE
        size = max(size, 4 * float(ml_dtypes.finfo(element_type(operand.inputs[1]).numpy).tiny))
        spread_out = inputs[1] if is_scalar(inputs[1]) else 2 ** random.uniform(-1.5, 1.5, inputs[1].shape)
        inputs[1] = refilled(inputs[1], size * spread_out)
    return inputs


def _exact(operand: Quantized, inputs: list[Any], random: np.random.Generator) -> list[Any]:
    if len(inputs) > 1:
        inputs[1] = refilled(inputs[1], 2 ** np.rint(np.log2(np.asarray(inputs[1]).astype(np.float64))))
    if len(inputs) > 2 and element_type(operand.inputs[2]).is_float:
        inputs[2] = small_integers(inputs[2])
    return _small(operand, inputs, random)


def _special(operand: Quantized, inputs: list[Any], random: np.random.Generator) -> list[Any]:
    """E8M0 has no zero, so it gets its least value."""
    if len(inputs) > 1 and np.size(inputs[1]) > 2:
        scales = inputs[1].astype(np.float64)
        least = 2.0**-127 if element_type(operand.inputs[1]) is e8m0 else 0
        scales.flat[random.choice(scales.size, 2, replace=False)] = least, np.nan
        inputs[1] = refilled(inputs[1], scales)
    return inputs
