"""One set of random arguments, on which every candidate is checked and timed."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ck_mlir import timing
from ck_mlir.api.kernel import Kernel
from ck_mlir.errors import OperandError
from ck_mlir.ops.base import Op
from ck_mlir.pipelines.program import GROUPS
from ck_mlir.verification import samples
from ck_mlir.verification.checker import Checker
from ck_mlir.verification.registry import oracle_for

_REPEATS = 50
_USUAL_GROUPS = 8


def run_time_sizes(op: Op, given: Mapping[str, int]) -> dict[str, int]:
    """The sizes to tune at. They are not guessed, since the best schedule depends on them."""
    signature = op._signature
    names = sorted(signature.free_sizes)
    groups = {"groups": _USUAL_GROUPS} if signature.grouped else {}
    sizes = {**groups, **given}
    if sizes.keys() != {*names, *groups} or not all(sizes.values()):
        wanted = f"a positive value for each of {', '.join(names)}" if names else "nothing, as this op's are fixed"
        raise OperandError(f"sizes={dict(given)} must give {wanted}.")
    return {GROUPS if name == "groups" else name: size for name, size in sizes.items()}


class Bench:
    def __init__(self, op: Op, device: str, sizes: Mapping[str, int]) -> None:
        random, oracle = np.random.default_rng(0), oracle_for(op)
        sizes = op._signature.completed(sizes)
        inputs = oracle.valid([samples.random_argument(p, sizes, random) for p in op._signature.inputs], random)
        self._checker = Checker(op._signature, oracle, [inputs], random, copies=sizes.get(GROUPS, 1))
        self._device = device

    def verify(self, kernel: Kernel) -> None:
        self._checker.check(kernel, self._device)

    def milliseconds(self, kernel: Kernel) -> float:
        arguments, out = self._checker.call()
        return timing.time_kernel(kernel, arguments, out=out, device=self._device, repeats=_REPEATS)
