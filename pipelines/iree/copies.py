"""Gathers and scatters, as kernels of plain loops.

These are kept from IREE, which drops a scatter whose mapping is the identity, fails to distribute small
ones, launches empty grids, and writes a constant or a copy with commands that a borrowed buffer refuses.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from iree.compiler import ir
from iree.compiler.dialects import flow, func, gpu, hal, scf, stream

from ck_mlir import mlir
from ck_mlir.mlir import Operation, Type, Value
from ck_mlir.pipelines.iree import build, elements
from ck_mlir.pipelines.iree.build import Scalar, Size
from ck_mlir.targets import Target

_GPU_THREADS = 256
_CPU_ELEMENTS = 16384  # per task, about

# Given a position in the source: its element, its position in the destination, and whether it has one.
Transfer = Callable[[list[Scalar]], tuple[Scalar, Sequence[Scalar], Scalar | None]]


def outline(module: ir.Module, target: Target) -> None:
    """Consumers go first, so that each kernel absorbs the element-wise ops that feed it."""
    build.run_passes(module, "resolve-ranked-shaped-type-result-dims")  # or tensor.dim keeps them alive
    function = mlir.only_function(module)
    for number, op in reversed(list(enumerate(build.body_of(function).operations))):
        name = op.operation.name
        if name.startswith(("linalg.", "tensor.")) and all(map(build.is_unused, op.results)):
            op.erase()
            continue
        kernel = _Kernel(function, f"{function.attributes['sym_name'].value}_copy_{number}", target)
        with ir.InsertionPoint(op):
            if name == "iree_linalg_ext.map_store":
                op.result.replace_all_uses_with(kernel.scatter(op))
                op.erase()
            elif name == "hal.tensor.alias" and not build.producer(op.source, "flow.dispatch.region"):
                op.result.replace_all_uses_with(kernel.place(op))
                op.erase()
            elif name == "linalg.generic" and elements.is_gathered(op.results[0]):
                op.result.replace_all_uses_with(kernel.gather(op.result))
                op.erase()
    build.run_passes(module, "cse")


class _Kernel:
    def __init__(self, caller: Operation, name: str, target: Target) -> None:
        self.caller, self.name, self.target = caller, name, target

    def gather(self, value: Value) -> Value:
        shape = build.shape_of(value)
        blank = build.empty(shape, value.type.element_type)
        return self._launch(shape, blank, lambda at: (elements.read(value, at), at, None), in_place=False)

    def place(self, alias: Operation) -> Value:
        value, sizes = alias.source, list(alias.source_dims)
        stored = hal.TensorImportOp(value.type, alias.storage, value.type, sizes, consume=True).result
        return self._launch(build.shape_of(value), stored, lambda at: (elements.read(value, at), at, None), True)

    def scatter(self, op: Operation) -> Value:
        source, destination = op.operands

        def transfer(at: list[Scalar]) -> tuple[Scalar, Sequence[Scalar], Scalar]:
            arguments = dict(zip(build.body_of(op).arguments, (x.value for x in at), strict=True))
            *position, inside = elements.inline(op, arguments)
            return elements.read(source, at), position, inside

        return self._launch(build.shape_of(source), destination, transfer, in_place=True)

    def _launch(self, shape: Sequence[Size], destination: Value, transfer: Transfer, in_place: bool) -> Value:
        grid = _CpuGrid(shape) if self.target.family == "cpu" else _GpuGrid(shape)
        kernel = self._declare()
        with ir.InsertionPoint(kernel.entry_block):
            with grid.positions() as position:
                element, where, inside = transfer(position)
                with _only_if(inside):
                    mlir.effect("memref.store", element.value, destination, *(x.value for x in where))
            func.ReturnOp([])
        operands = _isolate(kernel, destination, in_place)

        def sizes(values: Sequence[Value]) -> list[Value]:
            return [size for x in values if _is_tensor(x) for size in build.dynamic(build.shape_of(x))]

        tied = operands.index(destination) if in_place else -1
        return flow.DispatchOp(
            [destination.type],
            [build.index(grid.workgroups).value],
            ir.ArrayAttr.get([ir.SymbolRefAttr.get([self.name, self.name])]),
            operands,
            sizes(operands),
            sizes([destination]),
            tied_operands=ir.ArrayAttr.get([ir.IntegerAttr.get(mlir.index_type(), tied)]),
        ).result

    def _declare(self) -> Operation:
        """An executable with an empty function. Its workload is its number of workgroups."""
        with ir.InsertionPoint(self.caller):
            body = stream.ExecutableOp(self.name, sym_visibility="private").body.blocks.append()
        with ir.InsertionPoint(body):
            export = stream.ExecutableExportOp(self.name, self.name)
            count = export.regions[0].blocks.append(mlir.index_type())
            with ir.InsertionPoint(count):
                mlir.effect("stream.return", count.arguments[0], *[build.index(1).value] * 2)
            inner = ir.Operation.create("builtin.module", regions=1).regions[0].blocks.append()
            mlir.effect("stream.executable.end")
        with ir.InsertionPoint(inner):
            kernel = func.FuncOp(self.name, ([], []))
        threads = f"workgroup_size = [{_GPU_THREADS}, 1, 1] subgroup_size = {self.target.wave_size}"
        kernel.attributes["translation_info"] = mlir.attribute(
            "#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline "
            f"{'' if self.target.family == 'cpu' else threads}>"
        )
        kernel.add_entry_block()
        return kernel


class _GpuGrid:
    """One thread for each element."""

    def __init__(self, shape: Sequence[Size]) -> None:
        self.shape, self.total = shape, math.prod(shape)
        self.workgroups = build.at_least_one(build.ceil_div(self.total, _GPU_THREADS))

    @contextmanager
    def positions(self) -> Iterator[list[Scalar]]:
        flat = _workgroup() * _GPU_THREADS + Scalar(gpu.thread_id(gpu.Dimension.x))
        with _only_if(flat < self.total):
            yield elements.delinearize(flat, self.shape)


class _CpuGrid:
    """A task takes a run of one axis, and all of the faster ones, in a nest of loops."""

    def __init__(self, shape: Sequence[Size]) -> None:
        self.rank, self.shape = len(shape), list(shape) or [1]
        self.axis, self.run = len(self.shape) - 1, _CPU_ELEMENTS
        while self.axis and isinstance(size := self.shape[self.axis], int) and 0 < size <= self.run:
            self.axis, self.run = self.axis - 1, self.run // size
        self.counts = [*self.shape[: self.axis], build.ceil_div(self.shape[self.axis], self.run)]
        self.workgroups = math.prod(self.counts)

    @contextmanager
    def positions(self) -> Iterator[list[Scalar]]:
        *slow, run = elements.delinearize(_workgroup(), self.counts)
        ranges: list[tuple[Size, Size]] = [(0, size) for size in self.shape[self.axis :]]
        ranges[0] = run * self.run, ((run + 1) * self.run).apply("arith.minui", self.shape[self.axis])
        with ExitStack() as loops:
            yield [*slow, *(loops.enter_context(_loop(*bounds)) for bounds in ranges)][: self.rank]


def _workgroup() -> Scalar:
    return Scalar(stream.DispatchWorkgroupIDOp(0).result)


@contextmanager
def _loop(start: Size, stop: Size) -> Iterator[Scalar]:
    loop = scf.ForOp(*(build.index(x).value for x in (start, stop, 1)))
    with ir.InsertionPoint(loop.body):
        yield Scalar(loop.induction_variable)
        scf.YieldOp([])


@contextmanager
def _only_if(condition: Scalar | None) -> Iterator[None]:
    if condition is None:
        yield
        return
    with ir.InsertionPoint(scf.IfOp(condition.value).then_block):
        yield
        scf.YieldOp([])


def _isolate(kernel: Operation, destination: Value, in_place: bool) -> list[Value]:
    """Turn what the kernel uses of its caller into arguments, and return the operands to pass for them."""
    block, operations = kernel.entry_block, list(build.nested(kernel))
    own = {result for op in operations for result in op.results}
    own |= {op.induction_variable for op in operations if op.operation.name == "scf.for"}
    used = list(dict.fromkeys(x for op in operations for x in op.operands if x not in own))
    tensors = [x for x in used if _is_tensor(x) and (in_place or x != destination)]
    sizes = {x: build.dynamic(build.shape_of(x)) for x in (*tensors, destination)}
    numbers = [*(x for x in used if not _is_tensor(x)), *(size for x in sizes.values() for size in x)]
    constants = {x: op for x in numbers if (op := build.producer(x, "arith.constant"))}
    operands = [*tensors, *dict.fromkeys(x for x in numbers if x not in constants)]

    def argument(value: Value) -> Value:
        value_type: Type = ir.Type.parse("!stream.binding") if _is_tensor(value) else value.type
        return block.add_argument(value_type, ir.Location.unknown())

    inside = {x: argument(x) for x in dict.fromkeys([*operands, destination])}
    kernel.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get([x.type for x in block.arguments], []))
    with ir.InsertionPoint.at_block_begin(block):
        inside |= {x: op.clone().result for x, op in constants.items()}
        for x, extents in sizes.items():
            inside[x] = stream.binding_subspan(
                _memref(x.type), inside[x], build.index(0).value, [inside[n] for n in extents]
            )
    for op in operations:
        for number, operand in enumerate(op.operands):
            op.operands[number] = inside.get(operand, operand)
        if name := {"tensor.extract": "memref.load", "tensor.dim": "memref.dim"}.get(op.operation.name):
            with ir.InsertionPoint(op):
                op.result.replace_all_uses_with(mlir.create(name, op.result.type, *op.operands))
            op.erase()
    return operands


def _memref(tensor: Type) -> Type:
    """Temporaries share a binding. Without an offset in the type, IREE reads each from the binding's start."""
    unknown = ir.ShapedType.get_dynamic_stride_or_offset()
    faster = (tensor.shape[axis + 1 :] for axis in range(tensor.rank))
    strides = [unknown if min(sizes, default=0) < 0 else math.prod(sizes) or 1 for sizes in faster]
    return ir.MemRefType.get(tensor.shape, tensor.element_type, ir.StridedLayoutAttr.get(unknown, strides))


def _is_tensor(value: Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)
