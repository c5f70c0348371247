"""What `ck.tune` has measured: one file for each op and target, beside the kernel cache.

A file is named TARGET-KEY-TEXT.json, by the op's lasting key and a digest of its linalg, and either of those finds it.
The first release wrote TARGET-TEXT.json.
"""

from __future__ import annotations

import contextlib
import fnmatch
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ck_mlir import settings
from ck_mlir.artifacts import first_release
from ck_mlir.artifacts.documents import Format
from ck_mlir.artifacts.op_keys import digest, key_of
from ck_mlir.cache import CacheWarning
from ck_mlir.errors import Error, ScheduleError
from ck_mlir.files import make_private_folder
from ck_mlir.ops.base import Op
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.targets import Target

FORMAT = Format("ck_mlir tuning", 1, "Delete it, and run ck.tune again.")


@dataclass
class Record:
    op: str  # its title
    device: str  # the product that was timed
    sizes: dict[str, int]  # of an op that leaves some to run time
    milliseconds: dict[Schedule, float] = field(default_factory=dict)
    winner: Schedule | None = None  # until a run has finished


class Winner(NamedTuple):
    schedule: Schedule
    path: Path
    is_certain: bool = True  # that it was measured for this very op


def path_of(op: Op, linalg: str, target: Target) -> Path:
    """Where new measurements go."""
    return _folder() / f"{target.label}-{key_of(op)}-{digest(linalg)}.json"


def exist() -> bool:
    return os.path.isdir(_folder())


def files_of(op: Op | None, linalg: str, target: Target) -> list[Path]:
    """Those that are certainly this op's, the surest first. Without an op, those of its linalg."""
    text, then = digest(linalg), map(digest, first_release.as_stated_then(op))
    return _files(target, *([f"{key_of(op)}-*"] if op else []), f"*-{text}", text, *then)


def _files(target: Target, *patterns: str) -> list[Path]:
    """A product has files of its own, and those of its chip that were timed on it."""
    try:
        names = sorted(os.listdir(_folder()))
    except OSError:  # as when nothing was ever tuned
        return []

    def named(prefix: str) -> list[Path]:
        return [_folder() / name for x in patterns for name in fnmatch.filter(names, f"{prefix}-{x}.json")]

    def was_timed_on_product(path: Path) -> bool:
        with contextlib.suppress(Error):  # a damaged one is for the chip's own kernels to refuse
            return bool((record := read(path)) and target.product in record.device.lower())
        return False

    shared = filter(was_timed_on_product, named(target.name)) if target.product else ()
    return list(dict.fromkeys([*named(target.label), *shared]))


def winner(op: Op | None, linalg: str, target: Target) -> Winner | None:
    if not exist():
        return None
    files = files_of(op, linalg, target)
    for path in files:
        if (record := read(path)) and record.winner:
            return Winner(record.winner, path)
    return _winner_by_title(op, target) if op and not files else None


def _winner_by_title(op: Op, target: Target) -> Winner | None:
    """Once an op's linalg has changed, all that ties it to a file of the first release is the title inside."""
    files = _files(target, "[0-9a-f]" * 32)
    kind: type = type(op)
    if not files or not first_release.is_restated(kind):
        return None
    found = []
    for path in files:
        with contextlib.suppress(Error):  # it may be any op's, so its damage is no reason to refuse this one
            if (record := read(path)) and record.op == repr(op) and record.winner:
                found.append(Winner(record.winner, path, is_certain=False))
    if found:
        outcome = "Its winner is tried" if len(found) == 1 else "None of them is used"
        warnings.warn(
            f"an earlier release tuned {op!r} in {', '.join(str(x.path) for x in found)}, perhaps with other strides "
            f"or another epilogue. {outcome}. Run ck.tune again to settle it.",
            stacklevel=2,
        )
    return found[0] if len(found) == 1 else None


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


def write(path: Path, record: Record, superseded: Sequence[Path] = ()) -> None:
    """`superseded` are the op's earlier files. They go, so that deleting `path` drops its winner."""
    times = {str(schedule): time for schedule, time in record.milliseconds.items()}
    try:
        make_private_folder(path.parent)
        FORMAT.write(path, {**vars(record), "milliseconds": times, "winner": record.winner and str(record.winner)})
        for earlier in set(superseded) - {path}:
            earlier.unlink(missing_ok=True)
    except OSError as error:
        problem = f"cannot store the tuning in {path.parent}: {error.strerror}, so later calls will not use it."
        warnings.warn(f"{problem} Set CK_MLIR_CACHE_DIR to another folder.", CacheWarning, stacklevel=2)


def _folder() -> Path:
    return settings.cache_dir() / "tuning"
