"""Reads an HSACO, the ELF file that holds an AMD GPU's machine code.

The layouts are those of LLVM's "User Guide for AMDGPU Backend", code object versions 4 to 6.
"""

import io
import struct
from dataclasses import dataclass, field
from typing import Any

import msgpack
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from ck_mlir.errors import DeviceError

_METADATA_NOTE = 32  # NT_AMDGPU_METADATA


@dataclass(frozen=True)
class Argument:
    """One slot of a kernel's argument block."""

    offset: int
    size: int
    kind: str  # "global_buffer", "by_value", "hidden_block_count_x", ...

    @property
    def hidden(self) -> bool:
        """Whether the runtime fills this slot, rather than the caller."""
        return self.kind.startswith("hidden_")


@dataclass(frozen=True)
class Descriptor:
    """The words of a kernel descriptor that say how a wave starts."""

    rsrc1: int
    rsrc2: int
    properties: int
    preload: int


@dataclass(frozen=True)
class KernelCode:
    """One kernel: what it needs of the chip, how it is called, and its machine code."""

    name: str
    vgprs: int  # Includes the AGPRs on chips where the two share a register file.
    agprs: int
    sgprs: int
    lds_bytes: int
    scratch_bytes: int  # Per lane.
    workgroup_size: tuple[int, int, int]  # (limit, 1, 1) if the kernel leaves the shape to the launch.
    fixed_workgroup_size: bool
    wave_size: int
    arguments: tuple[Argument, ...]
    argument_bytes: int
    descriptor: Descriptor
    address: int
    code: bytes = field(repr=False)


@dataclass(frozen=True)
class Segment:
    """Code or data that a loader places `address` bytes past the start of the image."""

    address: int
    data: bytes = field(repr=False)


@dataclass(frozen=True)
class CodeObject:
    """The kernels of one HSACO, and the image that holds their code and constants."""

    chip: str
    kernels: dict[str, KernelCode]
    segments: tuple[Segment, ...]


def read_code_object(hsaco: bytes) -> CodeObject:
    """Parse an HSACO. Raises `DeviceError` if the bytes are anything else."""
    try:
        return _parse(ELFFile(io.BytesIO(hsaco)))
    except (ELFError, LookupError, ValueError, struct.error) as error:
        raise DeviceError(f"These {len(hsaco)} bytes are not an AMD GPU code object: {error}") from error


def _parse(elf: ELFFile) -> CodeObject:
    if elf["e_machine"] != "EM_AMDGPU":
        raise ValueError(f"the machine is {elf['e_machine']}")
    metadata = _metadata(elf)
    symbols = _symbols(elf)
    segments = tuple(
        Segment(segment["p_vaddr"], segment.data().ljust(segment["p_memsz"], b"\0"))
        for segment in elf.iter_segments("PT_LOAD")
    )
    kernels = {entry[".name"]: _kernel(entry, symbols) for entry in metadata["amdhsa.kernels"]}
    target = metadata["amdhsa.target"]  # Such as "amdgcn-amd-amdhsa--gfx942:xnack-".
    return CodeObject(target[target.index("gfx") :].partition(":")[0], kernels, segments)


def _metadata(elf: ELFFile) -> dict[str, Any]:
    for section in elf.iter_sections("SHT_NOTE"):
        for note in section.iter_notes():
            if note["n_name"] == "AMDGPU" and note["n_type"] == _METADATA_NOTE:
                return msgpack.unpackb(note["n_descdata"])
    raise ValueError("it has no metadata note")


def _symbols(elf: ELFFile) -> dict[str, tuple[int, bytes]]:
    """The address and the contents of each exported symbol."""
    symbols = {}
    for table in elf.iter_sections("SHT_DYNSYM"):
        for symbol in table.iter_symbols():
            if isinstance(symbol["st_shndx"], int):
                section = elf.get_section(symbol["st_shndx"])
                start = symbol["st_value"] - section["sh_addr"]
                symbols[symbol.name] = symbol["st_value"], section.data()[start : start + symbol["st_size"]]
    return symbols


def _kernel(entry: dict[str, Any], symbols: dict[str, tuple[int, bytes]]) -> KernelCode:
    address, code = symbols[entry[".name"]]
    _, descriptor = symbols[entry[".symbol"]]
    x, y, z = entry.get(".reqd_workgroup_size", (entry[".max_flat_workgroup_size"], 1, 1))
    return KernelCode(
        name=entry[".name"],
        vgprs=entry[".vgpr_count"],
        agprs=entry.get(".agpr_count", 0),
        sgprs=entry[".sgpr_count"],
        lds_bytes=entry[".group_segment_fixed_size"],
        scratch_bytes=entry[".private_segment_fixed_size"],
        workgroup_size=(x, y, z),
        fixed_workgroup_size=".reqd_workgroup_size" in entry,
        wave_size=entry[".wavefront_size"],
        arguments=tuple(Argument(a[".offset"], a[".size"], a[".value_kind"]) for a in entry.get(".args", ())),
        argument_bytes=entry[".kernarg_segment_size"],
        descriptor=Descriptor(*struct.unpack_from("<IIHH", descriptor, 48)),
        address=address,
        code=code,
    )
