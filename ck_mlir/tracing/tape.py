"""Recording steps, with numpy's rules for types and for broadcasting."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ck_mlir.arguments import is_real
from ck_mlir.dtypes import DType, as_dtype, boolean, f32, f64, i32, i64
from ck_mlir.errors import OperandError
from ck_mlir.tracing import promotion
from ck_mlir.tracing.steps import ARITHMETIC, BITWISE, COMPARISONS, INDEX, INTEGRAL, Length, Shape, Step
from ck_mlir.tracing.traced import Size, Traced

# Every step is unrolled over a thread's share of the elements.
MAX_ELEMENTWISE_STEPS, MAX_STEPS = 256, 1024

_ON_TRUTHS = {"add": "bitwise_or", "maximum": "bitwise_or", "multiply": "bitwise_and", "minimum": "bitwise_and"}
_EXACT = (*ARITHMETIC, *BITWISE, *INTEGRAL, *COMPARISONS, "where")


class Axis(int):
    """The length of an argument's axis. It remembers which, so that axes that must be equal can be told."""

    origin: tuple[int, int]  # the argument, and its axis


class Tape:
    def __init__(self, real: DType, accumulator: DType | None = None) -> None:
        """`real` is the type of Python's floats. With an `accumulator`, the rules are those of an epilogue."""
        self.steps: list[Step] = []
        self.arguments: list[Traced] = []
        self.real, self.accumulator = real, accumulator
        self.ties: list[set[tuple[int, int]]] = []
        self.contiguous_axes: dict[int, int] = {}  # by the position of an argument that has such an axis
        self._is_elementwise = accumulator is not None

    def record(
        self, operation: str, dtype: DType, *operands: Traced, detail: Any = None, shape: Shape | None = None
    ) -> Traced:
        """With no `shape`, the operands broadcast to it."""
        if len(self.steps) == (limit := MAX_ELEMENTWISE_STEPS if self._is_elementwise else MAX_STEPS):
            kind = "an element-wise" if self._is_elementwise else "a fused"
            raise OperandError(f"{kind} function may have {limit} operations; this one has more.")
        if self._is_elementwise and dtype.bits == 64 and not dtype.is_float and operation != "argument":
            raise OperandError(
                f"an element-wise function cannot compute in {dtype}. Stay within 32 bits, or use ck.fuse."
            )
        if shape is None:
            shape = self.broadcast_shapes(*(x.step.shape for x in operands))
        self.steps.append(Step(operation, dtype, tuple(x.position for x in operands), detail, shape))
        return Traced(self, len(self.steps) - 1, dtype)

    def rearrange(self, operation: str, x: Traced, *others: Traced, shape: Shape, detail: Any = None) -> Traced:
        """A step that only moves the elements of `x`."""
        moved = self.record(operation, x.step.dtype, x, *others, detail=detail, shape=shape)
        return Traced(self, moved.position, x.nominal, x.is_weak)

    def argument(self, dtype: DType, shape: Shape = ()) -> Traced:
        number, lengths = len(self.steps), [Axis(x) if isinstance(x, int) else x for x in shape]
        for axis, length in enumerate(lengths):
            if isinstance(length, Axis):
                length.origin = number, axis
        self.arguments.append(self.record("argument", dtype, detail=number, shape=tuple(lengths)))
        return self.arguments[-1]

    def are_equal(self, a: Length, b: Length) -> bool:
        """Whether two lengths that must match do. If one is left to run time, the other has to be too."""
        if a == b and isinstance(a, Axis) and isinstance(b, Axis) and a is not b:
            self.ties.append({a.origin, b.origin})
        return a == b

    def broadcast_shapes(self, *shapes: Shape) -> Shape:
        def both(a: Length, b: Length) -> Length:
            if self.are_equal(a, b):
                return a if isinstance(a, Axis) else b
            if 1 in (a, b):
                return b if a == 1 else a
            shown = " and ".join(str(x) for x in shapes if x)
            raise OperandError(f"shapes {shown} do not broadcast. Counted from the last, each axis must match or be 1.")

        columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
        return tuple(functools.reduce(both, column) for column in columns)[::-1]

    def size(self, length: Length) -> int | Size:
        """A length as the traced function sees it."""
        if isinstance(length, int):
            return length
        factors = [self.record("size", INDEX, detail=name) for name in length.names]
        dtype = i32 if len(factors) == length.factor == 1 else i64
        value = functools.reduce(operator.mul, [self.convert(self.convert(x, i32), dtype) for x in factors])
        return Size(value if length.factor == 1 else value * length.factor, length)

    def index(self, length: Length) -> Any:
        """A length for arithmetic on positions."""
        if isinstance(length, int):
            return length
        return functools.reduce(
            operator.mul, [self.record("size", INDEX, detail=x) for x in length.names], length.factor
        )

    def positions(self, shape: Shape, axis: int) -> Traced:
        """Each element's position along `axis`, shaped to broadcast against `shape`."""
        line = self.record("positions", INDEX, shape=(shape[axis],))
        return self.rearrange("reshape", line, shape=tuple(n if i == axis else 1 for i, n in enumerate(shape)))

    def convert(self, value: Traced, dtype: DType) -> Traced:
        if value.step.dtype is INDEX and dtype not in (INDEX, i32):
            value = self.record("convert", i32, value)
        return value.typed(dtype) if value.step.dtype is dtype else self.record("convert", dtype, value)

    def widen(self, value: Traced) -> Traced:
        """An argument of an epilogue, in the accumulator's type or a wider one."""
        assert self.accumulator
        return self.convert(value, promotion.working(promotion.common([value.step.dtype, self.accumulator])))

    def lift(self, value: Any, dtype: DType | None = None) -> Traced:
        """Anything that a function may compute with, as a traced value of `dtype`, or else of its own type."""
        if isinstance(value, np.ndarray) and not self.accumulator:
            value = self._regular_array(value)
        if isinstance(value, Traced):
            if value.tape is not self:
                raise OperandError("a traced value was kept from another call. Pass it as an operand.")
            return value if dtype is None else self.convert(value, dtype)
        own, is_weak = self._type_of(value)
        if dtype is None and self.accumulator:
            dtype = promotion.common([own, self.accumulator])
        kind = dtype or own
        number = float(value) if kind.is_float else as_whole(value, kind, "the constant")
        return Traced(self, self.record("constant", kind, detail=repr(number)).position, kind, is_weak and not dtype)

    def _regular_array(self, array: np.ndarray) -> Traced:
        """One that needs no memory: the same everywhere, as from np.zeros, or evenly spaced, as from np.arange."""
        dtype, shape = as_dtype(array.dtype), array.shape
        first = array.flat[0] if array.size else array.dtype.type(0)
        if array.tobytes() == first.tobytes() * array.size:
            value = self.lift(first.item(), promotion.working(dtype))
        else:
            terms = [self.positions(shape, axis) * rise for axis, rise in enumerate(_rises(array)) if rise]
            value = self.convert(functools.reduce(operator.add, terms) + int(first), promotion.working(dtype))
        # np.ones is 64 bits wide by default, which should not make a float16 tensor so.
        is_weak = dtype is f64
        value = self.convert(value, self.real) if is_weak else value.typed(dtype)
        return self.rearrange("broadcast", Traced(self, value.position, value.nominal, is_weak), shape=shape)

    def _type_of(self, value: Any) -> tuple[DType, bool]:
        """Its type, and whether that is weak."""
        if isinstance(value, Traced):
            return value.nominal, value.is_weak
        if not is_real(value):
            kind, count = ("an element-wise", "one value") if self.accumulator else ("a fused", "tensors")
            raise OperandError(
                f"{kind} function cannot use or return a {type(value).__name__}. "
                f"Pass tensors as extra operands, and return {count}."
            )
        if isinstance(value, bool | np.bool_) and not self.accumulator:
            return boolean, True
        if isinstance(value, np.integer) and not self.accumulator:
            return as_dtype(value.dtype), False
        if isinstance(value, int | np.integer | np.bool_):
            return i32 if self.accumulator or -(2**31) <= int(value) < 2**31 else i64, True
        return self.real, True

    def common_type(self, values: Sequence[Any], operation: str = "where") -> tuple[DType, bool]:
        """The type in which `operation` meets `values`, and whether it is weak."""
        types = [self._type_of(x) for x in values]
        strong, weak = ([dtype for dtype, is_weak in types if is_weak is wanted] for wanted in (False, True))
        if self.accumulator and operation not in BITWISE:  # a truth value is a number, as in C
            strong = [self.accumulator if dtype is boolean else dtype for dtype in strong or [boolean]]
        elif self.accumulator and strong == [boolean] and any(isinstance(x, bool | np.bool_) for x in values):
            weak = []
        dtype = promotion.with_weak(strong, weak, self.real)
        if dtype is i32 and not self.accumulator and set(strong) <= {boolean}:
            dtype = i64  # as in numpy, where only Python's numbers say how wide
        if operation in COMPARISONS and not dtype.is_float and dtype is not INDEX:
            # A byte can be compared with 300, though 300 cannot be added to it.
            unfit = [kind for x, (kind, is_weak) in zip(values, types, strict=True) if is_weak and not _fits(x, dtype)]
            dtype = promotion.common([dtype, *unfit])
        if operation not in _EXACT and not dtype.is_float:
            dtype = self.real
        return dtype, not strong and (dtype.is_float or operation != "where")

    def apply(self, operation: str, *values: Any) -> Traced:
        """One of the primitives."""
        values = tuple(self.lift(x) if isinstance(x, np.ndarray) else x for x in values)
        conditions = [self.truth(x, operation) for x in values[: operation == "where"]]
        numbers = values[len(conditions) :]
        nominal, is_weak = self.common_type(numbers, operation)
        if nominal.is_float and operation in BITWISE:
            raise OperandError(f"{operation} needs integers, or a comparison such as x != 0, and not {nominal}.")
        if nominal.is_float and operation in INTEGRAL:
            raise OperandError(f"{operation} needs integers, not {nominal}. Use np.floor(x / y), or astype.")
        if nominal is boolean and operation in (*ARITHMETIC, *INTEGRAL):
            if operation not in _ON_TRUTHS:
                raise OperandError(f"{operation} does not take bool. Use ~, ^ or astype.")
            operation = _ON_TRUTHS[operation]
        dtype = promotion.working(nominal)
        operands = [*conditions, *(self.lift(x, dtype) for x in numbers)]
        if operation in COMPARISONS:
            return self.record(operation, boolean, *operands)
        return Traced(self, self.record(operation, dtype, *operands).position, nominal, is_weak)

    def truth(self, value: Any, operation: str) -> Traced:
        condition = self.lift(value)
        if condition.nominal is boolean:
            return condition
        if self.accumulator:
            raise OperandError(f"{operation} needs a comparison, such as x != 0, as its condition.")
        return self.apply("not_equal", condition, 0)


