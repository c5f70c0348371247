"""The few tensor ops that the stages build, and ways to change the IR around them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import flow, linalg, tensor, util

from ck_mlir import mlir
from ck_mlir.mlir import Operation, Type, Value
from ck_mlir.pipelines.iree.scalar import Scalar, Size, index
from ck_mlir.pipelines.queries import (
    is_unused,
    loops_of,
    maps_of,
    producer,
)


def shape_of(value: Value) -> list[Size]:
    """Run-time sizes come from the tensor's origin, so that it is not computed only to be measured."""
    while not value.type.has_static_shape and (op := producer(value, "linalg.generic", "linalg.fill")):
        value = op.outputs[value.result_number]
    if op := producer(value, "tensor.empty"):
        return mixed(value.type.shape, op.operands)
    return [
        Scalar(tensor.dim(value, index(axis).value)) if value.type.is_dynamic_dim(axis) else size
        for axis, size in enumerate(value.type.shape)
    ]


def mixed(static: Sequence[int], values: Iterable[Value]) -> list[Size]:
    """Numbers that MLIR keeps partly in an attribute, and partly in operands."""
    remaining, unknown = iter(values), ir.ShapedType.get_dynamic_size()
    return [Scalar(next(remaining)) if x == unknown else x for x in static]


def dynamic(shape: Sequence[Size]) -> list[Value]:
    return [size.value for size in shape if isinstance(size, Scalar)]


def empty(shape: Sequence[Size], element: Type) -> Value:
    return tensor.empty([size if isinstance(size, int) else size.value for size in shape], element)


def in_memory(element: Type) -> Type:
    """The type that holds an element. IREE would pack those of less than a byte, and has no size for an index."""
    if isinstance(element, ir.IntegerType):
        return mlir.integer(max(8, 1 << (element.width - 1).bit_length()))
    return mlir.integer(64) if element == mlir.index_type() else element


def zeros(shape: Sequence[Size], element: Type) -> Value:
    return linalg.fill(mlir.constant(0, element), outs=[empty(shape, element)])


def filled(shape: Sequence[Size], number: float, element: Type) -> Value:
    return tabulate(shape, element, lambda _: Scalar(mlir.constant(number, element)))


def converted(conversion: str, source: Value, element: Type) -> Value:
    """A tensor through an op such as arith.extf, unless its elements have that type already."""
    if source.type.element_type == element:
        return source
    maps = [projection(source.type.rank, range(source.type.rank))] * 2
    return generic([source], empty(shape_of(source), element), maps, lambda x, _: x.cast(conversion, element))


def extract(source: Value, position: Sequence[Size]) -> Scalar:
    return Scalar(tensor.extract(source, [index(x).value for x in position]))


def projection(loops: int, picked: Sequence[int]) -> Any:
    """The indexing map that subscripts a tensor with the `picked` loops."""
    return mlir.affine_map(loops, [ir.AffineDimExpr.get(loop) for loop in picked])


def generic(inputs: Sequence[Value], init: Value, maps: Sequence[Any], body: Callable[..., Scalar]) -> Value:
    """`init = body(*inputs, init)` under `maps`. Loops that do not index `init` are reductions."""
    parallel = loops_of(maps[-1])
    kinds = ["parallel" if loop in parallel else "reduction" for loop in range(maps[-1].n_dims)]
    iterators = ir.ArrayAttr.get([mlir.attribute(f"#linalg.iterator_type<{kind}>") for kind in kinds])
    op = linalg.GenericOp([init.type], inputs, [init], _maps_attribute(maps), iterators)
    block = op.regions[0].blocks.append(*(getattr(x.type, "element_type", x.type) for x in (*inputs, init)))
    with ir.InsertionPoint(block):
        mlir.effect("linalg.yield", body(*map(Scalar, block.arguments)).value)
    return op.result


def tabulate(shape: Sequence[Size], element: Type, at: Callable[[list[Scalar]], Scalar]) -> Value:
    """The tensor whose elements are `at(position)`."""

    def body(_: Scalar) -> Scalar:
        return at([Scalar(linalg.IndexOp(axis).result) for axis in range(len(shape))])

    return generic([], empty(shape, element), [projection(len(shape), range(len(shape)))], body)


def transpose(source: Value, axes: Sequence[int]) -> Value:
    """As `numpy.transpose`."""
    if list(axes) == sorted(axes):
        return source
    shape, rank = shape_of(source), len(axes)
    maps = [projection(rank, inverse(axes)), projection(rank, range(rank))]
    return generic([source], empty([shape[axis] for axis in axes], source.type.element_type), maps, lambda x, _: x)


def inverse(permutation: Sequence[int]) -> list[int]:
    return sorted(range(len(permutation)), key=lambda axis: permutation[axis])


def replace(op: Operation, values: Sequence[Value]) -> None:
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    op.erase()


def erase_unused(block: Any) -> None:
    """Ops on tensors and scalars have no effect but their results."""
    for op in reversed(list(block.operations)):
        if len(op.results) and all(map(is_unused, op.results)):
            op.erase()


def set_operand(op: Operation, number: int, value: Value, indexing_map: Any) -> None:
    maps = maps_of(op)
    maps[number], op.operands[number] = indexing_map, value
    op.attributes["indexing_maps"] = _maps_attribute(maps)


def _maps_attribute(maps: Sequence[Any]) -> Any:
    return ir.ArrayAttr.get([ir.AffineMapAttr.get(x) for x in maps])


def integers(numbers: Sequence[int]) -> Any:
    return ir.ArrayAttr.get([ir.IntegerAttr.get(mlir.integer(64), number) for number in numbers])


def barrier(value: Value) -> Value:
    """The same tensor, which is complete before anything uses this one."""
    sizes, hidden = dynamic(shape_of(value)), util.OptimizationBarrierOp([value.type], [value]).result
    return mlir.create("flow.tensor.tie_shape", value.type, hidden, *sizes) if sizes else hidden


def dispatch(operations: Sequence[Operation], sizes: Sequence[Value]) -> Value:
    """Move `operations` into a region that becomes one kernel. Its result, with those `sizes`, is the last's."""
    result = operations[-1].result
    region = flow.DispatchRegionOp([result.type], sizes, [])
    result.replace_all_uses_with(region.results[0])
    block = region.body.blocks.append()
    for op in operations:
        block.append(op.operation)
    with ir.InsertionPoint(block):
        flow.ReturnOp([result])
    return region.results[0]
