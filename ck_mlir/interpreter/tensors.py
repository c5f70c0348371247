"""The ops that move elements: slices, reshapes, concatenations, gathers and packing."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ck_mlir.errors import OperandError
from ck_mlir.interpreter import bounds, scalars
from ck_mlir.interpreter.bounds import Bounds, rearrange
from ck_mlir.interpreter.elements import Array, unknown
from ck_mlir.interpreter.program import DYNAMIC, Instruction

Operands = Sequence[Bounds]


def number(x: Bounds) -> int:
    """An index that decides a shape or a loop, and so must be known."""
    if np.any(x.is_open | x.undefined) or math.prod(x.shape) != 1:
        raise unknown("a size, offset or bound that is undefined, depends on rounding, or differs between elements")
    return int(np.reshape(x.low, ()))


def mixed(static: Sequence[int], dynamic: Iterator[Bounds]) -> list[int]:
    return [number(next(dynamic)) if x == DYNAMIC else x for x in static]


def result_shape(op: Instruction, sizes: Operands) -> list[int]:
    return mixed(op.results[0].shape or (), iter(sizes))


def stored(destination: Bounds, index: Array, source: Bounds) -> Bounds:
    def store(old: Array, new: Array) -> Array:
        updated = old.copy()
        updated[index] = new
        return updated

    return rearrange(store, destination, source)


def _window(op: Instruction, shape: Sequence[int], dynamic: Operands) -> tuple[tuple[Array, ...], list[int]]:
    """The index of a slice, and its sizes."""
    values = iter(dynamic)
    offsets, sizes, strides = (mixed(op.attributes[f"static_{x}"], values) for x in ("offsets", "sizes", "strides"))
    axes = [start + step * np.arange(size) for start, size, step in zip(offsets, sizes, strides, strict=True)]
    if min(sizes, default=0) < 0 or any(np.any((at < 0) | (at >= n)) for at, n in zip(axes, shape, strict=True)):
        raise OperandError(f"a {op.name} of {sizes} at {offsets} by {strides} leaves its tensor of {list(shape)}.")
    return np.ix_(*axes), sizes


def _extract_slice(op: Instruction, operands: Operands) -> Bounds:
    index, sizes = _window(op, operands[0].shape, operands[1:])
    unknown_sizes = (size for size, x in zip(sizes, op.attributes["static_sizes"], strict=True) if x == DYNAMIC)
    shape = [next(unknown_sizes) if x == DYNAMIC else x for x in op.results[0].shape or ()]
    return _reshaped(operands[0][index], shape)


def insert_slice(op: Instruction, operands: Operands) -> Bounds:
    index, sizes = _window(op, operands[1].shape, operands[2:])
    return stored(operands[1], index, _reshaped(operands[0], sizes))


def _reshaped(x: Bounds, shape: Sequence[int]) -> Bounds:
    if math.prod(x.shape) != math.prod(shape):
        raise OperandError(f"a tensor of {list(x.shape)} cannot take the shape {list(shape)}.")
    return rearrange(lambda field: field.reshape(shape), x)


def _extract(op: Instruction, operands: Operands) -> Bounds:
    source, *position = operands
    if 0 in source.shape:
        return Bounds.unwritten((), op.results[0].element)
    outside = is_unsure = np.False_
    for x, size in zip(position, source.shape, strict=True):
        outside, is_unsure = outside | x.undefined | (x.low < 0) | (x.high >= size), is_unsure | x.is_open
    element = source[tuple(np.clip(x.low, 0, size - 1) for x, size in zip(position, source.shape, strict=True))]
    is_unsure = bounds.uniform(is_unsure)
    element = bounds.where(is_unsure, Bounds.anything(op.results[0].element), element)
    return element.undefined_where(outside | (is_unsure & np.any(source.undefined)))


def _insert(op: Instruction, operands: Operands) -> Bounds:
    element, destination, position = operands[0], operands[1], tuple(map(number, operands[2:]))
    if not all(0 <= x < size for x, size in zip(position, destination.shape, strict=True)):
        raise OperandError(f"a tensor.insert at {list(position)} leaves its tensor of {list(destination.shape)}.")
    return stored(destination, position, _reshaped(element, ()))


def _collapse(op: Instruction, operands: Operands) -> Bounds:
    shape = operands[0].shape
    return _reshaped(operands[0], [math.prod(shape[i] for i in group) for group in op.attributes["reassociation"]])


def _packed_index(op: Instruction, shape: Sequence[int], dynamic: Operands) -> tuple[Array, ...]:
    """Where each element of the unpacked tensor lies in the packed one."""
    tiles = mixed(op.attributes["static_inner_tiles"], iter(dynamic))
    tiled, at = dict(zip(op.attributes["inner_dims_pos"], tiles, strict=True)), np.ix_(*map(np.arange, shape))
    outer = [at[axis] // tiled.get(axis, 1) for axis in op.attributes.get("outer_dims_perm") or range(len(shape))]
    return (*outer, *(at[axis] % tile for axis, tile in tiled.items()))


def _pack(op: Instruction, operands: Operands) -> Bounds:
    source, destination, *rest = operands
    is_padded = op.attributes["operandSegmentSizes"][2]
    blank = rest.pop(0) if is_padded else Bounds.unwritten((), op.results[0].element)
    return stored(blank.broadcast(destination.shape), _packed_index(op, source.shape, rest), source)


def _from_elements(op: Instruction, operands: Operands) -> Bounds:
    return rearrange(lambda *fields: np.array(fields).reshape(op.results[0].shape), *operands)


def _bitcast(op: Instruction, operands: Operands) -> Bounds:
    result = scalars.bitcast(operands[0], op.operands[0].element, op.results[0].element)
    return result.undefined_where(operands[0].undefined)


OPS: dict[str, Callable[[Instruction, Operands], Bounds]] = {
    "tensor.empty": lambda op, x: Bounds.unwritten(result_shape(op, x), op.results[0].element),
    "tensor.splat": lambda op, x: x[0].broadcast(result_shape(op, x[1:])),
    "tensor.from_elements": _from_elements,
    "tensor.dim": lambda _, x: Bounds.exactly(np.int64(x[0].shape[number(x[1])])),
    "tensor.rank": lambda _, x: Bounds.exactly(np.int64(len(x[0].shape))),
    "tensor.cast": lambda _, x: x[0],
    "tensor.bitcast": _bitcast,
    "tensor.extract": _extract,
    "tensor.insert": _insert,
    "tensor.extract_slice": _extract_slice,
    "tensor.insert_slice": insert_slice,
    "tensor.collapse_shape": _collapse,
    "tensor.expand_shape": lambda op, x: _reshaped(x[0], mixed(op.attributes["static_output_shape"], iter(x[1:]))),
    "tensor.reshape": lambda _, x: _reshaped(x[0], [number(x[1][i]) for i in range(x[1].shape[0])]),
    "tensor.concat": lambda op, x: rearrange(lambda *parts: np.concatenate(parts, op.attributes["dim"]), *x),
    "linalg.pack": _pack,
    "linalg.unpack": lambda op, x: x[0][_packed_index(op, x[1].shape, x[2:])],
}
