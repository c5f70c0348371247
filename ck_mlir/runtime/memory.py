"""Allocation and copies, on the host and through a GPU vendor's library.

These bypass IREE, whose Python API stages every copy in freshly pinned memory, and whose CUDA driver
allocates in whichever context the calling thread happens to have.
"""

from __future__ import annotations

import ctypes
import weakref
from contextlib import AbstractContextManager, nullcontext, suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Protocol

from ck_mlir.dlpack import HOST_ALIGNMENT, aligned_bytes
from ck_mlir.errors import DeviceError

_OUT_OF_MEMORY = 2
_HOST_TO_DEVICE, _DEVICE_TO_HOST = 1, 2


class Memory(Protocol):
    """A device's address space. Every method blocks until its work is done."""

    alignment: int

    def allocate(self, size: int) -> tuple[int, object]:
        """An address, and an owner whose death frees it. Raises MemoryError."""

    def copy(self, destination: int, source: int, size: int, *, to_device: bool) -> None: ...

    def current(self) -> AbstractContextManager[None]:
        """A block in which this is the thread's current device."""

    def wait(self, stream: int = 0) -> None:
        """Inside `current`, wait for a stream on which other libraries queue their work. 0 is the default one."""


class HostMemory:
    alignment = HOST_ALIGNMENT

    def allocate(self, size: int) -> tuple[int, object]:
        array = aligned_bytes(size)
        return array.ctypes.data, array

    def copy(self, destination: int, source: int, size: int, *, to_device: bool) -> None:
        ctypes.memmove(destination, source, size)

    def current(self) -> AbstractContextManager[None]:
        return nullcontext()

    def wait(self, stream: int = 0) -> None:
        pass


class GpuLibrary:
    """HIP, or CUDA's driver API. Most of their functions differ only in the prefix, "hip" or "cu"."""

    def __init__(self, path: str, prefix: str) -> None:
        self.path = path
        self.symbols = ctypes.CDLL(path)
        self.is_hip = prefix == "hip"
        self._prefix = prefix

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.symbols, self._prefix + name)(*arguments):
            problem = f"{self._prefix}{name} failed with {self._take_error(status)}"
            raise _OutOfMemory(problem) if status == _OUT_OF_MEMORY else DeviceError(problem)

    def integer(self, name: str, *arguments: object) -> int:
        """Call a function whose first parameter receives an int."""
        result = c_int()
        self.call(name, byref(result), *arguments)
        return result.value

    def pointer(self, name: str, *arguments: object) -> int:
        """Call a function whose first parameter receives a pointer."""
        result = c_void_p()
        self.call(name, byref(result), *arguments)
        return result.value or 0

    def _take_error(self, status: int) -> str:
        name = c_char_p()
        if self.is_hip:
            self.symbols.hipGetLastError()  # or torch would report our error as that of its next kernel
            self.symbols.hipGetErrorName.restype = c_char_p
            name.value = self.symbols.hipGetErrorName(status)
        else:
            self.symbols.cuGetErrorName(status, byref(name))
        return name.value.decode() if name.value else f"error {status}"


class GpuMemory:
    """One GPU's primary context, which IREE, torch and CuPy all share."""

    alignment = 16

    def __init__(self, library: GpuLibrary, ordinal: int) -> None:
        self.library = library
        self._context = library.pointer("DevicePrimaryCtxRetain", library.integer("DeviceGet", ordinal))

    def allocate(self, size: int) -> tuple[int, object]:
        with self.current():
            address = self.library.pointer("Malloc" if self.library.is_hip else "MemAlloc_v2", c_size_t(size))
        owner = _Allocation()
        weakref.finalize(owner, self._free, address).atexit = False
        return address, owner

    def copy(self, destination: int, source: int, size: int, *, to_device: bool) -> None:
        direction = [_HOST_TO_DEVICE if to_device else _DEVICE_TO_HOST] if self.library.is_hip else []
        with self.current():
            self.library.call("Memcpy", c_void_p(destination), c_void_p(source), c_size_t(size), *direction)
            self.wait()  # a copy from pageable memory may return as soon as it is staged

    def current(self) -> AbstractContextManager[None]:
        return _CurrentContext(self.library, self._context)

    def wait(self, stream: int = 0) -> None:
        self.library.call("StreamSynchronize", c_void_p(stream))

    def _free(self, address: int) -> None:
        # After a kernel's fault, which its call has reported, the context refuses everything.
        with suppress(DeviceError), self.current():
            self.library.call("Free" if self.library.is_hip else "MemFree_v2", c_void_p(address))


class _CurrentContext:
    """Switches contexts and back. Not by a push and a pop: HIP's pop does not restore the current device."""

    def __init__(self, library: GpuLibrary, context: int) -> None:
        self._library = library
        self._context = context

    def __enter__(self) -> None:
        self._previous = self._library.pointer("CtxGetCurrent")
        if self._previous != self._context:
            self._library.call("CtxSetCurrent", c_void_p(self._context))

    def __exit__(self, *exception: object) -> None:
        if self._previous != self._context:
            self._library.call("CtxSetCurrent", c_void_p(self._previous))


class _Allocation:
    """Owns device memory, which a finalizer frees."""


class _OutOfMemory(DeviceError, MemoryError):
    pass
