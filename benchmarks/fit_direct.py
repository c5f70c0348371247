"""Fit the cost model of the direct family to the timings that gpu.py took of other schedules.

    python benchmarks/gpu.py --only conv_cliffs conv_networks --seed 100 --schedules 8 --json timings.json
    python benchmarks/fit_direct.py timings.json ...

It needs no GPU, and prints the `[hopper]` table of pipelines/schedules/direct.toml. Report on another seed.
"""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
from fit_rows import HOPPER, errors, timings

from ck_mlir import mlir
from ck_mlir.pipelines.tiled.kernels.direct.cost import Model, model_of
from ck_mlir.pipelines.tiled.kernels.direct.plan import DirectPlan

CYCLES_PER_MICROSECOND = 1700
PULL = 0.0006  # toward the figures that are shipped


def badness(model: Model, rows: list) -> float:
    """For one problem: the misfit among its faster schedules, that of its scale, and what the near-favourites lose."""
    predicted, measured = np.log([(estimate(model).cycles / CYCLES_PER_MICROSECOND, time) for estimate, time in rows]).T
    residuals, weights = predicted - measured, np.exp(1.5 * (measured.min() - measured))
    offset = np.average(residuals, weights=weights)
    loss = np.average(measured - measured.min(), weights=np.exp(25 * (predicted.min() - predicted)))
    return float(np.average((residuals - offset) ** 2, weights=weights) + 0.15 * (offset**2 + loss))


def fit(shipped: Model, problems: list[list]) -> Model:
    start = np.array(list(vars(shipped).values()))

    def total(change: np.ndarray) -> float:
        return np.mean([badness(Model(*start * np.exp(change)), rows) for rows in problems]) + PULL * change @ change

    change = np.zeros(len(start))
    for step, axis in itertools.product((0.7, 0.5, 0.35, 0.35, 0.2, 0.2, 0.1, 0.1), np.eye(len(start))):
        change = min((change + x * axis for x in (0, step, -step)), key=total)
    return Model(*start * np.exp(change))


def main() -> None:
    with mlir.context():
        cases = [case for path in sys.argv[1:] for case in json.loads(Path(path).read_text())["cases"]]
        problems = [rows for case in cases if len(rows := list(timings(case, DirectPlan))) > 1]
        fitted = fit(model_of(HOPPER.family), problems)
        print(f"# The fitted model's choice takes {np.exp(errors(fitted, problems)[1]):.3f} times the winner's time.")
    print("[hopper]", *(f"{name} = {x:.3g}" for name, x in vars(fitted).items()), sep="\n")


if __name__ == "__main__":
    main()
