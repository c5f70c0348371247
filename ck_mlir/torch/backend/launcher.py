"""A region at run time: it makes the results, and launches the kernel that fills them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ck_mlir.api.kernel import Kernel, Lowering, compile_for
from ck_mlir.dtypes import as_dtype
from ck_mlir.launch import fingerprint
from ck_mlir.ops.base import Op
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.lang.memory import NEAR_BYTES
from ck_mlir.signature import ALIGNMENT, TensorType, packed_strides, slowest_first
from ck_mlir.targets import Target
from ck_mlir.torch.backend import nodes
from ck_mlir.torch.backend.layouts import Examples
from ck_mlir.torch.backend.regions import Region
from ck_mlir.torch.backend.replays import Replay, allocate, replay_of

_REMEMBERED_CALLS = 256


class Launcher:
    def __init__(self, region: Region, examples: Examples, home: torch.device, device: str, target: Target) -> None:
        """`home` is where the tensors are, and `device` where the kernel runs."""
        self.__name__ = region.kind.replace(" ", "_")  # for the graph's code
        self.region, self._home, self._device, self._target = region, home, device, target
        results = [examples[x] for x in region.results]
        self._forms = [(slowest_first(x.stride()), x.dtype) for x in results]
        self._fixed = [(x.shape, x.stride(), x.dtype) for x in results] if region.results[0] in examples.fixed else None
        values = [examples[x] for x in region.arguments]
        assert list(map(tuple, region.shapes(values))) == [x.shape for x in results], region.nodes
        self.op = self._describe(*region.operands(values, results))
        self.kernels: list[Kernel] = []  # the first is for `op`
        self.sources = nodes.sources_of(region.arguments)  # what a call takes. It makes the views of them itself.
        self._unsure = [i for i, x in enumerate(self.sources) if x not in examples.fixed]
        self._chosen = fingerprint.Memo[Kernel](_REMEMBERED_CALLS)
        self._replays = fingerprint.Memo[Replay | None](_REMEMBERED_CALLS)

    def compile(self, lower: Lowering) -> Kernel:
        kernel = compile_for(self.op, self._target, Schedule(), lower=lower)
        if self._home.type != "cpu":
            kernel._run.load(self._device)
        return kernel

    def __call__(self, *sources: Any) -> list[Tensor]:
        if replay := self._replays.get(key := self._key(sources)):
            return replay(sources)
        values = self._arguments(sources)
        layouts = self._fixed or [
            (shape, packed_strides(shape, order), dtype)
            for shape, (order, dtype) in zip(self.region.shapes(values), self._forms, strict=True)
        ]
        results = allocate(layouts, self._home)
        inputs, outputs = map(tuple, self.region.operands(values, results))
        if not (kernel := self._chosen.get(key)):
            kernel = self._chosen.remember(key, self._kernel_for(inputs, outputs))
        elif key not in self._replays:  # only now, as most sizes of a growing cache never come again
            call = kernel._run.prepared_for(inputs, outputs, self._device)
            self._replays.remember(key, replay_of(call, self._operands, sources, layouts, self._home) if call else None)
        kernel._run(inputs, outputs, self._device, wait=False)
        return results

    def _key(self, sources: Sequence[Any]) -> Hashable:
        """An integer may be a size, so its value counts."""
        try:
            return tuple([x if isinstance(x := sources[i], int) else fingerprint.of_argument(x) for i in self._unsure])
        except fingerprint.Opaque:  # a subclass, or a sparse tensor whose values are read
            return object()

    def _arguments(self, sources: Sequence[Any]) -> list[Any]:
        known = dict(zip(self.sources, sources, strict=True))
        return [nodes.viewed(x, known) for x in self.region.arguments]

    def _operands(self, sources: Sequence[Any], results: Sequence[Tensor]) -> list[Any]:
        inputs, outputs = self.region.operands(self._arguments(sources), results)
        return [*inputs, *outputs]

    def _kernel_for(self, inputs: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> Kernel:
        """torch's guards let a tensor's alignment change, and some sizes that an op cannot leave to run time."""
        if not (kernel := next((x for x in self.kernels if x._run.takes(inputs, outputs, self._device)), None)):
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
