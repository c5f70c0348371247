"""Running kernels into poisoned outputs, and holding those to numpy's bounds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ck_mlir.api.kernel import Kernel
from ck_mlir.dtypes import as_dtype
from ck_mlir.errors import VerificationError
from ck_mlir.launch.recording import Launch, record
from ck_mlir.ops.base import Op
from ck_mlir.ops.operands import is_scalar
from ck_mlir.signature import Signature
from ck_mlir.verification import reference, samples
from ck_mlir.verification.intervals import Interval

_SHOWN = 4  # wrong elements, in a message


@dataclass(frozen=True)
class Verification:
    """A check that passed. One that fails raises `VerificationError`."""

    device: str
    elements: int
    max_error: float  # the largest distance of an element from the middle of the interval that it is allowed
    launches: tuple[Launch, ...]

    def __str__(self) -> str:
        caveat = " (an instruction-level emulator, not hardware)" * self.device.startswith("emulator")
        return f"{self.elements} elements match numpy on {self.device}{caveat}; largest difference {self.max_error:.3g}"


class Checker:
    """Checks any number of kernels on the same inputs. numpy's bounds take longest, and are computed once."""

    def __init__(
        self,
        signature: Signature,
        truth: Op | Callable[..., Any],
        inputs: Sequence[Sequence[Any]],
        random: np.random.Generator,
        copies: int = 1,
    ) -> None:
        """`inputs` has a list per group. A grouped kernel is given so many `copies` of them all."""
        self._signature, self._truth, self._inputs, self._copies = signature, truth, inputs, copies
        self._olds = [samples.old_value(signature, group, random) for group in inputs]
        self._bounds: list[list[Interval]] = []

    def call(self) -> tuple[Sequence[Any], Any]:
        """The arguments of a call, and its `out=`: None, or a fresh copy of what it is to add to."""
        outs = [None if old is None else old.copy() for old in self._olds * self._copies]
        if not self._signature.grouped:
            return self._inputs[0], outs[0]
        columns = zip(*self._inputs, strict=True)
        arguments = [column[0] if is_scalar(column[0]) else list(column) * self._copies for column in columns]
        return arguments, None if outs[0] is None else outs

    def check(self, kernel: Kernel, device: str) -> Verification:
        with record() as launches:
            returned = kernel._run(*self.call(), device, poison=True)
        outputs = [x if isinstance(x, tuple) else (x,) for x in (returned if self._signature.grouped else [returned])]
        self._bounds = self._bounds or list(map(self._expected, self._inputs, self._olds, outputs))
        errors = [
            compare(parameter.name, result, interval, device)
            for results, bounds in zip(outputs, self._bounds * self._copies, strict=True)
            for parameter, result, interval in zip(self._signature.outputs, results, bounds, strict=True)
        ]
        elements = sum(x.size for results in outputs for x in results)
        return Verification(device, elements, max(errors, default=0), tuple(launches))

    def _expected(self, inputs: Sequence[Any], old: np.ndarray | None, results: Sequence[np.ndarray]) -> list[Interval]:
        if isinstance(self._truth, Op):
            return reference.expected(self._truth, inputs, old)
        return reference.from_function(self._truth, inputs, results)


def compare(name: str, result: np.ndarray, bounds: Interval, device: str) -> float:
    """The largest difference from the middle of the bounds. Raises if any element is outside them."""
    dtype, value = as_dtype(result.dtype), result.astype(np.float64)
    low, high = (np.broadcast_to(end, value.shape) for end in bounds)
    with np.errstate(invalid="ignore"):
        if not dtype.is_float:
            value = low + (value - low) % 2 ** (8 * dtype.size)  # integers wrap
        must_be_nan, unbounded = np.isnan(low) & np.isnan(high), np.isnan(low) != np.isnan(high)
        wrong = ~(((low <= value) & (value <= high)) | (must_be_nan & np.isnan(value)) | unbounded)
        middle = (low + high) / 2
        distance = np.abs(value - middle)
    if count := int(wrong.sum()):
        places = [tuple(map(int, np.unravel_index(i, wrong.shape))) for i in np.flatnonzero(wrong)[:_SHOWN]]
        shown = "; ".join(f"{name}{list(i)} is {value[i]:.8g}, not in [{low[i]:.8g}, {high[i]:.8g}]" for i in places)
        raise VerificationError(f"{count} of {value.size} elements of {name} differ from numpy on {device}: {shown}")
    return float(distance[np.isfinite(distance)].max(initial=0))
