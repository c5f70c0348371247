"""Finds the AMD and NVIDIA GPUs of this machine."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ck_mlir import settings
from ck_mlir.errors import DeviceError
from ck_mlir.runtime import hal
from ck_mlir.runtime.device import Device, DeviceInfo
from ck_mlir.runtime.memory import GpuLibrary, GpuMemory

# CUDA's device attributes.
_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76


@dataclass(frozen=True)
class Gpus:
    """One vendor's GPUs, in the order of their ordinals. There is at least one."""

    library: GpuLibrary
    driver: Any
    infos: list[DeviceInfo]

    def open(self, ordinal: int) -> Device:
        return Device(self.infos[ordinal], GpuMemory(self.library, ordinal), self.driver, ordinal)


def find_nvidia() -> Gpus:
    try:
        library = GpuLibrary("libcuda.so.1", "cu")
    except OSError as error:
        if not _is_absent("libcuda.so.1", error):
            raise DeviceError(f"libcuda.so.1 does not load: {error}. Mend NVIDIA's driver.") from None
        raise DeviceError("libcuda.so.1 was not found. Install NVIDIA's driver.") from None
    _start(library)
    driver = hal.create_driver("cuda")
    infos = []
    for ordinal, record in enumerate(driver.query_available_devices()):
        handle = library.integer("DeviceGet", ordinal)
        major, minor, units = (
            library.integer("DeviceGetAttribute", attribute, handle)
            for attribute in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MULTIPROCESSOR_COUNT)
        )
        target = "sm_90a" if (major, minor) == (9, 0) else f"sm_{major}{minor}"
        infos.append(DeviceInfo(f"cuda:{ordinal}", target, record["name"], units))
    return Gpus(library, driver, infos)


def find_amd() -> Gpus:
    library = _load_hip()
    _start(library)
    driver = hal.create_hip_driver(library.path, recycle_memory=True)
    infos = []
    for ordinal, record in enumerate(driver.query_available_devices()):
        # IREE knows the layout of hipDeviceProp_t, which is where HIP keeps the chip's name.
        properties = dict(re.findall(r"^- ([\w-]+): (.*)$", driver.dump_device_info(record["device_id"]), re.M))
        target = properties["gpu-arch-name"].partition(":")[0]  # as in gfx942:sramecc+:xnack-
        units = int(properties["gpu-compute-unit-count"])
        infos.append(DeviceInfo(f"hip:{ordinal}", target, record["name"] or f"AMD {target}", units))
    return Gpus(library, driver, infos)


def _start(library: GpuLibrary) -> None:
    try:
        library.call("Init", 0)
        problem = None if library.integer("GetDeviceCount" if library.is_hip else "DeviceGetCount") else "no GPU"
    except DeviceError as error:
        problem = f"no usable GPU ({error})"
    if problem:
        visible = "HIP_VISIBLE_DEVICES and access to /dev/kfd" if library.is_hip else "CUDA_VISIBLE_DEVICES"
        raise DeviceError(f"{library.path} finds {problem}. Check the driver, {visible}.")


def _load_hip() -> GpuLibrary:
    chosen, failures = settings.hip_libraries(), []
    for path in chosen or _usual_hip_libraries():
        try:
            library = GpuLibrary(path, "hip")
        except OSError as error:
            failures += [f"{path} does not load: {error}"] * (not _is_absent(path, error))
            continue
        # IREE loads a library without this function, and then calls it without looking.
        if hasattr(library.symbols, "hipGetDeviceProperties") and not _is_stand_in(library):
            return library
        failures.append(f"{path} loads, but is not a HIP runtime with hipGetDeviceProperties")
    if chosen:
        found = "; ".join(failures) or f"{', '.join(chosen)} was not found"
        raise DeviceError(f"IREE_HIP_DYLIB_PATH names no HIP runtime that loads: {found}. Mend or unset it.")
    if failures:
        raise DeviceError(f"{failures[0]}. Mend that installation of ROCm, or set ROCM_PATH to another.")
    raise DeviceError("libamdhip64.so was not found. Install ROCm, or set ROCM_PATH to where it is.")


def _is_absent(path: str, error: OSError) -> bool:
    """The loader words a missing dependency in the same way, but under the dependency's name."""
    return str(error) == f"{path}: cannot open shared object file: {os.strerror(errno.ENOENT)}"


def _is_stand_in(library: GpuLibrary) -> bool:
    return hasattr(library.symbols, "emulator_launch")


def _usual_hip_libraries() -> Iterator[str]:
    # torch brings its own copy, and only the copy that allocated a tensor knows its address.
    with suppress(OSError):
        yield from sorted(set(re.findall(r"/.*/libamdhip64[^/\n]*$", Path("/proc/self/maps").read_text(), re.M)))
    # The name without a version comes only with ROCm's development package.
    for name in ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6"):
        yield name
        yield str(settings.rocm_dir() / "lib" / name)
