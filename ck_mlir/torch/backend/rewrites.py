"""Changes to a graph that keep its results, and bring out what our ops can do in one kernel."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ck_mlir.torch import attention
from ck_mlir.torch.backend import nodes
from ck_mlir.torch.backend.elementwise import CASTS
from ck_mlir.torch.backend.nodes import RESHAPES, aten, insert, layout_of, readers, shape_of, value_of

_IN_PLACE = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.scatter.src: aten.scatter_.src,
}
_TAKE_NUMBERS = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


def input_gradient(dy: Tensor, x: Tensor, w: Tensor, *geometry: Any) -> Tensor:
    return aten.convolution_backward(dy, x, w, None, *geometry, [True, False, False])[0]


def weight_gradient(dy: Tensor, x: Tensor, w: Tensor, *geometry: Any) -> Tensor:
    return aten.convolution_backward(dy, x, w, None, *geometry, [False, True, False])[1]


def rewrite(graph: Graph) -> None:
    for change in (
        _fix_sizes,
        functools.partial(_reuse, {}),
        _pass_numbers,
        _multiply_outer,
        _split_gradients,
        _join_fewer,
        _keep_batch_axes,
        _narrow_factors,
        _share_heads,
        _drop_copy,
        _update_in_place,
    ):
        for node in list(graph.nodes):
            change(node)
        graph.eliminate_dead_code()


def drop_aliases(joint: Graph) -> None:
    """Autograd detaches each result that it needs again, and torch would save every one of those."""
    for node in list(joint.nodes):
        if node.target in (aten.detach.default, aten.alias.default) and all(x.op != "output" for x in node.users):
            node.replace_all_uses_with(node.args[0])
            joint.erase_node(node)


def _replace(node: Node, new: Any) -> None:
    for user in list(node.users):
        user.args, user.kwargs = torch.fx.map_arg((user.args, user.kwargs), lambda x: new if x is node else x)


def _fix_sizes(node: Node) -> None:
    """A symbolic size that has turned out to be a constant."""
    if isinstance(value := value_of(node), torch.SymInt | int) and isinstance(size := nodes.lengths([value])[0], int):
        _replace(node, size)


def _leaves(node: Node) -> bool:
    """Whether its memory is seen outside the graph, or written to."""
    return any(x.op == "output" or x.is_impure() for x in readers(node))


def _reuse(earlier: dict[Any, Node], node: Node) -> None:
    """Each layer of a model may compute the same mask or positions."""
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and not node.target._schema.is_mutable:
        return
    if node.is_impure():
        earlier.clear()
    elif getattr(node.target, "namespace", None) == "aten" and nodes.is_tensor(node) and not _leaves(node):
        if node.target is aten._to_copy.default and value_of(node).itemsize > value_of(node.args[0]).itemsize:
            return  # each reader widens for itself, which moves fewer bytes
        key = node.target, repr((node.args, node.kwargs))  # which tells 0.0 from -0.0, and 1 from 1.0
        if earlier.setdefault(key, node) is not node:
            _replace(node, earlier[key])


def number_in(x: Tensor) -> float:
    return x.item()


def _pass_numbers(node: Node) -> None:
    """A real without axes on the host may meet a tensor on any device. torch makes one of each symbolic float."""
    if node.target not in _TAKE_NUMBERS or not all(map(nodes.is_tensor, node.args)):
        return
    if not (result := value_of(node)).is_floating_point():
        return
    for place, (x, other) in enumerate((node.args, node.args[::-1])):
        if _is_host_real(x) and value_of(other).dtype == result.dtype:
            source = _before_casts(x, torch.promote_types(result.dtype, torch.float32))
            if result.device.type != "cpu" or (source.op == "placeholder" and result.ndim):
                node.update_arg(place, insert(node, number_in, [source], 1.0))  # its value here is only an example
                return


def _before_casts(real: Node, working: torch.dtype) -> Node:
    """Before those that round it no more than a kernel does that computes in `working`."""
    while real.target in CASTS and value_of(real).itemsize >= working.itemsize and _is_host_real(real.args[0]):
        real = real.args[0]
    return real


def _is_host_real(node: Node) -> bool:
    return (x := value_of(node)).device.type == "cpu" and x.ndim == 0 and x.is_floating_point()


def _multiply_outer(node: Node) -> None:
    """A product with no sum, as RoPE's angles are made, is element-wise."""
    is_product = node.target in (aten.mm.default, aten.bmm.default)
    if is_product and shape_of(node.args[0])[-1] == 1 and len(node.args) == 2:
        node.target = aten.mul.Tensor


