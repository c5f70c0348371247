"""The first stage: every op that makes a tensor becomes a `linalg.generic`.

IREE miscompiles or rejects many forms of slices, pads and inserts. As functions of the position they are
all one form, which fuses with its neighbours.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from iree.compiler import ir

from ck_mlir import mlir
from ck_mlir.mlir import Operation, Value
from ck_mlir.pipelines import queries
from ck_mlir.pipelines.iree import build, fusion, scalar
from ck_mlir.pipelines.iree.build import extract, mixed, shape_of
from ck_mlir.pipelines.iree.elements import ElementReader
from ck_mlir.pipelines.iree.scalar import Scalar, Size, index

_MOST_PARTS = 8

Position = list[Scalar]
Formula = tuple[Sequence[Size], Callable[[Position], Scalar]]  # a shape, and the element at a position


def generalize(module: ir.Module) -> None:
    function = mlir.only_function(module)
    for op in list(queries.nested(function)):
        if op.operation.name == "tensor.extract":
            _keep_inside(op)
    for op in list(queries.on_host(function)):
        if op.operation.name == "tensor.concat":
            _shorten(op)
    for op in list(queries.on_host(function)):
        name = op.operation.name
        with ir.InsertionPoint(op):
            if name == "tensor.dim" and (axis := queries.constant_of(op.index)) is not None:
                build.replace(op, [index(shape_of(op.source)[int(axis)]).value])
            elif name in _FORMULAS or (name == "arith.constant" and getattr(op.value, "is_splat", False)):
                value = _tabulate(op.results[0], *_FORMULAS.get(name, _splat_constant)(op))
                if name in _RESHAPES:
                    value.owner.attributes[fusion.RESHAPE] = ir.UnitAttr.get()
                build.replace(op, [value])
            elif name.startswith(("arith.", "math.")) and len(op.operands) and queries.is_tensor(op.results[0]):
                build.replace(op, [_elementwise(op, number) for number in range(len(op.results))])


def _keep_inside(op: Operation) -> None:
    """A read outside a tensor is undefined. On the CPU it would end the process, so it is moved inside."""
    with ir.InsertionPoint(op):
        for axis, size in enumerate(shape_of(op.tensor), 1):
            op.operands[axis] = Scalar(op.operands[axis]).apply("arith.minui", scalar.at_least_one(size) - 1).value


def _shorten(concat: Operation) -> None:
    """A kernel takes few tensors, so many are joined in a tree."""
    parts, axis = list(concat.inputs), concat.dim.value

    def joined(group: Sequence[Value]) -> Value:
        shape, sizes = list(group[0].type.shape), [x.type.shape[axis] for x in group]
        shape[axis] = min(sizes) if min(sizes) < 0 else sum(sizes)  # negative if it is left to run time
        return mlir.create(
            "tensor.concat", ir.RankedTensorType.get(shape, group[0].type.element_type), *group, dim=concat.dim
        )

    with ir.InsertionPoint(concat):
        while len(parts) > _MOST_PARTS:
            parts = [joined(parts[i : i + _MOST_PARTS]) for i in range(0, len(parts), _MOST_PARTS)]
        build.replace(concat, [mlir.create("tensor.concat", concat.result.type, *parts, dim=concat.dim)])


def _tabulate(like: Value, shape: Sequence[Size], at: Callable[[Position], Scalar]) -> Value:
    sizes = [index(size) if known < 0 else known for known, size in zip(like.type.shape, shape, strict=True)]
    return build.tabulate(sizes, like.type.element_type, at)


def _elementwise(op: Operation, number: int) -> Value:
    def body(*elements: Scalar) -> Scalar:
        types, attributes = [x.type.element_type for x in op.results], {x: op.attributes[x] for x in op.attributes}
        made = ir.Operation.create(op.operation.name, types, [x.value for x in elements[:-1]], attributes)
        return Scalar(made.results[number])

    result = op.results[number].type
    blank, axes = build.empty(shape_of(op.operands[len(op.operands) - 1]), result.element_type), range(result.rank)
    maps = [build.projection(result.rank, axes if queries.is_tensor(x) else ()) for x in (*op.operands, blank)]
    return build.generic(list(op.operands), blank, maps, body)


def _either(
    tests: Sequence[Scalar], source: Value, position: Sequence[Size], otherwise: Callable[[], Scalar]
) -> Scalar:
    """The element of `source` if the tests hold. A source that is never empty is read without a branch."""
    if (inside := scalar.all_of(tests)) is None:
        return extract(source, position)
    if not source.type.has_static_shape:
        return scalar.branch(inside, source.type.element_type, lambda: extract(source, position), otherwise)
    return inside.select(extract(source, [scalar.masked(inside, index(x)) for x in position]), otherwise())


def _body_at(op: Operation, position: Position) -> Scalar:
    return ElementReader().inline(op, position)[0]


def _window(op: Operation) -> list[list[Size]]:
    return [mixed(op.attributes[f"static_{name}"], getattr(op, name)) for name in ("offsets", "sizes", "strides")]


def _extract_slice(op: Operation) -> Formula:
    (offsets, sizes, strides), kept = _window(op), mlir.kept_axes(op, op.result.type)

    def element(position: Position) -> Scalar:
        at = dict(zip(kept, position, strict=True))
        return extract(op.source, [at[i] * strides[i] + x if i in at else x for i, x in enumerate(offsets)])

    return [sizes[axis] for axis in kept], element


def _insert_slice(op: Operation) -> Formula:
    def element(position: Position) -> Scalar:
        inner, tests = [], []
        for x, offset, size, stride in zip(position, *_window(op), strict=True):
            step = index(stride).equals(0).select(1, index(stride))
            inner.append(x - offset if stride == 1 else (x - offset).apply("arith.divsi", step))
            tests.append(inner[-1].compare("ult", size) & (inner[-1] * stride + offset).equals(x))
        kept = [inner[axis] for axis in mlir.kept_axes(op, op.source.type)]
        return _either(tests, op.source, kept, lambda: extract(op.dest, position))

    return shape_of(op.dest), element


def _insert(op: Operation) -> Formula:
    def element(position: Position) -> Scalar:
        is_there = scalar.all_of([x.equals(Scalar(y)) for x, y in zip(position, op.indices, strict=True)])
        return is_there.select(Scalar(op.scalar), extract(op.dest, position)) if is_there else Scalar(op.scalar)

    return shape_of(op.dest), element


def _pad(op: Operation) -> Formula:
    low, high, sizes = mixed(op.static_low, op.low), mixed(op.static_high, op.high), shape_of(op.source)

    def element(position: Position) -> Scalar:
        inner = [x - before for x, before in zip(position, low, strict=True)]
        tests = [x.compare("ult", sizes[axis]) for axis, x in enumerate(inner) if low[axis] or high[axis]]
        return _either(tests, op.source, inner, lambda: _body_at(op, position))

    return [before + size + after for before, size, after in zip(low, sizes, high, strict=True)], element


def _concat(op: Operation) -> Formula:
    axis, shape = op.dim.value, shape_of(op.inputs[0])
    sizes = [shape_of(x)[axis] for x in op.inputs]

    def element(position: Position) -> Scalar:
        chosen, at = Scalar(mlir.constant(0, op.result.type.element_type)), list(position)
        for source, size in zip(op.inputs, sizes, strict=True):
            chosen = _either([at[axis].compare("ult", size)], source, at, lambda earlier=chosen: earlier)  # type: ignore[misc]
            at[axis] -= size
        return chosen

    return [*shape[:axis], sum(sizes[1:], start=sizes[0]), *shape[axis + 1 :]], element


def _collapse(op: Operation) -> Formula:
    sizes = [[shape_of(op.src)[axis] for axis in group] for group in mlir.reassociation(op)]

    def element(position: Position) -> Scalar:
        split = [x for at, extents in zip(position, sizes, strict=True) for x in scalar.delinearize(at, extents)]
        return extract(op.src, split or [0] * op.src.type.rank)

    return list(map(math.prod, sizes)), element


def _expand(op: Operation) -> Formula:
    shape = mixed(op.static_output_shape, op.output_shape)

    def element(position: Position) -> Scalar:
        merged = [
            scalar.linearize([position[i] for i in group], [shape[i] for i in group])
            for group in mlir.reassociation(op)
        ]
        return extract(op.src, merged)

    return shape, element


def _reshape(op: Operation) -> Formula:
    sizes = [
        extract(op.shape, [axis]).cast("arith.index_cast", mlir.index_type()) for axis in range(op.result.type.rank)
    ]
    shape = [size if known < 0 else known for known, size in zip(op.result.type.shape, sizes, strict=True)]
    return shape, lambda at: extract(
        op.source, scalar.delinearize(index(scalar.linearize(at, shape)), shape_of(op.source))
    )


def _from_elements(op: Operation) -> Formula:
    def element(position: Position) -> Scalar:
        flat, chosen = index(scalar.linearize(position, shape)), Scalar(mlir.constant(0, op.result.type.element_type))
        for number, value in enumerate(op.elements):
            chosen = flat.equals(number).select(Scalar(value), chosen)
        return chosen

    return (shape := op.result.type.shape), element


def _tiles(op: Operation, rank: int) -> tuple[dict[int, Size], list[int]]:
    """The tile of each tiled axis, and the order of the axes that count tiles."""
    tiles = dict(zip(op.inner_dims_pos, mixed(op.static_inner_tiles, op.inner_tiles), strict=True))
    return tiles, list(op.outer_dims_perm or ()) or list(range(rank))


def _pack(op: Operation) -> Formula:
    sizes, (tiles, order) = shape_of(op.source), _tiles(op, op.source.type.rank)

    def element(position: Position) -> Scalar:
        at = [position[axis] for axis in build.inverse(order)]
        for (axis, tile), inner in zip(tiles.items(), position[len(order) :], strict=True):
            at[axis] = at[axis] * tile + inner
        tests = [at[axis] < sizes[axis] for axis in tiles if op.padding_value]
        return _either(tests, op.source, at, lambda: Scalar(op.padding_value))

    return shape_of(op.dest), element


def _unpack(op: Operation) -> Formula:
    tiles, order = _tiles(op, op.dest.type.rank)

    def element(position: Position) -> Scalar:
        outer = [position[axis] // tiles.get(axis, 1) for axis in order]
        return extract(op.source, [*outer, *(position[axis] % tile for axis, tile in tiles.items())])

    return shape_of(op.dest), element


def _cast(op: Operation) -> Formula:
    return shape_of(op.source), lambda at: extract(op.source, at).cast("arith.bitcast", op.results[0].type.element_type)


def _splat_constant(op: Operation) -> Formula:
    element = op.result.type.element_type
    return op.result.type.shape, lambda _: Scalar(
        mlir.create("arith.constant", element, value=op.value.get_splat_value())
    )


_RESHAPES = {"tensor.collapse_shape": _collapse, "tensor.expand_shape": _expand}
_FORMULAS: dict[str, Callable[[Operation], Formula]] = {
    **_RESHAPES,
    "tensor.reshape": _reshape,
    "tensor.cast": _cast,
    "tensor.bitcast": _cast,
    "tensor.extract_slice": _extract_slice,
    "tensor.insert_slice": _insert_slice,
    "tensor.insert": _insert,
    "tensor.pad": _pad,
    "tensor.concat": _concat,
    "tensor.from_elements": _from_elements,
    "tensor.splat": lambda op: (mixed(op.result.type.shape, op.dynamicSizes), lambda _: Scalar(op.input)),
    "tensor.generate": lambda op: (mixed(op.result.type.shape, op.operands), lambda at: _body_at(op, at)),
    "linalg.pack": _pack,
    "linalg.unpack": _unpack,
}
