"""One set of random arguments, on which every candidate is checked and timed."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ck_mlir import timing, verification
from ck_mlir.api.kernel import Kernel
from ck_mlir.errors import OperandError
from ck_mlir.ops.base import Op
from ck_mlir.ops.operands import is_scalar
from ck_mlir.pipelines.program import GROUPS
from ck_mlir.verification import reference
from ck_mlir.verification.intervals import Interval

_REPEATS = 50
_USUAL_GROUPS = 8


def run_time_sizes(op: Op, given: Mapping[str, int]) -> dict[str, int]:
    """The sizes to tune at. They are not guessed, since the best schedule depends on them."""
    signature = op._signature
    names = sorted({size for p in signature.tensors for size in p.tensor.shape if isinstance(size, str)})
    groups = {"groups": _USUAL_GROUPS} if signature.grouped else {}
    sizes = {**groups, **given}
    if sizes.keys() != {*names, *groups} or not all(hasattr(x, "__index__") and x > 0 for x in sizes.values()):
        wanted = f"a positive value for each of {', '.join(names)}" if names else "nothing, as this op's are fixed"
        raise OperandError(f"sizes={dict(given)} must give {wanted}.")
    return {GROUPS if name == "groups" else name: int(size) for name, size in sizes.items()}


class Bench:
    """As `ck.verify`, but numpy's result, which takes longer than all else, is computed once."""

    def __init__(self, op: Op, device: str, sizes: Mapping[str, int]) -> None:
        self._op, self._device, self._signature = op, device, op._signature
        self._random = np.random.default_rng(0)
        self._arguments = [verification._random(p, sizes, self._random) for p in self._signature.inputs]
        self._groups = sizes.get(GROUPS, 1)
        self._old: np.ndarray | None = None  # what an accumulating op adds to
        self._bounds: list[Interval] = []

    def prepare(self, kernels: Sequence[Kernel]) -> None:
        """Compile the modules that timing needs all at once, rather than between measurements."""
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda kernel: timing._repeating(kernel, 1 + _REPEATS), kernels))

    def verify(self, kernel: Kernel) -> None:
        if not self._bounds:
            self._old = verification._old_value(kernel, self._arguments, self._random)
            self._bounds = reference.expected(self._op, self._arguments, self._old)
        inputs = [self._arguments] * self._groups
        for results in verification._call(kernel, inputs, self._outs(), self._device):
            for parameter, result, bounds in zip(self._signature.outputs, results, self._bounds, strict=True):
                verification.compare(parameter.name, result, bounds, self._device)

    def milliseconds(self, kernel: Kernel) -> float:
        arguments, outs = self._arguments, self._outs()
        out = outs[0]
        if self._signature.grouped:
            arguments = [x if is_scalar(x) else [x] * self._groups for x in arguments]
            out = None if out is None else outs
        return timing.time_kernel(kernel, arguments, out=out, device=self._device, repeats=_REPEATS)

    def _outs(self) -> list[Any]:
        return [None if self._old is None else self._old.copy() for _ in range(self._groups)]
