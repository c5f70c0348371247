"""Which pipeline takes a function."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines import iree, tiled
from ck_mlir.pipelines.program import ANY_SIZES, Compiled, Expected, Program
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled import applied
from ck_mlir.pipelines.tiled.graph.function import Unsupported
from ck_mlir.targets import Target


def lower(linalg: str, target: Target, schedule: Schedule, expected: Expected = ANY_SIZES) -> Program:
    """Lower with the schedule's pipeline. With none, take `tiled` if it accepts the IR, or say why not."""
    if schedule.pipeline == "iree" or (schedule.pipeline is None and target.family == "cpu"):
        return iree.lower(linalg, target, schedule)
    try:
        return tiled.lower(linalg, target, schedule, expected)
    except Unsupported as reason:
        if schedule.pipeline == "tiled":
            raise ScheduleError(f"pipeline='tiled' cannot lower this: {reason}. Use pipeline='iree'.") from None
        program = iree.lower(linalg, target, schedule)
        return replace(program, note=f"lowered by the iree pipeline, because {reason}. {program.note}".strip())


def schedule_for(linalg: str, target: Target, schedule: Schedule, typical: Mapping[str, int]) -> Schedule:
    """Complete a schedule for an op with run-time sizes, given typical values of those."""
    if schedule.pipeline == "iree":
        return schedule
    try:
        return tiled.ranked(linalg, target, schedule, typical)[0].schedule
    except Unsupported:
        return schedule


def check_applied(program: Program, binary: Compiled) -> None:
    (iree if program.schedule.pipeline == "iree" else applied).check_applied(program, binary)
