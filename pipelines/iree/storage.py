"""The first stage: a function of logical tensors becomes an entry that works in the caller's buffers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from iree.compiler import ir
from iree.compiler.dialects import hal, linalg, util

from ck_mlir import mlir
from ck_mlir.dtypes import DType
from ck_mlir.mlir import Operation, Value
from ck_mlir.pipelines import host
from ck_mlir.pipelines.iree import build
from ck_mlir.pipelines.iree.build import Scalar, Size
from ck_mlir.signature import Extent, Role, Signature, TensorType

_VIEWS = ("tensor.cast", "tensor.collapse_shape", "tensor.expand_shape", "tensor.extract_slice", "tensor.reshape")


class Storage:
    """A tensor in a buffer. A packed one is a transpose of the buffer; others are gathered and scattered."""

    def __init__(self, buffer: Value, layout: TensorType, symbols: Mapping[str, Scalar]) -> None:
        def size(extent: Extent) -> Size:
            return symbols[extent] if isinstance(extent, str) else extent

        self.buffer, self.element, self.is_empty = buffer, mlir.element(layout.dtype), 0 in layout.shape
        self.shape, self.strides = list(map(size, layout.shape)), list(map(size, layout.strides))
        self.offset = size(layout.offset)
        self.order = packed_order(layout)

    def load(self) -> Value:
        if self.is_empty:
            return build.empty(self.shape, self.element)
        if self.order is None:
            return self.gather()
        stored = self._import([self.shape[axis] for axis in self.order])
        return build.transpose(stored, build.inverse(self.order))

    def gather(self) -> Value:
        flat = self._import([self._span()])
        return build.tabulate(self.shape, self.element, lambda at: build.extract(flat, [self._address(at)]))

    def place(self, value: Value) -> None:
        """Have the kernel that computes `value` write it into the buffer, which must be packed."""
        assert self.order is not None
        shape = build.dynamic([self.shape[axis] for axis in self.order])
        _keep(hal.TensorAliasOp(_stored_as(value, self.order), shape, self.buffer).result, shape)

    def scatter(self, value: Value) -> None:
        """Copy `value` into the buffer, and touch nothing between its elements."""
        span = [self._span()]
        flat = self._import(span, consume=True)
        if not self.shape:  # map_store needs an axis
            value = build.tabulate([1], self.element, lambda _: build.extract(value, []))
        op = ir.Operation.create("iree_linalg_ext.map_store", [flat.type], [value, flat], regions=1)
        block = op.regions[0].blocks.append(*[mlir.index_type()] * value.type.rank)
        with ir.InsertionPoint(block):
            address = self._address(list(map(Scalar, block.arguments))[: len(self.shape)])
            mlir.effect("iree_linalg_ext.yield", build.index(address).value, mlir.constant(-1, mlir.integer(1)))
        _keep(op.result, build.dynamic(span))

    def _address(self, position: Sequence[Size]) -> Size:
        return sum((x * stride for x, stride in zip(position, self.strides, strict=True)), start=self.offset)

    def _span(self) -> Size:
        """An empty tensor counts as one element, which masked reads fall on and every buffer has."""
        span = self._address([size - 1 for size in self.shape]) + 1
        for size in self.shape:
            if isinstance(size, Scalar):
                span = (size > 0).select(build.index(span), 1)
        return span

    def _import(self, shape: Sequence[Size], consume: bool = False) -> Value:
        stored = mlir.tensor([size if isinstance(size, int) else "?" for size in shape], self.element)
        return hal.TensorImportOp(stored, self.buffer, stored, build.dynamic(shape), consume=consume).result


def packed_order(layout: TensorType) -> list[int] | None:
    """The axes from slowest to fastest, if the tensor has a constant shape and fills its buffer."""
    if not layout.is_static or layout.offset:
        return None
    shape, strides = layout.shape_at({}), layout.strides_at({})
    real = [axis for axis, size in enumerate(shape) if size != 1]
    by_stride, expected = sorted(real, key=lambda axis: strides[axis]), 1
    for axis in by_stride:
        if strides[axis] != expected:
            return None
        expected *= shape[axis]
    return [by_stride.pop() if axis in real else axis for axis in range(len(shape))]


def bind(module: ir.Module, signature: Signature, name: str) -> None:
    """Replace the module's function by an entry of that name."""
    build.run_passes(module, "linalg-generalize-named-ops")
    function = mlir.only_function(module)
    _restore_fills(function)
    _gather_slices(function)
    counts = len(signature.tensors), len(signature.scalars) + len(signature.symbols)
    with ir.InsertionPoint(function), host.entry_function(name, *counts) as (buffers, numbers):
        words = dict(zip((p.name for p in signature.scalars), map(Scalar, numbers), strict=False))
        symbols = {
            symbol: Scalar(number).cast("arith.index_cast", mlir.index_type())
            for symbol, number in zip(signature.symbols, numbers[len(words) :], strict=True)
        }
        storage = {p.name: Storage(x, p.tensor, symbols) for p, x in zip(signature.tensors, buffers, strict=True)}

        reads_output = False
        for parameter, argument in zip(signature, build.body_of(function).arguments, strict=False):
            if isinstance(parameter.type, DType):
                argument.replace_all_uses_with(_from_bits(words[parameter.name], parameter.type))
            elif parameter.role is Role.INPUT:
                _bind_input(argument, storage[parameter.name])
            else:
                reads_output |= _bind_output(argument, storage[parameter.name])
        results = _move_body(function)
        outputs = [(storage[p.name], result) for p, result in zip(signature.outputs, results, strict=True)]
        _write([output for output in outputs if not output[0].is_empty], reads_output)
    function.erase()
    for op in build.nested(module.operation):
        _fold_transposes(op)
    build.run_passes(module, "cse")


