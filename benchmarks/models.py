"""Whole models under torch.compile, with our back end and with Inductor, on a GPU.

    python benchmarks/models.py [--only WORD ...] [--seed N] [--at-once] [--json FILE]

It needs transformers and torchvision. Each case has a process and empty caches, the driver's too. All compile first
with torch's plain kernels, so that neither back end pays for torch's own warming up. Then each case in turn compiles
with both back ends, is checked against torch in f32, and is timed. At the end all are compiled again, which must not
run our compiler.
"""

import argparse
import contextlib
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
from ck_mlir import compiler
from ck_mlir.api.kernel import compile_for

PLAIN, BACKENDS = "aot_eager", ("ck_mlir", "inductor")
REPEATS, ROUNDS = 5, 7
_spawning = multiprocessing.get_context("spawn")  # the imports above may touch the GPU, which a fork could not use then


def make_step(case: ModelCase, model: torch.nn.Module, call: Callable[..., Any]) -> Step:
    torch.manual_seed(1)
    return case.step(model, call)


def peak_bytes(step: Step) -> int:
    """Beyond the weights and inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def captured(step: Step) -> Step:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def wall_times(steps: Sequence[Step]) -> list[float]:
    """In microseconds, of calls that follow each other without waiting."""
    times = []
    for step in list(steps) * ROUNDS:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(REPEATS):
            step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / REPEATS * 1e6)
    return [statistics.median(times[i :: len(steps)]) for i in range(len(steps))]


def measure(case: ModelCase, phase: Any, turn: Any, at_once: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    torch.backends.cuda.enable_cudnn_sdp(case.phase != "symbolic decode")  # it would compile for each new length
    with torch.device("cuda"):
        model = case.build().bfloat16()
    steps, results = {}, {}

    def first_call(backend: str, is_alone: bool = False) -> float:
        step = make_step(case, model, torch.compile(model, backend=backend, dynamic=case.is_dynamic))
        phase.wait()
        with turn if is_alone else contextlib.nullcontext():
            start = time.perf_counter()
            results[backend], steps[backend] = step().float(), step
            torch.cuda.synchronize()
            return time.perf_counter() - start

    first_call(PLAIN)
    seconds = [first_call(backend, is_alone=not at_once) for backend in BACKENDS]
    phase.wait()
    with turn:
        wide = copy.deepcopy(model).float()
        exact = make_step(case, wide, wide)()
        errors = [((x - exact).norm() / exact.norm()).item() for x in results.values()]
        assert errors[1] <= 1.5 * errors[0], f"{case.name}: our error is {errors[1]:.2g}, and torch's {errors[0]:.2g}"
        timed = [steps[x] for x in BACKENDS]
        for step in timed * 3:  # to warm up
            step()
        figures = {
            "case": case.name,
            "report": ck_mlir.torch.report(),
            "compile seconds": seconds,
            "error": errors,
            "peak bytes": list(map(peak_bytes, timed)),
            "wall microseconds": wall_times(timed),
            "microseconds": wall_times(list(map(captured, timed))) if case.is_captured else kernel_times(timed, ROUNDS),
        }
    phase.wait()
    torch.compiler.reset()
    compile_for.cache_clear()  # as in a new process
    runs = compiler.runs
    first_call("ck_mlir")
    assert compiler.runs == runs, f"{case.name}: a warm start ran the compiler"
    return figures


def run(case: ModelCase, phase: Any, turn: Any, at_once: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name in ("CK_MLIR_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[name] = f"{folder}/{name}"
        try:
            return measure(case, phase, turn, at_once)
        except BaseException:
            phase.abort()  # or the others would wait for ever
            raise


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], help="the cases whose names have one of these words")
    parser.add_argument("--seed", type=int, default=0, help="for the sizes that are drawn")
    parser.add_argument("--at-once", action="store_true", help="compile all cases together, as on a busy machine")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    cases = [x for x in model_cases(arguments.seed) if any(word in x.name for word in arguments.only)]
    if not cases:
        parser.error(f"no case has {' or '.join(arguments.only)} in its name")
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # our PTX is compiled as it is loaded
    with _spawning.Manager() as shared, ProcessPoolExecutor(len(cases), _spawning) as workers:
        phase, turn = shared.Barrier(len(cases)), shared.Lock()
        rows = [job.result() for job in [workers.submit(run, case, phase, turn, arguments.at_once) for case in cases]]
    columns = "Case", "us", "Inductor's", "Speed", "Speed by wall time", "Memory ratio", "Compile, s", "Inductor's"
    table = Table(*columns, title=torch.cuda.get_device_name(), box=None)
    for row in rows:
        times, walls, peaks = row["microseconds"], row["wall microseconds"], row["peak bytes"]
        ratios = (f"{x:.2f}" for x in (times[1] / times[0], walls[1] / walls[0], peaks[0] / peaks[1]))
        table.add_row(row["case"], *(f"{x:.0f}" for x in times), *ratios, *(f"{x:.1f}" for x in row["compile seconds"]))
    Console(width=160).print(table)
    if arguments.json:
        arguments.json.write_text(json.dumps({"gpu": torch.cuda.get_device_name(), "cases": rows}, indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(main())
