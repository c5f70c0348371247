"""Every op but the contractions, as kernels of plain loops that absorb the element-wise ops before them.

They are kept from IREE, which rejects or miscompiles many, launches empty grids, and writes a constant or
a copy with commands that a borrowed buffer refuses.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import flow, hal

from ck_mlir import mlir
from ck_mlir.mlir import Operation, Value
from ck_mlir.pipelines import queries
from ck_mlir.pipelines.iree import build, fusion, grids, reductions, scalar
from ck_mlir.pipelines.iree.elements import ElementReader
from ck_mlir.pipelines.iree.kernels import Launcher, store
from ck_mlir.pipelines.iree.reductions import Nest, Position
from ck_mlir.pipelines.iree.scalar import Range, Scalar, Size
from ck_mlir.targets import Target

_GPU_LONG, _GPU_PARTS, _GPU_TERMS = 256, 1024, 32  # a loop that is split; into at most so many parts, of at least
_CPU_LONG, _CPU_TERMS = 65536, 16384
_CPU_COLUMNS = 512  # that one task reduces side by side


@dataclass(frozen=True)
class _Fold:
    """For each position of `shape`: take the `start`, carry it through `ranges` by `step`, and store it."""

    shape: Sequence[Size]
    start: Callable[[Position], Sequence[Scalar]]
    ranges: Callable[[Position], Sequence[Range]]
    step: Callable[[Position, Position, Sequence[Scalar]], Sequence[Scalar]]  # given the counters and the carried
    places: Callable[[Position], Sequence[Position]]  # in each destination
    steps: int = 1  # about
    by_columns: bool = False  # whether neighbours along the last axis read neighbouring memory


def outline(module: ir.Module, target: Target) -> None:
    """Consumers go first, so that a fused producer is unused by its turn."""
    function = mlir.only_function(module)
    _copy_what_is_updated(function)
    reductions.widen_sums(function, ir.F64Type.get() if target.family == "cpu" else ir.F32Type.get())
    operations = list(queries.on_host(function))
    outliner = _Outliner(Launcher(function, target), fusion.choose(operations), target.family == "cpu")
    for op in reversed(operations):
        name = op.operation.name
        if name.startswith(("linalg.", "tensor.", "flow.")) and all(map(queries.is_unused, op.results)):
            op.erase()
            continue
        with ir.InsertionPoint(op):
            if name == "iree_linalg_ext.map_store":
                build.replace(op, outliner.scatter(op))
            elif name == "hal.tensor.alias" and not queries.producer(op.source, "flow.dispatch.region"):
                build.replace(op, outliner.place(op))
            elif name == "linalg.generic":
                build.replace(op, outliner.generic(op))
    mlir.run_passes(module, "lower-affine,cse")
    _pin_what_control_carries(function)
    _retype_for_memory(function)


def _pin_what_control_carries(function: Operation) -> None:
    """IREE frees the result of a loop or a branch even if that tensor lives on, unless a barrier hides it."""
    for op in filter(queries.is_host_control, list(queries.on_host(function))):
        blocks = [block for region in op.regions for block in region.blocks]
        for giver in (op, *(block.operations[len(block.operations) - 1] for block in blocks)):
            for number, value in enumerate(giver.operands):
                if queries.is_tensor(value):
                    with ir.InsertionPoint(giver):
                        giver.operands[number] = build.barrier(value)
        for value in filter(queries.is_tensor, (*op.results, *(x for block in blocks for x in block.arguments))):
            for user, number in queries.users(value):
                if user.operation.name not in ("tensor.dim", "util.optimization_barrier"):
                    with ir.InsertionPoint(user):
                        user.operands[number] = build.barrier(value)


def _retype_for_memory(function: Operation) -> None:
    """Only kernels look at elements now, and each converts them. IREE itself gives an i1 a byte."""
    for op in queries.on_host(function):
        arguments = [x for region in op.regions for block in region.blocks for x in block.arguments]
        for value in filter(queries.is_tensor, (*op.results, *arguments)):
            element = value.type.element_type
            if element not in (mlir.integer(1), build.in_memory(element)):
                value.set_type(ir.RankedTensorType.get(value.type.shape, build.in_memory(element)))
                if op.operation.name == "arith.constant":
                    op.attributes["value"] = mlir.attribute(f"{str(op.value).rpartition(':')[0]}: {value.type}")


def _copy_what_is_updated(function: Operation) -> None:
    for op in list(queries.on_host(function)):
        if op.operation.name == "iree_linalg_ext.map_store":
            is_own = queries.producer(op.operands[1], "hal.tensor.import", op.operation.name)
            updated = () if is_own and len(queries.users(op.operands[1])) == 1 else (1,)
        else:
            is_scattering = op.operation.name == "linalg.generic" and fusion.is_scattering(op)
            updated = range(len(op.inputs), len(op.operands)) if is_scattering else ()  # type: ignore[assignment]
        with ir.InsertionPoint(op):
            for number in updated:
                old = op.operands[number]
                op.operands[number] = build.tabulate(
                    build.shape_of(old), old.type.element_type, functools.partial(build.extract, old)
                )


class _Outliner:
    def __init__(self, launcher: Launcher, fused: set[Value], on_cpu: bool) -> None:
        self._launcher, self._fused, self._on_cpu = launcher, fused, on_cpu
        self._reader = ElementReader(fused)

    def place(self, alias: Operation) -> list[Value]:
        value, sizes = alias.source, list(alias.source_dims)
        stored = hal.TensorImportOp(value.type, alias.storage, value.type, sizes, consume=True).result
        op = queries.producer(value, "linalg.generic")
        if op and not queries.is_elementwise(op) and not fusion.is_scattering(op) and len(op.results) == 1:
            return self._reduce(op, [stored])  # nothing else uses it, as it is the only result
        return self._each(build.shape_of(value), [stored], lambda at: store(self._reader.read(value, at), stored, at))

    def scatter(self, op: Operation) -> list[Value]:
        source, destination = op.operands

        def transfer(at: list[Scalar]) -> None:
            *position, inside = self._reader.inline(op, at)
            with scalar.only_if(inside):
                store(self._reader.read(source, at), destination, position)

        return self._each(build.shape_of(source), [destination], transfer)

    def generic(self, op: Operation) -> list[Value]:
        if all(0 in x.type.shape for x in op.results):
            return list(map(_blank_like, op.outputs))
        if fusion.RESHAPE in op.attributes and (source := self._stored_source(op)):
            sizes = [build.dynamic(build.shape_of(x)) for x in (source, op.result)]
            return [flow.TensorReshapeOp(op.result.type, source, *sizes).result]
        if fusion.is_scattering(op):
            return self._update(Nest(op))
        return self._reduce(op, list(map(_blank_like, op.outputs)))

    def _reduce(self, op: Operation, blanks: Sequence[Value]) -> list[Value]:
        whole = self._whole(nest := Nest(op))
        combiners = reductions.combiners(op) if nest.serial else []
        for combiner in (x for x in combiners if x.operation.name in ("arith.addf", "arith.mulf")):
            combiner.attributes["fastmath"] = mlir.attribute("#arith.fastmath<reassoc>")  # lets LLVM use vectors
        loop = self._loop_to_split(nest) if combiners else None
        return self._fold(whole if loop is None else self._split(nest, whole, loop, combiners), blanks)

    def _stored_source(self, op: Operation) -> Value | None:
        sources = [x.tensor for x in queries.nested(op) if x.operation.name == "tensor.extract"]
        return sources[0] if sources and sources[0] not in self._fused else None

    def _whole(self, nest: Nest) -> _Fold:
        op = nest.op

        def start(at: Position) -> list[Scalar]:
            olds = zip(op.outputs, nest.places(at), strict=True)
            return [self._reader.read(*old) for old in olds] if nest.serial else []

        return _Fold(
            nest.shape,
            start,
            lambda _: nest.ranges,
            lambda at, counters, olds: self._reader.iterate(op, nest.loops(at, counters), olds),
            nest.places,
            math.prod(size if isinstance(size, int) else 256 for _, size, _ in nest.ranges),
            nest.by_columns,
        )

    def _loop_to_split(self, nest: Nest) -> int | None:
        """A long reduction is shared among threads. On the CPU, only where there is little else to share."""
        sizes = [size if isinstance(size, int) else math.inf for _, size, _ in nest.ranges]
        loop = max(reversed(range(len(sizes))), key=lambda i: sizes[i])
        if not self._on_cpu:
            return loop if sizes[loop] >= _GPU_LONG else None
        is_rows = sizes[loop] == math.inf and nest.shape and not nest.by_columns
        return loop if sizes[loop] >= _CPU_LONG and not is_rows else None

    def _split(self, nest: Nest, whole: _Fold, loop: int, combiners: Sequence[Operation]) -> _Fold:
        """Launch a kernel that reduces parts of that loop, and return the fold of their results."""
        size, types = nest.ranges[loop][1], [x.type.element_type for x in nest.op.results]
        count = scalar.ceil_div(size, _CPU_TERMS if self._on_cpu else _GPU_TERMS)
        count = count if self._on_cpu else scalar.minimum(count, _GPU_PARTS)
        axis = 0 if nest.by_columns else len(nest.shape)

        def with_part(at: Position, part: Size) -> Position:
            return [*at[:axis], part, *at[axis:]]

        def ranges(at: Position) -> Sequence[Range]:
            first = at[axis] * _CPU_TERMS
            own = (first, scalar.minimum(first + _CPU_TERMS, size), 1) if self._on_cpu else (at[axis], size, count)
            return [*nest.ranges[:loop], own, *nest.ranges[loop + 1 :]]

        def combine(at: Position, counters: Position, totals: Sequence[Scalar]) -> list[Scalar]:
            terms = [build.extract(x, with_part(at, counters[0])) for x in parts]
            return [x.apply(op.operation.name, y) for op, x, y in zip(combiners, totals, terms, strict=True)]

        shape = with_part(nest.shape, count)
        in_parts = _Fold(
            shape,
            lambda _: list(map(reductions.identity, combiners, types)),
            ranges,
            lambda at, counters, olds: whole.step([*at[:axis], *at[axis + 1 :]], counters, olds),
            lambda at: [at] * len(types),
            _CPU_TERMS,
            nest.by_columns,
        )
        parts = self._fold(in_parts, [build.empty(shape, x) for x in types])
        return _Fold(whole.shape, whole.start, lambda _: [(0, count, 1)], combine, whole.places, 16, nest.by_columns)

    def _fold(self, fold: _Fold, blanks: Sequence[Value]) -> list[Value]:
        def store_all(at: Position, elements: Sequence[Scalar]) -> None:
            for element, blank, place in zip(elements, blanks, fold.places(at), strict=True):
                store(element, blank, place)

        def in_registers(at: Position) -> None:
            store_all(at, scalar.fold(fold.ranges(at), fold.start(at), functools.partial(fold.step, at)))

        if not (self._on_cpu and fold.by_columns):
            return self._each(fold.shape, blanks, in_registers, fold.steps)
        grid = grids.CpuGrid(fold.shape, _CPU_COLUMNS, first_axis=len(fold.shape) - 1)

        def side_by_side() -> None:
            with grid.positions() as at:
                store_all(at, fold.start(at))
            with scalar.loops(fold.ranges(grid.task())) as counters, grid.positions() as at:
                store_all(at, fold.step(at, counters, list(map(build.extract, blanks, fold.places(at)))))

        return self._launcher.launch(grid.workgroups, blanks, side_by_side)

    def _update(self, nest: Nest) -> list[Value]:
        outputs = list(nest.op.outputs)

        def update(at: Position) -> None:
            with scalar.loops(nest.ranges) as counters:
                places = nest.places(at, counters)
                news = self._reader.iterate(
                    nest.op, nest.loops(at, counters), list(map(build.extract, outputs, places))
                )
                for new, output, place in zip(news, outputs, places, strict=True):
                    store(new, output, place)

        return self._each(nest.shape, outputs, update)

    def _each(
        self, shape: Sequence[Size], destinations: Sequence[Value], at: Callable[[list[Scalar]], None], steps: int = 1
    ) -> list[Value]:
        elements = max(grids.CPU_ELEMENTS // max(steps, 1), 1)
        grid = grids.CpuGrid(shape, elements) if self._on_cpu else grids.GpuGrid(shape)

        def body() -> None:
            with grid.positions() as position:
                at(position)

        return self._launcher.launch(grid.workgroups, destinations, body)


def _blank_like(value: Value) -> Value:
    return build.empty(build.shape_of(value), value.type.element_type)
