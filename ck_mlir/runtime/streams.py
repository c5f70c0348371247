"""Launching kernels straight on another library's stream.

IREE runs on a stream of its own, which only the host can order against the caller's. Kernels whose grids and
arguments we know need no such round trip.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Sequence
from ctypes import c_void_p
from typing import Any, NamedTuple

from ck_mlir.runtime.device import Device
from ck_mlir.runtime.memory import GpuMemory

_MAX_DYNAMIC_SHARED_BYTES = 8  # CUDA's function attribute


class Shape(NamedTuple):
    """One launch. A grid that is too long for x goes on along y."""

    symbol: str
    grid: int
    threads: int
    dynamic_lds_bytes: int
    grid_y: int = 1


class Launches:
    """Kernels of one HSACO or PTX that run in order, and all take the same `count` arguments."""

    def __init__(self, device: Device, code: bytes, shapes: Sequence[Shape], count: int) -> None:
        memory = device._memory
        assert isinstance(memory, GpuMemory)
        self._device, self._memory, self._library = device, memory, memory.library
        self._launch = "ModuleLaunchKernel" if self._library.is_hip else "LaunchKernel"
        with device._turn(f"{device.name} cannot load the kernels"), device._watch():
            self._calls = [
                (_function(memory, code, symbol, lds), grid, grid_y, 1, threads, 1, 1, lds)
                for symbol, grid, threads, lds, grid_y in shapes
                if grid
            ]
        # The driver reads as many bytes of each slot as the parameter has, and all our GPUs are little-endian.
        self._slots = (ctypes.c_uint64 * count)()
        self._pointers = (c_void_p * count)(*(ctypes.addressof(self._slots) + 8 * i for i in range(count)))
        self._lock = threading.Lock()

    @staticmethod
    def load(device: Device, code: bytes) -> None:
        """The slow part of making one, which several threads may do at once."""
        memory = device._memory
        assert isinstance(memory, GpuMemory)
        with memory.current(), device._watch():
            _module(memory, code)

    def queue(self, stream: int, arguments: list[Any], wait: bool) -> list[Any] | None:
        """Arguments are addresses and 32-bit words. The result is that of `Module.call`."""
        handle = c_void_p(stream)
        with self._memory.current(), self._device._watch() as reports:
            with self._lock:
                self._slots[:] = arguments
                for call in self._calls:
                    self._library.call(self._launch, *call, handle, self._pointers, None)
            if wait:
                self._library.call("StreamSynchronize", handle)
        return reports


@functools.cache
def _function(memory: GpuMemory, code: bytes, symbol: str, dynamic_lds_bytes: int) -> c_void_p:
    function = c_void_p(memory.library.pointer("ModuleGetFunction", _module(memory, code), symbol.encode()))
    if dynamic_lds_bytes:
        memory.library.call("FuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, dynamic_lds_bytes)
    return function


@functools.cache
def _module(memory: GpuMemory, code: bytes) -> c_void_p:
    """Never unloaded: a stream or a captured graph may hold its kernels for longer than we do."""
    return c_void_p(memory.library.pointer("ModuleLoadData", code))
