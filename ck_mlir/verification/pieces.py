"""Cutting tensors into pieces. A bound takes dozens of float64 arrays, which a whole result may have no room for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

PIECE_ELEMENTS = 2**21

Region = tuple[slice, ...]  # of a tensor's first axes; any others are taken whole
Label = TypeVar("Label", bound=Hashable)


def cut(shape: Sequence[int], axes: Iterable[int]) -> Iterator[Region]:
    """Regions that cover a tensor, which is cut along `axes` alone."""
    labels = range(len(shape))
    for slices in spans(cuts([(labels, shape)], set(axes))):
        yield region(labels, slices)


def cuts(tensors: Sequence[tuple[Sequence[Label], Sequence[int]]], allowed: set[Label]) -> dict[Label, list[slice]]:
    """Where to cut the `allowed` axes, so that the pieces of all these (labels, shape) are small, and near cubes."""
    sizes = {label: size for labels, shape in tensors for label, size in zip(labels, shape, strict=True)}
    steps = {label: max(size, 1) for label, size in sizes.items() if label in allowed}
    for labels, shape in tensors:
        while math.prod(map(steps.get, labels, shape)) > PIECE_ELEMENTS:
            if not (long := [label for label in labels if steps.get(label, 1) > 1]):
                break
            longest = max(long, key=steps.__getitem__)
            steps[longest] = (steps[longest] + 1) // 2
    return {x: [slice(i, i + step) for i in range(0, max(sizes[x], 1), step)] for x, step in steps.items()}


def spans(slices: Mapping[Label, Sequence[slice]]) -> Iterator[dict[Label, slice]]:
    """Every choice of one slice for each label."""
    return (dict(zip(slices, choice, strict=True)) for choice in itertools.product(*slices.values()))


def region(labels: Iterable[Label], slices: Mapping[Label, slice]) -> Region:
    return tuple(slices.get(label, slice(None)) for label in labels)


def part(value: Any, where: Region) -> np.ndarray:
    """What a region of a tensor, with a slice for every axis, sees of a value that is broadcast to that tensor."""
    value = np.asarray(value)
    axes = zip(value.shape, where[len(where) - value.ndim :], strict=True)
    return value[(*(slice(None) if size == 1 else span for size, span in axes), ...)]
