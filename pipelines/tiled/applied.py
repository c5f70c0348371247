"""After compiling: is the machine code what the schedule asked for?"""

from __future__ import annotations

import re

from ck_mlir.code_object import read_code_object
from ck_mlir.errors import CompileError
from ck_mlir.pipelines.program import Compiled, Dispatch, Program


def check_applied(program: Program, binary: Compiled) -> None:
    for dispatch in (x for entry in program.entries for x in entry.dispatches):
        if program.target.is_amd:
            _check_amd(dispatch, binary)
        else:
            _check_ptx(dispatch, binary.assembly or "")


def _check_amd(dispatch: Dispatch, binary: Compiled) -> None:
    code = read_code_object(binary.hsaco or b"").kernels.get(dispatch.symbol)
    _require(code is not None, dispatch, "its kernel")
    assert code
    _require(tuple(code.workgroup_size) == (dispatch.threads, 1, 1), dispatch, f"{dispatch.threads} threads")
    _require(code.lds_bytes == dispatch.lds_bytes, dispatch, f"{dispatch.lds_bytes} bytes of LDS")
    if mma := dispatch.mma:
        listing = _listing(binary.assembly or "", f"\n{dispatch.symbol}:", ".Lfunc_end")
        found = re.search(rf"v_(mfma|mfma_scale|wmma)_\w\d\d_{mma.m}x{mma.n}x{mma.k}\D", listing)
        _require(found is not None, dispatch, f"the matrix instruction {mma.shape}")


def _check_ptx(dispatch: Dispatch, ptx: str) -> None:
    listing = _listing(ptx, f".entry {dispatch.symbol}(", ".entry")
    _require(f".maxntid {dispatch.threads}," in listing, dispatch, f"{dispatch.threads} threads")
    if mma := dispatch.mma:
        _require(f"aligned.m{mma.m}n{mma.n}k{mma.k}." in listing, dispatch, f"the wgmma {mma.shape}")


def _listing(assembly: str, start: str, end: str) -> str:
    return assembly.partition(start)[2].partition(end)[0]


def _require(holds: bool, dispatch: Dispatch, what: str) -> None:
    if not holds:
        raise CompileError(
            f"the compiler did not apply the schedule: {dispatch.symbol} lacks {what}. Please report this."
        )
