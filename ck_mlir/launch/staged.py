"""The general way to call a kernel: any tensors, on any device, through IREE's runtime."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ck_mlir.launch import recording
from ck_mlir.launch.checks import CheckedCall, check_limits, choose_entry
from ck_mlir.launch.loaded import LoadedProgram
from ck_mlir.launch.transfer import LEAST_BYTES, Transfer, check_groups_apart
from ck_mlir.pipelines.program import FIRST_TILE, GROUPS, TABLE, TILES, Entry, Kind
from ck_mlir.runtime import Buffer, Device

Values = dict[Kind, Mapping[str, Any]]  # buffers and integers, by the kind and name of their argument

_workspaces = threading.local()  # a thread's calls block, so they can all use the same memory


class Invocation(NamedTuple):
    """One call of an entry."""

    entry: Entry
    sizes: Mapping[str, int]
    values: list[Buffer | int]  # one for each of its arguments


class StagedCall:
    """A call whose tensors have been brought to the device. It may be run many times before `finish`."""

    def __init__(self, loaded: LoadedProgram, calls: Sequence[CheckedCall], poison: bool) -> None:
        self.loaded, self._device, self._program = loaded, loaded.device, loaded.program
        parameters, busy = self._program.signature.tensors, [call for call in calls if call.has_work]
        if len(busy) > 1:
            check_groups_apart(parameters, [call.tensors for call in busy])
        self._transfer = Transfer(self._device, poison or self._device.kind == "emulator", is_grouped=len(busy) > 1)
        self._groups: list[Values] = []  # this also keeps alive the buffers that only a table refers to
        for call in busy:
            kept = call.given if loaded.parts.may_read_outputs else ()
            buffers = self._transfer.buffers(
                parameters, call.tensors, call.binding.layouts, loaded.parts.in_place, kept
            )
            tensors = {p.name: buffer for p, buffer in zip(parameters, buffers, strict=True)}
            self._groups.append({Kind.TENSOR: tensors, Kind.SCALAR: call.scalars, Kind.SIZE: call.binding.sizes})
        if busy and self._program.entries[0].columns:
            self.invocations = [self._by_table(choose_entry(self._program, busy))]
        else:
            entries = [choose_entry(self._program, [call]) for call in busy]
            self.invocations = list(map(self._invocation, entries, self._groups))

    def run(self) -> None:
        """Launch the kernels, and wait for them."""
        for entry, sizes, values in self.invocations:
            reports = self.loaded.module.call(entry.function, values)
            recording.note(self._device.name, self._program.schedule, entry, sizes, reports)

    def finish(self) -> None:
        """Bring the results back to those outputs that are on the host."""
        self._transfer.finish()

    def _by_table(self, entry: Entry) -> Invocation:
        assert entry.group_tiles is not None
        rows, tiles = [], 0
        for group in self._groups:
            row = [tiles if x == FIRST_TILE else group[x.kind][x.name] for x in entry.columns]
            rows.append([value.address if isinstance(value, Buffer) else value for value in row])
            tiles += entry.group_tiles.evaluate(group[Kind.SIZE])
        table = self._device.upload(np.array(rows, np.int64))
        sizes = {**self._groups[0][Kind.SIZE], GROUPS: len(rows), TILES: tiles}
        return self._invocation(entry, {Kind.TABLE: {TABLE.name: table}, Kind.SIZE: sizes})

    def _invocation(self, entry: Entry, values: Values) -> Invocation:
        sizes = values[Kind.SIZE]
        check_limits(self._program, entry, sizes)
        values[Kind.WORKSPACE] = {
            name: _workspace(self._device, name, size.evaluate(sizes)) for name, size in entry.workspace_bytes.items()
        }
        return Invocation(entry, sizes, [values[x.kind][x.name] for x in entry.arguments])


def _workspace(device: Device, name: str, size: int) -> Buffer:
    """The thread's own, which only grows. The emulator's is fresh, so that it is poisoned and exactly bounded."""
    size = max(size, LEAST_BYTES)
    if device.kind == "emulator":
        return device.allocate(size)
    kept: dict[tuple[Device, str], Buffer] = vars(_workspaces).setdefault("buffers", {})
    if (device, name) not in kept or kept[device, name].size < size:
        kept[device, name] = device.allocate(size)
    return kept[device, name]
