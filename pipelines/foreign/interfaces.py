"""The two ways in which IREE's functions take memory, restated as tensor arguments and results.

An exported function imports buffer views. A dispatch loads from its bindings, and stores to them.
"""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import func, tensor

from ck_mlir import declarations, mlir
from ck_mlir.errors import CompileError
from ck_mlir.mlir import Operation, Type, Value
from ck_mlir.pipelines import queries
from ck_mlir.pipelines.iree import build
from ck_mlir.pipelines.iree.scalar import index
from ck_mlir.signature import packed_strides

# The first results of these ops are their first operands.
_HINTS = (
    "amdgpu.fat_raw_buffer_cast",
    "flow.tensor.tie_shape",
    "hal.tensor.barrier",
    "iree_tensor_ext.compute_barrier.end",
    "iree_tensor_ext.compute_barrier.start",
    "iree_tensor_ext.dispatch.workload.ordinal",
    "memref.assume_alignment",
    "util.assume.int",
    "util.optimization_barrier",
)
_LOADS = ("iree_tensor_ext.dispatch.tensor.load", "iree_codegen.load_from_buffer")
_STORES = ("iree_tensor_ext.dispatch.tensor.store", "iree_codegen.store_to_buffer")
_SOURCES = "Pass the dispatch as --iree-hal-dump-executable-sources-to writes it."


def on_tensors(function: Operation) -> Operation:
    """The function, or a new one beside it that has taken its ops."""
    for op in queries.named(function, *_HINTS):
        build.replace(op, list(op.operands)[: len(op.results)])
    for region in reversed(queries.named(function, "flow.dispatch.region")):
        for op in list(queries.body_of(region).operations)[:-1]:
            op.move_before(region)
        build.replace(region, queries.yielded(region))
    if queries.named(function, "hal.interface.binding.subspan"):
        return _from_dispatch(function)
    return _from_exported(function) if queries.named(function, "hal.tensor.import", "hal.tensor.export") else function


class _Successor:
    """A function that takes over the ops of another, and gets its arguments one by one."""

    def __init__(self, old: Operation) -> None:
        if len(old.regions[0].blocks) > 1:
            raise CompileError("the function has several blocks, and may have one. Use scf.for and scf.if.")
        self.function = func.FuncOp(mlir.symbol_of(old), ([], []), ip=ir.InsertionPoint(old))
        self.block = self.function.add_entry_block()
        for op in list(queries.body_of(old).operations):
            self.block.append(op)

    def argument(self, kind: Type, sizes: Sequence[Value] = ()) -> Value:
        """`sizes` are the values that have stood for its run-time sizes. From now on they are read from it."""
        argument = self.block.add_argument(kind, ir.Location.unknown())
        axes = [axis for axis, size in enumerate(getattr(kind, "shape", ())) if size < 0]
        for axis, size in zip(axes, sizes, strict=False):
            if not queries.producer(size, "tensor.dim", "arith.constant"):
                with ir.InsertionPoint.at_block_begin(self.block):
                    size.replace_all_uses_with(tensor.dim(argument, index(axis).value))
        return argument

    def returns(self, results: Sequence[Value]) -> None:
        """End it with these results, and erase the ops that they do not need."""
        self.block.operations[len(self.block.operations) - 1].erase()
        func.ReturnOp(results, ip=ir.InsertionPoint(self.block))
        build.erase_unused(self.block)
        declarations.update_type(self.function)


def _from_exported(old: Operation) -> Operation:
    new = _Successor(old)
    if queries.named(new.function, "hal.tensor.alias"):
        raise CompileError(
            "a hal.tensor.alias writes into an argument. Return the tensor, and pass out= to the kernel."
        )
    for op in queries.named(new.function, "hal.tensor.import", "hal.tensor.export"):
        seen = op.results[0] if op.operation.name.endswith("import") else op.operands[0]
        if op.attributes["target_encoding" if seen in op.results else "source_encoding"].value != seen.type:
            raise CompileError(
                f"a {op.operation.name} reads its buffer as another type than {seen.type}. Use one type."
            )
    for given in queries.body_of(old).arguments:
        imports = [
            op for op, operand in queries.users(given) if op.operation.name == "hal.tensor.import" and not operand
        ]
        if imports:
            argument = new.argument(imports[0].target.type, imports[0].target_dims)
            for op in (op for op in imports if op.target.type == argument.type):
                build.replace(op, [argument])
        elif not str(given.type).startswith("!hal."):
            given.replace_all_uses_with(new.argument(given.type))
    returned = queries.yielded(new.function)
    new.returns([op.source if (op := queries.producer(x, "hal.tensor.export")) else x for x in returned])
    for op, _ in (use for given in queries.body_of(old).arguments for use in queries.users(given)):
        raise CompileError(f"{op.operation.name} uses a buffer or a fence. Write the function on tensors.")
    return new.function


