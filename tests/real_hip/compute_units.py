"""The process that runs the stand-in driver's dispatch packets on the emulator. driver/kernels.c is the other end.

Usage: compute_units.py LOG. Each launch adds a line to LOG. A fault ends the process, with the emulator's message.
"""

import ctypes
import json
import mmap
import os
import struct
import sys

from ck_mlir.emulator import Options
from ck_mlir.emulator.dispatch import Dispatch
from ck_mlir.emulator.program import load_module

SOCKET, MEMORY_FILE = 0, 1
MEMORY_START, MEMORY_END = 2**36, 2**37  # as in driver/driver.h
# An hsa_kernel_dispatch_packet_t, where its code object is loaded, the bytes of that file, and a count of allocations.
REQUEST = struct.Struct("<4x3H2x3I2I2Q16x3Q")
ALLOCATION = struct.Struct("<2Q")
DESCRIPTOR = struct.Struct("<16xq")  # how far a kernel's code is from its descriptor


def map_memory():
    """At the addresses that it has in the other process. Python's own mmap cannot be told where."""
    call = ctypes.CDLL(None).mmap
    call.restype = ctypes.c_size_t
    call.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_int64]
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address = call(MEMORY_START, MEMORY_END - MEMORY_START, access, mmap.MAP_SHARED, MEMORY_FILE, MEMORY_START)
    assert address == MEMORY_START, "the GPU's addresses are taken"


def run(request, requests):
    *shape, scratch_bytes, lds_bytes, descriptor, argument_block, load_address, file_bytes, count = request
    module = load_module(requests.read(file_bytes))
    allocations = list(ALLOCATION.iter_unpack(requests.read(count * ALLOCATION.size)))

    (distance,) = DESCRIPTOR.unpack(ctypes.string_at(descriptor, DESCRIPTOR.size))
    (program,) = (x for x in module.programs.values() if load_address + x.kernel.address == descriptor + distance)
    kernel, block, threads = program.kernel, shape[:3], shape[3:]
    assert ctypes.string_at(descriptor + distance, len(kernel.code)) == kernel.code, "ROCr loaded other code"
    assert scratch_bytes >= kernel.scratch_bytes and lds_bytes >= kernel.lds_bytes, "the packet reserves too little"
    assert not any(total % size for total, size in zip(threads, block, strict=True)), "a workgroup is not whole"

    grid = [total // size for total, size in zip(threads, block, strict=True)]
    arguments = [ctypes.string_at(argument_block + x.offset, x.size) for x in program.parameters]
    Dispatch(program, grid, block, arguments, lds_bytes - kernel.lds_bytes).run(allocations, Options())
    return {"name": kernel.name, "grid": grid}


def main(log):
    map_memory()
    with open(SOCKET, "rb") as requests:
        while request := requests.read(REQUEST.size):
            launch = run(REQUEST.unpack(request), requests)
            with open(log, "a") as file:
                print(json.dumps(launch), file=file)
            os.write(SOCKET, b"\0")


if __name__ == "__main__":
    main(*sys.argv[1:])
