"""From a device's name to the open device."""

from __future__ import annotations

import functools
import os
import platform
import re
import threading

from ck_mlir.errors import DeviceError
from ck_mlir.runtime import hal
from ck_mlir.runtime.device import Device, DeviceInfo
from ck_mlir.runtime.emulated import EmulatedDevice, emulated_chips
from ck_mlir.runtime.gpus import Gpus, find_amd, find_nvidia
from ck_mlir.runtime.memory import HostMemory

_GPU_KINDS = {"hip": find_amd, "cuda": find_nvidia}  # in the order that "auto" prefers
_open: dict[str, Device] = {}
_lock = threading.RLock()


def open_device(name: str) -> Device:
    """The device called "auto", "hip[:n]", "cuda[:n]", "cpu" or "emulator:<chip>". It is opened once."""
    if not isinstance(name, str):
        raise DeviceError(f"a device is named by a string, not by {name!r}. {_choices()}")
    if name not in _open:
        with _lock:
            canonical = _canonical(name)
            if canonical not in _open:
                _open[canonical] = _create(canonical)
            _open[name] = _open[canonical]
    return _open[name]


def list_devices() -> list[DeviceInfo]:
    """Every device, and for each kind of GPU that is unavailable, the reason. Opens none of them."""
    infos = []
    for kind in _GPU_KINDS:
        gpus = _find(kind)
        infos += gpus.infos if isinstance(gpus, Gpus) else [DeviceInfo(kind, None, gpus)]
    return [*infos, _cpu(), *emulated_chips()]


def _canonical(name: str) -> str:
    if name == "auto":
        return next((f"{kind}:0" for kind in _GPU_KINDS if isinstance(_find(kind), Gpus)), "cpu")
    if gpu := re.fullmatch(r"(hip|cuda)(?::([0-9]{1,9}))?", name):
        return f"{gpu[1]}:{int(gpu[2] or 0)}"
    return name


def _create(name: str) -> Device:
    if name == "cpu":
        return Device(_cpu(), HostMemory(), hal.create_driver("local-task"), 0)
    kind = name.partition(":")[0]
    if kind in _GPU_KINDS:
        gpus = _find(kind)
        if isinstance(gpus, str):
            raise DeviceError(f"the device {name!r} is unavailable: {gpus} {_choices()}")
        for ordinal, info in enumerate(gpus.infos):
            if info.name == name:
                return gpus.open(ordinal)
    elif kind == "emulator":
        for ordinal, info in enumerate(emulated_chips()):
            if info.name == name:
                return EmulatedDevice(ordinal)
    raise DeviceError(f"there is no device {name!r}. {_choices()}")


def _find(kind: str) -> Gpus | str:
    """The GPUs of one kind, or why there are none."""
    with _lock:
        return _search(kind)


@functools.cache
def _search(kind: str) -> Gpus | str:
    try:
        return _GPU_KINDS[kind]()
    except DeviceError as error:
        return str(error)
    except hal.FAILURES as failure:
        return f"IREE cannot list the GPUs: {hal.explain(failure)}."


def _cpu() -> DeviceInfo:
    return DeviceInfo("cpu", "cpu", f"{platform.machine()} processor, {os.cpu_count()} threads")


def _choices() -> str:
    return f"Use one of auto, {', '.join(info.name for info in list_devices() if info.available)}."


def _forget_devices() -> None:
    """A forked child has none of IREE's threads, so it must open devices of its own."""
    global _lock
    _lock = threading.RLock()
    _open.clear()


os.register_at_fork(after_in_child=_forget_devices)
