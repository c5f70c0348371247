"""Time ck_mlir and its peers in turn on the same random data, on an NVIDIA or AMD GPU that torch can use.

    python benchmarks/gpu.py [--only GROUP ...] [--seed N] [--schedules N] [--cold] [--json FILE] [--plot FILE]

Times are kernel times from torch's profiler: the median over the calls of the sum of each call's kernels.
Every result is checked against torch in f32 first.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from attention_cases import attention_cases
from conv_cases import conv_cases
from gemm_cases import gemm_cases
from gpu_cases import cases
from problem import Case, Problem
from quantized_cases import few_rows_cases, quantized_cases
from rich.console import Console
from rich.table import Table
from row_cases import row_cases
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import ck_mlir as ck
from ck_mlir import dialects, pipelines
from ck_mlir.runtime import open_device
from ck_mlir.targets import as_target

CALLS, WORKERS = 15, 16
PAUSE = 100_000  # cycles of a kernel that keeps the calls apart in the profile


def kernel_times(calls: Sequence[Callable[[], Any]], rounds: int = CALLS) -> list[float]:
    """In microseconds. The calls take turns, so that all see the same clocks."""
    for call in list(calls) * min(rounds // 2, 2):
        call()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for call in list(calls) * rounds:
            torch.cuda._sleep(PAUSE)
            torch.cuda.synchronize()
            call()
            torch.cuda.synchronize()
    times: list[float] = []
    events = profiler.profiler.kineto_results.events()  # `profiler.events()` would take longer than the calls did
    for event in sorted((x for x in events if x.device_type() == DeviceType.CUDA), key=lambda x: x.start_ns()):
        if "spin_kernel" in event.name():
            times.append(0)
        else:
            times[-1] += event.duration_ns() / 1e3
    if len(times) != rounds * len(calls) or not all(times):
        raise RuntimeError("the profiler lost some kernels")
    return [statistics.median(times[i :: len(calls)]) for i in range(len(calls))]


def cold_times(calls: Sequence[Callable[[], Any]]) -> list[float]:
    """Before each call something else fills L2, as a model's other layers would."""
    filler = torch.ones(torch.cuda.get_device_properties().L2_cache_size, device="cuda")
    return kernel_times([x for call in calls for x in (filler.sum, call)])[1::2]


def check(kernel: Any, problem: Problem) -> None:
    outs, expected = (x if isinstance(x, tuple) else (x,) for x in (problem.out, problem.expected()))
    for out in outs:
        out.fill_(torch.nan if out.is_floating_point() else torch.iinfo(out.dtype).max)
    kernel(*problem.arguments, out=problem.out)
    for out, wanted in zip(outs, expected, strict=True):
        limit = problem.tolerance * wanted.float().square().mean().sqrt().item()
        rounding = torch.finfo(out.dtype).eps if out.is_floating_point() else 0
        torch.testing.assert_close(out.float(), wanted.float(), rtol=rounding, atol=limit)