def tape_of(*values: Any) -> Tape:
    return next(x.tape for x in values if isinstance(x, Traced))


def real_for(dtypes: Sequence[DType]) -> DType:
    return f64 if f64 in dtypes else f32


def _rises(array: np.ndarray) -> list[int]:
    """By how much an array of evenly spaced integers grows along each axis."""
    values = array.astype(np.float64)
    with np.errstate(invalid="ignore"):
        steps = [np.unique(np.diff(values, axis=axis)) for axis in range(array.ndim)]
    if np.all((abs(values) < 2**30) & (values == np.rint(values))) and np.ptp(values) and max(map(len, steps)) == 1:
        return [int(step.sum()) for step in steps]
    raise OperandError(
        f"the function uses an array of shape {array.shape} that is not one of its arguments. Pass it as one. "
        "Only np.arange's integers, and arrays that hold one value, can be compiled in."
    )


def _fits(value: Any, dtype: DType) -> bool:
    return not isinstance(value, Traced) and dtype.limits[0] <= int(value) <= dtype.limits[1]


def as_whole(value: Any, dtype: DType, what: str) -> int:
    if not isinstance(value, int | np.integer | np.bool_) or not _fits(value, dtype):
        kind = f"{'an unsigned' if dtype.is_unsigned else 'an' if dtype.bits == 8 else 'a'} {dtype.bits}-bit integer"
        raise OperandError(f"{what} {value!r} is not {kind}. Write it as a float to compute in f32.")
    return int(value)
