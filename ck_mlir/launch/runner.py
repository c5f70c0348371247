"""One call of a compiled program: from a user's arguments to the runtime's buffers and back."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ck_mlir import dlpack
from ck_mlir.compiler import Binary
from ck_mlir.errors import DeviceError, OperandError
from ck_mlir.launch import fingerprint, libraries, recording
from ck_mlir.launch.binding import Binding, Given, bind, scalar_bits
from ck_mlir.launch.prepared import CheckedCall, ModulePlan, Plan, StreamPlan, has_results
from ck_mlir.launch.transfer import LEAST_BYTES, Transfer, check_groups_apart
from ck_mlir.ops.gemm import split_groups
from ck_mlir.ops.operands import Tensor, as_tensor, flatten, is_scalar, tensor_type
from ck_mlir.pipelines.program import GROUPS, TILES, Entry, Program
from ck_mlir.runtime import Buffer, Device, Module, open_device
from ck_mlir.signature import MAX_EXTENT, Role, TensorType

_REMEMBERED_BINDINGS = 256
_workspaces = threading.local()  # a thread's calls block, so they can all use the same memory


def choose_device(name: str, tensors: Sequence[Any], default: str = "auto") -> Device:
    """The named device. With "auto", the one that the tensors are on, or else `default`."""
    homes = {x.device for x in tensors if isinstance(x, dlpack.TensorView)}
    device = open_device(name if name != "auto" else min(homes, default=default))
    if strangers := homes - {device.name}:
        raise DeviceError(
            f"a tensor is on {min(strangers)}, but the call runs on {device.name}. Copy it there, or to the host."
        )
    return device


@dataclass
class _Arguments:
    """One set of arguments, checked against the signature."""

    results: list[Any]
    tensors: list[Tensor]
    binding: Binding
    numbers: list[int]


class Runner:
    """Tensors of torch or CuPy on a GPU go by a `Plan`, unless they are grouped. Other calls are checked each time."""

    def __init__(self, program: Program, binary: Binary, in_place: frozenset[str]) -> None:
        self._program, self._signature, self._binary, self._in_place = program, program.signature, binary, in_place
        self._modules: weakref.WeakKeyDictionary[Device, Module] = weakref.WeakKeyDictionary()
        self._bind = functools.lru_cache(_REMEMBERED_BINDINGS)(self._checked_binding)
        self._plans: dict[Hashable, Plan | None] = {}
        self._can_plan = program.target.family != "cpu" and not program.signature.grouped
        self._can_queue = self._can_plan and program.schedule.pipeline == "tiled"

    def __call__(
        self, arguments: Sequence[Any], out: Any, device_name: str, poison: bool = False, wait: bool = True
    ) -> Any:
        """Without `wait` the call may return early, if it can be queued."""
        values = self._values(arguments, out)
        if not poison and (plan := self._plan(values, out, device_name)):
            return plan.run(values, wait)
        return self._call_module(arguments, out, device_name, poison)

    def enqueue(self, arguments: Sequence[Any], out: Any, device_name: str) -> Any:
        values = self._values(arguments, out)
        if self._can_queue and (plan := self._plan(values, out, device_name)):
            return plan.run(values, wait=False)
        if self._can_queue:
            reason = "its tensors must all be torch's, or all CuPy's, and on the GPU"
        else:
            reason = "it is grouped" if self._signature.grouped else "IREE launches the iree pipeline's kernels itself"
        raise DeviceError(f"this kernel cannot be queued on a stream: {reason}. Call it instead, which blocks.")

    def _values(self, arguments: Sequence[Any], out: Any) -> list[Any]:
        return [*flatten(arguments), *self._outs(out)]

    def _outs(self, out: Any) -> Sequence[Any]:
        return out if isinstance(out, tuple) else [out, *[None] * (len(self._signature.outputs) - 1)]

    def _plan(self, values: Sequence[Any], out: Any, device_name: str) -> Plan | None:
        if not self._can_plan:
            return None
        count = len(values) - len(self._outs(out))
        try:
            key = (device_name, count, *map(fingerprint.of_argument, values))
            return self._plans[key]
        except fingerprint.Opaque:
            return None
        except KeyError:
            pass
        plan = self._make_plan(values[:count], out, device_name)
        if len(self._plans) >= _REMEMBERED_BINDINGS:
            self._plans.clear()
        self._plans[key] = plan
        return plan

    def _make_plan(self, arguments: Sequence[Any], out: Any, device_name: str) -> Plan | None:
        given = [x for x in (*arguments, *self._outs(out)) if not (x is None or is_scalar(x))]
        library, *others = {libraries.library_of(type(x)) for x in given} or {None}
        if others or library is None or not self._signature.inputs:
            return None
        call = self._prepare(arguments, out)
        if any(isinstance(x, np.ndarray) for x in call.tensors):
            return None
        device, entry = self._device(device_name, call.tensors), self._entry([call])
        _check_counters(entry, call.binding.sizes)
        checked = CheckedCall(self._program, self._in_place, entry, call.binding, library, device)
        if self._can_queue:
            return StreamPlan(checked, self._binary.hsaco or (self._binary.assembly or "").encode())
        return None if any(0 in x.shape for x in call.binding.layouts) else ModulePlan(checked, self._module(device))

    def _call_module(self, arguments: Sequence[Any], out: Any, device_name: str, poison: bool) -> Any:
        groups = split_groups([*arguments, out]) if self._signature.grouped else [[*arguments, out]]
        calls = [self._prepare(flatten(group[:-1]), group[-1]) for group in groups]
        device = self._device(device_name, [tensor for call in calls for tensor in call.tensors])
        outputs = len(self._signature.outputs)
        busy = [call for call in calls if has_results(call.binding.layouts, outputs)]
        if len(busy) > 1:
            check_groups_apart(self._signature.tensors, [call.tensors for call in busy])
        transfer = Transfer(device, poison or device.kind == "emulator", is_grouped=len(busy) > 1)
        buffers = [
            transfer.buffers(self._signature.tensors, x.tensors, x.binding.layouts, self._in_place) for x in busy
        ]
        if device.kind in ("hip", "cuda"):
            given = [x for group in groups for x in flatten(group[:-1]) if hasattr(x, "__dlpack__")]
            dlpack.wait_for_producer(*given, *(x for call in calls for x in call.results))
        if busy and self._program.entries[0].group_tiles is not None:
            self._launch_groups(device, busy, buffers)
        else:
            for call, own in zip(busy, buffers, strict=True):
                self._launch(device, self._entry([call]), call.binding.sizes, own, call.numbers)
        transfer.finish()
        for result in (x for call in calls for x in call.results):
            if library := libraries.library_of(type(result)):
                library.mark_written(result)
        results = [call.results[0] if outputs == 1 else tuple(call.results) for call in calls]
        return results if self._signature.grouped else results[0]

    def _prepare(self, arguments: Sequence[Any], out: Any) -> _Arguments:
        signature = self._signature
        if len(arguments) != len(signature.inputs):
            names = ", ".join(p.name for p in signature.inputs)
            raise OperandError(f"this kernel takes {len(signature.inputs)} arguments ({names}), not {len(arguments)}.")
        outs = self._outs(out)
        if len(outs) != len(signature.outputs) or any(isinstance(x, list) or is_scalar(x) for x in outs):
            raise OperandError(
                f"out must be {len(signature.outputs)} tensor(s): {', '.join(str(p.type) for p in signature.outputs)}."
            )
        values = dict(zip((p.name for p in (*signature.inputs, *signature.outputs)), (*arguments, *outs), strict=True))
        tensors = {
            p.name: as_tensor(values[p.name], p.name)
            for p in signature.tensors
            if p.role is Role.INPUT or values[p.name] is not None
        }
        given = {name: Given(tensor_type(x, name), isinstance(x, np.ndarray)) for name, x in tensors.items()}
        binding = self._bind(tuple(given.get(p.name) for p in signature.tensors))
        for parameter, layout in zip(signature.tensors, binding.layouts, strict=True):
            if parameter.name not in tensors:
                # Results are of the kind of the first tensor on a GPU, or else of the first tensor.
                example = values[min(given, key=lambda name: given[name].is_on_host)] if given else None
                values[parameter.name] = new_result(example, layout)
                tensors[parameter.name] = as_tensor(values[parameter.name], parameter.name)
        numbers = [
            *(scalar_bits(p, values[p.name]) for p in signature.scalars),
            *(binding.sizes[x] for x in signature.symbols),
        ]
        return _Arguments(
            [values[p.name] for p in signature.outputs],
            [tensors[p.name] for p in signature.tensors],
            binding,
            numbers,
        )

    def _checked_binding(self, tensors: tuple[Given | None, ...]) -> Binding:
        binding, limit = bind(self._signature, tensors), self._program.max_dynamic_bytes
        for parameter, layout in zip(self._signature.tensors, binding.layouts, strict=True):
            size = layout.span_at({}) * layout.dtype.size
            if limit and size > limit and not parameter.tensor.is_static:
                raise OperandError(
                    f"{parameter.name} spans {size} bytes; with run-time sizes the limit is {limit}. "
                    "Compile for these sizes, without dynamic= or groups."
                )
        return binding

    def _device(self, name: str, tensors: Sequence[Tensor]) -> Device:
        target = self._program.target
        own = "hip" if target.is_amd else "cuda" if target.family == "hopper" else "cpu"
        remedy = (
            f"device='emulator:{target}' runs it without a GPU" if target.is_amd else "Compile for the device's target"
        )
        try:
            device = choose_device(name, tensors, own)
        except DeviceError as error:
            if name != "auto":
                raise
            raise DeviceError(f"this kernel is for {target}: {error} {remedy}.") from None
        if device.target != target.name:
            raise DeviceError(f"this kernel is for {target}, but {device.name} is a {device.target}. {remedy}.")
        return device

    def _module(self, device: Device) -> Module:
        if device not in self._modules:
            self._modules[device] = device.load(self._binary.vmfb)
        return self._modules[device]

    def _entry(self, calls: Sequence[_Arguments]) -> Entry:
        """Only the last entry takes empty axes, or anything at all."""
        *special, general = self._program.entries
        if not special or any(0 in layout.shape for call in calls for layout in call.binding.layouts):
            return general
        for entry in special:
            if all(call.binding.sizes[name] % unit == 0 for call in calls for name, unit in entry.multiples.items()):
                return entry
        return general

    def _launch_groups(self, device: Device, calls: Sequence[_Arguments], buffers: Sequence[Sequence[Buffer]]) -> None:
        entry, table, tiles = self._entry(calls), [], 0
        assert entry.group_tiles is not None
        for call, own in zip(calls, buffers, strict=True):
            table.append([tiles, *(buffer.address for buffer in own), *call.numbers])
            tiles += entry.group_tiles.evaluate(call.binding.sizes)
        sizes = {**calls[0].binding.sizes, GROUPS: len(calls), TILES: tiles}
        self._launch(device, entry, sizes, [device.upload(np.array(table, np.int64))], [len(calls), tiles])

    def _launch(
        self,
        device: Device,
        entry: Entry,
        sizes: Mapping[str, int],
        buffers: Sequence[Buffer],
        numbers: Sequence[int],
    ) -> None:
        _check_counters(entry, sizes)
        workspaces = [_workspace(device, i, size.evaluate(sizes)) for i, size in enumerate(entry.workspaces)]
        reports = self._module(device).call(entry.function, [*buffers, *workspaces, *numbers])
        recording.note(device.name, self._program.schedule, entry, sizes, reports)


def _check_counters(entry: Entry, sizes: Mapping[str, int]) -> None:
    if (count := max((x.evaluate(sizes) for x in entry.counters), default=0)) > MAX_EXTENT:
        raise OperandError(f"this call has {count} rows, tiles or steps; the limit is {MAX_EXTENT}. Split it.")


def new_result(example: Any, layout: TensorType) -> Any:
    shape, strides = layout.shape_at({}), layout.strides_at({})
    example = example if hasattr(example, "__dlpack__") else np.empty(0)
    if layout.offset and isinstance(as_tensor(example, "the input"), dlpack.TensorView):
        raise OperandError(f"the kernel was compiled for an out= at offset {layout.offset}. Pass such a tensor.")
    try:
        return dlpack.empty_like(example, shape, strides, layout.dtype)
    except (MemoryError, ValueError):
        raise OperandError(f"there is not enough memory for the result, {layout}. Split the call.") from None


def _workspace(device: Device, number: int, size: int) -> Buffer:
    """The thread's own, which only grows. The emulator's is fresh, so that it is poisoned and exactly bounded."""
    size = max(size, LEAST_BYTES)
    if device.kind == "emulator":
        return device.allocate(size)
    kept: dict[tuple[Device, int], Buffer] = vars(_workspaces).setdefault("buffers", {})
    if (device, number) not in kept or kept[device, number].size < size:
        kept[device, number] = device.allocate(size)
    return kept[device, number]
