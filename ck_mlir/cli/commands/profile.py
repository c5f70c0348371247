"""Try a chip's schedules on one problem, with ckProfiler's arguments.

With --schedule, only that one is tried; --schedule default is the library's own choice.
For a file of such command lines, see ck-mlir batch.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterator, Sequence

import ck_mlir as ck
from ck_mlir.cli.parsing import flags, options, positionals
from ck_mlir.cli.parsing.positionals import Values
from ck_mlir.cli.programs.operations import OPERATIONS
from ck_mlir.cli.running import instances, perf_lines
from ck_mlir.cli.running.harness import Harness, choose_place
from ck_mlir.cli.running.report import Report

_QUIET_SECONDS = 5.0  # a sweep that lasts longer starts to show its progress
_WITHOUT_EFFECT = {
    "rotatingMB": "the inputs stay in the caches between launches",
    "dumpout": "no tensor is written to a file",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    programs = parser.add_subparsers(title="operations", dest="name", metavar="OP", required=True)
    for name, row in OPERATIONS.items():
        program = positionals.add_program(programs, name, row.summary, row.forms, row.defaults)
        flags.add_flags(program, row.flags)
        options.add_run_options(program)


def run(arguments: argparse.Namespace) -> int:
    return sweep(arguments.name, OPERATIONS[arguments.name].read(arguments), arguments)


def sweep(name: str, values: Values, arguments: argparse.Namespace) -> int:
    """Profile an operation, given the values of its positionals and the run options."""
    operation, place = OPERATIONS[name], choose_place(arguments)
    problem = operation.build(values, place.target)
    found = instances.find(problem, place.target, arguments.schedule, operation.partitions(values))
    found.notes += [f"{word} has no effect: {why}." for word, why in _WITHOUT_EFFECT.items() if values.get(word)]
    harness = Harness(problem, place, values, operation.modes)

    report = Report(name, harness, found.notes, arguments.json)
    report.begin()
    report.say(f"found {len(found.schedules) + len(found.refused)} instances")
    for schedule, reason in found.refused.items():
        report.unsupported(schedule, reason)
    for schedule in _with_progress(found.schedules):
        trial = harness.run(harness.compile(schedule))
        ending = perf_lines.suffix(operation.suffixes.perf, trial.kernel.schedule)
        report.say(operation.perf(values, problem, trial, ending))
        report.add(trial)
    if best := report.best:
        if values.get("log"):
            report.log_tensors(best.kernel)
        report.dump(best.kernel, arguments.dump)
        ending = perf_lines.suffix(operation.suffixes.best, best.kernel.schedule)
        report.say(operation.best(values, problem, best, ending))
    report.finish()
    return report.status


def _with_progress(schedules: Sequence[ck.Schedule]) -> Iterator[ck.Schedule]:
    start = time.monotonic()
    for done, schedule in enumerate(schedules):
        if done and (elapsed := time.monotonic() - start) >= _QUIET_SECONDS:
            left = elapsed / done * (len(schedules) - done)
            print(f"ck-mlir: {done} of {len(schedules)} instances done, about {left:.0f} s to go", file=sys.stderr)
        yield schedule
