"""The frame around our kernels: a HAL executable with a fixed argument layout, and the functions that launch them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, func, gpu, hal

from ck_mlir import mlir
from ck_mlir.errors import OperandError
from ck_mlir.mlir import Operation, Value
from ck_mlir.pipelines import host
from ck_mlir.pipelines.program import TABLE, Dispatch, Entry, Kind, arguments_of, columns_of, widest_grid
from ck_mlir.pipelines.tiled.arch.architectures import architecture
from ck_mlir.pipelines.tiled.lang.builder import Builder
from ck_mlir.pipelines.tiled.lang.groups import TABLE_NAME, TABLE_REGION, receive
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import WIDEST, Region, address_of
from ck_mlir.signature import MAX_EXTENT, Signature
from ck_mlir.symbolic import Index, Varies, within
from ck_mlir.targets import Target

_NAME = "kernels"
MAX_BINDINGS, _MAX_WORDS = 16, 64  # of IREE's HIP and CUDA drivers


class Executable:
    """On AMD all kernels share one code object. IREE's CUDA backend would add up their shared memory."""

    def __init__(self, module: ir.Module) -> None:
        self.module = module
        self._sources: dict[str, Operation] = {}

    @staticmethod
    def name(target: Target, symbol: str) -> str:
        return _NAME if target.is_amd else f"{_NAME}_{symbol}"

    def kernels(self, name: str) -> Operation:
        """The module inside the executable of that name."""
        if name not in self._sources:
            with ir.InsertionPoint(self.module.body):
                block = hal.ExecutableSourceOp(name, sym_visibility="private").body.blocks.append()
            with ir.InsertionPoint(block):
                self._sources[name] = ir.Operation.create("builtin.module", regions=1)
                self._sources[name].regions[0].blocks.append()
                mlir.effect("hal.executable.source_end")
        return self._sources[name]


