"""A kernel's C header, compiled over a driver that only notes launches, and called from Python."""

import ctypes
import re
import shutil
import subprocess
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import NamedTuple

import pytest

import ck_mlir as ck
from ck_mlir import dialects, pipelines
from ck_mlir.compiler import Binary
from ck_mlir.targets import as_target
from support import ROOT

BAD_SIZE, TOO_LARGE, BAD_POINTER, OVERLAP, BAD_WORKSPACE, NO_ROOM = range(-1, -7, -1)
WORKSPACE, STREAM = 2**46, 0x5EA0
HIP_INCLUDE = f"-I{ROOT / 'tests' / 'real_hip' / 'include'}"
WARNINGS = ["-pedantic", "-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-Wcast-qual", "-Wundef", "-Werror"]
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc, for cuda.h")


def uncompiled(op, target="gfx942", schedule="default"):
    """A kernel with all its launches, and a few bytes in place of machine code."""
    linalg, described = (op, None) if isinstance(op, str) else (dialects.build(op), op)
    program = pipelines.lower(linalg, as_target(target), ck.Schedule.parse(schedule))
    code = (b"hsaco", None) if program.target.is_amd else (None, "ptx")
    return ck.Kernel(described, linalg, program, Binary(linalg.encode(), *code, None, ""))


class Launch(NamedTuple):
    symbol: str
    x: int
    y: int
    threads: int
    lds_bytes: int
    parameters: list[int]


class Header:
    def __init__(self, kernel, folder):
        self.program = program = kernel._program
        kernel.save(folder, header="k")
        # Undefined behaviour, such as a signed overflow, then ends the process.
        flags = ["-fPIC", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error", "-fno-semantic-interposition"]
        command = ["cc", HIP_INCLUDE, *flags] if program.target.is_amd else ["nvcc", "-Xcompiler", ",".join(flags)]
        command += ["-shared", "-Xlinker", "-Bsymbolic", "-I.", *["-DGROUPED"] * program.signature.grouped]
        subprocess.run([*command, ROOT / "tests/artifacts/header/recorder.c", "-o", "k.so"], cwd=folder, check=True)
        self._library = ctypes.CDLL(str(folder / "k.so"))

        members = re.search(r"struct k_arguments \{(.*?)\n\}", (folder / "kernel.h").read_text(), re.S)[1]
        self.members = {name: kind for kind, name in re.findall(r"(\w+) \*?(\w+);", members)}
        fields = [(name, _C_TYPES.get(x) or getattr(ctypes, f"c_{x[:-2]}")) for name, x in self.members.items()]
        self._struct = type("Arguments", (ctypes.Structure,), {"_fields_": fields})
        self._callbacks = {"on_launch": _ON_LAUNCH(self._note_launch), "on_upload": _ON_UPLOAD(self._note_upload)}
        for name, callback in self._callbacks.items():
            c_void_p.in_dll(self._library, name).value = ctypes.cast(callback, c_void_p).value

    def setting(self, name):
        return c_int.in_dll(self._library, name)

    def workspace_bytes(self, *groups):
        """The error, and the bytes."""
        size = c_size_t()
        return self._library.workspace_bytes(*self._given(groups), ctypes.byref(size)), size.value

    def launch(self, *groups, workspace=WORKSPACE, size=2**44):
        """Each group has the struct's members by name. Returns the error, and sets `launches` and `table`."""
        self.launches, self.table, self._streams = [], None, set()
        error = self._library.launch(*self._given(groups), c_void_p(workspace), c_size_t(size), c_void_p(STREAM))
        assert self._streams <= {STREAM} and not (error < 0 and (self.launches or self.table))
        return error

    def _given(self, groups):
        assert all(group.keys() == self.members.keys() for group in groups), list(self.members)
        return (self._struct * len(groups))(*(self._struct(**x) for x in groups)), c_size_t(len(groups))

    def _note_launch(self, symbol, x, y, threads, lds_bytes, stream, pointers):
        (entry,) = (e for e in self.program.entries for each in e.dispatches if each.symbol == symbol.decode())
        kinds = [c_uint if each.words else c_uint64 for each in entry.arguments for _ in range(each.words or 1)]
        parameters = [kind.from_address(pointers[i]).value for i, kind in enumerate(kinds)]
        self.launches.append(Launch(symbol.decode(), x, y, threads, lds_bytes, parameters))
        self._streams.add(stream)

    def _note_upload(self, destination, source, size):
        self.table = destination, source[: size // 8]


_C_TYPES = {"void": c_void_p, "float": ctypes.c_float, "double": ctypes.c_double, "bool": ctypes.c_bool}
_ON_LAUNCH = ctypes.CFUNCTYPE(None, c_char_p, *[c_uint] * 4, c_void_p, POINTER(c_void_p))
_ON_UPLOAD = ctypes.CFUNCTYPE(None, c_uint64, POINTER(c_uint64), c_size_t)
