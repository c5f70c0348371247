"""Rows that are shared out to more workgroups than can exchange: one launch finds parts, and another merges them.

A total that depends on another takes a further pass over the row. Two kinds need none, since each part can be taken
about a centre of its own and moved afterwards: a sum of squared deviations, and a sum of exponentials.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ck_mlir import mlir
from ck_mlir.pipelines.tiled.graph.expressions import apply, operands_of
from ck_mlir.pipelines.tiled.graph.function import Store
from ck_mlir.pipelines.tiled.graph.nodes import Apply, Constant, Node, Position, replaced
from ck_mlir.pipelines.tiled.kernels.rows.geometry import Geometry
from ck_mlir.pipelines.tiled.kernels.rows.stage import (
    COLUMN,
    PART,
    ROW,
    Scratch,
    Stage,
    Total,
    inside,
    read_back,
    totals_in,
)
from ck_mlir.symbolic import index, maximum, variable


def split(geometry: Geometry, scratch: Scratch) -> Iterator[tuple[Stage, Stage]]:
    """For each pass, the stage that takes the parts, and the one that merges them."""
    stage = geometry.stage
    assert not stage.element_stores
    rows, known = {ROW: stage.rows}, dict[Node, Node]()
    while True:
        one_pass, merged = _Pass(geometry, scratch), dict[Node, Node]()
        for total in (total for total in stage.totals if total not in known):
            if result := one_pass.merged(replace(total, term=replaced(total.term, known)), merged):
                merged[total] = result
        if len(known) + len(merged) == len(stage.totals):
            stores = (replace(store, value=replaced(store.value, known | merged)) for store in stage.stores)
            yield one_pass.stage, Stage(stage.rows, tuple(stores))
            return
        kept = {x: scratch.store(value, rows, variable(ROW), stage.rows, inside(rows)) for x, value in merged.items()}
        known |= {total: read_back(store, {}, inside(rows)) for total, store in kept.items()}
        yield one_pass.stage, Stage(stage.rows, tuple(kept.values()))


class _Pass:
    def __init__(self, geometry: Geometry, scratch: Scratch) -> None:
        self._geometry, self._scratch = geometry, scratch
        self._rows, self._parts = geometry.stage.rows, index(geometry.parts)
        self._stores: dict[Node, Store] = {}

    @property
    def stage(self) -> Stage:
        return Stage(self._rows, tuple(self._stores.values()))

    def merged(self, total: Total, earlier: dict[Node, Node]) -> Total | None:
        """The total in terms of its parts, if this pass can find them. It may use the `earlier` totals of the pass."""
        if not totals_in(total.term):
            return replace(total, term=self._handed_on(total), extent=self._parts)
        for rule in (self._squares, self._exponentials):
            if total.combiner == "arith.addf" and (found := rule(total)):
                centre, part = found
                if set(totals_in(centre)) <= earlier.keys():
                    return replace(total, term=part(replaced(centre, earlier)), extent=self._parts)
        return None

    def _handed_on(self, value: Node) -> Node:
        """A part's value, as the merging stage sees it. There, each part is a column."""
        if value not in self._stores:
            rows, offset = {ROW: self._rows}, variable(PART) * self._rows + variable(ROW)
            self._stores[value] = self._scratch.store(value, rows, offset, self._rows * self._parts, inside(rows))
        return read_back(self._stores[value], {PART: variable(COLUMN)}, inside({ROW: self._rows, COLUMN: self._parts}))

    def _squares(self, total: Total) -> tuple[Node, Callable[[Node], Node]] | None:
        """Over a part with n terms and the mean m, the sum of (x - c)^2 is that of (x - m)^2, plus n (m - c)^2."""
        factors = operands_of(total.term, "arith.mulf")
        if not (factors and factors[0] is factors[1] and (shifted := _shifted(factors[0]))):
            return None
        x, centre = shifted

        def count(part: str, least: int) -> Node:
            terms = maximum(self._geometry.terms_in(variable(part), total.extent), least)
            return Apply(x.type, "arith.sitofp", operands=(Position(mlir.integer(32), terms),))

        def part(centre: Node) -> Node:
            mean = apply("divf", replace(total, term=x), count(PART, least=1))
            own = self._handed_on(replace(total, term=_square(apply("subf", x, mean))))
            # The count goes in first, so that a part with no terms adds 0 even where c^2 would overflow.
            distance = apply("subf", self._handed_on(mean), centre)
            return apply("addf", own, apply("mulf", apply("mulf", count(COLUMN, least=0), distance), distance))

        return centre, part

    def _exponentials(self, total: Total) -> tuple[Node, Callable[[Node], Node]] | None:
        """Over a part with the maximum m, the sum of exp(x - c) is that of exp(x - m), times exp(m - c)."""
        (exponent,) = operands_of(total.term, "math.exp") or operands_of(total.term, "math.exp2") or (total,)
        if (scaled := operands_of(exponent, "arith.mulf")) and isinstance(scaled[1], Constant) and scaled[1].value > 0:
            exponent = scaled[0]
        if not (shifted := _shifted(exponent)):
            return None
        x, centre = shifted

        def exp(difference: Node) -> Node:
            return replaced(total.term, {exponent: difference})

        def part(centre: Node) -> Node:
            # An infinite maximum would make NaN of a part that is all minus infinity.
            limit = float(np.finfo(mlir.dtype_of(x.type).numpy).max)
            largest = replace(total, combiner="arith.maximumf", term=x)
            finite = apply("minimumf", apply("maximumf", largest, Constant(x.type, -limit)), Constant(x.type, limit))
            own = self._handed_on(replace(total, term=exp(apply("subf", x, finite))))
            return apply("mulf", own, exp(apply("subf", self._handed_on(finite), centre)))

        return centre, part


def _shifted(node: Node) -> tuple[Node, Node] | None:
    """The x and c of `x - c`, where x needs no total and c is the same all along a row."""
    operands = operands_of(node, "arith.subf")
    if operands and not totals_in(operands[0]) and COLUMN not in operands[1].variables:
        return operands[0], operands[1]
    return None


def _square(x: Node) -> Node:
    return apply("mulf", x, x)
