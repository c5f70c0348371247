"""Fit the cost model behind the default schedules to what `ck.tune` measures on this GPU.

    python benchmarks/fit_model.py

It prints the `[model]` table for this chip's file in pipelines/schedules. The sizes here are none of those
that gpu.py reports on.
"""

import dataclasses
import multiprocessing
import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import ck_mlir as ck
from ck_mlir import dialects, mlir
from ck_mlir.pipelines.tiled.kernels.contraction.cost import Cost, Model, model_of
from ck_mlir.pipelines.tiled.kernels.plan import Request
from ck_mlir.pipelines.tiled.lowering import Source
from ck_mlir.runtime import open_device
from ck_mlir.targets import Target, as_target
from ck_mlir.tuning import Tuning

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
PULL = 0.002  # toward the figures that are shipped, which settles those that the timings say little about

Timings = Sequence[tuple[ck.Schedule, Cost, float]]


def timings(tuning: Tuning, op: ck.Gemm, target: Target) -> Timings:
    timed = [trial for trial in tuning.trials if trial.milliseconds]
    with mlir.context():
        source = Source(dialects.build(op), target)
        costs = [source.plans(Request(source.signature, target, x.schedule), {})[0].costs[0] for x in timed]
    return [(trial.schedule, cost, trial.milliseconds) for trial, cost in zip(timed, costs, strict=True)]


def errors(model: Model, problems: Sequence[Timings]) -> tuple[float, float]:
    """In logarithms: how badly the model follows the faster schedules, and how much its favourite loses."""
    misfits, losses = [], []
    for rows in problems:
        for _, cost, _ in rows:
            cost.model = model
        predicted = np.log([cost(schedule) + model.launch_latency for schedule, cost, _ in rows])
        measured = np.log([time for *_, time in rows])
        weights, residuals = np.exp(2 * (measured.min() - measured)), predicted - measured
        misfits.append(np.average((residuals - np.average(residuals, weights=weights)) ** 2, weights=weights))
        losses.append(measured[predicted.argmin()] - measured.min())
    return float(np.mean(misfits)), float(np.mean(losses))


def fit(shipped: Model, problems: Sequence[Timings]) -> Model:
    names = [field.name for field in dataclasses.fields(shipped) if field.name != "schedules"]

    def badness(model: Model) -> float:
        misfit, loss = errors(model, problems)
        return 10 * misfit + loss + PULL * sum(np.log(getattr(model, x) / getattr(shipped, x)) ** 2 for x in names)

    best = shipped
    for step in (1.5, 1.5, 1.25, 1.25, 1.1, 1.1, 1.05):
        for name in names:
            options = [dataclasses.replace(best, **{name: getattr(best, name) * x}) for x in (1, step, 1 / step)]
            best = min(options, key=badness)
    return best


def main() -> None:
    target, problems = as_target(open_device("auto").target), []
    workers = ProcessPoolExecutor(min(os.cpu_count() or 1, CANDIDATES), multiprocessing.get_context("spawn"))
    with workers:
        for m, n, k in SIZES:
            op = ck.Gemm.like(np.empty((m, k), np.float16), np.empty((n, k), np.float16).T)
            tuning = ck.tune(op, candidates=CANDIDATES, executor=workers)
            print(f"# {m}x{n}x{k}: {tuning.schedule}, {1e3 * tuning.trials[0].milliseconds:.1f} us", flush=True)
            problems.append(timings(tuning, op, target))
    shipped = model_of(target.family)
    fitted = fit(shipped, problems)
    for name, model in (("shipped", shipped), ("fitted", fitted)):
        print(f"# The {name} model's choice takes {np.exp(errors(model, problems)[1]):.3f} times the winner's time.")
    print(
        "[model]", *(f"{name} = {round(x, 2):g}" for name, x in vars(fitted).items() if name != "schedules"), sep="\n"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["CK_MLIR_CACHE_DIR"]:  # leaves the user's winners alone
        main()
