"""A function of logical tensors becomes an entry that works in the caller's buffers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from iree.compiler import ir
from iree.compiler.dialects import hal, util

from ck_mlir import mlir
from ck_mlir.dtypes import DType
from ck_mlir.mlir import Operation, Value
from ck_mlir.pipelines import host, queries
from ck_mlir.pipelines.iree import build
from ck_mlir.pipelines.iree.scalar import Scalar, Size, index
from ck_mlir.pipelines.program import Kind, arguments_of
from ck_mlir.signature import Extent, Role, Signature, TensorType

_READERS = ("linalg.generic", "tensor.extract", "tensor.dim", "func.return", "util.return")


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
            mlir.effect("iree_linalg_ext.yield", index(address).value, mlir.constant(-1, mlir.integer(1)))
        _keep(op.result, build.dynamic(span))

    def _address(self, position: Sequence[Size]) -> Size:
        return sum((x * stride for x, stride in zip(position, self.strides, strict=True)), start=self.offset)

    def _span(self) -> Size:
        """An empty tensor counts as one element, which masked reads fall on and every buffer has."""
        span = self._address([size - 1 for size in self.shape]) + 1
        for size in self.shape:
            if isinstance(size, Scalar):
                span = (size > 0).select(index(span), 1)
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
    function = mlir.only_function(module)
    arguments = arguments_of(signature)
    pointers = sum(x.is_pointer for x in arguments)
    with (
        ir.InsertionPoint(function),
        host.entry_function(name, pointers, len(arguments) - pointers) as (buffers, numbers),
    ):
        given = dict(zip(((x.kind, x.name) for x in arguments), (*buffers, *numbers), strict=True))
        symbols = {
            x: Scalar(given[Kind.SIZE, x]).cast("arith.index_cast", mlir.index_type()) for x in signature.symbols
        }
        storage = {p.name: Storage(given[Kind.TENSOR, p.name], p.tensor, symbols) for p in signature.tensors}

        reads_output = False
        for parameter, argument in zip(signature, queries.body_of(function).arguments, strict=False):
            if isinstance(parameter.type, DType):
                argument.replace_all_uses_with(_from_bits(Scalar(given[Kind.SCALAR, parameter.name]), parameter.type))
            elif parameter.role is Role.INPUT:
                _bind_input(argument, storage[parameter.name])
            else:
                reads_output |= _bind_output(argument, storage[parameter.name])
        results = _move_body(function)
        outputs = [(storage[p.name], result) for p, result in zip(signature.outputs, results, strict=True)]
        may_clash = reads_output or (len(outputs) > 1 and _may_share_memory(signature))
        _write([output for output in outputs if not output[0].is_empty], may_clash)
    function.erase()
    for op in queries.on_host(mlir.only_function(module)):
        _fold_transposes(op)
    mlir.run_passes(module, "cse")


def _from_bits(word: Scalar, dtype: DType) -> Value:
    bits = word.cast("arith.trunci", mlir.integer(8 * dtype.size)) if dtype.size < 8 else word
    return (bits.cast("arith.bitcast", mlir.element(dtype)) if dtype.is_float else bits).value


def _bind_input(argument: Value, storage: Storage) -> None:
    """IREE updates tensors in place even if they are the caller's, so an op that it lowers is given a copy."""
    for op, operand in queries.users(argument):
        if not storage.is_empty and op.operation.name not in _READERS:
            op.operands[operand] = storage.gather()
    argument.replace_all_uses_with(storage.load())


def _is_copy(op: Operation) -> bool:
    """Whether `op` repeats its one input, perhaps broadcast or transposed."""
    return (
        queries.is_elementwise(op) and len(op.inputs) == 1 and queries.yielded(op) == [queries.body_of(op).arguments[0]]
    )


def _bind_output(argument: Value, storage: Storage) -> bool:
    """Give the argument's users a blank tensor, or the old contents if they read them. Say if any does."""
    blank = build.empty(storage.shape, storage.element)
    for op, operand in queries.users(argument):
        if storage.is_empty or op.operation.name == "tensor.dim" or queries.overwrites(op, operand):
            op.operands[operand] = blank
    if queries.is_unused(argument):
        return False
    argument.replace_all_uses_with(storage.gather())
    return True


def _move_body(function: Operation) -> list[Value]:
    """Move the function's ops to the insertion point, and return its results."""
    results = queries.yielded(function)
    for op in list(queries.body_of(function).operations)[:-1]:
        ir.InsertionPoint.current.insert(op.detach_from_parent())
    return results


def _may_share_memory(signature: Signature) -> bool:
    """An output may be the very memory of an input, if they are alike."""
    inputs = {(p.dtype, p.tensor.shape) for p in signature.tensors if p.role is Role.INPUT}
    return any((p.dtype, p.tensor.shape) in inputs for p in signature.outputs)


def _write(outputs: Sequence[tuple[Storage, Value]], may_clash: bool) -> None:
    """If writing may clash with reading, every result is complete before any is written."""
    if may_clash:
        complete = [build.barrier(result) for _, result in outputs]
        for (storage, _), result in zip(outputs, complete, strict=True):
            storage.scatter(result)
    elif len(outputs) == 1 and outputs[0][0].order is not None:
        outputs[0][0].place(outputs[0][1])
    else:
        for storage, result in outputs:
            storage.scatter(result)


def _keep(value: Value, sizes: Sequence[Value]) -> None:
    """Make the entry wait for `value`, which it does not return."""
    exported = hal.TensorExportOp(ir.Type.parse("!hal.buffer"), value, value.type, sizes).result
    util.OptimizationBarrierOp([exported.type], [exported])


def _stored_as(value: Value, order: Sequence[int]) -> Value:
    """`value` with its axes in `order`. An element-wise producer writes them that way itself."""
    op = queries.producer(value, "linalg.generic")
    if list(order) == sorted(order) or op is None or not queries.overwrites(op, len(op.inputs)):
        return build.transpose(value, order)
    shape, written = build.shape_of(value), queries.maps_of(op)[-1]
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
        copy = queries.producer(value, "linalg.generic")
        if copy is None or not _is_copy(copy) or not queries.is_tensor(copy.inputs[0]):
            continue
        read, written = queries.maps_of(copy)
        if read.is_permutation:
            axes = [queries.loops_of(written).index(loop) for loop in queries.loops_of(read)]
            build.set_operand(op, number, copy.inputs[0], queries.maps_of(op)[number].get_submap(axes))
