"""One problem of a command line, with all that is needed to profile it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ck_mlir.cli.parsing.positionals import Values
from ck_mlir.cli.problems.problem import Builder
from ck_mlir.cli.programs.operation import Operation
from ck_mlir.cli.running import perf_lines


@dataclass(frozen=True)
class Job:
    """Two with the same name and values are the same problem."""

    name: str
    values: Values
    operation: Operation | None = None  # if `name` is not one of ckProfiler's


def product(build: Builder, best: perf_lines.Line = perf_lines.short_best, **settings: Any) -> Operation:
    """An operation that ckProfiler lacks, whose rate is in TFlops."""
    return Operation("", build, (), [()], best, **settings)


def streaming(build: Builder, **settings: Any) -> Operation:
    """An operation that ckProfiler lacks, whose rate is in GB/s."""
    return product(build, perf_lines.bandwidth_best, perf=perf_lines.bandwidth, **settings)
