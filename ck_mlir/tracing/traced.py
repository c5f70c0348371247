"""The values that a traced function is called with. They answer to numpy's operators, methods and functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ck_mlir.dtypes import DType
from ck_mlir.errors import OperandError
from ck_mlir.tracing.dispatch import REDUCTIONS, VIEWS, dispatch
from ck_mlir.tracing.steps import Length, RunTimeLength, Shape, Step, quotient

if TYPE_CHECKING:
    from ck_mlir.tracing.tape import Tape


def _call(function: Any, *arguments: Any, **options: Any) -> Any:
    """Each result is an object of its own, which knows the others that numpy would keep in the same memory."""
    result = dispatch(function, *arguments, **options)

    def own(x: Any) -> Any:
        if type(x) is not Traced:
            return x
        fresh = Traced(x.tape, x.position, x.nominal, x.is_weak)
        if function in VIEWS and x.step.shape:
            fresh.views = next(y for y in (*arguments, *options.values()) if isinstance(y, Traced)).views
            fresh.views.append(fresh)
        return fresh

    return list(map(own, result)) if isinstance(result, list) else own(result)


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *arguments, **options: _call(function, self, *arguments, **options)


def _operators(function: Any) -> tuple[Callable[..., Any], ...]:
    """`x + y`, `y + x` and `x += y`."""

    def in_place(self: Traced, other: Any) -> Traced:
        return self._become(_call(function, self, other))

    return _method(function), lambda self, other: _call(function, other, self), in_place


def _spread(values: tuple[Any, ...]) -> Any:
    """Methods take a shape as one argument, or as several."""
    return values[0] if len(values) == 1 else values


class Traced:
    """A tensor or a scalar inside a traced function. In an epilogue, one element."""

    def __init__(self, tape: Tape, position: int, nominal: DType, is_weak: bool = False) -> None:
        """`nominal` is the type that the user sees. The step's may be wider, as nothing is rounded unasked.

        A weak value takes the type of a tensor that it meets, as a Python number does.
        """
        self.tape, self.nominal, self.is_weak = tape, nominal, is_weak
        self._position: int | None = position
        self.views = [self]  # all that would share its memory in numpy. The first owns that.

    @property
    def position(self) -> int:
        if self._position is None:
            raise OperandError(
                "this value shares memory with one that was updated in place, and tracing cannot follow that. "
                "Write x = x + y in place of x += y, and join parts with np.concatenate."
            )
        return self._position

    def _become(self, value: Traced) -> Traced:
        """An update in place. A scalar is replaced instead, as in numpy."""
        if self.tape.accumulator or not self.lengths:
            return value
        if any(self.views[0] is argument for argument in self.tape.arguments):
            raise OperandError("a fused function cannot change its inputs. Write x = x + y, and return that.")
        if value.lengths != self.lengths or value.nominal.is_float > self.nominal.is_float:
            raise OperandError(f"{self} cannot hold {value}. Write x = x + y in place of x += y.")
        for view in self.views:
            view._position = None
        self._position = (value if self.nominal.is_float else self.tape.convert(value, self.nominal)).position
        return self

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
    ravel, take = _method(np.ravel), _method(np.take)
    view, __getitem__ = _method(np.ndarray.view), _method(np.ndarray.__getitem__)

    def flatten(self) -> Traced:
        return self.ravel().copy()

    def reshape(self, *shape: Any) -> Traced:
        return _call(np.reshape, self, _spread(shape))

    def transpose(self, *axes: Any) -> Traced:
        return _call(np.transpose, self, _spread(axes) if axes else None)

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __pow__, __rpow__, __ipow__ = _operators(pow)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __neg__, __pos__, __abs__, __invert__ = map(_method, (np.negative, np.positive, np.absolute, np.invert))
    __lt__, __le__, __gt__, __ge__ = map(_method, (np.less, np.less_equal, np.greater, np.greater_equal))
    __eq__, __ne__, __round__ = map(_method, (np.equal, np.not_equal, np.round))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *values: Any, **options: Any) -> Any:
        if method == "reduce" and ufunc in REDUCTIONS:
            return _call(REDUCTIONS[ufunc], *values, **{"axis": 0, **options})
        if method != "__call__":
            raise TypeError(f"numpy.{ufunc.__name__}.{method} cannot be traced")
        if options:
            raise TypeError(f"numpy.{ufunc.__name__} cannot be traced with {min(options)}=")
        return _call(ufunc, *values)

    def __array_function__(self, function: Any, types: Any, values: Any, options: Any) -> Any:
        like = [self] if function is np.arange else []  # numpy does not pass its like= on
        return _call(function, *like, *values, **options)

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
        raise TypeError("a traced value cannot be put into a numpy array, so use astype or np.stack")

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
