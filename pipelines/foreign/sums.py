"""Sums in the types that matrix instructions have: narrow factors, and a total of 32 bits that is rounded once."""

from __future__ import annotations

from typing import NamedTuple

from iree.compiler import ir

from ck_mlir import mlir
from ck_mlir.mlir import Operation, Type, Value
from ck_mlir.pipelines import queries
from ck_mlir.pipelines.iree import build, fusion, reductions
from ck_mlir.pipelines.iree.scalar import Scalar

_PRODUCTS = {"arith.addf": "arith.mulf", "arith.addi": "arith.muli"}
_EXTENSIONS = ("arith.extf", "arith.extsi")
_CONVERSIONS = ("arith.truncf", "arith.sitofp", "arith.uitofp")
_MOVES = ("tensor.collapse_shape", "tensor.expand_shape", "tensor.extract_slice", "tensor.cast")
_HALVES = ("f16", "bf16")


class _Factor(NamedTuple):
    number: int  # of the generic's operand
    tensor: Value
    conversion: str | None  # the op, other than an extension, that gives its elements the total's type

    @property
    def element(self) -> Type:
        return self.tensor.type.element_type


def restate(function: Operation) -> list[str]:
    """Returns what a user should know."""
    notes = []
    for op in filter(_is_reduction, list(queries.on_host(function))):
        combiners = reductions.combiners(op)
        narrow = {
            i: str(x.type.element_type) for i, x in enumerate(op.results) if _is_narrow_float(x.type.element_type)
        }
        if factors := _factors(op):
            with ir.InsertionPoint(op):
                _restate_product(op, factors)
        else:
            narrow = {i: name for i, name in narrow.items() if combiners and combiners[i].name != "arith.mulf"}
            for number in narrow:
                reductions.widen(op, number, combiners[number], ir.F32Type.get())
        notes += [f"It takes its {name} reductions in f32, and rounds each once." for name in narrow.values()]
    return notes


def _is_narrow_float(element: Type) -> bool:
    return isinstance(element, ir.FloatType) and element.width < 32


def _is_reduction(op: Operation) -> bool:
    if op.operation.name != "linalg.generic" or len(op.results) != len(op.outputs) or not len(op.results):
        return False
    return not (fusion.is_scattering(op) or queries.maps_of(op)[-1].is_permutation)


def _factors(op: Operation) -> list[_Factor] | None:
    """The two tensors whose elements it multiplies and sums, if that is all that it does."""
    total, running = queries.producer(queries.yielded(op)[0], *_PRODUCTS), queries.body_of(op).arguments[len(op.inputs)]
    if not total or len(op.results) != 1 or running not in list(total.operands) or running.type == mlir.index_type():
        return None
    product = queries.producer(total.operands[total.operands[0] == running], _PRODUCTS[total.operation.name])
    factors = [x for value in (product.operands if product else ()) if (x := _factor(op, value))]
    tensors = [number for number, x in enumerate(op.inputs) if queries.is_tensor(x)]
    factors.sort(key=lambda x: x.number)
    return factors if len(factors) == 2 and [x.number for x in factors] == tensors else None


def _factor(op: Operation, value: Value) -> _Factor | None:
    # The quantized ops subtract a zero point, which is often 0.
    if (shift := queries.producer(value, "arith.subi")) and queries.constant_of(_outside(op, shift.rhs)) == 0:
        value = shift.lhs
    step = queries.producer(value, *_EXTENSIONS, *_CONVERSIONS)
    value = step.operands[0] if step else value
    if not _is_input(op, value) or (step and not mlir.rounds_to_nearest(step)):
        return None
    conversion = step.operation.name if step and step.operation.name in _CONVERSIONS else None
    return _Factor(value.arg_number, op.operands[value.arg_number], conversion)


def _is_input(generic: Operation, value: Value) -> bool:
    is_own = isinstance(value, ir.BlockArgument) and value.owner == queries.body_of(generic)
    return is_own and value.arg_number < len(generic.inputs)


def _outside(generic: Operation, value: Value) -> Value:
    """The operand that a value of the body extends or stands for, or else the value."""
    inner = step.operands[0] if (step := queries.producer(value, "arith.extsi")) else value
    return generic.operands[inner.arg_number] if _is_input(generic, inner) else inner


