"""Regions that are a product and the element-wise nodes after it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from ck_mlir.dtypes import as_dtype
from ck_mlir.ops.base import Op
from ck_mlir.torch.backend import elementwise, nodes
from ck_mlir.torch.backend.nodes import RESHAPES, example, is_tensor, shape_of, value_of
from ck_mlir.torch.backend.products import ProductForm
from ck_mlir.torch.backend.regions import Region, Shapes

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_MOST_NODES, _MOST_EXTRAS = 48, 8

# The last reshape between a product and a node of its epilogue, if there is one.
Frames = Mapping[Node, Node | None]


class ProductRegion(Region):
    """The kernel works in the product's shape, so tensors that meet a reshape of it are viewed in that shape too."""

    def __init__(self, product: ProductForm, sums: Sequence[Node], frames: Frames) -> None:
        """`sums` are the nodes of the product, two if it is gated. `frames` has those and the epilogue's."""
        self.kind, self.product, self._sums = product.kind, product, sums
        self.nodes = sorted(frames)
        self.results, self._frames = self.nodes[-1:], frames
        self.is_reshaped = frames[self.results[0]] is not None  # between the product and the result
        computed = [x for x in self.nodes if x not in sums and x.target not in RESHAPES]
        self._extras = list(
            dict.fromkeys((x, frames[node]) for node in computed for x in node.all_input_nodes if x not in frames)
        )
        sizes = [x for node in self.nodes if node.target in RESHAPES for x in node.args[1] if isinstance(x, Node)]
        own = [*product.factors, *product.others, *product.last_inputs, *filter(None, [product.bias])]
        self.arguments = list(dict.fromkeys([*own, *(x for x, _ in self._extras), *sizes]))

    def with_frames(self, frames: Frames) -> ProductRegion:
        return ProductRegion(self.product, self._sums, frames)

    def shapes(self, values: Sequence[Any]) -> Shapes:
        given = dict(zip(self.arguments, values, strict=True))
        return [_in_frame(self._product_shape(given), self._frames[self.results[0]], given)]

    def operands(self, values: Sequence[Any], results: Sequence[Tensor]) -> tuple[Sequence[Any], Sequence[Tensor]]:
        given, product, (out,) = dict(zip(self.arguments, values, strict=True)), self.product, results
        shape = self._product_shape(given)
        extras = [
            _as_extra(given[x], _in_frame(shape, frame, given), shape, product.is_convolution)
            for x, frame in self._extras
        ]
        bias = [given[product.bias]] if product.bias else []
        inputs = [*(given[x] for x in product.factors), *bias, *extras, *(given[x] for x in product.last_inputs)]
        return inputs, [out.view(shape) if self.is_reshaped else out]

    def describe(self, inputs: Sequence[Any], outputs: Sequence[Any], is_general: bool) -> Op:
        epilogue = self._function if self.product.bias or len(self.nodes) > 1 else None
        return self.product.like(*inputs, epilogue=epilogue, out=outputs[0], dynamic=self.product.dynamic * is_general)

    def _product_shape(self, given: Mapping[Node, Any]) -> Sequence[int]:
        return self.product.shape(*(given[x] for x in (*self.product.factors, *self.product.others)))

    def _function(self, *operands: Any) -> Any:
        sums, extras, tape = operands[: len(self._sums)], operands[len(self._sums) :], operands[0].tape
        if self.product.bias:
            sums, extras = (self.product.with_bias(sums[0], extras[0]),), extras[1:]
        values = {x: _typed(x, y) for x, y in zip(self._sums, sums, strict=True)}
        given = {key: _typed(key[0], y) for key, y in zip(self._extras, extras, strict=True)}
        for node in (x for x in self.nodes if x not in values):
            if node.target in RESHAPES:
                values[node] = values[node.args[0]]
            else:
                own = {x: values[x] if x in values else given[x, self._frames[node]] for x in node.all_input_nodes}
                values[node] = elementwise.compute(tape, node, *map_arg((node.args, node.kwargs), own.get))
        return values[self.results[0]]


def _typed(node: Node, x: Any) -> Any:
    return x.typed(as_dtype(value_of(node).dtype)) if is_tensor(node) else x


