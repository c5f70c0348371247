"""Where the axes of each result lie in memory.

A result keeps the layout that torch would give it, unless only our kernels read it. Then it may take a better one.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from ck_mlir.torch.backend import nodes
from ck_mlir.torch.backend.epilogues import ProductRegion
from ck_mlir.torch.backend.regions import Region

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Examples(dict[Node, Any]):
    """For each node a tensor without memory, or a number, as the compiled graph will have it."""

    def __init__(self, regions: Sequence[Region]) -> None:
        is_fixed = (not any(nodes.varies(nodes.value_of(x).shape) for x in region.results) for region in regions)
        # The results that have their examples' layouts in every call.
        self.fixed = {x for region in itertools.compress(regions, is_fixed) for x in region.results}

    def __missing__(self, node: Node) -> Any:
        return self.setdefault(node, nodes.example(node))


def choose(regions: Sequence[Region]) -> Examples:
    """`regions` are in the order in which they run."""
    examples, ours = Examples(regions), {x for region in regions for x in region.nodes}
    convolutions = [x for x in regions if isinstance(x, ProductRegion) and x.product.is_convolution]
    images = {x for region in convolutions for x in (region.product.factors[0], *region.results)}
    for region in regions:
        if isinstance(region, ProductRegion) and region.is_reshaped:
            continue  # its kernel could not view another layout in the product's shape
        for result in region.results:
            own = examples[result]
            # Convolutions load and store channels last best, and what lies between them follows.
            is_image = own.ndim in _CHANNELS_LAST and (
                result in images
                or any(_is_channels_last(examples[x], own.ndim) and x in images for x in region.arguments)
            )
            if is_image and all(x in ours for x in nodes.readers(result)):
                examples.update(
                    _with_views(result, torch.empty_like(own, memory_format=_CHANNELS_LAST[own.ndim]), examples)
                )
                images.add(result)
    return examples


def _is_channels_last(x: Any, rank: int) -> bool:
    return isinstance(x, Tensor) and x.ndim == rank and x.is_contiguous(memory_format=_CHANNELS_LAST[rank])


def _with_views(node: Node, tensor: Tensor, examples: Examples) -> dict[Node, Any]:
    """The examples of a node and its views in a new layout. Empty if a view cannot be taken of that."""
    if nodes.is_read_as_memory(node):
        return {}
    changed = {node: tensor}
    for view in nodes.views(node):
        arguments, options = map_arg((view.args, view.kwargs), lambda x: changed[x] if x in changed else examples[x])
        try:
            changed[view] = view.target(*arguments, **options)
        except (RuntimeError, ValueError):
            return {}
    return changed