class Launcher:
    """One entry function and its kernels, which all take its `arguments`.

    Of the `regions`, those that are not the signature's tensors are workspaces.
    """

    def __init__(
        self, executable: Executable, target: Target, signature: Signature, regions: Mapping[str, Region]
    ) -> None:
        self._executable, self.target, self._signature = executable, target, signature
        self._regions = {**regions, TABLE_NAME: TABLE_REGION}
        tensors = [p.name for p in signature.tensors]
        self._workspaces = [name for name in regions if name not in tensors]
        self.arguments = arguments_of(signature, len(self._workspaces), signature.grouped)
        self.dispatches: list[Dispatch] = []

        workspaces = iter(self._workspaces)
        self._bindings = [  # the region behind each pointer
            TABLE_NAME if x == TABLE else next(workspaces) if x.kind is Kind.WORKSPACE else x.name
            for x in self.arguments
            if x.is_pointer
        ]
        self._written = [name for name in self._bindings if name not in (p.name for p in signature.inputs)]
        self._numbers = [x for x in self.arguments if not x.is_pointer]
        words = sum(x.words for x in self._numbers)
        if len(self._bindings) > MAX_BINDINGS or words > _MAX_WORDS:
            raise OperandError(
                f"this kernel has {len(tensors)} tensors, {len(self._workspaces)} workspaces and {words} words of "
                f"scalars and run-time sizes; IREE passes {MAX_BINDINGS} buffers and {_MAX_WORDS} words. "
                "Use fewer operands."
            )
        kinds = ["storage_buffer" + ", ReadOnly" * (name not in self._written) for name in self._bindings]
        listed = ", ".join(f"#hal.pipeline.binding<{kind}>" for kind in kinds)
        self._layout = mlir.attribute(f"#hal.pipeline.layout<constants = {words}, bindings = [{listed}]>")

    @contextmanager
    def kernel(self, dispatch: Dispatch, attributes: Mapping[str, Any] | None = None) -> Iterator[KernelBuilder]:
        """The body runs once for each `kernel.workgroup` below `dispatch.grid`."""
        width = widest_grid(self.target, dispatch.threads)
        if dispatch.grid.high > width and width < MAX_EXTENT:  # no call may count beyond that anyway
            dispatch = replace(dispatch, grid_width=width)
        kernels = self._executable.kernels(Executable.name(self.target, dispatch.symbol))
        self._export(dispatch, kernels)
        self.dispatches.append(dispatch)
        with ir.InsertionPoint(kernels.regions[0].blocks[0]):
            function = func.FuncOp(dispatch.symbol, ([], []))
        function.attributes["translation_info"] = mlir.attribute(
            "#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline "
            f"workgroup_size = [{dispatch.threads}, 1, 1] subgroup_size = {self.target.wave_size}>"
        )
        # Without this, IREE would merge two variants' kernels where their code is the same, and one name would go.
        function.attributes["ck.symbol"] = ir.StringAttr.get(dispatch.symbol)
        if attributes:
            pairs = [ir.ArrayAttr.get([ir.StringAttr.get(str(x)) for x in pair]) for pair in attributes.items()]
            function.attributes["passthrough"] = ir.ArrayAttr.get(pairs)
        with ir.InsertionPoint(function.add_entry_block()):
            kernel = architecture(self.target).kernel_builder(
                self.target, self._signature, self._regions, dispatch.threads
            )
            self._receive(kernel)
            with _numbered(kernel, dispatch):
                yield kernel
            mlir.effect("func.return")

    def _export(self, dispatch: Dispatch, kernels: Operation) -> None:
        ordinal = ir.IntegerAttr.get(mlir.index_type(), len(kernels.regions[0].blocks[0].operations))
        with ir.InsertionPoint(kernels):
            export = hal.ExecutableExportOp(dispatch.symbol, self._layout, sym_visibility="public", ordinal=ordinal)
        axes = [mlir.index_type()] * len(_grid_axes(dispatch))
        block = export.regions[0].blocks.append(ir.Type.parse("!hal.device"), *axes)
        with ir.InsertionPoint(block):
            one = mlir.constant(1, mlir.index_type())
            mlir.effect("hal.return", *[*list(block.arguments)[1:], one, one][:3])

    def _receive(self, kernel: KernelBuilder) -> None:
        bytes_type = ir.MemRefType.get([WIDEST], mlir.integer(8))
        for i, name in enumerate(self._bindings):
            buffer = hal.interface_binding_subspan(bytes_type, self._layout, i, [], alignment=WIDEST)
            kernel.memory.set_address(name, address_of(buffer))
        words = (hal.interface_constant_load(mlir.integer(32), self._layout, _ordinal(i)) for i in range(_MAX_WORDS))
        for argument in self._numbers:
            bits = arith.extui(mlir.integer(64), next(words))
            if argument.words == 2:
                bits = arith.ori(bits, arith.shli(arith.extui(bits.type, next(words)), mlir.constant(32, bits.type)))
            receive(kernel, argument, bits)

    def finish(
        self,
        function: str,
        multiples: Mapping[str, int] | None = None,
        workspaces: Mapping[str, Index] | None = None,
        group_tiles: Index | None = None,
        counters: Sequence[Index] = (),
    ) -> Entry:
        """Emit the entry function, which launches the kernels in order. `workspaces` gives each one's bytes."""
        with (
            ir.InsertionPoint(self._executable.module.body),
            host.entry_function(function, len(self._bindings), len(self._numbers)) as (buffers, numbers),
        ):
            builder, words = Builder(), []
            for argument, bits in zip(self._numbers, numbers, strict=True):
                words.append(arith.trunci(mlir.integer(32), bits))
                if argument.words == 2:
                    words.append(arith.trunci(mlir.integer(32), arith.shrui(bits, mlir.constant(32, bits.type))))
                if argument.kind is Kind.SIZE:
                    builder.define(argument.name, words[-1])
            # IREE only orders the launches by these tensors, so their size is of no account.
            handle = mlir.tensor([WIDEST], mlir.integer(8))
            tensors = {
                name: hal.tensor_import(handle, x, handle, []) for name, x in zip(self._bindings, buffers, strict=True)
            }
            for dispatch in self.dispatches:
                tensors |= self._launch(dispatch, builder, words, tensors)
            for name in self._written:
                mlir.create("util.optimization_barrier", handle, tensors[name])
        return Entry(
            function,
            self.arguments,
            multiples or {},
            tuple((workspaces or {})[name] for name in self._workspaces),
            tuple(self.dispatches),
            (*(x.grid for x in self.dispatches), *counters),
            group_tiles,
            columns_of(self._signature) if self._signature.grouped else (),
        )

    def _launch(
        self, dispatch: Dispatch, builder: Builder, words: Sequence[Value], tensors: Mapping[str, Value]
    ) -> dict[str, Value]:
        symbol = dispatch.symbol
        op = flow.DispatchOp(
            [tensors[name].type for name in self._written],
            [arith.index_castui(mlir.index_type(), builder.integer(count)) for count in _grid_axes(dispatch)],
            ir.ArrayAttr.get([ir.SymbolRefAttr.get([Executable.name(self.target, symbol), symbol])]),
            [*words, *tensors.values()],
            [],
            [],
            tied_operands=ir.ArrayAttr.get([_ordinal(len(words) + self._bindings.index(x)) for x in self._written]),
        )
        return dict(zip(self._written, op.results, strict=True))


def _grid_axes(dispatch: Dispatch) -> Sequence[Index]:
    return dispatch.grid_xy if dispatch.grid_width else [dispatch.grid]


@contextmanager
def _numbered(kernel: KernelBuilder, dispatch: Dispatch) -> Iterator[None]:
    """Number the workgroups of a grid that goes on along y. The spare ones in its last row do nothing."""
    if dispatch.grid_width is None:
        yield
        return
    builder = kernel.builder
    row = builder.bind(arith.index_castui(mlir.integer(32), gpu.block_id(gpu.Dimension.y)), Varies.TILE)
    number = row * dispatch.grid_width + kernel.workgroup
    with builder.when(within(number, dispatch.grid)):
        kernel.workgroup = builder.settle(number)
        yield


def _ordinal(number: int) -> Any:
    return ir.IntegerAttr.get(mlir.index_type(), number)
