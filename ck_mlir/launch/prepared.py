"""The short way for tensors that are already on the GPU: checked once, then only launched."""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from ck_mlir import dlpack
from ck_mlir.artifacts.manifest import dynamic_lds_bytes
from ck_mlir.launch import recording
from ck_mlir.launch.binding import Binding, scalar_bits
from ck_mlir.launch.libraries import Library
from ck_mlir.launch.transfer import LEAST_BYTES, buffer_size, check_sharing
from ck_mlir.ops.operands import as_tensor
from ck_mlir.pipelines.program import Entry, Program
from ck_mlir.runtime import Buffer, Device, Launches, Module, Shape
from ck_mlir.signature import ALIGNMENT, Role, TensorType

_REMEMBERED_BUFFERS = 64


class CheckedCall(NamedTuple):
    program: Program
    in_place: frozenset[str]
    entry: Entry
    binding: Binding
    library: Library
    device: Device


class Plan(ABC):
    """A call with all but its addresses and scalars worked out. It serves any tensors of the same layouts."""

    def __init__(self, call: CheckedCall) -> None:
        program, in_place, entry, binding, library, device = call
        signature, sizes, layouts = program.signature, binding.sizes, binding.layouts
        self._program, self._in_place, self._entry, self._sizes = program, in_place, entry, sizes
        self._layouts, self._library, self._device = layouts, library, device
        self._ordinal = int(device.name.partition(":")[2]) if device.kind != "emulator" else 0

        # Positions count the inputs, then the outputs.
        position = {p.name: i for i, p in enumerate((*signature.inputs, *signature.outputs))}
        self._tensors = [position[p.name] for p in signature.tensors]
        self._scalars = [(position[p.name], p) for p in signature.scalars]
        self._outputs = [
            (position[p.name], (x.shape_at({}), x.strides_at({}), x.dtype))
            for p, x in zip(signature.tensors, layouts, strict=True)
            if p.role is not Role.INPUT
        ]
        self._extents = [(x.span_at({}) - int(x.offset)) * x.dtype.size if x.span_at({}) else 0 for x in layouts]
        self._empty = [i for i, extent in enumerate(self._extents) if not extent]
        self._pairs = [
            (i, j, layouts[i] == layouts[j] and first.name in in_place)
            for (i, first), (j, second) in itertools.combinations(enumerate(signature.tensors), 2)
            if not (first.role is second.role is Role.INPUT)
        ]

        self._workspaces = [max(size.evaluate(sizes), LEAST_BYTES) for size in entry.workspaces]
        self._symbols = [sizes[name] for name in signature.symbols]

    def run(self, values: list[Any], wait: bool) -> Any:
        """`values` are the inputs, then the outputs, with None for one that is to be made."""
        library, example, given = self._library, values[self._tensors[0]], []
        for position, layout in self._outputs:
            if values[position] is None:
                values[position] = dlpack.empty_like(example, *layout)
            else:
                given.append(values[position])
        addresses = [library.address(values[position]) for position in self._tensors]
        self._check_sharing(values, addresses)
        for i in self._empty:  # a masked load may still read from the start of a buffer
            addresses[i] = addresses[self._extents.index(max(self._extents))]
        scratch = [library.scratch(example, size) for size in self._workspaces]
        addresses = [*(address & -ALIGNMENT for address in addresses), *map(library.address, scratch)]
        scalars = [scalar_bits(parameter, values[position]) for position, parameter in self._scalars]

        reports = self._launch(addresses, scalars, library.stream(self._ordinal), wait)
        for tensor in given:
            library.mark_written(tensor)
        recording.note(self._device.name, self._program.schedule, self._entry, self._sizes, reports)
        return values[-1] if len(self._outputs) == 1 else tuple(values[-len(self._outputs) :])

    @abstractmethod
    def _launch(self, addresses: list[int], scalars: list[int], stream: int, wait: bool) -> list[Any] | None:
        """Run after the work on `stream`. The addresses are the tensors', then the workspaces'."""

    def _check_sharing(self, values: Sequence[Any], addresses: Sequence[int]) -> None:
        """Tensors whose ranges meet may still be apart, as two halves of the same rows are."""
        for i, j, may_be_one in self._pairs:
            gap = addresses[j] - addresses[i]
            if -self._extents[j] < gap < self._extents[i] and (gap or not may_be_one):
                tensors = [as_tensor(values[position], "a tensor") for position in self._tensors]
                check_sharing(self._program.signature.tensors, tensors, self._in_place)
                return


class StreamPlan(Plan):
    """Puts our own launches on the caller's stream."""

    def __init__(self, call: CheckedCall, code: bytes) -> None:
        super().__init__(call)
        shapes = [
            Shape(x.symbol, x.grid.evaluate(self._sizes), x.threads, dynamic_lds_bytes(x, self._program.target))
            for x in (self._entry.dispatches if has_results(self._layouts, len(self._outputs)) else ())
        ]
        self._is_wide = [parameter.dtype.size == 8 for _, parameter in self._scalars]
        words = len(self._scalars) + sum(self._is_wide) + len(self._symbols)
        self._launches = Launches(self._device, code, shapes, len(self._tensors) + len(self._workspaces) + words)

    def _launch(self, addresses: list[int], scalars: list[int], stream: int, wait: bool) -> list[Any] | None:
        words: list[int] = []
        for bits, is_wide in zip(scalars, self._is_wide, strict=True):
            words += (bits, bits >> 32) if is_wide else (bits,)
        return self._launches.queue(stream, addresses + words + self._symbols, wait)


class ModulePlan(Plan):
    """Calls a module whose launches only IREE knows. It always blocks, and takes no empty tensor."""

    def __init__(self, call: CheckedCall, module: Module) -> None:
        super().__init__(call)
        self._module, self._bytes = module, [*map(buffer_size, self._layouts), *self._workspaces]
        # A borrowed buffer is only a range of addresses, so it serves whichever tensor lies there next.
        self._borrow = functools.lru_cache(_REMEMBERED_BUFFERS)(functools.partial(self._device.borrow, owner=None))

    def _launch(self, addresses: list[int], scalars: list[int], stream: int, wait: bool) -> list[Any] | None:
        arguments: list[Buffer | int] = [*map(self._borrow, addresses, self._bytes), *scalars, *self._symbols]
        return self._module.call(self._entry.function, arguments, after=stream)


def has_results(layouts: Sequence[TensorType], outputs: int) -> bool:
    return any(0 not in layout.shape for layout in layouts[-outputs:])
