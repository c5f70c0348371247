"""Profiling the problems of a line of MIOpenDriver, hipblaslt-bench or rocblas-bench."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from ck_mlir.cli.commands import profile
from ck_mlir.cli.programs.job import Job


def run_all(jobs: Sequence[Job], arguments: argparse.Namespace) -> int:
    return max(run(job, arguments, is_alone=len(jobs) == 1) for job in jobs)


def run(job: Job, arguments: argparse.Namespace, is_alone: bool) -> int:
    """A job that shares its line with others dumps into a folder of its own."""
    if arguments.dump and not is_alone:
        arguments = argparse.Namespace(**vars(arguments) | {"dump": arguments.dump / job.name})
    if not arguments.json:
        print(f"operation: {job.name}")
    # No flag asks for a sweep over the pieces of K, so one schedule is one kernel.
    values = {name: x for name, x in job.values.items() if name != "SplitK" or not arguments.schedule}
    return profile.sweep(job.name, values, arguments, job.operation)
