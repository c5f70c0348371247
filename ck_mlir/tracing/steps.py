"""What tracing leaves: a list of steps, each with a type and a shape."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ck_mlir.dtypes import DType

# The type of positions along an axis. Compilers can reason about arithmetic in it, and no tensor holds it.
INDEX = DType("index", np.dtype(np.int64), 0, 64)

# The element-wise primitives, by numpy's name, with their meaning.
ARITHMETIC = ("add", "subtract", "multiply", "negative", "absolute", "maximum", "minimum")
ROUNDING = ("floor", "ceil", "rint", "trunc")
REAL = ("divide", "power", "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "tanh", "sin", "cos", "copysign")
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")
INTEGRAL = ("floor_divide", "remainder", "left_shift", "right_shift")
COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
UFUNCS = (*ARITHMETIC, *ROUNDING, *REAL, *BITWISE, *INTEGRAL, *COMPARISONS)
PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in (*UFUNCS, "where")},
    "erf": np.vectorize(math.erf, otypes=[float]),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fast_divide": np.divide,
    "fast_exp2": np.exp2,
}


@dataclass(frozen=True)
class RunTimeLength:
    """A constant times sizes that are left to run time."""

    names: tuple[str, ...]
    factor: int = 1

    def __mul__(self, other: Length) -> Length:
        names, factor = _factors(other)
        return _length((*self.names, *names), self.factor * factor)

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return "*".join([str(self.factor)] * (self.factor != 1) + list(self.names))


Length = int | RunTimeLength
Shape = tuple[Length, ...]


def _factors(length: Length) -> tuple[tuple[str, ...], int]:
    return (length.names, length.factor) if isinstance(length, RunTimeLength) else ((), length)


def _length(names: Sequence[str], factor: int) -> Length:
    return RunTimeLength(tuple(sorted(names)), factor) if names and factor else factor


def product(lengths: Sequence[Length]) -> Length:
    return math.prod(lengths)


def quotient(dividend: Length, divisor: Length) -> Length | None:
    """None unless the division is exact whatever the run-time sizes are."""
    (names, factor), (other_names, other_factor) = _factors(dividend), _factors(divisor)
    if other_factor <= 0 or factor % other_factor or not Counter(other_names) <= Counter(names):
        return None
    return _length(list((Counter(names) - Counter(other_names)).elements()), factor // other_factor)


class Step(NamedTuple):
    """One operation. Its operands are positions of earlier steps, and those of a primitive broadcast as in numpy.

    Besides the primitives, "argument", "convert" and "bitcast" there are these, with what `detail` holds:

        constant     the number as text, which keeps -0.0 and NaN apart in cache keys
        size         the name of a run-time size
        positions    nothing; the value is 0, 1, 2... along its one axis
        reduce       the primitive that combines, and the axes, which are dropped
        matmul       nothing; both operands have two axes or more, and those before the last two broadcast
        reshape      nothing
        broadcast    nothing
        transpose    the order of the operand's axes
        slice        the start and the stride on each axis
        pad          the elements added before each axis; the second operand is their value
        concatenate  the axis
        windows      (axis, stride, dilation) for each axis of taps, which follow the operand's axes
        gather       nothing; the operands are a tensor, and a position for each of its axes
    """

    operation: str
    dtype: DType
    operands: tuple[int, ...] = ()
    detail: Any = None
    shape: Shape = ()


@dataclass(frozen=True)
class Function:
    """A traced function. Its first steps are its arguments, and `results` are the positions of its values."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    @property
    def result(self) -> int:
        """The value of a function that has one."""
        (position,) = self.results
        return position

    @property
    def dtype(self) -> DType:
        return self.steps[self.result].dtype

    def simplified(self) -> Function:
        """The same with each computation once, and none that no result needs."""
        live = set(self.results)
        for position in reversed(range(len(self.steps))):
            if position in live or self.steps[position].operation == "argument":
                live |= {position, *self.steps[position].operands}
        numbers: dict[Step, int] = {}
        moved: dict[int, int] = {}
        for position in sorted(live):
            step = self.steps[position]
            shape = tuple(int(x) if isinstance(x, int) else x for x in step.shape)
            step = step._replace(operands=tuple(moved[i] for i in step.operands), shape=shape)
            moved[position] = numbers.setdefault(step, len(numbers))
        return Function(tuple(numbers), tuple(moved[i] for i in self.results))


def neutral(combiner: str, dtype: DType) -> float:
    """The value that `combiner` leaves others unchanged by."""
    least, greatest = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return {"add": 0, "multiply": 1, "maximum": least, "minimum": greatest}[combiner]


def reshape_groups(source: Shape, target: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements before and after a reshape. Axes of 1 join a neighbour."""

    def ends(shape: Shape) -> dict[Length, int]:
        return {product(shape[:end]): end for end in range(len(shape), 0, -1)}

    before, after = ends(source), ends(target)
    inner = sorted((before[x], after[x]) for x in before if x in after and x not in (1, product(source)))
    cuts = [(0, 0), *inner, (len(source), len(target))]
    return [(list(range(a, c)), list(range(b, d))) for (a, b), (c, d) in itertools.pairwise(cuts)]
