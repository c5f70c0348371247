"""The values that a traced function is called with. They answer to numpy's operators, methods and functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np

from ck_mlir.dtypes import DType
from ck_mlir.errors import OperandError
from ck_mlir.tracing.steps import Length, RunTimeLength, Shape, Step, quotient

if TYPE_CHECKING:
    from ck_mlir.tracing.tape import Tape

_Implementation = TypeVar("_Implementation", bound=Callable[..., Any])

# For each of numpy's functions that can be traced, what does it.
IMPLEMENTED: dict[Any, Callable[..., Any]] = {}


def implements(*functions: Any) -> Callable[[_Implementation], _Implementation]:
    def register(implementation: _Implementation) -> _Implementation:
        IMPLEMENTED.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *arguments, **options: IMPLEMENTED[function](self, *arguments, **options)


def _operators(function: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _method(function), lambda self, other: IMPLEMENTED[function](other, self)


def _spread(values: tuple[Any, ...]) -> Any:
    """Methods take a shape as one argument, or as several."""
    return values[0] if len(values) == 1 else values


class Traced:
    """A tensor or a scalar inside a traced function. In an epilogue, one element."""

    def __init__(self, tape: Tape, position: int, nominal: DType, is_weak: bool = False) -> None:
        """`nominal` is the type that the user sees. The step's may be wider, as nothing is rounded unasked.

        A weak value takes the type of a tensor that it meets, as a Python number does.
        """
        self.tape, self.position, self.nominal, self.is_weak = tape, position, nominal, is_weak

    @property
    def step(self) -> Step:
        return self.tape.steps[self.position]

    @property
    def lengths(self) -> Shape:
        """The shape. Whatever works along axes starts here, and so is refused in an epilogue."""
        if self.tape.accumulator:
            raise OperandError(
                "an element-wise function sees one element at a time, so it has no axes to reduce, index or reshape. "
                "Use ck.fuse for that."
            )
        return self.step.shape

    def typed(self, nominal: DType) -> Traced:
        """The same unrounded value, which becomes `nominal` if it is a result."""
        return Traced(self.tape, self.position, nominal)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(self.tape.size, self.lengths))

    @property
    def ndim(self) -> int:
        return len(self.lengths)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.nominal.numpy

    size, T, mT = (property(_method(x)) for x in (np.size, np.transpose, np.matrix_transpose))
    sum, prod, mean, var, std = map(_method, (np.sum, np.prod, np.mean, np.var, np.std))
    max, min, argmax, argmin, any, all = map(_method, (np.max, np.min, np.argmax, np.argmin, np.any, np.all))
    astype, clip, round, copy = map(_method, (np.astype, np.clip, np.round, np.copy))
    squeeze, swapaxes, repeat = map(_method, (np.squeeze, np.swapaxes, np.repeat))
    ravel = flatten = _method(np.ravel)
    view, __getitem__ = _method(np.ndarray.view), _method(np.ndarray.__getitem__)

    def reshape(self, *shape: Any) -> Traced:
        return IMPLEMENTED[np.reshape](self, _spread(shape))

    def transpose(self, *axes: Any) -> Traced:
        return IMPLEMENTED[np.transpose](self, _spread(axes) if axes else None)

    __add__, __radd__ = _operators(np.add)
    __sub__, __rsub__ = _operators(np.subtract)
    __mul__, __rmul__ = _operators(np.multiply)
    __truediv__, __rtruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__ = _operators(np.remainder)
    __and__, __rand__ = _operators(np.bitwise_and)
    __or__, __ror__ = _operators(np.bitwise_or)
    __xor__, __rxor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__ = _operators(np.right_shift)
    __pow__, __rpow__ = _operators(pow)
    __matmul__, __rmatmul__ = _operators(np.matmul)
    __neg__, __pos__, __abs__, __invert__ = map(_method, (np.negative, np.positive, np.absolute, np.invert))
    __lt__, __le__, __gt__, __ge__ = map(_method, (np.less, np.less_equal, np.greater, np.greater_equal))
    __eq__, __ne__, __round__ = map(_method, (np.equal, np.not_equal, np.round))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *values: Any, **options: Any) -> Any:
        if method != "__call__" or ufunc not in IMPLEMENTED:
            raise TypeError(f"numpy.{ufunc.__name__}{f'.{method}' * (method != '__call__')} cannot be traced")
        if options:
            raise TypeError(f"numpy.{ufunc.__name__} cannot be traced with {min(options)}=")
        return IMPLEMENTED[ufunc](*values)

    def __array_function__(self, function: Any, types: Any, values: Any, options: Any) -> Any:
        if function not in IMPLEMENTED:
            raise TypeError(f"{function.__module__}.{function.__name__} cannot be traced")
        like = [self] if function is np.arange else []  # numpy does not pass its like= on
        return IMPLEMENTED[function](*like, *values, **options)

    def __len__(self) -> int:
        if not self.lengths:
            raise TypeError("a scalar has no length")
        return self.shape[0].__index__()

    def __iter__(self) -> Iterator[Traced]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> NoReturn:
        raise OperandError(
            "a traced value has no truth value, so if, and, or, max and min cannot be used on it. "
            "Use ck.where, &, |, ck.maximum and ck.minimum."
        )

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise OperandError("assignment to x[...] cannot be traced. Use np.where, np.concatenate or np.stack.")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a traced value cannot be put into a numpy array")

    def __float__(self) -> NoReturn:
        raise TypeError("a traced value is not a Python number, so float(), int() and math's functions cannot take it")

    __int__ = __float__

    def __index__(self) -> NoReturn:
        raise OperandError(
            "a traced value is known only at run time, so it cannot be an axis, a length or a position. "
            "Pass a number that is one of those by keyword, which compiles it in."
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f".{name} cannot be traced")

    def __repr__(self) -> str:
        return f"<traced {self.nominal}{list(self.step.shape)}>"


class Size(Traced):
    """An entry of a shape that is left to run time. It works as a number, and in the shape of a reshape."""

    def __init__(self, value: Traced, length: RunTimeLength) -> None:
        super().__init__(value.tape, value.position, value.nominal, is_weak=True)
        self.length = length

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Size) or (isinstance(other, int) and other > 0):
            return self.tape.size(self.length * as_length(other))
        return super().__mul__(other)

    __rmul__ = __mul__

    def __floordiv__(self, other: Any) -> Any:
        exact = quotient(self.length, as_length(other)) if isinstance(other, Size | int) else None
        return super().__floordiv__(other) if exact is None else self.tape.size(exact)

    def __index__(self) -> NoReturn:
        refuse_run_time(self.length, "a Python integer")

    def __repr__(self) -> str:
        return repr(self.length)


# All that a function can name on a traced value. None of it can change between calls.
ATTRIBUTES = frozenset(name for name in vars(Traced) if not name.startswith("_"))


def as_length(value: Any) -> Length:
    if isinstance(value, Size):
        return value.length
    return value if isinstance(value, int | RunTimeLength) else range(value).stop


def refuse_run_time(length: Length, what: str) -> NoReturn:
    raise OperandError(f"{what} needs a length that is fixed, not {length}. Leave that axis out of dynamic=.")
