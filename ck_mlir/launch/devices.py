"""Which device a call runs on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ck_mlir.dlpack import TensorView
from ck_mlir.errors import DeviceError
from ck_mlir.runtime import Device, open_device
from ck_mlir.targets import Target


def choose_device(name: str, tensors: Sequence[Any], default: str = "auto") -> Device:
    """The named device. With "auto", the one that the tensors are on, or else `default`."""
    homes = {x.device for x in tensors if isinstance(x, TensorView)}
    device = open_device(name if name != "auto" else min(homes, default=default))
    if strangers := homes - {device.name}:
        raise DeviceError(
            f"a tensor is on {min(strangers)}, but the call runs on {device.name}. Copy it there, or to the host."
        )
    return device


def device_for(target: Target, name: str, tensors: Sequence[Any]) -> Device:
    """The same choice for a kernel that is already compiled, and so needs a device of its target."""
    own = "hip" if target.is_amd else "cuda" if target.family == "hopper" else "cpu"
    remedy = f"device='emulator:{target}' runs it without a GPU" if target.is_amd else "Compile for the device's target"
    try:
        device = choose_device(name, tensors, own)
    except DeviceError as error:
        if name != "auto":
            raise
        raise DeviceError(f"this kernel is for {target}: {error} {remedy}.") from None
    if device.target != target.name:
        raise DeviceError(f"this kernel is for {target}, but {device.name} is a {device.target}. {remedy}.")
    return device
