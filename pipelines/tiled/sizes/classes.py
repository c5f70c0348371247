"""A few schedules that between them suit all expected sizes, and the rule by which a call picks one.

The family's own ranking decides both. A schedule's loss at some sizes is the logarithm of its cost over the least.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.program import Limit, Region
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.kernels.plan import Plan, Request
from ck_mlir.pipelines.tiled.sizes.samples import Sizes
from ck_mlir.symbolic import Index, index


class Planner(NamedTuple):
    request: Request  # with the schedule that was given
    plans: Callable[[Request], Sequence[Plan]]  # best first

    def at(self, sizes: Sizes, schedule: Schedule | None = None) -> Sequence[Plan]:
        return self.plans(replace(self.request, schedule=schedule or self.request.schedule, typical=sizes))

    def cost(self, plan: Plan, sizes: Sizes) -> tuple[float, ...] | None:
        """None if its schedule does not fit these sizes."""
        try:
            return plan.cost_for(replace(self.request, typical=sizes)) or self.at(sizes, plan.schedule)[0].cost
        except ScheduleError:
            return None


_OUTRANKED = math.log(2)  # the loss of a plan that is worse in another way than by a modelled time
_REFUSED = 100.0
# The loss that a further region must save. Samples of several sizes leave gaps, so there it is more, and per sample.
_LEAST_SAVING, _LEAST_SAVING_EACH = 0.03, 0.0016
_RANKINGS_PER_CLASS, _RUNNERS_UP = 2, 2
_FEW_SAMPLES = 32  # where each cost takes planning anew


class SizeClass(NamedTuple):
    schedule: Schedule
    typical: Sizes
    regions: tuple[Region, ...]  # none for the last class, which takes what is left


def classify(planner: Planner, samples: Sequence[Sizes], most: int, tolerance: float) -> list[SizeClass]:
    """Up to `most` classes. One is added while the worst sample costs over `tolerance` times its least.

    The last class is that of the last sample.
    """
    probes = _evenly(samples, most * _RANKINGS_PER_CLASS)
    rankings = [planner.at(sizes) for sizes in reversed(probes)]
    is_quick = rankings[0][0].cost_for(planner.request) is not None
    favourites = (x for ranking in rankings for x in ranking[: 1 + _RUNNERS_UP * (is_quick and len(samples) > 1)])
    plans, losses = list({plan.schedule: plan for plan in favourites}.values()), np.zeros((len(samples), 1))
    if len(plans) > 1:
        samples = samples if is_quick else _evenly(samples, _FEW_SAMPLES)
        losses = _losses(planner, plans, samples if is_quick else probes)
        chosen = _cover(losses, most, math.log(tolerance))
        plans, losses = [plans[i] for i in chosen], losses[:, chosen]
    if len(plans) == 1:
        return [SizeClass(plans[0].schedule, probes[len(probes) // 2], ())]
    losses = losses if is_quick else _losses(planner, plans, samples)

    # What the kernels count, such as rows and tiles, says more than any one size that it is made of.
    counted = (x for plan in plans for x in plan.counters)
    measures = [x for x in dict.fromkeys((*map(index, samples[0]), *counted)) if x.variables <= samples[0].keys()]
    values = np.array([[x.evaluate(sizes) for x in measures] for sizes in samples])
    varying = sum(len({sizes[name] for sizes in samples}) > 1 for name in planner.request.signature.free_sizes)
    least_saving = _LEAST_SAVING if varying == 1 else _LEAST_SAVING_EACH * max(len(samples), 64)
    leaves = _Splitter(measures, values, losses, least_saving).leaves(np.arange(len(samples)), ())
    classes = {}
    for leaf in sorted(leaves, key=lambda leaf: leaf.samples.max()):
        own = [x for x in leaves if x.choice == leaf.choice]
        served = sorted(i for x in own for i in x.samples)
        classes[served[-1]] = SizeClass(
            plans[leaf.choice].schedule, samples[served[len(served) // 2]], tuple(_bounded(x.region) for x in own)
        )
    *first, last = (classes[largest] for largest in sorted(classes))
    return [*first, last._replace(regions=())]


def _evenly(samples: Sequence[Sizes], count: int) -> list[Sizes]:
    """Half are spread evenly over the orders of magnitude, and half over the samples."""
    magnitudes = np.log([float(math.prod(sizes.values())) for sizes in samples])
    wanted = np.linspace(magnitudes[0], magnitudes[-1], count // 2 + 1)
    places = np.linspace(0, len(samples) - 1, count // 2 + 1).round()
    return [samples[i] for i in sorted({*map(int, places), *(int(np.abs(magnitudes - x).argmin()) for x in wanted)})]


def _losses(planner: Planner, plans: Sequence[Plan], samples: Sequence[Sizes]) -> np.ndarray:
    """A row for each sample, and a column for each plan."""
    is_a_time = all(plan.bound is not None for plan in plans)

    def row(sizes: Sizes) -> Iterator[float]:
        costs = [planner.cost(plan, sizes) for plan in plans]
        best = min(filter(None, costs), default=())
        for cost in costs:
            if cost is None or cost == best:
                yield _REFUSED * (cost is None)
            elif is_a_time:
                yield math.log(max(cost[-1] / best[-1], 1)) + _OUTRANKED * (cost[:-1] != best[:-1])
            else:
                yield _OUTRANKED

    return np.array([list(row(sizes)) for sizes in samples])


def _cover(losses: np.ndarray, most: int, tolerated: float) -> list[int]:
    """The fewest columns that keep every row's loss low. Large losses count for more."""

    def badness(columns: list[int]) -> float:
        return float(np.expm1(3 * losses[:, columns].min(1)) @ weights)

    weights = np.linspace(1, 2, len(losses))  # more time is lost in larger calls

    chosen, columns = list[int](), range(losses.shape[1])
    while len(chosen) < most and (not chosen or losses[:, chosen].min(1).max() > tolerated):
        chosen.append(min(columns, key=lambda x: badness([*chosen, x])))
        for place in range(len(chosen)):  # an earlier compromise may no longer be needed
            others = chosen[:place] + chosen[place + 1 :]
            chosen[place] = min(columns, key=lambda x: badness([*others, x]))
    return list(dict.fromkeys(chosen))


