"""Where the axes of each result lie in memory.

A result keeps the layout that torch would give it, unless only our kernels read it, or it is only saved for the
backward pass. Then it may take a better one.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ck_mlir.torch.backend import nodes
from ck_mlir.torch.backend.epilogues import ProductRegion
from ck_mlir.torch.backend.nodes import aten
from ck_mlir.torch.backend.regions import Region

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_MOVE_AXES = (aten.permute.default, aten.transpose.int)


@dataclass
class Saved:
    """What a forward graph hands only to its backward graph, by the names that both give it."""

    names: set[str] = field(default_factory=set)
    channels_last: set[str] = field(default_factory=set)  # those that lie so, where torch's would not


class Examples(dict[Node, Any]):
    """For each node a tensor without memory, or a number, as the compiled graph will have it."""

    def __init__(self, regions: Sequence[Region]) -> None:
        is_fixed = (not any(nodes.varies(nodes.value_of(x).shape) for x in region.results) for region in regions)
        # The results that have their examples' layouts in every call.
        self.fixed = {x for region in itertools.compress(regions, is_fixed) for x in region.results}

    def __missing__(self, node: Node) -> Any:
        return self.setdefault(node, nodes.example(node))

    def is_moved(self, node: Node) -> bool:
        """Whether it has another layout than torch's."""
        return isinstance(self.get(node), Tensor) and self[node].stride() != nodes.example(node).stride()


def choose(regions: Sequence[Region], saved: Collection[Node], received: Collection[Node]) -> Examples:
    """`regions` are in the order in which they run. The inputs `received` lie channels last, and may stay so."""
    examples, ours = Examples(regions), {x for region in regions for x in region.nodes}
    convolutions = [x for x in regions if isinstance(x, ProductRegion) and x.product.is_convolution]
    images = {x for region in convolutions for x in (*region.product.factors, *region.results)}

    def move(node: Node) -> None:
        own, others = examples[node], {x for view in nodes.views(node) for x in view.users}
        readers = (x for x in nodes.readers(node) if not (x.op == "output" and node in saved and x not in others))
        if own.ndim in _CHANNELS_LAST and all(x in ours for x in readers):
            examples.update(_with_views(node, torch.empty_like(own, memory_format=_CHANNELS_LAST[own.ndim]), examples))
            images.add(node)

    for node in received:
        move(node)
    for region in regions:
        if isinstance(region, ProductRegion) and region.is_reshaped:
            continue  # its kernel could not view another layout in the product's shape
        # Convolutions load and store channels last best, and what lies between them follows.
        ranks = {examples[x].ndim for x in region.arguments if x in images and _is_channels_last(examples[x])}
        keeps_axes = not any(x.target in _MOVE_AXES for x in region.nodes)
        for result in region.results:
            if result in images or (keeps_axes and examples[result].ndim in ranks):
                move(result)
    return examples


def _is_channels_last(x: Tensor) -> bool:
    return x.ndim in _CHANNELS_LAST and x.is_contiguous(memory_format=_CHANNELS_LAST[x.ndim])


def _with_views(node: Node, tensor: Tensor, examples: Examples) -> dict[Node, Any]:
    """The examples of a node and its views in a new layout. Empty if a view cannot be taken of that."""
    if nodes.is_read_as_memory(node):
        return {}
    views = list(nodes.views(node))
    known = {x: examples[x] for x in nodes.sources_of(views)} | {node: tensor}
    try:
        return {x: nodes.viewed(x, known) for x in (node, *views)}
    except (RuntimeError, ValueError):
        return {}


def restored(x: Tensor, order: Sequence[int]) -> Tensor:
    """A copy with its axes in that order in memory."""
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)