def _in_frame(shape: Sequence[int], frame: Node | None, given: Mapping[Node, Any]) -> Sequence[int]:
    if frame is None:
        return shape
    sizes = [given[n] if isinstance(n, Node) else n for n in frame.args[1]]
    return [math.prod(shape) // -math.prod(sizes) if n == -1 else n for n in sizes]


def _as_extra(
    x: Any, frame: Sequence[int], shape: Sequence[int], has_all_axes: bool, view: Callable[..., Tensor] = Tensor.reshape
) -> Any:
    """`x`, which broadcasts to `frame`, so that it broadcasts to the same elements in `shape`."""
    if not isinstance(x, Tensor):
        return x
    if frame is shape or (x.ndim <= 1 and frame[-1] == shape[-1]):
        return x[(None,) * (len(shape) - x.ndim)] if has_all_axes and x.ndim < len(shape) else x
    x = view(x.expand(frame), shape)
    return x[tuple(slice(None if stride else 1) for stride in x.stride())] if 0 in x.stride() else x


def grown(product: ProductForm, sums: Sequence[Node], is_free: Callable[[Node], bool]) -> ProductRegion | None:
    """With the most nodes after it that leave one value for the rest of the graph. None if there are none."""
    frames: dict[Node, Node | None] = dict.fromkeys(sums)
    best = None
    # In a gated product, the second one's B must not be made from the first.
    while len(frames) < _MOST_NODES and frames.keys().isdisjoint(product.factors):
        node = min((user for x in frames for user in x.users if user not in frames), default=None)
        if node is None or not is_free(node) or not _follows(node, frames, product, sums[0]):
            break
        frames[node] = node if node.target in RESHAPES else next(frames[x] for x in node.all_input_nodes if x in frames)
        is_last = all(user in frames for x in frames if x is not node for user in x.users)
        if is_last and _may_end(node, frames[node], sums[0], is_free):
            region = ProductRegion(product, sums, dict(frames))
            best = region if len(region._extras) <= _MOST_EXTRAS else best
    return best


def with_side_nodes(region: ProductRegion, is_free: Callable[[Node], bool]) -> ProductRegion:
    """With the element-wise nodes that only its epilogue uses, such as a batch norm's scale."""
    frames, (first, *_) = dict(region._frames), region._sums
    while True:
        sides = {x for x, _ in region._extras if is_free(x) and _computes(x, first)}
        if not (side := max((x for x in sides if _is_private(x, frames, region)), default=None)):
            return region
        frames[side] = frames[next(iter(side.users))] if side.target not in elementwise.CONSTANTS else None
        region = region.with_frames(dict(frames))


def _is_private(side: Node, frames: Frames, region: ProductRegion) -> bool:
    users, shape = list(side.users), example(region._sums[0]).shape
    if not all(x in frames and x not in region._sums for x in users) or len({frames[x] for x in users}) > 1:
        return False
    has_room = len(region._extras) + len(side.all_input_nodes) - 1 <= _MOST_EXTRAS and len(frames) < 2 * _MOST_NODES
    return has_room and all(_can_be_extra(x, frames[users[0]], shape) for x in side.all_input_nodes)


def _computes(node: Node, sums: Node) -> bool:
    """An epilogue has floats, and truth values that it made itself."""
    allowed = (torch.float64,) if value_of(sums).dtype == torch.float64 else _FLOATS
    return elementwise.is_elementwise(node) and value_of(node).dtype in (*allowed, torch.bool)


def _follows(node: Node, frames: Frames, product: ProductForm, sums: Node) -> bool:
    if node.target in RESHAPES:
        return not product.is_convolution
    inner = [x for x in node.all_input_nodes if x in frames]
    if not _computes(node, sums) or any(shape_of(x) != shape_of(node) for x in inner):
        return False
    return all(_can_be_extra(x, frames[inner[0]], example(sums).shape) for x in node.all_input_nodes if x not in frames)


def _can_be_extra(node: Node, frame: Node | None, shape: Sequence[int]) -> bool:
    if not is_tensor(node):
        return isinstance(value_of(node), torch.SymFloat | float)
    if value_of(node).dtype in (*_FLOATS, torch.float64):
        with contextlib.suppress(RuntimeError, ValueError):
            _as_extra(example(node), example(frame).shape if frame else shape, shape, False, Tensor.view)
            return True
    return False


def _may_end(node: Node, frame: Node | None, sums: Node, is_free: Callable[[Node], bool]) -> bool:
    value = value_of(node)
    if node.target in RESHAPES or value.dtype == torch.bool or (frame and not example(node).is_contiguous()):
        return False
    # A fused function that follows can widen the result itself, which halves the bytes between them.
    return value.dtype.itemsize <= value_of(sums).dtype.itemsize or not all(map(is_free, nodes.readers(node)))
