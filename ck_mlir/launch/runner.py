"""The calls of one compiled program, each sent the shortest way that its arguments allow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ck_mlir import dlpack
from ck_mlir.artifacts.parts import Parts
from ck_mlir.errors import DeviceError, OperandError
from ck_mlir.launch import fingerprint
from ck_mlir.launch.checks import CallChecker, CheckedCall, outputs_in
from ck_mlir.launch.devices import device_for
from ck_mlir.launch.loaded import LoadedProgram
from ck_mlir.launch.prepared import ModuleCall, PreparedCall, StreamCall
from ck_mlir.launch.staged import StagedCall
from ck_mlir.ops.base import Op
from ck_mlir.ops.gemm import split_groups
from ck_mlir.ops.operands import flatten, is_scalar
from ck_mlir.runtime import Device

_REMEMBERED_CALLS = 256

Repeated = Callable[[Sequence[Any], Any, bool], Any]  # takes the arguments, `out` and `wait`


class Runner:
    """Tensors of torch or CuPy on a GPU take a `PreparedCall`, unless they are grouped. All others are staged."""

    def __init__(self, parts: Parts, op: Op | None = None) -> None:
        program, self._op = parts.program, op
        self._parts, self._program, self._signature = parts, program, program.signature
        self._checker = CallChecker(program)
        self._loaded: dict[Device, LoadedProgram] = {}
        self._prepared = fingerprint.Memo[PreparedCall | None](_REMEMBERED_CALLS)
        self._can_prepare = program.target.family != "cpu" and not program.signature.grouped
        self._can_queue = self._can_prepare and program.schedule.pipeline == "tiled"

    def __call__(
        self, arguments: Sequence[Any], out: Any, device_name: str, poison: bool = False, wait: bool = True
    ) -> Any:
        """Without `wait` the call may return early, if it can be queued."""
        if self._can_prepare and not poison:
            values, prepared = self._look_up(arguments, out, device_name)
            if prepared:
                return prepared.run(values, wait)
        staged, calls = self._stage(arguments, out, device_name, poison)
        staged.run()
        staged.finish()
        for result in (x for call in calls for x in call.results):
            if library := dlpack.library_of(type(result)):
                library.mark_written(result)
        results = [call.results[0] if len(call.results) == 1 else tuple(call.results) for call in calls]
        return results if self._signature.grouped else results[0]

    def enqueue(self, arguments: Sequence[Any], out: Any, device_name: str) -> Any:
        if self._can_queue:
            values, prepared = self._look_up(arguments, out, device_name)
            if prepared:
                return prepared.run(values, wait=False)
            reason = "its tensors must all be torch's, or all CuPy's, and on the GPU"
        else:
            reason = "it is grouped" if self._signature.grouped else "IREE launches the iree pipeline's kernels itself"
        raise DeviceError(f"this kernel cannot be queued on a stream: {reason}. Call it instead, which blocks.")

    def for_calls_like(self, arguments: Sequence[Any], out: Any, device_name: str) -> Repeated:
        """For a caller that has compared the fingerprints itself, which takes as long as the rest of a call."""
        prepared, signature = self.prepared_for(arguments, out, device_name), self._signature
        if not prepared:
            return lambda arguments, out, wait: self(arguments, out, device_name, wait=wait)
        return lambda arguments, out, wait: prepared.run([*flatten(arguments), *outputs_in(out, signature)], wait)

    def prepared_for(self, arguments: Sequence[Any], out: Any, device_name: str) -> PreparedCall | None:
        return self._look_up(arguments, out, device_name)[1] if self._can_prepare else None

    def load(self, device_name: str) -> None:
        """Ahead of the first call. NVIDIA's driver compiles PTX as it loads, which other threads need not wait for."""
        if self._can_queue:
            self._load(device_name, []).load_code()

    def takes(self, arguments: Sequence[Any], out: Any, device_name: str) -> bool:
        """Whether these tensors have sizes and layouts that the kernel serves."""
        try:
            if not self.prepared_for(arguments, out, device_name):
                self._checker.check(flatten(arguments), out)
        except OperandError:
            return False
        return True

    def stage(self, arguments: Sequence[Any], out: Any, device_name: str) -> StagedCall:
        """The call with its tensors on the device, and not yet run."""
        return self._stage(arguments, out, device_name, poison=False)[0]

    def _stage(
        self, arguments: Sequence[Any], out: Any, device_name: str, poison: bool
    ) -> tuple[StagedCall, list[CheckedCall]]:
        groups = split_groups([*arguments, out]) if self._signature.grouped else [[*arguments, out]]
        calls = [self._checker.check(flatten(group[:-1]), group[-1]) for group in groups]
        if self._op:
            for call in calls:
                self._op._check_values({p.name: x for p, x in zip(self._signature.tensors, call.tensors, strict=True)})
        loaded = self._load(device_name, calls)
        staged = StagedCall(loaded, calls, poison)
        if loaded.device.kind in ("hip", "cuda"):
            given = [x for group in groups for x in flatten(group[:-1]) if hasattr(x, "__dlpack__")]
            dlpack.wait_for_producer(*given, *(x for call in calls for x in call.results))
        return staged, calls

    def _look_up(self, arguments: Sequence[Any], out: Any, device_name: str) -> tuple[list[Any], PreparedCall | None]:
        """The inputs and outputs in one list, and the prepared call that takes it, if there can be one."""
        inputs = flatten(arguments)
        values = [*inputs, *outputs_in(out, self._signature)]
        try:
            key = (device_name, len(inputs), *map(fingerprint.of_argument, values))
            return values, self._prepared[key]
        except fingerprint.Opaque:
            return values, None
        except KeyError:
            pass
        return values, self._prepared.remember(key, self._prepare(inputs, out, device_name))

    def _prepare(self, inputs: Sequence[Any], out: Any, device_name: str) -> PreparedCall | None:
        given = [x for x in (*inputs, *outputs_in(out, self._signature)) if not (x is None or is_scalar(x))]
        library, *others = {dlpack.library_of(type(x)) for x in given} or {None}
        if others or library is None or not self._signature.inputs:
            return None
        call = self._checker.check(inputs, out)
        if any(isinstance(x, np.ndarray) for x in call.tensors):
            return None
        if not self._can_queue and any(0 in layout.shape for layout in call.binding.layouts):
            return None
        kind = StreamCall if self._can_queue else ModuleCall
        return kind(self._load(device_name, [call]), call, library)

    def _load(self, device_name: str, calls: Sequence[CheckedCall]) -> LoadedProgram:
        device = device_for(self._program.target, device_name, [tensor for call in calls for tensor in call.tensors])
        if device not in self._loaded:
            self._loaded[device] = LoadedProgram(self._parts, device)
        return self._loaded[device]
