"""Run-time sizes at which to compare schedules."""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping

import numpy as np

from ck_mlir.pipelines.tiled.lang.memory import NEAR_BYTES
from ck_mlir.signature import Signature

Sizes = dict[str, int]

# A schedule's cost jumps just past each multiple of its tile, so these are the sizes at which a class should end.
_LADDER = (
    *(1 << bit for bit in range(6)),
    *range(64, 1024, 64),
    *range(1024, 4096, 128),
    *range(4096, 8192, 512),
    *(steps << bit for bit in range(12, 30) for steps in (2, 3)),
)
_USUAL = 2**16  # the most that is expected of a size, unless more is said
_MOST = 256  # samples
_MOST_SHRINKINGS = 8


def rounded_up(size: int) -> int:
    """To a size at which the same schedules are best."""
    return _LADDER[place] if (place := bisect.bisect_left(_LADDER, size)) < len(_LADDER) else size


def spread(signature: Signature, ranges: Mapping[str, tuple[int, int]]) -> list[Sizes]:
    """Sizes that cover the ranges and that a call could have, from the least work to the most."""
    usual = {name: (1, min(signature.promise(name).most or _USUAL, _USUAL)) for name in signature.free_sizes}
    ladders = {name: _ladder(*bounds) for name, bounds in (ranges if signature.grouped else usual | {**ranges}).items()}
    if signature.grouped:  # its groups differ, so one class must do for all
        return [{name: ladder[len(ladder) // 2] for name, ladder in ladders.items()}]
    least = {name: ladder[0] for name, ladder in ladders.items()}
    varying = [name for name, ladder in ladders.items() if len(ladder) > 1]
    if len(varying) > 1:
        random = np.random.default_rng(0)
        points = [_possible(signature, ladders, random) for _ in range(2 * _MOST)]
    else:
        points = [least | {name: size} for name in varying for size in ladders[name]]
    first, *others = map(signature.nearest, (least, *points))
    possible = {tuple(x.values()): x for x in (first, *(x for x in others if _bytes(signature, x) <= NEAR_BYTES))}
    return sorted(list(possible.values())[:_MOST], key=lambda x: math.prod(x.values()))


def _ladder(least: int, most: int) -> list[int]:
    return sorted({least, most, *(size for size in _LADDER if least < size < most)})


def _possible(signature: Signature, ladders: Mapping[str, list[int]], random: np.random.Generator) -> Sizes:
    """Drawn by order of magnitude, with the ends of a range rarer. Sizes that are too large together all shrink."""

    def at(share: float, ladder: list[int]) -> int:
        return ladder[bisect.bisect_left(ladder, round(ladder[0] * (ladder[-1] / ladder[0]) ** share))]

    shares = random.beta(1.8, 1.3, len(ladders))
    for _ in range(_MOST_SHRINKINGS):
        sizes = dict(zip(ladders, map(at, shares, ladders.values()), strict=True))
        if _bytes(signature, signature.nearest(sizes)) <= NEAR_BYTES:
            break
        shares *= random.uniform(0.4, 1)
    return sizes


def _bytes(signature: Signature, sizes: Sizes) -> int:
    """Of the largest tensor that has a limit. One of fixed size has none."""
    limited = (p for p in signature.tensors if not p.tensor.is_static)
    return max((math.prod(p.tensor.shape_at(sizes)) * p.dtype.size for p in limited), default=0)
