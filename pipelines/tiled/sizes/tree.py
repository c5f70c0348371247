"""A decision tree over the sizes, whose leaves each take one schedule."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ck_mlir.pipelines.program import Limit, Region
from ck_mlir.symbolic import Index


class Leaf(NamedTuple):
    region: Region
    samples: np.ndarray
    choice: int
    loss: float


class DecisionTree:
    """It halves the samples by one measure until they are alike, and keeps the cuts that pay."""

    def __init__(self, measures: Sequence[Index], values: np.ndarray, losses: np.ndarray, least_saving: float) -> None:
        self._measures, self._values, self._losses = measures, values, losses
        self._least_saving = least_saving
        self._likings = np.minimum(losses, 0.2)  # how much worse a bad schedule is does not tell samples apart

    def leaves(self, samples: np.ndarray, region: Region) -> list[Leaf]:
        totals = self._losses[samples].sum(0)
        whole = Leaf(region, samples, int(totals.argmin()), float(totals.min()))
        if whole.loss <= self._least_saving or not (cuts := list(self._cuts(samples))):
            return [whole]
        _, column, value = min(cuts)
        measure, below = self._measures[column], self._values[samples, column] <= value
        low = self.leaves(samples[below], _narrowed(region, Limit(measure, 0, value)))
        high = self.leaves(samples[~below], _narrowed(region, Limit(measure, value + 1, None)))
        if joined := _joined(low[-1], high[0]):
            low, high = [*low[:-1], joined], high[1:]
        parts = low + high
        return parts if sum(x.loss + self._least_saving for x in parts) < whole.loss + self._least_saving else [whole]

    def _cuts(self, samples: np.ndarray) -> Iterator[tuple[float, int, int]]:
        """How unlike each other the samples on either side are, the measure, and its last value on the low side."""
        counts = np.arange(1, len(samples))[:, None]
        for column, values in enumerate(self._values[samples].T):
            order = values.argsort(kind="stable")
            sums, values = self._likings[samples[order]].cumsum(0), values[order]
            likeness = (sums[:-1] ** 2 / counts + (sums[-1] - sums[:-1]) ** 2 / counts[::-1]).sum(1).round(9)
            yield from ((-likeness[i], column, int(values[i])) for i in np.flatnonzero(values[:-1] < values[1:]))


def _narrowed(region: Region, limit: Limit) -> Region:
    if not (same := [x for x in region if x.measure == limit.measure]):
        return (*region, limit)
    most = same[0].most if limit.most is None else limit.most
    return tuple(Limit(x.measure, max(x.least, limit.least), most) if x in same else x for x in region)


def _joined(low: Leaf, high: Leaf) -> Leaf | None:
    """One leaf for two neighbours with the same schedule."""
    if low.choice != high.choice or len(low.region) != len(high.region):
        return None
    match [(x, y) for x, y in zip(low.region, high.region, strict=True) if x != y]:
        case [(x, y)] if x.measure == y.measure and x.most == y.least - 1:
            region = tuple(x._replace(most=y.most) if own == x else own for own in low.region)
            return Leaf(region, np.concatenate([low.samples, high.samples]), low.choice, low.loss + high.loss)
    return None
