"""Compiling a graph's kernels together.

Lowering is Python, and takes as long as the compiler. So it runs in other processes, and its results are cached too.
"""

from __future__ import annotations

import functools
import multiprocessing
import pickle
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import loky

import ck_mlir
from ck_mlir import cache, pipelines
from ck_mlir.errors import CompileError, OperandError, ScheduleError
from ck_mlir.pipelines.program import Program
from ck_mlir.torch.backend.launcher import Launcher
from ck_mlir.tuning.candidates import progress_bar

_WORKERS = 8  # each takes a second to start, and 150 MB until it has been idle for a while
_LEAST_FOR_WORKERS = 4  # both kernels and cores


def compile_all(launchers: Sequence[Launcher]) -> dict[Launcher, BaseException]:
    """Each distinct op once, on all cores. Gives the refusals."""
    distinct, cores = {x.op: x for x in launchers}, loky.cpu_count()
    # A daemon may not have children.
    has_workers = min(len(distinct), cores) >= _LEAST_FOR_WORKERS and not multiprocessing.current_process().daemon
    lower = _lower_apart if has_workers else _lower_here
    with progress_bar(sys.stderr.isatty()) as bar, ThreadPoolExecutor(cores) as pool:
        jobs = {op: pool.submit(launcher.compile, lower) for op, launcher in distinct.items()}
        try:
            for _ in bar.track(as_completed(jobs.values()), len(jobs), description="ck_mlir: compiling"):
                pass
        finally:
            for job in jobs.values():
                job.cancel()
    refusals: dict[Launcher, BaseException] = {}
    for launcher in launchers:
        try:
            launcher.kernels = [jobs[launcher.op].result()]
        except (OperandError, ScheduleError, CompileError) as error:
            refusals[launcher] = error
    return refusals


def _cached(lower: Callable[..., Program], linalg: str, *settings: Any) -> Program:
    key = cache.key_of(_own_source(), sys.version, linalg, *map(repr, settings))
    if fields := cache.load(key):
        return pickle.loads(fields["program"])  # only this user can write to the cache
    program = lower(linalg, *settings)
    cache.store(key, {"program": pickle.dumps(program)})
    return program


def _in_a_worker(*arguments: Any) -> Program:
    """Unlike the standard library's pools, loky's do not run the user's script again."""
    return loky.get_reusable_executor(min(loky.cpu_count(), _WORKERS)).submit(pipelines.lower, *arguments).result()


_lower_here, _lower_apart = (functools.partial(_cached, x) for x in (pipelines.lower, _in_a_worker))


@functools.cache
def _own_source() -> str:
    """A digest of the code and the tables that decide a lowering."""
    folders = (Path(x.__file__ or "").parent for x in (ck_mlir, pipelines))
    files = (path for folder in folders for kind in ("py", "toml") for path in sorted(folder.rglob(f"*.{kind}")))
    return cache.key_of(*(path.read_bytes() for path in files))
