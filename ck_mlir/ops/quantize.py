"""Quantising a tensor into what `ck.scaled` takes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ck_mlir import dtypes
from ck_mlir.arguments import refuse
from ck_mlir.dtypes import DType, as_dtype, bf16, check_among, e8m0, f16, f32, fp4, i8
from ck_mlir.errors import OperandError
from ck_mlir.ops.formula import Formula
from ck_mlir.ops.quantized import Block, as_block
from ck_mlir.ops.rows import check_floats

_TYPES = (*(x for x in dtypes.ALL if x.is_fp8), i8)
_NIBBLE_LIMITS = {"int4": 7.0, "fp4": fp4.largest}
_FRACTION, _BIAS, _INFINITY = 23, 127, 0x7F800000  # of f32


def quantize(x: Any, dtype: Any, *, block: Sequence[int | None] = (None,), scale_dtype: Any = None) -> Any:
    """`(data, scales)`, of which `ck.scaled(data, scales, block)` is nearly `x`. By default a block is a row.

    A block's scale is its largest magnitude over that of `dtype`: an fp8 type, int8, or "int4" or "fp4", which come
    two to a byte along the last axis, for `ck.packed` to read. Scales are float32, or float8_e8m0fnu for "fp4". In
    that type they round up.
    """
    check_floats(x, "x")
    kind, limit = _format(dtype)
    scale_type = as_dtype(scale_dtype) if scale_dtype is not None else e8m0 if kind == "fp4" else f32
    check_among(scale_type, (f32, f16, bf16, e8m0), "scale_dtype")
    parts, block = _parts(x.astype(np.float32), as_block(block), isinstance(kind, str))
    blocks, axes = [_in_blocks(part, block) for part in parts], tuple(range(1, 2 * x.ndim, 2))
    largest = functools.reduce(np.maximum, map(abs, blocks)).max(axes, keepdims=True)
    scales, inverse = _powers_of_two(largest, limit) if scale_type is e8m0 else _ratios(largest, limit, scale_type)
    low, *high = (_encoded(part * inverse, kind, limit) for part in blocks)
    data = low | high[0] << 4 if high else low
    data = data.reshape([count * extent for count, extent in zip(data.shape[::2], data.shape[1::2], strict=True)])
    return data[tuple(slice(n if isinstance(n, int) else None) for n in parts[0].shape)], scales.squeeze(axes)


def _parts(x: Any, block: Block, in_pairs: bool) -> tuple[list[Any], Block]:
    """The whole, or the even and the odd elements of each row, and a block of that."""
    if len(block) > x.ndim:
        raise OperandError(f"x has shape {x.lengths}, but block={block} has {len(block)} axes.")
    if any(n == 0 and extent is None for n, extent in zip(x.lengths[::-1], block[::-1], strict=False)):
        raise OperandError(
            f"x has shape {x.lengths}, so a block of {block} is empty and has no scale. Give it elements."
        )
    if not in_pairs:
        return [x], block
    if not block or x.shape[-1].__index__() % 2 or (block[-1] or 0) % 2:
        raise OperandError(
            f"x has shape {x.lengths} and block={block}, but 4-bit numbers come in pairs. Make both last extents even."
        )
    return [x[..., ::2], x[..., 1::2]], (*block[:-1], block[-1] and block[-1] // 2)


def _format(dtype: Any) -> tuple[DType | str, float]:
    if isinstance(dtype, str) and dtype in _NIBBLE_LIMITS:
        return dtype, _NIBBLE_LIMITS[dtype]
    try:
        check_among(kind := as_dtype(dtype), _TYPES, "dtype")
    except OperandError:  # whose message would not name the 4-bit formats
        refuse(dtype, "dtype", f'"int4", "fp4", or one of the types {", ".join(x.numpy.name for x in _TYPES)}')
    return kind, kind.largest if kind.is_float else kind.limits[1]


def _in_blocks(x: Any, block: Block) -> Any:
    """With each axis as two: the blocks, and the places in a block. Zeros fill the last ones."""
    pairs, padding = [], []
    for length, extent in zip(x.shape, (*[1] * (x.ndim - len(block)), *block), strict=True):
        count = 1 if extent is None else length if extent == 1 else -(-length.__index__() // extent)
        pairs.append((count, length if extent is None or (extent > 1 and count == 1) else extent))
        padding.append((0, count * pairs[-1][1] - length if extent and extent > 1 else 0))
    x = np.pad(x, padding) if any(after for _, after in padding) else x
    return x.reshape([n for pair in pairs for n in pair])


def _ratios(largest: Any, limit: float, dtype: DType) -> tuple[Any, Any]:
    """The scales and their inverses. A scale that has no finite inverse gives zeros."""
    scales = (largest / limit).astype(dtype.numpy)
    return scales, np.where(scales < 2.0 ** (1 - _BIAS), 0, 1 / scales)


def _powers_of_two(largest: Any, limit: float) -> tuple[Any, Any]:
    """On the bits, so that it is exact: the exponent carries if the fraction is beyond the limit's."""
    bits, emax = largest.view(np.int32) & 0x7FFFFFFF, math.floor(math.log2(limit))
    fraction = int(np.float32(limit).view(np.int32)) % 2**_FRACTION
    exponent = np.maximum((np.minimum(bits, _INFINITY) + (2**_FRACTION - 1 - fraction) >> _FRACTION) - emax, 0)
    scales = np.where(bits < _INFINITY, exponent, 255).astype(np.uint8).view(e8m0.numpy)
    return scales, (2 * _BIAS - exponent << _FRACTION).view(np.float32)


def _encoded(x: Any, kind: DType | str, limit: float) -> Any:
    """To nearest even, saturating. A 4-bit code is in a byte."""
    if isinstance(kind, DType) and kind.is_float:
        return x.astype(kind.numpy)
    if kind != "fp4":
        whole = np.rint(np.clip(x, -limit, limit)).astype(np.int8)
        return whole if kind is i8 else whole.view(np.uint8) & 15
    size = np.minimum(abs(x), limit)  # its steps are 0.5 up to 2, then 1 up to 4, then 2
    code = np.minimum(np.minimum(np.rint(2 * size), np.rint(size) + 2), np.rint(size / 2) + 4)
    return np.where(x < 0, code + 8, code).astype(np.uint8)


class Quantize(Formula):
    _formula = staticmethod(quantize)