class _Leaf(NamedTuple):
    region: Region
    samples: np.ndarray
    choice: int
    loss: float


class _Splitter:
    """A decision tree: it halves the samples by one measure until they are alike, and keeps the cuts that pay."""

    def __init__(self, measures: Sequence[Index], values: np.ndarray, losses: np.ndarray, least_saving: float) -> None:
        self._measures, self._values, self._losses = measures, values, losses
        self._least_saving = least_saving
        self._likings = np.minimum(losses, 0.2)  # how much worse a bad schedule is does not tell samples apart

    def leaves(self, samples: np.ndarray, region: Region) -> list[_Leaf]:
        totals = self._losses[samples].sum(0)
        whole = _Leaf(region, samples, int(totals.argmin()), float(totals.min()))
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


def _bounded(region: Region) -> Region:
    return tuple(limit for limit in region if limit.least or limit.most is not None)


def _narrowed(region: Region, limit: Limit) -> Region:
    if not (same := [x for x in region if x.measure == limit.measure]):
        return (*region, limit)
    most = same[0].most if limit.most is None else limit.most
    return tuple(Limit(x.measure, max(x.least, limit.least), most) if x in same else x for x in region)


def _joined(low: _Leaf, high: _Leaf) -> _Leaf | None:
    """One leaf for two neighbours with the same schedule."""
    if low.choice != high.choice or len(low.region) != len(high.region):
        return None
    match [(x, y) for x, y in zip(low.region, high.region, strict=True) if x != y]:
        case [(x, y)] if x.measure == y.measure and x.most == y.least - 1:
            region = tuple(x._replace(most=y.most) if own == x else own for own in low.region)
            return _Leaf(region, np.concatenate([low.samples, high.samples]), low.choice, low.loss + high.loss)
    return None
