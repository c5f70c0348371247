"""Whole models under torch.compile, with our back end and with Inductor, on a GPU.

    python benchmarks/models.py [--only WORD ...] [--seed N] [--json FILE]

It needs transformers and torchvision. Each case has a process and empty caches. All compile at once, first with our
back end, which so pays for torch's own warming up. Then each in turn is checked against torch eager in f32, and timed.
"""

import argparse
import copy
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from gpu import kernel_times
from model_cases import ModelCase, Step, model_cases
from rich.console import Console
from rich.table import Table

import ck_mlir.torch

BACKENDS, REPLAYS, ROUNDS = ("ck_mlir", "inductor"), 10, 9
_forking = multiprocessing.get_context("fork")


def make_step(case: ModelCase, model: torch.nn.Module, call: Callable[..., Any]) -> Step:
    torch.manual_seed(1)
    return case.step(model, call)


def peak_bytes(step: Step) -> int:
    """Beyond the weights and inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def replay_times(steps: Sequence[Step]) -> list[float]:
    """Wall time in microseconds, with each step captured in a graph."""
    graphs, times = [torch.cuda.CUDAGraph() for _ in steps], []
    for graph, step in zip(graphs, steps, strict=True):
        with torch.cuda.graph(graph):
            step()
    for graph in graphs * ROUNDS:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(REPLAYS):
            graph.replay()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / REPLAYS * 1e6)
    return [statistics.median(times[i :: len(steps)]) for i in range(len(steps))]


def measure(case: ModelCase, phase: Any, turn: Any) -> dict[str, Any]:
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    with torch.device("cuda"):
        model = case.build().bfloat16()
    steps, results, seconds = [], [], []
    for backend in BACKENDS:
        steps.append(make_step(case, model, torch.compile(model, backend=backend, dynamic=False)))
        phase.wait()
        start = time.perf_counter()
        results.append(steps[-1]().float())
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    phase.wait()
    with turn:
        wide = copy.deepcopy(model).float()
        exact = make_step(case, wide, wide)()
        errors = [((x - exact).norm() / exact.norm()).item() for x in results]
        assert errors[0] <= 1.5 * errors[1], (
            f"{case.name}: our error is {errors[0]:.2g}, and Inductor's {errors[1]:.2g}"
        )
        figures = {
            "compile seconds": seconds,
            "error": errors,
            "peak bytes": list(map(peak_bytes, steps)),
            "microseconds": replay_times(steps) if case.is_captured else kernel_times(steps, ROUNDS),
        }
    return {"case": case.name, "report": ck_mlir.torch.report(), **figures}


def run(case: ModelCase, phase: Any, turn: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name in ("CK_MLIR_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[name] = f"{folder}/{name}"
        try:
            return measure(case, phase, turn)
        except BaseException:
            phase.abort()  # or the others would wait for ever
            raise


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], help="the cases whose names have one of these words")
    parser.add_argument("--seed", type=int, default=0, help="for the sizes that are drawn")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    cases = [x for x in model_cases(arguments.seed) if any(word in x.name for word in arguments.only)]
    with _forking.Manager() as shared, ProcessPoolExecutor(len(cases), _forking) as workers:
        phase, turn = shared.Barrier(len(cases)), shared.Lock()
        rows = [job.result() for job in [workers.submit(run, case, phase, turn) for case in cases]]
    table = Table(
        "Case",
        "us",
        "Inductor's",
        "Speed",
        "Memory, ours over its",
        "Compile, s",
        "Its",
        title=torch.cuda.get_device_name(),
        box=None,
    )
    for row in rows:
        (ours, its), (own_bytes, its_bytes) = row["microseconds"], row["peak bytes"]
        seconds = (f"{x:.0f}" for x in row["compile seconds"])
        table.add_row(
            row["case"], f"{ours:.0f}", f"{its:.0f}", f"{its / ours:.2f}", f"{own_bytes / its_bytes:.2f}", *seconds
        )
    Console(width=140).print(table)
    if arguments.json:
        arguments.json.write_text(json.dumps({"gpu": torch.cuda.get_device_name(), "cases": rows}, indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(main())
