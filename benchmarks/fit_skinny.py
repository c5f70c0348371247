"""Fit the cost model of the main loop for few rows to the timings that gpu.py took of other schedules.

    python benchmarks/gpu.py --only few_rows few_rows_int4 --seed 100 --schedules 12 --json warm.json
    python benchmarks/gpu.py --only few_rows few_rows_int4 --seed 100 --schedules 12 --json cold.json --cold
    python benchmarks/fit_skinny.py warm.json cold.json

It needs no GPU, and prints the `[model]` table of pipelines/schedules/skinny.toml. Report on another seed.
"""

import dataclasses
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from fit_model import fit, table

import ck_mlir as ck
from ck_mlir import mlir
from ck_mlir.pipelines.tiled.kernels.contraction.skinny.model import SkinnyDemand, SkinnyModel, skinny_model
from ck_mlir.pipelines.tiled.kernels.plan import Request
from ck_mlir.pipelines.tiled.source import Source
from ck_mlir.targets import as_target

HOPPER = as_target("sm_90a")
CYCLES_PER_MICROSECOND = 1980  # as in Hopper's other model, with which this one competes


def timings(case: dict) -> Iterator[tuple[float, ...]]:
    """For each skinny schedule, the cycles that it took and then its demand."""
    target = dataclasses.replace(HOPPER, l2_bytes=1) if case["cold"] else HOPPER
    source = Source(case["linalg"], target)
    for name, time in case["microseconds"].items():
        if "copy=none" in name:
            (plan,) = source.plans(Request(source.signature, target, ck.Schedule.parse(name)), {})
            yield time * CYCLES_PER_MICROSECOND, *plan.demands[0]


class Timings:
    def __init__(self, problems: list[list[tuple[float, ...]]]) -> None:
        cycles, *fields = np.concatenate(problems).T
        self._measured, self._demands = np.log(cycles), SkinnyDemand(*fields)
        self._starts, self._counts = np.cumsum([0, *map(len, problems[:-1])]), list(map(len, problems))
        self._losses = self._measured - self._by_problem(np.minimum, self._measured)

    def _by_problem(self, combine: np.ufunc, values: np.ndarray) -> np.ndarray:
        return combine.reduceat(values, self._starts).repeat(self._counts)

    def misfit(self, model: SkinnyModel) -> float:
        """In logarithms, among each problem's faster schedules."""
        errors = np.log(model.cycles(self._demands)) - self._measured
        return float(np.average(np.hypot(errors, 0.03), weights=np.exp(-3 * self._losses)))

    def loss(self, model: SkinnyModel) -> float:
        """In logarithms: what the model's favourite loses, and a little of what those near it do."""
        predicted = np.log(model.cycles(self._demands))
        shares = np.exp(60 * (self._by_problem(np.minimum, predicted) - predicted))
        return float(np.average(self._losses, weights=shares / self._by_problem(np.add, shares)))


def main() -> None:
    with mlir.context():
        cases = [case for path in sys.argv[1:] for case in json.loads(Path(path).read_text())["cases"]]
        timed = Timings([rows for case in cases if (rows := list(timings(case)))])
    fitted = fit(skinny_model(), lambda model: 20 * (timed.misfit(model) + timed.loss(model)), sweeps=6)
    for name, model in (("shipped", skinny_model()), ("fitted", fitted)):
        print(f"# The {name} model is off by {timed.misfit(model):.1%}, and its choice loses {timed.loss(model):.1%}.")
    print(table(fitted))


if __name__ == "__main__":
    main()
