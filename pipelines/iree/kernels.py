"""Kernels that IREE compiles as they are written. Each is built among its caller's values, and then cut loose."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import flow, func, stream, util

from ck_mlir import mlir
from ck_mlir.errors import CompileError
from ck_mlir.mlir import Operation, Type, Value
from ck_mlir.pipelines import queries
from ck_mlir.pipelines.iree import build
from ck_mlir.pipelines.iree.grids import GPU_THREADS
from ck_mlir.pipelines.iree.scalar import Scalar, Size, index
from ck_mlir.targets import Target

_CPU_BUFFERS, _GPU_BUFFERS, _MOST_WORDS = 32, 16, 64  # the arguments that IREE's runtime can give a kernel


class Launcher:
    """Adds kernels to the module of a function, and their launches at the insertion point."""

    def __init__(self, caller: Operation, target: Target) -> None:
        self._caller, self._target, self._count = caller, target, 0
        self._name = f"{caller.attributes['sym_name'].value}_loops"

    def launch(self, workgroups: Size, destinations: Sequence[Value], body: Callable[[], None]) -> list[Value]:
        """The destinations after `body` has stored to them. One that is not a `tensor.empty` is updated in place."""
        name = f"{self._name}_{self._count}"
        # IREE spends much time on each executable, but for NVIDIA it crashes on one with an unused kernel.
        if not self._count or self._target.family == "hopper":
            self._begin_executable(name)
        self._count += 1
        kernel = self._declare(name)
        with ir.InsertionPoint(kernel.entry_block):
            body()
            func.ReturnOp([])
        operands = _isolate(kernel, destinations)
        _check_arguments(operands, _CPU_BUFFERS if self._target.family == "cpu" else _GPU_BUFFERS)

        def sizes(values: Sequence[Value]) -> list[Value]:
            return [size for x in filter(queries.is_tensor, values) for size in build.dynamic(build.shape_of(x))]

        tied = [operands.index(x) if x in operands else -1 for x in destinations]
        dispatch = flow.DispatchOp(
            [x.type for x in destinations],
            [index(workgroups).value],
            ir.ArrayAttr.get([ir.SymbolRefAttr.get([self._executable, name])]),
            list(map(_hidden, operands)),
            sizes(operands),
            sizes(destinations),
            tied_operands=ir.ArrayAttr.get([ir.IntegerAttr.get(mlir.index_type(), x) for x in tied]),
        )
        return list(dispatch.operation.results)

    def _begin_executable(self, name: str) -> None:
        with ir.InsertionPoint(self._caller):
            body = stream.ExecutableOp(name, sym_visibility="private").body.blocks.append()
        with ir.InsertionPoint(body):
            self._functions = ir.Operation.create("builtin.module", regions=1).regions[0].blocks.append()
            mlir.effect("stream.executable.end")
        self._executable = name

    def _declare(self, name: str) -> Operation:
        """An empty kernel. Its workload is its number of workgroups."""
        with ir.InsertionPoint(self._functions.owner):
            count = stream.ExecutableExportOp(name, name).regions[0].blocks.append(mlir.index_type())
        with ir.InsertionPoint(count):
            mlir.effect("stream.return", count.arguments[0], *[index(1).value] * 2)
        with ir.InsertionPoint(self._functions):
            kernel = func.FuncOp(name, ([], []))
        threads = f"workgroup_size = [{GPU_THREADS}, 1, 1] subgroup_size = {self._target.wave_size}"
        kernel.attributes["translation_info"] = mlir.attribute(
            "#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline "
            f"{'' if self._target.family == 'cpu' else threads}>"
        )
        kernel.add_entry_block()
        return kernel


def _hidden(operand: Value) -> Value:
    """IREE would tell the kernel what divides an integer, and is wrong if that wraps or has a negative term."""
    is_integer = isinstance(operand.type, ir.IntegerType | ir.IndexType)
    return util.OptimizationBarrierOp([operand.type], [operand]).result if is_integer else operand


def store(element: Scalar, destination: Value, position: Sequence[Size]) -> None:
    element = _resized(element, build.in_memory(element.type))
    mlir.effect("memref.store", element.value, destination, *(index(x).value for x in position))


def _isolate(kernel: Operation, destinations: Sequence[Value]) -> list[Value]:
    """Turn what the kernel uses of its caller into arguments, and return the operands to pass for them."""
    block, operations = kernel.entry_block, list(queries.nested(kernel))
    own = {result for op in operations for result in op.results}
    own |= {x for op in operations for region in op.regions for inner in region.blocks for x in inner.arguments}
    used = list(dict.fromkeys(x for op in operations for x in op.operands if x not in own))
    fresh = [x for x in destinations if queries.producer(x, "tensor.empty")]
    tensors = [x for x in used if queries.is_tensor(x) and x not in fresh]
    sizes = {x: build.dynamic(build.shape_of(x)) for x in (*tensors, *fresh)}
    numbers = [*(x for x in used if not queries.is_tensor(x)), *(size for x in sizes.values() for size in x)]
    constants = {x: op for x in numbers if (op := queries.producer(x, "arith.constant"))}
    operands = [*tensors, *dict.fromkeys(x for x in numbers if x not in constants)]

    def argument(value: Value) -> Value:
        value_type: Type = ir.Type.parse("!stream.binding") if queries.is_tensor(value) else value.type
        return block.add_argument(value_type, ir.Location.unknown())

    inside = {x: argument(x) for x in (*operands, *fresh)}
    kernel.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get([x.type for x in block.arguments], []))
    with ir.InsertionPoint.at_block_begin(block):
        inside |= {x: op.clone().result for x, op in constants.items()}
        for x, extents in sizes.items():
            inside[x] = stream.binding_subspan(_memref(x.type), inside[x], index(0).value, [inside[n] for n in extents])
    for op in operations:
        for number, operand in enumerate(op.operands):
            op.operands[number] = inside.get(operand, operand)
        if name := {"tensor.extract": "memref.load", "tensor.dim": "memref.dim"}.get(op.operation.name):
            with ir.InsertionPoint(op):
                loaded = Scalar(
                    mlir.create(
                        name, op.result.type if name == "memref.dim" else build.in_memory(op.result.type), *op.operands
                    )
                )
                build.replace(op, [_resized(loaded, op.result.type).value])
    return operands


def _resized(x: Scalar, result: Type) -> Scalar:
    if x.type == result or mlir.index_type() in (x.type, result):
        return x.cast("arith.index_cast", result)
    return x.cast("arith.extui" if result.width > x.type.width else "arith.trunci", result)


def _check_arguments(operands: Sequence[Value], most_buffers: int) -> None:
    buffers = sum(queries.producer(x, "hal.tensor.import") is not None for x in operands)
    words = sum(1 + (getattr(x.type, "width", 64) == 64) for x in operands if not queries.is_tensor(x))
    if buffers > most_buffers or words > _MOST_WORDS:
        raise CompileError(
            f"one op reads {buffers} tensors and {words} words of scalars, sizes and strides; IREE's runtime "
            f"gives a kernel {most_buffers} and {_MOST_WORDS}. Split the op."
        )


def _memref(tensor: Type) -> Type:
    """Temporaries share a binding. Without an offset in the type, IREE reads each from the binding's start."""
    unknown = ir.ShapedType.get_dynamic_stride_or_offset()
    faster = (tensor.shape[axis + 1 :] for axis in range(tensor.rank))
    strides = [unknown if min(sizes, default=0) < 0 else math.prod(sizes) or 1 for sizes in faster]
    return ir.MemRefType.get(
        tensor.shape, build.in_memory(tensor.element_type), ir.StridedLayoutAttr.get(unknown, strides)
    )
