"""What `ck.tune` has measured: one file for each op and target, beside the kernel cache."""

from __future__ import annotations

import hashlib
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path

from ck_mlir import settings
from ck_mlir.artifacts.documents import Format
from ck_mlir.cache import CacheWarning
from ck_mlir.errors import ScheduleError
from ck_mlir.files import make_private_folder
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.targets import Target

FORMAT = Format("ck_mlir tuning", 1, "Delete it, and run ck.tune again.")


@dataclass
class Record:
    op: str  # for people; the file's name identifies the op
    device: str  # the product that was timed
    sizes: dict[str, int]  # of an op that leaves some to run time
    milliseconds: dict[Schedule, float] = field(default_factory=dict)
    winner: Schedule | None = None  # until a run has finished


def path_of(linalg: str, target: Target) -> Path:
    return _folder() / f"{target}-{hashlib.sha256(linalg.encode()).hexdigest()[:32]}.json"


def exist() -> bool:
    return os.path.isdir(_folder())


def winner(linalg: str, target: Target) -> Schedule | None:
    record = read(path_of(linalg, target))
    return record.winner if record else None


def read(path: Path) -> Record | None:
    if not os.path.exists(path):
        return None
    with FORMAT.reading(path) as fields:
        try:
            times = {Schedule.parse(text): float(time) for text, time in fields["milliseconds"].items()}
            best = Schedule.parse(fields["winner"]) if fields["winner"] else None
        except ScheduleError as error:
            raise ValueError(error) from None
        return Record(fields["op"], fields["device"], fields["sizes"], times, best)


def write(path: Path, record: Record) -> None:
    times = {str(schedule): time for schedule, time in record.milliseconds.items()}
    try:
        make_private_folder(path.parent)
        FORMAT.write(path, {**vars(record), "milliseconds": times, "winner": record.winner and str(record.winner)})
    except OSError as error:
        problem = f"cannot store the tuning in {path.parent}: {error.strerror}, so later calls will not use it."
        warnings.warn(f"{problem} Set CK_MLIR_CACHE_DIR to another folder.", CacheWarning, stacklevel=2)


def _folder() -> Path:
    return settings.cache_dir() / "tuning"
