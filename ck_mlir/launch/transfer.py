"""Giving a kernel the memory of its tensors, and bringing results back to the host."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from ck_mlir import dlpack
from ck_mlir.errors import EmulatorFault, OperandError
from ck_mlir.ops.operands import Tensor
from ck_mlir.runtime import Buffer, Device
from ck_mlir.signature import Parameter, Role, TensorType, span

POISON = 0xFF  # NaN in every float type but FNUZ, where it is the most negative number
LEAST_BYTES = 16  # a masked load may read this much from the start of any buffer
_OVERLAP_EFFORT = 10_000


class Transfer:
    """The buffers of one call. Host outputs change only in `finish`, after the kernels have succeeded."""

    def __init__(self, device: Device, poison: bool, is_grouped: bool) -> None:
        self._device, self._poison = device, poison
        self._writes_in_place = not (poison or is_grouped)  # one group's output may be another's input
        self._pending: list[tuple[str, np.ndarray, TensorType, Buffer, np.ndarray | None]] = []

    def buffers(
        self,
        parameters: Sequence[Parameter],
        tensors: Sequence[Tensor],
        layouts: Sequence[TensorType],
        in_place: frozenset[str],
        kept: Collection[str],
    ) -> list[Buffer]:
        """`in_place` names the inputs that may be the very memory of an output.

        The kernel sees the old contents of the outputs that it adds to, and of those in `kept`.
        """
        shared = check_sharing(parameters, tensors, in_place)
        buffers: list[Buffer] = []
        for position, (parameter, tensor, layout) in enumerate(zip(parameters, tensors, layouts, strict=True)):
            if parameter.role is Role.INPUT:
                buffers.append(self._input(tensor, layout))
                continue
            twins = [i for i, is_twin in shared[position].items() if is_twin]
            twin = next((buffers[i] for i in twins if i < position and layouts[i] == layout), None)
            is_read = parameter.role is Role.ACCUMULATE or parameter.name in kept
            buffers.append(self._output(parameter, tensor, layout, twin, not shared[position], is_read))
        return buffers

    def _input(self, tensor: Tensor, layout: TensorType) -> Buffer:
        if not isinstance(tensor, np.ndarray):
            return self._borrow(tensor.address, layout, tensor)
        if self._is_usable_in_place(tensor, layout):
            return self._borrow(tensor.ctypes.data, layout, tensor)
        return self._device.upload(_image(tensor, layout))

    def _output(
        self,
        parameter: Parameter,
        tensor: Tensor,
        layout: TensorType,
        twin: Buffer | None,
        is_alone: bool,
        is_read: bool,
    ) -> Buffer:
        is_writable = tensor.flags.writeable if isinstance(tensor, np.ndarray) else not tensor.read_only
        if not is_writable:
            raise OperandError(f"{parameter.name} is read-only. Pass a tensor that can be written.")
        if not isinstance(tensor, np.ndarray) or (
            is_alone and self._writes_in_place and self._is_usable_in_place(tensor, layout)
        ):
            return self._input(tensor, layout)
        before = None
        if twin or is_read:
            before = _image(tensor, layout)
        elif self._poison:
            before = np.full(buffer_size(layout), POISON, np.uint8)
        if twin and self._device.kind != "cpu":
            buffer = twin
        else:
            buffer = self._device.allocate(buffer_size(layout)) if before is None else self._device.upload(before)
        self._pending.append((parameter.name, tensor, layout, buffer, before))
        return buffer

    def _is_usable_in_place(self, array: np.ndarray, layout: TensorType) -> bool:
        aligned = self._device.kind == "cpu" and array.ctypes.data % self._device.alignment == 0
        return aligned and _is_laid_out(array, layout)

    def _borrow(self, address: int, layout: TensorType, owner: object) -> Buffer:
        if 0 in layout.shape:
            return self._device.allocate(LEAST_BYTES)
        return self._device.borrow(address - int(layout.offset) * layout.dtype.size, buffer_size(layout), owner)

    def finish(self) -> None:
        for name, array, layout, buffer, before in self._pending:
            image = np.empty(buffer_size(layout), np.uint8)
            self._device.download(buffer, image)
            elements = _elements(image, layout)
            if self._poison and before is not None and image.size > array.nbytes:
                expected = before.copy()
                _elements(expected, layout)[...] = elements
                if not np.array_equal(expected, image):
                    raise EmulatorFault(f"the kernel wrote between the elements of {name}.")
            array[...] = elements


def check_sharing(
    parameters: Sequence[Parameter], tensors: Sequence[Tensor], in_place: frozenset[str]
) -> dict[int, dict[int, bool]]:
    """For each output, the inputs that it overlaps, and whether each may be updated in place.

    A host output may overlap any input, since it can be computed elsewhere and copied back.
    """
    shared: dict[int, dict[int, bool]] = {}
    for position, (parameter, tensor) in enumerate(zip(parameters, tensors, strict=True)):
        if parameter.role is Role.INPUT:
            continue
        shared[position] = {
            i: parameters[i].name in in_place and _same_view(other, tensor)
            for i, other in enumerate(tensors)
            if i != position and _overlap(other, tensor)
        }
        for i, is_twin in shared[position].items():
            if parameters[i].role is not Role.INPUT or not (is_twin or isinstance(tensor, np.ndarray)):
                raise OperandError(
                    f"{parameter.name} shares memory with {parameters[i].name}, which would be overwritten while "
                    "it is in use. Only an epilogue operand that is the very same view may; pass a copy."
                )
    return shared


def check_groups_apart(parameters: Sequence[Parameter], groups: Sequence[Sequence[Tensor]]) -> None:
    """Groups run in no order, so none may write what another writes or, on a GPU, reads."""
    members = [(number, p, x) for number, group in enumerate(groups) for p, x in zip(parameters, group, strict=True)]
    starts, ends = np.array([np.lib.array_utils.byte_bounds(_addresses(x)) for *_, x in members], np.uint64).T
    for (number, parameter, tensor), start, end in zip(members, starts, ends, strict=True):
        for i in () if parameter.role is Role.INPUT else np.flatnonzero((starts < end) & (start < ends)):
            other_number, other, memory = members[i]
            is_copied_back = other.role is Role.INPUT and isinstance(tensor, np.ndarray)
            are_atomic = other.role is parameter.role is Role.ACCUMULATE and not isinstance(tensor, np.ndarray)
            if other_number != number and not (is_copied_back or are_atomic) and _overlap(memory, tensor):
                raise OperandError(
                    f"{parameter.name} of group {number} shares memory with {other.name} of group {other_number}, "
                    "and groups run in no order. Give each group an output of its own."
                )


def buffer_size(layout: TensorType) -> int:
    return max(layout.span_at({}) * layout.dtype.size, LEAST_BYTES)


def _elements(image: np.ndarray, layout: TensorType) -> np.ndarray:
    size = layout.dtype.size
    strides = [stride * size for stride in layout.strides_at({})]
    return np.ndarray(
        layout.shape_at({}),
        layout.dtype.numpy,
        image,
        int(layout.offset) * size * (0 not in layout.shape),
        strides,
    )


def _is_laid_out(array: np.ndarray, layout: TensorType) -> bool:
    axes = zip(array.shape, array.strides, layout.strides_at({}), strict=True)
    same_strides = all(size == 1 or have == want * array.itemsize for size, have, want in axes)
    whole = layout.span_at({}) * array.itemsize >= LEAST_BYTES
    return same_strides and whole and array.dtype.isnative and layout.offset == 0


def _image(array: np.ndarray, layout: TensorType) -> np.ndarray:
    """The bytes that the kernel should see. They are the array's own, gaps included, if it has that layout."""
    if _is_laid_out(array, layout):
        return np.lib.stride_tricks.as_strided(
            array.view(f"u{array.itemsize}"), (layout.span_at({}),), (array.itemsize,)
        ).view(np.uint8)
    image = np.full(buffer_size(layout), POISON, np.uint8)
    _elements(image, layout)[...] = array
    return image


def _same_view(x: Tensor, y: Tensor) -> bool:
    first, second = ((z.ctypes.data, z.shape, z.strides, z.dtype) for z in map(_addresses, (x, y)))
    return first == second


def _overlap(x: Tensor, y: Tensor) -> bool:
    if isinstance(x, np.ndarray) != isinstance(y, np.ndarray):
        return False
    if (
        isinstance(x, dlpack.TensorView)
        and isinstance(y, dlpack.TensorView)
        and (_end(x) <= y.address or _end(y) <= x.address)
    ):
        return False
    return np.may_share_memory(_addresses(x), _addresses(y), max_work=_OVERLAP_EFFORT)  # type: ignore[arg-type]


def _end(view: dlpack.TensorView) -> int:
    return view.address + span(view.shape, view.strides) * view.dtype.size


def _addresses(tensor: Tensor) -> np.ndarray:
    """An array over the same addresses, for numpy's reasoning about them. It is never read."""
    if isinstance(tensor, np.ndarray):
        return tensor
    return dlpack.TensorView(tensor.address, tensor.shape, tensor.strides, tensor.dtype, "cpu", True, tensor).as_numpy()
