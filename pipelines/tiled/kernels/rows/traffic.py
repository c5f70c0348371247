"""The accesses that a stage makes for each element, and so the axis along which neighbouring lanes should lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

from ck_mlir.pipelines.tiled.graph.loops import nominal_stride
from ck_mlir.pipelines.tiled.graph.nodes import Load, Node, loads
from ck_mlir.pipelines.tiled.kernels.rows.ragged import Span, cut
from ck_mlir.pipelines.tiled.kernels.rows.shelf import LEAST_BYTES
from ck_mlir.pipelines.tiled.kernels.rows.stage import COLUMN, ROW, Stage
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.pipelines.tiled.lang.view import access_length
from ck_mlir.symbolic import variable
from ck_mlir.targets import CACHE_LINE


class Traffic:
    """Stores are described as loads of the same places. `may_cut` allows ragged rows to be cut into spans."""

    def __init__(self, stage: Stage, may_cut: bool = True) -> None:
        stores = stage.element_stores or (stage.stores if stage.columns == 1 else ())
        self.stores = [Load(x.value.type, x.tensor, (), x.offset, x.mask) for x in stores]
        self.loads = stage.element_loads
        leading = self.loads or self.stores
        strides = {x: abs(nominal_stride(leading[0].offset, x)) if leading else 0 for x in (COLUMN, ROW)}
        self.axis = ROW if stage.columns == 1 else min(strides, key=lambda axis: strides[axis] or math.inf)
        # Where types differ, the narrowest gets full accesses, as long as the widest takes no more than two.
        widest = 2 * WIDEST // max(map(size_of, self.loads + self.stores), default=WIDEST)
        self.width = min(max((access_length(x, self.axis) for x in leading), default=1), widest)
        self.spans: Sequence[Span] = [Span(stage.columns)]
        full = min(WIDEST // size_of(leading[0]), widest) if leading and may_cut and self.axis == COLUMN else 1
        if self.width < full and (spans := cut(stage, [x.offset for x in self.loads + self.stores], full)):
            self.spans, self.width = spans, full
            self.loads, self.stores = (loads(*map(spans[0].node, x)) for x in (self.loads, self.stores))
        self.lengths = {x: access_length(x, self.axis, self.width) for x in self.loads + self.stores}
        self.weights = stage.weights if self.axis == COLUMN else []

    @cached_property
    def fits_shelf(self) -> bool:
        """Whether each load brings whole words, and neighbouring lanes a whole cache line. Scattered ones are slow."""

        def fills_a_line(load: Load) -> bool:
            last = CACHE_LINE // size_of(load) - 1
            return nominal_stride(load.offset.substitute({self.axis: variable(self.axis) * last}), self.axis) == last

        return all(self.lengths[x] * size_of(x) >= LEAST_BYTES and fills_a_line(x) for x in self.loads)

    @cached_property
    def words(self) -> float:
        """The registers that an element's loads fill."""
        return sum(max(size_of(load) / 4, 1 / self.lengths[load]) for load in self.loads)


def size_of(node: Node) -> int:
    return int(node.type.width) // 8
