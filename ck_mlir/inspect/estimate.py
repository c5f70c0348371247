"""What the cost model expects of a kernel. It is worked out from the linalg, so a loaded kernel has it too."""

from __future__ import annotations

from ck_mlir import pipelines
from ck_mlir.artifacts.parts import Parts
from ck_mlir.errors import Error
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.kernels.plan import TYPICAL_SIZE


def estimate(parts: Parts) -> str:
    """Empty where there is no model of time."""
    program = parts.program
    if program.schedule.pipeline != "tiled":
        return ""
    try:
        own = pipelines.ranked(parts.linalg, program.target, program.schedule, {}, is_aligned=True)[0]
        default = pipelines.ranked(parts.linalg, program.target, Schedule(), {}, is_aligned=True)[0]
    except (Error, pipelines.Unsupported):  # as for a kernel that another release saved
        return ""
    if own.bound is None:
        return ""
    cost = f"{own.cost[-1] / default.cost[-1]:.2f} times the cost of the default, {_essentials(default.schedule)}"
    comparison = "the default schedule" if own.schedule == default.schedule else cost
    condition = f"if run-time sizes are {TYPICAL_SIZE}: " * bool(program.signature.symbols)
    return f"{condition}bound by {own.bound.value}; {comparison}"


def _essentials(schedule: Schedule) -> str:
    pieces = None if schedule.split_k == 1 else schedule.split_k
    return str(Schedule(block=schedule.block, split_k=pieces, stream_k=schedule.stream_k))
