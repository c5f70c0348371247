"""Lowering on several cores. It is Python, so that takes processes."""

from __future__ import annotations

import functools
import os
import queue
import threading
from concurrent.futures import Executor, Future
from typing import Any

import loky  # unlike the standard library's pools, its own do not run the user's script again

from ck_mlir import pipelines
from ck_mlir.api.kernel import Lowering
from ck_mlir.pipelines.program import Program
from ck_mlir.targets import as_target

_NICENESS = 10


class Workers:
    """This process lowers too, and never waits for a worker to start, which takes seconds of a core.

    They run at a low priority, so on a busy machine they cost little and may never be used.
    """

    def __init__(self, count: int) -> None:
        self._count, self._lock = count, threading.Lock()
        self._started: list[Any] = []
        self._free: queue.SimpleQueue[Lowering] = queue.SimpleQueue()
        self._free.put(pipelines.lower)

    def lower(self, *arguments: Any) -> Program:
        with self._lock:
            while len(self._started) < self._count:
                self._started.append(worker := loky.ProcessPoolExecutor(1, initializer=os.nice, initargs=(_NICENESS,)))
                # Any function of ours has it import the package.
                worker.submit(as_target, "cpu").add_done_callback(functools.partial(self._admit, worker))
        lower = self._free.get()
        try:
            return lower(*arguments)
        finally:
            self._free.put(lower)

    def close(self) -> None:
        for worker in self._started:
            worker.shutdown(kill_workers=True)

    def _admit(self, worker: Executor, start: Future[Any]) -> None:
        if not start.cancelled() and not start.exception():
            self._free.put(lambda *arguments: worker.submit(pipelines.lower, *arguments).result())
