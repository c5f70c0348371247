"""Running kernels into poisoned outputs, and holding those to numpy's bounds."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ck_mlir.api.kernel import Kernel
from ck_mlir.dtypes import as_dtype
from ck_mlir.errors import VerificationError
from ck_mlir.launch.recording import Launch, record
from ck_mlir.ops.base import Op
from ck_mlir.ops.operands import is_scalar
from ck_mlir.pipelines.program import Program
from ck_mlir.signature import Role, Signature
from ck_mlir.verification import samples
from ck_mlir.verification.oracle import Data, Inputs, Oracle, Piece, Run
from ck_mlir.verification.registry import oracle_for

_SHOWN = 4  # wrong elements, in a message


@dataclass(frozen=True)
class Verification:
    """A check that passed. One that fails raises `VerificationError`. The numbers are those of the first run."""

    device: str
    elements: int
    max_error: float  # the largest distance of an element from the middle of the interval that it is allowed
    launches: tuple[Launch, ...]  # of the first run at each set of sizes
    runs: int = 1

    def __str__(self) -> str:
        caveat = " (an instruction-level emulator, not hardware)" * self.device.startswith("emulator")
        others = f"; {self.runs - 1} more run{'s' * (self.runs > 2)} on other data passed too" * (self.runs > 1)
        found = f"largest difference {self.max_error:.3g}{others}"
        return f"{self.elements} elements match numpy on {self.device}{caveat}; {found}"


class Checker:
    """Checks any number of kernels for one chip on the same inputs. numpy's bounds take longest, and are kept."""

    def __init__(
        self,
        signature: Signature,
        truth: Op | Oracle[Any],
        inputs: Sequence[Inputs],
        random: np.random.Generator,
        copies: int = 1,
        data: Data = Data.RANDOM,
        extents: Sequence[samples.Extents] = (),
    ) -> None:
        """`inputs` and `extents` have an entry per group. A grouped kernel is given so many `copies` of them all."""
        self._signature, self._inputs, self._copies, self._data = signature, inputs, copies, data
        self._oracle = oracle_for(truth) if isinstance(truth, Op) else truth
        extents = extents or [samples.sizes_of(signature, group) for group in inputs]
        self._outs = [samples.outputs(signature, group, random, self._oracle.reads_outputs) for group in extents]
        self._kept: dict[tuple[int, bool], list[Piece]] = {}

    def call(self) -> tuple[Sequence[Any], Any]:
        """The arguments of a call, and its `out=`: None, or a fresh copy of what it is to add to."""
        outs: list[Any] = []
        for group in self._outs * self._copies:
            fresh = tuple(x if x is None else samples.refilled(x, x) for x in group)
            outs.append(None if all(x is None for x in fresh) else fresh if len(fresh) > 1 else fresh[0])
        if not self._signature.grouped:
            return self._inputs[0], outs[0]
        columns = zip(*self._inputs, strict=True)
        arguments = [column[0] if is_scalar(column[0]) else list(column) * self._copies for column in columns]
        return arguments, None if outs[0] is None else outs

    def check(self, kernel: Kernel, device: str, keep: bool = True) -> Verification:
        """Without `keep`, only one piece of the bounds is in memory at a time."""
        with record() as launches:
            returned = kernel._run(*self.call(), device, poison=True)
        outputs = [x if isinstance(x, tuple) else (x,) for x in (returned if self._signature.grouped else [returned])]
        max_error = 0.0
        for number, results in enumerate(outputs):
            suffix = f" of group {number}" * self._signature.grouped
            comparisons = [_Comparison(p.name, x) for p, x in zip(self._signature.outputs, results, strict=True)]
            with np.errstate(all="ignore"):
                for piece in self._bounds(number % len(self._inputs), results, kernel._program, keep):
                    comparisons[piece.result].hold_to(piece)
            max_error = max([max_error, *(x.conclude(suffix, device) for x in comparisons)])
        return Verification(device, sum(x.size for results in outputs for x in results), max_error, tuple(launches))

    def _bounds(self, group: int, results: Sequence[np.ndarray], program: Program, keep: bool) -> Iterable[Piece]:
        is_short = any(x.mma and x.mma.sums_shortly for entry in program.entries for x in entry.dispatches)
        if (group, is_short) in self._kept:
            return self._kept[group, is_short]
        outs = zip(self._signature.outputs, self._outs[group], strict=True)
        olds = [x if p.role is Role.ACCUMULATE or self._oracle.reads_outputs else None for p, x in outs]
        run = Run(self._inputs[group], olds, [x.shape for x in results], self._data, program.target, is_short)
        bounds = self._oracle.bounds(run)
        return self._kept.setdefault((group, is_short), list(bounds)) if keep else bounds


@dataclass
class _Comparison:
    """Of one result with its bounds, piece by piece."""

    name: str
    result: np.ndarray
    _checked: int = 0
    _wrong: int = 0
    _max_error: float = 0
    _examples: list[str] = field(default_factory=list)

    def hold_to(self, piece: Piece) -> None:
        part = np.asarray(self.result[piece.where])
        dtype, value = as_dtype(part.dtype), part.astype(np.float64)
        low, high = (np.broadcast_to(end, value.shape) for end in piece.bounds)
        if not dtype.is_float:  # integers wrap
            period = 2.0 ** (8 * dtype.size)
            value = value - period * np.floor((value - low) / period)
        must_be_nan, unbounded = np.isnan(low) & np.isnan(high), np.isnan(low) != np.isnan(high)
        is_inside = ((low <= value) & (value <= high)) | (must_be_nan & np.isnan(value)) | unbounded
        wrong = ~(piece.allows(part) if piece.allows else is_inside)
        distance = np.abs(value - (low + high) / 2)
        self._max_error = max(self._max_error, float(np.max(distance, initial=0, where=np.isfinite(distance))))
        self._checked, self._wrong = self._checked + value.size, self._wrong + int(wrong.sum())
        origin = [x.start or 0 for x in piece.where] + [0] * (value.ndim - len(piece.where))
        for flat in np.flatnonzero(wrong)[: _SHOWN - len(self._examples)]:
            at = np.unravel_index(flat, wrong.shape)
            place = [int(start + i) for start, i in zip(origin, at, strict=True)]
            found = float(self.result[tuple(place)])
            self._examples.append(f"{self.name}{place} is {found:.8g}, not in [{low[at]:.8g}, {high[at]:.8g}]")

    def conclude(self, suffix: str, device: str) -> float:
        """The largest difference from the middle of the bounds. Raises if any element was outside them."""
        assert self._checked == self.result.size, f"the bounds cover {self._checked} elements of {self.name}"
        if self._wrong:
            what = f"{self._wrong} of {self.result.size} elements of {self.name}{suffix}"
            raise VerificationError(f"{what} differ from numpy on {device}: {'; '.join(self._examples)}")
        return self._max_error
