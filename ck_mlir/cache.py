"""Compiled kernels on disk, one file each, shared by all processes of one user.

An entry is a format tag, a checksum and a msgpack map. It appears by an atomic rename, so there are no locks,
and its modification time is the time of its last use. A cache that does not work is a warning, not an error.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgpack

from ck_mlir import settings
from ck_mlir.errors import Error
from ck_mlir.files import PARTIAL, make_private_folder, replace_file

FORMAT = b"ck_mlir cache 1\n"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_ENTRY = ".entry"
_ABANDONED_AFTER_SECONDS = 3600
_LOOKS_PER_FILL = 100  # a look at every file of a full cache takes as long as a compilation

_unlooked: dict[Path, int] = {}  # the bytes that this process has written to a folder since it last evicted there


class CacheWarning(UserWarning):
    """The cache could not be used, so a kernel will be compiled again."""


def key_of(*inputs: str | bytes) -> str:
    """The name of the entry that is made from these inputs."""
    return hashlib.sha256(msgpack.packb([FORMAT, *inputs])).hexdigest()


def directory() -> Path:
    """The folder of the entries. It lies inside the user's choice, which may hold other files."""
    return settings.cache_dir() / "kernels"


def load(key: str) -> dict[str, Any] | None:
    """What was stored under `key`, unless it is absent or damaged."""
    path = directory() / (key + _ENTRY)
    try:
        _require_private(path.parent)
        entry = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        _warn(f"cannot read the kernel cache in {path.parent}: {error.strerror}.")
        return None
    payload = entry[len(FORMAT) + _CHECKSUM_BYTES :]
    if not entry.startswith(_header(key, payload)):
        warnings.warn(f"ignoring the damaged cache entry {path}", CacheWarning, stacklevel=2)
        return None
    with contextlib.suppress(OSError):  # a read-only cache still serves
        os.utime(path)
    return msgpack.unpackb(payload)


def store(key: str, fields: Mapping[str, Any]) -> None:
    """Keep `fields`, which msgpack must be able to pack, and now and then evict what no longer fits."""
    folder, limit = directory(), settings.cache_bytes()
    payload = msgpack.packb(fields)
    entry = _header(key, payload) + payload
    if len(entry) > limit:
        return
    try:
        make_private_folder(folder)
        _require_private(folder)
        replace_file(folder / (key + _ENTRY), entry, 0o600)
        _unlooked[folder] = _unlooked.get(folder, limit) + len(entry)
        if _unlooked[folder] * _LOOKS_PER_FILL >= limit:
            _unlooked[folder] = 0
            _evict(folder, limit)
    except OSError as error:
        _warn(f"cannot write to the kernel cache in {folder}: {error.strerror}.")


def clear_cache() -> None:
    """Remove every compiled kernel from the disk. Tuning results stay, as do this process's kernels."""
    try:
        for path, _ in _files(directory()):
            path.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot clear the kernel cache in {directory()}: {error.strerror}.") from error


def _header(key: str, payload: bytes) -> bytes:
    return FORMAT + hashlib.sha256(key.encode() + payload).digest()


def _require_private(folder: Path) -> None:
    """Entries are machine code that this process will run, so nobody else may be able to plant one."""
    status = folder.stat()
    if status.st_uid != os.geteuid():
        raise PermissionError(0, "it belongs to another user")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(0, "other users may write to it (chmod 700 mends that)")


def _evict(folder: Path, limit: int) -> None:
    """Keep the most recently used entries that fit, and drop what killed writers left behind."""
    size = 0
    for path, status in sorted(_files(folder), key=lambda file: file[1].st_mtime_ns, reverse=True):
        if path.suffix == PARTIAL:
            unwanted = time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS
        else:
            size += status.st_size
            unwanted = size > limit
        if unwanted:
            path.unlink(missing_ok=True)


def _files(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for path in folder.glob("*"):
        if path.suffix in (_ENTRY, PARTIAL):
            with contextlib.suppress(FileNotFoundError):  # another process evicted it
                yield path, path.stat()


def _warn(problem: str) -> None:
    warnings.warn(f"{problem} Set CK_MLIR_CACHE_DIR to another folder.", CacheWarning, stacklevel=3)
