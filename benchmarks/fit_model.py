"""Fit the cost model behind the default schedules to what time_schedules.py measured. This needs no GPU.

    python benchmarks/fit_model.py FILE

It prints the `[model]` table for the chip's file in pipelines/schedules, and the tiles most worth naming there.
"""

import argparse
import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from gemm_sizes import Size

import ck_mlir as ck
from ck_mlir import dialects, mlir
from ck_mlir.pipelines.tiled.kernels.contraction.model import model_of
from ck_mlir.pipelines.tiled.kernels.contraction.plan import ContractionPlan
from ck_mlir.pipelines.tiled.source import Source
from ck_mlir.targets import Target, as_target

OP = ck.Gemm.like(np.empty((8, 8), np.float16), np.empty((8, 8), np.float16).T, dynamic="mnk")
PULL = 0.002  # toward the figures that a fit starts from, which settles those that the timings say little about
TILES = 32  # to list

AnyModel = TypeVar("AnyModel")


def demands(target: Target, schedule: ck.Schedule, drawn: Sequence[Size]) -> Any:
    """One whose fields are arrays, with an entry for each size."""
    with mlir.context():
        source = Source(dialects.build(OP), target)
        plan = source.plans(source.request(schedule, {}), source.multiples(is_aligned=True))[0]
        assert isinstance(plan, ContractionPlan)
        typical = ({"m": m, "n": n, "k": k, "a_stride0": k, "b_stride1": k, "out_stride0": n} for m, n, k, _ in drawn)
        found = [plan.demands_for(source.request(schedule, sizes))[0] for sizes in typical]
    return type(found[0])(*np.array(found, float).T)


def with_fixed_maps(demand: Any) -> Any:
    """The timed kernels build their tensor maps, which one with fixed sizes is spared."""
    return (
        demand._replace(builds_maps=0, has_fixed_maps=demand.builds_maps) if hasattr(demand, "builds_maps") else demand
    )


class Timings:
    """A row for each schedule and a column for each size. What was not timed takes forever."""

    def __init__(self, lines: Sequence[dict[str, Any]]) -> None:
        self.target = as_target(lines[0]["target"])
        self.schedules = list(map(ck.Schedule.parse, dict.fromkeys(x for line in lines for x in line["microseconds"])))
        self.times = np.array([[x["microseconds"].get(str(y), np.inf) for x in lines] for y in self.schedules])
        self._timed, drawn = np.isfinite(self.times), [Size(*line["size"]) for line in lines]
        found = [
            demands(self.target, schedule, [size for size, is_timed in zip(drawn, timed, strict=True) if is_timed])
            for schedule, timed in zip(self.schedules, self._timed, strict=True)
        ]
        self._demands = type(found[0])(*map(np.concatenate, zip(*found, strict=True)))
        self._weights = (self.times.min(axis=0) / self.times) ** 3

    def cycles(self, model: Any) -> np.ndarray:
        cycles = np.full(self.times.shape, np.inf)
        cycles[self._timed] = model.cycles(self._demands)
        return cycles

    def misfit(self, model: Any) -> float:
        """In logarithms: how badly the model tells a size's faster schedules apart, and a little of the rest."""
        errors = np.log(np.where(self._timed, self.cycles(model), 1) / np.where(self._timed, self.times, 1))
        errors -= np.average(errors, weights=self._weights)
        errors -= 0.75 * np.average(errors, axis=0, weights=self._weights)
        return float(np.average(np.hypot(errors, 0.06), weights=self._weights))

    def loss(self, cycles: np.ndarray) -> float:
        """The time of the schedule with the fewest cycles over the fastest one's, as a geomean. With none it is 2."""
        chosen = np.take_along_axis(self.times, cycles.argmin(axis=0)[None], axis=0)[0]
        ratios = np.where(np.isfinite(cycles.min(axis=0)), chosen / self.times.min(axis=0), 2)
        return float(np.exp(np.log(ratios).mean()))

    def best_tiles(self, model: Any) -> Iterator[tuple[float, ck.Schedule]]:
        """Each is the one that lowers the loss most, given those before it."""
        tiles, cycles = [dataclasses.replace(x, split_k=None, add_up=None) for x in self.schedules], self.cycles(model)
        chosen: list[ck.Schedule] = []

        def loss_with(tile: ck.Schedule) -> float:
            return self.loss(np.where(np.array([x in (*chosen, tile) for x in tiles])[:, None], cycles, np.inf))

        while len(chosen) < min(TILES, len(set(tiles))):
            chosen.append(min((x for x in dict.fromkeys(tiles) if x not in chosen), key=loss_with))
            yield loss_with(chosen[-1]), chosen[-1]


def figures(model: AnyModel) -> dict[str, float]:
    """Those that its file gives."""
    return {x.name: vars(model)[x.name] for x in dataclasses.fields(model)[1:] if vars(model)[x.name] != x.default}


def fit(start: AnyModel, misfit: Callable[[AnyModel], float], sweeps: int = 2, fixed: Sequence[str] = ()) -> AnyModel:
    """Changes one figure at a time, by ever smaller factors."""

    def badness(model: AnyModel) -> float:
        return misfit(model) + PULL * sum(math.log(vars(model)[name] / x) ** 2 for name, x in figures(start).items())

    best = start
    for step in np.repeat((1.5, 1.25, 1.1, 1.05), sweeps):
        for name in (x for x in figures(start) if x not in fixed):
            options = [dataclasses.replace(best, **{name: vars(best)[name] * x}) for x in (1, step, 1 / step)]
            best = min(options, key=badness)
    return dataclasses.replace(best, **{name: float(f"{x:.3g}") for name, x in figures(best).items()})


def table(model: AnyModel) -> str:
    return "\n".join(["[model]", *(f"{name} = {x:g}" for name, x in figures(model).items())])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    timings = Timings(list(map(json.loads, parser.parse_args().file.read_text().splitlines())))
    shipped = model_of(timings.target)
    fitted = fit(shipped, lambda model: 20 * timings.misfit(model))
    for name, model in (("shipped", shipped), ("fitted", fitted)):
        print(f"# The {name} model's choice takes {timings.loss(timings.cycles(model)):.3f} times the winner's time.")
    print(table(fitted))
    for loss, tile in timings.best_tiles(fitted):
        print(f"# {loss:.3f} with {tile}")


if __name__ == "__main__":
    main()
