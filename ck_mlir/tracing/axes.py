"""numpy's functions that name, add, drop, split, merge and reorder axes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ck_mlir.errors import OperandError
from ck_mlir.signature import MAX_EXTENT
from ck_mlir.tracing.dispatch import IMPLEMENTED, implements
from ck_mlir.tracing.steps import Length, Shape, product, quotient, reshape_groups
from ck_mlir.tracing.tape import tape_of
from ck_mlir.tracing.traced import Traced, as_length


def as_axis(axis: Any, shape: Sequence[object], name: str = "axis") -> int:
    rank = len(shape)
    if isinstance(axis, bool) or not hasattr(axis, "__index__") or not -rank <= operator.index(axis) < rank:
        remedy = f"Use an integer from {-rank} to {rank - 1}." if rank else "A scalar has none."
        raise OperandError(f"{name}={axis!r} is not an axis of shape {shape}. {remedy}")
    return operator.index(axis) % rank


def as_axes(axes: Any, x: Traced, name: str = "axis") -> tuple[int, ...]:
    """Sorted. None stands for all."""
    return tuple(range(x.ndim) if axes is None else sorted(_in_order(axes, x.lengths, name)))


def _in_order(axes: Any, shape: Shape, name: str = "axis") -> list[int]:
    found = [as_axis(axis, shape, name) for axis in _listed(axes)]
    if len(set(found)) < len(found):
        raise OperandError(f"{name}={axes!r} names an axis of shape {shape} twice. Name each once.")
    return found


def _listed(values: Any) -> Sequence[Any]:
    return values if isinstance(values, list | tuple | range) else [values]


def check_lengths(shape: Shape) -> None:
    if any(isinstance(n, int) and not 0 <= n <= MAX_EXTENT for n in shape):
        raise OperandError(f"shape {shape} has a length that is not from 0 to {MAX_EXTENT}. Split the call.")


@implements(np.reshape)
def reshape(a: Traced, shape: Any) -> Traced:
    source, wanted = a.lengths, [as_length(x) for x in _listed(shape)]
    target = list(wanted)
    if (
        wanted.count(-1) == 1
        and (rest := quotient(product(source), product([n for n in wanted if n != -1]))) is not None
    ):
        target[wanted.index(-1)] = rest
    if product(target) != product(source) or any(isinstance(n, int) and n < 0 for n in target):
        raise OperandError(f"shape {source} cannot be reshaped to {tuple(wanted)}. The numbers of elements must match.")
    check_lengths(tuple(target))
    for old, new in reshape_groups(source, tuple(target)) if 0 not in source else ():
        old, new = [i for i in old if source[i] != 1], [i for i in new if target[i] != 1]
        if len(old) == len(new) == 1 and a.tape.are_equal(source[old[0]], target[new[0]]):
            target[new[0]] = source[old[0]]  # which knows the argument that it came from
    if a.step.operation == "reshape":
        a = Traced(a.tape, a.step.operands[0], a.nominal, a.is_weak)
    return a if tuple(target) == a.lengths else a.tape.rearrange("reshape", a, shape=tuple(target))


@implements(np.expand_dims)
def expand_dims(a: Traced, axis: Any) -> Traced:
    rank = a.ndim + len(_listed(axis))
    added, lengths = _in_order(axis, (*a.lengths, *[1] * (rank - a.ndim))), iter(a.lengths)
    return reshape(a, [1 if i in added else next(lengths) for i in range(rank)])


@implements(np.squeeze)
def _squeeze(a: Traced, axis: Any = None) -> Traced:
    if axis is None and not all(isinstance(n, int) for n in a.lengths):
        raise OperandError(f"which axes of shape {a.lengths} have length 1 is known only at run time. Pass axis=.")
    dropped = [i for i, n in enumerate(a.lengths) if n == 1] if axis is None else as_axes(axis, a)
    if any(a.lengths[i] != 1 for i in dropped):
        raise OperandError(f"axis={axis!r} of shape {a.lengths} cannot be squeezed out. Name axes of length 1.")
    return reshape(a, [n for i, n in enumerate(a.lengths) if i not in dropped])


@implements(np.transpose)
def _transpose(a: Traced, axes: Any = None) -> Traced:
    order = tuple(reversed(range(a.ndim)) if axes is None else _in_order(axes, a.lengths, "axes"))
    if len(order) != a.ndim:
        raise OperandError(f"axes={axes!r} must name each axis of shape {a.lengths} once.")
    if order == tuple(range(a.ndim)):
        return a
    return a.tape.rearrange("transpose", a, detail=order, shape=tuple(a.lengths[i] for i in order))


@implements(np.swapaxes)
def _swapaxes(a: Traced, axis1: Any, axis2: Any) -> Traced:
    first, second = as_axis(axis1, a.lengths), as_axis(axis2, a.lengths)
    return _transpose(a, [{first: second, second: first}.get(i, i) for i in range(a.ndim)])


@implements(np.moveaxis)
def _moveaxis(a: Traced, source: Any, destination: Any) -> Traced:
    moved = dict(zip(_in_order(destination, a.lengths), _in_order(source, a.lengths), strict=True))
    others = (i for i in range(a.ndim) if i not in moved.values())
    return _transpose(a, [moved[i] if i in moved else next(others) for i in range(a.ndim)])


@implements(np.broadcast_to)
def broadcast_to(array: Traced, shape: Any) -> Traced:
    target = tuple(map(as_length, _listed(shape)))
    check_lengths(target)
    if array.tape.broadcast_shapes(array.lengths, target) != target:
        raise OperandError(f"shape {array.lengths} does not broadcast to {target}. Each axis must match or be 1.")
    return array if array.lengths == target else array.tape.rearrange("broadcast", array, shape=target)


@implements(np.broadcast_arrays)
def _broadcast_arrays(*arrays: Any) -> tuple[Traced, ...]:
    tape = tape_of(*arrays)
    values = list(map(tape.lift, arrays))
    return tuple(broadcast_to(x, tape.broadcast_shapes(*(y.lengths for y in values))) for x in values)


@implements(np.repeat)
def _repeat(a: Traced, repeats: Any, axis: Any = None) -> Traced:
    a, axis = (reshape(a, -1), 0) if axis is None else (a, as_axis(axis, a.lengths))
    return _repeated(a, axis, as_length(repeats), at=axis + 1)


@implements(np.tile)
def _tile(a: Traced, reps: Any) -> Traced:
    counts = [as_length(x) for x in _listed(reps)]
    a = reshape(a, (*[1] * (len(counts) - a.ndim), *a.lengths))
    for axis, times in enumerate(counts, a.ndim - len(counts)):
        a = _repeated(a, axis, times, at=axis)
    return a


def _repeated(a: Traced, axis: int, times: Length, at: int) -> Traced:
    """Through a new axis `at`, next to `axis`, which is then merged with it."""
    shape = a.lengths
    copies = broadcast_to(expand_dims(a, at), (*shape[:at], times, *shape[at:]))
    return reshape(copies, (*shape[:axis], shape[axis] * times, *shape[axis + 1 :]))


@implements(np.arange)
def _arange(like: Traced, stop: Any, *more: Any, dtype: Any = None) -> Traced:
    """`np.arange(..., like=x)` is traced, and so is whatever is computed from it."""
    if more:
        values = like.tape.lift(np.arange(stop, *more, dtype=dtype))
        return values if dtype is None else values.astype(dtype)
    check_lengths(shape := (as_length(stop),))
    return like.tape.positions(shape, 0).astype(np.int64 if dtype is None else dtype)


@implements(np.size)
def count_along(a: Traced, axis: Any = None) -> Any:
    return a.tape.size(product([a.lengths[i] for i in as_axes(axis, a)]))


IMPLEMENTED.update(
    {
        np.ravel: lambda a: reshape(a, product(a.lengths)),
        np.matrix_transpose: lambda x: _swapaxes(x, -1, -2),
        np.shape: lambda a: a.shape,
        np.ndim: lambda a: a.ndim,
    }
)