def _from_bits(word: Scalar, dtype: DType) -> Value:
    bits = word.cast("arith.trunci", mlir.integer(8 * dtype.size)) if dtype.size < 8 else word
    return (bits.cast("arith.bitcast", mlir.element(dtype)) if dtype.is_float else bits).value


def _bind_input(argument: Value, storage: Storage) -> None:
    """IREE updates tensors in place even if they are the caller's, so an op that might is given a copy."""
    for op, operand in build.users(argument):
        if not storage.is_empty and _may_update(op, operand):
            op.operands[operand] = storage.gather()
    argument.replace_all_uses_with(storage.load())


def _may_update(op: Operation, operand: int) -> bool:
    if op.operation.name in _VIEWS or _is_copy(op):
        return any(_may_update(*use) for use in build.users(op.result))
    if op.operation.name == "linalg.generic":
        return operand >= len(op.inputs)
    return any(result.type == op.operands[operand].type for result in op.results)


def _is_copy(op: Operation) -> bool:
    """Whether `op` repeats its one input, perhaps broadcast or transposed."""
    return build.is_elementwise(op) and len(op.inputs) == 1 and build.yielded(op) == [build.body_of(op).arguments[0]]


def _bind_output(argument: Value, storage: Storage) -> bool:
    """Give the argument's users a blank tensor, or the old contents if they read them. Say if any does."""
    blank = build.empty(storage.shape, storage.element)
    for op, operand in build.users(argument):
        if storage.is_empty or op.operation.name == "tensor.dim" or build.overwrites(op, operand):
            op.operands[operand] = blank
    if build.is_unused(argument):
        return False
    argument.replace_all_uses_with(storage.gather())
    return True


def _move_body(function: Operation) -> list[Value]:
    """Move the function's ops to the insertion point, and return its results."""
    results = build.yielded(function)
    for op in list(build.body_of(function).operations)[:-1]:
        ir.InsertionPoint.current.insert(op.detach_from_parent())
    return results


