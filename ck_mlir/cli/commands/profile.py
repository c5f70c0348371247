"""Try a chip's schedules on one problem, with ckProfiler's arguments.

With --schedule, only that one is tried; --schedule default is the library's own choice.
For a file of such command lines, see ck-mlir batch.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Iterator, Sequence

import ck_mlir as ck
from ck_mlir.cli.parsing import flags, options, positionals
from ck_mlir.cli.parsing.flags import Flag
from ck_mlir.cli.parsing.options import UsageError
from ck_mlir.cli.parsing.positionals import Values, integer
from ck_mlir.cli.programs.operation import Operation
from ck_mlir.cli.programs.operations import OPERATIONS
from ck_mlir.cli.running import instances, perf_lines
from ck_mlir.cli.running.harness import Harness, choose_place
from ck_mlir.cli.running.report import Report

_QUIET_SECONDS = 5.0  # a sweep that lasts longer starts to show its progress
_WITHOUT_EFFECT = {
    "rotatingMB": "the inputs stay in the caches between launches",
    "dumpout": "no tensor is written to a file",
    "raw-invocation": "whole calls are what is timed anyway",
}
_CHOICE = (
    Flag(integer("instance", "the number of the only instance to run", least=-1), default=-1),
    flags.switch("list-instances", "number the instances that fit, and run none"),
    flags.switch("raw-invocation", "has no effect"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    programs = parser.add_subparsers(title="operations", dest="name", metavar="OP", required=True)
    for name, row in OPERATIONS.items():
        program = positionals.add_program(programs, name, row.summary, row.forms, row.defaults)
        flags.add_flags(program, [*row.flags, *_CHOICE])
        options.add_run_options(program)


def run(arguments: argparse.Namespace) -> int:
    values = OPERATIONS[arguments.name].read(arguments) | flags.read(_CHOICE, arguments)
    return sweep(arguments.name, values, arguments)


def sweep(name: str, values: Values, arguments: argparse.Namespace, operation: Operation | None = None) -> int:
    """Profile an operation, by default the one of that name, given its arguments' values and the run options."""
    operation, place = operation or OPERATIONS[name], choose_place(arguments)
    problem, suffixes = operation.build(values, place.target), operation.suffixes.given(values)
    found = instances.find(problem, place.target, arguments.schedule, operation.partitions(values))
    if values.get("list-instances"):
        return _list(found.schedules, arguments.json)
    if (number := values.get("instance", -1)) >= len(found.schedules):
        raise UsageError(f"--instance is {number}, but the last is {len(found.schedules) - 1}. See --list-instances.")
    if number >= 0:
        found.schedules, found.refused = [found.schedules[number]], {}
    found.notes += operation.notes(values)
    found.notes += [f"{word} has no effect: {why}." for word, why in _WITHOUT_EFFECT.items() if values.get(word)]
    harness = Harness(problem, place, values, operation.modes)

    report = Report(name, harness, found.notes, arguments.json)
    report.begin()
    report.say(f"found {len(found.schedules) + len(found.refused)} instances")
    for schedule, reason in found.refused.items():
        report.unsupported(schedule, reason)
    for schedule in _with_progress(found.schedules):
        trial = harness.run(harness.compile(schedule))
        ending = perf_lines.suffix(suffixes.perf, trial.kernel.schedule)
        report.say(operation.perf(values, problem, trial, ending))
        report.add(trial)
    if best := report.best:
        if values.get("log"):
            report.log_tensors(best.kernel)
        report.dump(best.kernel, arguments.dump)
        ending = perf_lines.suffix(suffixes.best, best.kernel.schedule)
        report.say(operation.best(values, problem, best, ending))
        if (count := max(len(entry.dispatches) for entry in best.kernel._program.entries)) > 1:
            report.say(f"The best takes {count} launches, and a time covers them all.")
    report.finish()
    return report.status


def _list(schedules: Sequence[ck.Schedule], as_json: bool) -> int:
    lines = [*(f"[{number}] {x}" for number, x in enumerate(schedules)), "", f"Total: {len(schedules)} valid instances"]
    print(json.dumps({"instances": list(map(str, schedules))}) if as_json else "\n".join(lines))
    return options.RAN


def _with_progress(schedules: Sequence[ck.Schedule]) -> Iterator[ck.Schedule]:
    start = time.monotonic()
    for done, schedule in enumerate(schedules):
        if done and (elapsed := time.monotonic() - start) >= _QUIET_SECONDS:
            left = elapsed / done * (len(schedules) - done)
            print(f"ck-mlir: {done} of {len(schedules)} instances done, about {left:.0f} s to go", file=sys.stderr)
        yield schedule
