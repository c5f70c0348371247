"""The line in which each of CK's examples gives its results. Scripts read these by position."""

from __future__ import annotations

from collections.abc import Callable

from ck_mlir.cli.parsing.positionals import Values
from ck_mlir.cli.problems.problem import Problem
from ck_mlir.cli.running.harness import KernelRun
from ck_mlir.cli.running.report import performance, rates

Line = Callable[[Values, Problem, KernelRun], str]


def perf(values: Values, problem: Problem, trial: KernelRun) -> str:
    return f"Perf: {performance(problem, trial)}"


def bandwidth(values: Values, problem: Problem, trial: KernelRun) -> str:
    taken, _, gbps = rates(problem, trial)
    return f"Perf: {taken:g} ms, {gbps:g} GB/s"


def fmha_forward(values: Values, problem: Problem, trial: KernelRun) -> str:
    keys = f"{values['keys'][0]}" + "".join(f"({room})" for room in values["room"][:1])
    settings = {"scale_s": f"{values['scale']:g}", "bias": values["bias"], "p_drop": 0, "lse": values["lse"]}
    settings |= {"squant": 0, "mask": values["mask"], "v": values["vlayout"]}
    unless = {"num_splits": (0, 1), "page_block_size": (0,), "cache_batch_idx": (0,)}
    settings |= {name: values[name] for name, usual in unless.items() if values[name] not in usual}
    return _fmha(values, f"{values['queries'][0]}/{keys}", settings, problem, trial)


def fmha_backward(values: Values, problem: Problem, trial: KernelRun) -> str:
    settings = {"scale": f"{values['scale']:g}", "bias": values["bias"], "dbias": 0, "p_drop": 0, "s_randval": 0}
    settings |= {"deterministic": values["deterministic"], "mask": values["mask"]}
    queries, keys = (sum(values[name]) // values["b"] for name in ("queries", "keys"))
    return _fmha(values, f"{queries}/{keys}", settings, problem, trial)


def _fmha(values: Values, lengths: str, settings: Values, problem: Problem, trial: KernelRun) -> str:
    layouts = "-".join(dict.fromkeys("bhsd" if values[name] else "bshd" for name in ("iperm", "operm")))
    sizes = {"b": values["b"], "h": "{h}/{h_k}".format(**values), "s": lengths, "d": "{d}/{d_v}".format(**values)}
    measured = "{:.3f} ms, {:.2f} TFlops, {:.2f} GB/s".format(*rates(problem, trial))
    return _tile(f"{values['prec']}|{values['mode']}|{layouts}", sizes | settings, measured, values, trial)


def layer_norm(values: Values, problem: Problem, trial: KernelRun) -> str:
    taken, _, gbps = rates(problem, trial)
    sizes = {"m": values["m"], "n": values["n"], "stride": problem.tensors[0].strides[0]}
    return _tile(values["prec"], sizes, f"{taken * 1e3:g} us, {gbps:g} GB/s", values, trial)


def _tile(kind: str, settings: Values, measured: str, values: Values, trial: KernelRun) -> str:
    parts = [*(f"{name}:{value}" for name, value in settings.items()), *[str(trial.kernel.schedule)] * values["kname"]]
    verdict = ["valid:n"] if trial.mismatch else ["valid:y"] if trial.verification else []
    return f"[{kind}] {', '.join([*parts, measured, *verdict])}"
