"""A region at run time: it makes the results, and launches the kernel that fills them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ck_mlir.api.kernel import Kernel, Lowering, compile_for
from ck_mlir.dtypes import as_dtype
from ck_mlir.launch import fingerprint
from ck_mlir.launch.runner import Repeated
from ck_mlir.ops.base import Op
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.lang.memory import NEAR_BYTES
from ck_mlir.signature import ALIGNMENT, TensorType, packed_strides, slowest_first
from ck_mlir.targets import Target
from ck_mlir.torch.backend import nodes
from ck_mlir.torch.backend.layouts import Examples
from ck_mlir.torch.backend.regions import Region

_REMEMBERED_CALLS = 256


class Launcher:
    def __init__(self, region: Region, examples: Examples, home: torch.device, device: str, target: Target) -> None:
        """`home` is where the tensors are, and `device` where the kernel runs."""
        self.__name__ = region.kind.replace(" ", "_")  # for the graph's code
        self.region, self._home, self._device, self._target = region, home, device, target
        results = [examples[x] for x in region.results]
        self._forms = [(slowest_first(x.stride()), x.dtype) for x in results]
        is_fixed = not any(nodes.varies(nodes.value_of(x).shape) for x in region.results)
        self._fixed = [(x.shape, x.stride(), x.dtype) for x in results] if is_fixed else None
        values = [examples[x] for x in region.arguments]
        assert list(map(tuple, region.shapes(values))) == [x.shape for x in results], region.nodes
        self.op = self._describe(*region.operands(values, results))
        self.kernels: list[Kernel] = []  # the first is for `op`
        self._chosen = fingerprint.Memo[Repeated](_REMEMBERED_CALLS)

    def compile(self, lower: Lowering) -> Kernel:
        return compile_for(self.op, self._target, Schedule(), lower=lower)

    def __call__(self, *values: Any) -> list[Tensor]:
        layouts = self._fixed or [
            (shape, packed_strides(shape, order), dtype)
            for shape, (order, dtype) in zip(self.region.shapes(values), self._forms, strict=True)
        ]
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device=self._home) for shape, strides, dtype in layouts
        ]
        inputs, outputs = self.region.operands(values, results)
        inputs, outputs = tuple(inputs), tuple(outputs)
        key = fingerprint.of_argument(inputs + outputs)
        if not (run := self._chosen.get(key)):
            run = self._kernel_for(inputs, outputs)._run.for_calls_like(inputs, outputs, self._device)
            self._chosen.remember(key, run)
        run(inputs, outputs, False)
        return results

    def _kernel_for(self, inputs: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> Kernel:
        """torch's guards let a tensor's alignment change, and some sizes that an op cannot leave to run time."""
        if not (kernel := next((x for x in self.kernels if x._run.takes(inputs, outputs)), None)):
            self.kernels.append(kernel := compile_for(self._describe(inputs, outputs), self._target, Schedule()))
        return kernel

    def _describe(self, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> Op:
        types = [self._type_of(x) if isinstance(x, Tensor) else x for x in (*inputs, *outputs)]
        op = self.region.describe(types[: len(inputs)], types[len(inputs) :], is_general=True)
        pairs = zip(op._signature.tensors, (x for x in types if isinstance(x, TensorType)), strict=True)
        if any(not p.tensor.is_static and x.span_at({}) * x.dtype.size > NEAR_BYTES for p, x in pairs):
            return self.region.describe(types[: len(inputs)], types[len(inputs) :], is_general=False)
        return op

    def _type_of(self, x: Tensor) -> TensorType:
        """A host tensor is moved to an aligned address on its way. An example's memory starts at one."""
        past = x.storage_offset() * x.element_size() if x.is_meta else x.data_ptr()
        offset = 0 if self._home.type == "cpu" else past % ALIGNMENT // x.element_size()
        return TensorType(as_dtype(x.dtype), tuple(x.shape), x.stride(), offset)
