"""Compiling a graph's kernels together. Lowering takes as long as the compiler, so its results are cached too."""

from __future__ import annotations

import functools
import multiprocessing
import pickle
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import loky

import ck_mlir
from ck_mlir import cache, pipelines
from ck_mlir.errors import CompileError, OperandError, ScheduleError
from ck_mlir.pipelines.program import Program
from ck_mlir.torch.backend.launcher import Launcher
from ck_mlir.torch.backend.regions import Region
from ck_mlir.torch.backend.workers import Workers
from ck_mlir.tuning.candidates import progress_bar

# A worker takes as long to start as so many kernels take to lower. With run-time sizes, a kernel counts as several.
_MOST_WORKERS, _KERNELS_PER_WORKER, _VARIANTS = 8, 24, 12

_workers: ContextVar[Workers] = ContextVar("workers")


def compile_all(launchers: Sequence[Launcher]) -> dict[Region, BaseException]:
    """Each distinct op once, on all cores. Gives the refusals."""
    distinct, cores = {x.op: x for x in launchers}, loky.cpu_count()
    work = sum(_VARIANTS if op._signature.symbols else 1 for op in distinct)
    count = min(work // _KERNELS_PER_WORKER, cores // 2 - 1, _MOST_WORKERS)  # the compiler needs cores too
    _own_source()  # here, or each thread would read it all
    with (
        closing(Workers(0 if multiprocessing.current_process().daemon else count)) as workers,  # it may have no child
        progress_bar(sys.stderr.isatty()) as bar,
        ThreadPoolExecutor(cores, initializer=_workers.set, initargs=(workers,)) as pool,
    ):
        jobs = {op: pool.submit(launcher.compile, _lower) for op, launcher in distinct.items()}
        try:
            for _ in bar.track(as_completed(jobs.values()), len(jobs), description="ck_mlir: compiling"):
                pass
        finally:
            for job in jobs.values():
                job.cancel()
    refusals: dict[Region, BaseException] = {}
    for launcher in launchers:
        try:
            launcher.kernels = [jobs[launcher.op].result()]
        except (OperandError, ScheduleError, CompileError) as error:
            refusals[launcher.region] = error
    return refusals


def _lower(linalg: str, *settings: Any) -> Program:
    key = cache.key_of(_own_source(), sys.version, linalg, *map(repr, settings))
    if fields := cache.load(key):
        return pickle.loads(fields["program"])  # only this user can write to the cache
    program = _workers.get().lower(linalg, *settings)
    cache.store(key, {"program": pickle.dumps(program)})
    return program


@functools.cache
def _own_source() -> str:
    """A digest of the code and the tables that decide a lowering."""
    folders = (Path(x.__file__ or "").parent for x in (ck_mlir, pipelines))
    # Once installed, one folder lies inside the other.
    files = {path for folder in folders for kind in ("py", "toml") for path in folder.rglob(f"*.{kind}")}
    return cache.key_of(*(path.read_bytes() for path in sorted(files)))
