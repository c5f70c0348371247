"""Maximum and average pooling in one to three dimensions, and their gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ck_mlir.arguments import as_flag
from ck_mlir.dtypes import i32, i64
from ck_mlir.errors import OperandError
from ck_mlir.ops.base import Epilogue
from ck_mlir.ops.formula import Formula
from ck_mlir.ops.pool_geometry import Pooling
from ck_mlir.ops.rows import check_choice, check_floats, check_indices, check_tensor, finish
from ck_mlir.signature import MAX_EXTENT
from ck_mlir.tracing import Traced, gather
from ck_mlir.tracing.steps import neutral


def pool(
    x: Any,
    kind: str,
    *extras: Any,
    window: Any,
    layout: str,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    return_indices: bool = False,
    global_indices: bool = False,
    propagate_nan: bool = True,
    epilogue: Epilogue = None,
) -> Any:
    """The "max" or "avg" of each window. The stride is by default the window.

    `return_indices` adds each maximum's position in its channel's image, or with `global_indices` in all of `x`,
    as CK counts it. Without `propagate_nan`, a maximum passes over NaN, as CK's does.
    """
    check_tensor(x, "x")
    check_choice(kind, "kind", ["max", "avg"])
    pooling = Pooling.describe(x.lengths, layout, window, stride, padding, dilation, ceil_mode)
    _check_options(kind, count_include_pad, global_indices, as_flag(return_indices, "return_indices"), propagate_nan)
    taps = tuple(range(x.ndim, x.ndim + len(pooling.windows)))
    if kind == "avg":
        total = pooling.slide(x, 0).sum(taps, x.nominal if x.nominal.is_float else x.tape.real)
        outputs = {axis: x.tape.positions(total.lengths, axis) for axis in pooling.windows}
        return finish(total / pooling.divisor(outputs, count_include_pad), total.nominal, epilogue, extras)
    lowest = neutral("maximum", x.nominal)
    values = pooling.slide(x, lowest)
    largest = (values if propagate_nan else np.fmax(values, lowest)).max(taps, keepdims=True)
    y = finish(largest.squeeze(taps), x.nominal, epilogue, extras)
    return (y, _indices(values, largest, pooling, global_indices, propagate_nan)) if return_indices else y


def pool_backward(
    dy: Any,
    kind: str,
    *extras: Any,
    input_shape: Sequence[int],
    window: Any,
    layout: str,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    indices: Any = None,
    global_indices: bool = False,
    epilogue: Epilogue = None,
) -> Any:
    """The gradient of `pool` with respect to its input. "max" needs the `indices` that `pool` returned."""
    check_floats(dy, "dy")
    check_choice(kind, "kind", ["max", "avg"])
    pooling = Pooling.for_result(dy, input_shape, layout, window, stride, padding, dilation, ceil_mode)
    _check_options(kind, count_include_pad, global_indices, indices is not None)
    # Each input gathers from the windows that cover it, which adds in a fixed order. They get axes of their own.
    shape = (*pooling.shape, *map(pooling.most_covering, pooling.windows))
    inputs = [dy.tape.positions(shape, axis) for axis in range(dy.ndim)]
    outputs, counts = dict(enumerate(inputs)), True
    for back, axis in enumerate(pooling.windows, dy.ndim):
        outputs[axis], covers = pooling.covering(axis, inputs[axis], dy.tape.positions(shape, back))
        counts = covers & counts
    terms = gather(dy, list(outputs.values()))
    divisor = pooling.divisor(outputs, count_include_pad) if kind == "avg" else 1
    if isinstance(divisor, Traced):  # one that all windows share can wait until after the sum
        terms, divisor = terms / divisor, 1
    if kind == "max":
        if indices is None:
            raise OperandError("the gradient of 'max' needs indices=. Get them from pool with return_indices=True.")
        check_indices(indices, dy.lengths)
        chosen = gather(indices, list(outputs.values())).astype(i32)
        counts = counts & (chosen == pooling.index_of(inputs, global_indices))
    dx = np.broadcast_to(np.where(counts, terms, 0), shape).sum(tuple(range(dy.ndim, len(shape))))  # type: ignore[arg-type]
    return finish(dx if divisor == 1 else dx / divisor, dy.nominal, epilogue, extras)


def _check_options(
    kind: str, count_include_pad: Any, global_indices: Any, has_indices: bool, propagate_nan: Any = True
) -> None:
    as_flag(count_include_pad, "count_include_pad")
    of_maxima = [as_flag(global_indices, "global_indices"), not as_flag(propagate_nan, "propagate_nan"), has_indices]
    if kind == "avg" and any(of_maxima):
        raise OperandError("an average has no indices, and always propagates NaN. Leave those options out.")


def _indices(values: Any, largest: Traced, pooling: Pooling, are_global: bool, propagate_nan: bool) -> Traced:
    """As in torch, the first maximum wins, or else the last NaN. A window with no element gives -1."""
    rank = len(pooling.shape)
    at, inside = [values.tape.positions(values.lengths, axis) for axis in range(rank)], True
    for tap, (axis, w) in enumerate(pooling.windows.items(), rank):
        at[axis] = at[axis] * w.stride + values.tape.positions(values.lengths, tap) * w.dilation - w.left
        inside = (at[axis] >= 0) & (at[axis] < w.size) & inside
    index, taps = pooling.index_of(at, are_global), tuple(range(rank, values.ndim))
    rank_of: Any = np.where((values == largest) & inside, index, MAX_EXTENT)
    if propagate_nan and values.nominal.is_float:
        rank_of = np.where(np.isnan(values), ~index, rank_of)  # negative, and the later the less
    least = rank_of.min(taps)
    return np.where(least == MAX_EXTENT, -1, np.where(least < 0, ~least, least)).typed(i64)  # type: ignore[attr-defined]


class Pool(Formula):
    _formula = staticmethod(pool)


class PoolBackward(Formula):
    _formula = staticmethod(pool_backward)

    def _random_indices(self, shapes: Mapping[str, tuple[int, ...]], random: np.random.Generator) -> dict[str, Any]:
        if "indices" not in shapes or self._description is None:
            return {}
        given = self._description.call.options()
        settings = (given[name] for name in ("layout", "window", "stride", "padding", "dilation", "ceil_mode"))
        pooling = Pooling.describe(tuple(given["input_shape"]), *settings)
        return {"indices": pooling.random_indices(shapes["indices"], given["global_indices"], random)}