def alternatives(op: Any, count: int) -> dict[str, str]:
    """Schedules to time beside the default: half are the model's next choices, and half are drawn from later ones."""
    ranked = pipelines.ranked(dialects.build(op), as_target(open_device("auto").target), ck.Schedule(), {})
    names = [str(x.schedule) for x in ranked[: 5 * count]]
    later = names[count // 2 :]
    return {x: x for x in names[: count // 2] + random.Random(0).sample(later, min(count // 2, len(later)))}


def build(case: Case, folder: Path, schedules: int) -> dict[str, Path]:
    """Compile, check and save a case's kernels. This runs in a worker, before anything is timed."""
    torch.backends.cudnn.allow_tf32 = False
    problem, saved = case.problem(), {}
    others = alternatives(problem.op, schedules) if schedules else problem.schedules
    for number, (name, schedule) in enumerate({"ck_mlir": None, **others}.items()):
        kernel = problem.default() if problem.default and not schedule else ck.compile(problem.op, schedule=schedule)
        saved[name] = folder / str(number)
        check(kernel, problem)
        kernel.save(saved[name])
    for peer in problem.peers.values():  # what they compile stays in their caches
        peer()
    del problem
    torch.cuda.empty_cache()  # the other workers need the memory
    return saved


def measure(case: Case, saved: dict[str, Path], cold: bool = False) -> dict[str, Any]:
    problem, kernels = case.problem(), {name: ck.load(folder) for name, folder in saved.items()}
    ours = {name: lambda kernel=kernel: kernel(*problem.arguments, out=problem.out) for name, kernel in kernels.items()}
    calls = {**ours, **problem.peers, **(problem.others or {})}
    times = dict(zip(calls, (cold_times if cold else kernel_times)(list(calls.values())), strict=True))
    peer = min(problem.peers, key=times.__getitem__)
    print(f"{case.group} {case.name}: {times[peer] / times['ck_mlir']:.3f}", file=sys.stderr)
    return {
        "group": case.group,
        "case": case.name,
        "schedule": str(kernels["ck_mlir"].schedule),
        "linalg": kernels["ck_mlir"].mlir,
        "cold": cold,
        "microseconds": times,
        "tflops": problem.flop / times["ck_mlir"] / 1e6,
        "peer": peer,
        "speed": times[peer] / times["ck_mlir"],
    }


def report(rows: Sequence[dict[str, Any]], groups: dict[str, list[float]]) -> None:
    table = Table("Group", "Case", "us", "TFLOP/s", "Peer", "us", "Speed", "Others, us", box=None)
    for row in rows:
        times = dict(row["microseconds"])
        ours, peer = times.pop("ck_mlir"), times.pop(row["peer"])
        others = ", ".join(f"{name} {time:.1f}" for name, time in times.items())
        figures = (
            f"{ours:.1f}",
            f"{row['tflops']:.0f}" if row["tflops"] else "",
            row["peer"],
            f"{peer:.1f}",
            f"{row['speed']:.2f}",
        )
        table.add_row(row["group"], row["case"], *figures, others)
    summary = Table("Group", "Cases", "Geomean speed", "Least", "Most", title=torch.cuda.get_device_name(), box=None)
    for group, speeds in groups.items():
        summary.add_row(group, str(len(speeds)), *(f"{f(speeds):.3f}" for f in (statistics.geometric_mean, min, max)))
    Console(width=180).print(table, summary)


def all_cases(seed: int) -> list[Case]:
    drawn = (gemm_cases, conv_cases, row_cases, attention_cases, few_rows_cases)
    return [*cases(), *(case for draw in drawn for case in draw(seed)), *quantized_cases()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(dict.fromkeys(x.group for x in all_cases(0))))
    parser.add_argument("--seed", type=int, default=0, help="for the sizes that are drawn")
    parser.add_argument("--schedules", type=int, default=0, help="how many other schedules to time too")
    parser.add_argument("--cold", action="store_true", help="empty L2 before each call")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    chosen = [case for case in all_cases(arguments.seed) if case.group in (arguments.only or [case.group])]
    with tempfile.TemporaryDirectory() as scratch:
        # The workers are forked, so this process must not have touched the GPU yet.
        with ProcessPoolExecutor(min(os.cpu_count() or 1, WORKERS), multiprocessing.get_context("fork")) as workers:
            folders = (Path(scratch, str(i)) for i in range(len(chosen)))
            saved = list(workers.map(build, chosen, folders, [arguments.schedules] * len(chosen)))
        torch.backends.cudnn.benchmark = True
        rows = [measure(case, kernels, arguments.cold) for case, kernels in zip(chosen, saved, strict=True)]
    groups = {row["group"]: [x["speed"] for x in rows if x["group"] == row["group"]] for row in rows}
    report(rows, groups)
    if arguments.json:
        arguments.json.write_text(json.dumps({"gpu": torch.cuda.get_device_name(), "cases": rows}, indent=1))
    if arguments.plot:
        from plot import plot  # only this needs matplotlib

        plot([row | {"gpu": torch.cuda.get_device_name()} for row in rows], arguments.plot)
    return 0


if __name__ == "__main__":
    sys.exit(main())
