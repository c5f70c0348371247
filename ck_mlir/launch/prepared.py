"""The short way for tensors that are already on the GPU: checked once, then only launched."""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from ck_mlir.dlpack import Library
from ck_mlir.launch import recording
from ck_mlir.launch.binding import scalar_bits
from ck_mlir.launch.checks import CheckedCall, check_limits, choose_entry
from ck_mlir.launch.loaded import LoadedProgram
from ck_mlir.launch.transfer import LEAST_BYTES, buffer_size, check_sharing
from ck_mlir.ops.operands import as_tensor
from ck_mlir.pipelines.program import Kind, as_words
from ck_mlir.signature import ALIGNMENT, Role

_REMEMBERED_BUFFERS = 64
_WORKSPACE_ALIGNMENT = 512  # as torch's and CuPy's allocators give


def side_by_side(workspaces: Sequence[tuple[int, int]]) -> tuple[int, list[tuple[int, int]]]:
    """Given each one's slot and bytes, the bytes of them all, and each one's slot and start."""
    end, starts = 0, []
    for slot, size in workspaces:
        starts.append((slot, end + -end % _WORKSPACE_ALIGNMENT))
        end = starts[-1][1] + size
    return end, starts


class PreparedCall(ABC):
    """A call with all but its addresses and scalars worked out. It serves any tensors of the same layouts."""

    def __init__(self, loaded: LoadedProgram, call: CheckedCall, library: Library) -> None:
        program, device, sizes, layouts = loaded.program, loaded.device, call.binding.sizes, call.binding.layouts
        signature, entry, in_place = program.signature, choose_entry(program, [call]), loaded.parts.in_place
        check_limits(program, entry, sizes)
        self._program, self._in_place, self._entry, self._sizes = program, in_place, entry, sizes
        self._library, self._device = library, device
        self._ordinal = int(device.name.partition(":")[2]) if device.kind != "emulator" else 0

        # Where things are among the values that `run` is given: the inputs, then the outputs.
        position = {p.name: i for i, p in enumerate((*signature.inputs, *signature.outputs))}
        self._tensors = [position[p.name] for p in signature.tensors]
        self._outputs = [
            (position[p.name], (x.shape_at({}), x.strides_at({}), x.dtype))
            for p, x in zip(signature.tensors, layouts, strict=True)
            if p.role is not Role.INPUT
        ]
        self._extents = {
            place: (x.span_at({}) - int(x.offset)) * x.dtype.size if x.span_at({}) else 0
            for place, x in zip(self._tensors, layouts, strict=True)
        }
        self._pairs = [
            (self._tensors[i], self._tensors[j], layouts[i] == layouts[j] and first.name in in_place)
            for (i, first), (j, second) in itertools.combinations(enumerate(signature.tensors), 2)
            if not (first.role is second.role is Role.INPUT)
        ]

        # Where they go among the entry's arguments. The sizes are the same in every call.
        slot = {(x.kind, x.name): i for i, x in enumerate(entry.arguments)}
        self._arguments = [sizes[x.name] if x.kind is Kind.SIZE else 0 for x in entry.arguments]
        # A masked load may still read from the start of an empty tensor, so that gets the largest one's address.
        largest = max(self._extents, key=self._extents.__getitem__)
        self._address_slots = [
            (slot[Kind.TENSOR, p.name], place if self._extents[place] else largest)
            for p, place in zip(signature.tensors, self._tensors, strict=True)
        ]
        self._scalar_slots = [(slot[Kind.SCALAR, p.name], p, position[p.name]) for p in signature.scalars]
        self._workspace_slots = spaces = [
            (slot[Kind.WORKSPACE, name], max(size.evaluate(sizes), LEAST_BYTES))
            for name, size in entry.workspace_bytes.items()
        ]
        # An allocation takes as long as a launch, so workspaces share one. The emulator checks each one's own bounds.
        groups = [[x] for x in spaces] if device.kind == "emulator" else [spaces] if spaces else []
        self._allocations = list(map(side_by_side, groups))

    def run(self, values: list[Any], wait: bool) -> Any:
        """`values` are the inputs, then the outputs, with None for one that is to be made."""
        library, example, given = self._library, values[self._tensors[0]], []
        for position, layout in self._outputs:
            if values[position] is None:
                values[position] = library.empty(example, *layout)
            else:
                given.append(values[position])
        operands = values.copy()
        for position in self._tensors:
            operands[position] = library.address(values[position])
        self._check_sharing(values, operands)
        self.launch(operands, example, wait)
        for tensor in given:
            library.mark_written(tensor)
        return values[-1] if len(self._outputs) == 1 else tuple(values[-len(self._outputs) :])

    def launch(self, operands: Sequence[Any], example: Any, wait: bool) -> None:
        """`operands` are as the values of `run`, with each tensor's address. `example` is any tensor on their GPU."""
        library, arguments, workspaces = self._library, self._arguments.copy(), []
        for slot, position in self._address_slots:
            arguments[slot] = operands[position] & -ALIGNMENT
        for size, starts in self._allocations:
            workspaces.append(library.scratch(example, size))  # held until the kernels are queued
            address = library.address(workspaces[-1])
            for slot, start in starts:
                arguments[slot] = address + start
        for slot, parameter, position in self._scalar_slots:
            arguments[slot] = scalar_bits(parameter, operands[position])
        reports = self._launch(arguments, library.stream(self._ordinal), wait)
        recording.note(self._device.name, self._program.schedule, self._entry, self._sizes, reports)

    @abstractmethod
    def _launch(self, arguments: list[Any], stream: int, wait: bool) -> list[Any] | None:
        """Run after the work on `stream`, with an address or a number for each of the entry's arguments."""

    def _check_sharing(self, values: Sequence[Any], addresses: Sequence[Any]) -> None:
        """Tensors whose ranges meet may still be apart, as two halves of the same rows are."""
        for i, j, may_be_one in self._pairs:
            gap = addresses[j] - addresses[i]
            if -self._extents[j] < gap < self._extents[i] and (gap or not may_be_one):
                tensors = [as_tensor(values[position], "a tensor") for position in self._tensors]
                check_sharing(self._program.signature.tensors, tensors, self._in_place)
                return


