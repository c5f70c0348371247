"""Lower a linalg file, and print one stage.

The stages are linalg, then the pipeline's own, then llvm and isa. The compiler runs only for those last two.
"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Iterable

import ck_mlir as ck
from ck_mlir import pipelines
from ck_mlir.cli.parsing import options

_COMPILED = ("llvm", "isa")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE.mlir", help="one function of linalg on tensors; - is standard input")
    options.add_target(parser, required=True)
    options.add_schedule(parser)
    parser.add_argument("--stop-after", default="isa", metavar="STAGE", help="the stage to print; by default, isa")


def run(arguments: argparse.Namespace) -> int:
    text, stage = options.read_text(arguments.file), arguments.stop_after
    schedule = arguments.schedule or ck.Schedule()
    linalg, notes = pipelines.adopt(text, schedule.pipeline)
    if stage in _COMPILED:
        stages = ck.compile(text, arguments.target.label, schedule).stages
        _require(stage, stages)
    else:
        program = pipelines.lower(linalg, arguments.target, schedule)
        stages = {"linalg": linalg, **program.stages}
        _require(stage, [*stages, *_COMPILED])
        notes = (program.note, *notes)
    if note := " ".join(notes).strip():
        warnings.warn(note, stacklevel=1)
    print(stages[stage].rstrip("\n"))
    return options.RAN


def _require(stage: str, stages: Iterable[str]) -> None:
    if stage not in stages:
        raise options.UsageError(f"this lowering has no stage {stage!r}. Use one of {', '.join(stages)}.")
