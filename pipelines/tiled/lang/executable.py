"""The frame around our kernels: a HAL executable with a fixed argument layout, and the functions that launch them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, func, hal

from ck_mlir import mlir
from ck_mlir.errors import OperandError
from ck_mlir.mlir import Operation, Value
from ck_mlir.pipelines import host
from ck_mlir.pipelines.program import GROUPS, TILES, Dispatch
from ck_mlir.pipelines.tiled.lang.builder import Builder
from ck_mlir.pipelines.tiled.lang.groups import TABLE, TABLE_REGION
from ck_mlir.pipelines.tiled.lang.kernel import Kernel
from ck_mlir.pipelines.tiled.lang.memory import WIDEST, Region, address_of
from ck_mlir.signature import Signature
from ck_mlir.symbolic import Index
from ck_mlir.targets import Target

_NAME = "kernels"
_MAX_BINDINGS, _MAX_WORDS = 16, 64  # of IREE's HIP and CUDA drivers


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
    """One entry function. All its kernels take the same arguments: pointers, then 32-bit words."""

    def __init__(
        self, executable: Executable, target: Target, signature: Signature, regions: Mapping[str, Region]
    ) -> None:
        self._executable, self.target, self._signature = executable, target, signature
        self._regions = {**regions, TABLE: TABLE_REGION}
        tensors = [p.name for p in signature.tensors]
        workspaces = [name for name in regions if name not in tensors]
        self._bindings = [TABLE, *workspaces] if signature.grouped else [*tensors, *workspaces]
        self._written = [name for name in self._bindings if name not in (p.name for p in signature.inputs)]
        self._scalars = [] if signature.grouped else signature.scalars
        self._symbols = [GROUPS, TILES] if signature.grouped else signature.symbols
        self.dispatches: list[Dispatch] = []
        words = sum(_words(p.dtype.size) for p in self._scalars) + len(self._symbols)
        if len(self._bindings) > _MAX_BINDINGS or words > _MAX_WORDS:
            raise OperandError(
                f"this kernel has {len(tensors)} tensors, {len(workspaces)} workspaces and {words} words of scalars "
                f"and run-time sizes; IREE passes {_MAX_BINDINGS} buffers and {_MAX_WORDS} words. Use fewer operands."
            )
        kinds = ["storage_buffer" + ", ReadOnly" * (name not in self._written) for name in self._bindings]
        listed = ", ".join(f"#hal.pipeline.binding<{kind}>" for kind in kinds)
        self._layout = mlir.attribute(f"#hal.pipeline.layout<constants = {words}, bindings = [{listed}]>")

    @contextmanager
    def kernel(self, dispatch: Dispatch, attributes: Mapping[str, Any] | None = None) -> Iterator[Kernel]:
        kernels = self._executable.kernels(Executable.name(self.target, dispatch.symbol))
        self._export(dispatch, kernels)
        self.dispatches.append(dispatch)
        with ir.InsertionPoint(kernels.regions[0].blocks[0]):
            function = func.FuncOp(dispatch.symbol, ([], []))
        function.attributes["translation_info"] = mlir.attribute(
            "#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline "
            f"workgroup_size = [{dispatch.threads}, 1, 1] subgroup_size = {self.target.wave_size}>"
        )
        if attributes:
            pairs = [ir.ArrayAttr.get([ir.StringAttr.get(str(x)) for x in pair]) for pair in attributes.items()]
            function.attributes["passthrough"] = ir.ArrayAttr.get(pairs)
        with ir.InsertionPoint(function.add_entry_block()):
            kernel = Kernel(self.target, self._signature, self._regions, dispatch.threads)
            self._receive(kernel)
            yield kernel
            mlir.effect("func.return")

    def _export(self, dispatch: Dispatch, kernels: Operation) -> None:
        ordinal = ir.IntegerAttr.get(mlir.index_type(), len(kernels.regions[0].blocks[0].operations))
        with ir.InsertionPoint(kernels):
            export = hal.ExecutableExportOp(dispatch.symbol, self._layout, sym_visibility="public", ordinal=ordinal)
        block = export.regions[0].blocks.append(ir.Type.parse("!hal.device"), mlir.index_type())
        with ir.InsertionPoint(block):
            one = mlir.constant(1, mlir.index_type())
            mlir.effect("hal.return", block.arguments[1], one, one)

    def _receive(self, kernel: Kernel) -> None:
        bytes_type = ir.MemRefType.get([WIDEST], mlir.integer(8))
        for i, name in enumerate(self._bindings):
            buffer = hal.interface_binding_subspan(bytes_type, self._layout, i, [], alignment=WIDEST)
            kernel.memory.set_address(name, address_of(buffer))
        words = (hal.interface_constant_load(mlir.integer(32), self._layout, _ordinal(i)) for i in range(_MAX_WORDS))
        for scalar in self._scalars:
            bits = arith.extui(mlir.integer(64), next(words))
            if _words(scalar.dtype.size) == 2:
                bits = arith.ori(bits, arith.shli(arith.extui(bits.type, next(words)), mlir.constant(32, bits.type)))
            kernel.set_scalar(scalar.name, scalar.dtype, bits)
        for symbol in self._symbols:
            kernel.builder.define(symbol, next(words))

    def finish(self, function: str) -> None:
        """Emit the entry function, which launches the kernels in order."""
        counts = len(self._bindings), len(self._scalars) + len(self._symbols)
        with (
            ir.InsertionPoint(self._executable.module.body),
            host.entry_function(function, *counts) as (buffers, numbers),
        ):
            builder, words = Builder(), []
            for scalar, bits in zip(self._scalars, numbers, strict=False):
                words.append(arith.trunci(mlir.integer(32), bits))
                if _words(scalar.dtype.size) == 2:
                    words.append(arith.trunci(mlir.integer(32), arith.shrui(bits, mlir.constant(32, bits.type))))
            for symbol, number in zip(self._symbols, numbers[len(self._scalars) :], strict=True):
                words.append(builder.define(symbol, arith.trunci(mlir.integer(32), number)))
            # IREE only orders the launches by these tensors, so their size is of no account.
            handle = mlir.tensor([WIDEST], mlir.integer(8))
            tensors = {
                name: hal.tensor_import(handle, x, handle, []) for name, x in zip(self._bindings, buffers, strict=True)
            }
            for dispatch in self.dispatches:
                tensors |= self._launch(dispatch.symbol, builder, dispatch.grid, words, tensors)
            for name in self._written:
                mlir.create("util.optimization_barrier", handle, tensors[name])

    def _launch(
        self, symbol: str, builder: Builder, grid: Index, words: Sequence[Value], tensors: Mapping[str, Value]
    ) -> dict[str, Value]:
        op = flow.DispatchOp(
            [tensors[name].type for name in self._written],
            [arith.index_castui(mlir.index_type(), builder.integer(grid))],
            ir.ArrayAttr.get([ir.SymbolRefAttr.get([Executable.name(self.target, symbol), symbol])]),
            [*words, *tensors.values()],
            [],
            [],
            tied_operands=ir.ArrayAttr.get([_ordinal(len(words) + self._bindings.index(x)) for x in self._written]),
        )
        return dict(zip(self._written, op.results, strict=True))


def _words(size: int) -> int:
    return -(-size // 4)


def _ordinal(number: int) -> Any:
    return ir.IntegerAttr.get(mlir.index_type(), number)