def _write(outputs: Sequence[tuple[Storage, Value]], reads_output: bool) -> None:
    if len(outputs) == 1 and outputs[0][0].order is not None and not reads_output:
        outputs[0][0].place(outputs[0][1])
    elif len(outputs) == 1 and not reads_output:
        outputs[0][0].scatter(outputs[0][1])
    else:
        # An output may share its memory with an input, so every result is complete before any is written.
        complete = [util.OptimizationBarrierOp([result.type], [result]).result for _, result in outputs]
        for (storage, _), result in zip(outputs, complete, strict=True):
            storage.scatter(_with_shape(result, storage.shape))


def _with_shape(value: Value, shape: Sequence[Size]) -> Value:
    sizes = build.dynamic(shape)
    return mlir.create("flow.tensor.tie_shape", value.type, value, *sizes) if sizes else value


def _keep(value: Value, sizes: Sequence[Value]) -> None:
    """Make the entry wait for `value`, which it does not return."""
    exported = hal.TensorExportOp(ir.Type.parse("!hal.buffer"), value, value.type, sizes).result
    util.OptimizationBarrierOp([exported.type], [exported])


def _stored_as(value: Value, order: Sequence[int]) -> Value:
    """`value` with its axes in `order`. An element-wise producer writes them that way itself."""
    op = build.producer(value, "linalg.generic")
    if list(order) == sorted(order) or op is None or not build.overwrites(op, len(op.inputs)):
        return build.transpose(value, order)
    shape, written = build.shape_of(value), build.maps_of(op)[-1]
    blank = build.empty([shape[axis] for axis in order], value.type.element_type)
    permuted = op.clone().opview
    build.set_operand(permuted, len(op.inputs), blank, written.get_submap(list(order)))
    permuted.result.set_type(blank.type)
    return permuted.result


def _fold_transposes(op: Operation) -> None:
    """Let a generic read the source of a transposed input, through a permuted indexing map."""
    if op.operation.name != "linalg.generic":
        return
    for number, value in enumerate(op.inputs):
        copy = build.producer(value, "linalg.generic")
        if copy is None or not _is_copy(copy):
            continue
        read, written = build.maps_of(copy)
        if read.is_permutation:
            axes = [build.loops_of(written).index(loop) for loop in build.loops_of(read)]
            build.set_operand(op, number, copy.inputs[0], build.maps_of(op)[number].get_submap(axes))


def _gather_slices(function: Operation) -> None:
    """IREE inserts into a tensor in place even while a slice of the old one is yet to be read, so those are copied."""
    operations = list(build.body_of(function).operations)
    if any(op.operation.name == "tensor.insert_slice" for op in operations):
        for op in (op for op in operations if op.operation.name == "tensor.extract_slice"):
            with ir.InsertionPoint(op):
                op.result.replace_all_uses_with(_gathered_slice(op))
            op.erase()


def _gathered_slice(op: Operation) -> Value:
    def mixed(name: str) -> list[Size]:
        values, unknown = iter(getattr(op, name)), ir.ShapedType.get_dynamic_size()
        return [Scalar(next(values)) if x == unknown else x for x in op.attributes[f"static_{name}"]]

    offsets, sizes, strides = map(mixed, ("offsets", "sizes", "strides"))
    kept = mlir.kept_axes(op, op.result.type)

    def element(position: list[Scalar]) -> Scalar:
        at = dict(zip(kept, position, strict=True))
        return build.extract(op.source, [at[i] * strides[i] + x if i in at else x for i, x in enumerate(offsets)])

    return build.tabulate([sizes[axis] for axis in kept], op.result.type.element_type, element)


def _restore_fills(function: Operation) -> None:
    """Generalizing made generics of the fills too, and IREE fuses only the named op into a reduction."""
    for op in list(build.body_of(function).operations):
        if _is_copy(op) and not isinstance(op.inputs[0].type, ir.ShapedType):
            with ir.InsertionPoint(op):
                op.result.replace_all_uses_with(linalg.fill(op.inputs[0], outs=list(op.outputs)))
            op.erase()
