"""The one module that reads or sets the environment. Every value is read when it is used."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from ck_mlir.errors import Error

_HIP_PATH = "IREE_HIP_DYLIB_PATH"


def cache_dir() -> Path:
    """Where compiled kernels are kept."""
    chosen = os.environ.get("CK_MLIR_CACHE_DIR")
    return Path(os.path.expanduser(chosen)).absolute() if chosen else platformdirs.user_cache_path("ck_mlir")


def cache_bytes() -> int:
    """The size above which the cache evicts. With 0 it stores nothing."""
    text = os.environ.get("CK_MLIR_CACHE_BYTES", "").strip()
    if not text:
        return 1 << 30
    if not text.isdecimal():
        raise Error(f"CK_MLIR_CACHE_BYTES={text} is not a whole number of bytes. Try {1 << 30}, or unset it.")
    return int(text)


def compile_timeout() -> float:
    """The seconds that one run of the compiler may take."""
    text = os.environ.get("CK_MLIR_COMPILE_TIMEOUT", "").strip()
    if not text:
        return 300.0
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e6:
        raise Error(
            f"CK_MLIR_COMPILE_TIMEOUT={text} is not a number of seconds above 0 and up to 1000000. "
            "Try 300, or unset it."
        )
    return seconds


def child_environment(**changes: str) -> dict[str, str]:
    """Our environment for a child process, with those variables set."""
    return {**os.environ, **changes}


def hip_libraries() -> list[str]:
    """The HIP libraries that the user chose in IREE's way: folders and `file:` paths between semicolons."""
    entries = filter(None, os.environ.get(_HIP_PATH, "").split(";"))
    return [e.removeprefix("file:") if e.startswith("file:") else f"{e}/libamdhip64.so" for e in entries]


def rocm_dir() -> Path:
    """Where ROCm is installed, if it is."""
    return Path(os.environ.get("ROCM_PATH") or "/opt/rocm")


@contextmanager
def iree_hip_library(path: str) -> Iterator[None]:
    """Make a hip driver that IREE creates in this block load `path`.

    IREE's flag for this can only be appended to, so it cannot give two drivers different libraries.
    """
    previous = os.environ.get(_HIP_PATH)
    os.environ[_HIP_PATH] = f"file:{path}"
    try:
        yield
    finally:
        if previous is None:
            del os.environ[_HIP_PATH]
        else:
            os.environ[_HIP_PATH] = previous
