"""Calls that describe an op, compile it on first use and run it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ck_mlir.api import specialization
from ck_mlir.api.kernel import as_schedule
from ck_mlir.api.launching import choose_device
from ck_mlir.ops.base import Epilogue, Op
from ck_mlir.ops.conv import Conv, ConvBackwardData, ConvBackwardWeight, Padding, PerAxis
from ck_mlir.ops.gemm import (
    MEAN_AND_MEAN_SQUARE,
    Contraction,
    Gemm,
    GemmReduce,
    GroupedGemm,
    RowReduction,
    split_groups,
)
from ck_mlir.ops.operands import as_tensor, flatten
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.targets import as_target

Scheduled = Schedule | str | None


def _run(op: Op, arguments: Sequence[Any], out: Any, device: str, schedule: Scheduled) -> Any:
    values = flatten((*arguments, *(out if isinstance(out, tuple) else (out,))))
    if isinstance(op, GroupedGemm):
        values = flatten(x for group in split_groups([*arguments, out]) for x in group)
    chosen = choose_device(device, [as_tensor(x, "a tensor") for x in values if hasattr(x, "__dlpack__")])
    kernel = specialization.kernel_for(op, as_target(chosen.target), as_schedule(schedule), arguments)
    return kernel(*arguments, device=chosen.name, out=out)


def gemm(
    a: Any,
    b: Any,
    *extras: Any,
    epilogue: Epilogue = None,
    out: Any = None,
    out_dtype: Any = None,
    accumulate: bool = False,
    device: str = "auto",
    schedule: Scheduled = None,
) -> Any:
    """`epilogue(a @ b, *extras)`. Layouts come from the strides, and extra tensors broadcast as in numpy.

    The epilogue works in the accumulator's type, and its value is rounded once. With `accumulate`, that
    is added to `out` atomically.
    """
    op = Gemm.like(a, b, *extras, epilogue=epilogue, out=out, out_dtype=out_dtype, accumulate=accumulate)
    return _run(op, (a, b, *extras), out, device, schedule)


def gemm_reduce(
    a: Any,
    b: Any,
    *extras: Any,
    reductions: Sequence[RowReduction] = MEAN_AND_MEAN_SQUARE,
    epilogue: Epilogue = None,
    out: Any = None,
    out_dtype: Any = None,
    device: str = "auto",
    schedule: Scheduled = None,
) -> tuple[Any, ...]:
    """The result of `gemm`, then reductions along its rows: by default the mean and the mean of squares."""
    op = GemmReduce.like(a, b, *extras, reductions=reductions, epilogue=epilogue, out=out, out_dtype=out_dtype)
    results = _run(op, (a, b, *extras), out, device, schedule)
    return results if reductions else (results,)


def grouped_gemm(
    a: Sequence[Any],
    b: Sequence[Any],
    *extras: Any,
    epilogue: Epilogue = None,
    out: Sequence[Any] | None = None,
    out_dtype: Any = None,
    accumulate: bool = False,
    device: str = "auto",
    schedule: Scheduled = None,
) -> list[Any]:
    """One `gemm` per group, in one launch. Each tensor operand is a list; scalars are shared."""
    if not split_groups([a, b, *extras, out]):
        return []
    op = GroupedGemm.like(a, b, *extras, epilogue=epilogue, out=out, out_dtype=out_dtype, accumulate=accumulate)
    return _run(op, (a, b, *extras), out, device, schedule)


def contract(
    subscripts: str,
    a: Any,
    b: Any,
    *extras: Any,
    epilogue: Epilogue = None,
    out: Any = None,
    out_dtype: Any = None,
    accumulate: bool = False,
    device: str = "auto",
    schedule: Scheduled = None,
) -> Any:
    """`epilogue(numpy.einsum(subscripts, a, b), *extras)`, as in "gmk,gnk->mgn"."""
    op = Contraction.like(
        subscripts, a, b, *extras, epilogue=epilogue, out=out, out_dtype=out_dtype, accumulate=accumulate
    )
    return _run(op, (a, b, *extras), out, device, schedule)


def conv(
    x: Any,
    w: Any,
    *extras: Any,
    layout: str,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int | None = None,
    epilogue: Epilogue = None,
    out: Any = None,
    out_dtype: Any = None,
    accumulate: bool = False,
    device: str = "auto",
    schedule: Scheduled = None,
) -> Any:
    """A 1-D, 2-D or 3-D convolution. `layout` names the input's axes, and the weight's and output's follow.

    An extra operand of shape [K] or [G, K] is per channel; any other broadcasts to the output as in numpy.
    """
    geometry: dict[str, Any] = {
        "layout": layout,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
    }
    op = Conv.like(x, w, *extras, **geometry, epilogue=epilogue, out=out, out_dtype=out_dtype, accumulate=accumulate)
    return _run(op, (x, w, *extras), out, device, schedule)


def conv_backward_data(
    dy: Any,
    w: Any,
    *,
    input_shape: Sequence[int],
    layout: str,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int | None = None,
    out: Any = None,
    out_dtype: Any = None,
    device: str = "auto",
    schedule: Scheduled = None,
) -> Any:
    """The gradient of `conv` with respect to its input. Positions that no tap reaches are zero."""
    geometry: dict[str, Any] = {
        "layout": layout,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
    }
    op = ConvBackwardData.like(dy, w, input_shape=input_shape, **geometry, out=out, out_dtype=out_dtype)
    return _run(op, (dy, w), out, device, schedule)


def conv_backward_weight(
    x: Any,
    dy: Any,
    *,
    weight_shape: Sequence[int],
    layout: str,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int | None = None,
    out: Any = None,
    out_dtype: Any = None,
    accumulate: bool = False,
    device: str = "auto",
    schedule: Scheduled = None,
) -> Any:
    """The gradient of `conv` with respect to its weight."""
    geometry: dict[str, Any] = {
        "layout": layout,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
    }
    op = ConvBackwardWeight.like(
        x, dy, weight_shape=weight_shape, **geometry, out=out, out_dtype=out_dtype, accumulate=accumulate
    )
    return _run(op, (x, dy), out, device, schedule)
