"""A kernel as a folder of files."""

from __future__ import annotations

import contextlib
import hashlib
import re
from pathlib import Path

from ck_mlir.artifacts import header, manifest, upgrades
from ck_mlir.artifacts.documents import Format
from ck_mlir.artifacts.parts import Parts
from ck_mlir.compiler import Binary
from ck_mlir.errors import DeviceError, Error
from ck_mlir.files import replace_file

_FORMAT = Format("ck_mlir kernel", 3, "Pass a folder that kernel.save wrote, or save the kernel again.")
_MANIFEST, _VMFB, _HSACO, _PTX, _MLIR = (f"kernel.{suffix}" for suffix in ("json", "vmfb", "hsaco", "ptx", "mlir"))
_HEADER = "kernel.h"
# The words of /proc/cpuinfo that name instructions which a compiler may use.
_INSTRUCTION_SET = re.compile(r"(?:avx|amx|sse|ssse|fma|f16c|bmi|gfni|asimd|sve|sme|fphp|bf16|i8mm)\w*")


def write(folder: Path, parts: Parts, header_name: str | None = None) -> None:
    source = None if header_name is None else header.write(parts, header_name)
    family, binary = parts.program.target.family, parts.binary
    ptx = binary.assembly.encode() if family == "hopper" and binary.assembly else None
    contents = {_VMFB: binary.vmfb, _HSACO: binary.hsaco, _PTX: ptx, _MLIR: parts.linalg.encode()}
    files = {name: content for name, content in contents.items() if content}
    body = {
        "op": parts.title,
        "files": {name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
        "cpu_features": sorted(_cpu_features()) if family == "cpu" else [],
        "in_place": sorted(parts.in_place),
        **manifest.describe(parts.program),
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _replace_header(folder / _HEADER, source)
        for name in contents.keys() - files.keys():  # of a kernel for another target
            (folder / name).unlink(missing_ok=True)
        for name, content in files.items():
            replace_file(folder / name, content)
        _FORMAT.write(folder / _MANIFEST, body)
    except OSError as error:
        raise Error(f"cannot save the kernel in {folder}: {error.strerror}. Choose another folder.") from None


def _replace_header(path: Path, source: bytes | None) -> None:
    """An earlier kernel's header must not outlive it. A file of that name that we did not write is the user's."""
    is_foreign = path.exists() and not (path.is_file() and header.is_written_by_us(path.read_bytes()))
    if source and is_foreign:
        raise Error(f"{path} exists, and kernel.save did not write it. Move it, or choose another folder.")
    if source:
        replace_file(path, source)
    elif not is_foreign:
        path.unlink(missing_ok=True)


def read(folder: Path) -> Parts:
    with _FORMAT.reading(folder / _MANIFEST) as fields:
        digests = fields["files"]
        files = {
            name: _checked(folder / name, digests[name]) for name in (_VMFB, _HSACO, _PTX, _MLIR) if name in digests
        }
        if missing := set(fields["cpu_features"]) - _cpu_features():
            raise DeviceError(
                f"{folder} was compiled for a processor with {', '.join(sorted(missing))}, which this one lacks. "
                f"Compile its {_MLIR} on this machine."
            )
        binary = Binary(files[_VMFB], files.get(_HSACO), files.get(_PTX, b"").decode() or None, None, "")
        program = manifest.restore(upgrades.of_manifest(fields))
        return Parts(files[_MLIR].decode(), program, binary, fields["op"], frozenset(fields["in_place"]))


def _checked(path: Path, digest: str) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise _FORMAT.refusal(path, f"cannot be read: {error.strerror}") from None
    if hashlib.sha256(content).hexdigest() != digest:
        raise _FORMAT.refusal(path, f"is damaged, or belongs to another kernel than {_MANIFEST}")
    return content


def _cpu_features() -> set[str]:
    """CPU kernels use all the instructions of the machine that compiled them, and would crash a lesser one."""
    with contextlib.suppress(OSError):
        if line := re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M):
            return set(filter(_INSTRUCTION_SET.fullmatch, line[1].split()))
    return set()
