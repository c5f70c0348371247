"""Byte-addressed memory that all lanes of all waves access at once."""

import bisect
import ctypes
from collections.abc import Iterable

import numpy as np

from ck_mlir.emulator.faults import Fault, first_lane

POISON = 0x7FFF7FFF  # What nobody has written reads as a NaN in f16, bf16, f32 and f64.


def extent(array: np.ndarray) -> tuple[int, int]:
    """The address and size of a contiguous array."""
    return array.ctypes.data, array.nbytes


def poisoned(size: int) -> np.ndarray:
    spare = 64  # Idle lanes read index 0, even of an empty memory.
    return np.full((size + spare) // 4, POISON, np.uint32).view(np.uint8)


class Memory:
    """Bytes, read and written at any alignment. Indices are not checked here."""

    def __init__(self, data: np.ndarray) -> None:
        self._data = data
        self._windows: dict[int, np.ndarray] = {}

    def read(self, index: np.ndarray, size: int) -> np.ndarray:
        """`size` bytes from each index, along a new last axis."""
        return self._window(size)[index].view(np.uint8).reshape(*index.shape, size)

    def write(self, index: np.ndarray, data: np.ndarray) -> None:
        """Store the last axis of `data` at each index. Where indices collide, the last wins."""
        size = data.shape[-1] * data.itemsize
        self._window(size)[index] = np.ascontiguousarray(data).view(f"V{size}")[..., 0]

    def _window(self, size: int) -> np.ndarray:
        """Overlapping items, one starting at each byte, so that one numpy index moves a whole access."""
        if size not in self._windows:
            self._windows[size] = np.ndarray((len(self._data) - size + 1,), f"V{size}", self._data, 0, (1,))
        return self._windows[size]


class GlobalMemory(Memory):
    """The live allocations. A device address is a host address, so `locate` also protects the host."""

    def __init__(self, allocations: Iterable[tuple[int, int]]) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        for start, size in sorted(allocations):
            if self._ends and start < self._ends[-1]:  # Views of one array.
                self._ends[-1] = max(self._ends[-1], start + size)
            elif size:
                self._starts.append(start)
                self._ends.append(start + size)
        self._origin = self._starts[0]
        span = ctypes.c_uint8 * (self._ends[-1] - self._origin + 64)
        super().__init__(np.frombuffer(memoryview(span.from_address(self._origin)), np.uint8))

    def locate(self, address: np.ndarray, size: int, lanes: np.ndarray, granule: int = 1) -> np.ndarray:
        """Check the addresses of `lanes` and turn them into indices, with a harmless one for other lanes.

        An allocation counts as reaching to the next multiple of `granule`.
        """
        if not lanes.all():
            used = address[lanes]
            address = np.where(lanes, address, used[0] if used.size else self._roomiest())
        low, high = int(address.min()), int(address.max())
        slot = bisect.bisect_right(self._starts, low) - 1
        if slot < 0 or high + size > self._ends[slot]:
            self._check_each(address, size, lanes, granule)
        return address - self._origin

    def _roomiest(self) -> int:
        """An address at which any access fits, as the largest allocation is at least the argument block."""
        return max(zip(self._starts, self._ends, strict=True), key=lambda span: span[1] - span[0])[0]

    def _check_each(self, address: np.ndarray, size: int, lanes: np.ndarray, granule: int) -> None:
        slots = np.searchsorted(self._starts, address, "right") - 1
        ends = -(-np.array(self._ends) // granule) * granule
        outside = lanes & ((slots < 0) | (address > ends[slots] - size))
        if not outside.any():
            return
        wave, lane = first_lane(outside)
        at, slot = int(address[wave, lane]), slots[wave, lane]
        cause = f"lane {lane} accesses {size} bytes at {at % 2**64:#x}, outside every allocation"
        if slot >= 0:
            start, end = self._starts[slot], self._ends[slot]
            cause += f" (offset {at - start} from one of {end - start} bytes)"
        raise Fault(cause, wave)
