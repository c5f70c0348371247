"""ckProfiler's Perf and Best Perf lines. Its log parser reads them by position, so every word has its place."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import ck_mlir as ck
from ck_mlir.cli.parsing.positionals import Values
from ck_mlir.cli.problems.problem import Problem, braced
from ck_mlir.cli.running.harness import KernelRun
from ck_mlir.cli.running.report import performance, rates


@dataclass(frozen=True)
class Suffixes:
    """How an operation prints its division of K. Each is a template of {pieces}, {grid} and {select}."""

    perf: str = ""
    best: str = ""
    argument: str = ""  # if any, they are printed only where the command line has it

    def given(self, values: Values) -> Suffixes:
        return Suffixes() if self.argument and self.argument not in values else self


K_BATCH = Suffixes(", KBatch {pieces}", " KBatch = {pieces}")
GROUPED_K_BATCH = Suffixes(", KBatch {pieces}", ", KBatch = {pieces}")
SPLIT_K = Suffixes(", SplitK {pieces}", ", SplitK {pieces}", "SplitK")
STREAM_K = Suffixes(
    ", Grid_size {grid}, streamk selection strategy{select}",
    " Grid_size = {grid} Stream-K selection strategy = {select}",
)

Line = Callable[[Values, Problem, KernelRun, str], str]  # the last argument is a filled-in suffix


def suffix(template: str, schedule: ck.Schedule) -> str:
    stream = schedule.stream_k or ck.StreamK(select=0)
    return template.format(pieces=schedule.split_k or 1, grid=stream.grid or -1, select=stream.select)


def perf(values: Values, problem: Problem, trial: KernelRun, ending: str) -> str:
    return f"Perf: {performance(problem, trial, width=10)}, {trial.kernel.schedule}{ending}"


def narrow_perf(values: Values, problem: Problem, trial: KernelRun, ending: str) -> str:
    return f"Perf: {performance(problem, trial)}, {trial.kernel.schedule}{ending}"


def grouped_perf(values: Values, problem: Problem, trial: KernelRun, ending: str) -> str:
    verdict = "FAILED" if trial.mismatch else trial.verification and "SUCCEED"
    checked = f"Instance: {trial.kernel.schedule} verification {verdict}\n" if verdict else ""
    return checked + perf(values, problem, trial, ending)


def long_best(values: Values, problem: Problem, trial: KernelRun, ending: str) -> str:
    layout, (m, n, k) = values["layout"], (values[size] for size in "MNK")
    majors = [" RowMajor" if by_rows else " ColumnMajor" for by_rows in (layout.a_rows, layout.b_rows)]
    packed = {"StrideA": k if layout.a_rows else m, "StrideB": n if layout.b_rows else k, "StrideC": n, "StrideE": n}
    settings = {
        "datatype": {"f8": "fp8"}.get(values["dtype"].out, values["dtype"].out),
        "ALayout": majors[0],
        "BLayout": majors[1],
        **{size: values[size] for size in "MNK"},
        **{name: stride if values[name] < 0 else values[name] for name, stride in packed.items() if name in values},
    }
    return _best_for(settings, problem, trial, ending)


def contraction_best(values: Values, problem: Problem, trial: KernelRun, ending: str) -> str:
    a, b, *_, e = problem.tensors
    lists = {size: values[size] for size in "MNK"} | {
        "StridesA": a.strides,
        "StridesB": b.strides,
        "StridesE": e.strides,
    }
    settings = {"datatype": values["dtype"].out} | {name: braced(x) for name, x in lists.items()}
    return _best_for(settings, problem, trial, ending)


def _best_for(settings: Values, problem: Problem, trial: KernelRun, ending: str) -> str:
    listed = " ".join(f"{name} = {value}" for name, value in settings.items())
    return f"Best Perf for {listed}{ending} : {performance(problem, trial)}, {trial.kernel.schedule}"


def short_best(values: Values, problem: Problem, trial: KernelRun, ending: str) -> str:
    return f"Best Perf: {performance(problem, trial)}, {trial.kernel.schedule}{ending}"


def conv_best(values: Values, problem: Problem, trial: KernelRun, ending: str) -> str:
    taken, tflops, gbps = rates(problem, trial)
    return (
        f"Best configuration parameters:\nname: {trial.kernel.schedule}\n"
        f"avg_time: {taken:g}\ntflops: {tflops:g}\nGB/s: {gbps:g}{ending}"
    )


def tile_best(values: Values, problem: Problem, trial: KernelRun, ending: str) -> str:
    """That of a gradient, which has an ending, is indented."""
    parts = (
        "Best configuration parameters:",
        f"name: {trial.kernel.schedule}",
        f"avg_time: {rates(problem, trial)[0]:g}",
    )
    return ("\n\t" if ending else "\n").join(parts) + ending


def rearrange_best(values: Values, problem: Problem, trial: KernelRun, ending: str) -> str:
    return f"{tile_best(values, problem, trial, ending)}\nGB/s: {rates(problem, trial)[2]:g}"


def _bandwidth(problem: Problem, trial: KernelRun, width: int = 0) -> str:
    taken, _, gbps = rates(problem, trial)
    return f"{taken:{width}g} ms, {gbps:g} GB/s"


def _listed(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))


def bandwidth(values: Values, problem: Problem, trial: KernelRun, ending: str) -> str:
    return f"Perf: {_bandwidth(problem, trial, width=10)}, {trial.kernel.schedule}"


def bandwidth_and_pass(values: Values, problem: Problem, trial: KernelRun, ending: str) -> str:
    return bandwidth(values, problem, trial, ending) + "\npass" * bool(trial.verification)


def narrow_bandwidth(values: Values, problem: Problem, trial: KernelRun, ending: str) -> str:
    return f"Perf: {_bandwidth(problem, trial)}, {trial.kernel.schedule}"


def bandwidth_best(values: Values, problem: Problem, trial: KernelRun, ending: str, gap: str = " ") -> str:
    return f"best perf = {_bandwidth(problem, trial)},{gap}{trial.kernel.schedule}"


def reduce_best(values: Values, problem: Problem, trial: KernelRun, ending: str) -> str:
    return f"Best Perf: {_bandwidth(problem, trial)}"


def gemm_norm_best(values: Values, problem: Problem, trial: KernelRun, ending: str) -> str:
    return f"{reduce_best(values, problem, trial, ending)}, {trial.kernel.schedule}"


def permute_best(values: Values, problem: Problem, trial: KernelRun, ending: str) -> str:
    return f"Best perf = {_bandwidth(problem, trial)}, {trial.kernel.schedule}"


def softmax_best(values: Values, problem: Problem, trial: KernelRun, ending: str) -> str:
    x, dtype = problem.tensors[0], values["dtype"].out
    return (
        f"Best Perf for datatype = {dtype}_{dtype}, length = {_listed(x.lengths)}, stride = {_listed(x.strides)}, "
        f"reduce dims {_listed(values['reduce'])}, alpha = {values['alpha']:g}, beta = {values['beta']:g}, "
        f"{_bandwidth(problem, trial)}, {trial.kernel.schedule}"
    )


@dataclass(frozen=True)
class BestAfterSizes:
    """A line that describes the first tensor, and then the best."""

    axes: Callable[[int], Iterable[int]] | None = None  # the reduced ones, from the rank
    has_strides: bool = False
    gap: str = " "  # before the instance's name

    def __call__(self, values: Values, problem: Problem, trial: KernelRun, ending: str) -> str:
        x = problem.tensors[0]
        parts = [f"length = {_listed(x.lengths)}", *[f"stride = {_listed(x.strides)}"] * self.has_strides]
        parts += [f"reduce dims {_listed(self.axes(len(x.lengths)))}"] if self.axes else []
        return f"{', '.join(parts)}\n{bandwidth_best(values, problem, trial, ending, self.gap)}"
