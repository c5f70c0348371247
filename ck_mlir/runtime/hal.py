"""The calls into IREE's runtime: its drivers, its buffers and its virtual machine."""

from __future__ import annotations

import ctypes
import functools
import re
import threading
from typing import Any

from iree import runtime as iree

from ck_mlir import settings
from ck_mlir.dlpack import DLManagedTensor
from ck_mlir.errors import DeviceError

# What IREE's status codes become in Python.
FAILURES = (RuntimeError, ValueError, IndexError)

ArgumentList = iree.VmVariantList


def explain(failure: Exception) -> str:
    """An IREE status without its source locations and its stack of calls."""
    message = re.split(r"; (?:while invoking|\n)|\n", str(failure))[0]
    return re.sub(r"^Error [^:]*: |\S+\.(?:c|cc|h):\d+: ", "", message)


def create_driver(name: str) -> Any:
    """A driver of our own. IREE's cached ones could not keep real HIP and the emulator apart."""
    try:
        return iree._binding.create_hal_driver(name)
    except FAILURES as failure:
        raise DeviceError(f"IREE's {name} driver did not start: {explain(failure)}") from failure


def create_hip_driver(library: str, *, recycle_memory: bool) -> Any:
    """A hip driver over the given library.

    One that recycles hands a module's temporaries out again with their contents, so a kernel that
    wrote nothing would find the previous call's answer there.
    """
    iree.flags.parse_flags(f"--hip_async_caching={str(recycle_memory).lower()}")
    try:
        with settings.iree_hip_library(library):
            return create_driver("hip")
    finally:
        iree.flags.parse_flags("--hip_async_caching=true")


# Devices stay open until the process ends, and are not leaks to report then.
iree._binding.disable_leak_checker()


@functools.cache
def _instance() -> Any:
    return iree.VmInstance()


class HalDevice:
    """One of a driver's devices."""

    def __init__(self, driver: Any, ordinal: int) -> None:
        device = driver.create_device(driver.query_available_devices()[ordinal]["device_id"])
        self.builtins = iree.create_hal_module(_instance(), device)
        self.wrap = _Importer(device).wrap
        self.failed = False
        # Never closed. Closing joins IREE's threads, which a forked child lacks, and which may be waiting
        # for an interpreter that is shutting down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))


class HalModule:
    """A module whose kernels are loaded on a device. It serves one thread at a time."""

    def __init__(self, device: HalDevice, vmfb: bytes) -> None:
        module = iree.VmModule.copy_buffer(_instance(), vmfb)
        self.device = device
        self._context = iree.VmContext(_instance(), [device.builtins, module])
        self._functions = {name: module.lookup_function(name) for name in module.function_names}

    def invoke(self, function: str, arguments: Any) -> None:
        if function not in self._functions:
            raise DeviceError(f"the module has no function {function!r}, only {', '.join(self._functions)}.")
        try:
            self._context.invoke(self._functions[function], arguments, ArgumentList(0))
        except FAILURES as failure:
            # Bad arguments are refused before anything is queued, and leave the device as it was.
            self.device.failed = bool(re.search(r"hal\.(fence|device\.queue)", str(failure)))
            raise


_calloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("PyMem_RawCalloc", ctypes.pythonapi))
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class _Importer:
    """Passes addresses to IREE as DLPack tensors of bytes, the only form in which its Python API takes them.

    IREE looks for the tensor's deleter when it drops the buffer, perhaps later and on a thread of its own.
    So one descriptor without a deleter serves every import, and is never freed.
    """

    def __init__(self, device: Any) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._descriptor = _calloc(1, ctypes.sizeof(DLManagedTensor))
        self._size = ctypes.c_int64()
        self._tensor = DLManagedTensor.from_address(self._descriptor).tensor
        self._tensor.ndim, self._tensor.bits, self._tensor.lanes = 1, 8, 1
        self._tensor.shape = ctypes.pointer(self._size)

    def wrap(self, address: int, size: int) -> Any:
        """A `!hal.buffer` over memory that something else owns."""
        with self._lock:
            self._tensor.data, self._size.value = address, size
            view = self._device.from_dlpack_capsule(_new_capsule(self._descriptor, b"dltensor", None))
        return view.get_buffer().ref
