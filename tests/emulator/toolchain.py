"""Makes real code objects for the emulator's tests, from assembly or LLVM IR."""

import ctypes
import functools
import subprocess
import tempfile
from ctypes import byref, c_char_p, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

import numpy as np
from iree.compiler.tools.binaries import find_tool

from ck_mlir import emulator
from ck_mlir.emulator.chips import CHIP_TABLE
from ck_mlir.emulator.disassembler import llvm

# One for each instruction set and ABI. The rest differ from these only in size.
UNLIKE_CHIPS = ("gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201")
TRIPLE = b"amdgcn-amd-amdhsa"
LANE = np.arange(64)
LDS_BYTES = 4096
_WORKGROUP = {"gfx908": "s6", "gfx90a": "s6", "gfx1100": "s15", "gfx1201": "ttmp9"}
_DRAIN = {"gfx1201": "s_wait_loadcnt_dscnt 0; s_wait_kmcnt 0"}


def _call(name: str, *arguments: object) -> c_void_p:
    function = llvm()[name]
    function.restype = c_void_p
    return c_void_p(function(*arguments))


@functools.cache
def _target_machine(chip: str) -> c_void_p:
    for part in ("Target", "AsmPrinter", "AsmParser"):
        _call(f"LLVMInitializeAMDGPU{part}")
    target = _call("LLVMGetTargetFromName", b"amdgcn")
    optimize, position_independent, default_code_model = 2, 2, 0
    return _call(
        "LLVMCreateTargetMachine",
        target,
        TRIPLE,
        chip.encode(),
        b"+real-true16" if chip.startswith(("gfx11", "gfx12")) else b"",
        optimize,
        position_independent,
        default_code_model,
    )


def _object_file(chip: str, ir: str) -> bytes:
    context, module, output, message = _call("LLVMContextCreate"), c_void_p(), c_void_p(), c_char_p()
    errors = []

    @ctypes.CFUNCTYPE(None, c_void_p, c_void_p)
    def note(diagnostic: int, _: int) -> None:
        if llvm().LLVMGetDiagInfoSeverity(c_void_p(diagnostic)) == 0:
            errors.append(ctypes.string_at(_call("LLVMGetDiagInfoDescription", c_void_p(diagnostic))))

    _call("LLVMContextSetDiagnosticHandler", context, note, None)
    text = f'target triple = "{TRIPLE.decode()}"\n{ir}'.encode()
    source = _call("LLVMCreateMemoryBufferWithMemoryRangeCopy", text, c_size_t(len(text)), b"test")
    assert not llvm().LLVMParseIRInContext(context, source, byref(module), byref(message)), message.value
    _call("LLVMTargetMachineEmitToMemoryBuffer", _target_machine(chip), module, 1, byref(message), byref(output))
    assert not errors, errors
    result = ctypes.string_at(_call("LLVMGetBufferStart", output), _call("LLVMGetBufferSize", output).value or 0)
    _call("LLVMContextDispose", context)
    return result


