"""Every stage of a kernel as a numbered file, for people to read."""

from __future__ import annotations

from pathlib import Path

from ck_mlir import compiler
from ck_mlir.artifacts.parts import Parts
from ck_mlir.errors import Error


def write(folder: Path, parts: Parts) -> list[Path]:
    program, binary = parts.program, parts.binary
    if not program.stages:
        raise Error("a loaded kernel has no stages to dump. Dump ck.compile(kernel.mlir, kernel.target, ...).")
    phases = compiler.compile_phases(program.module, program.flags)
    contents = {
        **{f"{name}.mlir": text for name, text in {"linalg": parts.linalg, **program.stages}.items()},
        **{f"iree-{name}.mlir": text for name, text in phases.items()},
        "llvm.ll": binary.llvm_ir,
        "isa.ptx" if program.target.family == "hopper" else "isa.s": binary.assembly,
        "kernel.hsaco": binary.hsaco,
        "module.vmfb": binary.vmfb,
    }
    files = {name: x.encode() if isinstance(x, str) else x for name, x in contents.items() if x}
    paths = [folder / f"{number:02}-{name}" for number, name in enumerate(files)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, content in zip(paths, files.values(), strict=True):
            path.write_bytes(content)
    except OSError as error:
        raise Error(f"cannot write the dump to {folder}: {error.strerror}. Choose another folder.") from None
    return paths
