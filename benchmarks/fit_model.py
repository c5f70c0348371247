"""Fit the cost model behind the default schedules to what `ck.tune` measures on this GPU.

    python benchmarks/fit_model.py

It prints the `[model]` table for this chip's file in pipelines/schedules. The sizes here are none of those
that gpu.py reports on.
"""

import dataclasses
import math
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import ck_mlir as ck
from ck_mlir import dialects, mlir
from ck_mlir.pipelines.tiled.kernels.contraction.model import Demand, Model, model_of
from ck_mlir.pipelines.tiled.kernels.plan import Request
from ck_mlir.pipelines.tiled.lowering import Source
from ck_mlir.runtime import open_device
from ck_mlir.targets import Target, as_target
from ck_mlir.tuning.results import Tuning

SIZES = (
    (4, 6144, 4096),
    (48, 3072, 8192),
    (160, 5120, 2560),
    (320, 1536, 6144),
    (384, 256, 16384),
    (640, 640, 12288),
    (768, 4608, 4608),
    (1152, 1280, 4096),
    (1536, 2304, 2048),
    (2560, 3584, 1536),
    (2816, 2816, 2816),
    (12288, 512, 1024),
)
CANDIDATES = 12
PULL = 0.002  # toward the figures that a fit starts from, which settles those that the timings say little about

Timings = Sequence[tuple[ck.Schedule, Demand, float]]


def timings(tuning: Tuning, op: ck.Gemm, target: Target) -> Timings:
    timed = [trial for trial in tuning.trials if trial.milliseconds]
    with mlir.context():
        source = Source(dialects.build(op), target)
        demands = [source.plans(Request(source.signature, target, x.schedule), {})[0].demands[0] for x in timed]
    return [(trial.schedule, demand, trial.milliseconds) for trial, demand in zip(timed, demands, strict=True)]


def errors(model: Model, problems: Sequence[Timings]) -> tuple[float, float]:
    """In logarithms: how badly the model follows the faster schedules, and how much its favourite loses."""
    misfits, losses = [], []
    for rows in problems:
        predicted = np.log([model.cycles(demand) for _, demand, _ in rows])
        measured = np.log([time for *_, time in rows])
        weights, residuals = np.exp(2 * (measured.min() - measured)), predicted - measured
        misfits.append(np.average((residuals - np.average(residuals, weights=weights)) ** 2, weights=weights))
        losses.append(measured[predicted.argmin()] - measured.min())
    return float(np.mean(misfits)), float(np.mean(losses))


def figures(model: Model) -> dict[str, float]:
    """Those that its file gives."""
    return {x.name: vars(model)[x.name] for x in dataclasses.fields(model)[1:] if vars(model)[x.name] != x.default}


def fit(start: Model, misfit: Callable[[Model], float], sweeps: int = 2, fixed: Sequence[str] = ()) -> Model:
    """Changes one figure at a time, by ever smaller factors."""

    def badness(model: Model) -> float:
        return misfit(model) + PULL * sum(math.log(vars(model)[name] / x) ** 2 for name, x in figures(start).items())

    best = start
    for step in np.repeat((1.5, 1.25, 1.1, 1.05), sweeps):
        for name in (x for x in figures(start) if x not in fixed):
            options = [dataclasses.replace(best, **{name: vars(best)[name] * x}) for x in (1, step, 1 / step)]
            best = min(options, key=badness)
    return dataclasses.replace(best, **{name: float(f"{x:.3g}") for name, x in figures(best).items()})


def table(model: Model) -> str:
    return "\n".join(["[model]", *(f"{name} = {x:g}" for name, x in figures(model).items())])


def main() -> None:
    target, problems = as_target(open_device("auto").target), []
    workers = ProcessPoolExecutor(min(os.cpu_count() or 1, CANDIDATES), multiprocessing.get_context("spawn"))
    with workers:
        for m, n, k in SIZES:
            op = ck.Gemm.like(np.empty((m, k), np.float16), np.empty((n, k), np.float16).T)
            tuning = ck.tune(op, candidates=CANDIDATES, executor=workers)
            print(f"# {m}x{n}x{k}: {tuning.schedule}, {1e3 * tuning.trials[0].milliseconds:.1f} us", flush=True)
            problems.append(timings(tuning, op, target))
    shipped = model_of(target)
    fitted = fit(shipped, lambda model: np.dot((10, 1), errors(model, problems)))
    for name, model in (("shipped", shipped), ("fitted", fitted)):
        print(f"# The {name} model's choice takes {np.exp(errors(model, problems)[1]):.3f} times the winner's time.")
    print(table(fitted))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["CK_MLIR_CACHE_DIR"]:  # leaves the user's winners alone
        main()