def _restate_product(op: Operation, factors: list[_Factor]) -> None:
    total = op.result.type.element_type
    tensors = [_converted(x, other, total) for x, other in zip(factors, factors[::-1], strict=True)]
    if all(x.type.element_type == total for x in tensors) and total.width == 32:
        tensors = _before_extension(tensors)
    is_float = isinstance(total, ir.FloatType)
    is_narrow = total.width < 32 and (is_float or all(x.type.element_type.width == 8 for x in tensors))
    wide = (ir.F32Type.get() if is_float else mlir.integer(32)) if is_narrow else total
    if wide == total and tensors == list(op.inputs):
        return
    extension, maps = _EXTENSIONS[not is_float], queries.maps_of(op)

    def multiply_add(x: Scalar, y: Scalar, running: Scalar) -> Scalar:
        return running + x.cast(extension, wide) * y.cast(extension, wide)

    start = _extended(op.outputs[0], wide)
    sums = build.generic(tensors, start, [*(maps[x.number] for x in factors), maps[-1]], multiply_add)
    build.replace(op, [build.converted("arith.truncf" if is_float else "arith.trunci", sums, total)])


def _converted(factor: _Factor, other: _Factor, total: Type) -> Value:
    """The conversion, as an op of its own. Both kinds of 16-bit float hold a byte exactly."""
    if factor.conversion is None:
        return factor.tensor
    is_byte = factor.conversion != "arith.truncf" and factor.element.width <= 8 and str(total) == "f32"
    if is_byte and (str(other.element) in _HALVES or other.element.width <= 8):
        total = other.element if str(other.element) in _HALVES else ir.BF16Type.get()
    return build.converted(factor.conversion, factor.tensor, total)


def _before_extension(tensors: list[Value]) -> list[Value]:
    """If both were extended from narrower types as whole tensors, the same values in those types."""
    paths = list(map(_path_from_extension, tensors))
    if not all(paths):
        return tensors
    narrowed = []
    for path in paths:
        value = path[0].operands[0]
        for op in path:
            value = _repeated(op, value)
        narrowed.append(value)
    return narrowed


def _path_from_extension(value: Value) -> list[Operation]:
    """An op that extends a tensor, and those that only move its elements until they are `value`. Or else none."""
    path: list[Operation] = []
    while op := queries.producer(value, *_EXTENSIONS, *_MOVES, "tensor.pad", "linalg.generic"):
        path.append(op)
        if op.operation.name in _EXTENSIONS:
            return path[::-1]
        if op.operation.name == "tensor.pad" and repr(queries.constant_of(queries.yielded(op)[0])) not in ("0", "0.0"):
            break
        if op.operation.name == "linalg.generic":
            if not (queries.is_elementwise(op) and len(op.inputs) == 1 and queries.is_tensor(op.inputs[0])):
                break
            extension = queries.producer(element := queries.yielded(op)[0], *_EXTENSIONS)
            if not _is_input(op, extension.operands[0] if extension else element):
                break
            if extension:
                return path[::-1]
        value = op.operands[0]
    return []


def _repeated(op: Operation, source: Value) -> Value:
    """An op of such a path, on narrow elements and with no extension."""
    element = source.type.element_type
    if op.operation.name in _EXTENSIONS:
        return source
    if op.operation.name == "linalg.generic":
        return build.generic(
            [source], build.empty(build.shape_of(op.result), element), queries.maps_of(op), lambda x, _: x
        )
    zero = mlir.constant(0, element) if op.operation.name == "tensor.pad" else None
    copy = op.operation.clone()
    copy.operands[0] = source
    copy.results[0].set_type(ir.RankedTensorType.get(op.results[0].type.shape, element))
    if zero:
        operations = queries.body_of(copy).operations
        operations[len(operations) - 1].operands[0] = zero
    return copy.results[0]


def _extended(start: Value, wide: Type) -> Value:
    if start.type.element_type != wide and (number := queries.constant_of(start)) is not None:
        return build.filled(build.shape_of(start), number, wide)
    return build.converted(_EXTENSIONS[not isinstance(wide, ir.FloatType)], start, wide)
