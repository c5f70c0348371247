"""An open device, its buffers and the modules loaded on it."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ck_mlir.errors import DeviceError
from ck_mlir.runtime import hal
from ck_mlir.runtime.memory import Memory


@dataclass(frozen=True)
class DeviceInfo:
    """What is known of a device without opening it, or why a kind of device is unavailable."""

    name: str
    target: str | None  # None if unavailable
    description: str
    compute_units: int | None = None

    @property
    def available(self) -> bool:
        return self.target is not None


@dataclass(slots=True, eq=False)
class Buffer:
    """A range of a device's memory, valid for as long as this object lives."""

    device: Device
    address: int
    size: int
    _owner: object = field(repr=False)
    _handle: Any = field(repr=False)


class Device:
    """Get one from `open_device`. Any thread may use it; calls on one device take turns."""

    def __init__(self, info: DeviceInfo, memory: Memory, driver: Any, ordinal: int) -> None:
        assert info.target is not None
        self.name = info.name
        self.kind = info.name.partition(":")[0]
        self.target: str = info.target
        self.description = info.description
        self.compute_units = info.compute_units
        self.alignment = memory.alignment  # of the addresses that `borrow` takes
        self._memory = memory
        self._lock = threading.Lock()
        self._process = os.getpid()
        try:
            with memory.current():
                self._hal = hal.HalDevice(driver, ordinal)
        except hal.FAILURES as failure:
            raise DeviceError(f"cannot open {self.name}: {hal.explain(failure)}") from failure

    def __repr__(self) -> str:
        return f"<Device {self.name}: {self.description}>"

    def allocate(self, nbytes: int) -> Buffer:
        """Uninitialized memory. On the emulator it is poisoned."""
        size = _in_whole_words(nbytes)
        try:
            address, owner = self._memory.allocate(size or 4)  # a request for nothing gets no address
        except MemoryError as error:
            raise DeviceError(
                f"{self.name} is out of memory: it cannot allocate {nbytes} bytes. "
                "Free other tensors, or make the problem smaller."
            ) from error
        return Buffer(self, address, size, owner, self._hal.wrap(address, size))

    def borrow(self, address: int, nbytes: int, owner: object) -> Buffer:
        """This device's memory at `address`, without a copy. The buffer keeps `owner` alive."""
        if nbytes == 0:  # an empty tensor's address may be anything
            return self.allocate(0)
        if address % self.alignment:
            raise DeviceError(
                f"{self.name} needs buffers aligned to {self.alignment} bytes, and {address:#x} is not. "
                "Round the address down, and pass the kernel an offset."
            )
        size = _in_whole_words(nbytes)
        return Buffer(self, address, size, owner, self._hal.wrap(address, size))

    def upload(self, data: np.ndarray) -> Buffer:
        """A new buffer that holds the bytes of a contiguous array."""
        data = np.ascontiguousarray(data)
        buffer = self.allocate(data.nbytes)
        if data.nbytes:
            self._memory.copy(buffer.address, data.ctypes.data, data.nbytes, to_device=True)
        return buffer

    def download(self, buffer: Buffer, into: np.ndarray) -> None:
        """Fill a contiguous array from the start of `buffer`."""
        self._require_own(buffer)
        if into.nbytes > buffer.size or not (into.flags.c_contiguous and into.flags.writeable):
            raise DeviceError(
                f"a download needs a writable, contiguous array of at most {buffer.size} bytes."
            )
        if into.nbytes:
            self._memory.copy(into.ctypes.data, buffer.address, into.nbytes, to_device=False)

    def load(self, vmfb: bytes) -> Module:
        """Load a module that was compiled for this device's target."""
        self._require_same_process()
        try:
            with self._lock, self._memory.current(), self._watch():
                return Module(self, *self._hal.load(vmfb))
        except hal.FAILURES as failure:
            raise DeviceError(
                f"{self.name} cannot load the module: {hal.explain(failure)}. Was it compiled for {self.target}?"
            ) from failure

    def _watch(self) -> AbstractContextManager[list[Any] | None]:
        """Surrounds whatever loads or launches kernels, and yields the reports of the launches."""
        return nullcontext()

    def _require_own(self, buffer: Buffer) -> None:
        if buffer.device is not self:
            raise DeviceError(
                f"a buffer of {buffer.device.name} cannot be used on {self.name}. Copy it there."
            )

    def _require_same_process(self) -> None:
        # A fork does not copy IREE's threads, so the call would wait for ever.
        if os.getpid() != self._process:
            raise DeviceError(
                f"{self.name} was opened before this process was forked, and cannot be used in it. "
                "Start processes with multiprocessing's 'spawn' method."
            )


class Module:
    """A compiled module, loaded on a device."""

    def __init__(self, device: Device, context: Any, functions: dict[str, Any]) -> None:
        self.device = device
        self._context = context
        self._functions = functions

    def call(self, function: str, arguments: Sequence[Buffer | int]) -> list[Any] | None:
        """Run a function of buffers and 64-bit integers that returns nothing, and wait for its kernels.

        On the emulator the result is a `LaunchReport` for each launch, and elsewhere None.
        """
        device = self.device
        device._require_same_process()
        if function not in self._functions:
            raise DeviceError(f"the module has no function {function!r}, only {', '.join(self._functions)}.")
        packed = hal.ArgumentList(len(arguments))
        for argument in arguments:
            if isinstance(argument, Buffer):
                device._require_own(argument)
                packed.push_ref(argument._handle)
            else:
                packed.push_int(argument)
        try:
            with device._lock, device._memory.current(), device._watch() as reports:
                device._memory.wait()
                self._context.invoke(self._functions[function], packed, hal.ArgumentList(0))
        except hal.FAILURES as failure:
            raise DeviceError(f"{function} failed on {device.name}: {hal.explain(failure)}") from failure
        return reports


def _in_whole_words(nbytes: int) -> int:
    if not 0 <= nbytes < 1 << 62:
        raise DeviceError(f"a buffer cannot have {nbytes} bytes.")
    return (nbytes + 3) & ~3
