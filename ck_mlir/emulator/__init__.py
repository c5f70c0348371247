"""Runs AMD GPU machine code on the CPU, instruction by instruction, and checks it as it goes.

There are two ways in: `launch` runs one kernel of an HSACO on numpy arrays, and `hip_library`
stands in for libamdhip64 under a HIP client such as IREE. See docs/emulator.md.
"""

from ck_mlir.emulator.chips import CHIPS
from ck_mlir.emulator.direct import launch
from ck_mlir.emulator.disassembler import Instruction, disassemble
from ck_mlir.emulator.hip import HipLibrary, hip_library
from ck_mlir.emulator.report import LaunchReport, Options

__all__ = [
    "CHIPS",
    "HipLibrary",
    "Instruction",
    "LaunchReport",
    "Options",
    "disassemble",
    "hip_library",
    "launch",
]
