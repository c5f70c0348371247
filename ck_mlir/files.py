"""Writing files that other processes may be reading."""

from __future__ import annotations

import os
import uuid
from pathlib import Path

PARTIAL = ".partial"  # the suffix of what a killed writer leaves behind


def replace_file(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Replace the file in one step, so that a reader never sees half of it. Raises OSError.

    There is no fsync: our files have checksums, which reject whatever a power cut kept from the disk.
    """
    partial = path.with_name(uuid.uuid4().hex + PARTIAL)
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def make_private_folder(folder: Path) -> None:
    """A subfolder of the cache. It and the cache's own folder, where they are new, are for this user alone."""
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
