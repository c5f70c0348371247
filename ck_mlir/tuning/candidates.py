"""The schedules that are worth a try, and their kernels."""

from __future__ import annotations

import collections
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from ck_mlir import cache, compiler, pipelines
from ck_mlir.api.kernel import Kernel, as_schedule, lower_and_compile
from ck_mlir.arguments import refuse
from ck_mlir.errors import CompileError, ScheduleError
from ck_mlir.ops.base import Op
from ck_mlir.pipelines import Unsupported
from ck_mlir.pipelines.program import Program
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.targets import Target, as_target, resized

if TYPE_CHECKING:
    from rich.progress import Progress

_SPLITS_PER_BLOCK = 3  # further ones wait until every block has had its turn


def propose(
    linalg: str, target: Target, wanted: int | Iterable[Schedule | str], sizes: Mapping[str, int]
) -> list[Schedule]:
    """So many of the static model's favourites, or the given schedules. Either way the most promising come first."""
    if isinstance(wanted, str | Schedule):
        wanted = [wanted]
    if isinstance(wanted, Iterable):
        given = list(dict.fromkeys(map(as_schedule, wanted)))
        schedules = sorted(given, key=lambda schedule: _cost(linalg, target, schedule, sizes))
    elif isinstance(wanted, bool) or not hasattr(wanted, "__index__"):
        refuse(wanted, "candidates", "a number, or a list of schedules")
    else:
        schedules = _favourites(linalg, target, max(wanted, 0), sizes)
    if not schedules:
        raise ScheduleError(f"candidates={wanted!r} leaves nothing to try. Pass a positive number, or some schedules.")
    return schedules


def _cost(linalg: str, target: Target, schedule: Schedule, sizes: Mapping[str, int]) -> tuple[float, ...]:
    """The model knows only the tiled pipeline, so the rest come last. Compiling says why one does not fit."""
    if schedule.pipeline != "iree":
        with suppress(ScheduleError, Unsupported):
            return pipelines.ranked(linalg, target, schedule, sizes)[0].cost
    return (math.inf,)


def _favourites(linalg: str, target: Target, count: int, sizes: Mapping[str, int]) -> list[Schedule]:
    try:
        ranked = [x.schedule for x in pipelines.ranked(linalg, target, Schedule(), sizes)]
    except Unsupported as reason:
        raise ScheduleError(
            f"ck.tune proposes schedules for the tiled pipeline, which cannot lower this: {reason}. "
            "Pass candidates= with schedules of pipeline='iree'."
        ) from None
    turns, seen = {}, collections.Counter[object]()
    for schedule in dict.fromkeys(ranked):
        turns[schedule] = seen[schedule.block] // _SPLITS_PER_BLOCK
        seen[schedule.block] += 1
    chosen = sorted(turns, key=turns.__getitem__)[:count]
    return [schedule for schedule in turns if schedule in chosen]


def progress_bar(is_shown: bool) -> Progress:
    from rich.console import Console  # only here, as it is slow to import
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    return Progress(*columns, console=Console(stderr=True), transient=True, disable=not is_shown)


def compile_all(
    op: Op, linalg: str, target: Target, schedules: Sequence[Schedule], executor: Executor | None, bar: Progress
) -> tuple[dict[Schedule, Kernel], dict[Schedule, str]]:
    """The kernels in the order of their schedules, and why the others have none. All end up in the local cache."""
    kernels, problems = {}, {}
    with nullcontext(executor) if executor else ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = {pool.submit(_compile, linalg, target.label, target.compute_units, str(x)): x for x in schedules}
        try:
            for job in bar.track(as_completed(jobs), len(jobs), description="Compiling"):
                try:
                    key, program, binary = job.result()
                except (ScheduleError, CompileError) as error:
                    problems[jobs[job]] = str(error).partition("\n")[0]
                    continue
                cache.store(key, asdict(binary))
                kernel = Kernel(op, linalg, replace(program, target=target), binary)
                if spilled := kernel.resources.scratch_bytes:
                    problems[jobs[job]] = f"it spills {spilled} bytes per lane to scratch"
                else:
                    kernels[jobs[job]] = kernel
        finally:
            for job in jobs:
                job.cancel()
    return {schedule: kernels[schedule] for schedule in schedules if schedule in kernels}, problems


def _compile(linalg: str, target: str, compute_units: int, schedule: str) -> tuple[str, Program, compiler.Binary]:
    """Runs on a worker, which needs ck_mlir but no GPU. The cache key is its own, as it knows its compiler."""
    program, binary = lower_and_compile(linalg, resized(as_target(target), compute_units), Schedule.parse(schedule))
    return compiler.cache_key(program.module, program.flags), program, binary
