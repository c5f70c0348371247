"""Reductions over any axes, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ck_mlir.arguments import as_flag
from ck_mlir.dtypes import i32
from ck_mlir.errors import OperandError
from ck_mlir.ops.base import Epilogue
from ck_mlir.ops.formula import Formula
from ck_mlir.ops.rows import check_choice, check_floats, check_indices, check_tensor, finish
from ck_mlir.tracing import Traced, as_axes, first_position, flat_positions, promotion

_EXTREMES = {"max": np.max, "min": np.min, "amax": np.max}
_KINDS: dict[str, Any] = {"sum": np.sum, "mean": np.mean, **_EXTREMES, "norm2": np.linalg.vector_norm}


def reduce(
    x: Any,
    kind: str,
    *extras: Any,
    axes: Any = None,
    keepdims: bool = False,
    return_indices: bool = False,
    propagate_nan: bool = True,
    epilogue: Epilogue = None,
) -> Any:
    """The "sum", "mean", "max", "min", "amax" (greatest magnitude) or "norm2" over `axes`, by default all.

    `return_indices` adds the position of the first extreme element, flattened over `axes`. Without `propagate_nan`,
    an extreme passes over NaN, as CK's does by default.
    """
    terms, axes = _terms(x, kind, axes)
    keepdims, return_indices = as_flag(keepdims, "keepdims"), as_flag(return_indices, "return_indices")
    skips_nan = not as_flag(propagate_nan, "propagate_nan")
    if kind not in _EXTREMES and (return_indices or skips_nan):
        raise OperandError(f"return_indices and propagate_nan=False need 'max', 'min' or 'amax', and not {kind!r}.")
    if skips_nan and x.nominal.is_float:
        terms = np.where(np.isnan(terms), {"max": -np.inf, "min": np.inf, "amax": 0}[kind], terms)
    total = _KINDS[kind](terms, axis=axes, keepdims=True)
    y = finish(total if keepdims else total.squeeze(axes), total.nominal, epilogue, extras)
    return (y, first_position(terms, total, axes, keepdims)) if return_indices else y


def reduce_backward(
    dy: Any, x: Any, kind: str, *extras: Any, axes: Any = None, indices: Any = None, epilogue: Epilogue = None
) -> Any:
    """The gradient of `reduce` with respect to `x`. It goes to the `indices`, or else is shared among ties."""
    check_floats(x, "x")
    terms, axes = _terms(x, kind, axes)
    check_floats(dy, "dy")
    dy = _with_axes_kept(dy, "dy", x, axes).astype(promotion.working(promotion.common([dy.nominal, x.nominal])))
    if indices is not None:
        if kind not in _EXTREMES:
            raise OperandError(f"indices need 'max', 'min' or 'amax', and not {kind!r}. Leave them out.")
        check_indices(indices)
        dx = np.where(_with_axes_kept(indices, "indices", x, axes).astype(i32) == flat_positions(x, axes), dy, 0)
    elif kind in _EXTREMES:
        is_extreme = terms == _KINDS[kind](terms, axis=axes, keepdims=True)
        dx = is_extreme * (dy / is_extreme.sum(axes, i32, keepdims=True))
    elif kind == "norm2":
        length = np.linalg.vector_norm(x, axis=axes, keepdims=True)
        dx = x * np.where(length == 0, 0, dy / length)
    else:
        dx = dy if kind == "sum" else dy / np.size(x, axes)
    dx = np.broadcast_to(dx * np.sign(x) if kind == "amax" else dx, x.lengths)
    return finish(dx, x.nominal, epilogue, extras)  # type: ignore[arg-type]


def _terms(x: Any, kind: Any, axes: Any) -> tuple[Any, tuple[int, ...]]:
    check_tensor(x, "x")
    check_choice(kind, "kind", list(_KINDS))
    if kind != "amax" or x.nominal.is_unsigned:
        return x, as_axes(axes, x, "axes")
    # The magnitude of the least int8 is no int8.
    magnitudes = abs(x) if x.nominal.is_float else abs(x).view(f"u{x.nominal.bits}")
    return magnitudes, as_axes(axes, x, "axes")


def _with_axes_kept(value: Traced, name: str, x: Traced, axes: tuple[int, ...]) -> Any:
    """One value for each that `reduce` returned, with `keepdims` or without."""
    keeps = value.ndim == x.ndim
    shape = tuple(1 if axis in axes else n for axis, n in enumerate(x.lengths) if keeps or axis not in axes)
    check_tensor(value, name, shape, f"that of x reduced over axes {axes}")
    return value if keeps else np.expand_dims(value, axes)


class Reduce(Formula):
    _formula = staticmethod(reduce)


class ReduceBackward(Formula):
    _formula = staticmethod(reduce_backward)

    def _random_indices(self, shapes: Mapping[str, tuple[int, ...]], random: np.random.Generator) -> dict[str, Any]:
        terms = math.prod(shapes["x"]) // max(math.prod(shapes["dy"]), 1)
        return {"indices": random.integers(max(terms, 1), size=shapes["dy"])}
