"""linalg and tensor ops over axes that have names."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from ck_mlir import mlir
from ck_mlir.dialects.positions import Place, is_below, plus, stored
from ck_mlir.dtypes import DType
from ck_mlir.mlir import Type, Value

# What indexes an axis: a loop, a sum of loops times constants, or "" for an axis of size 1.
Subscript = str | Mapping[str, int]


@dataclass(frozen=True)
class Indexed:
    value: Value
    subscripts: Sequence[Subscript]


def generic(inputs: Sequence[Indexed], init: Indexed, body: Callable[..., Value]) -> Value:
    """`init[...] = body(*inputs[...], init[...])`. Loops that do not index `init` are reductions."""
    operands = [_without_unit_axes(operand) for operand in (*inputs, init)]
    terms = [[{x: 1} if isinstance(x, str) else x for x in operand.subscripts] for operand in operands]
    loops = list(dict.fromkeys(loop for operand in (terms[-1], *terms) for term in operand for loop in term))

    def position(term: Mapping[str, int]) -> object:
        return sum(ir.AffineDimExpr.get(loops.index(loop)) * factor for loop, factor in term.items())

    maps = [ir.AffineMapAttr.get(mlir.affine_map(len(loops), list(map(position, x)))) for x in terms]
    kinds = ["parallel" if loop in init.subscripts else "reduction" for loop in loops]
    iterators = [mlir.attribute(f"#linalg.iterator_type<{kind}>") for kind in kinds]
    values = [operand.value for operand in operands]
    op = linalg.GenericOp(
        [init.value.type], values[:-1], values[-1:], ir.ArrayAttr.get(maps), ir.ArrayAttr.get(iterators)
    )
    block = op.regions[0].blocks.append(*(getattr(x.type, "element_type", x.type) for x in values))
    with ir.InsertionPoint(block):
        mlir.effect("linalg.yield", body(*block.arguments))
    return op.result


def _without_unit_axes(operand: Indexed) -> Indexed:
    if all(operand.subscripts):
        return operand
    kept = [axis for axis, subscript in enumerate(operand.subscripts) if subscript]
    starts = [0, *kept[1:], len(operand.subscripts)] if kept else []
    groups = [list(range(start, end)) for start, end in itertools.pairwise(starts)]
    result = ir.RankedTensorType.get([operand.value.type.shape[i] for i in kept], operand.value.type.element_type)
    return Indexed(tensor.collapse_shape(result, operand.value, groups), [operand.subscripts[i] for i in kept])


def sizes(value: Value) -> list[int | Value]:
    shaped = value.type
    return [
        tensor.dim(value, mlir.constant(axis, mlir.index_type())) if shaped.is_dynamic_dim(axis) else size
        for axis, size in enumerate(shaped.shape)
    ]


def type_of(shape: Sequence[object], element: Type) -> Type:
    """Every size that is not a number is left to run time."""
    return mlir.tensor([size if isinstance(size, int) else "?" for size in shape], element)


def mixed(shape: Sequence[int | Value]) -> tuple[list[int], list[Value]]:
    """Sizes as MLIR's ops take them: the numbers, with a marker for each value, and those values."""
    marker = ir.ShapedType.get_dynamic_size()
    return [x if isinstance(x, int) else marker for x in shape], [x for x in shape if not isinstance(x, int)]


def empty(shape: Sequence[int | Value], dtype: DType) -> Value:
    return tensor.empty(list(shape), mlir.element(dtype))


def filled(destination: Value, number: float) -> Value:
    return linalg.fill(mlir.constant(number, destination.type.element_type), outs=[destination])


def split_axis(value: Value, axis: int, outer: int) -> Value:
    shape = sizes(value)
    shape[axis : axis + 1] = outer, shape[axis] // outer
    static, dynamic = mixed(shape)
    result = type_of(shape, value.type.element_type)
    return tensor.expand_shape(result, value, pair_at(axis, len(shape)), dynamic, static)


def merge_axes(value: Value, axis: int) -> Value:
    """Merge `axis` with the next. Both have fixed sizes."""
    shape, groups = list(value.type.shape), pair_at(axis, value.type.rank)
    shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
    return tensor.collapse_shape(ir.RankedTensorType.get(shape, value.type.element_type), value, groups)


def pair_at(axis: int, rank: int) -> list[list[int]]:
    """The groups of a reshape in which `axis` goes with the next, and every other axis alone."""
    return [[i, i + 1] if i == axis else [i] for i in range(rank) if i != axis + 1]


