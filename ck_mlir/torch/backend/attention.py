"""Regions that are our attention operator, or its gradients."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from ck_mlir.ops.attention import Attention, AttentionBackward
from ck_mlir.ops.base import Op
from ck_mlir.torch import attention
from ck_mlir.torch.backend.nodes import insert, value_of, varies
from ck_mlir.torch.backend.regions import Region, Shapes

OPERATORS = (attention.forward, attention.backward)


class AttentionRegion(Region):
    def __init__(self, node: Node) -> None:
        *tensors, self._is_causal, scale = node.args
        self._is_forward = node.target is attention.forward
        bias = tensors.pop(3 if self._is_forward else 4)
        self._inputs = [x for x in (*tensors, bias, scale) if x is not None]
        self._names = ["bias"] * (bias is not None) + ["scale"] * (scale is not None)
        self.kind = "attention" if self._is_forward else "attention_backward"
        self.arguments = [x for x in self._inputs if isinstance(x, Node)]
        items = {user.args[1]: user for user in node.users}
        wanted = range(2 if 1 in items else 1) if self._is_forward else range(3)
        self.results = [
            items.get(i) or insert(node.next, operator.getitem, (node, i), value_of(node)[i]) for i in wanted
        ]
        self.nodes = sorted([node, *self.results])
        q, k = map(value_of, tensors[:2] if self._is_forward else tensors[1:3])
        sizes = {"b": q.shape[: q.ndim > 3], "m": q.shape[-2:-1], "n": k.shape[-2:-1]}
        self._letters = "".join(letter for letter, own in sizes.items() if varies(own))

    def shapes(self, values: Sequence[Any]) -> Shapes:
        if not self._is_forward:
            return [x.shape for x in values[1:4]]
        rows = values[0].shape[:-1]
        return [(*rows, values[2].shape[-1]), rows][: len(self.results)]

    def operands(
        self, values: Sequence[Any], results: Sequence[torch.Tensor]
    ) -> tuple[Sequence[Any], Sequence[torch.Tensor]]:
        return [*values, *self._inputs[len(values) :]], results  # a fixed scale is no node, and comes last

    def describe(self, inputs: Sequence[Any], outputs: Sequence[Any], is_general: bool) -> Op:
        required = len(inputs) - len(self._names)
        options = dict(zip(self._names, inputs[required:], strict=True))
        options |= {"causal": self._is_causal, "out": tuple(outputs), "dynamic": self._letters * is_general}
        if self._is_forward:
            return Attention.like(*inputs[:required], return_lse=len(outputs) > 1, **options)
        return AttentionBackward.like(*inputs[:required], **options)
