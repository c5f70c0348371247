"""The operators that are a matrix product or a convolution, as our ops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from ck_mlir.errors import OperandError
from ck_mlir.ops.base import Op
from ck_mlir.ops.conv import Conv, ConvBackwardData, ConvBackwardWeight
from ck_mlir.ops.experts import RaggedGemm
from ck_mlir.ops.gated_gemm import GatedGemm
from ck_mlir.ops.gemm import Gemm
from ck_mlir.ops.quantized import scaled
from ck_mlir.torch.attention import wide_product
from ck_mlir.torch.backend.nodes import Length, aten, bound, shape_of, value_of, varies
from ck_mlir.torch.backend.rewrites import input_gradient, weight_gradient

_BLOCK = 128  # of torch's block scales


@dataclass
class ProductForm:
    """An operator, up to where an epilogue may take over."""

    kind: str
    factors: Sequence[Node]  # the kernel's first inputs
    like: Callable[..., Op]  # of those and the extra operands
    shape: Callable[..., Sequence[int]]  # of the result, from the values of `factors` and of `others`
    dynamic: str  # the letters of its symbolic sizes
    bias: Node | None = None
    with_bias: Callable[[Any, Any], Any] = np.add
    others: Sequence[Node] = field(default_factory=list)  # that only give the shape
    last_inputs: Sequence[Node] = field(default_factory=list)  # which follow the extra operands
    takes_epilogue: bool = True

    @property
    def is_convolution(self) -> bool:
        return self.kind.startswith("conv")


def product_of(node: Node) -> ProductForm | None:
    """Raises `OperandError` for a product of a form that has no kernel."""
    return reader(node) if (reader := _READERS.get(node.target)) else None


def gated(gate: ProductForm, up: ProductForm) -> ProductForm:
    return ProductForm("gated_gemm", [*gate.factors, up.factors[1]], GatedGemm.like, gate.shape, gate.dynamic)


def _gemm_shape(a: Tensor, b: Tensor, *_: Any) -> Sequence[int]:
    batch = () if a.ndim == b.ndim == 2 else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return (*batch, a.shape[-2], b.shape[-1])


def _gemm_letters(a: Node, b: Node) -> str:
    """A tensor with a run-time size takes its strides and its start at run time too."""
    x, y = value_of(a), value_of(b)
    sizes = {"b": [*x.shape[:-2], *y.shape[:-2]], "m": x.shape[-2:-1], "n": y.shape[-1:], "k": x.shape[-1:]}
    letters = {letter for letter, own in sizes.items() if varies(own)}
    for letter, tensor in (("m", x), ("n", y)):
        if varies([*tensor.stride(), tensor.storage_offset()]) and not varies(tensor.shape):
            letters.add(letter)
    return "".join(sorted(letters))


def _matmul(node: Node) -> ProductForm:
    a, b = node.args[:2]
    return ProductForm("gemm", [a, b], Gemm.like, _gemm_shape, _gemm_letters(a, b))


def _addmm(node: Node) -> ProductForm:
    (bias, a, b), alpha, beta = node.args[:3], node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
    if isinstance(alpha, Node) or isinstance(beta, Node):
        raise OperandError("alpha and beta must be fixed numbers.")

    def with_bias(c: Any, d: Any) -> Any:
        c = c if alpha == 1 else alpha * c
        return c if beta == 0 else c + (d if beta == 1 else beta * d)  # torch ignores a bias of NaN then

    return ProductForm("gemm", [a, b], Gemm.like, _gemm_shape, _gemm_letters(a, b), bias, with_bias)


def _block_count(length: Length, block: int) -> Length | None:
    """None if that would divide a symbolic length."""
    if isinstance(length, int):
        return -(-length // block)
    return length if block == 1 else None


def _block(data: Node, scales: Node, along_k: int) -> tuple[int | None, ...] | None:
    """Which of torch's ways to scale this is. None is a scale for the tensor, or for each row or column."""
    shape, given = shape_of(data), shape_of(scales)
    if value_of(scales).dtype == torch.float32:
        if all(n == 1 for n in given) or given == tuple(1 if i == along_k else n for i, n in enumerate(shape)):
            return None
        for block in ((1, _BLOCK) if along_k else (_BLOCK, 1), (_BLOCK, _BLOCK)):
            if given == tuple(map(_block_count, shape, block)):
                return block
    raise OperandError("scales must be f32, and for the tensor, each row or column, or blocks of 128.")


def _scaled_mm(node: Node) -> ProductForm:
    given = bound(node)
    a, b, a_scales, b_scales = given["self"], given["mat2"], given["scale_a"], given["scale_b"]
    is_listed = isinstance(a_scales, Sequence)  # the newer operator, which lays out block scales in other ways
    if is_listed and not ({*given["recipe_a"], *given["recipe_b"]} <= {0, 1} and not given["contraction_dim"]):
        raise OperandError("scaled_mm must have scales for the tensor, or for each row and column.")
    if value_of(node).dtype.itemsize == 1 or given.get("scale_result") is not None:
        raise OperandError("a scaled product must have a result of 16 or 32 bits, with no scale.")
    a_scales, b_scales = (x[0] if is_listed else x for x in (a_scales, b_scales))
    blocks = _block(a, a_scales, 1), _block(b, b_scales, 0)

    def like(a: Any, a_scales: Any, b: Any, b_scales: Any, *extras: Any, **options: Any) -> Op:
        return Gemm.like(scaled(a, a_scales, blocks[0]), scaled(b, b_scales, blocks[1]), *extras, **options)

    factors = [a, a_scales, b, b_scales]
    return ProductForm(
        "scaled gemm", factors, like, lambda a, _, b, __: _gemm_shape(a, b), _gemm_letters(a, b), given["bias"]
    )


