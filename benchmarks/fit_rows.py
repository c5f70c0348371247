"""Fit the cost model of the rows family to the timings that gpu.py took of other schedules.

    python benchmarks/gpu.py --only rows long_rows column_sums ... --seed 100 --schedules 20 --json timings.json
    python benchmarks/fit_rows.py timings.json ...

It needs no GPU, and prints the `[hopper]` table of pipelines/schedules/rows.toml. Report on another seed.
"""

import dataclasses
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

import ck_mlir as ck
from ck_mlir import mlir
from ck_mlir.pipelines.tiled.kernels.plan import Request
from ck_mlir.pipelines.tiled.kernels.rows.cost import Estimate, Model, model_of
from ck_mlir.pipelines.tiled.kernels.rows.plan import RowsPlan
from ck_mlir.pipelines.tiled.source import Source
from ck_mlir.targets import as_target

HOPPER = as_target("sm_90a")
PULL = 0.002  # toward the figures that are shipped, which settles those that the timings say little about

Timings = list[tuple[Callable[[Model], Estimate], float]]  # of one problem: each schedule's estimate and time


def timings(case: dict, family: type = RowsPlan) -> Iterator[tuple[Callable[[Model], Estimate], float]]:
    source = Source(case["linalg"], HOPPER)
    for name, time in case["microseconds"].items():
        with suppress(ck.ScheduleError):  # a peer's name is no schedule
            (plan,) = source.plans(Request(source.signature, HOPPER, ck.Schedule.parse(name)), {})
            if isinstance(plan, family):
                yield plan.estimate, time


def errors(model: Model, problems: list[Timings]) -> tuple[float, float]:
    """In logarithms: how badly the model follows the faster schedules, and how much its favourite loses."""
    misfits, losses = [], []
    for rows in problems:
        predicted, measured = np.log([(estimate(model).cycles, time) for estimate, time in rows]).T
        weights, residuals = np.exp(3 * (measured.min() - measured)), predicted - measured
        misfits.append(np.average((residuals - np.average(residuals, weights=weights)) ** 2, weights=weights))
        losses.append(measured[predicted.argmin()] - measured.min())
    return float(np.mean(misfits)), float(np.mean(losses))


def fit(shipped: Model, problems: list[Timings]) -> Model:
    def badness(model: Model) -> float:
        misfit, loss = errors(model, problems)
        return 5 * misfit + loss + PULL * sum(np.log(x / vars(shipped)[name]) ** 2 for name, x in vars(model).items())

    best = shipped
    for step in (2, 1.5, 1.25, 1.25, 1.1):
        for name in list(vars(shipped))[1:]:  # memory_rate sets the scale
            options = [dataclasses.replace(best, **{name: getattr(best, name) * x}) for x in (1, step, 1 / step)]
            best = min(options, key=badness)
    return best


def main() -> None:
    with mlir.context():
        cases = [case for path in sys.argv[1:] for case in json.loads(Path(path).read_text())["cases"]]
        problems = [rows for case in cases if len(rows := list(timings(case))) > 1]
        shipped = model_of(HOPPER.family)
        fitted = fit(shipped, problems)
        for name, model in (("shipped", shipped), ("fitted", fitted)):
            ratio = np.exp(errors(model, problems)[1])
            print(f"# The {name} model's choice takes {ratio:.3f} times the winner's time.")
    print("[hopper]", *(f"{name} = {x:.3g}" for name, x in vars(fitted).items()), sep="\n")


if __name__ == "__main__":
    main()
