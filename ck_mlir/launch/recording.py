"""A log of the kernels that were launched."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from typing import Any

from ck_mlir.pipelines.program import Entry
from ck_mlir.pipelines.schedule import Schedule

_logs: ContextVar[tuple[list[Launch], ...]] = ContextVar("logs", default=())


@dataclass(frozen=True)
class Launch:
    """The counts are the emulator's, and None on hardware. So are grid and block where IREE chose them."""

    name: str
    device: str
    schedule: Schedule
    grid: tuple[int, int, int] | None = None
    block: tuple[int, int, int] | None = None
    instructions: int | None = None
    mma_count: int | None = None
    mma_counts: tuple[int, ...] | None = field(default=None, repr=False)  # per workgroup
    opcodes: Counter[str] | None = field(default=None, repr=False)
    global_bytes_read: int | None = None
    global_bytes_written: int | None = None
    lds_bank_conflicts: int | None = None


@contextmanager
def record() -> Iterator[list[Launch]]:
    """Collect a `Launch` for every kernel that this thread launches inside the block."""
    launches: list[Launch] = []
    token = _logs.set((*_logs.get(), launches))
    try:
        yield launches
    finally:
        _logs.reset(token)


def note(
    device: str, schedule: Schedule, entry: Entry, sizes: Mapping[str, int], reports: Sequence[Any] | None
) -> None:
    for log in _logs.get():
        schedule = entry.schedule or schedule
        if reports is not None:
            reported = [x.name for x in fields(Launch) if x.name not in ("device", "schedule")]
            log += [Launch(device=device, schedule=schedule, **{x: getattr(r, x) for x in reported}) for r in reports]
        elif entry.dispatches:
            for dispatch in entry.dispatches:
                x, y = (count.evaluate(sizes) for count in dispatch.grid_xy)
                log.append(Launch(dispatch.symbol, device, schedule, (x, y, 1), (dispatch.threads, 1, 1)))
        else:
            log.append(Launch(entry.function, device, schedule))
