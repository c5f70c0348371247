"""What the ops of a function ask of its run-time sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from iree.compiler import ir

from ck_mlir import mlir, symbolic
from ck_mlir.mlir import Operation, Value
from ck_mlir.pipelines import queries
from ck_mlir.pipelines.tiled.graph import operations, scalars
from ck_mlir.pipelines.tiled.graph.function import Unsupported
from ck_mlir.pipelines.tiled.graph.nodes import Coordinates
from ck_mlir.pipelines.tiled.graph.shapes import Shapes
from ck_mlir.symbolic import Index


class Requirements:
    """Given the arguments' shapes. A size that comes from data or from a loop's counter is passed over."""

    def __init__(self, function: Operation, arguments: Mapping[Value, Coordinates]) -> None:
        self.equal: list[tuple[Index, Index]] = []
        self.windows: list[Index] = []  # how far each axis reaches past a convolution's last window
        self.natural: list[Index] = []  # the same for slices, and all else that must not be negative
        self.shapes = Shapes({}, self._position)
        self._scalars: dict[Value, scalars.Element] = {}
        for argument, shape in arguments.items():
            self.shapes.declare(argument, shape)
        self._visit(queries.body_of(function))

    def same(self, first: Value, second: Value) -> None:
        with suppress(Unsupported):
            self.equal += zip(self.shapes.of(first), self.shapes.of(second), strict=True)

    def _position(self, value: Value) -> Index:
        if value not in self._scalars:
            raise Unsupported("a size comes from data, or from a loop's counter")
        return scalars.as_index(self._scalars[value])

    def _visit(self, block: Any) -> None:
        for op in (op.operation for op in block.operations):
            if queries.is_host_control(op):
                self._control(op)
                continue
            for result in filter(queries.is_tensor, op.results):
                self.shapes.infer(op, result)
            with suppress(Unsupported):
                if any(map(queries.is_tensor, op.results)):
                    self.natural += [size for x in op.results if queries.is_tensor(x) for size in self.shapes.of(x)]
                    self._require(op)
                elif len(op.results) == 1:
                    self._scalars[op.result] = self._scalar(op)

    def _scalar(self, op: Operation) -> scalars.Element:
        if op.name == "tensor.dim":
            return self.shapes.size(op.operands[0], self._position(op.operands[1]))
        if not all(x in self._scalars for x in op.operands):
            raise Unsupported("a scalar comes from data")
        return scalars.compute(op, [self._scalars[x] for x in op.operands])

    def _control(self, op: Operation) -> None:
        """A loop's tensors keep their shapes, and both branches give the same ones."""
        blocks = [block for region in op.regions for block in region.blocks]
        initial = [x for x in op.operands if queries.is_tensor(x)]
        for block in blocks:
            self._like(block.arguments, initial)
            self._visit(block)
        ends = [block.operations[len(block.operations) - 1] for block in blocks]
        yielded = [[x for x in end.operands if queries.is_tensor(x)] for end in ends]
        for tensors in yielded:
            for pair in zip(tensors, initial or yielded[0], strict=False):
                self.same(*pair)
        self._like(op.results, initial or yielded[0])

    def _like(self, values: Sequence[Value], models: Sequence[Value]) -> None:
        for value, model in zip(filter(queries.is_tensor, values), models, strict=False):
            with suppress(Unsupported):
                self.shapes.declare(value, self.shapes.of(model))

    def _require(self, op: Operation) -> None:
        shapes, tensors = self.shapes, [x for x in op.operands if queries.is_tensor(x)]
        if op.name == "linalg.generic":
            extents = shapes.loop_extents(op)
            for operand, subscripts in zip(op.operands, operations.maps(op), strict=True):
                for x, size in zip(subscripts, shapes.of(operand) if subscripts else (), strict=True):
                    if isinstance(x, ir.AffineDimExpr):
                        self.equal.append((size, extents[x.position]))
                    else:
                        self.windows.append(size - 1 - scalars.affine(x, [extent - 1 for extent in extents]))
        elif operations.is_arithmetic(op) or op.name == "tensor.cast":
            for x in tensors:
                self.same(x, op.results[0])
        elif op.name == "tensor.concat":
            for x in tensors:
                pairs = enumerate(zip(shapes.of(x), shapes.of(op.result), strict=True))
                self.equal += [pair for axis, pair in pairs if axis != op.attributes["dim"].value]
        elif op.name == "tensor.expand_shape":
            parts = ([shapes.of(op.result)[axis] for axis in group] for group in mlir.reassociation(op))
            self.equal += zip(shapes.of(tensors[0]), map(symbolic.product, parts), strict=True)
        elif op.name in ("tensor.extract_slice", "tensor.insert_slice"):
            part = op.result if len(tensors) == 1 else tensors[0]
            offsets, sizes, strides = shapes.slice(op)
            self.equal += zip(shapes.of(part), [sizes[axis] for axis in mlir.kept_axes(op, part.type)], strict=True)
            for whole, offset, size, stride in zip(shapes.of(tensors[-1]), offsets, sizes, strides, strict=True):
                self.natural.append(whole - 1 - offset - (size - 1) * stride)