def _split_gradients(node: Node) -> None:
    """Each gradient of a convolution is a kernel of its own."""
    if node.target is aten.convolution_backward.default:
        dy, x, w, _, *geometry, _ = node.args
        for item in [user for user in node.users if nodes.is_tensor(user)]:
            if item.args[1] == 2:
                target, arguments = aten.sum.dim_IntList, (dy, [0, *range(2, value_of(dy).ndim)])
            else:
                target, arguments = (input_gradient, weight_gradient)[item.args[1]], (dy, x, w, *geometry)
            _replace(item, insert(node, target, arguments, value_of(item)))


def _join_fewer(node: Node) -> None:
    """A cache starts as an empty tensor, which the first keys are joined to."""
    if node.target is aten.cat.default and (parts := [x for x in node.args[0] if 0 not in shape_of(x)]):
        node.update_arg(0, parts)
        if len(parts) == 1 and value_of(parts[0]).dtype == value_of(node).dtype:
            node.target, node.args, node.kwargs = aten.clone.default, (parts[0],), {}


def _keep_batch_axes(node: Node) -> None:
    """torch merges a product's batch axes, with copies where strides forbid that. Our GEMM takes them as they are."""
    product = node.args[0] if node.target in RESHAPES else None
    if product is None or product.target is not aten.bmm.default or len(product.users) > 1:
        return
    shape, factors = shape_of(node), []
    for merged in product.args:
        if merged.target not in RESHAPES or shape_of(x := merged.args[0]) != (*shape[:-2], *shape_of(merged)[1:]):
            return
        x = x.args[0] if x.target is aten.clone.default else x
        factors.append(
            x.args[0] if x.target is aten.expand.default and shape_of(x.args[0])[-2:] == shape_of(x)[-2:] else x
        )
    full = [
        any(len(own := shape_of(x)) >= -axis and own[axis] == shape[axis] for x in factors)
        for axis in range(-len(shape), -2)
    ]
    if shape[-2:] == shape_of(product)[1:] and all(full):
        new = insert(product, aten.matmul.default, factors, value_of(node))
        _replace(node, new)


def _narrow_factors(node: Node) -> None:
    """Products of 16-bit numbers are exact in f32, and the matrix units sum in f32, so those need not be widened."""
    is_product = node.target in (aten.mm.default, aten.bmm.default, aten.matmul.default)
    if is_product and value_of(node).dtype == torch.float32 and all(x.target in CASTS for x in node.args):
        a, b = (value_of(x.args[0]) for x in node.args)
        if a.dtype == b.dtype in (torch.float16, torch.bfloat16) and a.device == b.device == value_of(node).device:
            node.target, node.args = attention.wide_product, tuple(x.args[0] for x in node.args)


def _share_heads(node: Node) -> None:
    """A model may repeat each head of K and V for its group of queries. Our attention reads each once instead."""
    if node.target is attention.forward:
        k, v = map(_before_repeating, node.args[1:3])
        if k and v and shape_of(k)[:-1] == shape_of(v)[:-1]:
            node.args = (node.args[0], k, v, *node.args[3:])


def _unchanged(node: Node) -> Node:
    """The value before any views that leave it as it is."""
    keep_order = aten.slice.Tensor, aten.alias.default, aten.expand.default
    while node.target in keep_order and shape_of(node) == shape_of(node.args[0]):
        node = node.args[0]
    return node


def _before_repeating(node: Node) -> Node | None:
    x = node = _unchanged(node)
    for targets in (RESHAPES, [aten.clone.default], [aten.expand.default], [aten.unsqueeze.default]):
        if x.target not in targets:
            return None
        last, x = x, _unchanged(x.args[0])
    own, repeated, expanded = shape_of(x), shape_of(node), shape_of(node.args[0])
    is_per_head = len(own) == len(repeated) == 4 and last.args[1] == 2 and (*expanded[:2], *expanded[3:]) == own
    return x if is_per_head and (repeated[0], *repeated[2:]) == (own[0], *own[2:]) else None


def _drop_copy(node: Node) -> None:
    """No value changes inside the graph, so a copy matters only for its layout, or if it leaves."""
    is_plain_copy = node.target is aten.clone.default and layout_of(node) == layout_of(node.args[0])
    if is_plain_copy and not _leaves(node) and not nodes.is_read_as_memory(node):
        _replace(node, node.args[0])


def _update_in_place(node: Node) -> None:
    """An input that is updated at a few places, as a cache is, would be copied whole and then copied back."""
    if node.target is aten.copy_.default and getattr(update := node.args[1], "target", None) in _IN_PLACE:
        target = node.args[0]
        is_read_again = any(nodes.base_of(x) is target for x in update.all_input_nodes[1:])
        leaves = any(x is not node and (x.op == "output" or x.is_impure()) for x in readers(update))
        is_alone = update.args[0] is target and set(target.users) == {update, node} and not is_read_again
        if is_alone and not leaves and layout_of(update) == layout_of(target) and not nodes.is_read_as_memory(update):
            update.target = _IN_PLACE[update.target]
            _replace(node, update)
            node.graph.erase_node(node)
