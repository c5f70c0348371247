"""Calls that describe an op, compile it on first use and run it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ck_mlir.api.graphs import in_graphs
from ck_mlir.api.specialization import Scheduled, run
from ck_mlir.arguments import as_flag, refuse
from ck_mlir.ops.base import Epilogue
from ck_mlir.ops.conv import Conv, ConvBackwardData, ConvBackwardWeight, Padding, PerAxis
from ck_mlir.ops.experts import Moe, RaggedGemm
from ck_mlir.ops.gated_gemm import GatedGemm, swiglu
from ck_mlir.ops.gemm import (
    MEAN_AND_MEAN_SQUARE,
    Contraction,
    Gemm,
    GemmReduce,
    GroupedGemm,
    RowReduction,
    split_groups,
)
from ck_mlir.ops.permute import Permute


@in_graphs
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
    options = {"epilogue": epilogue, "out_dtype": out_dtype, "accumulate": accumulate}
    return run(Gemm.like, (a, b, *extras), options, out, device, schedule)


@in_graphs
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
    options = {"reductions": reductions, "epilogue": epilogue, "out_dtype": out_dtype}
    results = run(GemmReduce.like, (a, b, *extras), options, out, device, schedule)
    return results if reductions else (results,)


@in_graphs
def gated_gemm(
    x: Any,
    w_gate: Any,
    w_up: Any,
    *extras: Any,
    epilogue: Epilogue = swiglu,
    out: Any = None,
    out_dtype: Any = None,
    device: str = "auto",
    schedule: Scheduled = None,
) -> Any:
    """`epilogue(x @ w_gate, x @ w_up, *extras)` in one kernel. By default that is `silu(gate) * up`."""
    options = {"epilogue": epilogue, "out_dtype": out_dtype}
    return run(GatedGemm.like, (x, w_gate, w_up, *extras), options, out, device, schedule)


@in_graphs
def grouped_gemm(
    a: Any,
    b: Any,
    *extras: Any,
    offsets: Any = None,
    epilogue: Epilogue = None,
    out: Any = None,
    out_dtype: Any = None,
    accumulate: bool = False,
    device: str = "auto",
    schedule: Scheduled = None,
) -> Any:
    """One `gemm` per group. Each tensor operand is a list, and so is the result; scalars are shared.

    With `offsets`, the groups are runs of the rows of one [T, K] matrix, `b` is [E, K, N], and the result is [T, N].
    The offsets are each group's end, in int32, and stay on the device. Rows after the last end are not written.
    """
    options = {"epilogue": epilogue, "out_dtype": out_dtype}
    if offsets is not None:
        if as_flag(accumulate, "accumulate"):
            refuse(accumulate, "accumulate", "left out with offsets=")
        return run(_ragged_like, (a, b, *extras, offsets), options, out, device, schedule)
    if not split_groups([a, b, *extras, out]):
        return []
    return run(GroupedGemm.like, (a, b, *extras), {**options, "accumulate": accumulate}, out, device, schedule)


def _ragged_like(*arguments: Any, **options: Any) -> RaggedGemm:
    return RaggedGemm.like(*arguments[:-1], offsets=arguments[-1], **options)


@in_graphs
def moe(
    x: Any,
    w1: Any,
    w2: Any,
    topk_weights: Any,
    topk_ids: Any,
    *,
    activation: Epilogue = swiglu,
    out: Any = None,
    out_dtype: Any = None,
    device: str = "auto",
    schedule: Scheduled = None,
) -> Any:
    """For each token of x [T, H], the weighted sum of `w2[e] @ activation(gate[e] @ x, up[e] @ x)` over its experts.

    `w1` is [E, 2 I, H] with the gate's rows first, and `w2` is [E, H, I]. Both may be quantised. The weights and the
    int32 ids are [T, top_k]. On a GPU an id that names no expert adds nothing.
    """
    options = {"activation": activation, "out_dtype": out_dtype}
    return run(Moe.like, (x, w1, w2, topk_weights, topk_ids), options, out, device, schedule)


@in_graphs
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
    options = {"subscripts": subscripts, "epilogue": epilogue, "out_dtype": out_dtype, "accumulate": accumulate}
    return run(_contraction_like, (a, b, *extras), options, out, device, schedule)


def _contraction_like(*arguments: Any, subscripts: str, **options: Any) -> Contraction:
    return Contraction.like(subscripts, *arguments, **options)


@in_graphs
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
    geometry = {"layout": layout, "stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    options = {**geometry, "epilogue": epilogue, "out_dtype": out_dtype, "accumulate": accumulate}
    return run(Conv.like, (x, w, *extras), options, out, device, schedule)


@in_graphs
def conv_backward_data(
    dy: Any,
    w: Any,
    *extras: Any,
    input_shape: Sequence[int],
    layout: str,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int | None = None,
    epilogue: Epilogue = None,
    out: Any = None,
    out_dtype: Any = None,
    device: str = "auto",
    schedule: Scheduled = None,
) -> Any:
    """The gradient of `conv` with respect to its input, which is also the transposed convolution.

    Where no tap reaches, the epilogue gets zero. An extra operand is [C] or [G, C], or broadcasts to the result.
    """
    geometry = {"layout": layout, "stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    options = {**geometry, "input_shape": input_shape, "epilogue": epilogue, "out_dtype": out_dtype}
    return run(ConvBackwardData.like, (dy, w, *extras), options, out, device, schedule)


@in_graphs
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
    geometry = {"layout": layout, "stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    options = {**geometry, "weight_shape": weight_shape, "out_dtype": out_dtype, "accumulate": accumulate}
    return run(ConvBackwardWeight.like, (x, dy), options, out, device, schedule)


@in_graphs
def permute(
    x: Any,
    axes: Sequence[int],
    function: Callable[[Any], Any] | None = None,
    *,
    out: Any = None,
    out_dtype: Any = None,
    device: str = "auto",
    schedule: Scheduled = None,
) -> Any:
    """A packed copy of `function(numpy.transpose(x, axes))`. The function is traced as an epilogue is."""
    return run(Permute.like, (x,), {"axes": axes, "function": function, "out_dtype": out_dtype}, out, device, schedule)
