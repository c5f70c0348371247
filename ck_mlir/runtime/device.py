"""An open device, its buffers and the modules loaded on it."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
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
        self._connect = functools.partial(hal.HalDevice, driver, ordinal)
        with self._turn(f"cannot open {self.name}"):
            self._hal = self._connect()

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
            raise DeviceError(f"a download needs a writable, contiguous array of at most {buffer.size} bytes.")
        if into.nbytes:
            self._memory.copy(into.ctypes.data, buffer.address, into.nbytes, to_device=False)

    def load(self, vmfb: bytes) -> Module:
        """Load a module that was compiled for this device's target."""
        module = Module(self, vmfb)
        with (
            self._turn(f"{self.name} cannot load the module, which must be for {self.target}"),
            self._watch(),
        ):
            module._load()
        return module

    @contextmanager
    def _turn(self, complaint: str) -> Iterator[None]:
        """A block in which this thread has the device to itself, and IREE's errors become ours."""
        if os.getpid() != self._process:  # a fork does not copy IREE's threads, so a call would never end
            raise DeviceError(
                f"{self.name} was opened before this process was forked, and cannot be used in it. "
                "Start processes with multiprocessing's 'spawn' method."
            )
        try:
            with self._lock, self._memory.current():
                yield
        except hal.FAILURES as failure:
            raise DeviceError(f"{complaint}: {hal.explain(failure)}") from failure

    def _working_hal(self) -> hal.HalDevice:
        """IREE gives a device up after one refused launch, though the GPU is fine. Then take a new one."""
        if self._hal.failed:
            self._hal = self._connect()
        return self._hal

    def _watch(self) -> AbstractContextManager[list[Any] | None]:
        """Surrounds whatever loads or launches kernels, and yields the reports of the launches."""
        return nullcontext()

    def _require_own(self, buffer: Buffer) -> None:
        if buffer.device is not self:
            raise DeviceError(f"a buffer of {buffer.device.name} cannot be used on {self.name}. Copy it there.")


class Module:
    """A compiled module on a device. Get one from `Device.load`."""

    def __init__(self, device: Device, vmfb: bytes) -> None:
        self.device = device
        self._vmfb = vmfb
        self._loaded: hal.HalModule | None = None

    def call(self, function: str, arguments: Sequence[Buffer | int], after: int = 0) -> list[Any] | None:
        """Run a function of buffers and 64-bit integers, drop its results, and wait for its kernels.

        It comes after the work on the default stream, and on the stream `after`.
        On the emulator the result is a `LaunchReport` for each launch, and elsewhere None.
        """
        device = self.device
        packed = hal.ArgumentList(len(arguments))
        for argument in arguments:
            if isinstance(argument, Buffer):
                device._require_own(argument)
                packed.push_ref(argument._handle)
            else:
                packed.push_int(argument)
        with device._turn(f"{function} failed on {device.name}"), device._watch() as reports:
            for stream in {0, after}:
                device._memory.wait(stream)
            self._load().invoke(function, packed)
        return reports

    def _load(self) -> hal.HalModule:
        working = self.device._working_hal()
        if self._loaded is None or self._loaded.device is not working:
            self._loaded = hal.HalModule(working, self._vmfb)
        return self._loaded


def _in_whole_words(nbytes: int) -> int:
    if not 0 <= nbytes < 1 << 62:
        raise DeviceError(f"a buffer cannot have {nbytes} bytes.")
    return (nbytes + 3) & ~3