def window(value: Value, ranges: Mapping[int, tuple[int, int]]) -> Value:
    """Positions [start, stop) of the given axes, with zeros where they lie outside the tensor.

    Along a run-time size nothing is cut off: `start` is at most 0, and `stop` counts on from the tensor's end.
    """
    element, shape = value.type.element_type, sizes(value)
    starts, kept, low, high = [0] * len(shape), list(shape), [0] * len(shape), [0] * len(shape)
    for axis, (start, stop) in ranges.items():
        if not isinstance(size := shape[axis], int):
            low[axis], high[axis] = -start, max(stop, 0)
            continue
        starts[axis] = min(max(start, 0), size)
        kept[axis] = max(min(stop, size) - starts[axis], 0)
        low[axis] = min(max(-start, 0), stop - start)
        high[axis] = stop - start - low[axis] - kept[axis]
    is_cut = any(isinstance(size, int) and size != own for size, own in zip(shape, kept, strict=True))
    if is_cut and any(isinstance(size, int) and not size for size in kept):
        return filled(empty(list(map(plus, kept, map(operator.add, low, high))), mlir.dtype_of(value.type)), 0)
    if is_cut:
        value = part(value, starts, kept, [1] * len(shape))
    return _padded(value, low, high, mlir.constant(0, element)) if any(low + high) else value


def part(value: Value, starts: Sequence[int], shape: Sequence[int | Value], strides: Sequence[int]) -> Value:
    static, dynamic = mixed(shape)
    result = type_of(shape, value.type.element_type)
    return tensor.extract_slice(result, value, [], dynamic, [], starts, static, strides)


def pad(value: Value, low: Sequence[int], shape: Sequence[int | Value], filler: Value) -> Value:
    """Grow the fixed axes to `shape`, with `low` fillers before the elements and the rest after them."""
    axes = zip(shape, low, value.type.shape, strict=True)
    high = [size - before - n if isinstance(size, int) else 0 for size, before, n in axes]
    return _padded(value, low, high, filler)


def _padded(value: Value, low: Sequence[int], high: Sequence[int], filler: Value) -> Value:
    axes = enumerate(zip(low, value.type.shape, high, strict=True))
    shape = [None if value.type.is_dynamic_dim(axis) else sum(parts) for axis, parts in axes]
    op = tensor.PadOp(type_of(shape, filler.type), value, [], [], low, high)
    with ir.InsertionPoint(op.regions[0].blocks.append(*[mlir.index_type()] * len(shape))):
        mlir.effect("tensor.yield", filler)
    return op.result


@dataclass(frozen=True)
class Affine:
    """A constant plus a sum of loops times constants, which may be negative, unlike in an indexing map."""

    terms: Mapping[str, int]
    constant: int = 0

    def emit(self, loops: Mapping[str, Value]) -> Value:
        total = mlir.constant(self.constant, mlir.index_type()) if self.constant else None
        for loop, factor in self.terms.items():
            term = loops[loop] if factor == 1 else arith.muli(loops[loop], mlir.constant(factor, mlir.index_type()))
            total = term if total is None else arith.addi(total, term)
        return total


def loop_indices(loops: Iterable[str]) -> dict[str, Value]:
    """In the body of a generic whose result these loops index."""
    return {loop: linalg.IndexOp(axis).result for axis, loop in enumerate(loops)}


def generated(shape: Sequence[int | Value], dtype: DType, element: Callable[..., Value]) -> Value:
    """A tensor whose elements are a function of their position on each axis."""
    loops = [f"i{axis}" for axis in range(len(shape))]
    return generic([], Indexed(empty(shape, dtype), loops), lambda _: element(*loop_indices(loops).values()))


def gather(source: Value, shape: Mapping[str, int], positions: Sequence[Affine]) -> Indexed:
    """A tensor with the named axes of `shape`, whose elements are `source[positions]`."""

    def element(*at: Value) -> Value:
        loops = dict(zip(shape, at, strict=True))
        return tensor.extract(source, [position.emit(loops) for position in positions])

    return Indexed(generated(list(shape.values()), mlir.dtype_of(source.type), element), list(shape))


def scatter(source: Value, loops: Sequence[str], destination: Value, positions: Sequence[Affine]) -> Value:
    """`destination[positions] = source[loops]`, for the positions that lie inside it."""
    shape = sizes(destination)

    def place(*at: Value) -> Place:
        indices = [position.emit(dict(zip(loops, at, strict=True))) for position in positions]
        return indices, list(map(is_below, indices, shape))

    return stored(source, destination, place)
