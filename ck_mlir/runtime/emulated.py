"""The emulator as a device: IREE's real hip driver, over a stand-in for the HIP library."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from ck_mlir.arguments import as_flag, as_integer, refuse
from ck_mlir.errors import OperandError
from ck_mlir.runtime import hal
from ck_mlir.runtime.device import Device, DeviceInfo
from ck_mlir.runtime.memory import GpuLibrary, GpuMemory

_options: ContextVar[Mapping[str, Any]] = ContextVar("emulator_options", default=MappingProxyType({}))


@contextmanager
def emulator_options(**options: Any) -> Iterator[None]:
    """Set fields of the emulator's `Options` for the calls in this block. Inner blocks add to outer ones."""
    token = _options.set({**_options.get(), **{name: _checked(name, x) for name, x in options.items()}})
    try:
        yield
    finally:
        _options.reset(token)


def _checked(name: str, value: Any) -> Any:
    match name:
        case "checks":
            return as_flag(value, name)
        case "max_instructions":
            return as_integer(value, name)
        case "shuffle_seed":
            return None if value is None else as_integer(value, name)
        case "workgroups":
            if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable | None):
                refuse(value, name, "a list of workgroups' numbers, or None for all")
            return None if value is None else tuple(as_integer(x, "a workgroup's number") for x in value)
    raise OperandError(f"the emulator has no option {name}. Use checks, shuffle_seed, workgroups or max_instructions.")


def emulated_chips() -> list[DeviceInfo]:
    """One device for each chip that the emulator knows, in the order of the stand-in's ordinals."""
    from ck_mlir.emulator.chips import CHIP_TABLE

    return [
        DeviceInfo(f"emulator:{name}", chip.name, f"instruction-level emulator of {name}", chip.compute_units)
        for name, chip in CHIP_TABLE.items()
    ]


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
