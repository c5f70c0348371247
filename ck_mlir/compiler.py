"""The one module that calls `iree-compile`.

The compiler runs in a child process, where a crash or a hang cannot take the interpreter with it.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import platform
import re
import shlex
import signal
import subprocess
import tempfile
import textwrap
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from ck_mlir import cache, settings
from ck_mlir.errors import CompileError

runs = 0
"""How often this process has started the compiler. A cache hit does not count."""
_runs_lock = threading.Lock()

_DUMPS = ("binaries", "configurations", "intermediates")
_DIAGNOSTIC = re.compile(r"\berror:|LLVM ERROR|Assertion .* failed|UNREACHABLE", re.IGNORECASE)


@dataclass(frozen=True, repr=False)
class Binary:
    """A compiled module, and what the compiler made on the way to it."""

    vmfb: bytes
    hsaco: bytes | None  # on AMD targets, the code object inside `vmfb`
    assembly: str | None  # AMD's ISA, PTX or the CPU's assembly; None if the module has no kernel
    llvm_ir: str | None  # after optimization
    configured: str  # every kernel, with the lowering configuration that was really used


def compile_module(mlir: str, flags: Sequence[str]) -> Binary:
    """Compile `mlir`, or fetch the result of an identical compilation from the cache."""
    key = cache_key(mlir, flags)
    if fields := cache.load(key):
        return Binary(**fields)
    with _scratch_folder() as folder:
        dumps = [f"--iree-hal-dump-executable-{kind}-to=." for kind in _DUMPS]
        binary = Binary(
            vmfb=_run(mlir, flags, dumps, folder),
            hsaco=_code_object(folder),
            assembly=_text(folder, "*.rocmasm", "*.ptx", "*.s"),
            llvm_ir=_text(folder, "*.optimized.ll"),
            configured=_text(folder, "configured_*.mlir") or "",
        )
    cache.store(key, asdict(binary))
    return binary


def cache_key(mlir: str, flags: Sequence[str]) -> str:
    return cache.key_of(mlir, *flags, *_implicit_inputs(flags))


def compile_phases(mlir: str, flags: Sequence[str]) -> dict[str, str]:
    """The module after each of IREE's phases, in order, from "input" to "vm". Not cached."""
    flags = [flag for flag in flags if not flag.startswith("--compile-from=")]
    with _scratch_folder() as folder:
        _run(mlir, flags, ["--dump-compilation-phases-to=."], folder)
        files = {tuple(path.name.split(".")[-3:-1]): path for path in folder.glob("*.mlir")}
        in_order = sorted(files, key=lambda number_and_name: int(number_and_name[0]))
        return {name: files[number, name].read_text() for number, name in in_order}


def executable() -> Path:
    """The native compiler, which starts ten times faster than its console script."""
    return _package() / "_mlir_libs" / "iree-compile"


@functools.cache
def _package() -> Path:
    spec = importlib.util.find_spec("iree") and importlib.util.find_spec("iree.compiler")
    if spec is None or spec.origin is None:
        raise CompileError("IREE's compiler is not installed. Run: pip install iree-base-compiler")
    return Path(spec.origin).parent


def _implicit_inputs(flags: Sequence[str]) -> Iterator[str | bytes]:
    """Whatever decides the compiler's output besides the text of the module and the flags."""
    yield _version()
    for flag in flags:
        value = flag.partition("=")[2]
        if value == "host":
            yield _host_cpu()
        elif os.path.isfile(value):  # such as a tuning spec
            yield Path(value).read_bytes()


@functools.cache
def _version() -> str:
    """The file that names the release and its commit."""
    return (_package() / "version.py").read_text()


@functools.cache
def _host_cpu() -> str:
    """The processor's model and features: machines that share a home folder may differ in them."""
    try:
        first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return f"{platform.machine()} {platform.node()}"
    return "\n".join(re.findall(r"^(?:model|cpu family|CPU part|flags|Features|isa).*", first_core, re.M))


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="ck_mlir-") as name:
            yield Path(name)
    except OSError as error:
        raise CompileError(f"cannot run the compiler: {error}") from error


def _run(mlir: str, flags: Sequence[str], dumps: Sequence[str], folder: Path) -> bytes:
    """The compiler's output. The child shares our process group, so Ctrl-C reaches it from any thread."""
    global runs
    timeout = settings.compile_timeout()
    with _runs_lock:
        runs += 1
    # Standard input and relative dump paths keep temporary names out of the output, which is then reproducible.
    command = [str(executable()), "-", *flags, *dumps]
    # IREE pastes its linker's path and the names of its temporary files into a shell command.
    linker = shlex.quote(str(_package() / "_mlir_libs" / "iree-lld"))
    variables = settings.child_environment(TMPDIR=".", IREE_LLVM_EMBEDDED_LINKER_PATH=linker)
    try:
        child = subprocess.run(
            command, input=mlir.encode(), capture_output=True, timeout=timeout, cwd=folder, env=variables
        )
    except subprocess.TimeoutExpired:
        problem = f"did not finish in {timeout:g} s. Set CK_MLIR_COMPILE_TIMEOUT to allow more."
        raise _failure(problem, mlir, flags) from None
    if child.returncode == 0:
        return child.stdout
    outcome = f"crashed ({signal.strsignal(-child.returncode)})" if child.returncode < 0 else "failed"
    raise _failure(f"{outcome}: {_first_diagnostic(child.stderr.decode(errors='replace'))}", mlir, flags)


def _first_diagnostic(log: str) -> str:
    """The line that says what is wrong. The rest is mostly the module again, or a stack dump."""
    lines = [line for line in log.splitlines() if line.strip()] or ["it gave no diagnostic"]
    line = next(filter(_DIAGNOSTIC.search, lines), lines[0])
    return textwrap.shorten(line.replace("<stdin>:", "line ", 1), width=600, placeholder=" ...")


def _failure(problem: str, mlir: str, flags: Sequence[str]) -> CompileError:
    try:
        descriptor, path = tempfile.mkstemp(".mlir", "ck_mlir-failed-")
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(mlir)
    except OSError as error:
        return CompileError(f"iree-compile {problem}\nIts input could not be saved: {error}")
    command = shlex.join([str(executable()), path, *flags, "-o", os.devnull])
    return CompileError(f"iree-compile {problem}\nIts input is in {path}. To reproduce:\n  {command}")


def _code_object(folder: Path) -> bytes | None:
    paths = list(folder.glob("*.hsaco"))
    if len(paths) > 1:
        raise CompileError(
            f"the module has {len(paths)} code objects, and a kernel may have one. "
            "Compile for one chip at a time, and let IREE link the executables."
        )
    return paths[0].read_bytes() if paths else None


def _text(folder: Path, *patterns: str) -> str | None:
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern))
    return "\n".join(path.read_text(errors="replace") for path in paths) or None
