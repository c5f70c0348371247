"""Sums in the types that matrix instructions have: narrow factors, and a total of 32 bits that is rounded once."""

from __future__ import annotations

from typing import NamedTuple

from iree.compiler import ir

from ck_mlir import mlir
from ck_mlir.mlir import Operation, Type, Value
from ck_mlir.pipelines.iree import build
from ck_mlir.pipelines.iree.scalar import Scalar

_PRODUCTS = {"arith.addf": "arith.mulf", "arith.addi": "arith.muli"}
_FLOAT_COMBINERS = ("arith.addf", "arith.maximumf", "arith.minimumf", "arith.maxnumf", "arith.minnumf")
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
    for op in list(build.on_host(function)):
        if not (combiner := _combiner(op)):
            continue
        total = op.result.type.element_type
        is_rounded = isinstance(total, ir.FloatType) and total.width < 32
        with ir.InsertionPoint(op):
            if factors := _factors(op, combiner):
                _restate_product(op, factors)
            elif is_rounded and combiner.operation.name in _FLOAT_COMBINERS:
                _widen_total(op)
            else:
                continue
        if is_rounded:
            notes.append(f"It takes its {total} reductions in f32, and rounds each once.")
    return notes


def _combiner(op: Operation) -> Operation | None:
    """If it is a reduction with one result, the op that combines the running value with a term."""
    if op.operation.name != "linalg.generic" or len(op.results) != 1 or len(op.outputs) != 1:
        return None
    if not isinstance(op.result.type.element_type, ir.FloatType | ir.IntegerType):
        return None
    written, (result,) = build.maps_of(op)[-1], build.yielded(op)
    users = build.users(build.body_of(op).arguments[len(op.inputs)])
    if not written.is_projected_permutation or written.is_permutation or len(users) != 1:
        return None
    combiner = users[0][0]
    is_plain = len(combiner.operands) == 2 and list(combiner.results) == [result] and len(build.users(result)) == 1
    return combiner if is_plain else None


def _term(op: Operation, combiner: Operation) -> Value:
    return combiner.operands[combiner.operands[0] == build.body_of(op).arguments[len(op.inputs)]]


def _factors(op: Operation, combiner: Operation) -> list[_Factor] | None:
    """The two tensors whose elements it multiplies and sums, if that is all that it does."""
    product = build.producer(_term(op, combiner), _PRODUCTS.get(combiner.operation.name, ""))
    factors = [x for value in (product.operands if product else ()) if (x := _factor(op, value))]
    tensors = [number for number, x in enumerate(op.inputs) if build.is_tensor(x)]
    factors.sort(key=lambda x: x.number)
    return factors if len(factors) == 2 and [x.number for x in factors] == tensors else None


def _factor(op: Operation, value: Value) -> _Factor | None:
    # The quantized ops subtract a zero point, which is often 0.
    if (shift := build.producer(value, "arith.subi")) and build.constant_of(_outside(op, shift.rhs)) == 0:
        value = shift.lhs
    step = build.producer(value, *_EXTENSIONS, *_CONVERSIONS)
    value = step.operands[0] if step else value
    if not _is_input(op, value) or (step and not mlir.rounds_to_nearest(step)):
        return None
    conversion = step.operation.name if step and step.operation.name in _CONVERSIONS else None
    return _Factor(value.arg_number, op.operands[value.arg_number], conversion)


def _is_input(generic: Operation, value: Value) -> bool:
    is_own = isinstance(value, ir.BlockArgument) and value.owner == build.body_of(generic)
    return is_own and value.arg_number < len(generic.inputs)


def _outside(generic: Operation, value: Value) -> Value:
    """The operand that a value of the body extends or stands for, or else the value."""
    inner = step.operands[0] if (step := build.producer(value, "arith.extsi")) else value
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
    extension, maps = _EXTENSIONS[not is_float], build.maps_of(op)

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
    while op := build.producer(value, *_EXTENSIONS, *_MOVES, "tensor.pad", "linalg.generic"):
        path.append(op)
        if op.operation.name in _EXTENSIONS:
            return path[::-1]
        if op.operation.name == "tensor.pad" and repr(build.constant_of(build.yielded(op)[0])) not in ("0", "0.0"):
            break
        if op.operation.name == "linalg.generic":
            if not (build.is_elementwise(op) and len(op.inputs) == 1 and build.is_tensor(op.inputs[0])):
                break
            extension = build.producer(element := build.yielded(op)[0], *_EXTENSIONS)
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
            [source], build.empty(build.shape_of(op.result), element), build.maps_of(op), lambda x, _: x
        )
    zero = mlir.constant(0, element) if op.operation.name == "tensor.pad" else None
    copy = op.operation.clone()
    copy.operands[0] = source
    copy.results[0].set_type(ir.RankedTensorType.get(op.results[0].type.shape, element))
    if zero:
        operations = build.body_of(copy).operations
        operations[len(operations) - 1].operands[0] = zero
    return copy.results[0]


def _extended(start: Value, wide: Type) -> Value:
    if start.type.element_type != wide and (number := build.constant_of(start)) is not None:
        return build.filled(build.shape_of(start), number, wide)
    return build.converted(_EXTENSIONS[not isinstance(wide, ir.FloatType)], start, wide)


def _widen_total(op: Operation) -> None:
    total, wide = op.result.type.element_type, ir.F32Type.get()
    start = _extended(op.outputs[0], wide)
    copy = op.operation.clone()
    copy.operands[len(op.inputs)] = start
    copy.results[0].set_type(start.type)
    running = build.body_of(copy).arguments[len(op.inputs)]
    ((combiner, place),) = build.users(running)
    with ir.InsertionPoint(combiner):
        combiner.operands[1 - place] = mlir.create("arith.extf", wide, combiner.operands[1 - place])
    running.set_type(wide)
    combiner.result.set_type(wide)
    build.replace(op, [build.converted("arith.truncf", copy.results[0], total)])
