"""Choosing how large each input is, by trying an element-wise function on a few typical elements.

An input that saturates the function, or vanishes beside another, could be wrong and not show in the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ck_mlir.dtypes import DType
from ck_mlir.verification.intervals import Interval
from ck_mlir.verification.samples import refilled

PROBES = 64
_WORTHWHILE = 0.2  # a gain in the share of elements that respond
_LEAST_EXPONENT, _MOST_EXPONENT = -24, 16

Response = Callable[[list[Interval]], list[Interval]]  # from an element of each input to one of each result


class Scale(NamedTuple):
    exponent: int = 0  # of a power of two, which keeps small integers exact
    sign: int = 0  # 1 or -1 gives every element that sign

    def of(self, values: np.ndarray, is_float: bool) -> np.ndarray:
        values = (self.sign * np.abs(values) if self.sign else values) * 2.0**self.exponent
        return values if is_float else np.rint(values)

    def applied(self, like: Any) -> Any:
        """To one of our inputs."""
        if self == Scale():
            return like
        array = np.asarray(like)
        wide = array.astype(np.promote_types(array.dtype, np.float32))
        return refilled(like, self.of(wide, array.dtype.kind not in "iu"))


@dataclass(frozen=True)
class Probe:
    """Typical elements of one argument of the function."""

    values: np.ndarray
    nudge: Any  # a change that ought to show in the result, or None if none has to
    exponents: range  # that its type has room for
    is_float: bool

    @classmethod
    def of(cls, value: Any, dtype: DType, must_show: bool) -> Probe:
        values = np.resize(np.asarray(value).flat[:PROBES].astype(np.float64), PROBES)
        size = max(float(np.sqrt(np.mean(values**2))), 0.5)
        peak = 6 if dtype.is_float else 128 if size > 4 else 3
        return cls(values, size / 4 if must_show else None, exponents(dtype, peak), dtype.is_float)


def exponents(dtype: DType, peak: float) -> range:
    """The powers of two by which numbers up to `peak` can be scaled in this type."""
    if dtype.is_float:
        info = ml_dtypes.finfo(dtype.numpy)
        least, largest = info.minexp + 2, float(info.max)
    else:
        least, largest = -6 if peak >= 128 else 0, dtype.limits[1]
    most = max(math.floor(math.log2(largest / peak)), 0)
    return range(max(least, _LEAST_EXPONENT), min(most, _MOST_EXPONENT) + 1)


def most_telling(response: Response, probes: Sequence[Probe], signs: Sequence[int] = (0,)) -> list[Scale]:
    """The scales at which the most nudges show. They are changed one at a time, the last argument's first."""
    scales = [Scale()] * len(probes)
    best = _shown(response, probes, [scales]).mean(axis=-1)[0]
    for position in 2 * list(reversed(range(len(probes)))):
        if best + _WORTHWHILE > sum(probe.nudge is not None for probe in probes):
            break
        options = [Scale(x, sign) for x in sorted(probes[position].exponents, key=abs) for sign in signs]
        trials = [[*scales[:position], option, *scales[position + 1 :]] for option in options]
        shares = _shown(response, probes, trials).mean(axis=-1)
        if shares.max() > best + _WORTHWHILE:
            chosen = int(np.argmax(shares >= shares.max() - 1 / PROBES))  # the mildest that is as good
            scales, best = trials[chosen], shares[chosen]
    return scales


def saturating(response: Response, probes: Sequence[Probe]) -> int | None:
    """An exponent at which the first argument reaches a limit of the function that it does not reach as it is."""
    first, *others = probes
    doubled = Probe(first.values, first.values, first.exponents, first.is_float)
    probes = [doubled, *(Probe(x.values, None, x.exponents, x.is_float) for x in others)]
    trials = [[Scale(x), *[Scale()] * len(others)] for x in range(first.exponents.stop)]
    is_flat = _shown(response, probes, trials) == 0
    shares = [is_flat[:, side].mean(axis=1) for side in (first.values < 0, first.values > 0) if side.any()]
    return max((int(np.argmax(x > 0.4)) for x in shares if x[0] < 0.1 and x.max() > 0.4), default=None)


def _shown(response: Response, probes: Sequence[Probe], trials: Sequence[Sequence[Scale]]) -> np.ndarray:
    """For each trial and element, how many of the nudges move the results by more than a check allows."""
    nudged = [position for position, probe in enumerate(probes) if probe.nudge is not None]
    arguments = []
    for position, probe in enumerate(probes):
        values = np.array([trial[position].of(probe.values, probe.is_float) for trial in trials])
        values = np.repeat(values[None], 1 + len(nudged), axis=0)
        if position in nudged:
            nudges = np.array([[2.0 ** trial[position].exponent] for trial in trials]) * probe.nudge
            values[1 + nudged.index(position)] += nudges if probe.is_float else np.ceil(nudges)
        arguments.append(Interval.exactly(values))
    with np.errstate(all="ignore"):
        results = [[np.broadcast_to(end, values.shape) for end in result] for result in response(arguments)]
    return np.mean([((low[1:] > high[0]) | (high[1:] < low[0])).sum(axis=0) for low, high in results], axis=0)