class StreamCall(PreparedCall):
    """Puts our own launches on the caller's stream."""

    def __init__(self, loaded: LoadedProgram, call: CheckedCall, library: Library) -> None:
        super().__init__(loaded, call, library)
        self._launches = loaded.launches(self._entry, self._sizes) if call.has_work else None
        self._has_wide_number = any(x.words > 1 for x in self._entry.arguments)

    def _launch(self, arguments: list[Any], stream: int, wait: bool) -> list[Any] | None:
        if self._launches is None:
            return []
        words = as_words(self._entry.arguments, arguments) if self._has_wide_number else arguments
        return self._launches.queue(stream, words, wait)


class ModuleCall(PreparedCall):
    """Calls a module whose launches only IREE knows. It always blocks, and takes no empty tensor."""

    def __init__(self, loaded: LoadedProgram, call: CheckedCall, library: Library) -> None:
        super().__init__(loaded, call, library)
        self._module = loaded.module
        tensors = [
            (slot, buffer_size(x)) for (slot, _), x in zip(self._address_slots, call.binding.layouts, strict=True)
        ]
        self._buffer_slots = tensors + self._workspace_slots
        # A borrowed buffer is only a range of addresses, so it serves whichever tensor lies there next.
        self._borrow = functools.lru_cache(_REMEMBERED_BUFFERS)(functools.partial(self._device.borrow, owner=None))

    def _launch(self, arguments: list[Any], stream: int, wait: bool) -> list[Any] | None:
        for slot, size in self._buffer_slots:
            arguments[slot] = self._borrow(arguments[slot], size)
        return self._module.call(self._entry.function, arguments, after=stream)
