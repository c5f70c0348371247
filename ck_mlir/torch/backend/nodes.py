"""What a node of an ATen graph is, and what torch knows of its value."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

aten = torch.ops.aten

Length = int | str  # a symbolic one is its expression, so lengths compare without adding a guard

RESHAPES = (aten.view.default, aten._unsafe_view.default)
_READ_MEMORY = (
    aten.as_strided.default,
    aten.as_strided_copy.default,
    aten.as_strided_scatter.default,
    aten._reshape_alias.default,
    aten.view.dtype,
)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def value_of(node: Any) -> Any:
    """A fake tensor, a symbolic number or a tuple of those. An argument that is no node is its own value."""
    return node.meta.get("val") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(value_of(node), Tensor)


def tensors_of(node: Node) -> list[Tensor]:
    value = value_of(node)
    return [x for x in (value if isinstance(value, tuple | list) else [value]) if isinstance(x, Tensor)]


def hint(number: Any) -> Any:
    """Its value in the call that is being compiled. None if that depends on a tensor's elements."""
    return number.node.hint if isinstance(number, _SYMBOLIC) else number


def lengths(sizes: Sequence[Any]) -> tuple[Length, ...]:
    return tuple(str(x) if isinstance(x, torch.SymInt) and not x.node.expr.is_number else hint(x) for x in sizes)


def shape_of(node: Node) -> tuple[Length, ...]:
    return lengths(value_of(node).shape)


def layout_of(node: Node) -> tuple[Length, ...]:
    """The strides that matter, which are those of axes longer than 1."""
    return tuple(x for x, n in zip(lengths(value_of(node).stride()), shape_of(node), strict=True) if n != 1)


def varies(sizes: Sequence[Any]) -> bool:
    return any(isinstance(x, str) for x in lengths(sizes))


def elements(node: Node) -> int:
    return max((math.prod(map(hint, x.shape)) for x in tensors_of(node)), default=0)


def example(node: Node) -> Any:
    """A tensor without memory, or a number, with the sizes of the call that is being compiled."""
    if not isinstance(value := value_of(node), Tensor):
        return hint(value)
    shape, strides, offset = list(map(hint, value.shape)), list(map(hint, value.stride())), hint(value.storage_offset())
    return torch.empty(0, dtype=value.dtype, device="meta").set_(
        torch.UntypedStorage(0, device="meta"), offset, shape, strides
    )


def is_item(node: Node) -> bool:
    """Whether it picks one of several results."""
    return node.target is operator.getitem


def is_view(node: Node) -> bool:
    if is_item(node):
        return is_view(node.args[0])
    return node.target in RESHAPES or (isinstance(node.target, torch._ops.OpOverload) and node.target.is_view)


def base_of(node: Node) -> Node:
    """The value that owns its memory."""
    while is_view(node):
        node = node.args[0]
    return node


def sources_of(values: Iterable[Node]) -> list[Node]:
    """The tensors that they are views of, and the views' sizes. A view that counts from its storage's start is one."""
    parts = (sources_of(x.all_input_nodes) if is_view(x) and x.target not in _READ_MEMORY else [x] for x in values)
    return list(dict.fromkeys(x for part in parts for x in part))


def viewed(node: Node, known: dict[Node, Any]) -> Any:
    """Its value, given those of its sources."""
    if node not in known:
        arguments, options = map_arg((node.args, node.kwargs), lambda x: viewed(x, known))
        known[node] = node.target(*arguments, **options)
    return known[node]


def readers(node: Node) -> Iterator[Node]:
    """The nodes that use its elements, directly or through views."""
    for user in node.users:
        yield from readers(user) if is_view(user) else [user]


def views(node: Node) -> Iterator[Node]:
    """All that are taken of it, each after its source."""
    for user in filter(is_view, node.users):
        yield user
        yield from views(user)


def bound(node: Node) -> dict[str, Any]:
    """The arguments of a torch operator by name, with the defaults."""
    parameters = node.target._schema.arguments
    defaults = {p.name: p.default_value for p in parameters}
    return defaults | {p.name: x for p, x in zip(parameters, node.args, strict=False)} | dict(node.kwargs)


def name_of(node: Node) -> str:
    """That of the operator which the user called, before it was decomposed."""
    target = node.meta.get("original_aten") or node.target
    return getattr(target, "_opname", None) or getattr(target, "__name__", str(target))


def insert(before: Node, target: Any, arguments: Sequence[Any], value: Any) -> Node:
    """A new node that goes by the name of the one after it."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, tuple(arguments))
    node.meta.update(val=value, original_aten=before.meta.get("original_aten"))
    return node


def is_read_as_memory(node: Node) -> bool:
    """Whether some use of it, or of a view of it, depends on where its elements lie."""
    return any(user.target in _READ_MEMORY for x in (node, *views(node)) for user in x.users)
