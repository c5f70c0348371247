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
from ck_mlir.pipelines.program import Region
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.kernels.plan import Plan, Request
from ck_mlir.pipelines.tiled.sizes.samples import Sizes
from ck_mlir.pipelines.tiled.sizes.tree import DecisionTree
from ck_mlir.symbolic import index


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
# The loss that a further region must save: in all where one size varies, and for each sample where several do.
# Those samples leave gaps, so a small saving may be chance.
_LEAST_SAVING, _LEAST_SAVING_EACH = 0.03, 0.0016
_RANKINGS_PER_CLASS, _RUNNERS_UP = 2, 2
_FEW_SAMPLES = 32  # are compared where a family has no `cost_for`, and must plan anew for each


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
    leaves = DecisionTree(measures, values, losses, least_saving).leaves(np.arange(len(samples)), ())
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
    magnitudes = np.log([float(max(math.prod(sizes.values()), 1)) for sizes in samples])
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


def _bounded(region: Region) -> Region:
    return tuple(limit for limit in region if limit.least or limit.most is not None)
