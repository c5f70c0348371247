"""The two kinds of rule for an operator's derivatives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ck_mlir.torch.registration import differentiate, is_forward_mode, tensor_count


@dataclass(frozen=True)
class Bilinear:
    """An operator on three tensors that is linear in two. Its derivatives are more such, so they go to any order.

    The third tensor is a bias or, if it has no rule, only gives a shape.
    """

    op: Any
    factors: tuple[int, int]  # their positions
    rules: Sequence[Callable[..., Tensor] | None]  # for each tensor's gradient, from the result's and the arguments

    @property
    def _bias(self) -> int | None:
        (other,) = {0, 1, 2} - set(self.factors)
        return other if self.rules[other] else None

    def saved(self, tensors: Sequence[Any], results: Sequence[Tensor]) -> Sequence[Any]:
        return [None if i == self._bias else x for i, x in enumerate(tensors)]

    def gradients(
        self, given: Sequence[Any], saved: Sequence[Any], settings: Sequence[Any], wanted: Sequence[bool]
    ) -> Sequence[Any]:
        return [
            rule(*given, *saved, *settings) if rule and is_wanted else None
            for rule, is_wanted in zip(self.rules, wanted, strict=True)
        ]

    def tangents(
        self, given: Sequence[Any], saved: Sequence[Any], settings: Sequence[Any], shapes: Sequence[Any]
    ) -> Sequence[Any]:
        (shape,) = shapes
        terms = [
            self.op(*saved[:i], given[i], *saved[i + 1 :], *settings) for i in self.factors if given[i] is not None
        ]
        if self._bias and (bias := given[self._bias]) is not None:  # which runs along the result's second axis
            terms.append(bias.reshape(-1, *[1] * (len(shape) - 2)).expand(shape).clone())
        return [functools.reduce(torch.add, terms) if terms else saved[0].new_zeros(shape)]


@dataclass(frozen=True)
class ByReference:
    """Derivatives that torch finds from `reference`, which is the operator in its own operations."""

    reference: Callable[..., Sequence[Tensor]]
    count: int  # of the operator's first tensors, which are all that it depends on

    def saved(self, tensors: Sequence[Any], results: Sequence[Tensor]) -> Sequence[Any]:
        return tensors[: self.count]

    def gradients(
        self, given: Sequence[Any], saved: Sequence[Any], settings: Sequence[Any], wanted: Sequence[bool]
    ) -> Sequence[Any]:
        positions = [i for i, is_wanted in enumerate(wanted[: self.count]) if is_wanted]

        def function(*varied: Tensor) -> list[Tensor]:
            own = dict(zip(positions, varied, strict=True))
            results = self.reference(*(own.get(i, x) for i, x in enumerate(saved[: self.count])), *settings)
            return [x for x, seed in zip(results, given, strict=False) if seed is not None]

        pull_back = torch.func.vjp(function, *(saved[i] for i in positions))[1]
        found = dict(zip(positions, pull_back([x for x in given if x is not None]), strict=True))
        return [found.get(i) for i in range(len(wanted))]

    def tangents(self, *_: Any) -> Sequence[Any]:
        raise AssertionError("in forward mode the reference takes the operator's place")


@dataclass(frozen=True)
class _WithKernel(ByReference):
    backward: Any
    differentiated: int
    needs_result: bool

    def saved(self, tensors: Sequence[Any], results: Sequence[Tensor]) -> Sequence[Any]:
        return [*tensors, *results[not self.needs_result :]]

    def gradients(
        self, given: Sequence[Any], saved: Sequence[Any], settings: Sequence[Any], wanted: Sequence[bool]
    ) -> Sequence[Any]:
        if any(wanted[self.differentiated :]) or is_forward_mode():
            return super().gradients(given, saved, settings, wanted)
        taken = len(self.backward._schema.arguments) - len(settings) - 1
        found = iter(self.backward(given[0], *saved[:taken], *settings))
        return [
            None if x is None or i >= self.differentiated else next(found) for i, x in enumerate(saved[: self.count])
        ]


def with_backward_kernel(
    forward: Any,
    backward: Any,
    reference: Callable[..., Sequence[Tensor]],
    differentiated: int,
    needs_result: bool = False,
) -> None:
    """First gradients come from `backward`. Higher ones, and forward mode, come from `reference`.

    `forward` gives a result and then statistics. `backward` takes the result's gradient, the tensors, the result if it
    needs that, statistics and the settings. It gives the gradients of so many first tensors, less those that are None.
    """
    count = tensor_count(forward)

    def gradients(dy: Tensor, *arguments: Any) -> list[Tensor]:
        tensors, settings = arguments[:count], arguments[count:]
        wanted = [x is not None for x in tensors[:differentiated]]
        return [x for x in ByReference(reference, count).gradients([dy], tensors, settings, wanted) if x is not None]

    differentiate(forward, _WithKernel(reference, count, backward, differentiated, needs_result), 1, reference)
    differentiate(backward, ByReference(gradients, count + 1))
