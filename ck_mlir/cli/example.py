"""Run one of CK's example programs, with its arguments."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import ck_mlir as ck
from ck_mlir.cli import gemms, inits, options, positionals
from ck_mlir.cli.bench import TIME, VERIFY, Bench, choose_place, init_field
from ck_mlir.cli.positionals import Form, Values
from ck_mlir.cli.problem import Problem, Types
from ck_mlir.cli.report import Report, performance
from ck_mlir.targets import Target

_GEMM = {"M": 3840, "N": 4096, "K": 4096, "layout": gemms.RCR}


@dataclass(frozen=True)
class Example:
    summary: str
    build: Callable[[Values, Target], Problem]
    tails: Sequence[Form]
    defaults: Values = field(default_factory=dict)
    modes: inits.Modes = field(default_factory=lambda: inits.USUAL)
    tile: ck.Schedule | None = None


EXAMPLES = {
    "gemm_bilinear": Example(
        "E = alpha * A B + beta * D",
        gemms.BILINEAR,
        [gemms.SCALES, gemms.sizes("D", "E") + gemms.SCALES],
        _GEMM | {"alpha": 1.0, "beta": 1.0} | {f"Stride{x}": -1 for x in "ABDE"},
        inits.CENTRED_D,
        ck.Schedule(block=(256, 128, 32), waves=(2, 2), mma=(32, 32, 8)),
    ),
}


def _forms(example: Example) -> list[Form]:
    head = (VERIFY, init_field(example.modes), TIME)
    return [(), head, *(head + tail for tail in example.tails)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    programs = parser.add_subparsers(title="examples", metavar="NAME", required=True)
    for name, example in EXAMPLES.items():
        program = positionals.add_program(programs, name, example.summary, _forms(example), example.defaults)
        program.set_defaults(name=name)
        options.add_run_options(program)


def run(arguments: argparse.Namespace) -> int:
    example = EXAMPLES[arguments.name]
    values = {"verify": 1, "init": 1, "time": 0, "dtype": Types.all("f16")} | example.defaults
    values |= positionals.read(_forms(example), arguments.words)
    place = choose_place(arguments)
    bench = Bench(example.build(values, place.target), place, values, example.modes)
    tile = example.tile if place.target.family == "cdna" else None
    kernel = bench.compile(arguments.schedule or tile or ck.Schedule())
    report = Report(arguments.name, bench, arguments.json)
    report.begin()
    report.say(f"schedule: {kernel.schedule}")
    trial = bench.run(kernel)
    report.dump(trial, arguments.dump)
    report.details(trial)
    report.say(f"Perf: {performance(bench.problem, trial)}")
    return report.finish([trial], trial)
