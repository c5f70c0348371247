"""Run one of CK's example programs, with its arguments."""

from __future__ import annotations

import argparse
import difflib
from pathlib import Path
from typing import Any

import ck_mlir as ck
from ck_mlir.cli.parsing import assignments, options, positionals
from ck_mlir.cli.parsing.positionals import Values
from ck_mlir.cli.programs.examples import EXAMPLES, NAMES
from ck_mlir.cli.programs.examples.example import Example, TileExample
from ck_mlir.cli.running import instances
from ck_mlir.cli.running.harness import Harness, choose_place
from ck_mlir.cli.running.report import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s NAME [its arguments] [options]"
    parser.add_argument("name", metavar="NAME", nargs=argparse.PARSER, action=_Program, help=argparse.SUPPRESS)
    listed = (f"  {name:36}{example.summary}" for name, example in EXAMPLES.items())
    parser.epilog = "\n".join(["examples:", *listed, "", "CK's binaries' names work too; NAME --help lists them."])


class _Program(argparse.Action):
    """Reads a name and all that follows. There are hundreds of names, so only this one's parser is built."""

    def __call__(self, parser: argparse.ArgumentParser, arguments: argparse.Namespace, words: Any, *_: Any) -> None:
        name, *rest = words
        if name not in NAMES:
            guess = "".join(f"; the nearest is {x}" for x in difflib.get_close_matches(name[:200], NAMES, n=1))
            parser.error(f"no example is called {name!r}{guess}")
        example = NAMES[name][1]
        # argparse would take ck_tile's -h=8 for a call for help.
        flags = [x for x in rest if isinstance(example, TileExample) and assignments.is_assignment(x)]
        others = ["--help" if x == "-?" else x for x in rest if x not in flags]
        _parser_of(name, example, parser.prog).parse_args(others, arguments)
        arguments.name, arguments.words = name, [*arguments.words, *flags]


def _parser_of(name: str, example: Example, command: str) -> argparse.ArgumentParser:
    programs = options.Parser().add_subparsers(prog=command)
    parser = positionals.add_program(programs, name, example.summary, example.forms, example.defaults)
    if isinstance(example, TileExample):
        parser.usage = "%(prog)s [-name=value ...] [options]"
        parser.description = f"{example.summary}\n\n{assignments.described(example.flags)}"
    options.add_run_options(parser)
    binaries = (f"  {x:64}{NAMES[x][1].particulars}".rstrip() for x in example.binaries)
    parser.epilog = "\n".join(["CK's binaries:", *binaries])
    return parser


def run(arguments: argparse.Namespace) -> int:
    name, example = NAMES[arguments.name]
    runs, dump = example.runs(arguments.words), arguments.dump
    folders = [dump / str(values["layout"]) if dump and len(runs) > 1 else dump for values in runs]
    reports = [_run_once(name, example, *run, arguments) for run in zip(runs, folders, strict=True)]
    status = max(report.status for report in reports)
    if example.verdict and all(report.has_verified for report in reports):
        reports[-1].say(f"{example.verdict}: {'Fail' if status else 'Pass'}")
    return status


def _run_once(
    name: str, example: Example, values: Values, folder: Path | None, arguments: argparse.Namespace
) -> Report:
    place = choose_place(arguments)
    problem = example.problem(values, place.target)
    tile = arguments.schedule or (place.target.family == "cdna" and example.tile) or ck.Schedule()
    found = instances.find(problem, place.target, tile, example.partitions(values))
    harness = Harness(problem, place, values, example.modes)
    kernel = harness.compile(found.schedules[0])

    report = Report(name, harness, [*values.get("notes", ()), *found.notes], arguments.json)
    report.begin()
    report.say(f"schedule: {kernel.schedule}")
    report.dump(kernel, folder)  # first, as it is most wanted when the run goes wrong
    trial = harness.run(kernel)
    report.add(trial)
    report.say(example.perf(values, problem, trial))
    report.finish()
    return report
