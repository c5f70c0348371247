"""The Python half of the stand-in HIP library: it answers hip_stand_in.c's two callbacks."""

import ctypes
import functools
import importlib.util
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass, field
from typing import Any

from ck_mlir.emulator.chips import CHIP_TABLE, CHIPS
from ck_mlir.emulator.dispatch import Dispatch
from ck_mlir.emulator.program import load_module
from ck_mlir.emulator.report import LaunchReport, Options
from ck_mlir.errors import DeviceError, EmulatorFault

_LOAD = ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t, c_int)
_LAUNCH = ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t, c_char_p, POINTER(c_uint), POINTER(c_void_p))


class _Device(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("compute_units", c_int), ("lds_bytes", c_int), ("wave_size", c_int))


@dataclass
class _Watch:
    options: Options
    reports: list[LaunchReport] = field(default_factory=list)
    error: BaseException | None = None


class HipLibrary:
    """A shared library that a HIP client can load in place of libamdhip64. Get it from `hip_library`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._library = ctypes.CDLL(path)
        self._library.emulator_allocations.restype = c_size_t
        self._interrupted = c_int.in_dll(self._library, "emulator_interrupted")
        self._lock = threading.RLock()
        self._watch: _Watch | None = None

        devices = [_Device(c.name.encode(), c.compute_units, c.lds_bytes, c.wave_size) for c in CHIP_TABLE.values()]
        # Held here because the library keeps only their addresses.
        self._exported: dict[str, Any] = {
            "emulator_devices": (_Device * len(devices))(*devices),
            "emulator_load": _LOAD(self._load),
            "emulator_launch": _LAUNCH(self._launch),
        }
        for name, value in self._exported.items():
            c_void_p.in_dll(self._library, name).value = ctypes.cast(value, c_void_p).value
        c_int.in_dll(self._library, "emulator_device_count").value = len(devices)

    @contextmanager
    def watch(self, options: Options | None = None) -> Iterator[list[LaunchReport]]:
        """Collect a report for each launch in the block, and raise the first fault when it ends.

        The client must have waited for its launches by then. Threads take turns in this block.
        """
        with self._lock:
            outer, watch = self._watch, _Watch(options or Options())
            self._watch = watch
            self._library.emulator_note_interrupts(True)
            try:
                yield watch.reports
            except Exception:
                # After a fault, the client's own error is only a symptom.
                if watch.error is None:
                    raise
            finally:
                self._watch = outer
                self._library.emulator_note_interrupts(outer is not None)
            if watch.error is not None:
                raise watch.error

    def allocations(self) -> list[tuple[int, int]]:
        """The address and size of every live allocation."""
        capacity = 64
        while True:
            table = (ctypes.c_uint64 * 2 * capacity)()
            count = self._library.emulator_allocations(table, c_size_t(capacity))
            if count <= capacity:
                return [(start, size) for start, size in table[:count]]
            capacity = 2 * count

    def _load(self, image: int, size: int, device: int) -> int:
        try:
            chip = load_module(ctypes.string_at(image, size)).chip.name
            if chip != (own := CHIP_TABLE[CHIPS[device]].name):
                raise EmulatorFault(f"This code object is for {chip}, but the device is a {own}.")
        except BaseException as error:  # Nothing can propagate through C.
            self._record(error)
            return 1
        return 0

    def _launch(self, image: int, size: int, name: bytes, shape: Any, pointers: Any) -> int:
        watch = self._watch or _Watch(Options())
        try:
            if watch.error is None:  # Later kernels would only trip over what the faulty one left.
                program = load_module(ctypes.string_at(image, size)).program(name.decode())
                arguments = [ctypes.string_at(pointers[i], a.size) for i, a in enumerate(program.parameters)]
                dispatch = Dispatch(program, tuple(shape[0:3]), tuple(shape[3:6]), arguments, shape[6])
                watch.reports.append(dispatch.run(self.allocations(), watch.options, self._poll))
        except BaseException as error:
            # IREE never uses a device again after a failed launch, so fail only if nobody else will tell.
            return 0 if self._record(error) else 1
        return 0

    def _record(self, error: BaseException) -> bool:
        """Keep an error for the end of the current watch. False if there is none."""
        if self._watch is None:
            return False
        self._watch.error = self._watch.error or error
        return True

    def _poll(self) -> None:
        if self._interrupted.value:
            raise EmulatorFault("The launch was interrupted.")


_creation_lock = threading.Lock()


def hip_library() -> HipLibrary:
    """The process's one stand-in HIP library. Raises `DeviceError` if it was not built."""
    with _creation_lock:
        return _create_library()


@functools.cache
def _create_library() -> HipLibrary:
    spec = importlib.util.find_spec("ck_mlir.emulator._hip_stand_in")
    if spec is None or spec.origin is None:
        raise DeviceError(
            "The emulator's HIP library was not built, as that needs Linux and a C compiler. "
            "Install gcc and reinstall ck-mlir; in a checkout, run `python setup.py build_ext -i`."
        )
    return HipLibrary(spec.origin)