def compile_ir(ir: str, chip: str) -> bytes:
    """An HSACO of the kernels in a module of LLVM IR."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.o").write_bytes(_object_file(chip, ir))
        subprocess.run(
            [find_tool("iree-lld"), "-flavor", "gnu", "-shared", "in.o", "-o", "out"], cwd=folder, check=True
        )
        return Path(folder, "out").read_bytes()


def assemble(code: str, chip: str = "gfx942") -> bytes:
    """An HSACO whose kernel, of two pointers, is `code`, with lines parted by newlines or semicolons.

    It starts with the address of its arguments in s[0:1] and its workgroup's x in s2;
    before gfx942, with scratch's descriptor in s[0:3] and those two in s[4:5] and s6.
    On RDNA, x is where `_WORKGROUP` says.
    """
    unused = ("dispatch-ptr", "queue-ptr", "dispatch-id", "implicitarg-ptr", "flat-scratch-init")
    attributes = " ".join(f'"amdgpu-no-{name}"' for name in unused)
    # LLVM's C interface has no assembler, so this goes by way of inline assembly.
    escaped = f"{code}; s_endpgm".replace(";", "\n").replace('"', "\\22")
    return compile_ir(
        f"""define amdgpu_kernel void @test(ptr addrspace(1) %a, ptr addrspace(1) %b) {attributes} {{
          %scratch = alloca [64 x i8], addrspace(5)
          call void asm sideeffect "{escaped}", "~{{v0}}"()
          call void asm sideeffect "", "{{v0}}"(ptr addrspace(5) %scratch)
          ret void
        }}""",
        chip,
    )


def dwords(value: object) -> np.ndarray:
    """[registers, threads or 1]: a Python float as f32, an int as 32 bits, and numpy values as they are."""
    array = np.atleast_1d(np.float32(value) if type(value) is float else value)
    if not isinstance(value, np.generic | np.ndarray) and array.dtype.kind == "i":
        array = array.astype(np.uint32)
    if array.itemsize < 4:
        array = array.view(f"u{array.itemsize}").astype(np.uint32)
    return np.ascontiguousarray(array).view(np.uint32).reshape(len(array), -1).T


class Result(NamedTuple):
    v: np.ndarray  # The registers v0 to v31, as [register, thread].
    report: emulator.LaunchReport


def run(
    code: str,
    chip: str = "gfx942",
    *,
    memory: np.ndarray | None = None,
    waves: int = 1,
    groups: int = 1,
    options: emulator.Options | None = None,
    **inputs: object,
) -> Result:
    """Run a snippet with inputs such as `v1=2.5`. A wider value fills the following registers too.

    The snippet finds `memory`'s address in s[16:17] and a descriptor of it in s[16:19], its
    workgroup in s20 and its thread in v40. It must leave s[24:27] and v41 alone.
    """
    memory = np.zeros(1, np.uint32) if memory is None else memory
    threads = CHIP_TABLE[chip].wave_size * waves
    drain = _DRAIN.get(chip, "s_waitcnt vmcnt(0) lgkmcnt(0)")
    registers = np.zeros((groups * threads, 32), np.uint32)
    for name, value in inputs.items():
        columns = dwords(value).T
        registers[:, int(name[1:]) : int(name[1:]) + columns.shape[1]] = columns
    first = 4 if chip in ("gfx908", "gfx90a") else 0
    quads = [(f"v[{r}:{r + 3}]", f"s[24:25] offset:{4 * r}") for r in range(0, 32, 4)]
    hsaco = assemble(
        f"""s_load_dwordx2 s[24:25], s[{first}:{first + 1}], 0
        s_load_dwordx2 s[16:17], s[{first}:{first + 1}], 8
        s_mov_b32 s18, {memory.nbytes}; s_mov_b32 s19, 0x31027000; s_mov_b32 s20, {_WORKGROUP.get(chip, "s2")}
        v_mov_b32 v40, v0; s_mul_i32 s26, s20, {threads}; v_add_lshl_u32 v41, v0, s26, 7
        {drain}
        {";".join(f"global_load_dwordx4 {data}, v41, {base}" for data, base in quads)}
        {drain}
        {code}
        s_mov_b64 exec, -1; {drain}
        {";".join(f"global_store_dwordx4 v41, {data}, {base}" for data, base in quads)}""",
        chip,
    )
    report = emulator.launch(
        hsaco,
        [registers, memory],
        grid=(groups,),
        block=(threads,),
        dynamic_lds_bytes=LDS_BYTES,
        options=options,
    )
    return Result(registers.T, report)


def check(code: str, expected: object, chip: str = "gfx950", **inputs: object) -> None:
    """Assert that a snippet leaves these bits in v0, and in the following registers if they are wider."""
    wanted = dwords(expected)
    got = run(code, chip, **inputs).v[: len(wanted)]  # type: ignore[arg-type]
    np.testing.assert_array_equal(got, np.broadcast_to(wanted, got.shape))
