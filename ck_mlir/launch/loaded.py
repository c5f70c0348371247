"""A program on one device, and the two ways to launch its entries: through IREE's runtime, or straight on a stream.

Both take one value for each of the entry's `arguments`.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

from ck_mlir.artifacts.parts import Parts
from ck_mlir.pipelines.program import Entry, as_words
from ck_mlir.runtime import Device, Launches, Module, Shape


class LoadedProgram:
    def __init__(self, parts: Parts, device: Device) -> None:
        self.parts, self.program, self._binary, self.device = parts, parts.program, parts.binary, device

    @functools.cached_property
    def module(self) -> Module:
        """For calls through IREE's runtime, which block."""
        return self.device.load(self._binary.vmfb)

    @functools.cached_property
    def _code(self) -> bytes:
        return self._binary.hsaco or (self._binary.assembly or "").encode()

    def load_code(self) -> None:
        """For later `launches`."""
        Launches.load(self.device, self._code)

    def launches(self, entry: Entry, sizes: Mapping[str, int]) -> Launches:
        """For a stream, if the entry lists its dispatches. Queue them with the arguments `as_words`."""
        shapes = []
        for dispatch in entry.dispatches:
            x, y = (count.evaluate(sizes) for count in dispatch.grid_xy)
            shapes.append(
                Shape(dispatch.symbol, x, dispatch.threads, dispatch.dynamic_lds_bytes(self.program.target), y)
            )
        return Launches(self.device, self._code, shapes, len(as_words(entry.arguments, [0] * len(entry.arguments))))
