"""Turns machine code into text with LLVM's disassembler."""

import ctypes
import functools
import importlib.metadata
import threading
from collections.abc import Iterator
from typing import NamedTuple

from ck_mlir.code_object import KernelCode, read_code_object
from ck_mlir.errors import DeviceError

_LONGEST_INSTRUCTION = 20  # Bytes, on any AMD GPU.
_RDNA_VOP3 = (0b110101, 0b110011)  # The top six bits of VOP3 and VOP3P.
_INLINE_ZERO = 0x80
_lock = threading.Lock()  # An LLVM disassembler serves one thread at a time.


class Instruction(NamedTuple):
    """One machine instruction. Addresses are the code object's own, as llvm-objdump prints them."""

    address: int
    size: int
    mnemonic: str
    text: str
    target: int | None = None  # Where a branch goes.

    def __str__(self) -> str:
        return f"`{self.text}` at pc {self.address:#x}"


def disassemble(hsaco: bytes) -> dict[str, list[Instruction]]:
    """The instructions of each kernel in a code object."""
    code_object = read_code_object(hsaco)
    return {name: disassemble_kernel(code, code_object.chip) for name, code in code_object.kernels.items()}


def disassemble_kernel(kernel: KernelCode, chip: str) -> list[Instruction]:
    """A word that is no instruction on this chip comes back as `.long`."""
    instructions = []
    buffer = ctypes.create_string_buffer(512)
    offset = 0
    with _lock:
        decode, context = llvm().LLVMDisasmInstruction, _context(chip)
        while offset < len(kernel.code):
            address, code = kernel.address + offset, kernel.code[offset : offset + _LONGEST_INSTRUCTION]
            for spelling in _spellings(code, chip):
                if size := decode(context, spelling, len(code), address, buffer, len(buffer)):
                    break
            text = buffer.value.decode().strip() if size else f".long 0x{code[3::-1].hex()}"
            mnemonic, size = text.partition(" ")[0], size or 4
            target = None
            if mnemonic.startswith(("s_branch", "s_cbranch")):
                target = address + size + 4 * int.from_bytes(code[:2], "little", signed=True)
            instructions.append(Instruction(address, size, mnemonic, text, target))
            offset += size
    return instructions


def _spellings(code: bytes, chip: str) -> Iterator[bytes]:
    """On RDNA, newer compilers fill unused source fields with the constant 0. This disassembler wants them empty."""
    yield code
    if chip.startswith("gfx1") and len(code) >= 8 and code[3] >> 2 in _RDNA_VOP3:
        sources = int.from_bytes(code[4:8], "little")
        for shift in (18, 9, 0):
            if sources >> shift & 0x1FF != _INLINE_ZERO:
                return
            sources ^= _INLINE_ZERO << shift
            yield code[:4] + sources.to_bytes(4, "little") + code[8:]


@functools.cache
def llvm() -> ctypes.CDLL:
    """AMD's build of LLVM. IREE's own does not export a disassembler."""
    try:
        path = importlib.metadata.distribution("rocm-llvm-python").locate_file("rocm/llvm/librocmllvm.so")
        library = ctypes.CDLL(str(path))
    except (importlib.metadata.PackageNotFoundError, OSError) as error:
        raise DeviceError(
            f"LLVM's disassembler did not load ({error}). It needs Linux on x86-64, the system's libz and "
            "libzstd, and `pip install rocm-llvm-python`."
        ) from error
    for part in ("TargetInfo", "TargetMC", "Disassembler"):
        library[f"LLVMInitializeAMDGPU{part}"]()
    pointer, text, size = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t
    library.LLVMCreateDisasmCPUFeatures.restype = pointer
    library.LLVMDisasmInstruction.restype = size
    library.LLVMDisasmInstruction.argtypes = [pointer, text, size, size, text, size]
    return library


@functools.cache
def _context(chip: str) -> int:
    # Without this, the high half of a register would be printed as a register 128 further on.
    features = b"+real-true16" if chip.startswith(("gfx11", "gfx12")) else b""
    context = llvm().LLVMCreateDisasmCPUFeatures(b"amdgcn-amd-amdhsa", chip.encode(), features, None, 0, None, None)
    if not context:
        raise DeviceError(f"LLVM has no disassembler for {chip}.")
    return context
