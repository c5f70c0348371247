"""The emulator as a device: IREE's real hip driver, over a stand-in for the HIP library."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from ck_mlir.runtime import hal
from ck_mlir.runtime.device import Device, DeviceInfo
from ck_mlir.runtime.memory import GpuLibrary, GpuMemory

_options: ContextVar[Mapping[str, Any]] = ContextVar("emulator_options", default=MappingProxyType({}))


@contextmanager
def emulator_options(**options: Any) -> Iterator[None]:
    """Set fields of the emulator's `Options` for the calls in this block. Inner blocks add to outer ones."""
    token = _options.set({**_options.get(), **options})
    try:
        yield
    finally:
        _options.reset(token)


def emulated_chips() -> list[DeviceInfo]:
    """One device for each chip that the emulator knows, in the order of the stand-in's ordinals."""
    from ck_mlir.emulator import CHIPS

    return [DeviceInfo(f"emulator:{chip}", chip, f"instruction-level emulator of {chip}") for chip in CHIPS]


class EmulatedDevice(Device):
    def __init__(self, ordinal: int) -> None:
        library, driver = _stand_in()
        super().__init__(emulated_chips()[ordinal], GpuMemory(library, ordinal), driver, ordinal)

    def _watch(self) -> AbstractContextManager[list[Any]]:
        from ck_mlir.emulator import Options, hip_library

        return hip_library().watch(Options(**_options.get()))


@functools.cache
def _stand_in() -> tuple[GpuLibrary, Any]:
    from ck_mlir.emulator import hip_library

    path = str(hip_library().path)
    return GpuLibrary(path, "hip"), hal.create_hip_driver(path, recycle_memory=False)
