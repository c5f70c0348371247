"""Scalars with Python's operators, and the few tensor ops that the stages build and inspect."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, linalg, tensor
from iree.compiler.passmanager import PassManager

from ck_mlir import mlir
from ck_mlir.mlir import Operation, Type, Value


class Scalar:
    """A float, an integer or an index. Integers divide and shift as unsigned, and compare as signed."""

    def __init__(self, value: Value) -> None:
        self.value = value

    @property
    def is_float(self) -> bool:
        return isinstance(self.value.type, ir.FloatType)

    def constant(self, number: float) -> Scalar:
        """A constant of the same type."""
        return Scalar(mlir.constant(number, self.value.type))

    def _operand(self, other: Scalar | float) -> Value:
        return (other if isinstance(other, Scalar) else self.constant(other)).value

    def apply(self, name: str, *others: Scalar | float) -> Scalar:
        return Scalar(mlir.create(name, self.value.type, self.value, *map(self._operand, others)))

    def cast(self, name: str, result: Type) -> Scalar:
        return Scalar(mlir.create(name, result, self.value))

    def compare(self, predicate: str, other: Scalar | float) -> Scalar:
        if self.is_float:
            return Scalar(arith.cmpf(arith.CmpFPredicate[predicate], self.value, self._operand(other)))
        return Scalar(arith.cmpi(arith.CmpIPredicate[predicate], self.value, self._operand(other)))

    def equals(self, other: Scalar | float) -> Scalar:
        return self.compare("OEQ" if self.is_float else "eq", other)

    def select(self, then: Scalar, otherwise: Scalar | float) -> Scalar:
        return Scalar(arith.select(self.value, then.value, then._operand(otherwise)))

    def __add__(self, other: Scalar | float) -> Scalar:
        return self.apply("arith.addf" if self.is_float else "arith.addi", other)

    def __sub__(self, other: Scalar | float) -> Scalar:
        return self.apply("arith.subf" if self.is_float else "arith.subi", other)

    def __mul__(self, other: Scalar | float) -> Scalar:
        return self.apply("arith.mulf" if self.is_float else "arith.muli", other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Scalar | float) -> Scalar:
        return self.apply("arith.divf", other)

    def __floordiv__(self, other: Scalar | int) -> Scalar:
        return self.apply("arith.divui", other)

    def __mod__(self, other: Scalar | int) -> Scalar:
        return self.apply("arith.remui", other)

    def __and__(self, other: Scalar | int) -> Scalar:
        return self.apply("arith.andi", other)

    def __or__(self, other: Scalar | int) -> Scalar:
        return self.apply("arith.ori", other)

    def __lshift__(self, other: Scalar | int) -> Scalar:
        return self.apply("arith.shli", other)

    def __rshift__(self, other: Scalar | int) -> Scalar:
        return self.apply("arith.shrui", other)

    def __lt__(self, other: Scalar | float) -> Scalar:
        return self.compare("OLT" if self.is_float else "slt", other)

    def __gt__(self, other: Scalar | float) -> Scalar:
        return self.compare("OGT" if self.is_float else "sgt", other)


Size = int | Scalar  # known now, or at run time


def index(size: Size) -> Scalar:
    return size if isinstance(size, Scalar) else Scalar(mlir.constant(size, mlir.index_type()))


def at_least_one(size: Size) -> Size:
    return max(size, 1) if isinstance(size, int) else size.apply("arith.maxui", 1)


def ceil_div(size: Size, divisor: int) -> Size:
    return (size + divisor - 1) // divisor


def shape_of(value: Value) -> list[Size]:
    """Run-time sizes come from the tensor's origin, so that it is not computed only to be measured."""
    if isinstance(value, ir.OpResult) and value.owner.operation.name in ("linalg.generic", "linalg.fill"):
        return shape_of(value.owner.opview.outputs[value.result_number])
    return [
        Scalar(tensor.dim(value, index(axis).value)) if value.type.is_dynamic_dim(axis) else size
        for axis, size in enumerate(value.type.shape)
    ]


def dynamic(shape: Sequence[Size]) -> list[Value]:
    return [size.value for size in shape if isinstance(size, Scalar)]


def empty(shape: Sequence[Size], element: Type) -> Value:
    return tensor.empty([size if isinstance(size, int) else size.value for size in shape], element)


def zeros(shape: Sequence[Size], element: Type) -> Value:
    return linalg.fill(mlir.constant(0, element), outs=[empty(shape, element)])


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
    block = op.regions[0].blocks.append(*(x.type.element_type for x in (*inputs, init)))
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


def producer(value: Value, name: str) -> Operation | None:
    """The op that defines `value`, if it has that name."""
    return value.owner.opview if isinstance(value, ir.OpResult) and value.owner.operation.name == name else None


def users(value: Value) -> list[tuple[Operation, int]]:
    """Each op that takes `value`, and as which operand."""
    return [(use.owner.opview, use.operand_number) for use in value.uses]


def is_unused(value: Value) -> bool:
    return not users(value)


def body_of(op: Operation) -> Any:
    return op.regions[0].blocks[0]


def yielded(op: Operation) -> list[Value]:
    operations = body_of(op).operations
    return list(operations[len(operations) - 1].operands)


def nested(op: Operation) -> Iterator[Operation]:
    """All the ops inside `op`, in order."""
    for inner in [inner for region in op.regions for block in region.blocks for inner in block.operations]:
        yield inner
        yield from nested(inner)


def maps_of(op: Operation) -> list[Any]:
    return [attribute.value for attribute in op.attributes["indexing_maps"]]


def set_operand(op: Operation, number: int, value: Value, indexing_map: Any) -> None:
    maps = maps_of(op)
    maps[number], op.operands[number] = indexing_map, value
    op.attributes["indexing_maps"] = _maps_attribute(maps)


def _maps_attribute(maps: Sequence[Any]) -> Any:
    return ir.ArrayAttr.get([ir.AffineMapAttr.get(x) for x in maps])


def loops_of(indexing_map: Any) -> list[int]:
    """The loops that occur in the subscripts, in order."""

    def visit(expression: Any) -> list[int]:
        if isinstance(expression, ir.AffineBinaryExpr):
            return visit(expression.lhs) + visit(expression.rhs)
        return [expression.position] if isinstance(expression, ir.AffineDimExpr) else []

    return list(dict.fromkeys(loop for subscript in indexing_map.results for loop in visit(subscript)))


def is_elementwise(op: Operation) -> bool:
    """Whether `op` is a generic that computes each element of its one result on its own."""
    return op.operation.name == "linalg.generic" and len(op.results) == 1 and maps_of(op)[-1].is_permutation


def overwrites(op: Operation, operand: int) -> bool:
    """Whether that operand only gives a result its shape."""
    if op.operation.name in ("linalg.fill", "linalg.softmax"):
        return operand == 1
    return is_elementwise(op) and operand == len(op.inputs) and is_unused(body_of(op).arguments[operand])


def integers(numbers: Sequence[int]) -> Any:
    return ir.ArrayAttr.get([ir.IntegerAttr.get(mlir.integer(64), number) for number in numbers])


def run_passes(module: ir.Module, passes: str) -> None:
    PassManager.parse(f"builtin.module({passes})").run(module.operation)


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