def _from_dispatch(old: Operation) -> Operation:
    """Its bindings become arguments in their order, then the constants that are no sizes. Offsets are dropped."""
    new = _Successor(old)
    spans = queries.named(new.function, "hal.interface.binding.subspan")
    spans.sort(key=lambda op: op.attributes["binding"].value)
    for op in (op for span in spans for op, _ in queries.users(span.result)):
        if op.operation.name not in (*_LOADS, *_STORES) or op.operation.parent != new.function.operation:
            raise CompileError(f"the dispatch is tiled or bufferized already: it has a {op.operation.name}. {_SOURCES}")
    contents: dict[Value, Value] = {}
    for span in spans:
        if any(op.operation.name in _LOADS or not _is_whole(op, span) for op, _ in queries.users(span.result)):
            contents[span.result] = new.argument(_tensor_type(span), span.dynamic_dims)
    written = set()
    for op in queries.named(new.function, *_LOADS, *_STORES):
        memory = op.operands[op.operation.name in _STORES]
        with ir.InsertionPoint(op):
            if op.operation.name in _LOADS:
                build.replace(op, [_part(op, memory, "tensor.extract_slice", op.results[0].type, contents[memory])])
            else:
                parts = op.operands[0], *filter(None, [contents.get(memory)])
                contents[memory] = _part(op, memory, "tensor.insert_slice", _tensor_type(memory.owner), *parts)
                written.add(memory)
                op.erase()
    results = [contents[span.result] for span in spans if span.result in written]
    for span in spans:
        span.erase()
    new.returns(results)
    constants = queries.named(new.function, "hal.interface.constant.load")
    for op in sorted(constants, key=lambda op: op.attributes["ordinal"].value):
        first, *others = (user for user, _ in queries.users(op.result))
        taken = first if first.operation.name == "arith.bitcast" and not others else op  # a float comes as its bits
        build.replace(taken, [new.argument(taken.result.type)])
    new.returns(results)
    return new.function


def _tensor_type(span: Operation) -> Type:
    memory = span.results[0].type
    if isinstance(memory, ir.MemRefType):
        strides, _ = memory.get_strides_and_offset()
        if memory.has_static_shape and any(x != y for x, y in zip(strides, packed_strides(memory.shape), strict=True)):
            raise CompileError(f"a binding of the dispatch is a strided {memory}. {_SOURCES}")
        return ir.RankedTensorType.get(memory.shape, memory.element_type)
    return ir.Type.parse(str(memory).partition(":")[2][:-1])  # from !iree_tensor_ext.dispatch.tensor<readonly:...>


def _is_whole(access: Operation, span: Operation) -> bool:
    if "static_sizes" not in access.attributes:
        return True
    moved = access.operands[0] if access.operation.name in _STORES else access.results[0]
    is_at_start = not any(access.static_offsets) and all(x == 1 for x in access.static_strides)
    return is_at_start and moved.type == _tensor_type(span) and list(access.sizes) == list(span.opview.dynamic_dims)


def _part(access: Operation, memory: Value, name: str, result: Type, *tensors: Value) -> Value:
    """The slice op of that name with the window of a load or a store, or the first tensor if the window is all."""
    if _is_whole(access, memory.owner):
        return tensors[0]
    window = [list(x) for x in (access.offsets, access.sizes, access.strides)]
    attributes = {x: access.attributes[x] for x in ("static_offsets", "static_sizes", "static_strides")}
    segments = ir.DenseI32ArrayAttr.get([*[1] * len(tensors), *map(len, window)])
    operands = [*tensors, *(x for values in window for x in values)]
    return mlir.create(name, result, *operands, operandSegmentSizes=segments, **attributes)
