"""Run a file of ckProfiler's command lines on all cores, each under the library's own schedule, and count the outcomes.

    python benchmarks/sweep_lines.py LINES [--device cuda] [--only gemm] [--jobs 16] [--seconds 500]
    python benchmarks/sweep_lines.py LINES --target sm_90a

Each line is an operation and its arguments, and is checked if its `verify` is 1. With --target nothing runs. On the
emulator and the CPU, problems that would take over some seconds are only compiled. Give --seconds if a line may hang.
"""

import argparse
import collections
import contextlib
import io
import json
import multiprocessing
import os
import random
import sys
import time
from pathlib import Path

from sweep_cases import MOST_EMULATED_FLOP

from ck_mlir import cli
from ck_mlir.cli.commands import profile
from ck_mlir.cli.parsing.options import Parser
from ck_mlir.cli.programs.operations import OPERATIONS
from ck_mlir.targets import as_target

MOST_EMULATED_BYTES = 2**23
SECONDS_TO_END = 30  # for the lines that are running when the time is up


def is_small(words: list[str]) -> bool:
    profile.add_arguments(parser := Parser())
    operation = OPERATIONS[words[0]]
    problem = operation.build(operation.read(parser.parse_args(words)), as_target("gfx942"))
    return problem.flop <= MOST_EMULATED_FLOP and problem.nbytes <= MOST_EMULATED_BYTES


def run(words: list[str], device: str, target: str | None, deadline: float) -> tuple[str, str]:
    """The outcome, and what went wrong or was warned of, such as a spill or another pipeline."""
    if time.time() > deadline:
        return "not reached", ""
    out, err = io.StringIO(), io.StringIO()
    try:
        place = ["--target", target] if target else ["--device", device]
        if target or (device.startswith(("emulator", "cpu")) and not is_small(words)):
            place.append("--compile-only")
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = cli.main(["profile", *words, *place, "--schedule", "default", "--json"])
    except Exception as error:  # one crash should not end the sweep
        return "FAILED", repr(error)
    if status:
        return "FAILED", err.getvalue().strip()
    record, warning = json.loads(out.getvalue()), err.getvalue().strip()
    outcome = "right" if record["verified"] else "ran" if record["device"] else "compiled"
    return outcome + " with a warning" * bool(warning), warning


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lines", type=Path)
    parser.add_argument("--device", default="emulator:gfx942")
    parser.add_argument("--target", help="compile for this chip, and run nothing")
    parser.add_argument("--only", default="", help="the operations whose names hold this")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=24 * 3600, help="start no line after so long")
    arguments = parser.parse_args()
    lines = [line.partition("#")[0].split() for line in arguments.lines.read_text("utf-8-sig").splitlines()]
    work = [words for words in lines if words and arguments.only in words[0]]
    random.Random(0).shuffle(work)  # so that a sweep which is cut short has seen some of each operation
    deadline = time.time() + arguments.seconds
    settings = arguments.device, arguments.target, deadline
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each job has a core
    with multiprocessing.get_context("spawn").Pool(arguments.jobs) as pool:
        for words, job in [(words, pool.apply_async(run, (words, *settings))) for words in work]:
            job.wait(max(deadline + SECONDS_TO_END - time.time(), 0))
            outcome, message = job.get() if job.ready() else ("FAILED", "it did not end in time, or its process died")
            counts[words[0]][outcome] += 1
            if message:
                print(f"{' '.join(words)}\n  {outcome}: {message}", flush=True)
    for name, count in [*sorted(counts.items()), ("all", sum(counts.values(), collections.Counter()))]:
        print(f"{name:32} {', '.join(f'{number} {outcome}' for outcome, number in count.items())}")
    return int(any(count["FAILED"] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
