"""Run one of CK's example programs, with its arguments."""

from __future__ import annotations

import argparse
from pathlib import Path

import ck_mlir as ck
from ck_mlir.cli.parsing import options, positionals
from ck_mlir.cli.parsing.positionals import Values
from ck_mlir.cli.programs.examples import EXAMPLES, NAMES
from ck_mlir.cli.running import instances
from ck_mlir.cli.running.harness import Harness, choose_place
from ck_mlir.cli.running.report import Report, performance


def add_arguments(parser: argparse.ArgumentParser) -> None:
    programs = parser.add_subparsers(title="examples", dest="name", metavar="NAME", required=True)
    for name, row in EXAMPLES.items():
        program = positionals.add_program(programs, name, row.summary, row.forms, row.defaults, list(row.binaries))
        options.add_run_options(program)


def run(arguments: argparse.Namespace) -> int:
    name, changes = NAMES[arguments.name]
    example = EXAMPLES[name]
    given = positionals.read(example.forms, arguments.words)
    values = example.defaults | changes | given
    if example.layouts and "StrideA" not in given:
        runs = [(values | {"layout": x}, arguments.dump and arguments.dump / str(x)) for x in example.layouts]
    else:
        runs = [(values, arguments.dump)]
    reports = [_run_once(name, own, folder, arguments) for own, folder in runs]
    status = max(report.status for report in reports)
    if example.verdict and all(report.has_verified for report in reports):
        reports[-1].say(f"{example.verdict}: {'Fail' if status else 'Pass'}")
    return status


def _run_once(name: str, values: Values, folder: Path | None, arguments: argparse.Namespace) -> Report:
    example, place = EXAMPLES[name], choose_place(arguments)
    problem = example.build(values, place.target)
    tile = arguments.schedule or (place.target.family == "cdna" and example.tile) or ck.Schedule()
    found = instances.find(problem, place.target, tile, example.partitions(values))
    harness = Harness(problem, place, values, example.modes)
    kernel = harness.compile(found.schedules[0])

    report = Report(name, harness, found.notes, arguments.json)
    report.begin()
    report.say(f"schedule: {kernel.schedule}")
    report.dump(kernel, folder)  # first, as it is most wanted when the run goes wrong
    trial = harness.run(kernel)
    report.add(trial)
    report.say(f"Perf: {performance(problem, trial)}")
    report.finish()
    return report
