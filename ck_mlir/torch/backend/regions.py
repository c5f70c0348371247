"""A region: the nodes of a graph that one of our ops computes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from ck_mlir.ops.base import Op

Shapes = Sequence[Sequence[int]]


class Region(ABC):
    kind: str  # as the report names it
    nodes: Sequence[Node]  # in the graph's order. The region runs in place of the last.
    arguments: Sequence[Node]
    results: Sequence[Node]

    @abstractmethod
    def shapes(self, values: Sequence[Any]) -> Shapes:
        """Of the results, for these values of the arguments."""

    def operands(self, values: Sequence[Any], results: Sequence[Tensor]) -> tuple[Sequence[Any], Sequence[Tensor]]:
        """The kernel's inputs and outputs, which are those or views of them."""
        return values, results

    @abstractmethod
    def describe(self, inputs: Sequence[Any], outputs: Sequence[Any], is_general: bool) -> Op:
        """The op for such numbers and types of tensor. A general one leaves symbolic sizes to run time."""