def _grouped_mm(node: Node) -> ProductForm:
    given = bound(node)
    a, b, ends = given["self"], given["mat2"], given["offs"]
    if value_of(b).ndim != 3 or given["bias"] is not None or (ends is not None and value_of(a).ndim != 2):
        raise OperandError("a grouped product must be of runs of rows by one matrix each, with no bias.")
    if ends is None:
        return _matmul(node)

    def like(*inputs: Any, **options: Any) -> Op:
        return RaggedGemm.like(*inputs[:-1], offsets=inputs[-1], **options)

    letters = _gemm_letters(a, b).replace("b", "")
    return ProductForm("grouped_gemm", [a, b], like, lambda a, b: (a.shape[0], b.shape[2]), letters, last_inputs=[ends])


def _geometry(x: Node, stride: Any, padding: Any, dilation: Any, groups: Any) -> tuple[dict[str, Any], str]:
    """The options of our convolutions, and the letters of the symbolic sizes."""
    settings = {"stride": stride, "padding": padding, "dilation": dilation}
    if any(isinstance(n, Node) for n in (groups, *stride, *padding, *dilation)):
        raise OperandError("a convolution's strides, padding and groups must be fixed numbers.")
    layout = "NC" + "DHW"[2 - value_of(x).ndim :]
    options = {name: tuple(np.broadcast_to(x, len(layout) - 2).tolist()) for name, x in settings.items()}
    letters = "".join(axis for axis, n in zip(layout, shape_of(x), strict=True) if isinstance(n, str) and axis != "C")
    return {**options, "layout": layout, "groups": groups}, letters.lower()


def _forward(x: Node, w: Node, geometry: dict[str, Any], letters: str, shape: Callable[..., Any]) -> ProductForm:
    return ProductForm("conv", [x, w], functools.partial(Conv.like, **geometry), shape, letters)


def _transposed(dy: Node, w: Node, geometry: dict[str, Any], letters: str, shape: Callable[..., Any]) -> ProductForm:
    def like(dy: Any, w: Any, *extras: Any, out: Any, **options: Any) -> Op:
        return ConvBackwardData.like(dy, w, *extras, input_shape=out.shape, out=out, **geometry, **options)

    return ProductForm("conv_backward_data", [dy, w], like, shape, letters)


def _convolution(node: Node) -> ProductForm:
    x, w, bias, stride, padding, dilation, is_transposed, more, groups = node.args
    geometry, letters = _geometry(x, stride, padding, dilation, groups)
    axes = list(
        zip(
            *(geometry[name] for name in ("stride", "padding", "dilation")),
            np.broadcast_to(more, len(geometry["stride"])).tolist(),
            strict=True,
        )
    )

    def shape(x: Tensor, w: Tensor) -> Sequence[int]:
        sizes = zip(x.shape[2:], w.shape[2:], axes, strict=True)
        if is_transposed:
            image = [(n - 1) * s - 2 * pad + d * (taps - 1) + extra + 1 for n, taps, (s, pad, d, extra) in sizes]
            return (x.shape[0], w.shape[1] * groups, *image)
        return (
            x.shape[0],
            w.shape[0],
            *((n + 2 * pad - d * (taps - 1) - 1) // s + 1 for n, taps, (s, pad, d, _) in sizes),
        )

    product = (_transposed if is_transposed else _forward)(x, w, geometry, letters, shape)
    product.bias = bias
    return product


def _input_gradient(node: Node) -> ProductForm:
    dy, x, w, stride, padding, dilation, is_transposed, _, groups = node.args
    geometry, letters = _geometry(x, stride, padding, dilation, groups)
    product = (_forward if is_transposed else _transposed)(dy, w, geometry, letters, lambda dy, w, x: x.shape)
    product.others = [x]
    return product


def _weight_gradient(node: Node) -> ProductForm:
    dy, x, w, stride, padding, dilation, is_transposed, _, groups = node.args
    geometry, letters = _geometry(x, stride, padding, dilation, groups)

    def like(x: Any, dy: Any, out: Any, epilogue: None, **options: Any) -> Op:
        return ConvBackwardWeight.like(x, dy, weight_shape=out.shape, out=out, **geometry, **options)

    factors = [dy, x] if is_transposed else [x, dy]
    return ProductForm(
        "conv_backward_weight", factors, like, lambda *x: x[-1].shape, letters, others=[w], takes_epilogue=False
    )


_READERS: dict[Any, Callable[[Node], ProductForm]] = {
    **dict.fromkeys((aten.mm.default, aten.bmm.default, aten.matmul.default, aten._int_mm.default), _matmul),
    **dict.fromkeys((aten.addmm.default, aten.baddbmm.default), _addmm),
    aten._scaled_mm.default: _scaled_mm,
    aten.convolution.default: _convolution,
    wide_product: _matmul,
    input_gradient: _input_gradient,
    weight_gradient: _weight_gradient,
}
_NEWER = {"_scaled_mm_v2": _scaled_mm, "_grouped_mm": _grouped_mm}  # than the oldest torch that we take
_READERS |= {getattr(aten, name).default: reader for name, reader in _NEWER.items() if hasattr(aten, name)}
