"""The sizes of a function's tensors, and how slices, reshapes and indexing maps move coordinates."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from iree.compiler import ir

from ck_mlir import mlir, symbolic
from ck_mlir.mlir import Operation, Value
from ck_mlir.pipelines.tiled.graph.function import Unsupported
from ck_mlir.pipelines.tiled.graph.nodes import Coordinates
from ck_mlir.pipelines.tiled.graph.operations import destination, is_arithmetic, maps, reduction_loops
from ck_mlir.signature import MAX_EXTENT, Extent, Parameter
from ck_mlir.symbolic import Index, index

RESHAPES = ("tensor.collapse_shape", "tensor.expand_shape")
# The ops whose result has the shape of an operand, and which operand that is.
_SHAPED_LIKE = {
    "tensor.cast": 0,
    "tensor.bitcast": 0,
    "linalg.pack": 1,
    "linalg.unpack": 1,
    "tensor.insert": 1,
    "tensor.insert_slice": 1,
    "iree_linalg_ext.map_store": 1,
}


class Shapes:
    """`position` gives the value of an index that is computed outside of all regions."""

    def __init__(self, sizes: Mapping[str, Index], position: Callable[[Value], Index]) -> None:
        self._sizes, self._position = sizes, position
        self._known: dict[Value, Coordinates | Unsupported] = {}

    def extent(self, extent: Extent) -> Index:
        return self._sizes.get(extent, index(extent)) if isinstance(extent, str) else index(extent)

    def offset(self, parameter: Parameter, at: Coordinates) -> Index:
        steps = (x * self.extent(stride) for x, stride in zip(at, parameter.tensor.strides, strict=True))
        return sum(steps, self.extent(parameter.tensor.offset)).recombined()

    def declare(self, tensor: Value, shape: Coordinates) -> None:
        self._known[tensor] = shape

    def infer(self, op: Operation, result: Value) -> None:
        """Call this in the order of the ops. A shape that cannot be found is an error only once it is needed."""
        try:
            fixed = result.type.has_static_shape
            self._known[result] = tuple(map(index, result.type.shape) if fixed else self._infer(op, result))
        except Unsupported as reason:
            self._known[result] = reason

    def of(self, tensor: Value) -> Coordinates:
        shape = self._known.get(tensor, Unsupported("a tensor has no rank, or is made inside a region"))
        if isinstance(shape, Unsupported):
            raise shape
        return shape

    def size(self, tensor: Value, axis: Index) -> Index:
        shape = self.of(tensor)
        if not (axis.is_constant and 0 <= int(axis) < len(shape)):
            raise Unsupported(f"tensor.dim asks for axis {axis} of {len(shape)}")
        return shape[int(axis)]

    def _infer(self, op: Operation, result: Value) -> Sequence[Index]:
        if op.name == "linalg.generic":
            return self.of(op.operands[destination(op, result)])
        if op.name in _SHAPED_LIKE or is_arithmetic(op):
            return self.of(op.operands[_SHAPED_LIKE.get(op.name, len(op.operands) - 1)])
        if op.name == "tensor.collapse_shape":
            source = self.of(op.operands[0])
            return [symbolic.product(source[i] for i in group) for group in mlir.reassociation(op)]
        if op.name == "tensor.expand_shape":
            return self._mixed(op.attributes["static_output_shape"], op.opview.output_shape)
        if op.name == "tensor.extract_slice":
            sizes = self.slice(op)[1]
            return [sizes[axis] for axis in mlir.kept_axes(op, result.type)]
        if op.name in ("tensor.empty", "tensor.generate", "tensor.splat"):
            return self._mixed(result.type.shape, list(op.operands)[op.name == "tensor.splat" :])
        if op.name == "tensor.pad":
            parts = zip(self.padding(op, "low"), self.of(op.operands[0]), self.padding(op, "high"), strict=True)
            return [before + size + after for before, size, after in parts]
        if op.name == "tensor.concat":
            shape, axis = list(self.of(op.operands[0])), op.attributes["dim"].value
            shape[axis] = sum((self.of(x)[axis] for x in op.operands), index(0))
            return shape
        raise Unsupported(f"the run-time shape of a {op.name} is not known")

    def _mixed(self, static: Sequence[int], dynamic: Sequence[Value]) -> Coordinates:
        values, unknown = iter(dynamic), ir.ShapedType.get_dynamic_size()
        return tuple(self._position(next(values)) if x == unknown else index(x) for x in static)

    def padding(self, pad: Operation, side: str) -> Coordinates:
        return self._mixed(pad.attributes[f"static_{side}"], getattr(pad.opview, side))

    def slice(self, op: Operation) -> list[Coordinates]:
        """The offsets, sizes and strides of an extract_slice or insert_slice."""
        names = ("offsets", "sizes", "strides")
        return [self._mixed(op.attributes[f"static_{name}"], getattr(op.opview, name)) for name in names]

    def in_whole(self, op: Operation, part: Value, at: Coordinates) -> Coordinates:
        """Where `at` of a slice lies in the tensor that it is taken from or put into."""
        offsets, sizes, strides = self.slice(op)
        kept = dict(zip(mlir.kept_axes(op, part.type), at, strict=True))
        return tuple(offsets[axis] + kept.get(axis, 0) * strides[axis] for axis in range(len(sizes)))

    def reshape(self, op: Operation, at: Coordinates, to_source: bool) -> Coordinates:
        """Map coordinates across a collapse_shape or expand_shape, in either direction."""
        expands = op.name == "tensor.expand_shape"
        fine = self.of(op.results[0] if expands else op.operands[0])
        groups = [[fine[i] for i in group] for group in mlir.reassociation(op)]
        if expands == to_source:
            digits = ([at[i] for i in axes] for axes in mlir.reassociation(op))
            return tuple(map(symbolic.linearize, digits, groups))
        if not groups:
            return (index(0),) * len(fine)
        for flat, extents in zip(at, groups, strict=True):
            if len(extents) > 1 and flat.high > MAX_EXTENT:
                raise Unsupported(f"a reshaped axis may have more than {MAX_EXTENT} elements")
        return tuple(x for flat, extents in zip(at, groups, strict=True) for x in symbolic.delinearize(flat, extents))

    def loop_extents(self, generic: Operation) -> list[Index]:
        extents = {
            x.position: size
            for operand, results in zip(generic.operands, maps(generic), strict=True)
            for x, size in zip(results, self.of(operand) if results else (), strict=True)
            if isinstance(x, ir.AffineDimExpr)
        }
        if len(extents) < len(generic.attributes["iterator_types"]):
            raise Unsupported("a loop of a linalg.generic does not index any axis alone; add an operand of its shape")
        return [extents[i] for i in range(len(extents))]

    def parallel_loops(self, generic: Operation, result: Value, at: Coordinates) -> dict[int, Index]:
        """The value of each parallel loop where a generic writes `at` of a result."""
        axes = zip(maps(generic)[destination(generic, result)], self.of(result), at, strict=True)
        written = [(_loop(x), position) for x, size, position in axes if _loop(x) is not None or size != 1]
        loops = {loop: position for loop, position in written if loop is not None}
        parallel = set(range(len(generic.attributes["iterator_types"]))) - set(reduction_loops(generic))
        if len(loops) != len(written) or loops.keys() != parallel:
            raise Unsupported("the result of a linalg.generic is not indexed by its parallel loops, once each")
        return loops


def _loop(expression: Any) -> int | None:
    return expression.position if isinstance(expression, ir.AffineDimExpr) else None
