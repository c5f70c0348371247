"""Runs compiled modules: one call path for AMD and NVIDIA GPUs, the CPU and the emulator.

This is the only package that imports IREE's runtime.
"""

from ck_mlir.runtime.device import Buffer, Device, DeviceInfo, Module
from ck_mlir.runtime.discovery import list_devices, open_device
from ck_mlir.runtime.emulated import emulator_options
from ck_mlir.runtime.streams import Launches, Shape

__all__ = [
    "Buffer",
    "Device",
    "DeviceInfo",
    "Launches",
    "Module",
    "Shape",
    "emulator_options",
    "list_devices",
    "open_device",
]
